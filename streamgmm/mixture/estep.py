"""The E-step: from rows to densities and responsibilities, and from those to statistics."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from streamgmm.mixture import kernels
from streamgmm.mixture.families import Gaussians
from streamgmm.mixture.linalg import LOG2_E, even_spans, row_argmax, tile_size, true_positions
from streamgmm.mixture.moments import expect_densely
from streamgmm.mixture.statistics import Responsibilities, Statistics
from streamgmm.mixture.table import Table

_DENSE_ENTRIES_FOR_A_SPARSE_ONE = 100  # at equal cost
_MAX_DENSE_REACH = 1e11  # past this, raw moments lose the variance even in float64

NEGLIGIBLE = {torch.float32: 1e-6, torch.float64: 1e-14}
"""A responsibility below this share of the row's largest is dropped."""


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
    doubt: Tensor | None = None  # (K,): what variational Bayes takes off each cluster's log-density

    def __len__(self) -> int:
        return len(self.log_weights)

    @cached_property
    def handicap(self) -> Tensor:
        """(K,), such that a cluster's weighted log-density is `-(distance + handicap) / 2`."""
        features = self.gaussians.means.shape[1]
        log_weights = self.log_weights if self.doubt is None else self.log_weights - self.doubt
        return self.gaussians.log_det - 2 * log_weights + features * math.log(2 * math.pi)

    @property
    def precise(self) -> "Mixture":
        """This mixture, in float64 if its clusters are too small and far apart for float32."""
        return self._in_float64 if self.gaussians.needs_float64 else self

    @cached_property
    def _in_float64(self) -> "Mixture":
        return Mixture(self.gaussians.map(Tensor.double), self.log_weights.double(), self.doubt)

    @cached_property
    def fused(self) -> "kernels.Fused | None":
        """The E-step on the GPU's kernels, if they are accurate for this mixture."""
        margin = -2 * math.log(NEGLIGIBLE[torch.float32])
        return kernels.fuse(self.gaussians, self.handicap, margin) if self.precise is self else None

    def __getstate__(self) -> dict[str, object]:
        """The kernels' operands belong to one GPU, and are made again when needed."""
        return {name: value for name, value in vars(self).items() if name != "fused"}

    def log_joint(self, x: Tensor) -> Tensor:
        """`log(weight * density)` of every row under every cluster, (n, K). Differentiable in `x`."""
        mixture = self.precise
        distances = mixture.gaussians.distances(x.to(mixture.log_weights.dtype))
        return (-0.5 * (distances.clamp_min(0) + mixture.handicap)).to(x.dtype)


def assign(mixture: Mixture, x: Tensor) -> tuple[Scores, Responsibilities]:
    """Score rows (n, D), n > 0, a chunk at a time, so that no (n, K) tensor exists."""
    if kernels.usable(x) and mixture.fused:
        columns, shares = mixture.fused.assign(x)
        return Scores(*columns), shares
    scores, responsibilities = [], []
    for rows in even_spans(len(x), max(2 * tile_size(x) // max(len(mixture), x.shape[1] // 2), 1024)):
        chunk_scores, shares = _assign_chunk(mixture.precise, x[rows])
        scores.append(chunk_scores)
        responsibilities.append(replace(shares, row=shares.row + rows.start))
    return Scores.join(scores), Responsibilities.join(responsibilities)


def _assign_chunk(mixture: Mixture, x: Tensor) -> tuple[Scores, Responsibilities]:
    handicap, cutoff = mixture.handicap, math.log(NEGLIGIBLE[x.dtype])
    distances = mixture.gaussians.relevant_distances(x.to(handicap.dtype), handicap, -2 * cutoff)
    log_joint = torch.add(-0.5 * handicap, distances, alpha=-0.5, out=distances)
    best = row_argmax(log_joint)
    peak = log_joint.gather(1, best[:, None])
    row, cluster = true_positions(log_joint >= peak + cutoff)
    peak = peak[:, 0]
    odds = (log_joint[row, cluster] - peak[row]).mul_(LOG2_E).exp2_().to(x.dtype)
    total = odds.new_zeros(len(x)).index_add_(0, row, odds)
    distance = (-2 * peak - handicap[best]).clamp_min_(0).to(x.dtype)
    scores = Scores(best, 1 / total, distance, peak.to(x.dtype) + total.log())
    return scores, Responsibilities(row, cluster, odds.div_(total[row]))


def accumulate(family: type[Gaussians], statistics: Statistics, x: Tensor, shares: Responsibilities) -> None:
    """Add rows (n, D) to the statistics, in place. The cost follows the entries of `shares`, not n x K."""
    if kernels.usable(x):
        kernels.accumulate(statistics, x, shares)
        return
    statistics.count.add_(shares.totals(len(statistics)))
    if statistics.pooled_count is not None:
        statistics.pooled_count.add_(shares.weight.sum())
    family.add_rows(statistics, x, shares)


def _better_dense(mixture: Mixture, statistics: Statistics, x: Tensor) -> bool:
    """Whether one product over all clusters beats gathering each cluster's rows, judging by a few."""
    if statistics.scatter is not None or mixture.gaussians.reach > _MAX_DENSE_REACH:
        return False
    probe = x[:: len(x) // 64 + 1]
    return len(assign(mixture, probe)[1]) * _DENSE_ENTRIES_FOR_A_SPARSE_ONE > len(probe) * len(mixture)


def expect(mixture: Mixture, statistics: Statistics, x: Tensor, weight: Tensor | None) -> Tensor:
    """Add rows to the statistics as the mixture shares them out. Returns their total log-density."""
    if kernels.usable(x) and mixture.fused:
        log_density = mixture.fused.expect(statistics, x, weight).double()
    elif _better_dense(mixture, statistics, x):
        log_density = expect_densely(mixture.gaussians, mixture.handicap, statistics, x, weight).double()
    else:
        scores, shares = assign(mixture, x)
        accumulate(type(mixture.gaussians), statistics, x, shares.weighted(weight))
        log_density = scores.log_density.double()
    return log_density.sum() if weight is None else log_density @ weight.double()
