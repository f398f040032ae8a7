"""Taking rows through the compiled loop, which stops at each row that brings a test to a decision."""

import numpy as np

from streamgmm.online.block import Ints, Mask
from streamgmm.online.detectors import sequential
from streamgmm.online.detectors.rates import CHANGE, FLOOD, SHIFT, WHOLE
from streamgmm.online.detectors.recent import Recent
from streamgmm.online.detectors.settings import DETECTION, SEQUENTIAL
from streamgmm.online.paging import bursts, shifts
from streamgmm.online.settings import EMBEDDING_FEATURES, LEARNING
from streamgmm.online.state import State
from streamgmm.results import Alert

_REMEMBERED = ~np.uint8(1 << FLOOD)  # of the tests' bits; any popular text would be a hit of this one


def run(state: State, rows: Recent, calibrated: bool) -> list[Alert]:
    meta, segments, alerts, start = rows.meta, state.detectors.segments, list[Alert](), 0
    muted = _among(meta["cluster_id"], state.muted_ids)
    compiled_rows = sequential.Rows(rows.x, meta, muted, _among(meta["fingerprint"], state.detectors.popular))
    segments.make_room(state.n_features)
    means, weights = state.clusters.gaussians.means.cpu().contiguous(), state.geometry.weights.cpu()
    model = sequential.Model(means.numpy(), weights.numpy(), bursts.rules_of(state))
    while start < len(rows):
        tables, context = sequential.tables_of(segments), _context(state, calibrated)
        last = sequential.run(start, compiled_rows, tables, model, context, SEQUENTIAL)
        _remember(state, rows[start : last + 1])
        if last < len(rows):
            alerts += _decide(state, int(meta["segment"][last]))
        start = last + 1
    return alerts


def _among(values: Ints, wanted: Ints | list[int]) -> Mask:
    return np.isin(values, wanted) if len(wanted) else np.zeros(len(values), np.bool_)


def _context(state: State, calibrated: bool) -> sequential.Context:
    stream, geometry = state.stream, state.geometry
    changes = (incident.alert.row for incident in state.detectors.incidents if incident.test == CHANGE)
    # With null axes, another embedder's rows are known one by one, and found no cluster.
    has_null_axes, delay = len(geometry.embedder.null_axes), DETECTION.change_delay / stream.learn_share
    is_wide = state.n_features >= EMBEDDING_FEATURES
    return sequential.Context(
        near_copy=DETECTION.near_copy * geometry.within / (geometry.overall + 1e-30) * is_wide,
        false_alarm_rate=float(stream.false_alarm_rate),
        outlier_p_value=LEARNING.outlier_p_value,
        calibrated=calibrated,
        tests_shift=calibrated and state.n_features >= DETECTION.min_shift_features,
        change_row=next(changes, 0),
        suspect_rows=-np.inf if has_null_axes else delay,
    )


def _remember(state: State, rows: Recent) -> None:
    """The same incidents were open for all of these rows."""
    detectors, meta = state.detectors, rows.meta
    detectors.window.add(rows, DETECTION.window_rows)
    if len(hits := (meta["hits"] & _REMEMBERED).nonzero()[0]):
        detectors.hits.add(rows[hits], DETECTION.hit_rows)
    if detectors.incidents:
        shifted = detectors.segments.tests["open"][:, SHIFT]
        meta["fresh"] &= ~(shifted[meta["segment"]] | detectors.is_paused)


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
