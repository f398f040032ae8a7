"""Searches along the rows of a matrix. On a CPU, NumPy's are many times as fast as torch's."""

import numpy as np
import torch
from torch import Tensor

_BLOCK = 128  # columns


def positions_at_most(values: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and columns, in row order, at which (n, K) is at most each row's limit (n, 1)."""
    if values.is_cpu:
        positions = torch.from_numpy(np.flatnonzero(values.numpy() <= limits.numpy()))
    else:
        positions = (values <= limits).flatten().nonzero()[:, 0]
    rows = positions // values.shape[1]
    return rows, positions.sub_(rows, alpha=values.shape[1])


def counts_below(values: Tensor, limits: Tensor) -> Tensor:
    """How many (n,) of each row's values are under its limit (n, 1)."""
    if not values.is_cpu:
        return (values < limits).sum(1)
    return torch.from_numpy(np.array([np.count_nonzero(row) for row in values.numpy() < limits.numpy()]))


def smallest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The few smallest values of each row and their columns, in order. Consumes `values`."""
    if not values.is_cpu:
        return values.topk(count, largest=False)
    if count > 1 and values.shape[1] > 4 * count * _BLOCK:
        shortlist = _columns_of_least_blocks(values, count)
        least, places = _smallest_by_passes(values.gather(1, shortlist), count)
        return least, shortlist.gather(1, places)
    return _smallest_by_passes(values, count)


def _columns_of_least_blocks(values: Tensor, count: int) -> Tensor:
    """A row's few smallest values lie in as many blocks with the least minima, or after the last block."""
    whole = values.shape[1] // _BLOCK * _BLOCK
    minima = values.unfold(1, _BLOCK, _BLOCK).amin(2)
    blocks = minima.topk(count, largest=False)[1].sort()[0]
    columns = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    return torch.cat([columns, torch.arange(whole, values.shape[1]).expand(len(values), -1)], 1)


def _smallest_by_passes(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    least, columns = [], []
    for _ in range(count):  # a vectorised pass for each is faster than one partition
        columns.append(column := row_argmin(values)[:, None])
        least.append(values.gather(1, column))
        values.scatter_(1, column, torch.inf)
    return torch.cat(least, 1), torch.cat(columns, 1)


def row_argmin(values: Tensor) -> Tensor:
    """The column of each row's least value."""
    return torch.from_numpy(values.numpy().argmin(1)) if values.is_cpu else values.argmin(1)
