"""What rows bring along besides their vectors, ids and texts, and the one parser of times and segments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import chain
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamgmm.errors import InputError
from streamgmm.limits import MAX_SEGMENT_CHARS
from streamgmm.plain import is_null, without_surrogates

T = TypeVar("T")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_SECONDS = 2**63 / 1e9
"""The years 1678 to 2261, as in pandas. Those outside, such as 0001 and 9999, stand for "no time"."""
_UNIT_STEPS = (1e11, 1e14, 1e17)
"""An epoch number from each of these up is in ms, us and ns. Each is March 1973 in its own unit."""


@dataclass(frozen=True, eq=False)
class Fields:
    """Each column that is there has one entry for each row."""

    times: NDArray[np.float64] | None = None  # seconds since the epoch, and NaN for a row that has none
    segments: Sequence[str | None] | None = None
    kept: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # by name, as they came in

    @classmethod
    def parse(cls, n_rows: int, times: Any = None, segments: Any = None) -> "Fields":
        """From columns as a caller holds them: lists, arrays, tensors, series, or one value for all rows."""
        return cls(
            None if times is None else to_times(_column(times, n_rows, "times")),
            None if segments is None else to_segments(_column(segments, n_rows, "segments")),
        )

    @classmethod
    def join(cls, parts: Sequence["Fields"], lengths: Sequence[int]) -> "Fields":
        """The rows of several, one after another. Rows have no value in a column that their part lacks."""
        times = None
        if any(part.times is not None for part in parts):
            pairs = zip(parts, lengths, strict=True)
            times = np.concatenate([np.full(n, np.nan) if p.times is None else p.times for p, n in pairs])
        names = dict.fromkeys(name for part in parts for name in part.kept)
        kept = {name: join_columns([part.kept.get(name) for part in parts], lengths) or [] for name in names}
        return cls(times, join_columns([part.segments for part in parts], lengths), kept)

    def take(self, rows: slice | Sequence[int] | NDArray[np.integer]) -> "Fields":
        def pick(column: Sequence[T]) -> Sequence[T]:
            return column[rows] if isinstance(rows, slice) else [column[row] for row in rows]

        return Fields(
            None if self.times is None else self.times[rows],
            None if self.segments is None else pick(self.segments),
            {name: pick(column) for name, column in self.kept.items()},
        )


NO_FIELDS = Fields()


def join_columns(columns: Sequence[Sequence[T] | None], lengths: Sequence[int]) -> list[T | None] | None:
    """One list, with `None` for each row of a part that has no such column; `None` if no part has."""
    if all(column is None for column in columns):
        return None
    pairs = zip(columns, lengths, strict=True)
    return list(chain.from_iterable([None] * n if column is None else column for column, n in pairs))


def to_times(values: Any) -> NDArray[np.float64]:
    """Seconds since the epoch, from ISO 8601, from dates and timestamps, or from epoch numbers.

    A number's size tells its unit. A time with no zone is in UTC. Anything else becomes NaN.

    >>> to_times(["1970-01-02T00:00:00Z", 1_700_000_000_500, "yesterday"]).tolist()
    [86400.0, 1700000000.5, nan]
    """
    if getattr(getattr(values, "dtype", None), "tz", None):  # pandas would make an object of each
        values = np.asarray(values, "datetime64[us]")
    array = values if isinstance(values, list | tuple) else _to_array(values)
    kind = array.dtype.kind if isinstance(array, np.ndarray) else "O"
    if kind == "M":
        seconds = _from_datetime64(array)
    elif kind in "iuf":
        numbers = np.asarray(array, np.float64)
        seconds = numbers / 1000.0 ** np.searchsorted(_UNIT_STEPS, np.abs(numbers), "right")
    else:
        seconds = np.fromiter(map(_to_time, array), np.float64, len(array))
    return np.where(np.abs(seconds) < _MAX_SECONDS, seconds, np.nan)


def to_segments(values: Any) -> list[str | None]:
    """Names. The number 7 is "7" even as a float, and a null, a NaN or blank text is no segment."""
    if hasattr(values, "to_pylist"):
        values = values.to_pylist()
    elif hasattr(values, "tolist"):
        values = values.tolist()
    names: dict[str, str | None] = {}  # so that a million rows share a few strings
    return [
        names.get(value) or names.setdefault(value, _clean(value)) if type(value) is str else _name(value)
        for value in values
    ]


def format_time(seconds: float) -> str | None:
    """ISO 8601 in UTC, to the millisecond where the time has any. `None` for NaN."""
    if math.isnan(seconds):
        return None
    time = _EPOCH + timedelta(milliseconds=round(seconds * 1000))
    return time.isoformat(timespec="milliseconds" if time.microsecond else "seconds").replace("+00:00", "Z")


def _column(values: Any, n_rows: int, name: str) -> Any:
    if isinstance(values, str | bytes | date | Real | np.generic):
        return [values] * n_rows
    shape = tuple(getattr(values, "shape", (len(values),) if hasattr(values, "__len__") else ()))
    if shape != (n_rows,):
        raise InputError(f"{name} must have one value for each of the {n_rows:,} rows, but has shape {shape}")
    return values


def _to_array(values: Any) -> NDArray[Any]:
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values)


def _from_datetime64(values: Any) -> Any:
    return (np.asarray(values, "datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def _to_time(value: object) -> float:
    try:
        if isinstance(value, str):
            return _from_text(value.strip())
        if isinstance(value, int | float | Real | Decimal):
            return math.nan if isinstance(value, bool) else _from_number(float(value))
        if isinstance(value, datetime):
            return _from_datetime(value)
        if isinstance(value, date | np.datetime64):
            return float(_from_datetime64(value))
        if isinstance(value, bytes):
            return _from_text(value.decode().strip())
    except (ValueError, OverflowError):
        pass
    return math.nan


def _from_text(text: str) -> float:
    # ISO 8601 allows 20240131, and would also read some longer epoch numbers as a date and a time.
    is_basic_date = len(text) == 8 and text.startswith(("19", "20")) and text.isdecimal()
    if not is_basic_date and text[4:5] != "-" and text[8:9] not in ("T", "t"):
        return _from_number(float(text.replace(",", ".")))
    # BigQuery writes " UTC", and RFC 3339 allows small letters.
    return _from_datetime(datetime.fromisoformat(text.upper().removesuffix(" UTC")))


def _from_number(number: float) -> float:
    return number / 1000.0 ** sum(abs(number) >= step for step in _UNIT_STEPS)


def _from_datetime(time: datetime) -> float:
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


def _name(value: object) -> str | None:
    if isinstance(value, np.generic):
        value = value.item()
    if is_null(value):
        return None
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        return _clean(value.decode(errors="backslashreplace"))
    return _clean(str(value).lower() if isinstance(value, bool) else str(value))


def _clean(name: str) -> str | None:
    return without_surrogates(name.strip()[:MAX_SEGMENT_CHARS]) or None
