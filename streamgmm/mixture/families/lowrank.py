"""A few directions of extra variance for each cluster, above one noise level that all share.

The statistics hold the scatter only as it acts on the current basis, which is O(K x D x rank) and still
adds over rows. Recentring them includes a step of subspace iteration: a Nystrom approximation recovers the
scatter's leading eigenvectors, and these become the next basis.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import ClassVar, Self

import torch
from torch import Tensor

from streamgmm.errors import InputError
from streamgmm.mixture.families.base import Gaussians, Prior, usual_shrinkage
from streamgmm.mixture.families.rough import RoughPass, worth_a_rough_pass
from streamgmm.mixture.grouping import by_cluster
from streamgmm.mixture.linalg import (
    allocate,
    cholesky,
    invert_lower,
    small_products,
    spans,
    squared_distances,
    squared_norms,
    tile_size,
)
from streamgmm.mixture.maps import AffineMaps
from streamgmm.mixture.statistics import Responsibilities, Statistics
from streamgmm.mixture.table import rows_at, with_rows

_REFINED_TOGETHER = 64  # clusters, at least, to fill the lanes of Jacobi's rotations
_MIN_FOR_JACOBI, _MAX_JACOBI_RANK = 16, 32  # with fewer clusters or larger matrices, LAPACK is as fast


def _sketch(statistics: Statistics) -> tuple[Tensor, Tensor]:
    assert statistics.scatter is not None
    assert statistics.basis is not None
    return statistics.scatter, statistics.basis


@lru_cache(maxsize=8)
def _first_basis(features: int, rank: int) -> Tensor:
    """Any in general position will do, so a fixed one keeps a fit free of random state."""
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(features, rank, generator=generator, dtype=torch.float64, device="cpu")
    basis: Tensor = torch.linalg.qr(start).Q.T.contiguous()
    return basis


def _eigenvalues(statistics: Statistics) -> Tensor:
    """(K, rank), of centred statistics."""
    norms: Tensor = torch.linalg.vector_norm(_sketch(statistics)[0], dim=2)
    return norms


def _lift(dtype: torch.dtype) -> float:
    """With so much of the identity added, directions that no row has used keep their place in the basis."""
    return float(0.05 * torch.finfo(dtype).eps ** 0.5)


def _lifted(sketch: Tensor, basis: Tensor, trace: Tensor, out: Tensor | None = None) -> Tensor:
    """The sketch of `scatter / trace + lift * identity`."""
    trace = trace.clamp_min(torch.finfo(sketch.dtype).tiny ** 0.5)[:, None, None]
    return torch.div(sketch, trace, out=out).add_(basis, alpha=_lift(sketch.dtype))


def _factors(sketch: Tensor, basis: Tensor, trace: Tensor) -> tuple[Tensor, Tensor]:
    """F (K, rank, D), where `F.T @ F` approximates the lifted scatter, and `F @ F.T`."""
    if sketch.is_cpu and sketch.dtype == torch.float32:
        from streamgmm.mixture.loops import nystrom_factors

        factor, gram = _lifted(sketch, basis, trace), sketch.new_empty(*sketch.shape[:2], sketch.shape[1])
        if nystrom_factors(factor.numpy(), basis.contiguous().numpy(), gram.numpy()):
            return factor, gram
    lifted = _lifted(sketch, basis, trace)
    core = lifted @ basis.mT
    factor = invert_lower(cholesky((core + core.mT) / 2)) @ lifted
    return factor, factor @ factor.mT


def _eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    count, rank, _ = matrices.shape
    if (
        matrices.is_cpu
        and matrices.dtype == torch.float32
        and count >= _MIN_FOR_JACOBI
        and rank <= _MAX_JACOBI_RANK
    ):
        from streamgmm.mixture.jacobi import eigh

        return eigh(matrices)
    values, vectors = torch.linalg.eigh(matrices.double())
    return values, vectors


def _nystrom(sketch: Tensor, basis: Tensor, trace: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues (K, rank) and eigenvectors (K, rank, D) of scatters S, given `sketch = basis @ S`."""
    lift, (factor, gram) = _lift(sketch.dtype), _factors(sketch, basis, trace)
    values, rotation = _eigh(gram)
    values = values.flip(1).clamp_min(lift / 2)
    vectors = small_products((rotation.flip(2) * values.rsqrt()[:, None]).mT.to(factor.dtype), factor)
    return (values.to(factor.dtype) - lift).clamp_min(0) * trace[:, None], vectors


