"""A two-sample scan of the remembered rows, for regions that recent rows fill and past rows do not."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from streamgmm.mixture.kmeans import centroids
from streamgmm.mixture.linalg import linear, squared_distances, squared_norms
from streamgmm.mixture.searching import smallest
from streamgmm.online.block import Floats, Ints, Records, on_device, on_host
from streamgmm.online.memory import FAR, FREE, PAST, RECENT, Memory
from streamgmm.online.roster import positions_of

_LARGEST_REGION = 256
_MOST_OLD_TRAFFIC = 0.2  # the share of a region's recent rows that its past may account for
_PULL_OF_HOME = 0.75


@dataclass(frozen=True, eq=False)
class Region:
    members: Ints  # the slots of its recent rows
    host: int  # the position of the cluster that has taken most of them so far
    significance: float  # the log-likelihood ratio of a G-test against the rest of the host
    spread: float  # the members' median squared distance from their mean
    halo: int  # the other far outliers in four times its volume: many, if it is a chance clump of strays


def _entropy(a: Floats, b: Floats) -> Floats:
    """Of two counts, times their sum."""
    both, first, second = (count * np.log(np.maximum(count, 1)) for count in (a + b, a, b))
    entropy: Floats = both - first - second
    return entropy


def _left_out(gaps: Floats, rows_in_mean: Ints | int) -> Floats:
    """Squared distances to a mean, as they would be if the row had not drawn that mean toward itself."""
    return gaps * (rows_in_mean / np.maximum(rows_in_mean - 1, 1)) ** 2


class Scan:
    def __init__(self, memory: Memory, roster: Records, means: Tensor, units: Tensor) -> None:
        kind, ids = memory.slots["kind"], memory.slots["cluster_id"]
        self._x, self._means = memory.x if bool((units == 1).all()) else memory.x * units, means * units
        self._norms = squared_norms(self._x).masked_fill_(on_device(kind == FREE, self._x), 1e30)
        self._used = int((kind != FREE).sum())
        self.recent, self.past, self._far = kind >= RECENT, kind == PAST, kind == FAR
        self.cluster = positions_of(roster, np.where(kind == FREE, roster["id"][0], ids))
        self.recent_counts = np.bincount(self.cluster[self.recent], minlength=len(roster))
        self.past_counts = np.bincount(self.cluster[self.past], minlength=len(roster))
        self._home_gaps, self._has_home_gaps = np.zeros(len(kind)), np.zeros(len(roster), np.bool_)

    def rows(self, slots: Ints) -> Tensor:
        return self._x.index_select(0, on_device(slots, self._x))

    def neighbours(self, centres: Tensor, count: int) -> tuple[Ints, Floats]:
        """The `count` nearest slots to each centre, in no order, and their squared distances."""
        padded = torch.nn.functional.pad(-2 * centres, (0, 0, 0, -len(centres) % 16))  # so that shapes recur
        products = linear(self._x, padded)[:, : len(centres)].T.contiguous()
        gaps, slots = smallest(products.add_(self._norms), min(count, self._used))
        return on_host(slots), np.maximum(on_host(gaps + squared_norms(centres)[:, None]), 0)

    def usual_gap(self) -> float:
        """The median squared distance from a cluster to its nearest neighbour."""
        gaps = squared_distances(self._means, self._means).fill_diagonal_(torch.inf)
        return float(gaps.amin(1).median())

    def regions_around(self, groups: list[Ints], reach: float) -> list[Region]:
        """For each group of slots, the most significant region within `reach` times its own spread."""
        members = np.concatenate(groups)
        x, group = self.rows(members), np.repeat(np.arange(len(groups)), list(map(len, groups)))
        centres, _ = centroids(x, x.new_ones(len(x)), on_device(group, x), x[: len(groups)])
        neighbours, distances = self.neighbours(centres, _LARGEST_REGION)
        candidates = []
        for members, near, gaps in zip(groups, neighbours, distances, strict=True):
            inside = np.isin(near, members, kind="table")
            gaps[inside] = _left_out(gaps[inside], len(members))
            reached = gaps <= reach * np.median(gaps[inside] if inside.any() else gaps)
            candidates.append((near, gaps, reached, int(np.bincount(self.cluster[members]).argmax())))
        self._measure_home_gaps(
            np.concatenate([self.cluster[near[reached]] for near, _, reached, _ in candidates])
        )
        return [self._best_region(*candidate) for candidate in candidates]

    def _measure_home_gaps(self, clusters: Ints) -> None:
        """For the rows of these clusters, the squared distance to the mean of their cluster's past."""
        wanted = np.zeros_like(self._has_home_gaps)
        wanted[clusters] = True
        slots = np.flatnonzero((wanted & ~self._has_home_gaps)[self.cluster] & (self.recent | self.past))
        self._has_home_gaps |= wanted
        x, cluster, past = self.rows(slots), self.cluster[slots], self.past[slots]
        homes, _ = centroids(x, on_device(past * 1.0, x), on_device(cluster, x), self._means)
        gaps = on_host(squared_norms(x.sub_(homes.index_select(0, on_device(cluster, x)))))
        self._home_gaps[slots] = np.where(past, _left_out(gaps, self.past_counts[cluster]), gaps)

    def _best_region(self, slots: Ints, distances: Floats, reached: NDArray[np.bool_], host: int) -> Region:
        # By distance alone, an old topic's most typical rows would come before a new one's outer rows.
        order = np.flatnonzero(reached)[
            np.argsort((distances - _PULL_OF_HOME * self._home_gaps[slots])[reached])
        ]
        near, gaps = slots[order], distances[order]
        recent, hosted = self.recent[near], self.cluster[near] == host
        recent_in, past_in = np.cumsum(recent, dtype=float), np.cumsum(~recent, dtype=float)
        recent_out = self.recent_counts[host] - np.cumsum(recent & hosted, dtype=float)
        past_out = self.past_counts[host] - np.cumsum(~recent & hosted, dtype=float)
        joint = _entropy(recent_in + recent_out, past_in + past_out)
        significance = joint - _entropy(recent_in, past_in) - _entropy(recent_out, past_out)
        usual_rate = self.recent_counts.sum() / max(self.past_counts.sum(), 1)
        old_traffic = past_in * np.maximum((recent_out + 1) / (past_out + 1), usual_rate / 2)
        emptier = recent_in * past_out <= recent_out * past_in
        significance[emptier | (old_traffic > _MOST_OLD_TRAFFIC * recent_in)] = 0
        last = int(significance.argmax())
        inside = np.flatnonzero(recent[: last + 1])
        spread = float(np.median(gaps[inside])) if len(inside) else np.inf
        around = distances <= gaps[: last + 1].max() * 4 ** (2 / self._x.shape[1])
        around[order[: last + 1]] = False
        return Region(
            near[inside], host, float(significance[last]), spread, int(self._far[slots[around]].sum())
        )
