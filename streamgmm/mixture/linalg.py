"""The few dense products and factorisations that decide the speed of everything else."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from streamgmm.mixture.forking import make_forks_safe
from streamgmm.mixture.torch_internals import has_onednn, onednn_linear, onednn_packed, without_autocast

make_forks_safe()

_ONEDNN_MIN_PRODUCTS = 1 << 21  # below this, oneDNN's cost for each call outweighs the gain
_ONEDNN_ROW_STEP = 32
_MAX_PADDED_VALUES = 1 << 21  # from here on, a copy costs more than a new kernel
_MAX_SMALL_PRODUCTS = 1 << 18  # past this, OpenBLAS would start threads of its own
_ROWS_IN_AN_IMAGE = 512
_CACHE_LINE = 64  # bytes; a vector load across two costs double
_CPU_TILE = 1 << 20
_GPU_TILE = 1 << 26


LOG2_E = math.log2(math.e)
"""For taking exponentials with `exp2`, which on a CPU is several times as fast as `exp`."""


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Suspend gradients, autocast and reduced-precision products, and put the caller's choices back."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    reduced = [(b, b.fp32_precision) for b in backends if b.fp32_precision not in ("none", "ieee")]
    try:
        for backend, _ in reduced:
            backend.fp32_precision = "ieee"
        # Tensors made in inference mode could never again be updated outside it.
        with torch.inference_mode(False), torch.no_grad(), without_autocast():
            yield
    finally:
        for backend, precision in reduced:
            backend.fp32_precision = precision


def tile_size(like: Tensor) -> int:
    """How many values an intermediate result may hold: within the cache on a CPU, a full load on a GPU."""
    return _CPU_TILE if like.is_cpu else _GPU_TILE


def spans(total: int, step: int) -> Iterator[slice]:
    """Slices of at most `step` that cover `range(total)`."""
    step = max(step, 1)
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def even_spans(total: int, step: int) -> Iterator[slice]:
    """As `spans` of about `step` rows, but with no short one at the end."""
    even = math.ceil(total / max(math.ceil(total / step), 1))
    return spans(total, even + -even % _ONEDNN_ROW_STEP)


def _suits_onednn(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not x.requires_grad and has_onednn()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for x (n, D) and weight (m, D), by the fastest exact route."""
    rows = len(x)
    if not weight.is_mkldnn:
        if rows < _ONEDNN_ROW_STEP or rows * weight.numel() < _ONEDNN_MIN_PRODUCTS or not _suits_onednn(x):
            return torch.nn.functional.linear(x, weight, bias)
        weight = weight.contiguous()  # oneDNN is a thousand times slower on a strided one
    spare = -rows % _ONEDNN_ROW_STEP
    if spare and x.numel() < _MAX_PADDED_VALUES:  # it compiles and keeps a kernel for each shape
        x = torch.nn.functional.pad(x, (0, 0, 0, spare))
    bias = None if bias is None else bias.contiguous()  # it misreads a strided one
    return onednn_linear(x, weight, bias)[:rows]


def packed(weight: Tensor, x: Tensor) -> Tensor:
    """The weight, for `linear` alone, laid out once for many products with rows like these."""
    if not _suits_onednn(x) or len(x) * weight.numel() < _ONEDNN_MIN_PRODUCTS:
        return weight
    return onednn_packed(weight.contiguous(), len(x))


