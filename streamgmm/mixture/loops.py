"""The loops behind low-rank mixtures on a CPU, compiled by Numba. All values are float32.

What they work out for a row depends on no other row. They take several of a cluster's rows at a time, so
that its directions are read less often.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamgmm.mixture.compiling import compiled, inner
from streamgmm.mixture.simd import prefetch

Array = NDArray[Any]

_LARGEST_BYTE = 127
_MAX_LENGTH = 3900  # steps; rounded, two such rows have a product under 2^24, which float32 holds exactly
_BISECTIONS = 8


def four_rows(features: int) -> Array:
    """Room for the deviations of four rows. Torch aligns it, as a load across cache lines costs double."""
    return torch.zeros(4, features, dtype=torch.float32, device="cpu").numpy()


@compiled
def to_bytes(x: Array, whole: Array, steps: Array, squares: Array) -> None:
    """Write each row of x (n, D) as a step times whole numbers (n, D), and note its squared length."""
    bits = x.view(np.int32)  # without their sign they sort as floats do, and their maximum is vectorised
    for i in range(len(x)):
        square, largest = np.float32(0), np.int32(0)
        for j in range(x.shape[1]):
            square += x[i, j] * x[i, j]
            largest = max(largest, np.int32(bits[i, j] & 0x7FFFFFFF))
        peak = float(np.int32(largest).view(np.float32))
        step = max(peak / _LARGEST_BYTE, math.sqrt(square) / _MAX_LENGTH, 1e-30)
        scale = np.float32(1 / step)
        for j in range(x.shape[1]):
            whole[i, j] = np.int32(np.rint(x[i, j] * scale))
        steps[i], squares[i] = step, square


@compiled
def to_offsets(products: Array, row_steps: Array, steps: Array, squares: Array) -> None:
    """Overwrite the int32 products (n, K) with the bits of `squares - 2 * x @ centres.T` as float32."""
    for i in range(len(products)):
        scale = np.float32(-2) * row_steps[i]
        for k in range(len(steps)):
            offset = np.float32(products[i, k]) * scale * steps[k] + squares[k]
            products[i, k] = np.float32(offset).view(np.int32)


@compiled
def hash_rounded(x: Array, scale: np.float32, multipliers: Array, out: Array) -> None:
    """Write the `fingerprints` of the rows times the scale, rounded."""
    for i in range(len(x)):
        total = 0
        for j in range(x.shape[1]):
            word = np.float32(np.rint(x[i, j] * scale)).view(np.int32)
            total += (word if word & 0x7FFFFFFF else 0) * multipliers[j]  # -0.0 is 0.0
        out[i] = total


@inner
def _limit(guesses: Array, lowest: float, reach: float, longest: int) -> np.float32:
    """A guess is listed within `reach` of the lowest, less a share of that for each one that is listed."""
    taken, step = 0.0, 0.5
    for _ in range(_BISECTIONS):
        limit, count = np.float32(lowest + (taken + step) * reach), np.int32(0)
        for k in range(len(guesses)):
            count = np.int32(count + np.int32(guesses[k] <= limit))
        if taken + step + count / longest <= 1:
            taken += step
        step /= 2
    return np.float32(lowest + taken * reach)


@compiled
def pick(
    products: Array,
    steps: Array,
    squares: Array,
    terms: Array,
    reach: tuple[float, float, float, int],
    counts: Array,
    listed: Array,
) -> int:
    """List each row's clusters in `listed`, and note how many they are. Returns the total."""
    share, margin, rounding, longest = reach
    guesses, total = np.empty(products.shape[1], np.float32), 0
    bits = guesses.view(np.int32)
    for i in range(len(products)):
        step, square, lowest = steps[i], squares[i], np.int32(0x7F800000)
        for k in range(len(guesses)):
            guess = terms[0, k] * square + terms[1, k] * step * np.float32(products[i, k]) + terms[2, k]
            guesses[k] = guess if guess > 0 else np.float32(0)
        for k in range(len(guesses)):
            lowest = min(lowest, bits[k])
        least = float(np.int32(lowest).view(np.float32))
        tied, start = least + rounding * step * math.sqrt(square), total
        limit = _limit(guesses, tied, share * square + margin, longest)
        for k in range(len(guesses)):
            listed[total] = k
            total += guesses[k] <= limit
        counts[i] = total - start
    return total


