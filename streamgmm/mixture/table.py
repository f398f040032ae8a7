"""Immutable records whose tensors all have one entry for each item along their first axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from streamgmm.mixture.linalg import allocate


def rows_at(values: Tensor, index: Tensor) -> Tensor:
    return torch.index_select(values, 0, index, out=allocate(values, len(index)))


def with_rows(values: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    if not values.is_cpu:
        return values.index_copy(0, index, rows)
    copy = allocate(values).copy_(values)
    copy.numpy()[index.numpy()] = rows.numpy()  # NumPy copies whole rows, and torch one value at a time
    return copy


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, out=allocate(parts[0], sum(map(len, parts))))


@dataclass(frozen=True, eq=False)
class Table:
    """Selects, replaces and joins items across all fields at once, so that no field falls out of step."""

    shared: ClassVar[tuple[str, ...]] = ()
    """Fields that belong to the whole table. They pass through every operation on items."""

    def columns(self) -> dict[str, Tensor]:
        names = (field.name for field in fields(self) if field.name not in self.shared)
        return {name: value for name in names if isinstance(value := getattr(self, name), Tensor)}

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, index: Tensor | slice) -> Self:
        if isinstance(index, slice):
            return replace(self, **{name: column[index] for name, column in self.columns().items()})
        at = index.nonzero()[:, 0] if index.dtype == torch.bool else index
        return replace(self, **{name: rows_at(column, at) for name, column in self.columns().items()})

    def put(self, index: Tensor, items: Self) -> Self:
        """A copy with the items at `index` replaced, and with the shared fields of `items`."""
        old, new = self.columns(), items.columns()
        return replace(items, **{name: with_rows(old[name], index, new[name]) for name in old})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The items of all parts in order, with the shared fields of the first."""
        if len(parts) == 1:
            return parts[0]
        names = parts[0].columns()
        return replace(parts[0], **{name: _joined([getattr(p, name) for p in parts]) for name in names})

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Apply a function to every tensor, shared ones too."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: change(v) for name, v in values.items() if isinstance(v, Tensor)})
