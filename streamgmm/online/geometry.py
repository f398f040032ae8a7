"""The broad shape of the traffic, which tells one new topic from scattered strays and from a new embedder."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from streamgmm.mixture.linalg import squared_norms

_ROWS = 2048
_FEATURES_FOR_AN_AXIS = 12
_MAX_AXES = 32
_REMOTE = 1.5  # times the usual squared distance from the centre; strays of unit length stay below it
_MOST_WIDENING = 2.0
_TELLING_ALIGNMENT = 1.3
_LEAST_ALIGNMENT_KEPT = 0.65


def _spread(deviations: Tensor) -> float:
    """The median, so that a few strays among the rows do not count."""
    return float(squared_norms(deviations).median())


def _principal_axes(x: Tensor, count: int) -> Tensor:
    """(count, D), by subspace iteration from the first rows."""
    x = torch.nn.functional.normalize(x - x.mean(0), dim=1)
    axes = x[:count].T
    for _ in range(3):
        axes = torch.linalg.qr(x.T @ (x @ axes)).Q
    return axes.T.contiguous()


def _alignment(deviations: Tensor, axes: Tensor) -> float:
    """How many times more of the deviations lies along the axes than would by chance."""
    along = squared_norms(torch.nn.functional.normalize(deviations, dim=1) @ axes.T)
    return float(along.mean()) * axes.shape[1] / len(axes)


@dataclass(frozen=True, eq=False)
class Geometry:
    units: Tensor  # (D,): multiplying by these makes the dimensions comparable
    centre: Tensor  # (D,)
    within: float  # the usual squared distance from a row to its cluster's mean, in those units
    overall: float  # and to the mean of all rows
    axes: Tensor  # (m, D): where one half of the clusters vary most
    alignment: float  # of the other half with those axes

    @classmethod
    def of(cls, x: Tensor, cluster: Tensor, means: Tensor, variance: Tensor) -> Self:
        """From a sample of rows (n, D), their clusters (n,), and the variance (D,) that clusters share."""
        step = -(-len(x) // _ROWS)
        x, cluster = x[::step], cluster[::step]
        variance = variance.clamp_min(1e-9 * float(variance.max()) + 1e-30)
        units, deviations = (variance.min() / variance).sqrt(), x - means[cluster]
        even, count = cluster % 2 == 0, min(x.shape[1] // _FEATURES_FOR_AN_AXIS, _MAX_AXES)
        axes, alignment = x.new_zeros(0, x.shape[1]), 1.0
        if count > 2 and min(int(even.sum()), int((~even).sum())) >= 2 * count:
            axes = _principal_axes(x[even], count)
            alignment = _alignment(deviations[~even], axes)
        centre = x.mean(0)
        return cls(units, centre, _spread(deviations * units), _spread((x - centre) * units), axes, alignment)

    def widest_topic(self, x: Tensor) -> float:
        """The largest spread at which these rows are one topic: between a usual cluster's and everything's.

        Where rows differ in length, as image features do, those further out also lie further apart.
        """
        remoteness = _spread((x - self.centre) * self.units) / (_REMOTE * self.overall + 1e-30)
        usual = max(self.within**0.4 * self.overall**0.6, 1.2 * self.within)
        return float(usual * min(max(remoteness, 1), _MOST_WIDENING))

    def could_be_topics(self, x: Tensor) -> bool:
        """Whether these strange rows may be one or two new topics, from the same embedder as before.

        Another embedder's rows are either as diverse as all the traffic was, or, if it packs them closer,
        they lie and vary along directions that have little to do with the old ones.
        """
        deviations = x - x.mean(0)
        widest = max(0.25 * self.within + 0.75 * self.overall, self.within)
        narrow = _spread(deviations * self.units) < min(widest, 0.9 * self.overall)
        if not narrow or self.alignment < _TELLING_ALIGNMENT:
            return narrow
        offset = x.mean(0, keepdim=True) - self.centre
        alignment = (_alignment(deviations, self.axes) + _alignment(offset, self.axes)) / 2
        return alignment - 1 > _LEAST_ALIGNMENT_KEPT * (self.alignment - 1)
