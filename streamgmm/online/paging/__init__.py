"""Running the incident tests on scored rows, and deciding what follows when one has enough evidence.

The submodules import Numba, which is slow, so they are imported when the first rows are tested.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from streamgmm.online import lifecycle
from streamgmm.online.block import Block, Mask
from streamgmm.online.detectors.incidents import Incident
from streamgmm.online.detectors.rates import CHANGE, SHIFT, STUCK, WHOLE
from streamgmm.online.detectors.recent import Kept, Recent
from streamgmm.online.detectors.settings import DETECTION, SEQUENTIAL
from streamgmm.online.scoring import Incoming, Part
from streamgmm.online.state import State
from streamgmm.results import Alert


def label(batch: Incoming, part: Part, block: Block) -> None:
    """Note the rows' times and segments."""
    times, names = batch.fields.times, batch.fields.segments
    block.meta["time"] = np.nan if times is None else times[part]
    if names is not None:
        names = names[part] if isinstance(part, slice) else [names[at] for at in part.tolist()]
        block.meta["segment"] = batch.model.detectors.segments.positions(names)


def observe(batch: Incoming, part: Part, block: Block, calibrated: bool = True) -> list[Alert]:
    """Test these labelled rows. Unless `calibrated`, they count only as bad or good.

    Those that an incident keeps from being learned are no longer `fresh` afterwards.
    """
    meta = block.meta
    meta["cluster_id"] = batch.result.cluster_id[part]
    has_kept = bool(batch.fields.kept)
    kept = Kept.of_rows(batch.fields.take(part).kept, len(meta)) if has_kept else np.empty(len(meta), object)
    rows = Recent(np.ascontiguousarray(block.x.numpy(force=True)), meta, block.ids, block.texts, kept)
    return _loop()(batch.model, rows, calibrated)


@cache
def _loop() -> Callable[[State, Recent, bool], list[Alert]]:
    """Even an import that is done already would take a tenth of the time for one row."""
    from streamgmm.online.paging import loop

    return loop.run


def check(state: State) -> list[Alert]:
    """Tell discovery, which runs ahead of the tests, what they have decided since the last check."""
    from streamgmm.online.paging import bursts

    detectors, segments = state.detectors, state.detectors.segments
    resolved = bursts.review(state)
    segments.drop_silent(state.clock)
    segments.table["held"], state.emerging.paused = segments.tests["open"][:, SHIFT], detectors.is_paused
    if len(state.emerging.young):
        for cluster_id in state.clusters.registry.young_ids[_born_of_outages(state)].tolist():
            lifecycle.retire(state, cluster_id, None)
    detectors.ended = []
    return resolved


def should_wait(state: State) -> bool:
    """Whether the latest rows may prove to be an outage. A mere hint of a shift postpones only one check."""
    from streamgmm.online.paging import shifts

    detectors = state.detectors
    detectors.postponed = not detectors.postponed and shifts.is_likely(state, WHOLE)
    return detectors.postponed or detectors.suspects_change


def _born_of_outages(state: State) -> Mask:
    """Of the young clusters that are not yet announced."""
    detectors, registry, young = state.detectors, state.clusters.registry, state.emerging.young.table
    hits, stuck = detectors.hits.meta, detectors.segments.tests[:, STUCK]
    found = np.zeros(len(young), np.bool_)
    for segment, onset, end in detectors.ended:  # a few rows of any junk are related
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
