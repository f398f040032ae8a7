"""What follows from opening an incident, and from resolving it."""

from streamgmm.online import explanation
from streamgmm.online.detectors.incidents import Incident
from streamgmm.online.detectors.rates import CHANGE, OUTLIERS, SHIFT, STRAYS, WHOLE
from streamgmm.online.detectors.sequential import restart
from streamgmm.online.detectors.settings import DETECTION, SEQUENTIAL
from streamgmm.online.state import State
from streamgmm.results import Alert


def open_incident(state: State, segment: int, kind: int, affected: float, trials: float) -> list[Alert]:
    """Returns its alert, unless it pages nobody."""
    detectors, alerts = state.detectors, []
    test = detectors.segments.tests[segment, kind]
    if kind != OUTLIERS:
        rows = detectors.hit_rows(segment, kind)
        alerts = [explanation.incident(state, kind, segment, rows, affected, trials)]
        detectors.incidents.append(Incident(segment, kind, alerts[0], int(test["onset"])))
    if kind in (CHANGE, SHIFT):
        _stop_learning(state, segment, int(test["onset"]))
    test["open"], test["affected"] = True, affected
    return [] if kind in detectors.expected else alerts


def resolve_incident(state: State, segment: int, kind: int) -> list[Alert]:
    detectors = state.detectors
    if segment == WHOLE and kind != SHIFT:  # a slow segment's evidence may still date from it
        dismiss(state, range(1, len(detectors.segments.names)), kind)
    alert = detectors.close(segment, kind)
    return [explanation.resolution(state, alert)] if alert else []


def dismiss(state: State, segments: range | tuple[int, ...], kind: int) -> None:
    """Drop the evidence of these segments' tests, unless it is that of a recovery."""
    tests = state.detectors.segments.tests[:, kind]
    for segment in segments:
        if not tests["open"][segment]:
            restart(tests[segment], False, SEQUENTIAL)


def _stop_learning(state: State, segment: int, onset: int) -> None:
    """From the rows just before the incident too. What other tests have made of them is void."""
    detectors, window = state.detectors, state.detectors.window
    since = min(window.latest(window.of_segment(segment), DETECTION.change_delay).meta["clock"][0], onset)
    for meta in (rows.meta for rows in state.pending):
        is_theirs = (meta["segment"] == segment) | (segment == WHOLE)
        meta["fresh"] &= ~(is_theirs & (meta["clock"] >= since) & (meta["clock"] <= detectors.clock))
    for kind in (STRAYS, OUTLIERS):
        dismiss(state, range(len(detectors.segments.names)) if segment == WHOLE else (WHOLE, segment), kind)
