"""An update: the pending rows are learned together, and then clusters may take a shape, merge or give way."""

import numpy as np

from streamgmm.mixture.estep import assign
from streamgmm.mixture.runs import MIN_ROWS, comes_in_runs
from streamgmm.mixture.statistics import Responsibilities
from streamgmm.online import arrival, lifecycle, review
from streamgmm.online.admission import Admission, admit, all_flags, own_flags
from streamgmm.online.block import Block, Floats, Ints, on_device, on_host
from streamgmm.online.calibration import learn_levels
from streamgmm.online.clusters.merging import propose_merge
from streamgmm.online.detectors.geometry import Geometry
from streamgmm.online.detectors.surges import find_surges
from streamgmm.online.discovery.growth import propose_splits
from streamgmm.online.discovery.memory import PAST
from streamgmm.online.discovery.settings import DISCOVERY
from streamgmm.online.settings import SCHEDULE
from streamgmm.online.state import State
from streamgmm.results import Alert

_ROWS_FOR_RUNS = 4 * MIN_ROWS  # of an update; more would hardly change the verdict


def update(state: State) -> list[Alert]:
    """Learn the pending rows that are admitted, and change the set of clusters. Returns the surge notices."""
    rows, clusters, rng = Block.join(state.pending), state.clusters, _rng(state)
    in_runs = _judge_runs(state, rows)
    if not state.stream.fixed_k and not in_runs:  # one long document would pass for a topic
        _split_grown(state, rows)
    admitted = admit(all_flags(state, rows), state.detectors.calm)
    decay = 0.5 ** ((state.clock - state.updated_at) / state.half_life)
    doubted = clusters.registry.ids[rows.meta["cluster"][admitted.traffic & ~admitted.cluster]]  # by junk
    traffic, silent = np.flatnonzero(admitted.traffic), np.r_[state.muted_ids, doubted]
    surges = find_surges(state.detectors.surges, clusters, rows, traffic, decay, silent, in_runs)
    if _is_broad(state, rows.meta["cluster"][admitted.cluster]):
        _follow_drift(state, rows, np.flatnonzero(admitted.cluster))
    _learn(state, rows, admitted, admitted.cluster.astype(np.float64))
    if not state.stream.fixed_k:
        lifecycle.shape(state, state.emerging.young.table["announced"].copy())
        _merge_closest(state)
        review.make_room(state)
    _finish(state, rng)
    return surges


def learn_all(state: State, block: Block, weight: Floats) -> None:
    """Plain online EM: each row of the block counts by its weight, and the clusters stay the same."""
    arrival.remember(state, block[-DISCOVERY.recent_rows :])
    rows = Block.join([*state.pending, block])
    admitted = admit(own_flags(state, rows), state.detectors.calm)
    _learn(state, rows, admitted, np.r_[admitted.cluster[: -len(block)], weight])
    _finish(state, _rng(state))


def pause(state: State) -> None:
    """Let the rows since the last update pass with no decay."""
    state.pending = [rows for rows in state.pending if rows.meta["fresh"].any()]
    state.clusters.table["last_learned"] += state.clock - state.updated_at
    state.updated_at = state.clock


def _rng(state: State) -> np.random.Generator:
    return np.random.default_rng([state.options.seed, state.clock])


def _is_due(state: State, every: float) -> bool:
    return state.clock // every > state.updated_at // every


def _is_broad(state: State, cluster: Ints) -> bool:
    return state.clusters.are_sampled_by(cluster, state.clock, state.half_life)


def _follow_drift(state: State, rows: Block, which: Ints) -> None:
    row, cluster = on_device(which, rows.x), on_device(rows.meta["cluster"][which], rows.x)
    resp = Responsibilities(row, cluster, rows.x.new_ones(len(which)))
    if (shift := state.clusters.common_shift(rows.x, resp)) is not None:
        state.clusters.translate(shift)
        state.memory.translate(shift.cpu().numpy())
        state.emerging.translate(shift.cpu().numpy())


