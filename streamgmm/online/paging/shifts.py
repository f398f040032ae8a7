"""Deciding on a step of rows whose mean residual has jumped. See detectors/shift.py."""

from dataclasses import replace

import numpy as np

from streamgmm.online.detectors import attribution
from streamgmm.online.detectors.rates import CHANGE, OUTLIERS, SHIFT, STRAYS, WHOLE
from streamgmm.online.detectors.recent import Recent
from streamgmm.online.detectors.segments import OFFSET, SUMS, USUAL
from streamgmm.online.detectors.sequential import exceeds_chance
from streamgmm.online.detectors.settings import DETECTION, SEQUENTIAL
from streamgmm.online.detectors.shift import Shift, effective_count
from streamgmm.online.paging.outcomes import dismiss, open_incident, resolve_incident
from streamgmm.online.state import State
from streamgmm.results import Alert

_STEPS = 2  # in a row, to open a shift or to resolve it


def examine_step(state: State, segment: int) -> list[Alert]:
    segments, rows = state.detectors.segments, _latest(state, segment, SEQUENTIAL.step_rows)
    test = segments.tests[segment, SHIFT]
    if not (shift := _shift_of(state, rows)):
        test["evidence"] = 0
        return []
    if test["open"]:
        differs = shift.share_of(segments.vectors[OFFSET, segment]) < DETECTION.shift_left
        differs |= segment != WHOLE and not shift.is_real(state.geometry)  # it may have been a passing story
        test["affected"] += 0 if differs else SEQUENTIAL.step_rows
    else:
        # A segment's steps are slow, so one that also has rows from before the shift must count.
        may_have_begun = (
            segment != WHOLE and not test["evidence"] and shift.carried <= DETECTION.shift_carried
        )
        differs = _has_begun(state, segment) if may_have_begun else _is_real(state, segment, shift)
        differs = differs and not _is_anothers(state, segment)
    if not test["evidence"]:
        test["onset"] = rows.meta["clock"][0]
    test["evidence"] = test["evidence"] + 1 if differs else 0
    if test["evidence"] < _STEPS:
        return []
    return resolve_incident(state, segment, SHIFT) if test["open"] else _open(state, segment, shift)


def is_likely(state: State, segment: int) -> bool:
    """Whether a shift is likely to open within the next steps."""
    segments = state.detectors.segments
    test, entry = segments.tests[segment, SHIFT], segments.table[segment]
    if test["open"] or test["evidence"]:
        return not test["open"]
    can_tell = test["trials"] >= DETECTION.min_shift_rows / 2 and (segment == WHOLE or entry["steps"])
    is_moving = entry["moved"] or (can_tell and _is_moving(state, segment))
    return bool(is_moving) and _has_begun(state, segment)


def _has_begun(state: State, segment: int) -> bool:
    """Whether the very latest rows are shifted."""
    shift = _shift_of(state, _latest(state, segment, DETECTION.min_shift_rows))
    return shift is not None and _is_real(state, segment, shift)


def _is_moving(state: State, segment: int) -> bool:
    """Whether the mean residual of the step so far is far from that of the steps before."""
    segments = state.detectors.segments
    rows, vectors = segments.tests["trials"][segment, SHIFT], segments.vectors[:, segment]
    gap = np.square(vectors[SUMS] / rows - vectors[USUAL]) @ state.geometry.host_weights
    return exceeds_chance(gap, segments.table["squares"][segment], rows, SEQUENTIAL)


def _latest(state: State, segment: int, count: int) -> Recent:
    window = state.detectors.window
    return window.latest(window.of_segment(segment) & window.meta["fresh"], count)


def _shift_of(state: State, rows: Recent) -> Shift | None:
    means = state.clusters.gaussians.means.cpu().numpy()
    return Shift.of(rows.x, means, state.geometry) if len(rows) >= DETECTION.min_shift_rows else None


def _is_real(state: State, segment: int, shift: Shift) -> bool:
    """A segment may have a subject of its own, so it is compared with its earlier rows, if there are any."""
    if segment == WHOLE:
        return shift.is_real(state.geometry, effective_count(state.clusters.table["count"]))
    if not shift.is_real(state.geometry):
        return False
    earlier = _latest(state, segment, DETECTION.window_rows)[: -(_STEPS + 1) * SEQUENTIAL.step_rows]
    if before := _shift_of(state, earlier):
        had_it = before.share_of(shift.offset) >= DETECTION.shift_left
        return not had_it and shift.is_real(state.geometry, before.clusters)
    return _share_of_usual(state, segment, shift) < DETECTION.usual_shift


def _share_of_usual(state: State, segment: int, shift: Shift) -> float:
    """How much of the offset the segment's usual mean residual has."""
    return replace(shift, offset=state.detectors.segments.vectors[USUAL, segment]).share_of(shift.offset)


def _is_anothers(state: State, segment: int) -> bool:
    """Whether a shift of the whole stream is one segment's, or that of a segment is the whole stream's."""
    tests, rows = state.detectors.segments.tests, _latest(state, WHOLE, SEQUENTIAL.step_rows)
    is_one = attribution.is_one_segment(tests, np.bincount(rows.meta["segment"], minlength=len(tests)))
    return is_one if segment == WHOLE else not is_one and is_likely(state, WHOLE)


def _open(state: State, segment: int, shift: Shift) -> list[Alert]:
    """A slow segment's flagged rows may have paged for it already. Then that incident goes on as this one."""
    detectors, rows = state.detectors, _STEPS * SEQUENTIAL.step_rows
    paged = detectors.close(segment, STRAYS)
    detectors.close(segment, OUTLIERS)
    alerts = open_incident(state, segment, SHIFT, rows, rows)
    detectors.segments.vectors[OFFSET, segment] = shift.offset
    detectors.segments.tests["evidence"][segment, SHIFT] = 0
    dismiss(state, (WHOLE,), CHANGE)
    if paged:
        detectors.incidents[-1] = replace(detectors.incidents[-1], alert=replace(paged, cause="shift"))
    return [] if paged else alerts
