"""The protocol of a covariance family: rows -> statistics -> parameters -> densities."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from streamgmm.mixture.grouping import gather_rows, in_tiles, padded
from streamgmm.mixture.linalg import tile_size
from streamgmm.mixture.statistics import Responsibilities, Statistics
from streamgmm.mixture.table import Table

# Narrow rows are often measurements, each in its own unit. Wider ones are embeddings, whose dead and
# nearly dead dimensions must not be magnified.
_MAX_FEATURES_WITH_UNITS = 32
_ROWS_FOR_A_VECTOR = 8  # of the parameters, to pay for reading it


@dataclass(frozen=True)
class Prior:
    """What the clusters share. Each covariance is a blend of the cluster's own, `pooled` and `variance`.

    A cluster's own covariance counts as if it had to compete with `strength` rows. But all clusters get
    the same share of the plain `variance`: on correlated rows, one that got less would be sharper than
    the others, win more rows, get less still, and in the end take all.
    """

    strength: float
    ridge: float
    variance: Tensor  # (D,)
    shrinkage: Tensor  # (): the share of `variance`
    pooled: Tensor  # (D,) or (D, D): the covariance within all clusters, which fills up a small one's

    def blend(self, count: Tensor) -> tuple[Tensor, Tensor]:
        """Of their own covariances and of the pooled one, for clusters of these positive counts."""
        own = torch.minimum(count / (count + self.strength), 1 - self.shrinkage)
        return own, 1 - self.shrinkage - own


def usual_shrinkage(count: Tensor, strength: float) -> Tensor:
    """The prior's share in the covariance of a cluster as large as the one that a random row is in."""
    return strength / (count @ (count / count.sum()) + strength)