def small_products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for batches (B, a, b) and (B, b, c). On small ones NumPy is up to thrice as fast."""
    if left.is_cpu and left[0].numel() * right.shape[2] <= _MAX_SMALL_PRODUCTS:
        return torch.from_numpy(left.numpy() @ right.numpy())
    return left @ right


def add_outer_sum(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add `left.T @ right` to `total`, in place, for left (n, a) and right (n, b), and return it."""
    fast = _suits_onednn(left) and min(total.shape) >= 32
    whole = len(left) // _ROWS_IN_AN_IMAGE * _ROWS_IN_AN_IMAGE if fast else 0
    if whole:
        # The weight gradient of a 1 x 1 convolution is this very product, and needs no transposed copy.
        gradients, images = (
            rows[:whole].view(-1, _ROWS_IN_AN_IMAGE, 1, rows.shape[1]).permute(0, 3, 1, 2)
            for rows in (left, right)
        )
        total += conv2d_weight(images, (*total.shape, 1, 1), gradients)[:, :, 0, 0]  # type: ignore[no-untyped-call]
    return total if whole == len(left) else total.addmm_(left[whole:].T, right[whole:])


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`."""
    return add_outer_sum(left.new_zeros(left.shape[1], right.shape[1]), left, right)


def allocate(like: Tensor, length: int | None = None) -> Tensor:
    """As `empty_like`, but contiguous. NumPy asks for huge pages, which fill many times faster."""
    shape = like.shape if length is None else (length, *like.shape[1:])
    if not like.is_cpu or math.prod(shape) <= _CPU_TILE:
        return like.new_empty(shape)
    size = math.prod(shape) * like.element_size()
    room = np.empty(size + _CACHE_LINE, np.uint8)
    aligned = room[-room.ctypes.data % _CACHE_LINE :][:size]
    return torch.from_numpy(aligned).view(like.dtype).view(shape)


def squared_norms(x: Tensor) -> Tensor:
    """The sum of squares along the last axis."""
    norms: Tensor = torch.linalg.vector_norm(x, dim=-1)
    return norms.square()


def powers_of(x: Tensor) -> Tensor:
    """`[x * x, x]`, (n, 2D), in which a diagonal Gaussian's log-density and statistics are linear."""
    if x.requires_grad:
        return torch.cat([x * x, x], 1)
    powers = x.new_empty(len(x), 2, x.shape[1])
    torch.mul(x, x, out=powers[:, 0])
    powers[:, 1] = x
    return powers.flatten(1)


def squared_distances(x: Tensor, centres: Tensor) -> Tensor:
    """Euclidean, (n, K). Accurate only for rows near the origin, so centre them first."""
    distances = linear(x, -2 * centres, squared_norms(centres))
    return distances.add_(squared_norms(x)[:, None]).clamp_min_(0)


def cholesky(matrices: Tensor) -> Tensor:
    """Lower factors of (K, D, D). A matrix that rounding left indefinite gets a larger diagonal, alone."""
    factors: Tensor
    factors, failures = torch.linalg.cholesky_ex(matrices)
    limits = torch.finfo(matrices.dtype)
    jitter = 10 * limits.eps
    while len(failed := failures.nonzero()[:, 0]):
        if jitter > 1e6:
            raise FloatingPointError("a covariance matrix holds values that are not finite")
        repaired = matrices[failed]
        diagonal = repaired.diagonal(dim1=1, dim2=2)
        size = diagonal.abs()
        diagonal += jitter * (size + jitter * size.amax(1, keepdim=True) + limits.tiny**0.5)
        factors[failed], failures[failed] = torch.linalg.cholesky_ex(repaired)
        jitter *= 10
    return factors


def invert_lower(factors: Tensor, out: Tensor | None = None) -> Tensor:
    """Inverses of lower-triangular (K, D, D). By halves, since products are far faster than solves."""
    size = factors.shape[-1]
    out = factors.new_empty(factors.shape) if out is None else out
    if size <= 48 or not factors.is_cpu:
        identity = torch.eye(size, dtype=factors.dtype, device=factors.device)
        return out.copy_(torch.linalg.solve_triangular(factors, identity, upper=False))
    a, b = slice(size // 2), slice(size // 2, size)
    top, bottom = invert_lower(factors[:, a, a], out[:, a, a]), invert_lower(factors[:, b, b], out[:, b, b])
    out[:, a, b] = 0
    torch.neg(bottom @ (factors[:, b, a] @ top), out=out[:, b, a])
    return out
