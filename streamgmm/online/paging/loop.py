"""Taking rows through the compiled loop, which stops at each row that brings a test to a decision."""

import numpy as np

from streamgmm.online.block import Block
from streamgmm.online.detectors import sequential
from streamgmm.online.detectors.rates import CHANGE, REMEMBERED, SHIFT, WHOLE
from streamgmm.online.detectors.recent import Recent
from streamgmm.online.detectors.settings import DETECTION, SEQUENTIAL
from streamgmm.online.paging import bursts, shifts
from streamgmm.online.settings import EMBEDDING_FEATURES, LEARNING
from streamgmm.online.state import State
from streamgmm.results import Alert


def mark_foreign(state: State, block: Block) -> None:
    if len(axes := state.geometry.embedder.host_null_axes):
        sequential.mark_foreign(
            np.ascontiguousarray(block.x.numpy(force=True)), block.meta, _means(state), axes
        )


def run(state: State, rows: Recent, calibrated: bool) -> list[Alert]:
    detectors, x, meta, alerts, start = state.detectors, rows.x, rows.meta, list[Alert](), 0
    segments, window, hits = detectors.segments, detectors.window, detectors.hits
    segments.make_room(x.shape[1])
    window.make_room(DETECTION.window_rows, x)
    hits.make_room(DETECTION.hit_rows, x)
    tables, model = sequential.Tables(segments.tests, segments.table, segments.vectors), _model(state)
    while start < len(meta):
        stop, hit_count, is_due = sequential.run(
            x, meta, start, _ring(window), _ring(hits), tables, model, _context(state, calibrated), SEQUENTIAL
        )
        window.add_labels(rows, slice(start, stop))
        if hit_count:
            hits.add_labels(rows, start + np.flatnonzero(meta["hits"][start:stop] & REMEMBERED))
        if detectors.incidents:  # the same were open for all of these rows
            is_shifted = segments.tests["open"][meta["segment"][start:stop], SHIFT]
            meta["fresh"][start:stop] &= ~(is_shifted | detectors.is_paused)
        if is_due:
            alerts += _decide(state, int(meta["segment"][stop - 1]))
        start = stop
    return alerts


def _ring(rows: Recent) -> sequential.Ring:
    return sequential.Ring(rows.x, rows.meta, rows.added)


def _means(state: State) -> sequential.Vectors:
    return np.ascontiguousarray(state.clusters.gaussians.means.numpy(force=True))


def _model(state: State) -> sequential.Model:
    means, popular = _means(state), np.array(state.detectors.popular, np.int64)
    return sequential.Model(
        means, state.geometry.host_weights, bursts.rules_of(state), state.muted_ids, popular
    )


def _context(state: State, calibrated: bool) -> sequential.Context:
    stream, geometry, change = state.stream, state.geometry, state.detectors.find(WHOLE, CHANGE)
    features = len(geometry.host_weights)
    # With null axes, another embedder's rows are known one by one, and found no cluster.
    has_null_axes, delay = len(geometry.embedder.host_null_axes), DETECTION.change_delay / stream.learn_share
    near_copy = DETECTION.near_copy * geometry.within / (geometry.overall + 1e-30)
    return sequential.Context(
        near_copy=near_copy * (features >= EMBEDDING_FEATURES),
        false_alarm_rate=float(stream.false_alarm_rate),
        outlier_p_value=LEARNING.outlier_p_value,
        calibrated=calibrated,
        tests_shift=calibrated and features >= DETECTION.min_shift_features,
        change_row=change.alert.row if change else 0,
        suspect_rows=-np.inf if has_null_axes else delay,
    )


def _decide(state: State, segment: int) -> list[Alert]:
    """For each test that a row of this segment has brought to a decision."""
    segments, alerts = state.detectors.segments, list[Alert]()
    for owner in dict.fromkeys((WHOLE, segment)):
        if segments.table["due"][owner]:
            segments.table["due"][owner] = False
            alerts += shifts.examine_step(state, owner)
        for kind in range(SHIFT):
            if segments.tests["evidence"][owner, kind] >= DETECTION.threshold:
                alerts += bursts.decide(state, owner, kind)
    return alerts
