"""A full covariance for each cluster, held as the matrix that whitens its rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from streamgmm.errors import InputError
from streamgmm.mixture.families.base import Gaussians, Prior
from streamgmm.mixture.families.screening import Screen, worth_screening
from streamgmm.mixture.grouping import arrays, by_cluster, in_groups, worth_a_loop
from streamgmm.mixture.linalg import (
    add_outer_sum,
    allocate,
    invert_lower,
    spans,
    squared_norms,
    tile_size,
)
from streamgmm.mixture.maps import AffineMaps, whiten
from streamgmm.mixture.statistics import Responsibilities, Statistics

_MAX_FEATURES_FOR_A_POOLED_PRIOR = 64  # wider rows are embeddings, which a sphere serves better
_MIN_FEATURES_FOR_A_PRODUCT = 96  # from here on, one for each cluster takes a CPU longer than its call does
_PAIRS_FOR_A_MATRIX = 64  # on average, at least, to pay for mirroring its triangle


def whiteners_from_scatter(scatter: Tensor, count: Tensor, prior: Prior) -> Tensor:
    """Inverse Cholesky factors (K, D, D) of the shrunk covariances."""
    whiteners = allocate(scatter)
    count = count.clamp_min(1e-30)[:, None, None]
    own, pooled = prior.blend(count)
    for some in spans(len(scatter), 2 * tile_size(scatter) // scatter[0].numel()):
        covariances = scatter[some] * (own / count)[some]
        if prior.strength:
            covariances.addcmul_(pooled[some], prior.pooled)
        covariances.diagonal(dim1=1, dim2=2).add_(prior.shrinkage * prior.variance + prior.ridge)
        whiten(covariances, whiteners[some], len(scatter))
    return whiteners


def whiteners_from_precisions(precisions: Tensor) -> Tensor:
    """Lower-triangular W with `W.T @ W = precision`: a Cholesky factorisation in reverse order."""
    whiteners = allocate(precisions)
    for some in spans(len(precisions), tile_size(precisions) // precisions[0].numel()):
        factors, failures = torch.linalg.cholesky_ex(precisions[some].flip(1, 2))
        if failures.any():
            raise InputError("precisions_init must be symmetric and positive definite")
        whiteners[some] = factors.flip(1, 2).mT
    return whiteners


def covariances_of(whiteners: Tensor) -> Tensor:
    factors = invert_lower(whiteners)
    return factors @ factors.mT


def log_det_of(whiteners: Tensor) -> Tensor:
    return -2 * whiteners.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def colour_with(whitener: Tensor, white: Tensor) -> Tensor:
    coloured: Tensor = torch.linalg.solve_triangular(whitener, white.T, upper=False)
    return coloured.T


def _add_compiled(origin: Tensor, first: Tensor, scatter: Tensor, x: Tensor, resp: Responsibilities) -> None:
    from streamgmm.mixture.full_loops import add_scatter

    given = *arrays(resp.row, resp.cluster, resp.weight.float(), x, origin), first.numpy(), scatter.numpy()
    by_cluster(resp.cluster.numpy(), lambda order: add_scatter(order, *given))


def _add_in_groups(origin: Tensor, first: Tensor, scatter: Tensor, x: Tensor, resp: Responsibilities) -> None:
    for k, pairs in in_groups(resp.cluster, max(tile_size(x) // x.shape[1], 1024)):
        root = resp.weight.take(pairs).sqrt_()  # so that one matrix serves as both factors
        scaled = x.index_select(0, resp.row.take(pairs)).sub_(origin[k]).mul_(root[:, None])
        add_outer_sum(scatter[k], scaled, scaled)
        first[k].addmv_(scaled.T, root)


@dataclass(frozen=True, eq=False)
class Full(Gaussians):
    whiteners: Tensor  # (K, D, D): inverses of the covariances' lower Cholesky factors

    name: ClassVar = "full"
    prior_rows_per_feature: ClassVar = 2.0
    scatter_is_square: ClassVar = True
    # The mean is subtracted before squaring, so rounding grows only as the root of this.
    max_float32_distance: ClassVar = 1e8

    @classmethod
    def empty(cls, origin: Tensor, rank: int) -> Statistics:
        return replace(super().empty(origin, rank), scatter=origin.new_zeros(*origin.shape, origin.shape[1]))

    @classmethod
    def add_rows(cls, statistics: Statistics, x: Tensor, resp: Responsibilities) -> None:
        assert statistics.scatter is not None
        many_pairs = len(resp) >= _PAIRS_FOR_A_MATRIX * len(statistics)
        if many_pairs and worth_a_loop(x, len(resp) * x.shape[1] ** 2):
            _add_compiled(statistics.origin, statistics.first, statistics.scatter, x, resp)
        elif x.is_cpu and x.shape[1] >= _MIN_FEATURES_FOR_A_PRODUCT:
            _add_in_groups(statistics.origin, statistics.first, statistics.scatter, x, resp)
        else:
            super().add_rows(statistics, x, resp)
            return
        statistics.square.copy_(statistics.scatter.diagonal(dim1=1, dim2=2))

    @staticmethod
    def add_scatter(statistics: Statistics, cluster: Tensor, weighted: Tensor, deviations: Tensor) -> None:
        scatter = statistics.scatter
        assert scatter is not None
        for some in spans(len(cluster), tile_size(scatter) // scatter[0].numel()):
            scatter.index_add_(0, cluster[some], weighted[some].mT @ deviations[some])

    @classmethod
    def prior(cls, statistics: Statistics, strength: float, ridge: float) -> Prior:
        """Narrow rows need no `shrinkage`. Their pooled covariance loses only what is sampling noise."""
        assert statistics.scatter is not None
        prior, rows = super().prior(statistics, strength, ridge), statistics.divisor.sum()
        if not strength:
            return prior
        pooled = statistics.scatter.sum(0) / rows
        if len(pooled) > _MAX_FEATURES_FOR_A_POOLED_PRIOR:
            return replace(prior, pooled=pooled)
        units, departure = prior.variance.clamp_min(1e-30).rsqrt(), pooled - prior.variance.diag()
        noise = len(pooled) ** 2 / (rows * (units[:, None] * departure * units).square().sum())
        return replace(prior, shrinkage=rows.new_zeros(()), pooled=pooled - departure * noise.clamp_max(1))

    @classmethod
    def estimate(cls, statistics: Statistics, prior: Prior) -> Self:
        assert statistics.scatter is not None
        return cls(statistics.origin, whiteners_from_scatter(statistics.scatter, statistics.divisor, prior))

    @classmethod
    def from_precisions(cls, means: Tensor, precisions: Tensor) -> Self:
        return cls(means, whiteners_from_precisions(precisions))

    @classmethod
    def covariance_parameters(cls, clusters: int, features: int, rank: int) -> int:
        return clusters * features * (features + 1) // 2

    @cached_property
    def log_det(self) -> Tensor:
        return log_det_of(self.whiteners)

    @cached_property
    def whitening(self) -> AffineMaps:
        return AffineMaps(self.whiteners, self.means, triangular=True)

    @cached_property
    def origin_distance(self) -> float:
        return float(squared_norms(self.whitening.shifts).max())

    def distances(self, x: Tensor) -> Tensor:
        return self.whitening.squared_norms(x)

    @cached_property
    def _screen(self) -> Screen:
        return Screen(self.means, self.whitening)

    def relevant_distances(self, x: Tensor, normaliser: Tensor, margin: float) -> Tensor:
        screened = self._screen.distances(x, normaliser, margin) if worth_screening(x, len(self)) else None
        return self.whitening.relevant_norms(x, normaliser, margin) if screened is None else screened

    def covariances(self) -> Tensor:
        return covariances_of(self.whiteners)

    def colour(self, cluster: int, white: Tensor) -> Tensor:
        return colour_with(self.whiteners[cluster], white)

    def solve(self, cluster: int, vector: Tensor) -> Tensor:
        return self.whiteners[cluster] @ vector @ self.whiteners[cluster]
