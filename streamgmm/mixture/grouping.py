"""Pairs of a row and a cluster, regrouped so that each cluster's pairs can share a matrix product.

`in_groups` and `in_tiles` take each pair's cluster, and give positions of pairs, at most `most` at a time.
"""

import platform
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from streamgmm.mixture.linalg import spans

_MAX_TILE_HEIGHT = 2048
_ITEMS_FOR_A_THREAD = 4096  # rows or pairs, at least, to pay for starting it
_JOBS_FOR_A_LOOP = ((4096, 1 << 28), (256, 1 << 33))
"""Rows and products, either pair at least. A smaller fit takes far less time than compiling the loops."""
# Apple's processors multiply matrices in a unit of their own, which only torch reaches.
_LOOPS_ARE_FASTER = (sys.platform, platform.machine()) != ("darwin", "arm64")

Ints = NDArray[np.int64]
_Part = TypeVar("_Part")
_Result = TypeVar("_Result")


def _order(cluster: Ints) -> Ints:
    keys = cluster.astype(np.min_scalar_type(cluster.max(initial=0)))  # NumPy sorts up to 16 bits by radix
    return keys.argsort(kind="stable")


def by_cluster(cluster: Ints, loop: Callable[[Ints], None]) -> None:
    """Run a compiled loop on the pairs' positions, sorted by cluster. Each cluster is left to one thread."""
    order = _order(cluster)
    if (threads := _threads(len(order))) == 1:
        return loop(order)
    ordered = cluster[order]
    cuts = ordered.searchsorted(ordered[np.arange(1, threads) * len(order) // threads])
    _in_threads(loop, np.split(order, cuts))
    return None


def by_rows(count: int, loop: Callable[[slice], _Result], rows_each: int = 1) -> list[_Result]:
    """Run a compiled loop on a span of the rows in each thread, or of items that cost as much as several."""
    return _in_threads(loop, list(spans(count, -(-count // _threads(count * rows_each)))))


def _threads(items: int) -> int:
    return max(min(torch.get_num_threads(), items // _ITEMS_FOR_A_THREAD), 1)


def _in_threads(loop: Callable[[_Part], _Result], parts: list[_Part]) -> list[_Result]:
    if len(parts) == 1:
        return [loop(parts[0])]
    with ThreadPoolExecutor(len(parts) - 1) as pool:  # one that lasted would not survive a fork
        others = pool.map(loop, parts[1:])
        return [loop(parts[0]), *others]


def worth_a_loop(x: Tensor, products: int, rows: int | None = None) -> bool:
    """Whether a compiled loop can take rows like these, and so many, by default all, pay for loading it."""
    large = any((rows or len(x)) >= least and products >= work for least, work in _JOBS_FOR_A_LOOP)
    return large and _LOOPS_ARE_FASTER and x.is_cpu and x.dtype == torch.float32 and not x.requires_grad


def arrays(*tensors: Tensor) -> tuple[NDArray[Any], ...]:
    """For a compiled loop to read."""
    return tuple(tensor.contiguous().numpy() for tensor in tensors)


def sorted_pairs(cluster: Tensor, clusters: int = 0) -> tuple[Tensor, Tensor]:
    """The stable order of the pairs by cluster, and how many each cluster has."""
    sizes = torch.bincount(cluster, minlength=clusters)
    if not cluster.is_cpu:
        return cluster.int().argsort(stable=True), sizes
    return torch.from_numpy(_order(cluster.numpy())), sizes


def in_groups(cluster: Tensor, most: int) -> Iterator[tuple[int, Tensor]]:
    """For a loop of large products: a cluster and the positions (m,) of its pairs."""
    order, sizes = sorted_pairs(cluster)
    for k, positions in enumerate(torch.split(order, sizes.tolist())):
        for some in spans(len(positions), most):
            yield k, positions[some]


def in_tiles(cluster: Tensor, most: int, least_height: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
    """For batches of small products: clusters (B,) and positions (B, m), padded with one past the last."""
    if not len(cluster):
        return
    order, sizes = sorted_pairs(cluster)
    typical = len(cluster) // int(sizes.count_nonzero())
    height = min(1 << max(typical // 4, min(typical, least_height) - 1).bit_length(), _MAX_TILE_HEIGHT)
    tile_counts = (sizes + height - 1) // height
    owners, padding = torch.repeat_interleave(tile_counts), tile_counts * height - sizes
    starts = torch.arange(len(owners), device=owners.device) * height - (padding.cumsum(0) - padding)[owners]
    ends, steps = sizes.cumsum(0)[owners], torch.arange(height, device=owners.device)
    for some in spans(len(owners), most // height):
        places = starts[some, None] + steps
        positions = order.take(places.clamp_max(len(order) - 1))
        yield owners[some], positions.masked_fill_(places >= ends[some, None], len(order))


def padded(values: Tensor) -> Tensor:
    """The pairs' values, with a zero for the padding of tiles."""
    return torch.nn.functional.pad(values, (0, 1))


def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]` for rows (B, m), several times as fast."""
    return x.index_select(0, rows.flatten()).view(*rows.shape, -1)
