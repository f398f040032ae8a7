"""All that the page says, worked out from a survey. The templates only choose words and order."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from streamgmm.online.block import Ints, on_host
from streamgmm.online.clusters.registry import Retired
from streamgmm.report import drawing
from streamgmm.report.axes import Dates
from streamgmm.report.charts import Chart, Curve
from streamgmm.report.examples import Example
from streamgmm.report.incidents import Incident, incidents, time_of
from streamgmm.report.layout import lay_out, themes_of
from streamgmm.report.peaks import peaks
from streamgmm.report.profiles import Group, Profile, Profiler
from streamgmm.report.reservoir import STRANGEST_ROWS
from streamgmm.report.segments import Segment, segments
from streamgmm.report.since import Since
from streamgmm.report.survey import Survey
from streamgmm.report.timeline import Timeline
from streamgmm.report.trends import Comparison, too_many_anomalies
from streamgmm.results import Alert

_FIRST_PEAKS, _ALL_PEAKS = 10, 24
_MOVERS = {1: 2, -1: 1}  # how many that rose, and that fell


@dataclass(frozen=True)
class Lane:
    """A topic on the timeline."""

    group: Group
    curve: Curve
    is_shown: bool  # before the reader asks for more


class Contents:
    def __init__(self, survey: Survey, since: Since | None = None) -> None:
        self.survey, self.model = survey, survey.model
        counts = survey.history.read(self.model.clusters.registry)
        self.timeline = timeline = Timeline.of(counts, survey.clusters.ids)
        self.comparison = Comparison.of(survey, timeline, since)
        self.period = period = self.comparison.period
        self._themes = themes_of(survey)
        self._profiler = Profiler(survey, timeline, self.comparison, self._themes.of_cluster)
        self.clusters = sorted(self._profiler.clusters, key=lambda cluster: -cluster.trend.share)
        self.by_id = {cluster.id: cluster for cluster in self.clusters}
        self.incidents: list[Incident] = incidents(self.model)
        self.segments: list[Segment] = segments(survey, timeline, period) if timeline and period else []
        self.chart = Chart.whole(timeline) if timeline else None
        self.small_chart = Chart.for_sparklines(timeline, period) if timeline and period else None

    @property
    def has_too_many_anomalies(self) -> bool:
        rate = self.model.stream.false_alarm_rate
        return too_many_anomalies(self.comparison.anomalies, self.comparison.rows, rate)

    @cached_property
    def new(self) -> list[Profile]:
        return [cluster for cluster in self.clusters if cluster.is_new]

    @cached_property
    def rising(self) -> list[Profile]:
        return [cluster for cluster in self._moved(1) if not cluster.is_new]

    @cached_property
    def falling(self) -> list[Profile]:
        return self._moved(-1)

    @cached_property
    def themes(self) -> list[Group]:
        """By their numbers. There are none where there are few clusters."""
        numbers = range(0 if self._themes.are_clusters else self._themes.count)
        members = [np.flatnonzero(self._themes.of_cluster == number) for number in numbers]
        return self._profiler.groups(members, self.survey.clusters.weights)

    @cached_property
    def lanes(self) -> list[Lane]:
        """The topics with the most notable peaks, and those that rose or fell most, by the peaks' times."""
        if self.chart is None:
            return []
        counts, found = self.chart.timeline.clusters.ordinary, self._peaks(self.chart)
        first = found[:_FIRST_PEAKS]
        for direction in _MOVERS:
            first += self._movers(direction, {k for own in first for k in own.tolist()})
        if not first:
            return []
        members = first + [own for own in found if not np.isin(own, np.concatenate(first)).any()]
        groups = self._profiler.groups(members, counts.sum(1))
        curves = self.chart.curves(np.stack([counts[own].sum(0) for own in members]))
        lanes = map(Lane, groups, curves, (number < len(first) for number in range(len(members))))
        return sorted(lanes, key=lambda lane: -lane.curve.peak)

    @cached_property
    def sparklines(self) -> dict[str, list[Curve]]:
        """Of the clusters and of the themes, each by position."""
        if self.small_chart is None:
            return {}
        timeline, theme = self.small_chart.timeline, self._themes.of_cluster
        clusters = timeline.clusters.ordinary
        themes = (theme == np.arange(len(self.themes))[:, None]) @ clusters
        series = {"cluster": clusters, "theme": themes}
        return {kind: self.small_chart.curves(counts) for kind, counts in series.items()}

    @cached_property
    def map(self) -> drawing.Drawing:
        chart = lay_out(self.survey, self._themes)
        return drawing.draw(chart, self._profiler.clusters, keep_proportions=self.model.n_features > 2)

    @cached_property
    def strangest(self) -> list[tuple[Example, Profile]]:
        facts = self.survey.sample.facts
        top = facts[np.argsort(-facts["score"], kind="stable")[:STRANGEST_ROWS]]
        return [(Example.of(row), self._profiler.clusters[row["cluster"]]) for row in top[top["flagged"]]]

    @cached_property
    def merged(self) -> list[Retired]:
        """The clusters that became part of another within the period's number of rows, the latest first."""
        if self.survey.basis == "input":
            return []
        first_row = self.model.rows_seen - self.comparison.rows
        retired = reversed(self.model.clusters.registry.retired)
        return [gone for gone in retired if gone.merged_into in self.by_id and gone.retired_at > first_row]

    def place_of(self, alert: Alert) -> float | None:
        """On the timeline, if it has one there."""
        if self.timeline is None or self.survey.basis == "input":
            return None
        return time_of(alert) if self.timeline.axis.is_dated else alert.row

    def when(self, alert: Alert) -> str:
        return f"row {alert.row:,}" if (time := time_of(alert)) is None else Dates().point(time)

    def _peaks(self, chart: Chart) -> list[Ints]:
        clusters, units = self.survey.clusters, on_host(self.model.geometry.units)
        counts, means = chart.binned(chart.timeline.clusters.ordinary), clusters.means * units
        spreads = clusters.spreads(self.survey.remembered.sample, units)
        centred, totals = means - clusters.weights @ means, chart.rows - chart.anomalies
        return list(islice(peaks(self._themes, counts, totals, centred, spreads), _ALL_PEAKS))

    def _moved(self, direction: int) -> list[Profile]:
        """Up (1) or down (-1). By the change in share, so that no small cluster leads by its ratio alone."""
        moved = (c for c in self.clusters if c.trend.ratio is not None and direction * c.trend.change > 0)
        return sorted(moved, key=lambda cluster: -abs(cluster.trend.change))

    def _movers(self, direction: int, left_out: set[int]) -> list[Ints]:
        """The positions of the clusters that moved that way, for each of the themes where they moved most."""
        by_theme = defaultdict(list)
        for cluster in self._moved(direction):
            if cluster.position not in left_out:
                by_theme[cluster.theme].append(cluster)
        ranked = sorted(by_theme.values(), key=lambda own: -abs(sum(cluster.trend.change for cluster in own)))
        return [np.array([cluster.position for cluster in own]) for own in ranked[: _MOVERS[direction]]]
