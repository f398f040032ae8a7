"""The E-step: from rows to densities and responsibilities, and from those to statistics."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from streamgmm.mixture import kernels
from streamgmm.mixture.families import Gaussians, LowRank, Uncorrelated
from streamgmm.mixture.grouping import worth_a_loop
from streamgmm.mixture.linalg import even_spans, spans, squared_distances
from streamgmm.mixture.moments import BITS_FOR_A_COST, LOWEST_LOG_ODDS, expect_densely, expect_in_tiles
from streamgmm.mixture.searching import positions_at_most, row_argmin, smallest
from streamgmm.mixture.shortlist import Shortlist, prepare
from streamgmm.mixture.statistics import Responsibilities, Statistics
from streamgmm.mixture.table import Table

_DENSE_ENTRIES_FOR_A_SPARSE_ONE = 100  # at equal cost
_NEAR_CLUSTERS = 8  # by spherical distance; the nearest by the full one is among them
_MANY_CLUSTERS = 128  # with fewer, all pairs cost little
_SHORT_ROW = 32  # torch reduces shorter ones without vector instructions
_MAX_DENSE_DISTANCE = 1e11  # past this, raw moments lose the variance even in float64

NEGLIGIBLE = {torch.float32: 1e-6, torch.float64: 1e-14}
"""A responsibility below this share of the row's largest is dropped."""


def _margin(dtype: torch.dtype) -> float:
    """How far a cluster's `distance + normaliser` may be above the row's least, and still matter."""
    return -2 * math.log(NEGLIGIBLE[dtype])


@dataclass(frozen=True, eq=False)
class Scores(Table):
    """What the mixture makes of each row."""

    cluster: Tensor  # the most probable one
    posterior: Tensor  # its probability
    distance: Tensor  # the squared Mahalanobis distance to it
    log_density: Tensor


@dataclass(frozen=True, eq=False)
class Mixture:
    gaussians: Gaussians
    log_weights: Tensor  # (K,)
    correction: Tensor | None = None  # (K,): what variational Bayes takes off each cluster's log-density

    def __len__(self) -> int:
        return len(self.log_weights)

    @cached_property
    def normaliser(self) -> Tensor:
        """The log-normalisers (K,): a cluster's weighted log-density is `-(distance + normaliser) / 2`."""
        features = self.gaussians.means.shape[1]
        log_weights = self.log_weights if self.correction is None else self.log_weights - self.correction
        return self.gaussians.log_det - 2 * log_weights + features * math.log(2 * math.pi)

    @property
    def precise(self) -> "Mixture":
        """This mixture, in float64 if its clusters are too small and far apart for float32."""
        return self._in_float64 if self.gaussians.needs_float64 else self

    @cached_property
    def _in_float64(self) -> "Mixture":
        return Mixture(self.gaussians.map(Tensor.double), self.log_weights.double(), self.correction)

    @cached_property
    def fused(self) -> "kernels.Fused | None":
        """The E-step on the GPU's kernels, if they are accurate for this mixture."""
        margin = _margin(torch.float32)
        return kernels.fuse(self.gaussians, self.normaliser, margin) if self.precise is self else None

    @cached_property
    def shortlist(self) -> Shortlist | None:
        """The E-step on a few clusters for each row, if that suits this mixture."""
        return prepare(self.gaussians, self.log_weights, self.normaliser, _margin(torch.float32))

    def __getstate__(self) -> dict[str, object]:
        """Prepared operands belong to one GPU or processor, and are made again when needed."""
        return {name: value for name, value in vars(self).items() if name not in ("fused", "shortlist")}

    def log_joint(self, x: Tensor) -> Tensor:
        """`log(weight * density)` of every row under every cluster, (n, K). Differentiable in `x`."""
        mixture = self.precise
        distances = mixture.gaussians.distances(x.to(mixture.log_weights.dtype))
        return (-0.5 * (distances.clamp_min(0) + mixture.normaliser)).to(x.dtype)


def assign(mixture: Mixture, x: Tensor, *, exact: bool = True) -> tuple[Scores, Responsibilities]:
    """Score rows (n, D), n > 0, a chunk at a time, so that no (n, K) tensor exists.

    Unless `exact`, each row may be shared out among a shortlist of the clusters alone.
    """
    if kernels.usable(x) and mixture.fused:
        columns, resp = mixture.fused.assign(x)
        return Scores(*columns), resp
    scores, responsibilities, shortlist = [], [], None if exact else mixture.shortlist
    for rows in even_spans(len(x), (shortlist or mixture.gaussians).chunk_rows):
        columns, resp = shortlist.assign(x[rows]) if shortlist else _share_out(mixture.precise, x[rows])
        scores.append(Scores(*columns))
        responsibilities.append(replace(resp, row=resp.row + rows.start) if rows.start else resp)
    return Scores.join(scores), Responsibilities.join(responsibilities)


def most_probable(mixture: Mixture, x: Tensor, *, exact: bool = True) -> Tensor:
    """Only the `cluster` of `assign`, at less cost."""
    if (kernels.usable(x) and mixture.fused) or (not exact and mixture.shortlist):
        return assign(mixture, x, exact=exact)[0].cluster
    return torch.cat([row_argmin(_costs(mixture.precise, x[rows], 0)) for rows in _chunks(mixture, x)])


