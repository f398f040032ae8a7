"""The remembered rows, and the topics that have no shape yet."""

import math

from streamgmm.online.storage.formats import SLOTS, rows
from streamgmm.online.storage.schema import Added, Schema


def _groups(n: str) -> Schema:
    table = {
        "mean_rows level_rows level level_variance recent evidence": Added(f"float64[{n}]", 0),
        "last_seen active_until first_seen last_occasion retry_at": Added(f"int64[{n}]", 0),
        "occasions earlier far flood_rows": Added(f"int64[{n}]", 0),
        "announced": Added(f"bool[{n}]", False),
    }
    return {"means": f"float[{n},D]", "table": table}


SCHEMA: Schema = {
    "memory": rows("S")
    | {
        "slots": SLOTS
        | {
            "sampling_key": "float64[S]",
            "time": Added("float64[S]", math.nan),
            "candidate": Added("int64[S]", 0),
        }
    },
    "emerging": {
        "young": _groups("Y"),
        "candidates": _groups("C"),
        "recurrence": {"fingerprints clocks": Added("int64[A]", 0), "is_usual": Added(bool, False)},
        "in_runs paused": Added(bool, False),
        "recent_births room_wanted": Added(int, 0),
    },
}
