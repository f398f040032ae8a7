"""Scoring low-rank mixtures on a CPU at a cost that barely grows with the number of clusters.

One product of the rows with a vector for each cluster gives a *guess* at every cost. Only the clusters with
the lowest guesses, a row's *shortlist*, are then worked out in full.

A cluster's directions take `|A (x - mean)|^2` off the spherical distance. The guess splits `x - mean` at an
*anchor* between the mean and the middle of all rows. It is exact in the terms that involve `mean - anchor`,
and supposes that the directions explain a generous share of `x - anchor`.

The product is of whole numbers, so it is exact, and a shortlist depends neither on the batch nor on BLAS.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from streamgmm.mixture.families import Gaussians, LowRank
from streamgmm.mixture.grouping import by_cluster
from streamgmm.mixture.linalg import even_spans
from streamgmm.mixture.rounding import Array, in_bytes, whole_products
from streamgmm.mixture.statistics import Responsibilities

_MIN_CLUSTERS = 24  # with fewer, the gain is too small to pay for importing Numba
_LONGEST = 40  # clusters; a shortlist of this length would have no reach left
_ANCHOR = 0.7  # of the way from a mean to the middle; rows that fit poorly lie on that side
_FARTHEST_ANCHOR = 1.0  # radii of the cluster; the middle says nothing about a cluster that is far from it
_EXPLAINED = 0.28  # the share that a guess supposes, if all directions have far more variance than the noise
_REACH = 0.38  # of a row's squared length; a cluster whose guess is further above the lowest hardly ever wins
_ROUNDING = 3.0  # steps times lengths; about four standard errors of the difference between two guesses
_FEATURES_FOR_A_DIRECTION = 4  # at least; with fewer, the directions decide more than the means do
_MAX_ELONGATION = 1e4  # a variance over the noise; past it, float32 loses about 0.01 nats
_PROBES, _MAX_MISSED_PROBES = 64, 1
_PROBE_STRETCH = 2.0  # real rows go further along the directions than a shrunk covariance says
_CHUNK_VALUES = 1 << 19  # of rows, which must stay in the cache while each cluster reads its own
_CHUNK_ROWS_FOR_A_CLUSTER = 4  # at least, to pay for reading its directions
_PRODUCTS_IN_A_TILE = 1 << 18


def prepare(
    gaussians: Gaussians, log_weights: Tensor, normaliser: Tensor, margin: float
) -> "Shortlist | None":
    """Nothing, unless shortlists are both faster and reliable for this mixture."""
    if not isinstance(gaussians, LowRank) or len(gaussians) < _MIN_CLUSTERS:
        return None
    means, rank = gaussians.means, gaussians.variances.shape[1]
    if not means.is_cpu or means.dtype != torch.float32 or means.shape[1] < _FEATURES_FOR_A_DIRECTION * rank:
        return None
    if not gaussians.variances.max() < _MAX_ELONGATION * gaussians.noise.min():
        return None
    shortlist = Shortlist(gaussians, normaliser, margin)
    # Where many clusters overlap, and differ in shape more than in place, a row's own is often not listed.
    probes, own = _probes(gaussians, log_weights)
    row, cluster = shortlist.pairs(probes)
    return shortlist if np.count_nonzero(cluster == own[row]) >= _PROBES - _MAX_MISSED_PROBES else None


def _probes(gaussians: LowRank, log_weights: Tensor) -> tuple[Array, Array]:
    """Rows drawn from the mixture, always in the same way, and the cluster of each."""
    cumulative = np.exp(log_weights.numpy()).cumsum()
    own = cumulative.searchsorted((np.arange(_PROBES) + 0.5) / _PROBES * cumulative[-1])
    directions, noise = gaussians.directions.numpy()[own], gaussians.noise.numpy()[own, None]
    along, around = _standard_normals(*directions.shape[1:])
    spreads = _PROBE_STRETCH * np.sqrt(np.maximum(gaussians.variances.numpy()[own] - noise, 0))
    rows = gaussians.means.numpy()[own] + np.sqrt(noise) * around
    return rows + ((spreads * along)[:, None] @ directions)[:, 0], own


@lru_cache(maxsize=8)
def _standard_normals(*widths: int) -> list[Array]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal((_PROBES, width), np.float32) for width in widths]


def _guess(means: Array, directions: Array, gains: Array, squared_radii: Array) -> tuple[Array, Array, Array]:
    """Each cluster's guess at a squared distance, in units of its noise: the terms of `|x|^2`, `x` and 1."""
    from streamgmm.mixture.loops import explain

    squares, explained = np.einsum("kd,kd->k", means, means), np.zeros_like(means)
    explain(means, directions, gains, explained)
    back = np.minimum(_ANCHOR, _FARTHEST_ANCHOR * np.sqrt(squared_radii / (squares + 1e-30)))
    share, anchor = _EXPLAINED * gains.mean(1), 1 - back  # the anchors are `anchor * means`
    slopes = 2 * back[:, None] * explained + 2 * (share * anchor - 1)[:, None] * means
    constants = (1 - share * anchor**2) * squares - (1 - anchor**2) * np.einsum("kd,kd->k", explained, means)
    return 1 - share, slopes, constants


