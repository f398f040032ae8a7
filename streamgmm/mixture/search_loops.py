"""The compiled loops behind searches among rounded rows."""

import numpy as np

from streamgmm.mixture.compiling import compiled
from streamgmm.mixture.rounding import Array


@compiled
def to_offsets(products: Array, row_steps: Array, steps: Array, squares: Array) -> None:
    """Overwrite the int32 products (n, K) with the bits of `squares - 2 * x @ centres.T` as float32."""
    for i in range(len(products)):
        scale = np.float32(-2) * row_steps[i]
        for k in range(len(steps)):
            offset = np.float32(products[i, k]) * scale * steps[k] + squares[k]
            products[i, k] = np.float32(offset).view(np.int32)
