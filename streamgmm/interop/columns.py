"""What Python callers give beside their rows: ids, texts, labels, times, segments and other fields."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streamgmm.errors import InputError
from streamgmm.fields import Fields
from streamgmm.plain import iso_times, to_json_value, to_text


def listed(values: Any) -> list[Any] | None:
    """By position, which a pandas Series would not go by."""
    if values is None:
        return None
    if hasattr(values, "to_pylist"):
        return list(values.to_pylist())
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":  # `tolist` makes numbers of nanoseconds
        return iso_times(values)
    return list(values.tolist() if hasattr(values, "tolist") else values)


def column_of(values: Any, n_rows: int, name: str) -> list[Any] | None:
    """As `listed`, with one value for each row."""
    if isinstance(values, str | bytes) or not (values is None or hasattr(values, "__iter__")):
        raise InputError(f"{name} must have one value for each row, but is a {type(values).__name__}")
    if (column := listed(values)) is not None and len(column) != n_rows:
        raise InputError(f"there are {len(column)} {name} for {n_rows} rows")
    return column


def texts_of(values: Any, n_rows: int) -> list[str | None] | None:
    """A data frame marks a missing text with NaN or a null of its own."""
    column = column_of(values, n_rows, "texts")
    return column and list(map(to_text, column))


def as_fields(n_rows: int, times: Any, segments: Any, kept: Any = None) -> Fields:
    """`kept` is a mapping of columns, or a data frame."""
    fields = Fields.parse(n_rows, times, segments)
    if kept is None:
        return fields
    names = (
        kept if isinstance(kept, Mapping) else getattr(kept, "column_names", getattr(kept, "columns", None))
    )
    if names is None:
        raise InputError(f"fields must be a data frame or a mapping of columns, not a {type(kept).__name__}")
    columns = {str(name): column_of(kept[name], n_rows, f"values of {name!r}") for name in names}
    if taken := sorted(columns.keys() & {"id", "text"}):
        raise InputError(f"a sample has its own {taken[0]!r}; pass that field as {taken[0]}s=")
    plain = {name: list(map(to_json_value, column or [None] * n_rows)) for name, column in columns.items()}
    return replace(fields, kept=plain)
