"""Dataclasses of tensors and arrays, to and from values under dotted names. No code is ever loaded.

No class's name is stored. A field is stored under its own name, or after a renaming under the one that
`field(metadata={"stored_as": ...})` gives. Whether those names are the format's is for the schema to say.
"""

import json
from dataclasses import Field, dataclass, fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

import msgspec
import numpy as np
import torch
from torch import Tensor

from streamgmm.mixture.families import FAMILIES, Gaussians
from streamgmm.online.block import Block, Objects, objects, plain_id
from streamgmm.online.storage.schema import Values, holds


def _name_of(field: Field[Any], parent: str) -> str:
    return f"{parent}.{field.metadata.get('stored_as', field.name)}".lstrip(".")


def _plain(value: Any) -> Any:
    return vars(value) if is_dataclass(value) else value.item()


def _plain_list(items: list[Any]) -> list[Any]:
    if set(map(type, items)) <= {str, int, NoneType}:
        return items
    return [None if item is None else plain_id(item) for item in items]


def encode(value: Any, name: str = "") -> Values:
    """Arrays are copied. Tensors on the CPU are not, so copy any that will be changed in place."""
    if is_dataclass(value):
        values: Values = {}
        for field in fields(value):
            part = getattr(value, field.name)
            if field.type == list[Block]:
                part = Block.join(part) if part else None
            values |= encode(part, _name_of(field, name))
        return values
    if isinstance(value, Tensor):
        return {name: value.cpu().contiguous().numpy()}
    if not isinstance(value, np.ndarray):
        return {} if value is None else {name: json.loads(json.dumps(value, default=_plain))}
    if value.dtype.names:
        return {f"{name}.{column}": value[column].copy() for column in value.dtype.names}
    if value.dtype == object:
        return {name: _plain_list(value.tolist())}
    return {name: value.copy()}


def split(values: Values) -> tuple[Values, Values]:
    """Into JSON and arrays."""
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    return {name: value for name, value in values.items() if name not in arrays}, arrays


@dataclass(frozen=True)
class Decoder:
    """The reverse of `encode`, by the types of the fields. What it makes shares no memory with the values."""

    values: Values
    device: torch.device
    covariance_type: str

    def decode(self, kind: Any, name: str = "") -> Any:
        if kind == list[Block]:
            return [self.decode(Block, name)] if holds(self.values, name) else []
        if name and not holds(self.values, name):
            return None
        if get_origin(kind) is Annotated:
            return self._records(get_args(kind)[1], name)
        kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind
        kind = FAMILIES[self.covariance_type] if kind is Gaussians else kind
        if isinstance(kind, type) and is_dataclass(kind):
            return kind(**{f.name: self.decode(f.type, _name_of(f, name)) for f in fields(kind)})
        value = self.values[name]
        if isinstance(value, np.ndarray):
            return torch.tensor(value, device=self.device) if kind is Tensor else value.copy()
        if kind == Objects:
            return objects(value, len(value))
        return msgspec.convert(value, kind) if isinstance(value, list | tuple | dict) else value

    def _records(self, dtype: np.dtype[Any], name: str) -> Any:
        columns = {column: self.values[f"{name}.{column}"] for column in dtype.names or ()}
        records = np.zeros(len(next(iter(columns.values()))), dtype)
        for column, values in columns.items():
            records[column] = values
        return records
