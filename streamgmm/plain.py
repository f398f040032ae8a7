"""Values of any library as text or as JSON holds them, so that records, alerts and checkpoints agree."""

import math
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamgmm.errors import InputError
from streamgmm.limits import MAX_KEPT_DEPTH

_UNCHANGED = {type(None), int, bool}


def is_null(value: object) -> bool:
    """`None`, NaN, or one of pandas' nulls."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def to_text(value: object) -> str | None:
    if type(value) is str and value.isascii():
        return value
    if is_null(value):
        return None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, dict | list | bool):
        try:
            return msgspec.json.encode(value).decode()
        except (ValueError, TypeError, RecursionError):
            raise InputError("the id or the text cannot be written as JSON") from None
    return without_surrogates(str(value))


def without_surrogates(text: str) -> str:
    """Half of a pair could not be written as UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def iso_times(times: NDArray[np.datetime64], zone: str = "") -> list[str | None]:
    """With all the digits that they have, which Python's own times cannot hold, but no fraction of zero."""
    no_fraction = str(np.zeros((), times.dtype))[len("1970-01-01T00:00:00") :]
    texts = np.datetime_as_string(times).tolist()
    return [None if text == "NaT" else text.removesuffix(no_fraction) + zone for text in texts]


def to_json_value(value: object, depth: int = 0) -> Any:
    """A time becomes ISO 8601, bytes base64, a decimal text, and a NaN null."""
    if isinstance(value, str):
        return without_surrogates(value)
    if type(value) in _UNCHANGED:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if not isinstance(value, dict | list | tuple):
        return to_json_value(msgspec.to_builtins(value, enc_hook=_to_builtin), depth)
    if depth == MAX_KEPT_DEPTH:
        return None
    if isinstance(value, dict):
        return {to_json_value(str(key)): to_json_value(each, depth + 1) for key, each in value.items()}
    return [to_json_value(each, depth + 1) for each in value]


def _to_builtin(value: Any) -> Any:
    """For NumPy's and torch's scalars, and for pandas' times, which Arrow gives for nanoseconds."""
    if is_null(value):
        return None
    if hasattr(value, "isoformat"):
        return value.isoformat().replace("+00:00", "Z")
    return value.tolist() if hasattr(value, "tolist") else str(value)
