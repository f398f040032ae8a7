"""E-steps that make no list of responsibilities, for the families that keep no matrix for each cluster.

Their statistics are linear in `[x * x, x]`, so one product with all responsibilities gives their raw moments.
"""

import torch
from torch import Tensor

from streamgmm.mixture.families import Gaussians, Uncorrelated
from streamgmm.mixture.grouping import arrays, by_rows
from streamgmm.mixture.linalg import LOG2_E, outer_sum, powers_of, spans, tile_size
from streamgmm.mixture.statistics import Statistics

MAX_FLOAT32_DISTANCE = 30  # for each dimension: raw moments of clusters further from zero need float64
BITS_FOR_A_COST = -0.5 * LOG2_E  # from `distance + normaliser` to the log-odds
LOWEST_LOG_ODDS = -72.0  # in bits; smaller odds would become denormal numbers, which are very slow


def expect_in_tiles(
    gaussians: Uncorrelated,
    normaliser: Tensor,
    margin: float,
    statistics: Statistics,
    x: Tensor,
    weight: Tensor | None,
) -> Tensor:
    """As `expect_densely`, in one compiled loop that skips what is `margin` above each row's least cost."""
    from streamgmm.mixture.diagonal_loops import expect_diagonal

    precisions = (1 / gaussians.variances).view(len(gaussians), -1).expand_as(gaussians.means)
    log_density, weight = x.new_empty(len(x)), x.new_ones(len(x)) if weight is None else weight.float()
    rows, weights, out = arrays(x, weight, log_density)
    given = arrays(gaussians.means, precisions, normaliser, statistics.origin)
    parts = by_rows(len(x), lambda some: expect_diagonal(rows[some], weights[some], given, margin, out[some]))
    for sums in parts:
        for total, part in zip((statistics.count, statistics.first, statistics.square), sums, strict=True):
            total += torch.from_numpy(part)
    return log_density


def expect_densely(
    gaussians: Gaussians, normaliser: Tensor, statistics: Statistics, x: Tensor, weight: Tensor | None
) -> Tensor:
    """Add rows (n, D) to the statistics, in place. Returns their log-densities (n,)."""
    clusters, features = statistics.origin.shape
    if gaussians.origin_distance > MAX_FLOAT32_DISTANCE * features:
        x, gaussians = x.double(), gaussians.map(Tensor.double)
    moments = x.new_zeros(clusters, 2 * features + 1, dtype=torch.float64)
    pooled = None if statistics.pooled is None else moments.new_zeros(features, features)
    log_density, offset = x.new_empty(len(x)), BITS_FOR_A_COST * normaliser.to(x.dtype)
    for rows in spans(len(x), max(tile_size(x) // (1024 * max(clusters, 2 * features)), 1) * 1024):
        chunk = x[rows]
        odds = gaussians.distances(chunk).mul_(BITS_FOR_A_COST).add_(offset)
        peak = odds.amax(1, keepdim=True)
        total = odds.sub_(peak).clamp_min_(LOWEST_LOG_ODDS).exp2_().sum(1, keepdim=True)
        log_density[rows] = (peak + total.log2())[:, 0] / LOG2_E
        resp = odds.mul_(1 / total if weight is None else weight[rows, None] / total)
        moments += torch.cat([outer_sum(resp, powers_of(chunk)), resp.sum(0)[:, None]], 1)
        if pooled is not None:
            pooled += outer_sum(chunk if weight is None else chunk * weight[rows, None], chunk)
    add_about_origin(statistics, moments, pooled)
    return log_density


def add_about_origin(statistics: Statistics, moments: Tensor, pooled: Tensor | None) -> None:
    """Add sums of `[x * x, x, 1]`, (K, 2D + 1), and of `x x^T`, in place. The GPU's kernels end here too."""
    origin = statistics.origin.double()
    count, (squares, sums) = moments[:, -1], moments[:, :-1].chunk(2, 1)
    first = sums - count[:, None] * origin
    statistics.count.add_(count)
    statistics.first.add_(first)
    statistics.square.add_(squares - origin * (sums + first))
    if pooled is not None and statistics.pooled is not None and statistics.pooled_count is not None:
        statistics.pooled.add_(pooled - origin.T @ sums - first.T @ origin)
        statistics.pooled_count.add_(count.sum())
