"""A bounded store of rows on the host: the latest ones, and a sample of each cluster's past."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray

from streamgmm.online.block import Ints, Mask, Objects, Records, joined
from streamgmm.online.discovery.settings import DISCOVERY

_GROWTH = 2048  # slots
FREE, PAST, RECENT = range(3)

Codes = NDArray[np.int8]
"""See `codes.py`."""
CODE_BLOCK = 64  # bytes; codes are padded to whole ones

SLOT = np.dtype(
    [
        ("kind", np.int8),
        ("learned", np.bool_),  # by a shaped cluster
        ("cluster_id", np.int64),
        ("candidate", np.int64),  # the `first_seen` of the candidate that took it, or 0
        ("clock", np.int64),
        ("time", np.float64),  # the row's own, in seconds since the epoch, or NaN
        ("p_value", np.float64),  # when it came
        ("sampling_key", np.float64),  # Gumbel noise: those that rank highest by it are a random sample
    ],
    align=True,
)


def blank_codes(count: int, features: int) -> Codes:
    """Aligned, since a load across two cache lines costs double."""
    width = features + -features % CODE_BLOCK
    room = np.zeros((count + 1) * width, np.int8)
    return room[-room.ctypes.data % CODE_BLOCK :][: count * width].reshape(count, width)


def past_quota(clusters: int) -> int:
    return max(DISCOVERY.past_rows // clusters, DISCOVERY.min_past_rows)


def _shared_quota(sizes: Ints) -> int:
    """As `past_quota`, where groups of these sizes leave to the others what they cannot use."""
    sizes = np.sort(sizes)
    left = DISCOVERY.past_rows - (sizes.cumsum() - sizes)
    return max(int((left // np.arange(len(sizes), 0, -1)).max()), DISCOVERY.min_past_rows)


def _order_within_groups(group: Ints, key: NDArray[Any]) -> Ints:
    """As `np.lexsort([key, group])` for distinct keys, and several times as fast."""
    order, offset = np.argsort(key), group - group.min(initial=0)
    small = offset if offset.max(initial=0) < 1 << 16 else np.unique(group, return_inverse=True)[1]
    return order[np.argsort(small.astype(np.uint16)[order], kind="stable")]


def top_of_each_group(group: Ints, key: NDArray[Any], quota: int) -> Mask:
    """A mask of the `quota` entries with the highest key in each group."""
    order = _order_within_groups(group, -key)
    grouped = group[order]
    chosen = np.empty(len(group), np.bool_)
    chosen[order] = np.arange(len(group)) - np.searchsorted(grouped, grouped) < quota
    return chosen


@dataclass(eq=False)
class Memory:
    """Slots that are rewritten in place, so a row costs one copy however long it stays."""

    x: NDArray[Any]  # (slots, D), in the frame
    slots: Annotated[Records, SLOT]
    ids: Objects
    texts: Objects

    def __post_init__(self) -> None:
        self._links: tuple[Ints, Ints, Ints] | None = None
        self._free: Ints | None = None
        self._room: NDArray[Any] = self.x
        self._codes = blank_codes(0, 1)
        self._is_coded, self._resolution = np.zeros(len(self.x), np.bool_), np.zeros(0)

    @classmethod
    def empty(cls, like: NDArray[Any]) -> Self:
        return cls(like[:0].copy(), np.zeros(0, SLOT), np.full(0, None), np.full(0, None))

    def where(self, kind: int) -> Ints:
        return np.flatnonzero(self.slots["kind"] == kind)

    def free(self) -> Ints:
        if self._free is None:
            self._free = self.where(FREE)
        return self._free

    def used(self) -> Ints:
        return np.flatnonzero(self.slots["kind"])

    def of_cluster(self, cluster_id: int) -> Ints:
        """Its slots, the oldest first."""
        slots = np.flatnonzero(self.slots["cluster_id"] == cluster_id)
        slots = slots[self.slots["kind"][slots] != FREE]
        return np.asarray(slots[np.argsort(self.slots["clock"][slots], kind="stable")])

    def of_clusters(self, ids: Ints | list[int]) -> Ints:
        slots = np.flatnonzero(self.slots["cluster_id"] >= min(ids))  # mostly they are young, and this is few
        return slots.compress(
            np.isin(self.slots["cluster_id"][slots], ids) & (self.slots["kind"][slots] != FREE)
        )

    def add(self, x: NDArray[Any], entries: Records, ids: Objects, texts: Objects) -> Ints:
        """Put rows in the first free slots, and return those."""
        if (missing := len(x) - len(free := self.free())) > 0:
            missing += -(len(self.slots) + missing) % _GROWTH
            free = np.r_[free, len(self.slots) + np.arange(missing)]
            self._grow(missing)
        slots, self._free, entries["kind"] = free[: len(x)], free[len(x) :], RECENT
        self.x[slots], self.ids[slots], self.texts[slots] = x, ids, texts
        self.slots.put(slots, entries)
        self._is_coded[slots] = False
        return slots

    def _grow(self, more: int) -> None:
        """`x` is a view of a larger array, whose untouched pages cost nothing. So it is seldom copied."""
        count = len(self.x) + more
        if self.x.base is not self._room or len(self._room) < count:
            self._room = np.zeros((count + 2 * DISCOVERY.past_rows, self.x.shape[1]), self.x.dtype)
            self._room[: len(self.x)] = self.x
        self.x, self._is_coded = self._room[:count], np.pad(self._is_coded, (0, more))
        self.slots = joined([self.slots, np.zeros(more, SLOT)])
        self.ids, self.texts = (np.append(old, np.full(more, None)) for old in (self.ids, self.texts))

    def translate(self, shift: NDArray[Any]) -> None:
        self.x += shift
        self._is_coded[:] = False

    def codes(self, resolution: NDArray[Any]) -> tuple[Codes, Mask]:
        """Room for each slot's code at this resolution, and which slots have theirs."""
        if len(self._codes) < len(self.x) or not np.array_equal(resolution, self._resolution):
            self._codes, self._resolution = blank_codes(*self._room.shape), resolution
            self._is_coded[:] = False
        return self._codes, self._is_coded

    def links(self, cluster_ids: Ints, until: int) -> tuple[Ints, Ints]:
        """Each of these clusters' newest slot, and each slot's predecessor in its cluster; -1 for none.

        They cover the rows up to the clock `until`. The caller links the later ones, in place.
        """
        if self._links is None or not np.array_equal(self._links[0], cluster_ids):
            self._links = cluster_ids, *self._link(cluster_ids, until)
        _, newest, previous = self._links
        if len(previous) < len(self.slots):
            previous = np.pad(previous, (0, len(self.slots) - len(previous)))
            self._links = cluster_ids, newest, previous
        return newest, previous

    def _link(self, cluster_ids: Ints, until: int) -> tuple[Ints, Ints]:
        used = np.flatnonzero((self.slots["kind"] != FREE) & (self.slots["clock"] <= until))
        # A fit's rows have one clock, and an order that must not pass for that of time.
        age = self.slots["clock"][used] + np.arctan(self.slots["sampling_key"][used]) / 4
        used = used[_order_within_groups(self.slots["cluster_id"][used], age)]
        owner, previous = self.slots["cluster_id"][used], np.full(len(self.slots), -1)
        previous[used[1:]] = np.where(owner[1:] == owner[:-1], used[:-1], -1)
        first, end = (np.searchsorted(owner, cluster_ids, side) for side in ("left", "right"))
        return np.where(end > first, np.r_[-1, used][end], -1), previous

    def thin(self, candidates: Ints, half_life: float, rng: np.random.Generator) -> None:
        """Move all but the latest rows to the past, and keep of that a sample for each cluster and candidate.

        A row's chance to stay halves with each half-life.
        """
        slots, recent = self.slots, self.where(RECENT)
        if len(recent) < DISCOVERY.recent_rows + DISCOVERY.thinned_together:
            return
        aged = recent[np.argsort(slots["clock"][recent])[: -DISCOVERY.recent_rows]]
        slots["kind"][aged], slots["sampling_key"][aged] = PAST, rng.gumbel(size=len(aged))
        past = self.where(PAST)
        candidate = slots["candidate"][past]
        is_followed = np.isin(candidate, candidates[candidates > 0])
        group = np.where(is_followed, -candidate, slots["cluster_id"][past])
        key = slots["sampling_key"][past] + slots["clock"][past] * (math.log(2) / half_life)
        quota = _shared_quota(np.unique(group, return_counts=True)[1])
        self.forget(past[~top_of_each_group(group, key, quota)])

    def forget(self, slots: Ints) -> None:
        self.slots["kind"][slots], self._links, self._free = FREE, None, None
        self.ids[slots] = self.texts[slots] = None

    def erase_free_slots(self) -> None:
        """They still hold the rows that have left them."""
        self.x[self.free()], self._codes = 0, blank_codes(0, 1)

    def reassign(self, slots: Ints, heir: int | None) -> None:
        """Hand retired clusters' rows to their heir, or forget them."""
        if heir is None:
            self.forget(slots)
        else:
            self.slots["cluster_id"][slots], self._links = heir, None
