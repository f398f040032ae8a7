"""Searches along the rows of a matrix. On a CPU, NumPy's are many times as fast as torch's."""

import numpy as np
import torch
from torch import Tensor


def positions_at_most(values: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and columns, in row order, at which (n, K) is at most each row's limit (n, 1)."""
    if values.is_cpu:
        positions = torch.from_numpy(np.flatnonzero(values.numpy() <= limits.numpy()))
    else:
        positions = (values <= limits).flatten().nonzero()[:, 0]
    rows = positions // values.shape[1]
    return rows, positions.sub_(rows, alpha=values.shape[1])


def smallest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` smallest values of each row and their columns, in no order."""
    if not values.is_cpu:
        return values.topk(count, largest=False, sorted=False)
    columns = torch.from_numpy(values.numpy().argpartition(count - 1, axis=1)[:, :count])
    return values.gather(1, columns), columns


def row_argmin(values: Tensor) -> Tensor:
    """The column of each row's least value."""
    return torch.from_numpy(values.numpy().argmin(1)) if values.is_cpu else values.argmin(1)
