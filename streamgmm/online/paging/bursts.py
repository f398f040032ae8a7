"""Deciding on a test of a rate whose evidence has reached the threshold. One fault is to be one page."""

import numpy as np
from scipy.special import ndtr, ndtri

from streamgmm.online.block import Ints, Records
from streamgmm.online.detectors import attribution
from streamgmm.online.detectors.attribution import DISMISS, WAIT, Counts, Verdict
from streamgmm.online.detectors.rates import BAD, CHANGE, FLOOD, STRAYS, STUCK, WHOLE, rules
from streamgmm.online.detectors.recent import Recent
from streamgmm.online.detectors.segments import FOLLOWED
from streamgmm.online.detectors.sequential import restart
from streamgmm.online.detectors.settings import DETECTION, SEQUENTIAL
from streamgmm.online.paging import shifts
from streamgmm.online.paging.outcomes import dismiss, open_incident, resolve_incident
from streamgmm.online.settings import EMBEDDING_FEATURES
from streamgmm.online.state import State
from streamgmm.results import Alert


def rules_of(state: State) -> Records:
    stream = state.stream
    return rules(stream.false_alarm_rate, stream.max_junk, len(state.baseline.values), state.emerging.in_runs)


def decide(state: State, owner: int, kind: int) -> list[Alert]:
    """For the test of this kind that the segment `owner` has."""
    detectors, alerts = state.detectors, []
    tests = detectors.segments.tests[:, kind]
    if tests["open"][owner]:
        if kind in (STRAYS, STUCK) and (incident := detectors.find(owner, kind)):
            detectors.ended.append((owner, incident.onset, detectors.clock))
        return resolve_incident(state, owner, kind)
    counts = _counts(state, owner, kind, int(tests["onset"][owner]))
    verdict = _objection(state, owner, kind, counts) or _attribute(state, owner, kind, counts)
    if verdict is WAIT:
        tests["evidence"][owner] = np.nextafter(DETECTION.threshold, 0)  # so its next hit asks again
        return []
    for segment in (*verdict.usual, *verdict.faulty):
        test = tests[segment]
        if segment != owner:
            _hand_over(state, owner, segment, kind, counts)
        if segment in verdict.faulty:
            alerts += open_incident(state, segment, kind, test["affected"], test["trials"])
        else:
            test["apart"] = segment != WHOLE
        restart(test, True, SEQUENTIAL)
    dismiss(state, (owner,) if verdict is DISMISS else (owner, WHOLE), kind)
    return alerts


def _hand_over(state: State, owner: int, segment: int, kind: int, counts: Counts) -> None:
    """Give another segment's test its part of what the owner's has counted."""
    segments = state.detectors.segments
    ours, theirs = segments.tests[owner, kind], segments.tests[segment, kind]
    theirs["vector"], theirs["onset"] = ours["vector"], ours["onset"]
    theirs["hits"], theirs["trials"] = counts.of_segment(segment)
    theirs["affected"] = theirs["hits"]
    if kind == STUCK:
        segments.vectors[FOLLOWED, segment] = segments.vectors[FOLLOWED, owner]


def born_at(state: State) -> Ints:
    """In the order of the registry's `all_ids`."""
    return np.concatenate([state.clusters.registry.born_at, state.clusters.registry.young_born_at])


def _counts(state: State, owner: int, kind: int, since: int) -> Counts:
    tests = state.detectors.segments.tests[:, kind]
    return Counts.of(state.detectors.window.meta, kind, tests[owner], len(tests), since)


def _objection(state: State, owner: int, kind: int, counts: Counts) -> Verdict | None:
    """Where the hits have a harmless cause, or one that another test is about to name."""
    tests = state.detectors.segments.tests
    if kind == BAD:
        return None
    if kind in (STUCK, FLOOD):
        return _objection_to_copies(tests, owner, kind)
    if kind == CHANGE:
        is_paged = attribution.is_one_segment(tests, counts.hits) or _is_more_junk(state)
        if is_paged or _could_be_topics(state, state.detectors.hit_rows(owner, kind)):
            return DISMISS
    elif verdict := _objection_to_strays(state, owner, kind):
        return verdict
    suspects = {WHOLE, owner, int(counts.hits.argmax())}
    return WAIT if any(shifts.is_likely(state, segment) for segment in suspects) else None


def _objection_to_copies(tests: Records, owner: int, kind: int) -> Verdict | None:
    test, other = tests[owner, kind], tests[[WHOLE, owner], STUCK + FLOOD - kind]
    if (other["open"] & (other["vector"] == test["vector"])).any():
        return DISMISS
    return WAIT if owner == WHOLE and test["hits"] < DETECTION.stuck_copies else None