@inner
def _four_products(vector: Array, rows: Array) -> tuple[np.float32, ...]:
    a = b = c = d = np.float32(0)
    for j in range(len(vector)):
        a += vector[j] * rows[0, j]
        b += vector[j] * rows[1, j]
        c += vector[j] * rows[2, j]
        d += vector[j] * rows[3, j]
    return a, b, c, d


@inner
def _eight_products(vectors: Array, first: int, rows: Array) -> tuple[tuple[np.float32, np.float32], ...]:
    """Of four vectors from `first` on, the last one standing in for any beyond it, with each of two rows."""
    last = len(vectors) - 1
    s, t, u, v = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
    a = b = c = d = e = f = g = h = np.float32(0)
    for j in range(vectors.shape[1]):
        a, b = a + vectors[s, j] * rows[0, j], b + vectors[s, j] * rows[1, j]
        c, d = c + vectors[t, j] * rows[0, j], d + vectors[t, j] * rows[1, j]
        e, f = e + vectors[u, j] * rows[0, j], f + vectors[u, j] * rows[1, j]
        g, h = g + vectors[v, j] * rows[0, j], h + vectors[v, j] * rows[1, j]
    return (a, b), (c, d), (e, f), (g, h)


@inner
def _deviate(x: Array, i: int, means: Array, k: int, deviations: Array, place: int) -> np.float32:
    """Write `x[i] - means[k]` to `deviations[place]`, and return its squared length."""
    square = np.float32(0)
    for j in range(x.shape[1]):
        deviations[place, j] = deviation = x[i, j] - means[k, j]
        square += deviation * deviation
    return square


