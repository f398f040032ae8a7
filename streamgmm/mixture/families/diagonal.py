"""Covariances with no correlations: a variance for each dimension, or one for all."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from streamgmm.errors import InputError
from streamgmm.mixture.families.base import Gaussians, Prior
from streamgmm.mixture.linalg import linear, powers_of, squared_norms
from streamgmm.mixture.statistics import Statistics


def shrunk_variances(statistics: Statistics, prior: Prior) -> Tensor:
    """(K, D)."""
    count = statistics.divisor[:, None]
    own, pooled = prior.blend(count)
    return (
        own / count * statistics.square
        + pooled * prior.pooled
        + prior.shrinkage * prior.variance
        + prior.ridge
    )


@dataclass(frozen=True, eq=False)
class Uncorrelated(Gaussians):
    variances: Tensor

    prior_rows_per_feature: ClassVar = 0.25

    @classmethod
    def from_precisions(cls, means: Tensor, precisions: Tensor) -> Self:
        if not (precisions > 0).all():
            raise InputError("precisions_init must be positive")
        return cls(means, 1 / precisions)

    def covariances(self) -> Tensor:
        return self.variances

    def colour(self, cluster: int, white: Tensor) -> Tensor:
        return white * self.variances[cluster].sqrt()

    def solve(self, cluster: int, vector: Tensor) -> Tensor:
        return vector / self.variances[cluster]


@dataclass(frozen=True, eq=False)
class Diagonal(Uncorrelated):
    variances: Tensor  # (K, D)

    name: ClassVar = "diag"

    @classmethod
    def estimate(cls, statistics: Statistics, prior: Prior) -> Self:
        return cls(statistics.origin, shrunk_variances(statistics, prior))

    @classmethod
    def covariance_shape(cls, clusters: int, features: int) -> tuple[int, ...]:
        return clusters, features

    @classmethod
    def covariance_parameters(cls, clusters: int, features: int, rank: int) -> int:
        return clusters * features

    @cached_property
    def log_det(self) -> Tensor:
        return self.variances.log().sum(1)

    @cached_property
    def polynomial(self) -> tuple[Tensor, Tensor]:
        """The distance's coefficients of [x * x, x], and its constant."""
        pull = self.means / self.variances
        return torch.cat([1 / self.variances, -2 * pull], 1), (pull * self.means).sum(1)

    def distances(self, x: Tensor) -> Tensor:
        return linear(powers_of(x), *self.polynomial)


@dataclass(frozen=True, eq=False)
class Spherical(Uncorrelated):
    variances: Tensor  # (K,)

    name: ClassVar = "spherical"

    @classmethod
    def estimate(cls, statistics: Statistics, prior: Prior) -> Self:
        return cls(statistics.origin, shrunk_variances(statistics, prior).mean(1))

    @classmethod
    def covariance_shape(cls, clusters: int, features: int) -> tuple[int, ...]:
        return (clusters,)

    @classmethod
    def covariance_parameters(cls, clusters: int, features: int, rank: int) -> int:
        return clusters

    @cached_property
    def log_det(self) -> Tensor:
        return self.means.shape[1] * self.variances.log()

    @cached_property
    def polynomial(self) -> tuple[Tensor, Tensor]:
        """The distance's coefficients of x, and its constant."""
        return -2 * self.means / self.variances[:, None], squared_norms(self.means) / self.variances

    def distances(self, x: Tensor) -> Tensor:
        return linear(x, *self.polynomial).addcmul_(squared_norms(x)[:, None], 1 / self.variances)
