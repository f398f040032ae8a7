"""Chat, mail and whatever else Apprise reaches."""

import logging
import re
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from streamgmm.connectors.destinations.service import AlertFields, Refusal
from streamgmm.connectors.destinations.wording import detail_lines, without_mentions
from streamgmm.connectors.http import retry_after
from streamgmm.errors import InputError
from streamgmm.results import INCIDENT_KINDS

_STATUS = re.compile(r"error=(\d{3})\b")
_ANSWER = "Response Details:"

_asked_waits = ContextVar[list[float]]("asked_waits")
"""The `Retry-After` of each answer to the alert that this thread is sending."""


class Chat:
    name = "the chat service"

    def __init__(self, url: str) -> None:
        try:
            import apprise
        except ImportError:
            raise InputError(
                "--alerts takes http://, https://, pagerduty:// and alertmanager+http://; "
                "chat services need an extra: pip install 'streamgmm[chat]'"
            ) from None
        # It tells why it failed only in its log, beside lines that hold the URL and the message.
        apprise.logger.setLevel(logging.DEBUG)
        apprise.logger.propagate = False
        self._apprise = apprise.Apprise(asset=apprise.AppriseAsset(app_id="streamgmm", async_mode=False))
        # `add` of the text would split it into several services, and a retry would repeat the alert in each.
        if (service := apprise.Apprise.instantiate(url, self._apprise.asset)) is None:
            raise InputError(
                "Apprise cannot use the URL given to --alerts; `apprise --dry-run -vv URL` tells why"
            )
        self._apprise.add(service)
        _observe_answers()
        self.secrets = [url.partition("://")[2]]

    def send(self, alert: AlertFields) -> None:
        body = "\n".join([without_mentions(alert["summary"]), *detail_lines(alert)])
        is_incident = alert["kind"] in INCIDENT_KINDS
        title = f"{alert['key']} {alert['state']}" if is_incident else alert["key"]
        tone = "success" if alert["state"] == "resolved" else "failure" if is_incident else "info"
        waits = [0.0]
        _asked_waits.set(waits)
        with self._apprise.notify(body, title, tone, body_format="text", log_level=logging.DEBUG) as result:
            if result:
                return
            entries = list(result.logs())
        warnings = " ".join(each.message for each in entries if each.level in ("WARNING", "ERROR"))
        answers = [each.message.removeprefix(_ANSWER) for each in entries if each.message.startswith(_ANSWER)]
        status = int(found[1]) if (found := _STATUS.search(warnings)) else 0
        cause = f"HTTP {status}" if status else "not sent"
        raise Refusal(cause, " ".join([warnings, *answers]), status, max(waits))


@cache
def _observe_answers() -> None:
    """Apprise passes no header on and takes no session, so `requests` is wrapped. That changes no request."""
    from requests import Response, Session

    send = Session.send

    @wraps(send)
    def observed(*arguments: Any, **options: Any) -> Response:
        answer: Response = send(*arguments, **options)
        _asked_waits.get([]).append(retry_after(answer))
        return answer

    Session.send = observed  # type: ignore[method-assign]
