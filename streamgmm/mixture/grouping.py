"""Pairs of a row and a cluster, regrouped so that each cluster's pairs can share a matrix product.

Both functions take each pair's cluster, and give the positions of pairs, at most `most` at a time.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from streamgmm.mixture.linalg import spans

_MAX_TILE_HEIGHT = 2048


def in_groups(cluster: Tensor, most: int) -> Iterator[tuple[int, Tensor]]:
    """For a loop of large products: a cluster and the positions (m,) of its pairs."""
    order, sizes = cluster.int().argsort(stable=True), torch.bincount(cluster).tolist()
    for k, positions in enumerate(torch.split(order, sizes)):
        for some in spans(len(positions), most):
            yield k, positions[some]


def in_tiles(cluster: Tensor, most: int, least_height: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
    """For batches of small products: clusters (B,) and positions (B, m), padded with one past the last."""
    if not len(cluster):
        return
    order, sizes = cluster.int().argsort(stable=True), torch.bincount(cluster)
    typical = len(cluster) // int(sizes.count_nonzero())
    height = min(1 << max(typical // 4, min(typical, least_height) - 1).bit_length(), _MAX_TILE_HEIGHT)
    tile_counts = (sizes + height - 1) // height
    owners, padding = torch.repeat_interleave(tile_counts), tile_counts * height - sizes
    slots = torch.arange(len(order), device=order.device)
    slots += (padding.cumsum(0) - padding).repeat_interleave(sizes, output_size=len(order))
    positions = order.new_full((len(owners) * height,), len(order)).index_copy_(0, slots, order)
    for some in spans(len(owners), most // height):
        yield owners[some], positions.view(-1, height)[some]


def padded(values: Tensor) -> Tensor:
    """The pairs' values, with a zero for the padding of tiles."""
    return torch.nn.functional.pad(values, (0, 1))


def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]` for rows (B, m), several times as fast."""
    return x.index_select(0, rows.flatten()).view(*rows.shape, -1)
