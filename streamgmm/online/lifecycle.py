"""Carrying out a change of the clusters, whether a search or an operator has proposed it."""

from dataclasses import replace

import numpy as np
import torch

from streamgmm.errors import InputError
from streamgmm.online.block import Ints, Mask, on_device
from streamgmm.online.clusters.registry import Birth, Merge
from streamgmm.online.discovery.memory import FREE
from streamgmm.online.discovery.plausibility import could_be_topic
from streamgmm.online.discovery.shaping import add_shaped
from streamgmm.online.state import State


def give_birth(state: State, birth: Birth, row: int) -> bool:
    """Make a young cluster, if there is room and the rows look like a topic."""
    emerging, memory, clusters = state.emerging, state.memory, state.clusters
    if not could_be_topic(memory, state.geometry, birth.slots, birth.parent is not None):
        return False
    if state.n_clusters >= state.stream.max_clusters:
        emerging.room_wanted = max(emerging.room_wanted, 1)
        return False
    emerging.room_wanted += 1
    x, clocks = memory.x[birth.slots], memory.slots["clock"][birth.slots]
    emerging.young = emerging.young.with_group(x, clocks, state.geometry)
    memory.slots["cluster_id"][birth.slots], memory.slots["candidate"][birth.slots] = state.next_cluster_id, 0
    clusters.registry = clusters.registry.with_birth(row, birth.parent)
    return True


def shape(state: State, which: Mask | None = None) -> None:
    """Move these young clusters, or all, into the mixture."""
    young, clusters = state.emerging.young, state.clusters
    which = np.ones(len(young), np.bool_) if which is None else which
    if which.any():
        ids = clusters.registry.young_ids[which]
        add_shaped(clusters, state.memory, young.table[which], ids, state.clock, state.half_life)
        state.emerging.young, state.standardiser = young[~which], clusters.standardiser()


def merge(state: State, change: Merge) -> None:
    """The kept cluster is shaped, unless both are young. Wrong IDs change nothing."""
    ids, shaped = state.clusters.registry.all_ids.tolist(), len(state.clusters)
    if len({change.kept, change.absorbed} & set(ids)) < 2:
        raise InputError(
            f"a merge takes two live clusters, which {change.kept} and {change.absorbed} are not"
        )
    kept, absorbed = ids.index(change.kept), ids.index(change.absorbed)
    if absorbed < shaped:
        _merge_shaped(state, kept, absorbed)
    elif kept >= shaped:
        state.emerging.young.merge(kept - shaped, absorbed - shaped)
    else:  # its few rows would hardly move the other, and the mixture has not scored them as that one's
        state.memory.slots["learned"][state.memory.of_cluster(change.absorbed)] = True
    retire(state, [change.absorbed], change.kept)


def retire(state: State, ids: Ints | list[int], heir: int | None = None) -> None:
    """If one of the clusters is shaped and has no heir, no row may be pending."""
    if not len(ids):
        return
    clusters, registry, shaped = state.clusters, state.clusters.registry, len(state.clusters)
    stays, slots = ~np.isin(registry.all_ids, ids), state.memory.of_clusters(ids)
    for cluster_id in registry.ids[~stays[:shaped]].tolist():
        state.detectors.surges.reset(str(cluster_id))
    registry = registry.without(dict.fromkeys(map(int, ids), heir), state.rows_seen)
    state.memory.reassign(slots, heir)
    if heir is None:
        for meta in (rows.meta for rows in state.pending):
            lost = (meta["slot"] >= 0) & (state.memory.slots["kind"][meta["slot"]] == FREE)
            meta["slot"][lost], meta["fresh"][lost] = -1, False
    state.emerging.young = state.emerging.young[stays[shaped:]]
    if stays[:shaped].all():
        clusters.registry = registry
    else:
        clusters.select(np.flatnonzero(stays[:shaped]), registry)
        state.standardiser = clusters.standardiser()


def _merge_shaped(state: State, kept: int, absorbed: int) -> None:
    """The kept cluster keeps its shape, since the two have the same by the time that a search pairs them."""
    clusters, table, means = state.clusters, state.clusters.table, state.clusters.gaussians.means
    table["count"][kept] += table["count"][absorbed]
    table["isolation"][kept] = 0
    shift = torch.zeros_like(means)
    shift[kept] = (means[absorbed] - means[kept]) * table["count"][absorbed] / (table["count"][kept] + 1e-30)
    clusters.translate(shift)
    moved = np.arange(len(table)) - (np.arange(len(table)) > absorbed)
    moved[absorbed] = moved[kept]
    for at, rows in enumerate(state.pending):  # they name their clusters by position
        rows.meta["cluster"] = moved[rows.meta["cluster"]]
        resp = rows.resp and replace(rows.resp, cluster=on_device(moved, rows.x)[rows.resp.cluster])
        state.pending[at] = replace(rows, resp=resp)
