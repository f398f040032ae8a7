"""All that the detectors keep: the state of the tests, the open incidents, and the rows to look back on."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from streamgmm.online.alerts import without_any_rows, without_rows
from streamgmm.online.block import Floats, Ints
from streamgmm.online.detectors.attribution import hits_of
from streamgmm.online.detectors.cusum import Cusum
from streamgmm.online.detectors.rates import CHANGE, FLOOD, OUTLIERS, SHIFT, STRAYS, WHOLE
from streamgmm.online.detectors.recent import Recent
from streamgmm.online.detectors.segments import Segments
from streamgmm.online.detectors.settings import DETECTION
from streamgmm.online.settings import LEARNING
from streamgmm.results import Alert


@dataclass(frozen=True)
class Incident:
    segment: int  # its position
    test: int
    alert: Alert
    onset: int = 0  # by the model's clock


@dataclass(eq=False)
class Detectors:
    segments: Segments = field(default_factory=Segments)
    incidents: list[Incident] = field(default_factory=list)  # the open ones
    surges: Cusum = field(default_factory=Cusum)
    window: Recent = field(default_factory=Recent)  # the latest rows
    hits: Recent = field(default_factory=Recent)  # the latest that were hits, which go back much further
    popular: list[int] = field(default_factory=list)  # fingerprints of vectors whose copies are no incident
    ended: list[tuple[int, int, int]] = field(default_factory=list)
    """The bursts that were resolved since the last check: the segment, and the clocks at either end."""
    postponed: bool = False  # whether the last check was
    expected: list[int] = field(default_factory=list)
    """The tests whose incidents page nobody, while the producers go over to the model's new embedder."""

    @property
    def paged(self) -> list[Incident]:
        return [incident for incident in self.incidents if incident.test not in self.expected]

    @property
    def open_incidents(self) -> list[Alert]:
        return [self.alert_of(incident) for incident in self.paged]

    @property
    def change_is_open(self) -> bool:
        """If so, every row is flagged."""
        return self.find(WHOLE, CHANGE) is not None and CHANGE not in self.expected

    @property
    def is_paused(self) -> bool:
        """Whether an incident has stopped all learning."""
        return any(each.segment == WHOLE and each.test in (CHANGE, SHIFT) for each in self.incidents)

    @property
    def suspects_change(self) -> bool:
        """Whether learning may be about to stop."""
        evidence = self.segments.tests["evidence"][WHOLE]
        return bool(evidence[CHANGE] > DETECTION.warning or evidence[SHIFT] > 0)

    @property
    def calm(self) -> bool:
        outliers = self.segments.tests[WHOLE, OUTLIERS]
        bursting = outliers["open"] or outliers["evidence"] > DETECTION.hint
        return not (bursting or self.is_paused or self.suspects_change)

    @property
    def holds_text(self) -> bool:
        quoted = any(incident.alert.samples for incident in self.incidents)
        return quoted or self.window.holds_text or self.hits.holds_text

    @property
    def clock(self) -> int:
        """That of the latest row that was tested."""
        return int(self.window.meta["clock"].max())

    def hit_rows(self, segment: int, kind: int, since: int | None = None) -> Recent:
        """The latest of those behind a test's evidence, or of all from this clock on."""
        rows, test = self.window if kind in (FLOOD, SHIFT) else self.hits, self.segments.tests[segment, kind]
        hit = rows.meta["fresh"] if kind == SHIFT else hits_of(rows.meta, kind, test)
        is_theirs = rows.of_segment(segment) & (
            rows.meta["clock"] >= (test["onset"] if since is None else since)
        )
        return rows.latest(hit & is_theirs, DETECTION.explained_rows)

    def alert_of(self, incident: Incident) -> Alert:
        """With the rows that it has affected by now, unless it is from a release that did not count them."""
        test = self.segments.tests[incident.segment, incident.test]
        rows = None if incident.alert.affected_rows is None else int(test["affected"])
        return replace(incident.alert, affected_rows=rows)

    def find(self, segment: int, kind: int) -> Incident | None:
        for incident in self.incidents:
            if (incident.segment, incident.test) == (segment, kind):
                return incident
        return None

    def close(self, segment: int, kind: int) -> Alert | None:
        """End a test's incident. Returns its alert, if it has paged."""
        found = self.find(segment, kind)
        alert, test = self.alert_of(found) if found else None, self.segments.tests[segment, kind]
        self.incidents = [incident for incident in self.incidents if incident is not found]
        for column in ("open", "evidence", "hits", "affected", "incident_hits", "incident_trials"):
            test[column] = 0
        test["trials"] *= kind == SHIFT  # its step goes on
        return None if kind in self.expected else alert

    def add_popular(self, fingerprints: Ints) -> None:
        self.popular = [*self.popular, *fingerprints.tolist()][-DETECTION.max_popular :]

    def learn_usual(
        self, names: Sequence[str | None] | None, p_values: Floats, false_alarm_rate: float
    ) -> None:
        """Start the tests' histories from a fit's rows. The largest segments get their places first."""
        self.segments.positions([name for name, _ in Counter(names or ()).most_common()])
        segment, tests = np.array(self.segments.positions(names or ()), np.int64), self.segments.tests
        self.segments.table["steps"][1:] = 1  # the clusters were fitted to them, so none lies to one side
        for kind, limit in ((STRAYS, false_alarm_rate), (OUTLIERS, LEARNING.outlier_p_value)):
            hits, trials = tests["usual_hits"][:, kind], tests["usual_trials"][:, kind]
            hits[:] = np.bincount(segment, p_values[: len(segment)] <= limit, len(tests))
            trials[:] = np.bincount(segment, minlength=len(tests))
            hits[WHOLE], trials[WHOLE] = np.count_nonzero(p_values <= limit / 2), len(p_values)

    def forget(self, ids: Collection[str]) -> None:
        self.window.forget(ids)
        self.hits.forget(ids)
        self.segments.restart_steps()
        self.incidents = [replace(each, alert=without_rows(each.alert, ids)) for each in self.incidents]

    def without_rows(self) -> "Detectors":
        """The whole stream's tests and incidents alone, with no row, id, text or segment's name."""
        whole = (incident for incident in self.incidents if incident.segment == WHOLE)
        incidents = [replace(incident, alert=without_any_rows(incident.alert)) for incident in whole]
        return Detectors(self.segments.whole_only(), incidents, popular=self.popular, expected=self.expected)

    def without_incidents(self) -> "Detectors":
        """With only what is known to be usual."""
        old, segments = self.segments.flat_tests, Segments(list(self.segments.names))
        segments.table, segments.flat_tests = np.zeros_like(self.segments.table), np.zeros_like(old)
        segments.table["last_seen"] = self.segments.table["last_seen"]
        for column in ("usual_hits", "usual_trials", "accepted", "apart"):
            segments.flat_tests[column] = old[column]
        segments.make_room(0)
        return Detectors(segments, popular=self.popular, expected=self.expected)