class Shortlist:
    """What is prepared for one mixture, in one pass over its parameters. It never changes afterwards."""

    def __init__(self, gaussians: LowRank, normaliser: Tensor, margin: float) -> None:
        means, directions = gaussians.means.contiguous().numpy(), gaussians.directions.contiguous().numpy()
        self._noise, self._normaliser = gaussians.noise.numpy(), normaliser.numpy()
        self._margin = margin
        elongations = gaussians.variances.numpy() / self._noise[:, None]
        self._gaussians = means, directions, np.maximum(1 - 1 / elongations, 0)
        squared_radii = self._noise * (means.shape[1] + (elongations - 1).sum(1))
        curvatures, slopes, constants = _guess(*self._gaussians, squared_radii)
        self._slopes, steps, _ = in_bytes(slopes)
        unit = float(self._noise.min())  # guesses are costs times this, so that none overflows
        self._terms = np.stack([curvatures, steps, constants]) * (unit / self._noise)
        self._terms[2] += unit * (self._normaliser - self._normaliser.min())
        self._reach = _REACH, unit * margin, _ROUNDING, _LONGEST
        least_rows = max(_CHUNK_VALUES // means.shape[1], _CHUNK_ROWS_FOR_A_CLUSTER * len(means), 1024)
        self.chunk_rows = least_rows * torch.get_num_threads()

    def assign(self, x: Tensor) -> tuple[list[Tensor], Responsibilities]:
        """The columns of the rows' `Scores`, and their responsibilities, among their shortlists."""
        from streamgmm.mixture.loops import share_out

        row, cluster, costs = self.costs(x)
        columns = np.empty(len(x), np.int64), *np.empty((3, len(x)), np.float32)
        weight = np.empty(len(row), np.float32)
        kept = share_out(row, cluster, costs, self._normaliser, self._margin, (*columns, weight))
        resp = Responsibilities(
            *(torch.from_numpy(values[:kept].copy()) for values in (row, cluster, weight))
        )
        return list(map(torch.from_numpy, columns)), resp

    def costs(self, x: Tensor) -> tuple[Array, Array, Array]:
        """The `pairs` of rows (n, D), and the `distance + normaliser` of each."""
        rows = x.detach().contiguous().numpy()
        row, cluster = self.pairs(rows)
        return row, cluster, self.distances(rows, row, cluster) + self._normaliser.take(cluster)

    def pairs(self, x: Array) -> tuple[Array, Array]:
        """The row and the cluster of each entry of the shortlists, in row order. No row goes without."""
        from streamgmm.mixture.loops import pick

        counts, parts = np.empty(len(x), np.int64), []
        for rows in even_spans(len(x), max(_PRODUCTS_IN_A_TILE // len(self._slopes), 256)):
            whole, steps, squares = in_bytes(x[rows])
            products = whole_products(whole, self._slopes).numpy()
            listed = np.empty(products.size + 1, np.int32)
            total = pick(products, steps, squares, self._terms, self._reach, counts[rows], listed)
            parts.append(listed[:total].astype(np.int64))
        return np.arange(len(x)).repeat(counts), np.concatenate(parts)

    def distances(self, x: Array, row: Array, cluster: Array) -> Array:
        """The exact squared distances of these pairs of a row of x (n, D) and a cluster."""
        from streamgmm.mixture.loops import four_rows, measure

        distances = np.empty(len(row))
        given = row, cluster, x, self._gaussians
        by_cluster(cluster, lambda order: measure(order, *given, four_rows(x.shape[1]), distances))
        return np.asarray(distances / self._noise.take(cluster))
