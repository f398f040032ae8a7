"""What the clients of HTTP services share. Their URLs can hold secrets, which no message here quotes."""

import base64
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING
from urllib.error import HTTPError

if TYPE_CHECKING:
    from requests import Response


def basic_authorization(login: str) -> str:
    """The `Authorization` header for `user:password`."""
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def retry_after(answer: "HTTPError | Response") -> float:
    """The seconds that an answer asks to wait, as a number or as a date (RFC 9110, 10.2.3); else 0."""
    asked = answer.headers.get("Retry-After", "").strip()
    with suppress(ValueError, OverflowError):
        return (
            float(asked)
            if asked.isdecimal()
            else max(0, parsedate_to_datetime(asked).timestamp() - time.time())
        )
    return 0


def failure_kind(error: Exception) -> str:
    """An error's own text can quote the URL."""
    if isinstance(error, HTTPError):
        return f"HTTP {error.code}"
    reason = getattr(error, "reason", None)
    return type(reason if isinstance(reason, Exception) else error).__name__
