"""Eigenvectors of many small symmetric matrices, by Jacobi's rotations, with a matrix in each SIMD lane.

LAPACK takes them one by one, and at this size spends most of its time waiting for divisions and roots.
"""

# mypy: disable-error-code="call-arg, no-untyped-def, var-annotated"
# Only Numba has a type for a vector.

import numpy as np
import torch
from torch import Tensor

from streamgmm.mixture.compiling import compiled, inner
from streamgmm.mixture.linalg import spans
from streamgmm.mixture.rounding import Array
from streamgmm.mixture.simd import LANES, filled, fma, load, positive_lanes, sqrt, store, where_less

_MAX_SWEEPS = 30  # about six are needed
_NEGLIGIBLE = 1e-14  # a squared entry, as a share of the product of its two diagonal ones


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """As `torch.linalg.eigh`, for float32 (K, m, m) on a CPU that are of about unit size and not negative."""
    count, size, _ = matrices.shape
    given = matrices.numpy().reshape(count, -1)  # NumPy transposes several times as fast
    values, vectors = np.empty((count, size), np.float32), np.empty((count, size, size), np.float32)
    for some in spans(count, LANES):
        entries, rotation = matrices.new_zeros(2, size * size, LANES).numpy()  # aligned
        lanes = some.stop - some.start
        entries[:, :lanes], rotation[:: size + 1] = given[some].T, 1
        _diagonalise(entries, rotation, size)
        values[some], vectors[some] = (
            entries[:: size + 1, :lanes].T,
            rotation[:, :lanes].T.reshape(-1, size, size),
        )
    order = np.arange(count)[:, None], values.argsort(kind="stable")
    return torch.from_numpy(values[order]), torch.from_numpy(vectors[order]).mT


@inner
def _rotate(entries: Array, first: int, second: int, cosine, sine) -> None:
    a, b = load(entries, first, 0), load(entries, second, 0)
    store(entries, first, 0, cosine * a - sine * b)
    store(entries, second, 0, fma(sine, a, cosine * b))


@inner
def _annul(entries: Array, rotation: Array, size: int, p: int, q: int) -> bool:
    """Rotate entry (p, q) of the upper triangles to zero. Returns whether it mattered in any lane."""
    top, bottom = load(entries, p * size + p, 0), load(entries, q * size + q, 0)
    between, limit = load(entries, p * size + q, 0), top * bottom * _NEGLIGIBLE
    square = between * between
    due = where_less(where_less(limit, 1e-30, 1e-30, limit), square, 1, 0)
    if positive_lanes(due) == np.uint64(0):
        return False
    half = (bottom - top) * 0.5
    root = sqrt(fma(half, half, square))
    tangent = where_less(0, due, between / where_less(half, 0, half - root, half + root), 0)
    cosine = filled(1) / sqrt(fma(tangent, tangent, 1))
    sine = tangent * cosine
    store(entries, p * size + p, 0, top - tangent * between)
    store(entries, q * size + q, 0, fma(tangent, between, bottom))
    store(entries, p * size + q, 0, where_less(0, due, 0, between))
    for i in range(size):
        _rotate(rotation, p * size + i, q * size + i, cosine, sine)
        if i != p and i != q:
            _rotate(entries, min(i, p) * size + max(i, p), min(i, q) * size + max(i, q), cosine, sine)
    return True


@compiled
def _diagonalise(entries: Array, rotation: Array, size: int) -> None:
    """Both are (size x size, LANES). The eigenvectors become rows, and no lane affects another."""
    for _ in range(_MAX_SWEEPS):
        changed = False
        for p in range(size):
            for q in range(p + 1, size):
                changed |= _annul(entries, rotation, size, p, q)
        if not changed:
            return
