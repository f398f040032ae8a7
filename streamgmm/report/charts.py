"""The page's charts, as SVG paths that stretch to any size. Their text is left to HTML."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamgmm.online.block import Floats
from streamgmm.report.survey import BINS_BELOW_THRESHOLD, Survey
from streamgmm.report.timeline import Period, Series, Timeline

TOP = 100  # a path is one unit wide for each bin, and this high
_SPARKLINE_BINS, _SPARKLINE_PERIODS = 56, 8
_SPARSE_BIN = 0.25  # of the median bin's rows


@dataclass(frozen=True)
class Curve:
    """A share of the traffic in each bin."""

    path: str
    rows: list[int]
    peak: int  # the bin
    peak_share: float


@dataclass(frozen=True, eq=False)
class Chart:
    timeline: Timeline
    edges: Floats

    @classmethod
    def whole(cls, timeline: Timeline) -> "Chart":
        return cls(timeline, timeline.bins())

    @classmethod
    def for_sparklines(cls, timeline: Timeline, period: Period) -> "Chart":
        """The last few periods, so that the latest can still be seen."""
        start = period.end - _SPARKLINE_PERIODS * (period.end - period.start)
        return cls(timeline, timeline.bins(start, _SPARKLINE_BINS))

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def step(self) -> int:
        return int(self.edges[1] - self.edges[0])

    @property
    def unit(self) -> str:
        return self.timeline.axis.steps[self.step]

    @cached_property
    def rows(self) -> Floats:
        return self.binned(self.timeline.traffic.rows)

    @cached_property
    def anomalies(self) -> Floats:
        return self.binned(self.timeline.traffic.anomalies)

    @property
    def has_averages(self) -> bool:
        """Some buckets are wider than the bins."""
        return bool((self.timeline.ends - self.timeline.starts).max() > self.step)

    @cached_property
    def ticks(self) -> list[tuple[float, str]]:
        return self.timeline.axis.ticks(self.edges[0], self.edges[-1])

    def binned(self, counts: Floats) -> Floats:
        return self.timeline.binned(counts, self.edges)

    def across(self, place: float) -> float:
        """In percent of the chart's width."""
        part = (place - self.edges[0]) / (self.edges[-1] - self.edges[0])
        return round(100 * float(np.clip(part, 0, 1)), 2)

    def name_of(self, number: int) -> str:
        """Of a bin."""
        return self.timeline.axis.span(self.edges[number], self.edges[number + 1])

    def time_of_peak(self, curve: Curve) -> str:
        """No more precisely than the history knows it."""
        start, end = self.edges[curve.peak : curve.peak + 2]
        at = max(np.searchsorted(self.timeline.starts, (start + end) / 2, side="right") - 1, 0)
        first, last = self.timeline.starts[at], self.timeline.ends[at]
        return self.timeline.axis.span(*((first, last) if last - first > self.step else (start, end)))

    def bars(self, counts: Floats, most: float) -> str:
        return _bars(counts, most)

    def volumes(self, series: Series) -> list[tuple[str, str]]:
        """For each of several series, paths for its rows and its anomalies on one scale."""
        pairs = zip(self.binned(series.rows), self.binned(series.anomalies), strict=True)
        return [(_area(rows, rows.max()), _area(anomalies, rows.max())) for rows, anomalies in pairs]

    def curves(self, counts: Floats) -> list[Curve]:
        """From counts (n, T). Each is drawn up to its own peak."""
        binned, ordinary = self.binned(counts), self.rows - self.anomalies
        # A share of very few rows is mostly chance, and would be the peak of every curve.
        shares = binned / np.maximum(ordinary, max(_SPARSE_BIN * np.median(self.rows[self.rows > 0]), 1))
        peaks, whole = shares.argmax(1).tolist(), binned.round().astype(int).tolist()
        return [
            Curve(_area(shares[k], shares[k, peak]), whole[k], peak, binned[k, peak] / max(ordinary[peak], 1))
            for k, peak in enumerate(peaks)
        ]


@dataclass(frozen=True)
class Histogram:
    """Of the anomaly scores, on a logarithmic scale of rows. Places are in percent."""

    ordinary: str
    anomalies: str
    expected: str
    score_ticks: list[tuple[float, float]]
    row_ticks: list[tuple[float, int]]

    @classmethod
    def of(cls, survey: Survey) -> "Histogram":
        heights, expected = (np.log1p(counts) for counts in (survey.histogram, survey.expected_histogram))
        most, is_odd = max(heights.max(), expected[0], 1), np.arange(len(heights)) >= BINS_BELOW_THRESHOLD
        line = "L".join(f"{at + 0.5} {TOP * (1 - height / most):.1f}" for at, height in enumerate(expected))
        scores = survey.edges[:: BINS_BELOW_THRESHOLD // 2]
        rows = [10**power for power in range(1, int(most / np.log(10)) + 1)]
        return cls(
            _bars(heights * ~is_odd, most),
            _bars(heights * is_odd, most),
            f"M{line}",
            [(round(100 * score / scores[-1], 1), score) for score in scores],
            [(round(100 * np.log1p(count) / most, 1), count) for count in rows],
        )


def _bars(values: Floats, most: float) -> str:
    heights = enumerate((TOP * values / most).round(1).tolist())
    return "".join(f"M{at + 0.08:g} {TOP}v{-height}h.84v{height}z" for at, height in heights if height)


def _area(values: Floats, most: float) -> str:
    """Through the middles of the bins. It is closed outside the picture, so that only its top has a line."""
    heights = np.round(TOP * values / (most or 1)).astype(np.int64)
    steps = "".join(f"l1 {step}" for step in (-np.diff(heights)).tolist())
    return f"M-9 {2 * TOP}V{TOP - heights[0]}H.5{steps}h9V{2 * TOP}z"
