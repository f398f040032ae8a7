"""Incidents, each from the alert that opened it and the one that ended it."""

from dataclasses import dataclass

from streamgmm.fields import to_times
from streamgmm.online.model import Model
from streamgmm.report.examples import Example
from streamgmm.results import INCIDENT_KINDS, Alert


@dataclass(frozen=True)
class Incident:
    opened: Alert | None  # the model keeps only its latest alerts
    ended: Alert | None
    is_open: bool
    rows: int | None  # that passed while it lasted

    @property
    def alert(self) -> Alert:
        first = self.opened or self.ended
        assert first is not None
        return first

    @property
    def affected_rows(self) -> int | None:
        return (self.ended or self.alert).affected_rows

    @property
    def samples(self) -> list[Example]:
        samples = self.alert.samples or [{"id": row_id} for row_id in self.alert.examples]
        return [Example.of_alert(sample) for sample in samples]


def incidents(model: Model) -> list[Incident]:
    """The open ones first, and then the latest."""
    alerts = [alert for alert in (*model.alerts, *model.open_incidents) if alert.kind in INCIDENT_KINDS]
    opened, ended = ({a.key: a for a in alerts if a.state == state} for state in ("firing", "resolved"))
    found, open_keys = [], {alert.key for alert in model.open_incidents}
    for key in opened | ended:
        first, last, is_open = opened.get(key), ended.get(key), key in open_keys
        until = model.rows_seen if is_open else last.row if last else None
        rows = until - first.row if first and until is not None else None
        found.append(Incident(first, last, is_open, rows))
    return sorted(found, key=lambda incident: (not incident.is_open, -incident.alert.row))


def time_of(alert: Alert) -> float | None:
    """That of the row which raised it."""
    return None if alert.event_time is None else float(to_times([alert.event_time])[0])
