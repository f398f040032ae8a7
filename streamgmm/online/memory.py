"""A bounded store of rows: the latest ones, and a sample of each cluster's past to compare them with."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from streamgmm.online.block import Block, Records, on_device

RECENT_ROWS = 4096
FAR_ROWS = 1024
"""Far outliers are kept apart, and longer, so that a rare new topic can still gather."""
FAR_P_VALUE = 1e-4
PAST_ROWS = 10_240
MIN_PAST_ROWS_FOR_A_CLUSTER = 16

_GROWTH = 2048

FREE, PAST, RECENT, FAR = range(4)

SLOT = np.dtype(
    [
        ("kind", np.int8),
        ("cluster_id", np.int64),
        ("clock", np.int64),
        ("p_value", np.float64),  # when it came
        ("learned", np.bool_),
        ("luck", np.float64),  # Gumbel noise: those that rank highest by it are a random sample
    ],
    align=True,
)


def past_quota(clusters: int) -> int:
    return max(PAST_ROWS // clusters, MIN_PAST_ROWS_FOR_A_CLUSTER)


def best_of_each(group: NDArray[np.int64], merit: NDArray[np.float64], quota: int) -> NDArray[np.bool_]:
    """A mask of the `quota` entries with the most merit in each group."""
    order = np.argsort(-merit)
    order = order[
        np.argsort(np.unique(group, return_inverse=True)[1].astype(np.uint16)[order], kind="stable")
    ]
    grouped = group[order]
    chosen = np.empty(len(group), np.bool_)
    chosen[order] = np.arange(len(group)) - np.searchsorted(grouped, grouped) < quota
    return chosen


@dataclass(eq=False)
class Memory:
    """Slots that are rewritten in place, so a row costs one copy however long it stays."""

    x: Tensor  # (slots, D), in the frame
    slots: Records
    ids: NDArray[np.object_]
    texts: NDArray[np.object_]

    @classmethod
    def empty(cls, like: Tensor) -> Self:
        return cls(like.new_zeros(0, like.shape[1]), np.zeros(0, SLOT), np.full(0, None), np.full(0, None))

    def where(self, *kinds: int) -> NDArray[np.int64]:
        return np.flatnonzero(np.logical_or.reduce([self.slots["kind"] == kind for kind in kinds]))

    def rows(self, slots: NDArray[np.int64]) -> Tensor:
        return self.x.index_select(0, on_device(slots, self.x))

    def store(self, rows: Block, entries: Records) -> None:
        """Put rows in free slots, with their entries."""
        if (missing := len(rows) - len(self.where(FREE))) > 0:
            missing += -(len(self.slots) + missing) % _GROWTH
            self.x = torch.cat([self.x, self.x.new_zeros(missing, self.x.shape[1])])
            self.slots = np.concatenate([self.slots, np.zeros(missing, SLOT)])
            self.ids, self.texts = (np.append(old, np.full(missing, None)) for old in (self.ids, self.texts))
        slots = self.where(FREE)[: len(rows)]
        self.x.index_copy_(0, on_device(slots, self.x), rows.x)
        self.slots[slots], self.ids[slots], self.texts[slots] = entries, rows.ids, rows.texts

    def admit(
        self,
        rows: Block,
        wanted: NDArray[np.bool_],
        learned: NDArray[np.bool_],
        roster: Records,
        half_life: float,
        rng: np.random.Generator,
    ) -> None:
        """Take in the wanted rows. Those that they push out join their cluster's past, with some luck."""
        notes = rows.notes
        kind = np.where((notes["p_value"] < FAR_P_VALUE) & ~learned, FAR, RECENT)
        kind[~wanted] = FREE
        latest = np.r_[np.flatnonzero(kind == RECENT)[-RECENT_ROWS:], np.flatnonzero(kind == FAR)[-FAR_ROWS:]]
        entries = np.zeros(len(latest), SLOT)
        entries["kind"], entries["learned"] = kind[latest], learned[latest]
        entries["clock"], entries["p_value"] = notes["clock"][latest], notes["p_value"][latest]
        entries["cluster_id"] = roster["id"][notes["cluster"][latest]]
        entries["luck"] = rng.gumbel(size=len(latest)) + math.log(max(wanted.sum(), 1) / max(len(latest), 1))
        self.forget(self._oldest(FAR, FAR_ROWS - int((entries["kind"] == FAR).sum())))
        aged = self._oldest(RECENT, RECENT_ROWS - int((entries["kind"] == RECENT).sum()))
        if len(aged):
            self.slots["kind"][aged] = PAST
            self.thin_past(len(roster), half_life)
        self.store(rows[latest], entries)

    def thin_past(self, clusters: int, half_life: float) -> None:
        """Keep for each cluster a random sample in which a row's chance halves with each half-life."""
        past = self.where(PAST)
        merit = self.slots["luck"][past] + self.slots["clock"][past] * (math.log(2) / half_life)
        self.forget(past[~best_of_each(self.slots["cluster_id"][past], merit, past_quota(clusters))])

    def forget(self, slots: NDArray[np.int64]) -> None:
        self.slots["kind"][slots] = FREE
        self.ids[slots] = self.texts[slots] = None

    def reassign(self, old_id: int, new_id: int | None) -> None:
        """Hand a retired cluster's rows to its heir, or forget them."""
        slots = np.flatnonzero(self.slots["cluster_id"] == old_id)
        if new_id is None:
            self.forget(slots)
        else:
            self.slots["cluster_id"][slots] = new_id

    def _oldest(self, kind: int, room: int) -> NDArray[np.int64]:
        slots = self.where(kind)
        return slots[np.argsort(self.slots["clock"][slots])[: max(len(slots) - room, 0)]]
