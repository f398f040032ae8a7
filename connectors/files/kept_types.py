"""The types of kept fields in a Parquet file, which are known only once all rows have been seen."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from streamgmm.plain import to_text

_PLAIN_TYPES = (pa.bool_(), pa.int64(), pa.float64())


class KeptTypes:
    """A field gets the first of these that holds all its values exactly: the type that the input `declared`,
    boolean, int64, float64, and text.
    """

    def __init__(self, declared: Mapping[str, pa.DataType]) -> None:
        # Records carry these as text. The values of other types speak for themselves.
        self._declared = {name: kind for name, kind in declared.items() if _is_carried_as_text(kind)}
        self._possible: dict[str, list[pa.DataType]] = {}  # for each field that has had a value

    def add(self, kept: Mapping[str, Sequence[Any]]) -> None:
        for name, column in kept.items():
            if values := [value for value in column if value is not None]:
                declared = [self._declared[name]] if name in self._declared else []
                kinds = self._possible.get(name, [*declared, *_PLAIN_TYPES])
                self._possible[name] = [kind for kind in kinds if _can_hold(kind, values)]

    def chosen(self) -> dict[str, pa.DataType]:
        """For the fields that are not text."""
        return {name: kinds[0] for name, kinds in self._possible.items() if kinds}

    def to_json(self) -> dict[str, str]:
        schemas = {name: pa.schema([("", kind) for kind in kinds]) for name, kinds in self._possible.items()}
        return {name: bytes(schema.serialize()).hex() for name, schema in schemas.items()}

    def restore(self, stored: Mapping[str, str]) -> None:
        schemas = {name: pa.py_buffer(bytes.fromhex(text)) for name, text in stored.items()}
        self._possible = {name: pa.ipc.read_schema(data).types for name, data in schemas.items()}


def _is_carried_as_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_decimal(kind))


def _can_hold(kind: pa.DataType, values: Sequence[Any]) -> bool:
    if kind == pa.bool_():
        return all(type(value) is bool for value in values)
    if kind == pa.int64():
        return all(type(value) is int and -(2**63) <= value < 2**63 for value in values)
    if kind == pa.float64():
        return all(type(value) is float or (type(value) is int and abs(value) <= 2**53) for value in values)
    with suppress(pa.ArrowException):
        pa.array(map(to_text, values), pa.string()).cast(kind)
        return True
    return False
