"""An affine map for each cluster, of whose images only the lengths are wanted."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from streamgmm.mixture.grouping import (
    arrays,
    by_cluster,
    by_rows,
    gather_rows,
    in_groups,
    in_tiles,
    padded,
    worth_a_loop,
)
from streamgmm.mixture.linalg import cholesky, invert_lower, linear, packed, spans, squared_norms, tile_size
from streamgmm.mixture.rounding import Array

_ROWS_IN_A_TILE = 1024  # enough to pay for oneDNN's repacking of a band
_WIDTH_STEP = 16
_TILES_TO_PACK_FOR = 3
_MAX_PACKED_VALUES = 1 << 23  # as packing makes a copy
_PAIRS_FOR_A_MAP = 16  # on average, at least, or most lanes of a compiled loop would be empty
_MIN_ROUNDED_FEATURES = 64  # with fewer, a pass in int16 saves less than rounding the rows costs
_LARGE_MAP = 1 << 15  # values; from here on, a product for each cluster is worth the cost of its call


def whiten(covariances: Tensor, out: Tensor, in_all: int) -> None:
    """Write the inverses of the lower Cholesky factors (K, D, D), which are some of so many `in_all`."""
    features = covariances.shape[1]
    if worth_a_loop(covariances, in_all * features**3, rows=in_all * features):
        from streamgmm.mixture.full_loops import factorise

        matrices, inverses = arrays(covariances, out)
        if all(by_rows(len(out), lambda some: factorise(matrices[some], inverses[some]), 4 * features)):
            return
    invert_lower(cholesky(covariances), out=out)


class AffineMaps:
    """`x -> maps[k] @ (x - centres[k])`, for maps (K, m, D) and centres (K, D).

    For all pairs of rows and clusters, the maps are applied in bands: a few of the m coordinates, of all
    clusters at once. A band's images fit in the cache, and a band of triangular maps skips its zeros.
    """

    def __init__(self, maps: Tensor, centres: Tensor, *, triangular: bool = False) -> None:
        self.maps, self._triangular = maps, triangular
        self.shifts = -(centres[:, None] @ maps.mT)[:, 0]  # (K, m): the images of zero

    def squared_norms(self, x: Tensor) -> Tensor:
        """(n, K), for rows (n, D). Differentiable in `x`."""
        if self._suits_loops(x, len(x) * len(self.maps)):
            return self._compiled_norms(x)
        norms, tiles, bands = x.new_empty(len(x), len(self.maps)), list(self.tiles(x)), self._bands
        if len(tiles) >= _TILES_TO_PACK_FOR and self.maps.numel() <= _MAX_PACKED_VALUES:
            bands = [(packed(weight, x[tiles[0]]), bias) for weight, bias in bands]
        for rows in tiles:
            norms[rows] = self.sum_of_squares(_images(x[rows], bands))
        return norms

    def squared_norms_at(self, x: Tensor, row: Tensor, cluster: Tensor) -> Tensor:
        """`squared_norms(x)[row, cluster]`, at a cost that follows the number of pairs."""
        if self._suits_loops(x, len(row)) and len(row) >= _PAIRS_FOR_A_MAP * len(self.maps):
            return self._compiled_norms_at(x, row, cluster)
        norms, row, most = x.new_empty(len(row) + 1), padded(row), tile_size(x) // x.shape[1]
        if self.maps[0].numel() >= _LARGE_MAP:
            for k, pairs in in_groups(cluster, max(most, _ROWS_IN_A_TILE)):
                images = linear(x.index_select(0, row.take(pairs)), self.maps[k], self.shifts[k])
                norms[pairs] = squared_norms(images)
        else:
            height = self.maps.shape[1]  # lower tiles would copy more of the maps than of the rows
            for owners, pairs in in_tiles(cluster, most // 2, height):
                maps, shifts = self.maps.index_select(0, owners), self.shifts[owners, None]
                norms[pairs] = squared_norms(shifts.baddbmm(gather_rows(x, row.take(pairs)), maps.mT))
        return norms[:-1]

    def relevant_norms(self, x: Tensor, normaliser: Tensor, margin: float) -> Tensor:
        """As `squared_norms`, but may be infinite where `norm + normaliser` is `margin` above the least."""
        if self.maps.shape[1] < _MIN_ROUNDED_FEATURES or not self._suits_loops(x, len(x) * len(self.maps)):
            return self.squared_norms(x)
        from streamgmm.mixture.full_loops import all_norms, relevant_norms
        from streamgmm.mixture.simd import HAS_FAST_PAIRS

        if not HAS_FAST_PAIRS:
            return self.squared_norms(x)
        norms, rounded = x.new_full((len(x), len(self.maps)), torch.inf), self._rounded
        rows, maps, shifts, costs, out = arrays(x, self.maps, self.shifts, normaliser, norms)

        def loop(some: slice) -> None:
            done = relevant_norms(rows[some], maps, shifts, rounded, costs, margin, out[some])
            all_norms(rows[some][done:], maps, shifts, out[some][done:])

        by_rows(len(x), loop)
        return norms

    @cached_property
    def _rounded(self) -> tuple[Array, Array]:
        """The maps as pairs of int16 (K, m, D / 2), and the step (K,) of each."""
        from streamgmm.mixture.full_loops import LARGEST_SHORT

        steps = squared_norms(self.maps).amax(1).sqrt_() / LARGEST_SHORT
        whole = (self.maps / steps[:, None, None]).round_().short()
        pairs = torch.nn.functional.pad(whole, (0, whole.shape[2] % 2)).contiguous().view(torch.int32)
        return pairs.numpy(), steps.numpy()

    def _suits_loops(self, x: Tensor, pairs: int) -> bool:
        return self._triangular and worth_a_loop(x, pairs * self.maps[0].numel())

    def _compiled_norms(self, x: Tensor) -> Tensor:
        from streamgmm.mixture.full_loops import all_norms

        norms = x.new_empty(len(x), len(self.maps))
        rows, maps, shifts, out = arrays(x, self.maps, self.shifts, norms)
        by_rows(len(x), lambda some: all_norms(rows[some], maps, shifts, out[some]))
        return norms

    def _compiled_norms_at(self, x: Tensor, row: Tensor, cluster: Tensor) -> Tensor:
        from streamgmm.mixture.full_loops import pair_norms

        norms = x.new_empty(len(row))
        given = arrays(row, cluster, x, self.maps, self.shifts, norms)
        by_cluster(cluster.numpy(), lambda order: pair_norms(order, *given))
        return norms

    def tiles(self, x: Tensor) -> Iterable[slice]:
        """Runs of rows whose images under one band make a tile."""
        columns = self._band_height * len(self.maps)
        steps = max(tile_size(x) // (2 * max(columns, x.shape[1]) * _ROWS_IN_A_TILE), 1)
        return spans(len(x), steps * _ROWS_IN_A_TILE)

    def banded(self, values: Tensor) -> list[Tensor]:
        """Values (K, m, ...) of each coordinate, as (height x K, ...) for each band."""
        return [band.transpose(0, 1).flatten(0, 1) for band in torch.split(values, self._band_height, 1)]

    def sum_of_squares(self, images: Iterable[Tensor]) -> Tensor:
        """(n, K), of the images (n, height x K) of each band in turn."""
        images = iter(images)
        total = next(images).square_()
        for image in images:
            total[:, : image.shape[1]].addcmul_(image, image)  # the last band may be lower
        return total.view(len(total), -1, len(self.maps)).sum(1)

    @cached_property
    def _band_height(self) -> int:
        clusters, height, _ = self.maps.shape
        wanted = 1 << ((tile_size(self.maps) // (2 * _ROWS_IN_A_TILE) - 1) // clusters).bit_length()
        return min(wanted, height, max(height // 4, 32) if self._triangular else height)

    @cached_property
    def _bands(self) -> list[tuple[Tensor, Tensor]]:
        weights = []
        for band in spans(self.maps.shape[1], self._band_height):
            width = band.stop + -band.stop % _WIDTH_STEP if self._triangular else None
            weights += self.banded(self.maps[:, band, :width])
        return list(zip(weights, self.banded(self.shifts), strict=True))


def _images(x: Tensor, bands: list[tuple[Tensor, Tensor]]) -> Iterable[Tensor]:
    prefix = x[:, :0]
    for weight, bias in bands:
        if prefix.shape[1] != weight.shape[1]:
            prefix = x[:, : weight.shape[1]].contiguous()
        yield linear(prefix, weight, bias)
