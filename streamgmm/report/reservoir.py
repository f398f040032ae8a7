"""A bounded sample of any number of rows, which is the same for any batches and any order."""

import numpy as np

from streamgmm.online.block import Ints, Mask, Records
from streamgmm.online.discovery.memory import past_quota, top_of_each_group
from streamgmm.report.sample import Sample

STRANGEST_ROWS = 20
_MOST_IN_A_GROUP = 600
_ANOMALIES = -1  # the group that they all share
_MOST_WAITING_ROWS, _MOST_WAITING_BATCHES = 4096, 256


class Reservoir:
    """Distinct rows: the strangest, and those with the highest sampling keys in each group.

    A group is a cluster's ordinary rows, or all anomalies.
    """

    def __init__(self, empty: Sample, clusters: int) -> None:
        self._kept = empty
        self._waiting: list[Sample] = []
        self._quota = min(past_quota(clusters), _MOST_IN_A_GROUP)
        # What a row must beat, once its group or the list of the strangest is full.
        self._least_key, self._least_score = np.zeros(clusters + 1), -np.inf

    @property
    def sample(self) -> Sample:
        if self._waiting:
            self._thin()
        return self._kept

    def wants(self, facts: Records) -> Mask:
        """The rows that are worth adding."""
        is_drawn = facts["sampling_key"] > self._least_key[_groups(facts)]
        return np.asarray(is_drawn | (facts["score"] > self._least_score))

    def add(self, rows: Sample) -> None:
        self._waiting.append(rows)
        if sum(map(len, self._waiting)) >= _MOST_WAITING_ROWS or len(self._waiting) >= _MOST_WAITING_BATCHES:
            self._thin()

    def _thin(self) -> None:
        pool, self._waiting = Sample.join([self._kept, *self._waiting]), []
        distinct = np.unique(pool.facts["sampling_key"], return_index=True)[1]
        facts = pool.facts[distinct]
        drawn = top_of_each_group(_groups(facts), facts["sampling_key"], self._quota)
        drawn[np.flatnonzero(facts["flagged"])[-_MOST_IN_A_GROUP:]] = True
        self._raise_least_keys(facts[drawn])
        strangest = np.argsort(-facts["score"], kind="stable")[:STRANGEST_ROWS]
        drawn[strangest] = True
        if len(strangest) == STRANGEST_ROWS:
            self._least_score = facts["score"][strangest[-1]]
        self._kept = pool[distinct[drawn]]

    def _raise_least_keys(self, drawn: Records) -> None:
        """From rows in the order of their keys."""
        groups, first, sizes = np.unique(_groups(drawn), return_index=True, return_counts=True)
        full = sizes >= np.where(groups == _ANOMALIES, _MOST_IN_A_GROUP, self._quota)
        self._least_key[groups[full]] = drawn["sampling_key"][first[full]]


def _groups(facts: Records) -> Ints:
    return np.where(facts["flagged"], _ANOMALIES, facts["cluster"])