def _objection_to_strays(state: State, owner: int, kind: int) -> Verdict | None:
    tests, rows = state.detectors.segments.tests, state.detectors.hit_rows(owner, kind)
    if tests["evidence"][WHOLE, CHANGE] > DETECTION.warning:
        return WAIT
    if owner == WHOLE and is_drift(state, kind):
        return DISMISS
    hits, births = tests["hits"][owner, kind], _births_since(state, tests["onset"][owner, kind])
    has_births = hits <= DETECTION.hits_per_birth * births
    if hits >= DETECTION.explained_rows:
        return DISMISS if has_births and _have_neighbours(state, rows) else None
    # At any sign of new topics, wait for enough rows to tell, or for their clusters to be born.
    return WAIT if has_births or _could_be_topics(state, rows) or _have_neighbours(state, rows) else None


def _births_since(state: State, clock: int) -> int:
    """Up to the row that is being tested, as discovery runs ahead."""
    births, now = born_at(state), state.detectors.window.meta["row"].max()
    since = now - (state.detectors.clock - clock) / state.stream.learn_share
    return int(np.count_nonzero((births >= since) & (births <= now)))


def _have_neighbours(state: State, rows: Recent) -> bool:
    """Whether many of these outliers resemble another recent row, as new topics' do and junk does not."""
    window = state.detectors.window
    if not _are_native(state, rows) or state.n_features < EMBEDDING_FEATURES:
        return False
    others = np.flatnonzero(window.meta["fresh"])
    gaps = np.abs(rows.meta["clock"][:, None] - window.meta["clock"][others])
    is_apart = gaps > DETECTION.run_rows * state.emerging.in_runs
    cosines = state.geometry.cosines(rows.x, window.x[others])
    has_one = (is_apart & (cosines > DETECTION.neighbour_cosine)).any(1)
    return bool(has_one.mean() > DETECTION.neighboured_share)


def _could_be_topics(state: State, rows: Recent) -> bool:
    return _are_native(state, rows) and state.geometry.is_narrow(rows.x)


def _are_native(state: State, rows: Recent) -> bool:
    """Whether these outliers come from the usual embedder, in working order."""
    if len(rows) < 2 or rows.meta["odd_norm"].mean() >= 0.5:
        return False
    return not state.geometry.embedder.is_foreign(rows.x)


def _is_more_junk(state: State) -> bool:
    """Whether the outliers of a change are those of an open burst. Only another embedder's are news then."""
    if not state.detectors.find(WHOLE, STRAYS):
        return False
    x = state.detectors.hit_rows(WHOLE, CHANGE).x
    return len(x) < 2 or not state.geometry.embedder.is_another_model(x)


def is_drift(state: State, kind: int) -> bool:
    """Whether all rows fit a little worse, which accounts for the outliers. Junk leaves the others alone."""
    meta, rule = state.detectors.window.meta, rules_of(state)[WHOLE, kind]
    test = state.detectors.segments.tests[WHOLE, kind]
    p_values = meta["p_value"][(meta["clock"] >= test["onset"]) & (meta["trials"] & 1 << kind > 0)]
    moved = min(-ndtri(np.median(p_values)), DETECTION.max_drift) if len(p_values) else 0
    if moved * len(p_values) ** 0.5 < DETECTION.drift_significance:
        return False
    expected = ndtr(ndtri(rule["p_value"]) + moved)
    return bool(test["hits"] / test["trials"] < expected + rule["rise"] / 2)


def _attribute(state: State, owner: int, kind: int, counts: Counts) -> Verdict:
    detectors, both = state.detectors, rules_of(state)[:, kind]
    tests = detectors.segments.tests[:, kind]
    test = tests[owner]
    if kind == CHANGE:
        return Verdict([WHOLE])
    if owner != WHOLE:
        verdict = attribution.of_segment(owner, tests, both, counts)
    elif kind == STUCK and attribution.is_usual(test["hits"], test["trials"], test, both[WHOLE]):
        verdict = Verdict(usual=[WHOLE])
    else:
        verdict = attribution.of_whole(tests, both, counts, detectors.clock - test["onset"])
    if verdict.faulty and not tests["open"][WHOLE]:
        lately = _counts(state, owner, kind, detectors.clock - DETECTION.window_rows // 2)
        if attribution.is_widespread(verdict.faulty[0], tests, lately):
            return Verdict([WHOLE], verdict.usual)
    return verdict
