"""A row's extra fields, which are its time, its segment and those that are kept, from raw values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from streamgmm.connectors.codecs.fields import ALL_OTHERS, FieldNames
from streamgmm.fields import NO_FIELDS, Fields, to_segments, to_times
from streamgmm.plain import to_json_value

Extras = Mapping[str, Any]
"""One row's values, by the names in `FieldNames.extras`; with `keep_all`, all that it has but the vector."""

_encode = msgspec.json.Encoder().encode


def from_columns(
    names: FieldNames, columns: Mapping[str, Any], n_rows: int, to_list: Callable[[Any], list[Any]] = list
) -> Fields:
    """`columns` has one for each of `names.extras`, or all but the vector's. `to_list` gives one's values."""
    if not names.reads_extras:
        return NO_FIELDS
    if names.keep_all:
        lists = {name: to_list(column) for name, column in columns.items()}
        return from_rows(names, [{name: lists[name][row] for name in lists} for row in range(n_rows)])
    return Fields(
        to_times(columns[names.time]) if names.time else None,
        to_segments(to_list(columns[names.segment])) if names.segment else None,
        {name: list(map(to_json_value, to_list(columns[name]))) for name in names.kept},
    )


def from_rows(names: FieldNames, rows: Sequence[Extras | None]) -> Fields:
    if names.keep_all:
        return Fields(kept={ALL_OTHERS: [to_json_value(row or {}) for row in rows]})
    columns = {name: [row.get(name) if row else None for row in rows] for name in names.extras}
    return from_columns(names, columns, len(rows))


def kept_sizes(fields: Fields) -> list[int]:
    """The bytes of each row's kept fields as JSON. Empty if none are kept."""
    return list(map(len, map(_encode, zip(*fields.kept.values(), strict=True))))
