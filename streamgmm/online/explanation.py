"""What an alert says: its summary, and the time, clusters, keywords and samples that explain it."""

import json
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from streamgmm.fields import format_time
from streamgmm.keywords import keywords
from streamgmm.online.alerts import MAX_EXAMPLES, make_alert, percent, resolve
from streamgmm.online.block import Ints, Objects, plain_id
from streamgmm.online.detectors.rates import BAD, CHANGE, FLOOD, SHIFT, STRAYS, STUCK, WHOLE
from streamgmm.online.detectors.recent import Recent
from streamgmm.online.detectors.settings import DETECTION
from streamgmm.online.discovery.memory import FREE
from streamgmm.online.state import State
from streamgmm.results import Alert, AlertKind

_MAX_CLUSTERS, _BACKGROUND_TEXTS = 5, 128

_KINDS: dict[int, AlertKind] = {CHANGE: "embedding_change", SHIFT: "embedding_change", BAD: "bad_input"}
_CAUSES = {STUCK: "repeated_vector", FLOOD: "repeated_vector", SHIFT: "shift", BAD: "unreadable"}
_FINDINGS = {
    "strays": "fit no cluster",
    "odd_length": "have an unusual length, as from a failing embedder",
    "other_embedder": "are far from every cluster, as if from another embedding model",
    "repeated_vector": "are copies of one vector, as from a stuck producer",
    "shift": "lie to one side of their clusters, as if the same words were added to every text",
    "unreadable": "could not be read",
}
_ADVICE = {
    "other_embedder": "If a new embedding model is meant, carry the clusters over with `streamgmm migrate`",
    "shift": "If the change is meant, run `streamgmm state accept`",
}
_RECOVERIES = {
    "anomaly_burst": "anomalies are back at their normal rate",
    "embedding_change": "rows fit the clusters again, and learning has resumed",
    "bad_input": "rows can be read again",
}


def incident(state: State, test: int, segment: int, rows: Recent, hits: float, trials: float) -> Alert:
    """The alert of a test that has just fired, given some of the rows that were its hits."""
    cause, kind = _CAUSES.get(test) or _cause_of_outliers(state, rows), _KINDS.get(test, "anomaly_burst")
    whose = "rows" if segment == WHOLE else "rows of one segment"
    summary = f"{percent(hits / trials)} of the last {trials:.0f} {whose} {_FINDINGS[cause]}"
    summary += _remark(state, test, cause)
    alert = make_alert(
        kind, _latest_row(state), summary, rows.ids[-MAX_EXAMPLES:], None, _busiest(state, rows)
    )
    key = alert.key if segment == WHOLE else f"{alert.key}/segment-{segment}"
    name = state.detectors.segments.names[segment]
    alert = replace(alert, key=key, segment=name, cause=cause, affected_rows=int(hits))
    return _explained(state, alert, rows.ids, rows.texts, rows.kept)


def resolution(state: State, alert: Alert, summary: str | None = None) -> Alert:
    """With a summary of its own, it comes between two batches."""
    row = state.rows_seen if summary else _latest_row(state)
    return replace(resolve(alert, row, summary or _RECOVERIES[alert.kind]), event_time=_event_time(state))


def notices(state: State, alerts: list[Alert]) -> list[Alert]:
    """These, each explained by the newest rows of its cluster."""
    return [_explained_notice(state, alert) for alert in alerts]


def _explained_notice(state: State, alert: Alert) -> Alert:
    assert alert.cluster_id is not None
    memory = state.memory
    slots = memory.of_cluster(alert.cluster_id)[-DETECTION.explained_rows :]
    kept = state.detectors.window.kept_at(memory.slots["clock"][slots[-MAX_EXAMPLES:]])
    clusters = list(dict.fromkeys(_public(state, [alert.cluster_id, *alert.cluster_ids]).tolist()))
    alert = replace(alert, cluster_id=clusters[0], cluster_ids=clusters)
    return _explained(state, alert, memory.ids[slots], memory.texts[slots], kept)


def _remark(state: State, test: int, cause: str) -> str:
    """Advice must be safe even if the cause is misjudged, so it is first to check the producer."""
    if test == STRAYS:
        return f" (the false alarm rate is {percent(state.stream.false_alarm_rate)})"
    if test not in (CHANGE, SHIFT):
        return ""
    effect = "Learning from them has stopped" + ", and every row is flagged" * (test == CHANGE)
    first_step = "Check the producer: this ends by itself once the rows are as before"
    return ". ".join(["", effect, first_step, *([_ADVICE[cause]] if cause in _ADVICE else [])])


def _busiest(state: State, rows: Recent) -> list[int]:
    ids = _public(state, rows.meta["cluster_id"][~rows.meta["bad"]]).tolist()
    return [cluster_id for cluster_id, _ in Counter(ids).most_common(_MAX_CLUSTERS)]


def _cause_of_outliers(state: State, rows: Recent) -> str:
    if 2 * rows.meta["odd_norm"].sum() > len(rows):
        return "odd_length"
    geometry = state.geometry
    is_foreign = len(rows) > 1 and geometry.embedder.is_another_model(rows.x)
    return "other_embedder" if is_foreign else "strays"


def _explained(state: State, alert: Alert, ids: Objects, texts: Objects, kept: Objects) -> Alert:
    """By these rows, the oldest first."""
    newest = zip(ids[-MAX_EXAMPLES:], texts[-MAX_EXAMPLES:], kept[-MAX_EXAMPLES:], strict=True)
    return replace(
        alert,
        event_time=_event_time(state),
        cluster_name=state.cluster_names.get(alert.cluster_ids[0]) if alert.cluster_ids else None,
        keywords=_keywords(state, [text for text in texts if text]),
        samples=[_sample(*row) for row in newest if row[1] or row[2]],
    )


def _sample(row_id: Any, text: str | None, kept: object) -> dict[str, Any]:
    own = {"id": None if row_id is None else plain_id(row_id)} | ({"text": text} if text else {})
    return own | (json.loads(str(kept)) if kept else {}) | own


def _keywords(state: State, texts: list[str]) -> list[str]:
    """Against earlier traffic. Discovery runs ahead of the tests, so its latest rows are left out."""
    if not texts:
        return []
    memory = state.memory
    earlier = np.flatnonzero((memory.slots["clock"] <= state.updated_at) & (memory.slots["kind"] != FREE))
    others = _some_texts(memory.texts[earlier]) + _some_texts(state.detectors.window.texts)
    return keywords(texts + others, np.repeat([0, 1], [len(texts), len(others)]), 2)[0]


def _some_texts(texts: Objects) -> list[str]:
    return list(filter(None, texts[:: len(texts) // _BACKGROUND_TEXTS + 1]))


def _public(state: State, ids: Ints | list[int]) -> Ints:
    return state.clusters.registry.public_ids(np.asarray(ids, np.int64))


def _latest_row(state: State) -> int:
    return int(state.detectors.window.meta["row"].max())


def _event_time(state: State) -> str | None:
    """That of the latest row that has one."""
    meta = state.detectors.window.meta
    clocks = np.where(np.isnan(meta["time"]), 0, meta["clock"])
    return format_time(float(meta["time"][clocks.argmax()])) if clocks.any() else None
