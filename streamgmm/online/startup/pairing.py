"""Joining the rows of two embedders by their ids."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from streamgmm.errors import InputError
from streamgmm.mixture.rows import Array
from streamgmm.online.block import Ints, plain_id

MIN_PAIRS = 200
"""With fewer, not even two would lie beyond the default threshold."""

MAX_PAIRS = 16_384
"""More would improve neither the map nor the calibration."""

_AMBIGUOUS = -1


@dataclass(frozen=True, eq=False)
class Pairing:
    old: Ints  # positions among the old rows
    new: Ints  # and of the same ids among the new rows, ascending
    n_old_only: int  # this and the next two count ids
    n_new_only: int
    n_ambiguous: int  # that one side gives to different vectors, so that nothing tells which is meant

    @classmethod
    def by_id(cls, old_x: Array, old_ids: Iterable[Any], new_x: Array, new_ids: Iterable[Any]) -> Self:
        """Refuses too few pairs."""
        old, new = _positions(old_x, old_ids), _positions(new_x, new_ids)
        common = np.array([(old[key], at) for key, at in new.items() if key in old], np.int64).reshape(-1, 2)
        pairs = common[(common != _AMBIGUOUS).all(1)]
        counts = len(old) - len(common), len(new) - len(common)
        pairing = cls(pairs[:, 0], pairs[:, 1], *counts, len(common) - len(pairs))
        if len(pairs) < MIN_PAIRS:
            raise InputError(f"{pairing}. A migration needs at least {MIN_PAIRS} pairs, and 5,000 are better")
        return pairing

    def thinned(self) -> tuple[Ints, Ints]:
        """The old and new positions of as many pairs as can be used, drawn at random and kept in order."""
        drawn = np.sort(np.random.default_rng(0).permutation(len(self.new))[:MAX_PAIRS])
        return self.old[drawn], self.new[drawn]

    def __str__(self) -> str:
        left_out = {
            "only among the old rows": self.n_old_only,
            "only among the new rows": self.n_new_only,
            "given to different vectors": self.n_ambiguous,
        }
        causes = ", ".join(f"{count:,} {cause}" for cause, count in left_out.items() if count)
        return f"{len(self.new):,} rows are paired by id" + f"; ids left out: {causes}" * bool(causes)


def _positions(x: Array, ids: Iterable[Any]) -> dict[str, int]:
    """Where each id first stands. One format's 7 is another's 7.0 or "7", and a null is no id."""
    first: dict[str, int] = {}
    for at, given in enumerate(ids):
        if given is None or (row_id := plain_id(given)) != row_id:
            continue
        key = str(int(row_id) if isinstance(row_id, float) and row_id.is_integer() else row_id)
        earlier = first.setdefault(key, at)
        if earlier not in (at, _AMBIGUOUS) and not _is_same_vector(x[earlier], x[at]):
            first[key] = _AMBIGUOUS
    return first


def _is_same_vector(a: Any, b: Any) -> bool:
    """But for an embedder's noise from one call to the next."""
    return bool(abs(a - b).max() <= 0.01 * abs(a).max())
