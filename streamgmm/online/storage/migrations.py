"""From any released format to the present one. What goes into a step, and what comes out, is validated."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamgmm.online.storage.file import Snapshot
from streamgmm.online.storage.format_2 import format_2
from streamgmm.online.storage.format_2.detectors import SEGMENT_COLUMNS, TEST_COLUMNS, meta
from streamgmm.online.storage.formats import format_1
from streamgmm.online.storage.schema import Values, validated

_RENAMED_IN_2 = {
    "watch": "detectors", "waiting": "pending", "notes": "meta",
    "shares": "resp", "recipe": "mstep", "blur": "shrinkage", "doubt": "correction", "luck": "sampling_key",
    "strangeness": "z_score", "yardstick": "standardiser", "handicap": "offset", "roster": "table",
    "share": "count", "usual_share": "peak_share", "settled_at": "quiet_until",
    "mean_evidence": "mean_rows", "level_evidence": "level_rows", "signature": "embedder",
    "quiet_axes": "minor_axes", "dead_axes": "null_axes", "usual_activity": "usual_variance",
    "next_id": "registry.next_id", "retired": "registry.retired",
}  # fmt: skip
_TESTS_IN_2 = {"burst": [1, 2], "change": [0], "bad_input": [5]}  # their positions; the first one pages
_DROPPED_IN_2 = (".flagged", ".lasting_share", "expectant")


def present_values(snapshot: Snapshot) -> Values:
    values: Values = snapshot.state | snapshot.arrays
    if snapshot.format_version == 1:
        values = values_of_format_1({"fields": snapshot.state}, snapshot.arrays)
        values |= {name: array for name, array in snapshot.arrays.items() if name.startswith("warm_up.")}
        family = values.get("learner.clusters.recipe.covariance_type", "")
        values = _to_format_2(validated(values, format_1(family)))
    return validated(values, format_2(values.get("clusters.mstep.covariance_type", "")))


def values_of_format_1(tree: Any, arrays: Values) -> Values:
    """It nests JSON that names its arrays. Blocks of rows in a list become one block."""
    parts: dict[str, list[Any]] = {}
    for name, value in _leaves("", tree, arrays):
        parts.setdefault(name.lstrip("."), []).append(value)
    return {name: _joined(values) for name, values in parts.items() if values[0] is not None}


def renamed_in_2(values: Values) -> Values:
    paths = (name.removeprefix("learner.").split(".") for name in values)
    names = (".".join(_RENAMED_IN_2.get(word, word) for word in path) for path in paths)
    return dict(zip(names, values.values(), strict=True))


def _leaves(name: str, node: Any, arrays: Values) -> Iterator[tuple[str, Any]]:
    match node:
        case {"fields": parts} | {"records": parts} if node.get("class") != "Test":
            for field, part in parts.items():
                yield from _leaves(f"{name}.{field}", part, arrays)
        case list() if name.endswith((".waiting", ".unfinished")):
            for block in node:
                yield from _leaves(name, block, arrays)
        case {"tensor": key} | {"array": key}:
            yield name, arrays.get(key)
        case _:
            yield name, _plain(node)


def _plain(node: Any) -> Any:
    match node:
        case {"fields": parts}:
            return {field: _plain(part) for field, part in parts.items()}
        case {"objects": items}:
            return items
    return list(map(_plain, node)) if isinstance(node, list) else node


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    return [item for part in parts for item in part] if isinstance(parts[0], list) else np.concatenate(parts)


def _to_format_2(old: Values) -> Values:
    values = {name: value for name, value in renamed_in_2(old).items() if not name.endswith(_DROPPED_IN_2)}
    columns = ("id", "born_at", "split_from", "surge_evidence")
    ids, born_at, parents, evidence = (values.pop(f"clusters.table.{name}").tolist() for name in columns)
    values["clusters.registry.live"] = [
        {"id": id, "born_at": row, "split_from": None if parent < 0 else parent}
        for id, row, parent in zip(ids, born_at, parents, strict=True)
    ]
    values["detectors.surges.evidence"] = {
        str(id): nats for id, nats in zip(ids, evidence, strict=True) if nats
    }
    values["rows_seen"] = values.pop("rows_before") + values["clock"]
    return _detectors_in_2(values) | _discovery_in_2(values)


def _detectors_in_2(old: Values) -> Values:
    """The tests keep their evidence and their incidents. Of an unfinished step, the bad rows still count."""
    moved = {name.replace("detectors.unfinished.", "detectors.hits."): value for name, value in old.items()}
    values = _blank_detectors() | moved
    if len(bad := values["detectors.hits.meta.bad"]):
        values = {name: value for name, value in values.items() if name in moved or ".hits.meta." not in name}
        values["detectors.hits.meta.hits"] = bad.astype(np.uint8) << _TESTS_IN_2["bad_input"][0]
        values |= {"detectors.hits.kept": [None] * len(bad), "detectors.hits.added": len(bad)}
    for name, positions in _TESTS_IN_2.items():
        test = values.pop(f"detectors.{name}")
        for column, value in _test_in_2(test, bad if name == "bad_input" else bad[:0], old["clock"]).items():
            values[f"detectors.segments.flat_tests.{column}"][positions] = value
        if test["open"]:
            incident = {"segment": 0, "test": positions[0], "alert": test["open"], "onset": old["clock"]}
            values["detectors.incidents"].append(incident)
    return values


def _test_in_2(test: Values, bad: Any, clock: int) -> Values:
    """An open incident's rate was not kept, and with a high one it resolves as soon as it did."""
    evidence, hits, trials = test["evidence"], test["hits"], test["trials"]
    gain = bad.sum() * math.log(0.1 / 0.01) + (~bad).sum() * math.log(0.9 / 0.99)
    if not test["open"] and evidence + gain > 0:
        evidence, hits, trials = evidence + gain, hits + bad.sum(), trials + len(bad)
    columns = {"evidence": evidence, "ceiling": evidence, "hits": hits, "affected": hits, "trials": trials}
    incident = {"open": True, "incident_hits": 64, "incident_trials": 64} if test["open"] else {}
    return columns | incident | {"last_trial": clock}


def _blank_detectors() -> Values:
    """With the whole stream as the only segment."""
    values: Values = {"incidents": [], "popular": [], "ended": [], "postponed": False, "surges.evidence": {}}
    values |= {"segments.names": [None], "segments.vectors": np.zeros((4, 1, 0))}
    tables = {"segments.table": (SEGMENT_COLUMNS, 1), "segments.flat_tests": (TEST_COLUMNS, 7)}
    for ring in ("window", "hits"):
        values |= {f"{ring}.{name}": [] for name in ("ids", "texts", "kept")}
        values |= {f"{ring}.x": np.zeros((0, 0)), f"{ring}.added": 0}
        tables[f"{ring}.meta"] = (meta(""), 0)
    for table, (schema, size) in tables.items():
        for columns, kind in schema.items():
            dtype = getattr(kind, "kind", kind).partition("[")[0]
            values |= {f"{table}.{column}": np.zeros(size, dtype) for column in columns.split()}
    return {f"detectors.{name}": value for name, value in values.items()}


def _discovery_in_2(values: Values) -> Values:
    """No topic is emerging, and the far outliers (kind 3) are recent rows (kind 2) like any other."""
    new = {"memory.slots.kind": np.minimum(values["memory.slots.kind"], 2), "clusters.registry.young": []}
    return new | {f"emerging.{name}.means": values["memory.x"][:0] for name in ("young", "candidates")}
