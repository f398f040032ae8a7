"""Telling another embedder's rows from a new subject, by the directions that ours leaves unused.

Whatever their subject, one embedder's rows hardly vary along some directions, and a final layer norm
leaves one or two wholly dead. Another embedder's rows vary there as much as anywhere.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from streamgmm.mixture.linalg import add_outer_sum, cholesky, squared_norms
from streamgmm.online.block import on_device

_MIN_ROWS = 32
_MIN_FEATURES = 36
_MAX_FEATURES = 1536  # the axes use no later ones, which bounds the cost
_FEATURES_FOR_AN_AXIS = 12
_MAX_AXES = 8

# These are variances, as shares of the mean over all directions.
_RIDGE = 1e-3
_DEAD = 2e-3
_ALIVE = 0.1
_TELLING = 0.55
_FOREIGN = 0.42  # above the usual. Other subjects seldom add 0.3, and other embedders seldom less than 0.5


def _quiet_axes(x: Tensor, count: int) -> Tensor:
    """(count, D): where the rows vary least, the quietest first, by inverse iteration."""
    deviations, features = normalize(x - x.mean(0), dim=1), x.shape[1]
    ridge = x.new_full((features,), _RIDGE * len(x) / features).diag()
    factor = cholesky(add_outer_sum(ridge, deviations, deviations)[None])[0]
    axes = on_device(np.random.default_rng(0).normal(size=(features, count)), x)
    for _ in range(4):
        axes = torch.linalg.qr(torch.cholesky_solve(axes, factor)).Q
    return axes.T


def _activity(deviations: Tensor, axes: Tensor) -> Tensor:
    """The variance (m,) along each axis, as a share of the mean over all directions."""
    return (normalize(deviations, dim=1) @ axes.T).square().mean(0) * axes.shape[1]


@dataclass(frozen=True, eq=False)
class Signature:
    quiet_axes: Tensor  # (m, D), orthonormal; none if no direction is quiet enough to tell by
    usual_activity: float  # along them, of clusters that had no part in finding them
    dead_axes: Tensor  # some of those, scaled so that no row of ours deviates by as much as 1

    @classmethod
    def of(cls, x: Tensor, cluster: Tensor, means: Tensor) -> Self:
        """From rows (n, D) and their clusters (n,)."""
        held, features = cluster % 4 == 0, x.shape[1]
        if features < _MIN_FEATURES or min(int(held.sum()), int((~held).sum())) < _MIN_ROWS:
            return cls(x.new_zeros(0, features), 1.0, x.new_zeros(0, features))
        axes = _quiet_axes(x[~held, :_MAX_FEATURES], min(features // _FEATURES_FOR_AN_AXIS, _MAX_AXES))
        axes, deviations = pad(axes, (0, features - axes.shape[1])), x[held] - means[cluster[held]]
        activity, variance = _activity(deviations, axes), squared_norms(deviations).median() / features
        usual, dead = float(activity.mean()), axes[activity < _DEAD] * (_ALIVE * variance + 1e-20).rsqrt()
        return cls(axes[: len(axes) if usual < _TELLING else 0].contiguous(), usual, dead)

    def is_foreign(self, x: Tensor) -> bool:
        """Whether a group of rows (n, D) varies along the quiet axes."""
        if not len(self.quiet_axes):
            return False
        return float(_activity(x - x.mean(0), self.quiet_axes).mean()) > self.usual_activity + _FOREIGN

    def foreign_rows(self, x: Tensor, cluster: Tensor, means: Tensor) -> Tensor:
        """A mask (n,) of the rows that stray from their clusters' means along the dead axes."""
        return squared_norms(x @ self.dead_axes.T - (means @ self.dead_axes.T)[cluster]) > 1
