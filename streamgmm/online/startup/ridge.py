"""Ridge regression from one embedder's rows to another's."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from streamgmm.mixture.linalg import linear, outer_sum, squared_norms
from streamgmm.mixture.maps import whiten

# Of a row's squared length about the mean. A tenth or ten times as much changes little, but with far less the
# map is erratic where there are about as many rows as dimensions.
_PENALTY = 0.3


def _sum_of_squares(matrix: Tensor) -> float:
    return float(squared_norms(matrix).double().sum())


@dataclass(frozen=True, eq=False)
class Ridge:
    weight: Tensor  # (E, D)
    bias: Tensor  # (E,)
    explained: float  # the share of the targets' variance, as expected of unseen rows

    @classmethod
    def fit(cls, x: Tensor, y: Tensor) -> Self:
        """From rows (n, D) to targets (n, E)."""
        x_mean, y_mean, rows = x.mean(0), y.mean(0), len(x)
        x, y = x - x_mean, y - y_mean
        gram, cross = outer_sum(x, x), outer_sum(y, x)
        penalty = _PENALTY * float(gram.trace()) / rows + 1e-20
        gram.diagonal().add_(penalty)
        whitener = torch.empty_like(gram)
        whiten(gram[None], whitener[None], 1)
        along = linear(cross, whitener)
        weight, total = linear(along, whitener.T), _sum_of_squares(y) + 1e-30
        residual = total - _sum_of_squares(along) - penalty * _sum_of_squares(weight)
        freedom = len(gram) - penalty * _sum_of_squares(whitener) + 1
        unseen = residual / (1 - freedom / rows) ** 2  # by generalised cross-validation
        return cls(weight, y_mean - weight @ x_mean, 1 - unseen / total)

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
