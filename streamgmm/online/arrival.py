"""Deciding on rows as they arrive: young clusters and recent traffic have their say, and topics are born."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from streamgmm.online import lifecycle
from streamgmm.online.admission import admit, own_flags
from streamgmm.online.block import Block, Mask
from streamgmm.online.clusters.registry import Birth
from streamgmm.online.discovery.bisection import propose_bisection
from streamgmm.online.discovery.emerging import Groups, within_share
from streamgmm.online.discovery.memory import SLOT
from streamgmm.online.discovery.settings import ARRIVAL, DISCOVERY
from streamgmm.online.scoring import Incoming, Part
from streamgmm.online.settings import LEARNING
from streamgmm.online.state import State

if TYPE_CHECKING:
    from streamgmm.online.discovery.sequential import Rows
    from streamgmm.online.discovery.spheres import Space


def take(batch: Incoming, part: Part, block: Block) -> None:
    """Remember rows that have been scored, decide on them one by one, and revise their records."""
    state, meta = batch.model, block.meta
    flood = counted = np.zeros(len(block), np.bool_)
    repeat = ~(meta["fresh"] | meta["bad"] | meta["odd_norm"])
    if repeat.any() and not state.stream.fixed_k:
        flood, recurrence = np.zeros_like(flood), state.emerging.recurrence
        if (suspect := repeat & (meta["p_value"] <= DISCOVERY.suspect_fit)).any():
            flood[suspect] = recurrence.floods(meta["fingerprint"][suspect], meta["clock"][suspect])
        counted = repeat & ~flood & (meta["p_value"] <= ARRIVAL.poor_fit) & recurrence.is_usual
        flood &= meta["p_value"] <= LEARNING.outlier_p_value
    remember(state, block, counted)
    if not state.stream.fixed_k:
        _revise(batch, part, block, _run(state, block), flood)
    meta["slot"][counted] = -1  # they have had their say, and no update is to learn or discard them


def remember(state: State, block: Block, repeats: Mask | bool = False) -> None:
    """Put the admitted rows and these repeats into the memory, under the mixture's choice."""
    wanted = (admit(own_flags(state, block), calm=True).memory | repeats) & (not state.emerging.paused)
    rows, entries = block if wanted.all() else block[wanted], np.zeros(wanted.sum(), SLOT)
    for column in ("clock", "p_value", "time"):
        entries[column] = rows.meta[column]
    entries["cluster_id"] = state.clusters.registry.ids[rows.meta["cluster"]]
    block.meta["slot"][wanted] = state.memory.add(rows.x.cpu().numpy(), entries, rows.ids, rows.texts)


def _revise(batch: Incoming, part: Part, block: Block, rows: "Rows", flood: Mask) -> None:
    """A young cluster vouches for the rows that it fits better than the mixture does, but for no flood."""
    state, meta, result = batch.model, block.meta, batch.result
    moved, registry, shaped = rows.choice != meta["cluster"], state.clusters.registry, len(state.clusters)
    if not moved.any():
        return
    position, is_young = batch.position[part], rows.choice >= shaped
    np.add.at(state.emerging.young.table["flood_rows"], rows.choice[is_young & flood] - shaped, 1)
    result.cluster_id[position[moved]] = registry.all_ids[rows.choice[moved]]
    result.posterior[position[moved]] = rows.posterior[moved]

    young = np.flatnonzero(is_young & (rows.z_score < meta["z_score"]) & ~meta["odd_norm"] & ~flood)
    batch.set_scores(position[young], state.baseline.score(rows.z_score[young]))
    rescued = young[meta["p_value"][young] <= LEARNING.outlier_p_value]
    meta["explained_since"][rescued] = registry.young_born_at[rows.choice[rescued] - shaped]
    meta["z_score"][young], meta["p_value"][young] = rows.z_score[young], result.p_value[position[young]]
    stored = young[meta["slot"][young] >= 0]
    state.memory.slots["p_value"][meta["slot"][stored]] = meta["p_value"][stored]


