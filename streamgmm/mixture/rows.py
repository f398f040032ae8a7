"""Users' rows, brought to the device a block at a time and into units that float32 can square."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from streamgmm.errors import InputError
from streamgmm.mixture.linalg import even_spans, spans
from streamgmm.mixture.shard import Shard
from streamgmm.mixture.transfer import upload
from streamgmm.options import MAX_FEATURES

Array = NDArray[Any] | Tensor

DTYPES = {"float32": torch.float32, "float64": torch.float64}
_FARTHEST = {torch.float32: 1e8, torch.float64: 1e60}  # in the frame's units; sums of squares stay finite
_CPU_BLOCK = 6 << 20  # values; under the 32 MB from which glibc maps fresh pages for every allocation
_MAX_CPU_BLOCK_ROWS = 1 << 15  # so that their responsibilities stay in the cache
_GPU_BLOCK = 1 << 27
_CPU_RESIDENT_BYTES = 128 << 20


def resolve_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, but is {device!r}")
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no {chosen}: torch sees {torch.cuda.device_count()} GPUs; use cpu")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def to_tensor(x: Array, device: torch.device) -> Tensor:
    """As float32 or float64, whichever loses nothing. May share memory with `x`, so never write to it."""
    if isinstance(x, Tensor):
        exact_in_float32 = x.is_floating_point() and x.element_size() <= 4
        return (
            upload(x.detach(), device).to(torch.float32 if exact_in_float32 else torch.float64).contiguous()
        )
    array = np.ascontiguousarray(x, np.float32 if np.can_cast(x.dtype, np.float32) else np.float64)
    if array.flags.writeable:
        return upload(torch.from_numpy(array), device)
    with warnings.catch_warnings(action="ignore"):  # that the array is read-only
        return upload(torch.from_numpy(array), device)


def require_matrix(x: Array) -> None:
    if x.ndim != 2 or not x.shape[1]:
        raise InputError(
            f"expected rows of numbers, with the shape (rows, dimensions), but got {tuple(x.shape)}"
        )
    if x.is_complex() if isinstance(x, Tensor) else x.dtype.kind not in "biuf":
        raise InputError(f"expected real numbers, but got {x.dtype}")
    if x.shape[1] > MAX_FEATURES:
        raise InputError(f"rows have {x.shape[1]} dimensions, and the limit is {MAX_FEATURES}")


def to_weights(sample_weight: Array | None, rows: int) -> Tensor | None:
    """Checked, as float64 on the CPU."""
    if sample_weight is None:
        return None
    weight = to_tensor(sample_weight, torch.device("cpu")).double()
    if weight.shape != (rows,):
        raise InputError(f"sample_weight has the shape {tuple(weight.shape)}, but there are {rows} rows")
    if not (weight.isfinite() & (weight >= 0)).all():
        raise InputError("every sample_weight must be finite, and 0 or more")
    return weight


def all_weights(shard: Shard, sample_weight: Array | None) -> Tensor | None:
    """As `to_weights`, for the rows of all ranks. Those of a rank that gives none weigh 1."""
    own = to_weights(sample_weight, len(shard.x))
    if not any(shard.ranks.gather(own is not None)):
        return None
    return shard.join(torch.ones(len(shard.x), dtype=torch.float64, device="cpu") if own is None else own)


def finite_rows(x: Tensor) -> Tensor:
    """A mask (n,)."""
    if math.isfinite(x.sum().item()):  # one quick pass settles it, unless the sum has overflowed
        return x.new_ones(len(x), dtype=torch.bool)
    return x.isfinite().all(1)


def require_finite(x: Tensor, positions: Tensor | range) -> None:
    if not (finite := finite_rows(x)).all():
        row = int(positions[int((~finite).nonzero()[0])])
        raise InputError(f"row {row} holds NaN or infinity; remove or repair such rows first")


@cache
def _multipliers(count: int, device: torch.device) -> Tensor:
    odd = np.random.PCG64(0).random_raw(count) | np.uint64(1)  # this raw stream is the same in every NumPy
    return torch.from_numpy(odd.view(np.int64)).to(device)


def fingerprints(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A 64-bit hash (n,) of each row's values, as `dtype` if that is given."""
    hashes = torch.empty(len(x), dtype=torch.int64, device=x.device)
    for rows in spans(len(x), (1 << 17 if x.is_cpu else _GPU_BLOCK) // x.shape[1]):
        words = (x[rows].to(dtype or x.dtype) + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
        multipliers = _multipliers(words.shape[1], x.device)
        if x.is_cpu:  # twice as fast
            np.einsum("ij,j->i", words.numpy(), multipliers.numpy(), out=hashes.numpy()[rows])
        else:
            hashes[rows] = words.long().mul_(multipliers).sum(1)
    return hashes


def rounded_fingerprints(x: Tensor, scale: float) -> Tensor:
    """Of the rows times the scale, rounded to whole numbers."""
    if not x.is_cpu or x.dtype != torch.float32:
        return fingerprints((x * scale).round_())
    from streamgmm.mixture.loops import hash_rounded

    hashes = np.empty(len(x), np.int64)
    hash_rounded(
        x.contiguous().numpy(), np.float32(scale), _multipliers(x.shape[1], x.device).numpy(), hashes
    )
    return torch.from_numpy(hashes)


def _unit_length(x: Tensor) -> Tensor:
    tiny = torch.finfo(x.dtype).tiny
    x = x / x.abs().amax(1, keepdim=True).clamp_min(tiny)
    return torch.nn.functional.normalize(x, dim=1)


@dataclass(frozen=True, eq=False)
class Frame:
    """The units that the mixture works in: `(x - centre) / scale`, after L2 normalisation if asked for."""

    centre: Tensor  # (D,), float64
    scale: float
    normalize: bool
    precision: str

    @classmethod
    def around(cls, sample: Tensor, normalize: bool, precision: str) -> Self:
        """From medians, which a few wild rows cannot move."""
        sample = (_unit_length(sample) if normalize else sample).double()
        centre = sample.median(0).values
        extent = (sample / 2 - centre / 2).abs().amax(1)
        candidates = (float(extent.median()), float(extent.max()), float(centre.abs().max()), 1.0)
        typical = next(size for size in candidates if size > 0)
        # A power of two divides without rounding.
        return cls(centre, 2.0 ** min(max(round(math.log2(typical)), -1000), 1000), normalize, precision)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def log_volume(self) -> float:
        """Subtract this from a log-density in the frame to get one in the user's units."""
        return len(self.centre) * math.log(self.scale)

    def transform(self, x: Tensor) -> Tensor:
        """Finite rows in the frame's units, as a new tensor."""
        if self.normalize:
            x = _unit_length(x.to(torch.promote_types(x.dtype, self.dtype)))
        return self.transform_points(x)

    def transform_points(self, x: Tensor) -> Tensor:
        """Points, such as means, in the frame's units. They are not normalised."""
        if self.dtype == torch.float64 or not 1e-30 < self.scale < 1e30:
            x = x.double()
        farthest = _FARTHEST[self.dtype]
        return (x - self.centre.to(x.dtype)).mul_(1 / self.scale).clamp_(-farthest, farthest).to(self.dtype)

    def lengths(self, points: Tensor) -> Tensor:
        """The distances of points from the user's origin, in the frame's units."""
        norms: Tensor = torch.linalg.vector_norm(self._from_origin(points), dim=1)
        return norms

    def log_norms(self, points: Tensor) -> Tensor:
        """The logarithm of the length that points have in the user's units, less that of `scale`."""
        return self.lengths(points).clamp_(1e-30, 1e30).log_()

    def polar(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The `lengths` (n,) of points, and the unit vectors (n, D) from the user's origin towards them."""
        vectors = self._from_origin(points)
        lengths = torch.linalg.vector_norm(vectors, dim=1)
        return lengths, vectors.div_(lengths.clamp_min(1e-30)[:, None])

    def _from_origin(self, points: Tensor) -> Tensor:
        return points + (self.centre / self.scale).to(points.dtype)

    def inverse_transform(self, points: Tensor) -> Tensor:
        """Points of the frame in the user's units, as float64."""
        return points.double() * self.scale + self.centre


class Rows:
    """The input of a fit: an array (N, D) that is read in blocks, as often as needed.

    Its length and total weight are those of all ranks. `x`, `weight` and the blocks are this rank's.
    """

    def __init__(self, shard: Shard, weight: Tensor | None, frame: Frame) -> None:
        self.shard, self.x, self.frame, self.device = shard, shard.x, frame, frame.centre.device
        self.weight = None if weight is None else weight[shard.place].to(self.device, frame.dtype)
        self.total_weight = float(shard.total if weight is None else weight.double().sum())
        self._checked = False
        self._resident: list[Tensor] = []

    def __len__(self) -> int:
        return self.shard.total

    def reweigh(self, shares: Tensor) -> None:
        """Multiply the weights of this rank's rows by `shares` (n,), in place. All ranks call it together."""
        if any(self.shard.ranks.gather(bool((shares < 1).any()))):
            self.weight = shares if self.weight is None else self.weight * shares
            self.total_weight = sum(self.shard.ranks.gather(float(self.weight.double().sum())))

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Each block's place and its rows in the frame. They are kept for the next pass if they fit."""
        places = list(even_spans(len(self.x), self._block_rows()))
        if self._resident:
            yield from zip(places, self._resident, strict=True)
            return
        keep, kept = self._fits_on_device(), []
        for place in places:
            raw = to_tensor(self.x[place], self.device)
            if not self._checked:
                require_finite(raw, range(self.shard.place.start, len(self))[place])
            block = self.frame.transform(raw)
            if keep:
                kept.append(block)
            yield place, block
        self._checked, self._resident = True, kept

    def _block_rows(self) -> int:
        if self.device.type != "cpu":
            return max(_GPU_BLOCK // self.x.shape[1], 4096)
        return min(max(_CPU_BLOCK // self.x.shape[1], 4096), _MAX_CPU_BLOCK_ROWS)

    def _fits_on_device(self) -> bool:
        room = (
            _CPU_RESIDENT_BYTES if self.device.type == "cpu" else torch.cuda.mem_get_info(self.device)[0] // 2
        )
        return len(self.x) * int(self.x.shape[1]) * self.frame.dtype.itemsize <= room
