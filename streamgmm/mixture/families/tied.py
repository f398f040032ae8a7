"""One full covariance that all clusters share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from streamgmm.mixture.families.base import Gaussians, Prior
from streamgmm.mixture.families.full import (
    colour_with,
    covariances_of,
    log_det_of,
    whiteners_from_precisions,
    whiteners_from_scatter,
)
from streamgmm.mixture.linalg import linear, squared_norms
from streamgmm.mixture.statistics import Statistics


@dataclass(frozen=True, eq=False)
class Tied(Gaussians):
    whitener: Tensor  # (D, D): the inverse of the covariance's lower Cholesky factor

    shared: ClassVar = ("whitener",)
    name: ClassVar = "tied"
    prior_rows_per_feature: ClassVar = 2.0

    @classmethod
    def empty(cls, origin: Tensor, rank: int) -> Statistics:
        pooled = origin.new_zeros(origin.shape[1], origin.shape[1])
        return replace(super().empty(origin, rank), pooled=pooled, pooled_count=origin.new_zeros(()))

    @staticmethod
    def add_scatter(statistics: Statistics, cluster: Tensor, weighted: Tensor, deviations: Tensor) -> None:
        assert statistics.pooled is not None
        statistics.pooled.addmm_(weighted.flatten(0, 1).T, deviations.flatten(0, 1))

    @classmethod
    def prior(cls, statistics: Statistics, strength: float, ridge: float) -> Prior:
        """The one covariance rests on all rows, and is shrunk toward the plain variance alone."""
        prior = super().prior(statistics, strength, ridge)
        return replace(prior, shrinkage=torch.zeros_like(prior.shrinkage), pooled=prior.variance.diag())

    @classmethod
    def estimate(cls, statistics: Statistics, prior: Prior) -> Self:
        assert statistics.pooled is not None
        assert statistics.pooled_count is not None
        whiteners = whiteners_from_scatter(statistics.pooled[None], statistics.pooled_count[None], prior)
        return cls(statistics.origin, whiteners[0])

    @classmethod
    def from_precisions(cls, means: Tensor, precisions: Tensor) -> Self:
        return cls(means, whiteners_from_precisions(precisions[None])[0])

    @classmethod
    def covariance_shape(cls, clusters: int, features: int) -> tuple[int, ...]:
        return features, features

    @classmethod
    def covariance_parameters(cls, clusters: int, features: int, rank: int) -> int:
        return features * (features + 1) // 2

    @cached_property
    def log_det(self) -> Tensor:
        return log_det_of(self.whitener).expand(len(self))

    @cached_property
    def polynomial(self) -> tuple[Tensor, Tensor]:
        """The distance's coefficients of the whitened row, and its constant."""
        whitened = self.means @ self.whitener.T
        return -2 * whitened, squared_norms(whitened)

    def distances(self, x: Tensor) -> Tensor:
        whitened = linear(x, self.whitener)
        return linear(whitened, *self.polynomial).add_(squared_norms(whitened)[:, None])

    def covariances(self) -> Tensor:
        return covariances_of(self.whitener[None])[0]

    def colour(self, cluster: int, white: Tensor) -> Tensor:
        return colour_with(self.whitener, white)

    def solve(self, cluster: int, vector: Tensor) -> Tensor:
        return self.whitener @ vector @ self.whitener