def _refine(sketch: Tensor, basis: Tensor, square: Tensor) -> tuple[Tensor, Tensor]:
    """One step of subspace iteration: the sketch, rewritten in place, and the new basis."""
    trace, directions = square.sum(1), allocate(sketch)
    for some in spans(len(basis), max(tile_size(basis) // (8 * basis[0].numel()), _REFINED_TOGETHER)):
        values, directions[some] = _nystrom(sketch[some], basis[some], trace[some])
        torch.mul(directions[some], values[:, :, None], out=sketch[some])
    return sketch, directions


@dataclass(frozen=True, eq=False)
class LowRank(Gaussians):
    directions: Tensor  # (K, rank, D), with orthonormal rows
    variances: Tensor  # (K, rank), along those directions
    noise: Tensor  # (K,), along every other direction

    name: ClassVar = "lowrank"
    prior_rows_per_feature: ClassVar = 1.0
    passes: ClassVar = 3

    @classmethod
    def empty(cls, origin: Tensor, rank: int) -> Statistics:
        basis = _first_basis(origin.shape[1], rank).to(origin).expand(len(origin), -1, -1)
        return replace(super().empty(origin, rank), scatter=origin.new_zeros(basis.shape), basis=basis)

    @classmethod
    def add_rows(cls, statistics: Statistics, x: Tensor, resp: Responsibilities) -> None:
        if not x.is_cpu or x.dtype != torch.float32 or not len(resp):
            return super().add_rows(statistics, x, resp)
        from streamgmm.mixture.loops import add_rows, four_rows

        sketch, basis = _sketch(statistics)
        given = resp.row, resp.cluster, resp.weight.float(), x, statistics.origin, basis
        row, cluster, weight, rows, origin, directions = (part.contiguous().numpy() for part in given)
        sums = origin, statistics.first.numpy(), statistics.square.numpy(), sketch.numpy(), directions
        pairs = row, cluster, weight
        assert row.max() < len(x), "a compiled loop checks no bounds"
        return by_cluster(cluster, lambda order: add_rows(order, *pairs, rows, sums, four_rows(x.shape[1])))

    @staticmethod
    def add_scatter(statistics: Statistics, cluster: Tensor, weighted: Tensor, deviations: Tensor) -> None:
        sketch, basis = _sketch(statistics)
        for some in spans(len(cluster), tile_size(basis) // basis[0].numel()):
            along = basis.index_select(0, cluster[some]) @ weighted[some].mT
            sketch.index_add_(0, cluster[some], along @ deviations[some])

    @classmethod
    def shift_scatter(cls, statistics: Statistics, shift: Tensor) -> None:
        sketch, basis = _sketch(statistics)
        sketch.addcmul_(small_products(basis, statistics.first[:, :, None]), shift[:, None], value=-1)

    @classmethod
    def recentre(cls, statistics: Statistics, refined: Tensor | None = None) -> Statistics:
        statistics = super().recentre(statistics)
        sketch, basis = _sketch(statistics)
        if refined is not None and len(refined) < len(basis):
            if not len(refined):
                return statistics
            parts = (rows_at(values, refined) for values in (sketch, basis, statistics.square))
            sketch[refined], directions = _refine(*parts)
            return replace(statistics, basis=with_rows(basis, refined, directions))
        return replace(statistics, basis=_refine(sketch, basis, statistics.square)[1])

    @classmethod
    def for_another_pass(cls, statistics: Statistics) -> Statistics:
        """Only the span of the next basis matters, and that is the sketch's. It needs no eigenvectors."""
        sketch, basis = _sketch(statistics)
        if not sketch.is_cpu or sketch.dtype != torch.float32:
            return super().for_another_pass(statistics)
        from streamgmm.mixture.loops import orthonormalise

        spanning = _lifted(sketch, basis, statistics.square.sum(1), out=allocate(sketch))
        orthonormalise(spanning.numpy())
        statistics.clear()
        return replace(statistics, basis=spanning)

    @classmethod
    def prior(cls, statistics: Statistics, strength: float, ridge: float) -> Prior:
        """The variance outside the bases, shrunk toward all of it, since few rows leave too little."""
        _, rank, features = _sketch(statistics)[1].shape
        trace, count = statistics.square.sum(1), statistics.divisor
        outside = (trace - _eigenvalues(statistics).sum(1)).clamp_min(0) / max(features - rank, 1)
        everywhere = trace.sum() / (count.sum() * features)
        noise = (outside + strength * everywhere) / (count + strength)
        variance = (noise @ count / count.sum()).expand(features)
        return Prior(strength, ridge, variance, usual_shrinkage(count, strength), pooled=variance)

    @classmethod
    def estimate(cls, statistics: Statistics, prior: Prior) -> Self:
        """A pooled covariance would not be of low rank, so a small cluster's own stands in for it."""
        noise, own = prior.variance[0], _eigenvalues(statistics) / statistics.divisor[:, None]
        variances = torch.lerp(own, noise, prior.shrinkage).clamp_min(noise)
        noises = (noise + prior.ridge).repeat(len(statistics))
        return cls(statistics.origin, _sketch(statistics)[1], variances + prior.ridge, noises)

    @classmethod
    def from_precisions(cls, means: Tensor, precisions: Tensor) -> Self:
        raise InputError("precisions_init cannot start a low-rank mixture; choose another covariance_type")

    @classmethod
    def covariance_parameters(cls, clusters: int, features: int, rank: int) -> int:
        return clusters * (features * rank - rank * (rank - 1) // 2) + (rank < features)

    @cached_property
    def log_det(self) -> Tensor:
        _, rank, features = self.directions.shape
        return self.variances.log().sum(1) + (features - rank) * self.noise.log()

    @cached_property
    def projections(self) -> AffineMaps:
        """The maps whose squared images are what the directions take off the spherical distances."""
        gain = (1 / self.noise[:, None] - 1 / self.variances).clamp_min(0).sqrt()
        return AffineMaps(self.directions * gain[:, :, None], self.means)

    @cached_property
    def origin_distance(self) -> float:
        return float((squared_norms(self.means) / self.noise - squared_norms(self.projections.shifts)).max())

    @cached_property
    def _rough_pass(self) -> RoughPass:
        return RoughPass(self.projections)

    def _spherical_distances(self, x: Tensor) -> Tensor:
        return squared_distances(x, self.means).div_(self.noise)

    def distances(self, x: Tensor) -> Tensor:
        return self._spherical_distances(x).sub_(self.projections.squared_norms(x))

    def relevant_distances(self, x: Tensor, normaliser: Tensor, margin: float) -> Tensor:
        spherical = self._spherical_distances(x)
        worthwhile = worth_a_rough_pass(x, len(self))
        pruned = self._rough_pass.distances(x, spherical, normaliser, margin) if worthwhile else None
        return spherical.sub_(self.projections.squared_norms(x)) if pruned is None else pruned

    def covariances(self) -> Tensor:
        extra = (self.variances - self.noise[:, None])[:, :, None]
        covariances = self.directions.mT @ (extra * self.directions)
        covariances.diagonal(dim1=1, dim2=2).add_(self.noise[:, None])
        return covariances

    def colour(self, cluster: int, white: Tensor) -> Tensor:
        directions, level = self.directions[cluster], self.noise[cluster].sqrt()
        return level * white + (white @ directions.T * (self.variances[cluster].sqrt() - level)) @ directions

    def solve(self, cluster: int, vector: Tensor) -> Tensor:
        directions, noise = self.directions[cluster], self.noise[cluster]
        return vector / noise + (directions @ vector * (1 / self.variances[cluster] - 1 / noise)) @ directions
