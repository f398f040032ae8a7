"""Sufficient statistics: what a mixture keeps of the rows that it has learned."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from streamgmm.mixture.grouping import sorted_pairs
from streamgmm.mixture.linalg import allocate
from streamgmm.mixture.table import Table


@dataclass(frozen=True, eq=False)
class Responsibilities(Table):
    """A sparse (rows, clusters) matrix: row `row[i]` belongs to `cluster[i]` with `weight[i]`."""

    row: Tensor
    cluster: Tensor
    weight: Tensor

    @classmethod
    def hard(cls, cluster: Tensor, weight: Tensor) -> Self:
        """Row i belongs wholly to `cluster[i]`."""
        return cls(torch.arange(len(cluster), device=cluster.device), cluster, weight)

    def weighted(self, row_weight: Tensor | None) -> Self:
        """Multiplied by a weight, or a mask, for each row. Entries that become zero are dropped."""
        if row_weight is None:
            return self
        weight = self.weight * row_weight[self.row]
        return replace(self, weight=weight)[weight > 0]

    def totals(self, clusters: int) -> Tensor:
        return self.weight.new_zeros(clusters).index_add_(0, self.cluster, self.weight)

    def means(self, x: Tensor, fallback: Tensor) -> Tensor:
        """Each cluster's weighted mean (K, D) of the rows (n, D). One that has none keeps its fallback."""
        order, sizes = sorted_pairs(self.cluster, len(fallback))
        row, weight, totals = (
            self.row[order],
            self.weight[order].to(x.dtype),
            self.totals(len(sizes))[:, None],
        )
        sums = embedding_bag(row, x, sizes.cumsum(0) - sizes, mode="sum", per_sample_weights=weight)
        return torch.where(totals > 0, sums / totals, fallback)


@dataclass(frozen=True, eq=False)
class Statistics(Table):
    """Weighted sums of each cluster's deviations `d = x - origin`.

    The origin is a point near the cluster's mean, which keeps the squares accurate in float32. Statistics
    with the same origin and basis add field by field, over chunks, batches or processes.
    """

    origin: Tensor  # (K, D)
    count: Tensor  # (K,)
    first: Tensor  # (K, D): the sum of d
    square: Tensor  # (K, D): the sum of d * d
    scatter: Tensor | None = None  # (K, D, D): the sum of d d^T; or (K, rank, D): `basis` times that sum
    basis: Tensor | None = None  # (K, rank, D), with orthonormal rows
    pooled: Tensor | None = None  # (D, D): the sum of d d^T over all clusters
    pooled_count: Tensor | None = None  # ()

    shared: ClassVar = ("pooled", "pooled_count")

    def sums(self) -> dict[str, Tensor]:
        """The fields that add."""
        names = ("count", "first", "square", "scatter", "pooled", "pooled_count")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def clear(self) -> None:
        """Forget all rows, in place. The origin and basis stay."""
        for value in self.sums().values():
            value.zero_()

    def decayed(self, keep: Tensor) -> Self:
        """A copy in which each cluster's rows weigh `keep` (K,) times as much."""
        decayed = {}
        for name, value in self.sums().items():
            if name in self.shared:
                assert self.pooled_count is not None
                lost = ((1 - keep) * self.count).sum() / self.pooled_count.clamp_min(1e-30)
                decayed[name] = value * (1 - lost).clamp_min(0)
            else:
                decayed[name] = torch.mul(value, keep.view(-1, *[1] * (value.ndim - 1)), out=allocate(value))
        return replace(self, **decayed)

    @property
    def divisor(self) -> Tensor:
        """The counts, made safe to divide by as scikit-learn does."""
        return self.count + 10 * torch.finfo(self.count.dtype).eps