def _judge_runs(state: State, rows: Block) -> bool:
    """Whether the traffic comes in runs. With too few rows to tell, the last verdict stands."""
    if len(rows) >= MIN_ROWS:
        latest = rows.x[-_ROWS_FOR_RUNS:]
        state.emerging.in_runs = comes_in_runs(
            len(latest), lambda at: latest.index_select(0, at.to(latest.device))
        )
    return state.emerging.in_runs


def _split_grown(state: State, rows: Block) -> None:
    """Before the rows are learned, so that a hidden topic leaves no trace in its cluster."""
    flags = own_flags(state, rows)
    cluster = rows.meta["cluster"][flags.fresh & ~flags.young]
    for birth in propose_splits(state.clusters, state.memory, cluster, state.updated_at):
        held_by = state.memory.slots["candidate"][birth.slots]
        if lifecycle.give_birth(state, birth, state.rows_seen):
            state.emerging.drop_candidates(held_by)


def _merge_closest(state: State) -> None:
    every = max(SCHEDULE.merge_every, SCHEDULE.merge_rows_per_cluster * len(state.clusters))
    if _is_due(state, min(every, state.half_life)):
        awake = ~state.clusters.asleep(state.clock, state.half_life)
        if merge := propose_merge(state.clusters, state.clusters.measure_gaps(), awake):
            lifecycle.merge(state, merge)


def _learn(state: State, rows: Block, admitted: Admission, weight: Floats) -> None:
    assert rows.resp is not None
    meta, clusters, half_life, state.pending = rows.meta, state.clusters, state.half_life, []
    cluster, distance = meta["cluster"][admitted.level], meta["distance"][admitted.level]
    learn_levels(clusters.table, cluster, state.standardiser.winsorised(cluster, distance))
    if admitted.baseline.any():
        state.baseline = state.baseline.extended(meta["z_score"][admitted.baseline], half_life)
        state.norms = state.norms.following(meta["log_norm"][admitted.baseline])
    _refresh_prior(state, rows, np.flatnonzero(weight))
    resp = rows.resp.weighted(on_device(weight * 0.5 ** ((state.clock - meta["clock"]) / half_life), rows.x))
    clusters.learn(rows.x, resp, state.clock, state.clock - state.updated_at, half_life)
    state.memory.slots["learned"][meta["slot"][(meta["slot"] >= 0) & (weight > 0)]] = True


def _refresh_prior(state: State, rows: Block, unseen: Ints) -> None:
    """Carry the levels over to a new prior, by what it does to the distances of rows not yet learned."""
    cluster = rows.meta["cluster"][unseen]
    if _is_broad(state, cluster) and (before := state.clusters.refresh_prior()):
        first = unseen[np.unique(cluster, return_index=True)[1]]
        x = rows.x[on_device(np.r_[first[:: len(first) // 64 + 1], unseen[:: len(unseen) // 16 + 1]], rows.x)]
        old, new = (
            assign(mixture, x, exact=False)[0].distance for mixture in (before, state.clusters.mixture)
        )
        ratio = np.median((on_host(new) + 1e-30) / (on_host(old) + 1e-30))
        state.clusters.scale_levels(float(np.cbrt(ratio)))


def _finish(state: State, rng: np.random.Generator) -> None:
    clusters, memory = state.clusters, state.memory
    memory.thin(state.emerging.candidates.table["first_seen"], state.half_life, rng)
    if _is_due(state, SCHEDULE.geometry_every) and state.detectors.calm:
        past = memory.where(PAST)
        is_shaped = np.isin(memory.slots["cluster_id"][past], clusters.registry.ids)
        past = past[is_shaped & memory.slots["learned"][past]]
        if len(past):
            means, variance = clusters.gaussians.means, clusters.prior.variance
            cluster = on_device(clusters.registry.positions(memory.slots["cluster_id"][past]), means)
            state.geometry = Geometry.of(on_device(memory.x[past], means), cluster, means, variance)
    state.standardiser, state.updated_at = clusters.standardiser(), state.clock
