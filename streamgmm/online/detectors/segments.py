"""The segments that have tests of their own, and the state of those tests."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np

from streamgmm.online.block import Floats, Records
from streamgmm.online.detectors.rates import SHIFT, TEST, TESTS, WHOLE
from streamgmm.online.detectors.settings import DETECTION

POOLED = "(other)"
"""The name of all segments beyond the limit, which are tested as one."""

# Each segment's vectors, as positions in `Segments.vectors`.
SUMS = 0  # of the residuals in the present step
USUAL = 1  # their running mean over the earlier steps
OFFSET = 2  # of an open shift
FOLLOWED = 3  # the row whose copies `STUCK` counts
_VECTORS = 4

SEGMENT = np.dtype(
    [
        ("last_seen", np.int64),  # by the model's clock
        ("held", np.bool_),  # whether its shift was open at the last check
        # The others belong to the test for a shift.
        ("steps", np.int64),  # so far
        ("squares", np.float64),  # of the residuals in the present step
        ("moved", np.bool_),  # whether the mean residual jumped in the last step
        ("due", np.bool_),  # whether that step is yet to be examined
    ],
    align=True,
)


@dataclass(eq=False)
class Segments:
    """Position s is the same segment in every field. The first is the whole stream."""

    names: list[str | None] = field(default_factory=lambda: [None])  # any later `None` is a free position
    table: Annotated[Records, SEGMENT] = field(default_factory=lambda: np.zeros(1, SEGMENT))
    flat_tests: Annotated[Records, TEST] = field(default_factory=lambda: np.zeros(TESTS, TEST))
    vectors: Floats = field(default_factory=lambda: np.zeros((_VECTORS, 1, 0)))  # (4, S, D)

    def __post_init__(self) -> None:
        self._positions: dict[str | None, int] = {name: at for at, name in enumerate(self.names)}
        self._positions[None] = WHOLE

    @property
    def tests(self) -> Records:
        """(S, TESTS), as a view."""
        return self.flat_tests.reshape(-1, TESTS)

    def positions(self, names: Sequence[str | None]) -> list[int]:
        """A new name takes a free position, while there is one."""
        known = self._positions
        try:
            return [known[name] for name in names]
        except KeyError:
            new = {name: self._add(name) for name in dict.fromkeys(names) if name not in known}
            return [new.get(name) or known[name] for name in names]

    def make_room(self, features: int) -> None:
        """For vectors of all segments, before rows are tested."""
        shape, wanted = self.vectors.shape, (_VECTORS, len(self.names), features)
        if shape != wanted:
            self.vectors = np.pad(self.vectors, [(0, more) for more in np.subtract(wanted, shape)])

    def drop_silent(self, clock: int) -> None:
        """At the limit, free the positions of segments that are long silent and have no open incident."""
        if POOLED not in self._positions:
            return
        silent = self.table["last_seen"] < clock - DETECTION.segment_patience
        for at in np.flatnonzero(silent & ~self.tests["open"].any(1)).tolist():
            if self.names[at] not in (None, POOLED):
                del self._positions[self.names[at]]
                self.names[at], self.table[at], self.tests[at], self.vectors[:, at : at + 1] = None, 0, 0, 0

    def restart_steps(self) -> None:
        """Drop the followed rows and the present steps' sums, from which a row could be read back."""
        self.vectors[[SUMS, FOLLOWED]] = self.table["squares"] = self.tests["trials"][:, SHIFT] = 0

    def whole_only(self) -> "Segments":
        whole = Segments([None], self.table[:1].copy(), self.tests[WHOLE].copy(), self.vectors[:, :1].copy())
        whole.restart_steps()
        return whole

    def _add(self, name: str | None) -> int:
        if len(self._positions) - (POOLED in self._positions) > DETECTION.max_segments:
            name = POOLED
        if name not in self._positions:
            if len(self._positions) == len(self.names):
                self.names.append(None)
                self.table = np.concatenate([self.table, np.zeros(1, SEGMENT)], dtype=SEGMENT)
                self.flat_tests = np.concatenate([self.flat_tests, np.zeros(TESTS, TEST)], dtype=TEST)
            at = self._positions[name] = self.names.index(None, 1)
            self.names[at] = name
        return self._positions[name]
