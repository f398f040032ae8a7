"""A history as a report uses it: in even bins, and in a period that is compared with the one before."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from streamgmm.errors import OptionError
from streamgmm.online.block import Floats, Ints, Mask, Records
from streamgmm.online.buckets import DAY, HOUR
from streamgmm.online.history import Counts, segment_of
from streamgmm.report.axes import WEEK, Axis, Dates, RowNumbers
from streamgmm.report.since import Since

_MOST_BINS = 220
_LEAST_ROWS_IN_A_BIN = 20  # on average
ROWS_FOR_TRENDS = 2000  # a default period grows until it and the one before have that many
_PERIODS = (HOUR, DAY, WEEK, 30 * DAY, 91 * DAY, 365 * DAY)
_STRAY_SHARE = 0.02  # of the rows, at each end


@dataclass(frozen=True, eq=False)
class Series:
    """Counts (..., T) in each bucket of a timeline."""

    rows: Floats
    anomalies: Floats

    @classmethod
    def of(cls, cells: Records, group: Ints, groups: int, starts: Ints) -> Self:
        """Cells of the group -1 are left out."""
        cells, group = cells[group >= 0], group[group >= 0]
        at, shape = group * len(starts) + np.searchsorted(starts, cells["start"]), (groups, len(starts))
        sums = (np.bincount(at, cells[name], groups * len(starts)) for name in ("rows", "anomalies"))
        return cls(*(total.astype(np.float64).reshape(shape) for total in sums))

    @property
    def ordinary(self) -> Floats:
        return self.rows - self.anomalies


@dataclass(frozen=True)
class Period:
    start: float
    end: float
    before: float | None  # the start of the period before, if that has rows

    @property
    def edges(self) -> Floats:
        """Of the period before and this one."""
        return np.array([self.start if self.before is None else self.before, self.start, self.end])


@dataclass(frozen=True, eq=False)
class Timeline:
    axis: Axis
    starts: Floats  # (T,), of the buckets that have rows
    ends: Floats
    traffic: Series  # (T,), with the rows of clusters that are gone
    clusters: Series  # (K, T)
    segments: Series  # (S, T), by their numbers
    left_out: int  # rows with no place on it

    @classmethod
    def of(cls, counts: Counts, ids: Ints) -> Self | None:
        """For the clusters with these IDs. `None` if no row has been counted."""
        cells = counts.buckets.cells
        if not len(cells):
            return None
        everything = _rows_in(cells) + _rows_in(counts.unplaced)
        cells = cells[_without_strays(cells, counts)]
        starts, segment = np.unique(cells["start"]), segment_of(cells["key"])
        traffic = Series.of(cells, np.where(segment < 0, 0, -1), 1, starts)
        ends = counts.buckets.ends(starts, counts.scale).astype(np.float64)
        if not counts.is_dated:
            ends[-1] = min(ends[-1], starts[-1] + traffic.rows[0, -1])
        position = np.full(max(ids.max(), cells["key"].max()) + 2, -1)
        position[ids] = np.arange(len(ids))
        return cls(
            Dates() if counts.is_dated else RowNumbers(),
            starts.astype(np.float64),
            ends,
            Series(traffic.rows[0], traffic.anomalies[0]),
            Series.of(cells, position[cells["key"].clip(-1)], len(ids), starts),
            Series.of(cells, segment, max(segment.max() + 1, 0), starts),
            everything - _rows_in(cells),
        )

    @property
    def start(self) -> float:
        return float(self.starts[0])

    @property
    def end(self) -> float:
        return float(self.ends[-1])

    def binned(self, counts: Floats, edges: Floats) -> Floats:
        """From (..., T) to (..., B). A bucket's rows are taken to be spread evenly over it."""
        passed = ((edges - self.starts[:, None]) / (self.ends - self.starts)[:, None]).clip(0, 1)
        return counts @ np.diff(passed, axis=1)

    def between(self, counts: Floats, start: float, end: float) -> Floats:
        return self.binned(counts, np.array([start, end]))[..., 0]

    def bins(self, start: float | None = None, most: int = _MOST_BINS) -> Floats:
        """The edges of bins of a natural width, from `start` or the beginning to the end."""
        start = self.start if start is None else max(start, self.start)
        most = min(
            most, max(int(self.between(self.traffic.rows, start, self.end)) // _LEAST_ROWS_IN_A_BIN, 10)
        )
        # Bins narrower than the buckets show steps. For months that is better than losing the weeks.
        widest = (self.ends - self.starts)[self.ends > start].max()
        least = max((self.end - start) / most, min(widest, DAY) if self.axis.is_dated else widest)
        fitting = (step for step in self.axis.steps if step >= least)
        step = next(fitting, max(self.axis.steps))
        if not self.axis.is_dated:
            return np.arange(start // step * step, self.end + step, step)
        # Weeks end with the last day, so that the last bin is not nearly empty.
        end = -(-self.end // min(step, DAY)) * min(step, DAY)
        return end - step * np.arange(-(-(end - start) // step), -1, -1)

    def period(self, since: Since | None, half_life: float) -> Period:
        """It starts with a bucket, so that its counts are exact."""
        start = self._default_start(half_life) if since is None else since.place(self.axis.is_dated, self.end)
        if start >= self.end:
            raise OptionError("since", f"is after the last row ({self.axis.point(self.end)})")
        start = self._edge_near(start, round_down=since is not None and since.kind != "seconds ago")
        before = self._edge_near(2 * start - self.end)
        return Period(start, self.end, before if self.between(self.traffic.rows, before, start) else None)

    def _default_start(self, half_life: float) -> float:
        """A week, or less if the history lacks two, or more if a week has too few rows to tell."""
        half = (self.end - self.start) / 2
        if not self.axis.is_dated:
            return self.end - min(half, max(half_life, ROWS_FOR_TRENDS))
        possible = [length for length in _PERIODS if length <= half]
        for length in [length for length in possible if length >= WEEK] or possible[-1:]:
            edges = self.end - length * np.array([2.0, 1, 0])
            if self.binned(self.traffic.rows, edges).min() >= ROWS_FOR_TRENDS:
                return self.end - length
        return self.end - half

    def _edge_near(self, place: float, round_down: bool = False) -> float:
        """A place that divides no bucket, and is not the end."""
        at = np.searchsorted(self.starts, place, side="right") - 1
        if at < 0 or place >= self.ends[at]:
            return max(place, self.start)
        start, end = float(self.starts[at]), float(self.ends[at])
        return start if round_down or end == self.end or place - start <= end - place else end


def _rows_in(cells: Records) -> int:
    return int(cells["rows"][segment_of(cells["key"]) < 0].sum())


def _without_strays(cells: Records, counts: Counts) -> Mask:
    """Leaves out the few rows that an unusually long gap parts from the rest, unless they came last."""
    if counts.present is None:
        return np.ones(len(cells), np.bool_)
    starts, position = np.unique(cells["start"], return_inverse=True)
    passed = np.bincount(position, cells["rows"]).cumsum()
    first, last = np.searchsorted(passed, [_STRAY_SHARE * passed[-1], (1 - _STRAY_SHARE) * passed[-1]])
    present = max(int(np.searchsorted(starts, counts.present, side="right")) - 1, 0)
    first, last = min(first, present), max(last, present)
    gaps = starts[1:] - counts.buckets.ends(starts, counts.scale)[:-1]
    usual = max(2 * gaps[first:last].max(initial=0), (starts[last] - starts[first]) / 20, HOUR)
    stretch = np.r_[0, (gaps > usual).cumsum()]
    return np.asarray(stretch[position] == stretch[present])
