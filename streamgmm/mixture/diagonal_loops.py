"""The compiled E-step of diagonal and spherical covariances, on the tiles of `tiles.py`."""

# mypy: disable-error-code="call-arg, no-untyped-def, var-annotated"
# Only Numba has a type for a vector.

import math

import numpy as np

from streamgmm.mixture.compiling import compiled, inner
from streamgmm.mixture.moments import BITS_FOR_A_COST
from streamgmm.mixture.rounding import Array
from streamgmm.mixture.simd import (
    LANES,
    exp2,
    filled,
    fma,
    load,
    lowest_bit,
    positive_lanes,
    store,
    total,
    where_less,
)
from streamgmm.mixture.tiles import aligned_zeros, transpose


@inner
def _diagonal_costs(tile: Array, means: Array, precisions: Array, normaliser: Array, costs: Array):
    """Write `distance + normaliser` (K, LANES) for a transposed tile. Returns each row's least."""
    least = filled(np.inf)
    for k in range(0, len(means), 2):
        other = min(k + 1, len(means) - 1)
        a = b = filled(0)
        for j in range(len(tile)):
            values = load(tile, j, 0)
            from_a, from_b = values - means[k, j], values - means[other, j]
            a, b = fma(from_a * precisions[k, j], from_a, a), fma(from_b * precisions[other, j], from_b, b)
        for at, cost in ((k, a + normaliser[k]), (other, b + normaliser[other])):
            store(costs, at, 0, cost)
            least = where_less(cost, least, cost, least)
    return least


@inner
def _to_odds(costs: Array, least, margin: float):
    """Turn costs into odds against each row's best cluster, in place. Returns each row's total."""
    totals = filled(0)
    for k in range(len(costs)):
        excess = load(costs, k, 0) - least
        odds = exp2(where_less(excess, margin, excess, 0) * BITS_FOR_A_COST)
        odds = where_less(excess, margin, odds, 0)
        store(costs, k, 0, odds)
        totals += odds
    return totals


@inner
def _add_moments(band: Array, column: int, resp: Array, origin: Array, first: Array, square: Array) -> None:
    """Add a tile's values in `LANES` dimensions, from `column` on, wherever `resp` (K, LANES) is not zero."""
    for k in range(len(resp)):
        rows = positive_lanes(load(resp, k, 0))
        if rows:
            centre = load(origin, k, column)
            sums = squares = filled(0)
            while rows:
                i = lowest_bit(rows)
                rows &= rows - np.uint64(1)
                deviation = load(band, i, 0) - centre
                weighted = deviation * resp[k, i]
                sums, squares = sums + weighted, fma(weighted, deviation, squares)
            store(first, k, column, load(first, k, column) + sums)
            store(square, k, column, load(square, k, column) + squares)


@compiled
def expect_diagonal(
    x: Array, weight: Array, gaussians: tuple[Array, ...], margin: float, log_density: Array
) -> tuple[Array, Array, Array]:
    """Write the rows' log-densities. Returns the `count`, `first` and `square` of their `Statistics`."""
    means, precisions, normaliser, given_origin = gaussians
    clusters, features = means.shape
    origin, first = aligned_zeros(clusters, features), aligned_zeros(clusters, features)
    square, resp = aligned_zeros(clusters, features), aligned_zeros(clusters, LANES)
    tile, band = aligned_zeros(features, LANES), aligned_zeros(LANES, LANES)
    count, of_rows = np.zeros(clusters), aligned_zeros(3, LANES)
    for k in range(clusters):
        for j in range(features):
            origin[k, j] = given_origin[k, j]
    for start in range(0, len(x), LANES):
        size = min(LANES, len(x) - start)
        transpose(x, np.arange(start, start + size), tile)
        least = _diagonal_costs(tile, means, precisions, normaliser, resp)
        totals = _to_odds(resp, least, margin)
        store(of_rows, 0, 0, least)
        store(of_rows, 1, 0, totals)
        store(of_rows, 2, 0, filled(0))
        for i in range(size):
            log_density[start + i] = math.log(of_rows[1, i]) - of_rows[0, i] / 2
            of_rows[2, i] = weight[start + i] / of_rows[1, i]
        for k in range(clusters):
            shares = load(resp, k, 0) * load(of_rows, 2, 0)
            store(resp, k, 0, shares)
            count[k] += total(shares)
        for column in range(0, features, LANES):
            for i in range(size):
                for j in range(min(LANES, features - column)):
                    band[i, j] = x[np.uint64(start + i), np.uint64(column + j)]
            _add_moments(band, column, resp, origin, first, square)
    return count, first[:, :features], square[:, :features]
