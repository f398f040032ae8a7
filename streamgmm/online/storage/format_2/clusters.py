"""The mixture, and the registry of its IDs."""

from typing import Any

from streamgmm.online.storage.formats import ID, MSTEP, RETIRED, mixture, statistics
from streamgmm.online.storage.schema import Added, Schema, record

_IDENTITY: Any = record(id=int, born_at=int, split_from=ID)
_ANNOTATION: Any = record(id=int, name=str | None, muted_until=float, merged_into=ID)
_PRIOR = {"strength ridge": float, "variance": "float[D]", "shrinkage": "float[]", "pooled": "float[D,...]"}
_TABLE = {
    "count mean_rows isolation level_rows level level_variance peak_share": "float64[K]",
    "last_learned quiet_until": "int64[K]",
    "recent unrefined_rows": Added("float64[K]", 0),
    "last_seen active_until whole_until": Added("int64[K]", 0),
}
_REGISTRY = {
    "live": (list[_IDENTITY], "K"),
    "young": (list[_IDENTITY], "Y"),
    "retired": list[RETIRED],
    "annotations": Added(list[_ANNOTATION], []),
    "next_id tentative_from?": int,
}


def schema(family: str) -> Schema:
    clusters = {
        "mstep": MSTEP,
        "statistics": statistics(family),
        "prior": _PRIOR,
        "mixture": mixture(family) | {"correction?": "float[K]"},
        "table": _TABLE,
        "registry": _REGISTRY,
    }
    return {"clusters": clusters, "embedder_id": Added(str, "")}
