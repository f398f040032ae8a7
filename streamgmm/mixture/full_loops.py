"""The compiled distances, statistics and factors of full covariances, on the tiles of `tiles.py`."""

# mypy: disable-error-code="call-arg, no-untyped-def, var-annotated"
# Only Numba has a type for a vector.

import math

import numpy as np

from streamgmm.mixture.compiling import compiled, inner
from streamgmm.mixture.rounding import Array
from streamgmm.mixture.simd import (
    LANES,
    filled,
    fma,
    from_whole,
    load,
    lowest_bit,
    positive_lanes,
    prefetch,
    sqrt,
    store,
    where_less,
)
from streamgmm.mixture.tiles import aligned_zeros, run_end, three_products, transpose

LARGEST_SHORT = 32_700  # steps in the length of a rounded row; int32 holds the product of two such rows
_PAIRS_IN_A_PRODUCT = 48  # few, to stay in the first-level cache
_ROWS_AHEAD = 8  # of the one in hand; a cluster's rows lie anywhere
_MOST_SURVIVORS = 0.25  # of the pairs; with more, a rough pass costs more than it saves
_SAFETY = 1e-4  # of a norm; covers its rounding in float32


@inner
def _image_norms(tile: Array, matrix: Array, shift: Array, steps=None):
    """Of `matrix @ row + shift`, squared, for a lower-triangular matrix and a transposed tile.

    With the `steps` of each lane's products, the tile and the matrix hold pairs of int16.
    """
    norms = filled(0)
    for last in range((len(matrix) - 1) % 3, len(matrix), 3):
        rows = max(last - 2, 0), max(last - 1, 0), last
        images = three_products(matrix, rows, tile, 0, last + 1 if steps is None else last // 2 + 1)
        for place in range(3):
            if last + place >= 2:
                image = images[place] if steps is None else from_whole(images[place]) * steps
                image += shift[rows[place]]
                norms = fma(image, image, norms)
    return norms


@compiled
def all_norms(x: Array, maps: Array, shifts: Array, out: Array) -> None:
    """Write `|maps[k] @ x[i] + shifts[k]|^2` to `out[i, k]`, for lower-triangular maps."""
    tile, norms = aligned_zeros(x.shape[1], LANES), aligned_zeros(len(maps), LANES)
    for start in range(0, len(x), LANES):
        rows = np.arange(start, min(start + LANES, len(x)))
        transpose(x, rows, tile)
        for k in range(len(maps)):
            store(norms, k, 0, _image_norms(tile, maps[k], shifts[k]))
        for lane in range(len(rows)):
            for k in range(len(maps)):
                out[start + lane, k] = norms[k, lane]


@inner
def _write_norms(x: Array, rows: Array, matrix: Array, shift: Array, room: Array, out: Array, places: Array):
    """Of one map, for a tile of rows, to `out[places]`. The `room` is (D + 1, LANES)."""
    transpose(x, rows, room)
    store(room, len(room) - 1, 0, _image_norms(room, matrix, shift))
    for lane in range(len(rows)):
        out[places[lane]] = room[len(room) - 1, lane]


@inner
def _round_tile(x: Array, start: int, size: int, whole: Array, steps: Array) -> None:
    """Write rows as int16, each `LARGEST_SHORT` of its steps long."""
    for lane in range(size):
        row, square = x[start + lane], np.float32(1e-30)
        for j in range(len(row)):
            square += row[j] * row[j]
        steps[0, lane] = np.sqrt(square) / LARGEST_SHORT
        scale = np.float32(1) / steps[0, lane]
        for j in range(len(row)):
            whole[lane, j] = np.int32(np.rint(row[j] * scale))


@inner
def _least_costs(
    tile: Array, steps, rounded: tuple[Array, Array], shifts: Array, normaliser: Array, out: Array
):
    """Write a lower bound (K, LANES) on `norm + normaliser`. Returns an upper bound on each row's least.

    Each rounded value is within half a step, so an image is off by at most D x `LARGEST_SHORT` steps.
    """
    least = filled(np.inf)
    for k in range(len(shifts)):
        step = steps * rounded[1][k]
        length = sqrt(_image_norms(tile, rounded[0][k], shifts[k], step))
        error = fma(length, _SAFETY, step * (shifts.shape[1] * LARGEST_SHORT))
        low, high = where_less(length, error, 0, length - error), length + error
        store(out, k, 0, fma(low, low, normaliser[k]))
        high = fma(high, high, normaliser[k])
        least = where_less(high, least, high, least)
    return least


@compiled
def relevant_norms(
    x: Array,
    maps: Array,
    shifts: Array,
    rounded: tuple[Array, Array],
    normaliser: Array,
    margin: float,
    out: Array,
) -> int:
    """As `all_norms`, for the pairs that a pass in int16 leaves within the margin of their row's best.

    Returns how many rows it has done, as it gives up when that pass rules out too little.
    """
    half, lanes, done, survivors = rounded[0].shape[2], np.arange(LANES), 0, 0
    whole, pairs, steps = (
        np.zeros((LANES, 2 * half), np.int16),
        aligned_zeros(half, LANES),
        aligned_zeros(1, LANES),
    )
    costs, room = aligned_zeros(len(maps), LANES), aligned_zeros(x.shape[1] + 1, LANES)
    waiting, counts = np.empty((len(maps), LANES), np.int64), np.zeros(len(maps), np.int64)
    while done < len(x) and survivors <= _MOST_SURVIVORS * done * len(maps):
        size = min(LANES, len(x) - done)
        _round_tile(x, done, size, whole, steps)
        transpose(whole.view(np.float32), lanes, pairs)
        cutoff = _least_costs(pairs, load(steps, 0, 0), rounded, shifts, normaliser, costs) + margin
        for k in range(len(maps)):
            rows = positive_lanes(where_less(cutoff, load(costs, k, 0), 0, 1))
            while rows and lowest_bit(rows) < size:
                waiting[k, counts[k]] = done + lowest_bit(rows)
                rows &= rows - np.uint64(1)
                counts[k], survivors = (counts[k] + 1) % LANES, survivors + 1
                if not counts[k]:
                    _write_norms(x, waiting[k], maps[k], shifts[k], room, out[:, k], waiting[k])
        done += size
    for k in range(len(maps)):
        _write_norms(x, waiting[k, : counts[k]], maps[k], shifts[k], room, out[:, k], waiting[k])
    return done


@compiled
def pair_norms(
    order: Array, row: Array, cluster: Array, x: Array, maps: Array, shifts: Array, out: Array
) -> None:
    """As `all_norms`, for the pairs in `order`, which is sorted by cluster."""
    room, rows, start = aligned_zeros(x.shape[1] + 1, LANES), np.empty(LANES, np.int64), 0
    while start < len(order):
        k, size = cluster[order[start]], run_end(order, cluster, start, LANES) - start
        for lane in range(size):
            rows[lane] = row[order[start + lane]]
        _write_norms(x, rows[:size], maps[k], shifts[k], room, out, order[start:])
        start += size


@inner
def _add_upper_products(upper: Array, rows: Array, count: int, features: int) -> None:
    """Add `rows[:count].T @ rows[:count]`, skipping the vectors that lie wholly below the diagonal."""
    for column in range(0, features, LANES):
        for i in range(0, min(column + LANES, features), 3):
            three = i, min(i + 1, features - 1), min(i + 2, features - 1)  # `upper` has two rows to spare
            products = three_products(rows.T, three, rows, column, count)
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
    scaled, upper = aligned_zeros(_PAIRS_IN_A_PRODUCT, features), aligned_zeros(features + 2, features)
    sums = aligned_zeros(1, features)[0]
    while start < len(order):
        k, stop = cluster[order[start]], run_end(order, cluster, start, _PAIRS_IN_A_PRODUCT)
        for place in range(stop - start):
            i, root = row[order[start + place]], np.sqrt(weight[order[start + place]])
            for j in range(0, features, 16):
                prefetch(x, row[order[min(start + place + _ROWS_AHEAD, len(order) - 1)]], j)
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
def _eliminate(both: Array, top: int, columns: tuple[int, int]) -> bool:
    """Finish three rows that all earlier ones have been taken from. False unless each pivot is positive."""
    for i in range(top, min(top + 3, len(both) - 2)):
        if not both[i, i] > 0:
            return False
        scale = 1 / math.sqrt(both[i, i])
        for column in range(columns[0], columns[1], LANES):
            store(both, i, column, load(both, i, column) * scale)
        for later in range(i + 1, min(top + 3, len(both) - 2)):
            factor = -both[i, later]
            for column in range(columns[0], columns[1], LANES):
                store(both, later, column, fma(factor, load(both, i, column), load(both, later, column)))
    return True


@compiled
def factorise(covariances: Array, out: Array) -> bool:
    """Write the inverses of the lower Cholesky factors L of (K, D, D). Returns whether all have one.

    The row operations that turn a covariance into `L.T` turn the identity beside it into that inverse.
    """
    features = covariances.shape[1]
    width = features + -features % LANES
    both = aligned_zeros(features + 2, 2 * width + LANES)  # so that no stride is a power of two
    for k in range(len(covariances)):
        both.fill(0)
        for i in range(features):
            both[i, width + i] = 1
            for j in range(features):
                both[i, j] = covariances[k, i, j]
        for top in range(0, features, 3):
            three = top, min(top + 1, features - 1), min(top + 2, features - 1)
            columns = top - top % LANES, width + three[2] + 1  # all others are zero, or not needed
            for column in range(columns[0], columns[1], LANES):
                above = both[max(column - width, 0) :]
                products = three_products(above.T, three, above, column, top - max(column - width, 0))
                for place in range(3):
                    store(both, top + place, column, load(both, top + place, column) - products[place])
            if not _eliminate(both, top, columns):
                return False
        for i in range(features):
            for j in range(features):
                out[k, i, j] = both[i, np.uint64(width + j)]
    return True
