"""Rows of the stream, together with what the model made of each when it arrived."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from streamgmm.limits import clip_text
from streamgmm.mixture.rows import Array, to_weights
from streamgmm.mixture.statistics import Responsibilities

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Objects = NDArray[np.object_]
Records = NDArray[Any]
"""A structured array: selecting or joining entries keeps all of their fields in step."""

META = np.dtype(
    [
        ("row", np.int64),  # `rows_seen`, with this one
        ("clock", np.int64),  # the model's clock, with this one
        ("fingerprint", np.int64),
        ("cluster", np.int64),  # a position in the mixture, not an ID
        ("slot", np.int64),  # in the memory, or -1
        ("explained_since", np.int64),  # `born_at` of a young cluster but for which it is an outlier, or 0
        ("cluster_id", np.int64),  # as in its record
        ("segment", np.int64),  # a position among the detectors' segments, or 0
        ("time", np.float64),  # its own, or NaN
        ("distance", np.float64),  # squared Mahalanobis, to that cluster
        ("z_score", np.float64),  # that distance, standardised
        ("p_value", np.float64),
        ("log_norm", np.float64),
        ("bad", np.bool_),  # unreadable or not finite: the scores have no meaning
        ("fresh", np.bool_),  # good, no repeat of a recent row, and in no incident that stops learning
        ("odd_norm", np.bool_),
        ("foreign", np.bool_),  # it strays along a direction that the embedder never uses
        ("troubled", np.bool_),  # its segment had too many outliers at the time
        ("trials", np.uint8),  # this and the next: a bit for each test in detectors/rates.py
        ("hits", np.uint8),
    ],
    align=True,
)


class Indexed(Protocol):
    """Ids or texts of rows, by position."""

    def __getitem__(self, position: int, /) -> Any: ...


def joined(tables: Sequence[Records]) -> Records:
    """As `np.concatenate`, which would copy one field at a time."""
    whole = np.dtype((np.void, tables[0].itemsize))
    return np.concatenate([table.view(whole) for table in tables]).view(tables[0].dtype)


def objects(values: Sequence[Any] | None, count: int) -> Objects:
    """The values as they are, in an array that can be indexed like the rows."""
    return np.full(count, None) if values is None else np.fromiter(values, object, count)


def clipped(texts: Sequence[str | None] | None, count: int) -> Objects:
    """As `objects`, with what is kept of each text."""
    return objects(None if texts is None else list(map(clip_text, texts)), count)


def on_device(values: NDArray[Any], like: Tensor) -> Tensor:
    """On the device of `like`, and in its type if they are floats."""
    tensor = torch.from_numpy(np.array(values))
    return tensor.to(like) if tensor.is_floating_point() else tensor.to(like.device)


def on_host(values: Tensor) -> NDArray[Any]:
    """As NumPy values, with floats as float64."""
    array = values.cpu().numpy()
    return array.astype(np.float64) if values.is_floating_point() else array


def row_weights(sample_weight: Array | None, count: int) -> Floats:
    """A checked copy, or ones."""
    weight = to_weights(sample_weight, count)
    return np.ones(count) if weight is None else on_host(weight)


def plain_id(row_id: Any) -> str | int | float:
    """An id that JSON can hold, whatever the caller used."""
    value = row_id.item() if isinstance(row_id, np.generic | Tensor) else row_id
    return value if isinstance(value, str | int | float) else str(value)


@dataclass(frozen=True, eq=False)
class Block:
    x: Tensor  # (n, D), in the frame
    meta: Annotated[Records, META]
    ids: Objects
    texts: Objects
    resp: Responsibilities | None = None

    def __len__(self) -> int:
        return len(self.meta)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Block":
        """Some of the rows, without their responsibilities. A slice gives views, and an array copies."""
        if isinstance(which, slice):
            return Block(self.x[which], self.meta[which], self.ids[which], self.texts[which])
        at = which.nonzero()[0] if which.dtype == bool else which
        x = self.x.index_select(0, on_device(at, self.x))
        return Block(x, self.meta.take(at), self.ids[at], self.texts[at])

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Self:
        if len(blocks) == 1:
            return blocks[0]
        starts = np.cumsum([0, *map(len, blocks)]).tolist()
        resp = [
            replace(block.resp, row=block.resp.row + start)
            for block, start in zip(blocks, starts, strict=False)
            if block.resp is not None
        ]
        return cls(
            torch.cat([block.x for block in blocks]),
            joined([block.meta for block in blocks]),
            np.concatenate([block.ids for block in blocks]),
            np.concatenate([block.texts for block in blocks]),
            Responsibilities.join(resp) if resp else None,
        )
