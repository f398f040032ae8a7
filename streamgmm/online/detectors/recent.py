"""The latest rows, which a test looks back on when it decides and from which an alert takes its samples."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from streamgmm.limits import MAX_TEXT_CHARS, clip_text
from streamgmm.online.block import META, Ints, Mask, Objects, Records, plain_id
from streamgmm.online.detectors.rates import WHOLE


class Kept(tuple[Any, ...]):
    """The names of a row's kept fields, and then their values. It becomes JSON when stored or shown."""

    __slots__ = ()

    def __str__(self) -> str:
        names, *values = self
        return json.dumps(dict(zip(names, map(_clipped, values), strict=True)))

    @classmethod
    def of_rows(cls, columns: Mapping[str, Sequence[Any]], count: int) -> Objects:
        return np.fromiter(map(cls, zip(repeat(tuple(columns)), *columns.values())), object, count)


def _clipped(value: Any) -> Any:
    """As JSON can hold it, and no longer than a text."""
    text = json.dumps(value, default=plain_id)
    if len(text) > MAX_TEXT_CHARS:
        return clip_text(value if isinstance(value, str) else text)
    return json.loads(text, parse_constant=lambda _: None)


def _none() -> Objects:
    return np.full(0, None)


@dataclass(eq=False)
class Recent:
    """Rows on the host. `make_room` makes a ring of them, whose free places have the clock 0."""

    x: NDArray[Any] = field(default_factory=lambda: np.zeros((0, 0)))  # (n, D), in the frame
    meta: Annotated[Records, META] = field(default_factory=lambda: np.zeros(0, META))
    ids: Objects = field(default_factory=_none)
    texts: Objects = field(default_factory=_none)
    kept: Objects = field(default_factory=_none)  # `Kept`, its JSON, or None
    added: int = 0  # so far

    def __len__(self) -> int:
        return len(self.meta)

    def __getitem__(self, which: slice | Ints | Mask) -> "Recent":
        return Recent(self.x[which], self.meta[which], self.ids[which], self.texts[which], self.kept[which])

    @property
    def holds_text(self) -> bool:
        return bool(self.texts.any() or self.kept.any())

    def make_room(self, size: int, like: NDArray[Any]) -> None:
        if (missing := size - len(self.meta)) > 0:
            self.x = np.pad(self.x.astype(like.dtype), ((0, missing), (0, like.shape[1] - self.x.shape[1])))
            self.meta = np.concatenate([self.meta, np.zeros(missing, META)], dtype=META)
            labels = self.ids, self.texts, self.kept
            self.ids, self.texts, self.kept = (np.append(old, [None] * missing) for old in labels)

    def add_labels(self, rows: "Recent", which: slice | Ints) -> None:
        """The ids, texts and kept fields of these rows, whose numbers the compiled loop has just put in."""
        ids, size = rows.ids[which], len(self.meta)
        start, self.added = self.added % size, self.added + len(ids)
        end = start + len(ids)
        places: Any = slice(start, end) if end <= size else np.arange(start, end) % size  # the last one wins
        self.ids[places], self.texts[places] = ids, rows.texts[which]
        self.kept[places] = rows.kept[which]

    def of_segment(self, segment: int) -> Mask:
        return np.asarray((self.meta["segment"] == segment) | (segment == WHOLE))

    def latest(self, which: Mask, count: int) -> "Recent":
        """Copies of so many of these rows, the oldest first."""
        places = np.flatnonzero(which & (self.meta["clock"] > 0))
        return self[places[np.argsort(self.meta["clock"][places])[-count:]]]

    def kept_at(self, clocks: Ints) -> Objects:
        """The kept fields of the rows with these clocks, where they are still here."""
        kept = np.empty(len(clocks), object)
        theirs, ours = np.nonzero(clocks[:, None] == self.meta["clock"])
        kept[theirs] = self.kept[ours]
        return kept

    def forget(self, ids: Collection[str]) -> None:
        gone = [
            at for at, row_id in enumerate(self.ids) if row_id is not None and str(plain_id(row_id)) in ids
        ]
        self.x[gone], self.meta[gone] = 0, 0
        self.ids[gone] = self.texts[gone] = self.kept[gone] = None
