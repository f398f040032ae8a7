"""Telling a row's first appearance from its repeats."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from streamgmm.mixture.rows import fingerprints, rounded_fingerprints
from streamgmm.online.block import Ints, Mask, on_host
from streamgmm.online.settings import EMBEDDING_FEATURES, LEARNING


def _find(known: Ints, prints: Ints) -> tuple[Ints, Mask]:
    """Where each belongs among the sorted `known`, and whether it is absent."""
    places = known.searchsorted(prints)
    return places, known.take(places, mode="clip") != prints if len(known) else np.ones(len(prints), np.bool_)


@dataclass(eq=False)
class Repeats:
    step: float
    """Values are rounded to this, as an embedder gives one text slightly different vectors. 0: exact."""
    newer: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # sorted hashes, as is the next
    older: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def for_rows(cls, variance: float, features: int) -> "Repeats":
        """Given the variance within clusters. Only in many dimensions do distinct rows never round alike."""
        rounds = features >= EMBEDDING_FEATURES and variance > 1e-12
        return cls(LEARNING.rounding * variance**0.5 if rounds else 0.0)

    def fingerprints(self, x: Tensor) -> Ints:
        return on_host(rounded_fingerprints(x, 1 / self.step) if self.step else fingerprints(x))

    def first_sightings(self, prints: Ints) -> Mask:
        """Which of these were not seen before, here or earlier. Remembers them all."""
        distinct, at = np.unique(prints, return_index=True)
        places, new = _find(self.newer, distinct)
        self.newer = np.insert(self.newer, places[new], distinct[new])
        first = np.zeros(len(prints), np.bool_)
        first[at] = new & _find(self.older, distinct)[1]
        return first

    def age(self) -> None:
        if len(self.newer) >= LEARNING.repeat_rows:
            self.newer, self.older = np.zeros(0, np.int64), self.newer
