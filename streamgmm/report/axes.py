"""The two kinds of timeline, in dates and in row numbers, and how places on each are written."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import ClassVar

import numpy as np

from streamgmm.online.buckets import DAY, HOUR, Width

WEEK = 7 * DAY
_A_MONDAY = 4 * DAY
_MOST_TICKS = 8
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
"""The page is in English, and `strftime` would follow the locale."""

Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Dates:
    """Places are seconds since the epoch, and are written in UTC."""

    is_dated: ClassVar[bool] = True
    steps: ClassVar[dict[int, str]] = {
        60: "minute",
        600: "10 minutes",
        HOUR: "hour",
        6 * HOUR: "6 hours",
        DAY: "day",
        WEEK: "week",
        4 * WEEK: "4 weeks",
        52 * WEEK: "52 weeks",
    }

    def point(self, place: float, step: float = 0) -> str:
        """As precisely as suits bins of that width."""
        at = _moment(place)
        day = f"{at.day} {_MONTHS[at.month - 1]} {at.year}"
        return day if step >= DAY else f"{day}, {at:%H:%M}"

    def span(self, start: float, end: float) -> str:
        if end - start == DAY and start % DAY == 0:
            return self.point(start, DAY)
        if end - start >= 3 * DAY:
            first, last = self.point(start, DAY), self.point(end - 1, DAY)
            shared = last[-9:] if first[-9:] == last[-9:] else last[-5:]  # the month and year, or the year
            return f"{first.removesuffix(shared)} to {last}"
        first, last = self.point(start), self.point(end)
        return f"{first} to {last[-5:] if start // DAY == (end - 1) // DAY else last}"

    def ticks(self, start: float, end: float) -> Ticks:
        least = (end - start) / _MOST_TICKS
        for step in (60, 300, 900, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 2 * DAY, WEEK, 2 * WEEK):
            if step >= least:
                places = np.arange(start + (_A_MONDAY - start) % step, end, step)
                return [(at, self.point(at)[-5:] if at % DAY else self.point(at, DAY)[:-5]) for at in places]
        months = next((n for n in (1, 2, 3, 6) if n * 30 * DAY >= least), 12 * int(least // (366 * DAY) + 1))
        firsts = np.unique(Width("M").floor(np.arange(start, end, DAY).astype(np.int64)))
        return [
            (at, f"{_MONTHS[day.month - 1]} {day.year}" if months < 12 else str(day.year))
            for at in firsts[firsts >= start].tolist()
            if (12 * (day := _moment(at)).year + day.month - 1) % months == 0
        ]


@dataclass(frozen=True)
class RowNumbers:
    """A place is the number of rows before it."""

    is_dated: ClassVar[bool] = False
    steps: ClassVar[dict[int, str]] = {
        n: f"{n:,} rows" for digits in range(2, 13) for n in (10**digits, 2 * 10**digits, 5 * 10**digits)
    }

    def point(self, place: float, step: float = 0) -> str:
        return f"row {place:,.0f}"

    def span(self, start: float, end: float) -> str:
        return f"rows {start + 1:,.0f} to {end:,.0f}"

    def ticks(self, start: float, end: float) -> Ticks:
        step = next(step for step in self.steps if step >= (end - start) / _MOST_TICKS)
        return [(at, f"{at:,.0f}") for at in np.arange(-(-start // step) * step, end, step)]


Axis = Dates | RowNumbers


def _moment(place: float) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=float(place))
