"""What an operator can do about incidents: accept them, expect them, and have rows taken out of them."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from streamgmm.errors import InputError
from streamgmm.mixture.estep import assign
from streamgmm.online import explanation, review
from streamgmm.online.alerts import without_rows
from streamgmm.online.block import Records, on_device, on_host
from streamgmm.online.calibration import Baseline, NormRange
from streamgmm.online.detectors.incidents import Incident
from streamgmm.online.detectors.rates import BAD, CHANGE, FLOOD, OUTLIERS, SHIFT, STRAYS, STUCK, WHOLE
from streamgmm.online.detectors.recent import Recent
from streamgmm.online.detectors.segments import USUAL
from streamgmm.online.detectors.settings import DETECTION
from streamgmm.online.detectors.shift import Shift
from streamgmm.online.state import State
from streamgmm.results import Alert

_FOREIGN, _ACCEPTED = "other_embedder", "accepted as the new normal"
_MATCHED_QUANTILE = 0.95


def accept(state: State) -> list[Alert]:
    """Resolve the open incidents, and take their traffic as normal from now on. Call it between batches."""
    detectors = state.detectors
    if any(incident.test == CHANGE and incident.alert.cause == _FOREIGN for incident in detectors.paged):
        raise InputError(
            "rows from another embedding model cannot be accepted: carry the clusters over to it with "
            "`streamgmm migrate`, or start afresh with `consume --replace-model`"
        )
    if not detectors.paged:
        return []
    resolved = [explanation.resolution(state, alert, _ACCEPTED) for alert in state.open_incidents]
    review.forget_discarded(state)
    for incident in sorted(detectors.paged, key=lambda incident: incident.test == SHIFT):
        _make_normal(state, incident)  # a shift last, as it changes the frame
        detectors.close(incident.segment, incident.test)
    detectors.segments.table["held"], state.emerging.paused = False, detectors.is_paused
    state.version += 1
    return state.recorded(resolved)


def expect_cut_over(state: State, former_features: int) -> None:
    """Let the rows of the embedder before a migration page nobody, until the producers have gone over.

    They still open incidents, which keep the model from learning them.
    """
    is_unreadable = former_features != state.n_features
    state.detectors.expected = [BAD] if is_unreadable else [CHANGE, STRAYS, STUCK, SHIFT]


def forget_rows(state: State, ids: Collection[str]) -> None:
    """Take the rows whose ids, as text, are these out of the detectors and the latest alerts."""
    state.detectors.forget(ids)
    state.alerts = [without_rows(alert, ids) for alert in state.alerts]


def _make_normal(state: State, incident: Incident) -> None:
    detectors, segment, kind = state.detectors, incident.segment, incident.test
    tests, rows = detectors.segments.tests[segment], _rows_of(state, incident)
    if kind in (STUCK, FLOOD):
        detectors.add_popular(tests["vector"][[kind]])
    elif kind == BAD:
        _make_usual(tests[BAD], segment)
    elif segment == WHOLE and (shift := _shift_of(state, rows, kind)):
        _follow_shift(state, rows, shift)
        detectors.close(WHOLE, OUTLIERS)
    else:
        if segment == WHOLE and len(rows):
            state.baseline = Baseline(rows.meta["z_score"].copy())
            state.norms = NormRange.covering(rows.meta["log_norm"], state.norms)
        # The clusters are shared, so they come to a shifted segment only as they learn its rows.
        detectors.segments.table["steps"][segment] *= kind != SHIFT
        _make_usual(tests[STRAYS], segment)
        _make_usual(tests[OUTLIERS], segment)
        detectors.close(segment, OUTLIERS)


def _make_usual(test: Records, segment: int) -> None:
    """The incident becomes the test's history. With none, its next rows do."""
    test["usual_hits"], test["usual_trials"] = test["incident_hits"], test["incident_trials"]
    test["accepted"], test["apart"] = True, segment != WHOLE


def _rows_of(state: State, incident: Incident) -> Recent:
    """The latest distinct rows, from just before the incident fired."""
    meta = state.detectors.window.meta
    since = incident.alert.row - DETECTION.min_rows
    return state.detectors.window.latest(meta["fresh"] & (meta["row"] > since), DETECTION.window_rows)


def _shift_of(state: State, rows: Recent, kind: int) -> Shift | None:
    """Another test may have been the first to fire on one."""
    if len(rows) < DETECTION.min_shift_rows:
        return None
    shift = Shift.of(rows.x, state.clusters.gaussians.means.cpu().numpy(), state.geometry)
    return shift if kind == SHIFT or shift.is_real(state.geometry) else None


def _follow_shift(state: State, rows: Recent, shift: Shift) -> None:
    """Move the frame, so that the rows are where they used to be and all that was learned holds again."""
    old, centre, clusters = state.frame, state.geometry.centre, state.clusters
    scale = max(shift.scale, DETECTION.shift_scale)
    origin = (1 - scale) * centre + on_device(shift.offset, centre)
    state.frame = replace(old, centre=old.inverse_transform(origin), scale=old.scale * scale)
    x = (on_device(rows.x, centre) - origin) / scale
    state.norms = NormRange.of(on_host(state.frame.log_norms(x)), state.n_features)

    scores = assign(clusters.mixture, x)[0]
    # The levels are matched in the tail, which sets the threshold. The rows may also differ in shape.
    high = float(np.quantile(state.baseline.values, _MATCHED_QUANTILE))
    ratios = np.cbrt(on_host(scores.distance)) / state.standardiser.usual_roots(on_host(scores.cluster), high)
    clusters.scale_levels(float(np.quantile(ratios, _MATCHED_QUANTILE)))
    state.standardiser = clusters.standardiser()
    state.pending = []  # their distances are by the old levels
    state.detectors.window, state.detectors.hits = Recent(), Recent()
    segments = state.detectors.segments
    segments.restart_steps()
    segments.vectors[USUAL] = segments.table["steps"] = 0