@inner
def _fetch_ahead(x: Array, row: Array, order: Array, start: int, axis: int) -> None:
    """The four rows from `start` on lie anywhere, so each direction fetches a quarter of one."""
    if axis < 16 and start + axis // 4 < len(order):
        quarter = (x.shape[1] + 3) // 4
        for j in range(axis % 4 * quarter, (axis % 4 + 1) * quarter, 16):
            prefetch(x, row[order[start + axis // 4]], j)  # type: ignore[call-arg]


@compiled
def measure(
    order: Array,
    row: Array,
    cluster: Array,
    x: Array,
    gaussians: tuple[Array, ...],
    deviations: Array,
    out: Array,
) -> None:
    """Squared distances, in units of the noise, of the pairs in `order`, which is sorted by cluster."""
    means, directions, gains = gaussians
    totals, start, rank = np.empty(2, np.float32), 0, directions.shape[1]
    while start < len(order):
        k, size = cluster[order[start]], 0
        while size < 2 and start + size < len(order) and cluster[order[start + size]] == k:
            totals[size] = _deviate(x, row[order[start + size]], means, k, deviations, size)
            size += 1
        for first in range(0, rank, 4):
            along = _eight_products(directions[k], first, deviations)
            for step in range(4):
                for place in range(2 if first + step < rank else 0):
                    totals[place] -= gains[k, first + step] * along[step][place] * along[step][place]
        for place in range(size):
            out[order[start + place]] = totals[place]
        start += size


@compiled
def share_out(
    row: Array, cluster: Array, costs: Array, normaliser: Array, margin: float, out: tuple[Array, ...]
) -> int:
    """From pairs in row order, write each row's `Scores`, and the `Responsibilities`.

    Returns how many of those there are. Their rows and clusters take the place of the pairs'.
    """
    best, posterior, distance, log_density, weight = out
    start = kept = 0
    while start < len(row):
        i, stop, first, top = row[start], start + 1, kept, start
        while stop < len(row) and row[stop] == i:
            top, stop = stop if costs[stop] < costs[top] else top, stop + 1
        best[i], least, total = cluster[top], costs[top], 0.0
        for pair in range(start, stop):
            if costs[pair] - least <= margin:
                odds = math.exp((least - costs[pair]) / 2)
                row[kept], cluster[kept], weight[kept] = i, cluster[pair], odds
                total, kept = total + odds, kept + 1
        for pair in range(first, kept):
            weight[pair] /= total
        posterior[i], log_density[i] = 1 / total, math.log(total) - least / 2
        distance[i], start = max(least - normaliser[best[i]], 0), stop
    return kept


@inner
def _add_four(total: Array, rows: Array, weights: Array, factors: tuple[np.float32, ...]) -> None:
    a, b = weights[0] * factors[0], weights[1] * factors[1]
    c, d = weights[2] * factors[2], weights[3] * factors[3]
    for j in range(len(total)):
        total[j] += a * rows[0, j] + b * rows[1, j] + c * rows[2, j] + d * rows[3, j]


@compiled
def add_rows(
    order: Array,
    row: Array,
    cluster: Array,
    weight: Array,
    x: Array,
    sums: tuple[Array, ...],
    deviations: Array,
) -> None:
    """Add the pairs in `order`, which is sorted by cluster, to the fields of low-rank `Statistics`."""
    origin, first, square, sketch, basis = sums
    weights, start = np.empty(4, np.float32), 0
    while start < len(order):
        k, size = cluster[order[start]], 0
        weights[1] = weights[2] = weights[3] = 0
        while size < 4 and start + size < len(order) and cluster[order[start + size]] == k:
            _deviate(x, row[order[start + size]], origin, k, deviations, size)
            weights[size] = share = weight[order[start + size]]
            for j in range(x.shape[1]):
                first[k, j] += share * deviations[size, j]
                square[k, j] += share * deviations[size, j] * deviations[size, j]
            size += 1
        for axis in range(basis.shape[1]):
            _fetch_ahead(x, row, order, start + size, axis)
            _add_four(sketch[k, axis], deviations, weights, _four_products(basis[k, axis], deviations))
        start += size


@inner
def _product(left: Array, right: Array) -> np.float32:
    total = np.float32(0)
    for j in range(len(left)):
        total += left[j] * right[j]
    return total


@compiled
def orthonormalise(bases: Array) -> None:
    """The independent rows of each of (K, rank, D), in place, by modified Gram-Schmidt."""
    for k in range(len(bases)):
        for axis in range(bases.shape[1]):
            unit = bases[k, axis]
            scale = np.float32(1 / math.sqrt(_product(unit, unit) + 1e-30))
            for j in range(len(unit)):
                unit[j] *= scale
            for later in range(axis + 1, bases.shape[1]):
                _subtract(bases[k, later], _product(unit, bases[k, later]), unit)


@inner
def _subtract(total: Array, factor: np.float32, vector: Array) -> None:
    for j in range(len(total)):
        total[j] -= factor * vector[j]


@compiled
def nystrom_factors(lifted: Array, bases: Array, grams: Array) -> bool:
    """Turn each sketch into F, where `F.T @ F` is its Nystrom approximation, and write `F @ F.T`.

    Returns whether every core had a Cholesky factor. That is built in the place of the Gram matrix.
    """
    for k in range(len(lifted)):
        rows, basis, lower = lifted[k], bases[k], grams[k]
        for i in range(len(rows)):
            for j in range(i + 1):
                lower[i, j] = (_product(rows[i], basis[j]) + _product(rows[j], basis[i])) / 2
        for i in range(len(rows)):
            for j in range(i):
                lower[i, j] = (lower[i, j] - _product(lower[i, :j], lower[j, :j])) / lower[j, j]
                _subtract(rows[i], lower[i, j], rows[j])
            pivot = lower[i, i] - _product(lower[i, :i], lower[i, :i])
            if not pivot > 0:
                return False
            lower[i, i] = np.sqrt(pivot)
            scale = np.float32(1) / lower[i, i]
            for j in range(rows.shape[1]):
                rows[i, j] *= scale
        for i in range(len(rows)):
            for j in range(i + 1):
                grams[k, i, j] = grams[k, j, i] = _product(rows[i], rows[j])
    return True


@compiled
def explain(vectors: Array, directions: Array, gains: Array, out: Array) -> None:
    """Add to `out` (K, D) the part of each cluster's vector that its directions take off a distance."""
    for k in range(len(vectors)):
        for axis in range(directions.shape[1]):
            along = gains[k, axis] * _product(directions[k, axis], vectors[k])
            for j in range(vectors.shape[1]):
                out[k, j] += along * directions[k, axis, j]
