"""Setting rows aside before a fit: those that resemble no others, and floods of one row.

This uses no model, because a model that has learned junk gives it a cluster, in which it fits well.

A *stray* has no close neighbours. It is not learned, but ordinary traffic has its strays too, so it still
counts towards the threshold. *Junk* is no nearer to any row than chance allows, and counts for nothing.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from streamgmm.mixture.kmeans import distance_offsets
from streamgmm.mixture.linalg import squared_norms, tile_size
from streamgmm.mixture.neighbours import nearest_rows
from streamgmm.mixture.rounding import Points, Rounded, rounded_if_faster
from streamgmm.mixture.rows import Rows, fingerprints
from streamgmm.mixture.sample import Sample, as_copies, distinct

_MIN_ROWS = 32  # distinct ones; fewer do not show what is usual
_NEIGHBOURS = 4  # rows, counting itself, that must be within a row's reach; so many make a rare topic
_PROBES = 256  # rows whose nearest neighbours are measured; enough for a quantile in the bulk
_USUAL = 0.8  # the quantile of that distance; so up to a fifth of the rows can be junk
_SPREAD = 5.0  # over the root of D: the share by which a Gaussian's own rows may exceed that distance
_CLOSE = 0.375  # a similarity; most off-topic texts lack such neighbours, and 1% to 3% of ordinary ones
_CHANCE = 1.15  # times the largest cosine that unrelated directions reach; a higher one is a resemblance
_WILD = 200.0  # times the squared radius of nine rows in ten; no neighbour is further away
_FLOOD = 3.0  # times the weight that 99% of the distinct rows stay within
_ROUNDING = 0.1  # of a usual value; far above an embedder's noise, and far below the gap between two texts
_FIRST_REFERENCES = 32  # rows; the rows of a few large topics find their neighbours among so few


@dataclass(frozen=True, eq=False)
class _Neighbourhood:
    """The similarity of two rows is 1 less their squared distance over that from the first to a typical row.

    For rows of equal length that is their cosine, seen from the middle of all rows.
    """

    points: Points  # the rows (n, D) to search among, in random order
    copies: Tensor  # (n,): how many rows each counts as
    centre: Tensor  # (D,)
    radius: float  # their median squared distance from it
    least_reach: float  # the squared distance within which rows are neighbours, whatever their similarity
    most_reach: float

    @classmethod
    def of(cls, sample: Sample) -> Self:
        x, probes = sample.x, sample.x[:: -(-len(sample.x) // _PROBES)]
        lengths = squared_norms(x - (centre := probes.median(0).values))
        gaps = nearest_rows(probes, x, _NEIGHBOURS)[0][:, -1]
        least = float(gaps.quantile(_USUAL)) * (1 + _SPREAD / math.sqrt(x.shape[1]))
        reaches = least, _WILD * float(lengths.quantile(0.9))
        plain = cls(rounded_if_faster(x), torch.ones_like(lengths), centre, float(lengths.median()), *reaches)
        # A row that recurs, such as a fixed log line, is its own neighbour. A failing embedder's is not.
        copies = as_copies(sample.weight)
        if sample.is_wide:
            repeated = (copies > 1).nonzero()[:, 0]
            copies[repeated[plain.isolated(x[repeated], plain.chance_similarity)]] = 1
        return replace(plain, copies=copies)

    @property
    def chance_similarity(self) -> float:
        rows, features = len(self.points), len(self.centre)
        return min(_CHANCE * math.sqrt(2 * math.log(rows) / features), _CLOSE)

    def isolated(self, x: Tensor, similarity: float) -> Tensor:
        """A mask (m,) of rows with too few so similar. Each round searches further for those still short."""
        typical = squared_norms(x - self.centre) + self.radius
        reach = ((1 - similarity) * typical).clamp_(self.least_reach, self.most_reach) - squared_norms(x)
        found, short = x.new_zeros(len(x)), torch.arange(len(x), device=x.device)
        start, stop = 0, _FIRST_REFERENCES
        points = Rounded.of(x) if isinstance(self.points, Rounded) else x
        while len(short) and len(references := self.points[start:stop]):
            for rows in torch.split(short, max(tile_size(x) // (4 * max(len(references), x.shape[1])), 256)):
                within = distance_offsets(points[rows], references).le_(reach[rows, None])
                found[rows] += within @ self.copies[start:stop]
            short, start, stop = short[found[short] < _NEIGHBOURS], stop, 2 * stop
        return found < _NEIGHBOURS


@dataclass(frozen=True, eq=False)
class _Floods:
    """The rows whose copies together have an outsized weight."""

    step: float  # values are rounded to this, as an embedder gives one text slightly different vectors
    prints: Tensor  # (f,): the rows' fingerprints, sorted
    shares: Tensor  # (f,): how much of its weight each keeps

    @classmethod
    def fold(cls, sample: Sample) -> tuple[Self, Sample]:
        """Those of the sample, and the sample with one row of the whole weight for each."""
        if not sample.is_wide:  # measurements repeat by nature, so their copies are a peak of the density
            return cls(0.0, sample.position[:0], sample.weight[:0]), sample
        x, extent = sample.x, float(squared_norms(sample.x).quantile(0.9))
        step = _ROUNDING * math.sqrt(extent / x.shape[1])
        prints, first, copy_of = distinct(_rounded_prints(x, step))
        weight = x.new_zeros(len(prints)).index_add_(0, copy_of, sample.weight)
        limit = _FLOOD * weight.quantile(0.99, interpolation="higher")
        outsized = weight > limit
        in_flood = outsized[copy_of]
        folded = replace(sample, weight=torch.where(in_flood, weight[copy_of], sample.weight))
        kept = (~in_flood).index_fill_(0, first, True)
        return cls(step, prints[outsized], limit / weight[outsized]), folded if kept.all() else folded[kept]

    def kept_shares(self, x: Tensor) -> Tensor:
        """How much (n,) of its weight each row keeps."""
        if not len(self.prints):
            return x.new_ones(len(x))
        prints = _rounded_prints(x, self.step)
        flood = torch.searchsorted(self.prints, prints).clamp_max_(len(self.prints) - 1)
        return torch.where(self.prints[flood] == prints, self.shares[flood], 1)


def _rounded_prints(x: Tensor, step: float) -> Tensor:
    return fingerprints((x / step).round_() if step else x)


@dataclass(frozen=True)
class SetAside:
    """How many rows a fit did not learn."""

    isolated: int = 0  # strays and junk
    copies: int = 0


def clean(rows: Rows, sample: Sample) -> tuple[Sample, SetAside]:
    """Lowers the weights of `rows` in place. Returns the sample without junk, its strays weighing nothing."""
    shard, ranks = rows.shard, rows.shard.ranks
    floods, folded = _Floods.fold(sample)
    if len(folded.x) < _MIN_ROWS:
        return sample, SetAside()
    neighbourhood, shares = _Neighbourhood.of(folded), sample.x.new_ones(len(rows.x))
    for place, block in rows.blocks():
        shares[place] = floods.kept_shares(block) * ~neighbourhood.isolated(block, _CLOSE)
    counted = (shares if rows.weight is None else shares[rows.weight > 0]).double()
    counts = ranks.gather((float((counted == 0).sum()), float((1 - counted[counted > 0]).sum())))
    rows.reweigh(shares)
    position, order = folded.position.sort()
    weight = folded.weight * shard.join(shares[shard.own(position)])[order.argsort()]
    junk = weight == 0
    junk[weight == 0] = neighbourhood.isolated(folded.x[junk], neighbourhood.chance_similarity)
    kept = replace(folded, weight=weight)[~ranks.broadcast(junk)]
    return kept, SetAside(*(round(sum(of_ranks)) for of_ranks in zip(*counts, strict=True)))
