"""Weighted k-means, with greedy k-means++ seeding."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from streamgmm.mixture.linalg import linear, spans, squared_norms, tile_size
from streamgmm.mixture.rounding import RELATIVE_ERROR, Points, Rounded, rounded_if_faster
from streamgmm.mixture.searching import row_argmin
from streamgmm.mixture.statistics import Responsibilities

_CONVERGED_SHARE = 0.002
_PROBES = 256  # rows, which show how wide a group is
_ERRORS_IN_A_GROUP = 20  # rounding errors in its squared width, at least, for rounded rows to place it
_ROUNDED_TILE = 1 << 18  # products; they come so fast that they must stay in a smaller cache


def distance_offsets(x: Points, centres: Points) -> Tensor:
    """Squared distances (n, K) less the rows' squared lengths. If either side is rounded, so is the other."""
    if isinstance(x, Rounded) or isinstance(centres, Rounded):
        return Rounded.of(x).offsets(Rounded.of(centres))
    left, right = (-2 * x, centres) if len(x) < len(centres) else (x, -2 * centres)  # scale the smaller
    return linear(left, right, squared_norms(centres))


def offsets_in_chunks(x: Points, centres: Tensor) -> Iterator[Tensor]:
    """`distance_offsets`, for as many rows at a time as stay in the cache."""
    rounded = isinstance(x, Rounded)
    targets, tile = (Rounded.of(centres), _ROUNDED_TILE) if rounded else (centres, tile_size(centres))
    return (distance_offsets(x[rows], targets) for rows in spans(len(x), max(tile // len(centres), 256)))


def nearest(x: Points, centres: Tensor) -> Tensor:
    """The index (n,) of each row's nearest centre."""
    return torch.cat([row_argmin(offsets) for offsets in offsets_in_chunks(x, centres)])


def rounded_for(x: Tensor, groups: int) -> Points:
    """The rows, which are in random order, rounded if that is faster and still tells so many groups apart."""
    if (points := rounded_if_faster(x)) is x:
        return x
    probes = x[-_PROBES:]
    offsets, squares = distance_offsets(probes, x[:groups]).amin(1), squared_norms(probes)
    widths = (offsets + squares) / squares.clamp_min(1e-30)
    return points if widths.quantile(0.05) > _ERRORS_IN_A_GROUP * RELATIVE_ERROR else x


def centroids(x: Tensor, weight: Tensor, labels: Tensor, fallback: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's mean (K, D) and total weight (K,). An empty group keeps its fallback."""
    groups = Responsibilities.hard(labels, weight)
    return groups.means(x, fallback), groups.totals(len(fallback))


def lloyd(
    x: Tensor, weight: Tensor, centres: Tensor, max_iter: int, points: Points | None = None
) -> tuple[Tensor, Tensor]:
    """Centres and labels, once hardly any row changes its centre. `points` may be the rows rounded."""
    points = x if points is None else points
    labels = nearest(points, centres)
    for _ in range(max_iter):
        centres, _ = centroids(x, weight, labels, centres)
        previous, labels = labels, nearest(points, centres)
        if int((labels != previous).sum()) <= _CONVERGED_SHARE * len(x):
            break
    return centres, labels


def bisect(x: Tensor) -> Tensor:
    """Labels (n,) of 0 and 1 for centred rows, by 2-means from a cut across their longest axis."""
    axis = x[squared_norms(x).argmax()]
    for _ in range(8):
        axis = torch.nn.functional.normalize(x @ axis @ x, dim=0)
    return lloyd(x, x.new_ones(len(x)), torch.stack([-axis, axis]), max_iter=8)[1]


def draw_rows(weight: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Indices drawn with replacement, in proportion to the weights."""
    cumulative = weight.double().cumsum(0)
    targets = torch.from_numpy(rng.random(count)).to(weight.device) * cumulative[-1]
    return torch.searchsorted(cumulative, targets, right=True).clamp_max_(len(weight) - 1)


def _distances_from(candidates: Tensor, x: Points, squares: Tensor) -> Tensor:
    """Squared, (m, n), to rows of these squared lengths."""
    if isinstance(x, Rounded):
        rounded = Rounded.of(candidates)
        return rounded.offsets(x).add_(rounded.squares[:, None]).clamp_min_(0)
    return linear(x, -2 * candidates, squared_norms(candidates)).T.contiguous().add_(squares).clamp_min_(0)


def kmeans_plus_plus(
    x: Tensor,
    weight: Tensor,
    count: int,
    rng: np.random.Generator,
    given: Tensor | None = None,
    trials: int | None = None,
    points: Points | None = None,
) -> Tensor:
    """Each centre is the best of a few rows, drawn in proportion to their squared distance from the rest.

    The candidates for several centres are drawn together, so that one matrix product measures them all.
    """
    trials = trials or 2 + int(math.log(count))
    given = x[draw_rows(weight, 1, rng)] if given is None else given
    gaps, squares = squared_norms(x - given[nearest(x, given)]), squared_norms(x)
    chosen: list[Tensor] = []
    while (have := len(given) + len(chosen)) < count:
        picks = min(max(have // 4, 1), count - have, 32)
        candidates = draw_rows(weight * gaps, picks * trials, rng)
        distances = _distances_from(x[candidates], x if points is None else points, squares)
        for some in spans(len(candidates), trials):
            narrowed = torch.minimum(distances[some], gaps)
            best = (narrowed @ weight).argmin(0, keepdim=True)
            gaps = narrowed[best][0]
            chosen.append(candidates[some][best])
    return torch.cat([given, x[torch.cat(chosen)]]) if chosen else given
