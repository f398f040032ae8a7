"""Topics that have no shape yet: young clusters, which have an ID, and candidates, which have none."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray

from streamgmm.online.block import Ints, Mask, Records, joined, on_host
from streamgmm.online.detectors.geometry import Geometry
from streamgmm.online.discovery.recurrence import Recurrence
from streamgmm.online.discovery.settings import ARRIVAL, DISCOVERY
from streamgmm.online.settings import EMBEDDING_FEATURES

GROUP = np.dtype(
    [
        ("mean_rows", np.float64),  # this and the next six: as for a shaped cluster, in em.py
        ("level_rows", np.float64),
        ("level", np.float64),
        ("level_variance", np.float64),
        ("recent", np.float64),
        ("last_seen", np.int64),
        ("active_until", np.int64),
        ("first_seen", np.int64),  # by the model's clock
        ("occasions", np.int64),  # its rows, with those of one run counted once
        ("last_occasion", np.int64),
        ("earlier", np.int64),  # the rows from before `first_seen` that it would take, at the last count
        ("far", np.int64),  # its rows that were far outliers
        ("flood_rows", np.int64),  # the rows of floods that it was the best cluster for
        ("retry_at", np.int64),  # after there was no room for it
        ("evidence", np.float64),  # the log-odds of its rows against the traffic as a whole
        ("announced", np.bool_),
    ],
    align=True,
)


def within_share(geometry: Geometry) -> float:
    """The share of the total variance that a new topic is expected to have."""
    least = DISCOVERY.min_within if len(geometry.centre) >= EMBEDDING_FEATURES else 1e-6
    return min(max(geometry.within / (geometry.overall + 1e-30), least), DISCOVERY.max_within)


@dataclass(eq=False)
class Groups:
    means: NDArray[Any]  # (n, D): where each expects its next row
    table: Annotated[Records, GROUP]

    @classmethod
    def blank(cls, count: int, like: NDArray[Any]) -> Self:
        return cls(np.zeros((count, like.shape[1]), like.dtype), np.zeros(count, GROUP))

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, which: Mask) -> "Groups":
        return Groups(self.means[which], self.table.compress(which))

    def with_group(self, x: NDArray[Any], clocks: Ints, geometry: Geometry) -> "Groups":
        """With one more, of these rows (n, D)."""
        new = Groups.blank(1, x)
        new.restart(0, x, geometry)
        entry, last = new.table, clocks.max()
        entry["first_seen"], entry["last_seen"] = clocks.min(), last
        entry["recent"] = np.exp((clocks - last) / ARRIVAL.recent_rows).sum()
        entry["active_until"] = ARRIVAL.forever
        return Groups(np.concatenate([self.means, new.means]), joined([self.table, entry]))

    def restart(self, position: int, x: NDArray[Any], geometry: Geometry) -> None:
        """Let one rest on these rows (n, D) alone."""
        within, centre, entry = within_share(geometry), on_host(geometry.centre), self.table[position]
        self.means[position] = centre + (x - centre).sum(0) * (1 - within) / (len(x) * (1 - within) + within)
        entry["mean_rows"], entry["level_rows"] = len(x), 0

    def merge(self, kept: int, absorbed: int) -> None:
        """Count one's rows for the other too."""
        rows, seen = self.table["mean_rows"], self.table["last_seen"]
        rows[kept] += rows[absorbed]
        self.means[kept] += (self.means[absorbed] - self.means[kept]) * (rows[absorbed] / rows[kept])
        seen[kept] = max(seen[kept], seen[absorbed])


@dataclass(eq=False)
class Emerging:
    young: Groups  # in the order of the registry's `young`
    candidates: Groups
    in_runs: bool = False  # whether the traffic comes as the chunks of documents
    paused: bool = False  # whether an `embedding_change` was open at the last check
    recent_births: int = 0  # as of the last check, and beyond the first: calm traffic has a lone one too
    room_wanted: int = 0  # the births since the last update, and at least 1 if the limit has prevented one
    recurrence: Recurrence = field(default_factory=Recurrence)

    @classmethod
    def none(cls, like: NDArray[Any], in_runs: bool) -> Self:
        return cls(Groups.blank(0, like), Groups.blank(0, like), in_runs)

    def drop_candidates(self, held_by: Ints) -> None:
        """Those that have lost most of their rows to a cluster, with which they would go on competing."""
        table = self.candidates.table
        lost = (held_by[held_by > 0, None] == table["first_seen"]).sum(0)
        table[2 * lost > table["mean_rows"]] = 0

    def translate(self, shift: NDArray[Any]) -> None:
        self.young.means += shift
        self.candidates.means += shift
