"""Telling texts that keep coming back, as the lines of a log do, from a flood of one vector.

Repeats are not learned. But where many different rows fit poorly and repeat, a topic may consist of one
text, and its repeats are then all that shows it.
"""

from dataclasses import dataclass, field

import numpy as np

from streamgmm.online.block import Ints, Mask
from streamgmm.online.discovery.settings import DISCOVERY


@dataclass(eq=False)
class Recurrence:
    """The latest repeats that fit poorly, in the order of time."""

    fingerprints: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    clocks: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    is_usual: bool = False  # as of the last check: whether repeats count as evidence of a topic

    def floods(self, fingerprints: Ints, clocks: Ints) -> Mask:
        """Note these repeats, and say which are of a vector that has become a flood."""
        back, known = DISCOVERY.flood_copies, len(self.clocks)
        self.fingerprints, self.clocks = np.r_[self.fingerprints, fingerprints], np.r_[self.clocks, clocks]
        order, flood = np.argsort(self.fingerprints, kind="stable"), np.zeros(len(self.clocks), np.bool_)
        later, earlier = order[back:], order[:-back]
        is_soon = self.clocks[later] - self.clocks[earlier] <= DISCOVERY.flood_rows
        flood[later] = is_soon & (self.fingerprints[later] == self.fingerprints[earlier])
        self._forget(clocks[-1])
        return flood[known:]

    def review(self, clock: int) -> None:
        self._forget(clock)
        repeats = np.unique(self.fingerprints, return_counts=True)[1]
        # Once they have their clusters, few of the lines that repeat still fit poorly.
        least = 1 if self.is_usual else DISCOVERY.recurring_vectors
        self.is_usual = bool((repeats >= DISCOVERY.recurring_repeats).sum() >= least)

    def _forget(self, clock: int) -> None:
        kept = self.clocks > clock - DISCOVERY.recent_rows
        self.fingerprints, self.clocks = self.fingerprints[kept], self.clocks[kept]