def _run(state: State, block: Block) -> "Rows":
    """The compiled loop stops at each topic that it finds, since only the registry gives out IDs."""
    from streamgmm.online.discovery import neighbours, sequential, spheres  # Numba is slow to import

    emerging, memory, clusters, rows = state.emerging, state.memory, state.clusters, _rows(state, block)
    if not len(emerging.candidates):
        emerging.candidates = Groups.blank(DISCOVERY.candidates, memory.x)
    ids, space, start = clusters.registry.ids, _space(state), 0
    active = np.flatnonzero(clusters.table["active_until"] >= rows.clock[0])
    shaped = spheres.of(clusters.gaussians.means.cpu().contiguous().numpy(), clusters.table, ids, active)
    candidates = spheres.of(emerging.candidates.means, emerging.candidates.table, ids)
    links, codes = memory.links(ids, rows.clock[0] - 1), memory.codes(space.resolution)
    remembered = neighbours.Remembered(memory.x, memory.slots, *links, *codes)
    scratch = sequential.Scratch.of(state.n_features, state.n_clusters + len(block), ARRIVAL)
    while start < len(block):
        young = spheres.of(emerging.young.means, emerging.young.table, clusters.registry.young_ids)
        i, size, candidate = sequential.run(
            start, rows, shaped, young, candidates, remembered, space, ARRIVAL, scratch
        )
        if i == len(block):
            break
        start, row, group = i + 1, int(block.meta["row"][i]), scratch.search.group[:size]
        if size:
            birth = Birth(group, int(memory.slots["cluster_id"][group[0]]))
        elif candidate >= 0:
            birth = _release(state, candidate)
        else:
            _bisect(state, rows.choice[i] - len(clusters), row)
            continue
        if lifecycle.give_birth(state, birth, row):
            rows.choice[i], rows.z_score[i] = state.n_clusters - 1, np.inf
    return rows


def _release(state: State, candidate: int) -> Birth:
    """A candidate's rows. It ends, unless there is no room for another cluster yet."""
    table, slots = state.emerging.candidates.table, state.memory.slots
    members = np.flatnonzero(slots["candidate"] == table["first_seen"][candidate])
    if state.n_clusters >= state.stream.max_clusters:
        table["retry_at"][candidate] = table["last_seen"][candidate] + DISCOVERY.retry_rows
    else:
        table[candidate : candidate + 1] = 0
    return Birth(members[slots["kind"][members] > 0], None)


def _bisect(state: State, position: int, row: int) -> None:
    memory, cluster_id = state.memory, state.clusters.registry.young[position].id
    birth = propose_bisection(memory, state.geometry, cluster_id)
    if birth and lifecycle.give_birth(state, birth, row):
        state.emerging.young.restart(position, memory.x[memory.of_cluster(cluster_id)], state.geometry)


def _rows(state: State, block: Block) -> "Rows":
    from streamgmm.online.discovery.sequential import Rows

    meta, stored = block.meta, block.meta["slot"] >= 0
    # Another embedder's rows have topics too, which must not pass for new ones.
    native, suspect = ~meta["foreign"], meta["p_value"] <= DISCOVERY.suspect_fit
    eventful = (meta["clock"] <= DISCOVERY.recent_rows) | (state.emerging.recent_births > 0)
    searched = native & (suspect | eventful)
    compared = native & (suspect | eventful & (meta["clock"] % DISCOVERY.compare_every == 0))
    remembered = len(state.memory.slots) - len(state.memory.free()) - stored.sum() + stored.cumsum()
    columns = [meta[name].copy() for name in ("clock", "cluster", "slot", "fresh")]
    answers = np.empty(len(block), np.int64), np.ones(len(block)), np.empty(len(block))
    given: Any = block.x.cpu().contiguous().numpy(), *columns, searched, compared, remembered, *answers
    return Rows(*given)


def _space(state: State) -> "Space":
    from streamgmm.online.discovery.spheres import Space

    weights, within = state.geometry.host_weights, within_share(state.geometry)
    squared_step = within / (len(weights) * ARRIVAL.code_steps**2)
    return Space(
        state.geometry.centre.cpu().numpy(),
        weights,
        np.sqrt(weights / squared_step),
        squared_step,
        within,
        float(min(state.n_features, DISCOVERY.independent_features)),
        state.standardiser.relative_deviation,
        _significance(state.emerging.recent_births),
        DISCOVERY.run_rows if state.emerging.in_runs else 0,
    )


def _significance(recent_births: int) -> float:
    """As in control of the false discovery rate: the fewer topics a stream brings, the more it takes."""
    birth_rate = (recent_births + DISCOVERY.prior_births) / DISCOVERY.recent_rows
    return -math.log(DISCOVERY.chance_births * birth_rate)
