"""How the shares of clusters, or of groups of them, have changed."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy.special import betainc

from streamgmm.errors import OptionError
from streamgmm.online.block import Floats, Ints, Mask
from streamgmm.report.sample import group_sums
from streamgmm.report.since import Since
from streamgmm.report.survey import Survey
from streamgmm.report.timeline import ROWS_FOR_TRENDS, Period, Timeline

_CHANCE_OF_A_FALSE_TREND = 0.01  # for a whole table
_LEAST_TREND = 1.5  # as a factor, up or down

Baseline = Literal["period", "usual", "nothing"]


@dataclass(frozen=True)
class Trend:
    rows: int
    share: float
    before: float | None  # the share that it is compared with
    ratio: float | None  # of the two, where that is far from 1 and no accident; infinite after no rows

    @property
    def change(self) -> float:
        return self.share - (self.before or 0)

    @property
    def is_steady(self) -> bool:
        return self.before is not None and not _are_far_apart(self.share, self.before)


@dataclass(frozen=True, eq=False)
class Comparison:
    """Each cluster's rows that are no anomalies, now and before.

    `against` says what came before: the period before, the model's usual shares, or nothing.
    """

    against: Baseline
    period: Period | None
    now: Floats  # (K,)
    before: Floats
    totals: tuple[float, float]  # of the two, with the rows of clusters that are gone
    rows: int = 0  # now, with the anomalies
    anomalies: int = 0

    @classmethod
    def of(cls, survey: Survey, timeline: Timeline | None, since: Since | None) -> Self:
        """An input is one period, and so is a short history, unless `since` divides it."""
        if timeline is None:
            if since is not None and survey.basis != "input":
                raise OptionError("since", "needs a history, and this model has none")
            return cls._with_usual(survey, None)
        if since is None and (survey.basis == "input" or timeline.traffic.rows.sum() < ROWS_FOR_TRENDS):
            return cls._with_usual(survey, Period(timeline.start, timeline.end, None))
        period = timeline.period(since, survey.model.stream.half_life)
        if period.start == timeline.start and survey.basis == "input":
            return cls._with_usual(survey, period)
        before, now = timeline.binned(timeline.clusters.ordinary, period.edges).T
        rows_before, rows = timeline.binned(timeline.traffic.rows, period.edges)
        odd_before, odd = timeline.binned(timeline.traffic.anomalies, period.edges)
        totals = rows - odd, rows_before - odd_before
        against: Baseline = "period" if min(totals) else "nothing"
        return cls(against, period, now, before, totals, round(rows), round(odd))

    @classmethod
    def _with_usual(cls, survey: Survey, period: Period | None) -> Self:
        now, usual = survey.counts.astype(np.float64), survey.clusters.counts
        counts = survey.rows, survey.anomalies
        if survey.basis == "fit" or not now.any():
            return cls("nothing", period, usual, 0 * usual, (usual.sum(), 0), *counts)
        return cls("usual", period, now, usual, (now.sum(), usual.sum()), *counts)

    def trends(self, group: Ints | None = None) -> list[Trend]:
        """Of each cluster, or of each group of them."""
        now, before = (c if group is None else group_sums(group, c) for c in (self.now, self.before))
        shares = now / (self.totals[0] or 1)
        if self.against == "nothing":
            return [Trend(round(rows), share, None, None) for rows, share in zip(now, shares, strict=True)]
        earlier, moved = before / self.totals[1], _has_moved(now, before, *self.totals)
        ratios = np.divide(shares, earlier, out=np.full(len(now), np.inf), where=earlier > 0)
        return [
            Trend(round(now[k]), shares[k], earlier[k], ratios[k] if moved[k] else None)
            for k in range(len(now))
        ]


def _has_moved(now: Floats, before: Floats, all_now: float, all_before: float) -> Mask:
    """If nothing has changed, a cluster's rows fall into the two periods as all rows do."""
    part = all_now / (all_now + all_before)
    rise, fall = betainc(now + 1e-9, before + 1, part), betainc(before + 1e-9, now + 1, 1 - part)
    significant = np.minimum(rise, fall) < _CHANCE_OF_A_FALSE_TREND / (2 * len(now))
    return np.asarray(significant & _are_far_apart(now / all_now, before / all_before))


def _are_far_apart(share: Floats | float, other: Floats | float) -> Mask:
    return np.asarray(np.maximum(share, other) > _LEAST_TREND * np.minimum(share, other))


def too_many_anomalies(anomalies: float, rows: float, false_alarm_rate: float) -> bool:
    """Twice as many as the false alarm rate explains, and more than chance could add."""
    expected = 2 * false_alarm_rate * rows
    return bool(anomalies > expected + 3 * expected**0.5 + 1)
