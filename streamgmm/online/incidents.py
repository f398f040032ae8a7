"""Incidents: trouble that pages once when it starts, and is resolved when it ends."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamgmm.online.alerts import (
    MAX_EXAMPLES,
    MOST_FROM_A_STEP,
    THRESHOLD,
    log_odds_of_rise,
    make_alert,
    percent,
    resolve,
    times_odds,
)
from streamgmm.online.block import Block, Records, plain_id
from streamgmm.online.geometry import Geometry
from streamgmm.results import Alert, AlertKind

TICK = 64
"""The tests take the stream this many rows at a time, whatever the batches are."""

_UNEASY = THRESHOLD / 3
_STUCK_ROWS = 26  # of a tick: so many copies of one vector are a failure, not a popular message
_SMALLEST_TESTED_RATE = 1e-3
_STRANGE = 0.01
_MIN_ROWS_TO_JUDGE = 8
# Shares of strange rows, normal and raised. The gap keeps a half-done rollout from paging again and again.
_CHANGE_BEGINS, _CHANGE_ENDS = (0.55, 0.95), (0.2, 0.6)

_SUMMARIES: dict[AlertKind, tuple[str, str]] = {
    "anomaly_burst": (
        "{share} of the last {rows} rows were anomalies or copies of one vector (normal: {rate})",
        "anomalies are back at their normal rate",
    ),
    "embedding_change": (
        "{share} of the last {rows} rows are far from every cluster, as if from another embedding model. "
        "Learning has stopped, and every row is flagged. If the change is meant, start afresh with "
        "`streamgmm consume --replace-model`",
        "rows fit the clusters again, and learning has resumed",
    ),
    "bad_input": ("{share} of the last {rows} rows could not be read", "rows can be read again"),
}


@dataclass(eq=False)
class Test:
    """A CUSUM test between a normal and a raised rate of hits. Once open, it runs the other way."""

    kind: AlertKind
    open: Alert | None = None
    evidence: float = 0.0
    hits: int = 0  # this and the next two: since the evidence last stood at zero
    trials: int = 0
    examples: list[Any] = field(default_factory=list)

    def weigh(self, hits: int, trials: int, normal: float, raised: float) -> None:
        step = log_odds_of_rise(hits, trials, normal, raised)
        self.evidence += min(-step if self.open else step, MOST_FROM_A_STEP)
        self.hits, self.trials = self.hits + hits, self.trials + trials
        if self.evidence <= 0:
            self.reset()

    def without_rows(self) -> "Test":
        return Test(self.kind, self.open and replace(self.open, examples=[]))

    def reset(self) -> None:
        self.evidence, self.hits, self.trials, self.examples = 0.0, 0, 0, []

    def decide(self, row: int, rate: float, hit_ids: NDArray[np.object_]) -> list[Alert]:
        self.examples = [*self.examples, *map(plain_id, hit_ids[:MAX_EXAMPLES])][-MAX_EXAMPLES:]
        if self.evidence < THRESHOLD:
            return []
        firing, resolved = _SUMMARIES[self.kind]
        if self.open:
            alert, self.open = resolve(self.open, row, resolved), None
        else:
            summary = firing.format(
                share=percent(self.hits / self.trials), rows=self.trials, rate=percent(rate)
            )
            alert = self.open = make_alert(self.kind, row, summary, self.examples)
        self.reset()
        return [alert]


def _burst_rates(rate: float) -> tuple[float, float]:
    base = max(rate, _SMALLEST_TESTED_RATE)
    return times_odds(base, 2.5), times_odds(base, 10)


def in_flurries(notes: Records, rate: float) -> NDArray[np.bool_]:
    """The rows of ticks that were thick with anomalies, even if too few in a row to page."""
    _, tick = np.unique((notes["clock"] - 1) // TICK, return_inverse=True)
    hits, trials = np.bincount(tick, notes["fresh"] & notes["flagged"]), np.bincount(tick, notes["fresh"])
    thick: NDArray[np.bool_] = log_odds_of_rise(hits, trials, *_burst_rates(rate)) > _UNEASY
    return thick[tick]


def _stuck_rows(notes: Records) -> NDArray[np.bool_]:
    """For notes (ticks, TICK): the copies of a vector that has taken over its tick."""
    stuck = np.zeros(notes.shape, np.bool_)
    good = ~notes["bad"]
    for tick in np.flatnonzero((good & ~notes["fresh"]).sum(1) >= _STUCK_ROWS - 1):
        prints, copies = np.unique(notes["fingerprint"][tick, good[tick]], return_counts=True)
        if copies.max() >= _STUCK_ROWS:
            stuck[tick] = good[tick] & (notes["fingerprint"][tick] == prints[copies.argmax()])
    return stuck


@dataclass(eq=False)
class Watch:
    """The three incident tests, and the rows of the tick that is not yet complete."""

    burst: Test = field(default_factory=lambda: Test("anomaly_burst"))
    change: Test = field(default_factory=lambda: Test("embedding_change"))
    bad_input: Test = field(default_factory=lambda: Test("bad_input"))
    unfinished: list[Block] = field(default_factory=list)

    @property
    def open_incidents(self) -> list[Alert]:
        return [test.open for test in (self.burst, self.change, self.bad_input) if test.open]

    @property
    def suspects_change(self) -> bool:
        return bool(self.change.open or self.change.evidence)

    @property
    def calm(self) -> bool:
        return not (self.suspects_change or self.burst.open or self.burst.evidence > _UNEASY)

    def without_rows(self) -> "Watch":
        """The open incidents alone, without their examples."""
        return Watch(self.burst.without_rows(), self.change.without_rows(), self.bad_input.without_rows())

    def observe(
        self, block: Block, rate: float, geometry: Geometry, row_offset: int
    ) -> tuple[list[Alert], NDArray[np.bool_]]:
        """Returns the alerts, and for each row whether an `embedding_change` was open when it came."""
        changed = np.full(len(block), bool(self.change.open))
        carried = sum(map(len, self.unfinished))
        self.unfinished.append(block[:])
        if carried + len(block) < TICK:
            return [], changed
        rows = Block.join(self.unfinished)
        whole = len(rows) // TICK * TICK
        self.unfinished = [rows[np.arange(whole, len(rows))]] if whole < len(rows) else []
        alerts = self._run_ticks(rows[:whole], rate, geometry, row_offset)
        for alert in alerts:
            if alert.kind == "embedding_change":
                changed[block.notes["clock"] + row_offset > alert.row] = alert.state == "firing"
        return alerts, changed

    def _run_ticks(self, rows: Block, rate: float, geometry: Geometry, row_offset: int) -> list[Alert]:
        notes, ids = rows.notes.reshape(-1, TICK), rows.ids.reshape(-1, TICK)
        fresh, failed = notes["fresh"], notes["odd_norm"] | _stuck_rows(notes)
        anomalous, strange = failed | (fresh & notes["flagged"]), fresh & (notes["p_value"] <= _STRANGE)
        counts = np.stack([anomalous, fresh | failed, strange, fresh, notes["bad"]]).sum(2).T.tolist()
        (normal, raised), alerts = _burst_rates(rate), []
        for tick, (anomalies, judged, strangers, distinct, bad) in enumerate(counts):
            if not self.change.open and strangers > 0.75 * distinct:
                suspects = rows[tick * TICK + strange[tick].nonzero()[0]]
                strangers = 0 if self._same_embedder(suspects, geometry) else strangers
            self.change.weigh(strangers, distinct, *(_CHANGE_ENDS if self.change.open else _CHANGE_BEGINS))
            self.bad_input.weigh(bad, TICK, 0.01, 0.1)
            self.burst.weigh(anomalies, judged, normal, raised)
            if self.change.open:
                self.burst.reset()
            for test, hits in (
                (self.change, strange),
                (self.burst, anomalous),
                (self.bad_input, notes["bad"]),
            ):
                # One incident, one page: a burst waits until it is clear that it is no change.
                if test.evidence and not (test is self.burst and self.suspects_change):
                    alerts += test.decide(
                        int(notes["clock"][tick, -1]) + row_offset, rate, ids[tick, hits[tick]]
                    )
        return alerts

    @staticmethod
    def _same_embedder(rows: Block, geometry: Geometry) -> bool:
        if len(rows) < _MIN_ROWS_TO_JUDGE:
            return True
        return bool(rows.notes["odd_norm"].mean() < 0.5) and geometry.could_be_topics(rows.x)
