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

from streamgmm.mixture.isolation import Isolation
from streamgmm.mixture.linalg import squared_norms
from streamgmm.mixture.rows import Rows, fingerprints
from streamgmm.mixture.sample import Sample, distinct

_MIN_ROWS = 32  # distinct ones; fewer do not show what is usual
_FLOOD = 3.0  # times the weight that 99% of the distinct rows stay within
_ROUNDING = 0.1  # of a usual value; far above an embedder's noise, and far below the gap between two texts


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
    isolation, shares = Isolation.of(folded, rows.frame), sample.x.new_ones(len(rows.x))
    for place, block in rows.blocks():
        shares[place] = floods.kept_shares(block) * ~isolation.strays(block)
    counted = (shares if rows.weight is None else shares[rows.weight > 0]).double()
    counts = ranks.gather((float((counted == 0).sum()), float((1 - counted[counted > 0]).sum())))
    rows.reweigh(shares)
    position, order = folded.position.sort()
    weight = folded.weight * shard.join(shares[shard.own(position)])[order.argsort()]
    junk = weight == 0
    junk[weight == 0] = isolation.junk(folded.x[junk])
    kept = replace(folded, weight=weight)[~ranks.broadcast(junk)]
    return kept, SetAside(*(round(sum(of_ranks)) for of_ranks in zip(*counts, strict=True)))
