"""The broad shape of the traffic, which tells one new topic from scattered strays and from a new embedder.

Whatever their subject, one embedder's rows hardly vary along some directions, its *minor axes*, and a final
layer norm leaves one or two *null axes* unused. Another embedder's rows vary there as much as anywhere.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize, pad

from streamgmm.mixture.linalg import add_outer_sum, cholesky
from streamgmm.online.block import on_device
from streamgmm.online.detectors.settings import DETECTION
from streamgmm.online.settings import EMBEDDING_FEATURES

_ROWS_FOR_AXES, _ROWS_FOR_SPREADS = 4096, 2048
_MIN_ROWS, _FEATURES_FOR_AN_AXIS, _MIN_AXES, _MAX_AXES = 32, 12, 3, 8
_MAX_FEATURES = 1536  # the axes use no later ones, which bounds the cost

Rows = NDArray[Any]  # (n, D), on the host


def _thinned(rows: Tensor, most: int) -> Tensor:
    return rows[:: -(-len(rows) // most)]


def _spread(deviations: Rows) -> float:
    """The median squared length, so that a few strays among the rows do not count."""
    return float(np.sort(np.vecdot(deviations, deviations))[(len(deviations) - 1) // 2])


def _directions(deviations: Rows) -> Rows:
    return np.asarray(deviations / np.maximum(np.sqrt(np.vecdot(deviations, deviations)), 1e-12)[:, None])


def _minor_axes(x: Tensor, count: int) -> Tensor:
    """(count, D): where the rows vary least, in ascending order, by inverse iteration."""
    deviations, features = normalize(x - x.mean(0), dim=1), x.shape[1]
    ridge = x.new_full((features,), 1e-3 * len(x) / features).diag()
    factor = cholesky(add_outer_sum(ridge, deviations, deviations)[None])[0]
    axes = on_device(np.random.default_rng(0).normal(size=(features, count)), x)
    for _ in range(4):
        axes = torch.linalg.qr(torch.cholesky_solve(axes, factor)).Q
    return axes.T


def _relative_variance(deviations: Rows, axes: Tensor) -> Rows:
    """The variance (m,) along each axis, as a share of the mean over all directions."""
    return np.asarray(np.square(_directions(deviations) @ axes.cpu().numpy().T).mean(0) * axes.shape[1])


@dataclass(frozen=True, eq=False)
class Embedder:
    minor_axes: Tensor  # (m, D), orthonormal; none if every direction varies too much to tell by
    usual_variance: float  # along them, of clusters that had no part in finding them
    null_axes: Tensor  # some of those, scaled so that no row of ours deviates by as much as 1

    @classmethod
    def of(cls, x: Tensor, cluster: Tensor, means: Tensor) -> Self:
        """From rows (n, D) and their clusters (n,)."""
        held, features = cluster % 4 == 0, x.shape[1]
        count = min(features // _FEATURES_FOR_AN_AXIS, _MAX_AXES)
        if count < _MIN_AXES or min(int(held.sum()), int((~held).sum())) < _MIN_ROWS:
            return cls(x.new_zeros(0, features), 1.0, x.new_zeros(0, features))
        axes = _minor_axes(x[~held, :_MAX_FEATURES], count)
        axes = pad(axes, (0, features - axes.shape[1]))
        deviations = (x[held] - means[cluster[held]]).cpu().numpy()
        along = _relative_variance(deviations, axes)
        scale = (DETECTION.off_null_variance * _spread(deviations) / features + 1e-20) ** -0.5
        usual, null = float(along.mean()), axes[on_device(along < DETECTION.null_variance, axes)] * scale
        return cls(axes[: len(axes) if usual < DETECTION.max_minor_variance else 0].contiguous(), usual, null)

    def is_foreign(self, x: Rows) -> bool:
        """Whether a group of rows (n, D) varies along the minor axes."""
        if not len(self.minor_axes):
            return False
        variance = float(_relative_variance(x - x.mean(0), self.minor_axes).mean())
        return variance > self.usual_variance + DETECTION.foreign_excess

    def is_another_model(self, x: Rows) -> bool:
        """Whether outliers (n, D) are foreign, and yet resemble one another more than noise does."""
        directions, count = _directions(x - x.mean(0)), len(x)
        cosines = directions @ directions.T + 1 / (count - 1)
        np.fill_diagonal(cosines, 0)
        structure = float(np.square(cosines).sum()) / (count * (count - 1)) * x.shape[1]
        return structure > DETECTION.min_structure and self.is_foreign(x)

    @cached_property
    def host_null_axes(self) -> NDArray[Any]:
        return np.ascontiguousarray(self.null_axes.cpu().numpy())


@dataclass(frozen=True, eq=False)
class Geometry:
    units: Tensor  # (D,): multiplying by these makes the dimensions comparable
    centre: Tensor  # (D,)
    within: float  # the usual squared distance from a row to its cluster's mean, in those units
    overall: float  # and to the mean of all rows
    embedder: Embedder

    @classmethod
    def of(cls, x: Tensor, cluster: Tensor, means: Tensor, variance: Tensor) -> Self:
        """From a sample of rows (n, D), their clusters (n,), and the variance (D,) that clusters share."""
        x, cluster = _thinned(x, _ROWS_FOR_AXES), _thinned(cluster, _ROWS_FOR_AXES)
        embedder = Embedder.of(x, cluster, means)
        x, cluster = _thinned(x, _ROWS_FOR_SPREADS), _thinned(cluster, _ROWS_FOR_SPREADS)
        variance = variance.clamp_min(1e-9 * float(variance.max()) + 1e-30)
        units, centre = (variance.min() / variance).sqrt(), x.mean(0)
        within, overall = (
            _spread((x - point).mul_(units).cpu().numpy()) for point in (means[cluster], centre)
        )
        return cls(units, centre, within, overall, embedder)

    @cached_property
    def weights(self) -> Tensor:
        """(D,): squared differences times these add up to 1 for a usual row and the centre."""
        return self.units.square() / (self.overall + 1e-20)

    @cached_property
    def host_weights(self) -> NDArray[Any]:
        return self.weights.cpu().numpy()

    def is_topic(self, x: Rows) -> bool:
        """Whether these rows (n, D), n > 1, are neither scattered strays nor another embedder's."""
        return self._spread_of(x) <= self._widest_topic(x) and not self.embedder.is_foreign(x)

    def _spread_of(self, x: Rows) -> float:
        return _spread((x - x.mean(0)) * self.units.cpu().numpy()) * len(x) / (len(x) - 1)

    def _widest_topic(self, x: Rows) -> float:
        """The largest spread at which these rows are one topic: between a usual cluster's and everything's.

        Where rows differ in length, as image features do, those further out also lie further apart. But in
        a few dimensions, every chance clump of strays is far out.
        """
        offsets = (x - self.centre.cpu().numpy()) * self.units.cpu().numpy()
        remoteness = _spread(offsets) / (DETECTION.remote * self.overall + 1e-30)
        usual = max(self.within**0.4 * self.overall**0.6, 1.2 * self.within)
        most = DETECTION.max_widening if x.shape[1] >= EMBEDDING_FEATURES else 1
        return float(usual * min(max(remoteness, 1), most))

    def is_narrow(self, x: Rows) -> bool:
        """Whether these rows (n, D), n > 1, spread no more than one or two topics do."""
        widest = max(0.25 * self.within + 0.75 * self.overall, self.within)
        return self._spread_of(x) < min(widest, 0.9 * self.overall)

    def cosines(self, x: Rows, others: Rows) -> NDArray[Any]:
        """(n, m), seen from the mean of `x`, so that what all of those share makes none of them alike."""
        origin, units = x.mean(0), self.units.cpu().numpy()
        return np.asarray(_directions((x - origin) * units) @ _directions((others - origin) * units).T)
