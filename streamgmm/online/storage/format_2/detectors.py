"""Calibration, the incident tests, their alerts, and the rows that wait for a test or an update."""

import math
from typing import Any

from streamgmm.online.storage.formats import BASELINE, GEOMETRY, ID, MODEL, NORMS, RESP, rows
from streamgmm.online.storage.schema import Added, Schema, record

_ALERT: Any = record(
    kind=str,
    state=str,
    key=str,
    row=int,
    time=str,
    summary=str,
    examples=list,
    cluster_id=ID,
    event_time=Added(str | None, None),
    segment=Added(str | None, None),
    cause=Added(str | None, None),
    cluster_name=Added(str | None, None),
    cluster_ids=Added(list[int], []),
    affected_rows=Added(int | None, None),
    keywords=Added(list[str], []),
    samples=Added(list[dict[str, Any]], []),
)
_STREAM: Any = MODEL["stream"]
_INCIDENT: Any = record(segment=int, test=int, alert=_ALERT, onset=int)
_EMBEDDER = {"minor_axes": "float[M,D]", "usual_variance": float, "null_axes": "float[N,D]"}


def meta(n: str) -> Schema:
    return {
        "clock fingerprint cluster": f"int64[{n}]",
        "distance z_score p_value log_norm": f"float64[{n}]",
        "bad fresh odd_norm": f"bool[{n}]",
        "slot": Added(f"int64[{n}]", -1),
        "row explained_since cluster_id segment": Added(f"int64[{n}]", 0),
        "time": Added(f"float64[{n}]", math.nan),
        "foreign troubled": Added(f"bool[{n}]", False),
        "trials hits": Added(f"uint8[{n}]", 0),
    }


def _recent(n: str) -> Schema:
    """While it is empty, its rows have no width."""
    return {"x": f"float[{n},...]", "meta": meta(n), "ids texts kept": (list, n), "added": int}


SEGMENT_COLUMNS = {
    "last_seen steps": "int64[segments]",
    "squares": "float64[segments]",
    "held moved due": "bool[segments]",
}
TEST_COLUMNS = {
    "evidence ceiling hits trials usual_hits usual_trials incident_hits incident_trials": "float64[tests]",
    "last_trial last_hit onset affected vector": "int64[tests]",
    "open accepted apart": "bool[tests]",
}
_DETECTORS: Schema = {
    "segments": {
        "names": (list[str | None], "segments"),
        "table": SEGMENT_COLUMNS,
        "flat_tests": TEST_COLUMNS,
        "vectors": "float64[...]",
    },
    "incidents": list[_INCIDENT],
    "surges": {"evidence": dict[str, float]},
    "window": _recent("window"),
    "hits": _recent("hits"),
    "popular": list[int],
    "ended": list[tuple[int, int, int]],
    "postponed": bool,
    "expected": Added(list[int], []),
}
SCHEMA: Schema = {
    "stream": _STREAM | {"max_junk": Added(Any, 0.01)},
    "standardiser": {"level deviation offset": "float64[K]"},
    "baseline": BASELINE,
    "norms": NORMS,
    "geometry": GEOMETRY | {"embedder": _EMBEDDER},
    "detectors": _DETECTORS,
    "pending?": rows("P") | {"meta": meta("P"), "resp?": RESP},
    "alerts": list[_ALERT],
}
