"""At each check: reconciling the tests with discovery, which runs ahead of them."""

import numpy as np

from streamgmm.online import lifecycle
from streamgmm.online.block import Mask
from streamgmm.online.detectors.incidents import Incident
from streamgmm.online.detectors.rates import BAD, CHANGE, OUTLIERS, SHIFT, STRAYS, STUCK, WHOLE
from streamgmm.online.detectors.settings import DETECTION, SEQUENTIAL
from streamgmm.online.discovery.memory import FREE
from streamgmm.online.paging.bursts import born_at, is_drift
from streamgmm.online.paging.outcomes import dismiss, resolve_incident
from streamgmm.online.state import State
from streamgmm.results import Alert


def check(state: State) -> list[Alert]:
    detectors, segments = state.detectors, state.detectors.segments
    alerts = _review_burst(state, STRAYS) + _review_burst(state, OUTLIERS) + _review_cut_over(state)
    segments.drop_silent(state.clock)
    segments.table["held"], state.emerging.paused = segments.tests["open"][:, SHIFT], detectors.is_paused
    if len(state.emerging.young):
        lifecycle.retire(state, state.clusters.registry.young_ids[_born_of_outages(state)])
    detectors.ended = []
    return alerts


def _review_cut_over(state: State) -> list[Alert]:
    """It is over once no test sees the former embedder's rows. What is still open then pages."""
    detectors, embedder = state.detectors, state.geometry.embedder
    if not detectors.expected or detectors.window.added < DETECTION.window_rows:
        return []
    tests = detectors.segments.tests[:, detectors.expected]
    if (tests["open"] | (tests["evidence"] > DETECTION.hint)).any():
        x = detectors.hit_rows(WHOLE, STRAYS, since=0).x
        can_tell = BAD not in detectors.expected and len(embedder.minor_axes) and len(x) > 1
        if not can_tell or embedder.is_foreign(x):
            return []
    withheld = [incident for incident in detectors.incidents if incident.test in detectors.expected]
    detectors.expected = []
    return [detectors.alert_of(incident) for incident in withheld]


def _review_burst(state: State, kind: int) -> list[Alert]:
    """Drop the whole stream's evidence of junk where its outliers have proved to be none.

    Calibration waits at a hint of junk, and must go on if they are due to new topics or to its own lag.
    """
    test = state.detectors.segments.tests[WHOLE, kind]
    if test["open"]:
        is_slow = np.mean(state.detectors.window.meta["hits"] & 1 << kind > 0) < DETECTION.slow_burst
        if is_slow and _were_topics(state, kind, state.clock - DETECTION.window_rows):
            return resolve_incident(state, WHOLE, kind)
    elif test["evidence"] > 0:
        is_stale = kind == OUTLIERS and test["trials"] > DETECTION.max_wait * state.half_life
        is_lag = test["evidence"] > DETECTION.hint and (is_stale or is_drift(state, kind))
        if is_lag or _were_topics(state, kind, test["onset"]):
            dismiss(state, (WHOLE,), kind)
    return []


def _were_topics(state: State, kind: int, since: int) -> bool:
    """Whether many of the hits since then are by now remembered under clusters that were born after them."""
    hits, slots = state.detectors.hits.meta, state.memory.slots
    which = np.flatnonzero((hits["clock"] >= max(since, 1)) & (hits["hits"] & 1 << kind > 0))
    if len(which) < DETECTION.min_topic_hits:
        return False
    later = state.clusters.registry.all_ids[born_at(state) >= hits["row"][which].min()]
    if not len(later):
        return False
    theirs = slots.take(np.flatnonzero(slots["cluster_id"] >= later.min()))
    clocks = theirs["clock"][np.isin(theirs["cluster_id"], later) & (theirs["kind"] != FREE)]
    claimed = len(set(hits["clock"][which].tolist()).intersection(clocks.tolist()))
    return claimed >= max(DETECTION.topic_share * len(which), DETECTION.min_topic_hits)


def _born_of_outages(state: State) -> Mask:
    """Of the young clusters that are not yet announced."""
    detectors, registry, young = state.detectors, state.clusters.registry, state.emerging.young.table
    hits, stuck = detectors.hits.meta, detectors.segments.tests[:, STUCK]
    found = np.zeros(len(young), np.bool_)
    for segment, onset, end in detectors.ended:  # a few rows of any junk are related
        if segment == WHOLE and _were_topics(state, STRAYS, onset):
            continue
        their_hits = hits["clock"][hits["segment"] == segment]
        is_theirs = segment == WHOLE or np.isin(young["first_seen"], their_hits)
        # One that went on through the recovery is a topic, and has ended the burst by explaining it.
        fell_silent = young["last_seen"] <= end - SEQUENTIAL.recovery_rows // 2
        found |= is_theirs & (young["first_seen"] >= onset) & fell_silent
    for incident in detectors.incidents:
        if incident.test in (CHANGE, SHIFT):
            found |= _born_before_the_pause(state, incident)
    for segment in np.flatnonzero(stuck["open"] | (stuck["evidence"] > DETECTION.warning)).tolist():
        copies = detectors.hit_rows(segment, STUCK, since=0).meta  # with noise, they look like a topic
        found |= np.isin(registry.young_born_at, copies["explained_since"])
    return np.asarray(found & ~young["announced"])


def _born_before_the_pause(state: State, incident: Incident) -> Mask:
    """Of the young clusters: those born just before it stopped learning, and mostly of its segment's rows."""
    registry, window = state.clusters.registry, state.detectors.window
    rows = window.meta["cluster_id"][:, None] == registry.young_ids
    is_theirs = 2 * rows[window.of_segment(incident.segment)].sum(0) > rows.sum(0)
    rows_since = (state.clock - incident.onset + DETECTION.change_delay) / state.stream.learn_share
    return np.asarray(is_theirs & (registry.young_born_at > state.rows_seen - rows_since))
