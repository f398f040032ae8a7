"""What a sender asks of a service, and the HTTP endpoint that most of them are."""

import json
import re
import string
from contextlib import suppress
from http.client import HTTPException
from typing import Any, Protocol
from urllib.error import HTTPError
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

import msgspec

from streamgmm.connectors.http import basic_authorization, failure_kind, retry_after
from streamgmm.errors import InputError

AlertFields = dict[str, Any]
"""An alert as the JSON of an alerts file."""

USERS_TEXT = ("keywords", "samples")
REQUEST_SECONDS = 10
_FAULTS_OF_THE_ALERT = (400, 413, 422)
_MAX_ANSWER_BYTES = 16 << 10
_MAX_REASON_CHARS = 300
_WORD = re.compile(r"\w+")
_ESCAPE = re.compile(r"\\+(u[0-9a-fA-F]{4}|x[0-9a-f]{2}|[bfnrt])")


class Refusal(Exception):
    """An alert was not taken. The `cause` is safe to log, and the service's own `answer` is not."""

    def __init__(self, cause: str, answer: str = "", status: int = 0, wait_seconds: float = 0) -> None:
        super().__init__(cause)
        self.cause, self.answer, self.wait_seconds = cause, answer, wait_seconds
        self.is_final = status in _FAULTS_OF_THE_ALERT

    def describe(self, secrets: list[str], alert: AlertFields) -> str:
        """An answer can quote the request, so each word of the secrets and of users' text is left out."""
        text = _strings([alert.get(name, ()) for name in USERS_TEXT])
        spellings = " ".join([*secrets, *map(unquote, secrets), *text, _ESCAPE.sub(" ", json.dumps(text))])
        hidden = set(_WORD.findall(spellings.casefold()))
        answer = _ESCAPE.sub(" ", self.answer)
        answer = _WORD.sub(lambda word: "*" if word[0].casefold() in hidden else word[0], answer)
        answer = " ".join(answer.split())[:_MAX_REASON_CHARS]
        return f"{self.cause}: {answer}" if answer else self.cause


class Service(Protocol):
    name: str
    secrets: list[str]
    """Its URL, and whatever else must not reach the log."""

    def send(self, alert: AlertFields) -> None:
        """Return once the service has the alert, or raise `Refusal`."""


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow a redirect with a GET that has no body, and call that success."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


class Endpoint:
    """A URL to POST JSON to. A user and password in it are sent as basic authentication."""

    def __init__(self, url: SplitResult) -> None:
        # As a browser does, since urllib sends no space and nothing beyond ASCII.
        path, query = (quote(part, string.punctuation) for part in (url.path, url.query))
        self._url = url._replace(netloc=url.netloc.rpartition("@")[2], path=path, query=query).geturl()
        self._headers = {"Content-Type": "application/json"}
        self.secrets = [url.netloc, path, query]
        if url.username is not None:
            authorization = basic_authorization(unquote(f"{url.username}:{url.password or ''}"))
            self._headers["Authorization"] = authorization
            self.secrets.append(authorization.split()[1])

    def post(self, body: object) -> None:
        try:
            request = Request(self._url, msgspec.json.encode(body), self._headers)
            build_opener(_NoRedirects).open(request, timeout=REQUEST_SECONDS).close()
        except HTTPError as error:
            answer = b""
            with suppress(OSError, HTTPException), error:
                answer = error.read(_MAX_ANSWER_BYTES)
            text = answer.decode(errors="replace")
            raise Refusal(failure_kind(error), text, error.code, retry_after(error)) from None
        except (OSError, HTTPException, ValueError) as error:
            raise Refusal(failure_kind(error)) from None


def http_url(url: str, problem: str) -> SplitResult:
    """Its parts, if it is http:// or https:// with a host. Otherwise the error is `problem`."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    raise InputError(problem)


def _strings(value: object) -> list[str]:
    if isinstance(value, dict | list | tuple):
        values = value.values() if isinstance(value, dict) else value
        return [text for each in values for text in _strings(each)]
    return [str(value)]