@dataclass(frozen=True, eq=False)
class Gaussians(Table, ABC):
    """K Gaussians of one family. The class methods make them from rows; an instance never changes."""

    means: Tensor  # (K, D)

    name: ClassVar[str]
    prior_rows_per_feature: ClassVar[float]
    """The default strength of the prior, for each dimension."""
    passes: ClassVar[int] = 1
    """How many passes over the same rows it takes for `empty` statistics to converge."""
    scatter_is_square: ClassVar[bool] = False
    """Whether the statistics hold a D x D matrix for each cluster."""
    max_float32_distance: ClassVar[float] = 1e5
    """The `origin_distance` past which rounding in float32 would cost more than about 0.01 nats."""

    @classmethod
    def empty(cls, origin: Tensor, rank: int) -> Statistics:
        """The statistics of no rows."""
        return Statistics(origin, origin.new_zeros(len(origin)), *origin.new_zeros(2, *origin.shape))

    @classmethod
    def add_rows(cls, statistics: Statistics, x: Tensor, resp: Responsibilities) -> None:
        """Add rows (n, D) to all sums but the counts, in place."""
        row, weight = padded(resp.row), padded(resp.weight)
        least_height = x.shape[1] if cls.scatter_is_square else 1  # each tile then writes D x D values
        for cluster, pairs in in_tiles(resp.cluster, tile_size(x) // (4 * x.shape[1]), least_height):
            deviations = gather_rows(x, row.take(pairs)).sub_(statistics.origin[cluster, None])
            weighted = deviations * weight.take(pairs)[:, :, None]
            cls.add_scatter(statistics, cluster, weighted, deviations)
            statistics.first.index_add_(0, cluster, weighted.sum(1))
            statistics.square.index_add_(0, cluster, weighted.mul_(deviations).sum(1))

    @staticmethod
    def add_scatter(statistics: Statistics, cluster: Tensor, weighted: Tensor, deviations: Tensor) -> None:
        """Add `weighted[b].T @ deviations[b]`, both (B, m, D), to `cluster[b]`, in place."""

    @classmethod
    def shift_scatter(cls, statistics: Statistics, shift: Tensor) -> None:
        """Take the scatter about the means, which are `shift` (K, D) from the origins, in place."""
        everyone = torch.arange(len(shift), device=shift.device)
        cls.add_scatter(statistics, everyone, -statistics.first[:, None], shift[:, None])

    @classmethod
    def recentre(cls, statistics: Statistics, refined: Tensor | None = None) -> Statistics:
        """The same sums about each cluster's own mean, as `estimate` needs them. Consumes its argument.

        A family that has bases improves them too: those of the clusters `refined`, or else all.
        """
        shift = statistics.first / statistics.divisor[:, None]
        cls.shift_scatter(statistics, shift)
        square = (statistics.square - statistics.first * shift).clamp_min_(0)
        return replace(statistics, origin=statistics.origin + shift, first=shift.zero_(), square=square)

    @classmethod
    def for_another_pass(cls, statistics: Statistics) -> Statistics:
        """Empty statistics that will sum the same rows better. Consumes its argument."""
        statistics = cls.recentre(statistics)
        statistics.clear()
        return statistics

    @classmethod
    def prior(cls, statistics: Statistics, strength: float, ridge: float) -> Prior:
        """From the centred statistics of all clusters."""
        count = statistics.divisor
        pooled = statistics.square.sum(0) / count.sum()
        if len(pooled) <= _MAX_FEATURES_WITH_UNITS:
            return Prior(strength, ridge, pooled, count.new_zeros(()), pooled)
        return Prior(
            strength, ridge, pooled.mean().expand_as(pooled), usual_shrinkage(count, strength), pooled
        )

    @classmethod
    @abstractmethod
    def estimate(cls, statistics: Statistics, prior: Prior) -> Self:
        """The M-step, from centred statistics."""

    @classmethod
    @abstractmethod
    def from_precisions(cls, means: Tensor, precisions: Tensor) -> Self:
        """From inverse covariances in the shape that `covariances` returns."""

    @classmethod
    def covariance_shape(cls, clusters: int, features: int) -> tuple[int, ...]:
        """The shape of `covariances`."""
        return clusters, features, features

    @classmethod
    @abstractmethod
    def covariance_parameters(cls, clusters: int, features: int, rank: int) -> int:
        """The number of free parameters in all the covariances."""

    @property
    @abstractmethod
    def log_det(self) -> Tensor:
        """The log-determinant of each covariance, (K,)."""

    @abstractmethod
    def distances(self, x: Tensor) -> Tensor:
        """Squared Mahalanobis distances (n, K) of rows (n, D), as a new tensor, differentiable in `x`."""

    def relevant_distances(self, x: Tensor, normaliser: Tensor, margin: float) -> Tensor:
        """As `distances`, but may overstate where `distance + normaliser` is `margin` above the least."""
        return self.distances(x)

    @cached_property
    def chunk_rows(self) -> int:
        """How many rows to score at a time: few, to stay in the cache, unless the parameters would not."""
        tile, width = tile_size(self.means), max(self.means.shape)
        if not self.means.is_cpu:
            return 2 * tile // width
        vectors = sum(map(torch.numel, self.columns().values())) // self.means.shape[1]
        wanted = max(tile // (2 * width), _ROWS_FOR_A_VECTOR * vectors)
        return max(min(wanted, max(6 * tile // width, 1024)) // 64, 1) * 64

    @abstractmethod
    def covariances(self) -> Tensor:
        """In scikit-learn's shape for the family. Dense for low rank."""

    @abstractmethod
    def colour(self, cluster: int, white: Tensor) -> Tensor:
        """Turn standard normal rows (n, D) into deviations with one cluster's covariance."""

    @abstractmethod
    def solve(self, cluster: int, vector: Tensor) -> Tensor:
        """The inverse of one cluster's covariance, times a vector (D,)."""

    @property
    def needs_float64(self) -> bool:
        """Whether these Gaussians are in float32, and too small and far apart for it."""
        return self.means.dtype == torch.float32 and self.origin_distance > self.max_float32_distance

    @cached_property
    def origin_distance(self) -> float:
        """The largest squared distance from zero to a cluster. Rounding in `distances` grows with it."""
        return float(self.distances(torch.zeros_like(self.means[:1])).max())
