"""Giving a topic a cluster of its own, and taking its rows back out of the clusters that hid it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from streamgmm.mixture.estep import most_probable
from streamgmm.mixture.families import Gaussians
from streamgmm.mixture.statistics import Statistics
from streamgmm.online.block import Floats, Ints, Records, on_device, on_host
from streamgmm.online.calibration import learn_levels
from streamgmm.online.clusters import Clusters
from streamgmm.online.memory import FAR, PAST, RECENT, Memory
from streamgmm.online.roster import new_entries, positions_of
from streamgmm.online.surges import SETTLING_ROWS

_FOLDS = 4
_SPOILED = 0.1  # a cluster is rebuilt when this share of its evidence came from the topic
_SPOILED_HOST = 0.02  # less, because the host has also learned rows of the topic that were not found
_MIN_ROWS_TO_REBUILD = 8
_LARGE_TOPIC = 100
_GATHERING_ROUNDS = 4
_GATHERING_REACH = 4.0  # standard deviations


def _distances(gaussians: Gaussians, x: Tensor) -> Floats:
    precise = gaussians.map(Tensor.double) if gaussians.needs_float64 else gaussians
    return on_host(precise.distances(x.to(precise.means.dtype)).clamp_min(0))


@dataclass(frozen=True, eq=False)
class Nursery:
    clusters: Clusters
    memory: Memory
    clock: int
    half_life: float

    def give_birth(self, members: Ints, host_id: int, rows_seen: int) -> Ints:
        """Add a cluster for these slots of the memory. Returns them, and the others that it has claimed."""
        clusters, slots = self.clusters, self.memory.slots[members]
        entry, borrowed = new_entries(np.array([clusters.next_id]), np.zeros(1), rows_seen), self.memory.x[:0]
        entry["last_learned"], entry["settled_at"] = self.clock, self.clock + SETTLING_ROWS
        if (slots["learned"] & (slots["cluster_id"] == host_id)).mean() >= 0.5:
            entry["split_from"], borrowed = host_id, self._past_deviations(host_id)
        clusters.add(entry, self._fit_newborn(entry, members, borrowed))
        self._claim(members)
        # The scan finds only a topic's core, and the rest would look like further topics. A small one looks
        # no further than its host, or it would swallow related topics that are yet to be born.
        sources = clusters.roster["id"] if len(members) >= _LARGE_TOPIC else entry["split_from"]
        for _ in range(_GATHERING_ROUNDS):
            more = self._rows_won(sources)
            self._claim(more)
            members = np.r_[members, more]
            if len(more) < 0.1 * len(members):
                break
            self._put(len(clusters) - 1, self._fit_newborn(clusters.roster[-1:], members, borrowed))
        return members

    def _decay(self, slots: Ints) -> Floats:
        decay: Floats = 0.5 ** ((self.clock - self.memory.slots["clock"][slots]) / self.half_life)
        return decay

    def _past_of(self, cluster_id: int) -> Ints:
        slots = self.memory.slots
        return np.flatnonzero(
            (slots["kind"] == PAST) & slots["learned"] & (slots["cluster_id"] == cluster_id)
        )

    def _past_deviations(self, cluster_id: int) -> Tensor:
        x = self.memory.rows(self._past_of(cluster_id)[: self.memory.x.shape[1]])
        return x - x.mean(0)

    def _fit_newborn(self, entry: Records, members: Ints, borrowed: Tensor) -> Statistics:
        entry["share"] = self._decay(members).sum()
        entry["lasting_share"] = entry["mean_evidence"] = len(members)
        return self._fit(entry, members, borrowed)

    def _fit(self, entry: Records, members: Ints, borrowed: Tensor) -> Statistics:
        """Also sets the entry's level, in place, from fits that each leave some of the rows out.

        A cluster that is split off starts with deviations `borrowed` from its host's past. With only its
        own few rows it would have no shape yet, and the host would go on winning them.
        """
        x, fold = self.memory.rows(members), np.arange(len(members)) % _FOLDS
        groups = [x, *(x[on_device(fold != held, x)] for held in range(_FOLDS))]
        rows = torch.cat([torch.cat([group, group.mean(0) + borrowed]) for group in groups])
        group = np.repeat(np.arange(len(groups)), [len(group) + len(borrowed) for group in groups])
        statistics = self.clusters.summarise(rows, on_device(group, x), len(groups))
        unseen = _distances(self.clusters.estimate(statistics[1:]), x)[np.arange(len(x)), fold]
        entry["level_evidence"] = 0
        learn_levels(entry, np.zeros(len(x), np.int64), unseen)
        return statistics[:1]

    def _rows_won(self, sources: Ints) -> Ints:
        """Of the recent slots of these cluster IDs, those that the youngest fits, and fits best."""
        clusters, memory = self.clusters, self.memory
        recent, entry = memory.where(RECENT, FAR), clusters.roster[-1]
        recent = recent[np.isin(memory.slots["cluster_id"][recent], sources)]
        if not len(recent):
            return recent
        limit = entry["level"] + _GATHERING_REACH * np.sqrt(entry["level_variance"])
        near = recent[np.cbrt(_distances(clusters.gaussians[-1:], memory.rows(recent))[:, 0]) < limit]
        if not len(near):
            return recent[:0]
        won: Ints = near[on_host(most_probable(clusters.mixture, memory.rows(near))) == len(clusters) - 1]
        return won

    def _claim(self, slots: Ints) -> None:
        """Make these rows the youngest cluster's past, and undo what others had learned from them."""
        roster, notes = self.clusters.roster, self.memory.slots
        learned = slots[notes["learned"][slots]]
        owner = positions_of(roster, notes["cluster_id"][learned])
        taken = np.bincount(owner, self._decay(learned), len(roster))
        count = np.bincount(owner, minlength=len(roster))
        notes["cluster_id"][slots] = roster["id"][-1]
        notes["kind"][slots], notes["learned"][slots] = PAST, True
        for name, lost in (("share", taken), ("lasting_share", count)):
            roster[name] = np.maximum(roster[name] - lost, roster[name] / 4)
        roster["surge_evidence"][owner] = 0
        limit = np.where(roster["id"] == roster["split_from"][-1], _SPOILED_HOST, _SPOILED)
        for position in np.flatnonzero(taken > limit * roster["mean_evidence"]).tolist():
            self._rebuild(position)

    def _rebuild(self, position: int) -> None:
        """From its past alone, since the recent rows that it has kept may belong to the topic too."""
        entry = self.clusters.roster[position : position + 1]
        past = self._past_of(int(entry["id"][0]))
        if len(past) >= _MIN_ROWS_TO_REBUILD:
            entry["mean_evidence"] = np.minimum(entry["mean_evidence"], len(past))
            self._put(position, self._fit(entry, past, self.memory.x[:0]))

    def _put(self, position: int, statistics: Statistics) -> None:
        self.clusters.put(on_device(np.array([position]), self.memory.x), statistics)