def log_densities(mixture: Mixture, x: Tensor, *, exact: bool = True) -> Tensor:
    """Only the `log_density` of `assign`, at less cost."""
    if (kernels.usable(x) and mixture.fused) or (not exact and mixture.shortlist):
        return assign(mixture, x, exact=exact)[0].log_density
    parts = []
    for rows in _chunks(mixture, x):
        costs = _by_cluster(_costs(mixture.precise, x[rows], _margin(x.dtype)))
        least = costs.amin(0)
        odds = costs.sub_(least).mul_(BITS_FOR_A_COST).clamp_min_(LOWEST_LOG_ODDS).exp2_()
        parts.append(odds.sum(0).log_().sub_(least, alpha=0.5).to(x.dtype))
    return torch.cat(parts)


def distances_between(mixture: Mixture, allowance: Tensor) -> Tensor:
    """The squared distance (K, K) of each mean under each cluster.

    It may be overstated, except between a cluster and the few that are nearest, less their `allowance` (K,).
    """
    gaussians = mixture.gaussians
    if mixture.shortlist is None or not isinstance(gaussians, LowRank) or len(mixture) < _MANY_CLUSTERS:
        gaussians = mixture.precise.gaussians
        return torch.cat([gaussians.distances(gaussians.means[some]) for some in spans(len(mixture), 1024)])
    distances = squared_distances(gaussians.means, gaussians.means).div_(gaussians.noise)
    near = smallest((distances - allowance).fill_diagonal_(torch.inf), _NEAR_CLUSTERS)[1].flatten()
    own = torch.arange(len(mixture), device=near.device).repeat_interleave(_NEAR_CLUSTERS)
    row, cluster = torch.cat([own, near]), torch.cat([near, own])
    exact = mixture.shortlist.distances(gaussians.means.contiguous().numpy(), row.numpy(), cluster.numpy())
    return distances.index_put_((row, cluster), torch.from_numpy(exact).to(distances))


def _by_cluster(costs: Tensor) -> Tensor:
    """Transposed, in the layout that is fastest to reduce over the clusters."""
    return costs.T.contiguous() if costs.shape[1] < _SHORT_ROW else costs.T


def _chunks(mixture: Mixture, x: Tensor) -> Iterator[slice]:
    return even_spans(len(x), mixture.gaussians.chunk_rows)


def _costs(mixture: Mixture, x: Tensor, margin: float) -> Tensor:
    """`distance + normaliser` (n, K), exact within the margin of each row's least."""
    normaliser = mixture.normaliser
    return mixture.gaussians.relevant_distances(x.to(normaliser.dtype), normaliser, margin).add_(normaliser)


def _share_out(mixture: Mixture, x: Tensor) -> tuple[list[Tensor], Responsibilities]:
    """The columns of the rows' `Scores`, and their responsibilities."""
    dtype, margin = x.dtype, _margin(x.dtype)
    costs = _costs(mixture, x, margin)
    least = costs.amin(1)
    row, cluster = positions_at_most(costs, least[:, None] + margin)
    excess = costs[row, cluster].sub_(least.take(row))
    best = row.new_full(least.shape, len(mixture) - 1)
    best.scatter_reduce_(0, row, cluster.masked_fill(excess > 0, len(mixture)), "amin")
    odds = excess.mul_(BITS_FOR_A_COST).exp2_().to(dtype)
    total = odds.new_zeros(len(least)).index_add_(0, row, odds)
    distance = (least - mixture.normaliser.take(best)).clamp_min_(0).to(dtype)
    columns = [best, 1 / total, distance, total.log().sub_(least.to(dtype), alpha=0.5)]
    return columns, Responsibilities(row, cluster, odds.div_(total.take(row)))


def accumulate(family: type[Gaussians], statistics: Statistics, x: Tensor, resp: Responsibilities) -> None:
    """Add rows (n, D) to the statistics, in place. The cost follows the entries of `resp`, not n x K."""
    if kernels.usable(x):
        kernels.accumulate(statistics, x, resp)
        return
    statistics.count.add_(resp.totals(len(statistics)))
    if statistics.pooled_count is not None:
        statistics.pooled_count.add_(resp.weight.sum())
    family.add_rows(statistics, x, resp)


def _better_dense(mixture: Mixture, statistics: Statistics, x: Tensor) -> bool:
    """Whether one product over all clusters beats gathering each cluster's rows, judging by a few."""
    if statistics.scatter is not None or mixture.gaussians.origin_distance > _MAX_DENSE_DISTANCE:
        return False
    margin = _margin(x.dtype)
    costs = _costs(mixture.precise, x[:: len(x) // 64 + 1], margin)
    entries = int((costs <= costs.amin(1, keepdim=True) + margin).sum())
    return entries * _DENSE_ENTRIES_FOR_A_SPARSE_ONE > costs.numel()


def expect(
    mixture: Mixture, statistics: Statistics, x: Tensor, weight: Tensor | None, *, exact: bool = True
) -> Tensor:
    """Add rows to the statistics as the mixture shares them out. Returns their total log-density."""
    if kernels.usable(x) and mixture.fused:
        log_density = mixture.fused.expect(statistics, x, weight).double()
    elif isinstance(mixture.gaussians, Uncorrelated) and worth_a_loop(x, x.numel() * len(mixture)):
        given = mixture.gaussians, mixture.normaliser, _margin(x.dtype)
        log_density = expect_in_tiles(*given, statistics, x, weight).double()
    elif _better_dense(mixture, statistics, x):
        log_density = expect_densely(mixture.gaussians, mixture.normaliser, statistics, x, weight).double()
    else:
        scores, resp = assign(mixture, x, exact=exact)
        accumulate(type(mixture.gaussians), statistics, x, resp.weighted(weight))
        log_density = scores.log_density.double()
    return log_density.sum() if weight is None else log_density @ weight.double()
