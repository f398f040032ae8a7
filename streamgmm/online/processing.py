"""Taking a batch through the model, in parts that end where the schedule has a check."""

from collections.abc import Callable, Iterator

import numpy as np

from streamgmm.mixture.linalg import spans
from streamgmm.mixture.rows import require_finite, to_tensor
from streamgmm.online import arrival, explanation, learning, lifecycle, paging, review, schedule
from streamgmm.online.block import Block, Floats, Ints
from streamgmm.online.scoring import Incoming, Part, ScoredAhead
from streamgmm.online.startup import from_nothing
from streamgmm.online.state import State
from streamgmm.results import Alert, Result

_LEARNED_TOGETHER = 16_384
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def process(batch: Incoming, learn: bool, answer_all: bool) -> Result:
    state, alerts = batch.model, []
    if state.clusters.registry.tentative_from:  # its IDs are about to go out
        state.clusters.registry = state.clusters.registry.confirmed()
    if learn:
        state.warm_up = None
    if not learn or state.stream.fixed_k:
        lifecycle.shape(state)
    is_fixed = not learn and state.stream.learn_share == 1
    score = ScoredAhead(batch) if is_fixed else batch.score
    for part, sampled in _parts(batch):
        if len(sampled) < part.stop - part.start:
            _pass_over(batch, part, sampled, answer_all)
        alerts += _observe(batch, score, part, sampled, learn)
        state.rows_seen = batch.first_row + part.stop
        if state.clock == state.next_check:
            alerts += _check(state, learn)
    return batch.finish(state.recorded(alerts))


def learn(batch: Incoming, weight: Floats) -> None:
    state, x = batch.model, batch.x
    for part in spans(len(x), _LEARNED_TOGETHER):
        require_finite(to_tensor(x[part], state.frame.centre.device), range(part.start, part.stop))
    if state.provisional:
        state.provisional, state.pending = False, []
    lifecycle.shape(state)
    for part in spans(len(x), schedule.within_half_life(state, _LEARNED_TOGETHER)):
        state.rows_seen, state.version = batch.first_row + part.stop, state.version + 1
        block = _take(state, batch.score(part))
        block.meta["time"] = np.nan
        learning.learn_all(state, block, weight[part])
        state.repeats.age()
        if state.warm_up:
            from_nothing.extend_warm_up(state, state.warm_up, x[part], weight[part])


def _parts(batch: Incoming) -> Iterator[tuple[slice, Ints]]:
    """Each part, and the positions of its sampled rows. The next is cut once this one has been taken."""
    state, sample, start = batch.model, batch.position, 0
    if state.stream.learn_share < 1:
        # By row number, so that a replay picks the same rows. Golden-ratio steps fit no period.
        turns = (batch.first_row + batch.position).astype(np.uint64) * _GOLDEN
        sample = np.flatnonzero(turns < state.stream.learn_share * 2.0**64)
    while start < len(batch.x):
        if state.next_check <= state.clock:
            wait = from_nothing.rows_until_refit if state.provisional else schedule.rows_until_check
            state.next_check = state.clock + wait(state)
        wanted = state.next_check - state.clock
        stop = int(sample[wanted - 1]) + 1 if len(sample) >= wanted else len(batch.x)
        yield slice(start, stop), sample[:wanted]
        start, sample = stop, sample[wanted:]


def _pass_over(batch: Incoming, part: slice, sampled: Ints, answer: bool) -> None:
    """The rows of the part that are outside the sample."""
    others = np.delete(batch.position[part], sampled - part.start)
    if answer:
        for some in spans(len(others), batch.model.clusters.mixture.gaussians.chunk_rows):
            batch.score(others[some])
    else:
        batch.read(part)
        batch.blank[others], batch.result.model_version[others] = True, batch.model.version


def _take(state: State, block: Block) -> Block:
    meta, good = block.meta, ~block.meta["bad"]
    meta["clock"] = np.arange(state.clock + 1, state.clock + len(block) + 1)
    meta["fingerprint"] = state.repeats.fingerprints(block.x)
    meta["fresh"][good] = state.repeats.first_sightings(meta["fingerprint"][good])
    state.clock += len(block)
    return block


def _observe(
    batch: Incoming, score: Callable[[Part], Block], part: slice, sampled: Ints, learn: bool
) -> list[Alert]:
    """Score, and run the incident tests. In an `embedding_change` every row is flagged, and none kept."""
    state, detectors = batch.model, batch.model.detectors
    changed = np.full(part.stop - part.start, detectors.change_is_open)
    if not len(sampled):
        batch.result.is_anomaly[part] |= changed
        return []
    taken = part if len(sampled) == len(changed) else sampled
    block = _take(state, score(taken))
    paging.label(batch, taken, block)
    if learn and not state.provisional:
        _discover(batch, taken, block)
    if learn:
        state.pending.append(block)
    alerts = paging.observe(batch, taken, block, not state.provisional)
    for alert in alerts:
        if alert.kind == "embedding_change" and alert.cause != "shift":
            changed[alert.row - batch.first_row - part.start :] = alert.state == "firing"
    batch.result.is_anomaly[part] |= changed
    return alerts


def _discover(batch: Incoming, taken: Part, block: Block) -> None:
    """The rows of a segment that had shifted by the last check are only answered."""
    state, meta = batch.model, block.meta
    held = np.flatnonzero(state.detectors.segments.table["held"][meta["segment"]] & meta["fresh"])
    meta["fresh"][held] = False
    arrival.take(batch, taken, block)
    meta["fresh"][held] = True


def _check(state: State, learn: bool) -> list[Alert]:
    state.repeats.age()
    if state.provisional:
        if learn:
            from_nothing.refit_provisional(state)
        return []
    resolved = paging.check(state)
    review.forget_discarded(state)
    if state.emerging.paused or not learn:
        learning.pause(state)
        return resolved
    if paging.should_wait(state):
        return resolved
    notices = review.review(state)
    if schedule.is_due(state):
        state.version += 1
        notices += learning.update(state)
        if not state.stream.fixed_k and from_nothing.has_outgrown_noise(state):
            from_nothing.refit_to_latest(state)
    return resolved + explanation.notices(state, notices)
