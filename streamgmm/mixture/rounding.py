"""Products of rows that are rounded to bytes, which some processors multiply four times as fast as floats."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from streamgmm.mixture.linalg import linear
from streamgmm.mixture.table import Table
from streamgmm.mixture.torch_internals import has_fast_int8, int8_linear

Array = NDArray[Any]

RELATIVE_ERROR = 0.005
"""Of a squared distance from rounded rows, as a share of their squared lengths. It is seldom larger."""

_MIN_ROWS, _MIN_FEATURES = 4096, 128  # to pay for the rounding, and for importing Numba


def in_bytes(x: Array) -> tuple[Tensor, Array, Array]:
    """Whole numbers (n, D) in the type that multiplies fastest, each row's step, and its squared length."""
    from streamgmm.mixture.loops import to_bytes

    whole, (steps, squares) = np.empty(x.shape, np.int8), np.empty((2, len(x)), np.float32)
    to_bytes(x, whole, steps, squares)
    return torch.from_numpy(whole if has_fast_int8() else whole.astype(np.float32)), steps, squares


def whole_products(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` of two results of `in_bytes`, as int32. It is exact, so the same on every processor."""
    return (int8_linear if has_fast_int8() else linear)(x, weight).int().contiguous()


@dataclass(frozen=True, eq=False)
class Rounded(Table):
    """Rows that are rounded once, for many searches."""

    whole: Tensor  # (n, D)
    steps: Tensor  # (n,)
    squares: Tensor  # (n,): their squared lengths before rounding

    @classmethod
    def of(cls, x: "Points") -> "Rounded":
        if isinstance(x, Rounded):
            return x
        whole, steps, squares = in_bytes(x.contiguous().numpy())
        return cls(whole, torch.from_numpy(steps), torch.from_numpy(squares))

    def offsets(self, centres: "Rounded") -> Tensor:
        """The squared distances (n, K), less these rows' squared lengths."""
        from streamgmm.mixture.loops import to_offsets

        products = whole_products(self.whole, centres.whole)
        to_offsets(products.numpy(), self.steps.numpy(), centres.steps.numpy(), centres.squares.numpy())
        return products.view(torch.float32)


Points = Tensor | Rounded


def rounded_if_faster(x: Tensor) -> Points:
    """For searches among these rows in which `RELATIVE_ERROR` does no harm."""
    large = len(x) >= _MIN_ROWS and x.shape[1] >= _MIN_FEATURES
    return Rounded.of(x) if large and x.is_cpu and x.dtype == torch.float32 and has_fast_int8() else x
