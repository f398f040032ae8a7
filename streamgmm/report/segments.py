"""How each segment is doing."""

from dataclasses import dataclass

import numpy as np

from streamgmm.online.history import MAX_SEGMENTS
from streamgmm.report.survey import Survey
from streamgmm.report.timeline import Period, Timeline
from streamgmm.report.trends import Comparison, Trend, too_many_anomalies


@dataclass(frozen=True)
class Segment:
    name: str | None  # none for all those that came after the limit
    position: int  # in the timeline's series
    trend: Trend  # of its share of all rows
    anomalies: int  # in the period
    is_anomalous: bool
    total_rows: int
    last_seen: float
    has_open_incident: bool


def segments(survey: Survey, timeline: Timeline, period: Period) -> list[Segment]:
    """Those in trouble first, and then the largest."""
    series, names = timeline.segments, dict(enumerate(survey.history.segments)) | {MAX_SEGMENTS: None}
    if not len(series.rows):
        return []
    before, now = timeline.binned(series.rows, period.edges).T
    all_before, all_now = timeline.binned(timeline.traffic.rows, period.edges)
    against = Comparison("period" if all_before else "nothing", period, now, before, (all_now, all_before))
    anomalies = timeline.between(series.anomalies, period.start, period.end)
    rate = survey.model.stream.false_alarm_rate
    troubled = {alert.segment for alert in survey.model.open_incidents} - {None}
    found = [
        Segment(
            names[k],
            k,
            trend,
            round(anomalies[k]),
            too_many_anomalies(anomalies[k], now[k], rate),
            round(series.rows[k].sum()),
            timeline.starts[np.flatnonzero(series.rows[k])[-1]],
            names[k] in troubled,
        )
        for k, trend in enumerate(against.trends())
        if series.rows[k].any()
    ]
    return sorted(
        found, key=lambda s: (not s.has_open_incident, not s.is_anomalous, -s.trend.rows, -s.total_rows)
    )
