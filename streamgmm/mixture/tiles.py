"""What the compiled loops of float32 EM on a CPU share. As in `simd.py`, their cache misses a change here.

They work on a *tile* of `LANES` rows at a time, so nothing that they make leaves the cache. For distances a
tile is transposed, with a row in each lane. For statistics the lanes are dimensions.
"""

# mypy: disable-error-code="call-arg, no-untyped-def, var-annotated"
# Only Numba has a type for a vector.

import numpy as np

from streamgmm.mixture.compiling import compiled, inner
from streamgmm.mixture.rounding import Array
from streamgmm.mixture.simd import (
    LANES,
    filled,
    load,
    multiply_add,
)


@compiled
def aligned_zeros(rows: int, columns: int) -> Array:
    """Whole vectors wide, and aligned, since a load across cache lines costs double."""
    width = columns + -columns % LANES
    room = np.zeros(rows * width + 16, np.float32)
    start = -np.int64(room.ctypes.data) % 64 // 4
    return room[start : start + rows * width].reshape(rows, width)


@inner
def transpose(x: Array, rows: Array, tile: Array) -> None:
    for j in range(x.shape[1]):
        for lane in range(len(rows)):
            tile[j, lane] = x[np.uint64(rows[lane]), j]


@inner
def three_products(left: Array, rows, right: Array, column: int, depth: int):
    """`left[rows, :depth] @ right[:depth, column : column + LANES]`, for three rows."""
    a = b = c = filled(0)
    for j in range(depth):
        vector = load(right, j, column)
        a = multiply_add(left[rows[0], j], vector, a)
        b = multiply_add(left[rows[1], j], vector, b)
        c = multiply_add(left[rows[2], j], vector, c)
    return a, b, c


@inner
def run_end(order: Array, cluster: Array, start: int, longest: int) -> int:
    """Where the pairs that have the cluster of the one at `start` end."""
    stop = start + 1
    while stop < min(len(order), start + longest) and cluster[order[stop]] == cluster[order[start]]:
        stop += 1
    return stop
