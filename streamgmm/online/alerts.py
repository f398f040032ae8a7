"""Making alerts, and the sequential test behind them."""

import math
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal

from streamgmm.online.block import plain_id
from streamgmm.results import Alert, AlertKind

THRESHOLD = 18.0
"""The log-likelihood ratio at which a test fires. Chance takes a CUSUM e^18 steps or more to reach it."""

MOST_FROM_A_STEP = 0.6 * THRESHOLD  # so that one clump of related rows cannot fire a test alone
MAX_EXAMPLES = 5


def times_odds(share: Any, factor: float) -> Any:
    """The share, or array of shares, whose odds are `factor` times as high."""
    return share * factor / (1 + share * (factor - 1))


def log_odds_of_rise(hits: Any, trials: Any, normal: float, raised: float) -> Any:
    """How much likelier these counts, or arrays of counts, are at the raised rate than at the normal one."""
    return hits * math.log(raised / normal) + (trials - hits) * math.log((1 - raised) / (1 - normal))


def percent(share: float) -> str:
    return f"{100 * share:.0f}%" if share >= 0.095 else f"{100 * share:.2g}%"


def make_alert(
    kind: AlertKind,
    row: int,
    summary: str,
    examples: Iterable[Any] = (),
    *,
    cluster_id: int | None = None,
    state: Literal["firing", "resolved"] = "firing",
    key: str | None = None,
) -> Alert:
    """The key holds the row, which makes it unique in a state even after its model has been replaced."""
    key = key or (f"{kind}/{row}" if cluster_id is None else f"{kind}/{row}/{cluster_id}")
    time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    ids = [plain_id(example) for example in list(examples)[:MAX_EXAMPLES] if example is not None]
    return Alert(kind, state, key, row, time, summary, ids, cluster_id)


def resolve(alert: Alert, row: int, summary: str) -> Alert:
    return make_alert(alert.kind, row, summary, state="resolved", key=alert.key)
