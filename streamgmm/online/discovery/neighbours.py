"""Finding a topic that hides in a cluster: a row's nearest neighbours there are also the newest rows."""

import math
from typing import NamedTuple

from streamgmm.mixture.compiling import inner
from streamgmm.mixture.simd import prefetch
from streamgmm.online.block import Floats, Ints, Mask, Records
from streamgmm.online.discovery.codes import encode, squared_steps
from streamgmm.online.discovery.memory import CODE_BLOCK, Codes
from streamgmm.online.discovery.settings import Arrival
from streamgmm.online.discovery.spheres import Space, Spheres, Vectors, distance

_FETCHED_AHEAD = 8  # rows; a cluster's lie all over the memory


class Remembered(NamedTuple):
    """The memory, with each shaped cluster's slots linked from the newest to the oldest."""

    x: Vectors
    slots: Records
    newest: Ints
    previous: Ints
    codes: Codes
    is_coded: Mask


class Search(NamedTuple):
    """Room for one, with an entry for each compared row."""

    distances: Floats
    slots: Ints
    group: Ints  # the result: the row's slot, and those of its neighbours


@inner
def _surprise(drawn: int, newest: int, count: int) -> float:
    """-log of the probability that rows which are drawn from `count` are all among the newest."""
    odds = 1.0
    for earlier in range(drawn):
        odds *= (count - earlier) / (newest - earlier)
    return math.log(odds)


@inner
def _fetch_previous(slot: int, memory: Remembered) -> int:
    """The slot's predecessor, or any slot if it has none. Its code starts on its way to the cache."""
    slot = max(memory.previous[slot], 0)
    for j in range(0, memory.codes.shape[1], CODE_BLOCK):
        prefetch(memory.codes, slot, j)  # type: ignore[call-arg]
    return slot


@inner
def _compare(
    slot: int, cluster_id: int, memory: Remembered, space: Space, rules: Arrival, search: Search
) -> int:
    """List the cluster's latest rows, the newest first, and their distances from this one.

    Returns how many they are, or 0 as soon as too few of the newest are nearer than an older one.
    """
    slots, distances, count = memory.slots, search.distances, 0
    near_copy = rules.near_copy * space.within / space.squared_step
    other, last, ahead = slot, slots[slot]["clock"], slot
    for _ in range(_FETCHED_AHEAD):
        ahead = _fetch_previous(ahead, memory)
    while memory.previous[other] >= 0 and count < rules.compared_rows:
        other, ahead = memory.previous[other], _fetch_previous(ahead, memory)
        if slots[other]["cluster_id"] != cluster_id or 0 < last - slots[other]["clock"] < space.run_rows:
            continue
        if not memory.is_coded[other]:
            encode(memory.x[other], space.resolution, memory.codes[other])
            memory.is_coded[other] = True
        apart = squared_steps(memory.codes[slot], memory.codes[other])
        if apart <= near_copy:
            continue
        if count >= rules.newest_rows:
            nearer = 0
            for age in range(rules.newest_rows):
                nearer += distances[age] < apart
            if nearer < rules.min_neighbours:
                return 0
        search.slots[count], distances[count], last = other, apart, slots[other]["clock"]
        count += 1
    return count


@inner
def newer_neighbours(
    slot: int, cluster_id: int, memory: Remembered, space: Space, rules: Arrival, search: Search
) -> tuple[int, float]:
    """Group a row with its nearest in its cluster, as far as they are among the newest.

    Returns the group's size, and the surprise of that. It goes by ranks within the cluster, so a surge of the
    cluster's usual rows means nothing to it.
    """
    count, distances = _compare(slot, cluster_id, memory, space, rules, search), search.distances
    size, surprise, depth = 0, 0.0, 0
    search.group[0] = slot
    for found in range(1, count):
        age, least = 0, math.inf
        for other in range(count):
            if distances[other] < least:
                age, least = other, distances[other]
        depth = max(depth, age + 1)
        if depth > rules.newest_rows or depth == count:
            break
        search.group[found], distances[age] = search.slots[age], math.inf
        odds = _surprise(found, depth, count)
        if found >= rules.min_neighbours and odds > surprise:
            size, surprise = found + 1, odds
    return size, surprise


@inner
def group_gap(group: Ints, x: Vectors, mean: Vectors, weights: Vectors) -> float:
    """The distance from the group's mean to this one, less what chance adds to it."""
    gap = 0.0
    for feature in range(len(mean)):
        total = squares = 0.0
        for slot in group:
            deviation = float(x[slot, feature] - mean[feature])
            total, squares = total + deviation, squares + deviation * deviation
        gap += weights[feature] * (total * total - squares)
    return gap / (len(group) * (len(group) - 1))


@inner
def hidden_topic(
    slot: int, shaped: Spheres, k: int, memory: Remembered, space: Space, rules: Arrival, search: Search
) -> int:
    """The size of the group of a topic that hides in cluster k, or 0."""
    size, surprise = newer_neighbours(slot, shaped.ids[k], memory, space, rules, search)
    if surprise < space.significance:
        return 0
    least = rules.split_gap * (1 - space.within)
    if memory.slots[slot]["clock"] < shaped.table[k]["whole_until"]:
        # A new topic's episodes differ less from it than it does from the traffic as a whole.
        least = rules.episode_gap * distance(shaped.means[k], space.centre, space)
    return size if group_gap(search.group[:size], memory.x, shaped.means[k], space.weights) > least else 0
