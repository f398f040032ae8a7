"""Exact pruning for wide, full covariances.

The Mahalanobis distance within a subspace is a lower bound on the whole distance, and far cheaper. Along
the axes on which the means differ most, it rules out nearly every cluster for nearly every row.
"""

from functools import cached_property

import torch
from torch import Tensor

from streamgmm.mixture import kmeans
from streamgmm.mixture.linalg import linear, spans, tile_size
from streamgmm.mixture.maps import AffineMaps, whiten
from streamgmm.mixture.searching import positions_at_most

_STAGES = ((1 / 6, 0.05), (1 / 4, 0.15), (1 / 2, 0.35))
"""The share of the dimensions to bound with, and the most that may survive for that to be the last stage."""
_SAFETY = 0.98  # covers rounding in the bound
_PROBED_ROWS = 64


def worth_screening(x: Tensor, clusters: int) -> bool:
    return len(x) >= 512 and x.shape[1] >= 192 and clusters >= 16


class Screen:
    def __init__(self, means: Tensor, whitening: AffineMaps) -> None:
        self._means, self._whitening = means, whitening
        self._marginals: dict[int, AffineMaps] = {}

    def distances(self, x: Tensor, normaliser: Tensor, margin: float) -> Tensor | None:
        """As `Gaussians.relevant_distances`, or `None` if a few of the rows show that too much survives."""
        everyone, nearest = torch.arange(len(x), device=x.device), kmeans.nearest(x, self._means)
        to_nearest = self._whitening.squared_norms_at(x, everyone, nearest)
        cutoff = (to_nearest + normaliser[nearest] + margin)[:, None]
        probe = slice(None, None, len(x) // _PROBED_ROWS)
        for share, most_survivors in _STAGES:
            count = int(share * x.shape[1]) // 16 * 16
            if (self._bounds(x[probe], count) + normaliser <= cutoff[probe]).float().mean() <= most_survivors:
                break
        else:
            return None
        bounds = self._bounds(x, count).add_(normaliser)
        bounds[everyone, nearest] = torch.inf
        row, cluster = positions_at_most(bounds, cutoff)
        distances = bounds.fill_(torch.inf)
        distances[everyone, nearest] = to_nearest
        distances[row, cluster] = self._whitening.squared_norms_at(x, row, cluster)
        return distances

    @cached_property
    def _axes(self) -> Tensor:
        """(D, D), the most telling first."""
        centred = (self._means - self._means.mean(0)).double()
        axes: Tensor = torch.linalg.eigh(centred.T @ centred).eigenvectors.T.flip(0)
        return axes.to(self._means).contiguous()

    def _bounds(self, x: Tensor, count: int) -> Tensor:
        axes = self._axes[:count]
        if count not in self._marginals:
            self._marginals[count] = self._whitening_along(axes)
        return self._marginals[count].squared_norms(linear(x, axes)).mul_(_SAFETY)

    def _whitening_along(self, axes: Tensor) -> AffineMaps:
        whiteners = axes.new_empty(len(self._means), len(axes), len(axes))
        for some in spans(len(whiteners), tile_size(axes) // axes.numel()):
            factors = torch.linalg.solve_triangular(self._whitening.maps[some], axes, upper=False, left=False)
            covariances = factors @ factors.mT
            diagonal = covariances.diagonal(dim1=1, dim2=2)
            diagonal += 10 * torch.finfo(axes.dtype).eps * diagonal.amax(1, keepdim=True)  # lowers the bound
            whiten(covariances, whiteners[some], len(whiteners))
        return AffineMaps(whiteners, self._means @ axes.T, triangular=True)
