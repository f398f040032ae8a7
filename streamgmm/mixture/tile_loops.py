"""The compiled loops behind float32 EM on a CPU, for full, diagonal and spherical covariances.

They work on a *tile* of `LANES` rows at a time, so nothing that they make leaves the cache. For distances a
tile is transposed, with a row in each lane. For statistics the lanes are dimensions.
"""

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

_PAIRS_IN_A_PRODUCT = 48  # few, to stay in the first-level cache


@compiled
def _zeros(rows: int, columns: int) -> Array:
    """Whole vectors wide, and aligned, since a load across cache lines costs double."""
    width = columns + -columns % LANES
    room = np.zeros(rows * width + 16, np.float32)
    start = -np.int64(room.ctypes.data) % 64 // 4
    return room[start : start + rows * width].reshape(rows, width)


@inner
def _transpose(x: Array, rows: Array, tile: Array) -> None:
    for j in range(x.shape[1]):
        for lane in range(len(rows)):
            tile[j, lane] = x[np.uint64(rows[lane]), j]


@inner
def _three_products(left: Array, rows, right: Array, column: int, depth: int):
    """`left[rows, :depth] @ right[:depth, column : column + LANES]`, for three rows."""
    a = b = c = filled(0)
    for j in range(depth):
        vector = load(right, j, column)
        a = fma(left[rows[0], j], vector, a)
        b = fma(left[rows[1], j], vector, b)
        c = fma(left[rows[2], j], vector, c)
    return a, b, c


@inner
def _image_norms(tile: Array, matrix: Array, shift: Array):
    """Of `matrix @ row + shift`, squared, for a lower-triangular matrix and a transposed tile."""
    norms = filled(0)
    for last in range((len(matrix) - 1) % 3, len(matrix), 3):
        rows = max(last - 2, 0), max(last - 1, 0), last
        images = _three_products(matrix, rows, tile, 0, last + 1)
        for place in range(3):
            if last + place >= 2:
                image = images[place] + shift[rows[place]]
                norms = fma(image, image, norms)
    return norms


@compiled
def all_norms(x: Array, maps: Array, shifts: Array, out: Array) -> None:
    """Write `|maps[k] @ x[i] + shifts[k]|^2` to `out[i, k]`, for lower-triangular maps."""
    tile, norms = _zeros(x.shape[1], LANES), _zeros(len(maps), LANES)
    for start in range(0, len(x), LANES):
        rows = np.arange(start, min(start + LANES, len(x)))
        _transpose(x, rows, tile)
        for k in range(len(maps)):
            store(norms, k, 0, _image_norms(tile, maps[k], shifts[k]))
        for lane in range(len(rows)):
            for k in range(len(maps)):
                out[start + lane, k] = norms[k, lane]


@inner
def _run_end(order: Array, cluster: Array, start: int, longest: int) -> int:
    """Where the pairs that have the cluster of the one at `start` end."""
    stop = start + 1
    while stop < min(len(order), start + longest) and cluster[order[stop]] == cluster[order[start]]:
        stop += 1
    return stop


@compiled
def pair_norms(
    order: Array, row: Array, cluster: Array, x: Array, maps: Array, shifts: Array, out: Array
) -> None:
    """As `all_norms`, for the pairs in `order`, which is sorted by cluster."""
    tile, norms, rows, start = _zeros(x.shape[1], LANES), _zeros(1, LANES), np.empty(LANES, np.int64), 0
    while start < len(order):
        k, size = cluster[order[start]], _run_end(order, cluster, start, LANES) - start
        for lane in range(size):
            rows[lane] = row[order[start + lane]]
        _transpose(x, rows[:size], tile)
        store(norms, 0, 0, _image_norms(tile, maps[k], shifts[k]))
        for lane in range(size):
            out[order[start + lane]] = norms[0, lane]
        start += size


@inner
def _add_upper_products(upper: Array, rows: Array, count: int, features: int) -> None:
    """Add `rows[:count].T @ rows[:count]`, skipping the vectors that lie wholly below the diagonal."""
    for column in range(0, features, LANES):
        for i in range(0, min(column + LANES, features), 3):
            three = i, min(i + 1, features - 1), min(i + 2, features - 1)  # `upper` has two rows to spare
            products = _three_products(rows.T, three, rows, column, count)
            for place in range(3):
                store(upper, i + place, column, load(upper, i + place, column) + products[place])


@inner
def _move_symmetric(upper: Array, matrix: Array) -> None:
    """Add the symmetric matrix that has this upper triangle, and clear the triangle."""
    for i in range(len(matrix)):
        mirrored = i - i % LANES
        for j in range(mirrored):
            matrix[i, j] += upper[j, i]
        for j in range(np.uint64(mirrored), np.uint64(len(matrix))):
            matrix[i, j] += upper[i, j]
    upper.fill(0)


@compiled
def add_scatter(
    order: Array,
    row: Array,
    cluster: Array,
    weight: Array,
    x: Array,
    origin: Array,
    first: Array,
    scatter: Array,
) -> None:
    """Add the pairs in `order`, which is sorted by cluster, to the fields of full `Statistics`."""
    features, start = x.shape[1], 0
    scaled, upper = _zeros(_PAIRS_IN_A_PRODUCT, features), _zeros(features + 2, features)
    sums = _zeros(1, features)[0]
    while start < len(order):
        k, stop = cluster[order[start]], _run_end(order, cluster, start, _PAIRS_IN_A_PRODUCT)
        for place in range(stop - start):
            i, root = row[order[start + place]], np.sqrt(weight[order[start + place]])
            for j in range(features):  # with the root of the weight, one matrix serves as both factors
                scaled[place, j] = deviation = root * (x[i, j] - origin[k, j])
                sums[j] += root * deviation
        _add_upper_products(upper, scaled, stop - start, features)
        start = stop
        if start == len(order) or cluster[order[start]] != k:
            _move_symmetric(upper, scatter[k])
            for j in range(features):
                first[k, j] += sums[j]
                sums[j] = 0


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
    origin, first, square = _zeros(clusters, features), _zeros(clusters, features), _zeros(clusters, features)
    tile, band, resp = _zeros(features, LANES), _zeros(LANES, LANES), _zeros(clusters, LANES)
    count, of_rows = np.zeros(clusters), _zeros(3, LANES)
    for k in range(clusters):
        for j in range(features):
            origin[k, j] = given_origin[k, j]
    for start in range(0, len(x), LANES):
        size = min(LANES, len(x) - start)
        _transpose(x, np.arange(start, start + size), tile)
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
