"""The row-by-row part of discovery, compiled by Numba: which cluster takes a row, and is a topic forming?"""

import math
from typing import Any, NamedTuple

import numpy as np

from streamgmm.mixture.compiling import compiled, inner
from streamgmm.online.block import Floats, Ints, Mask
from streamgmm.online.discovery.candidates import candidate_for, is_topic
from streamgmm.online.discovery.codes import encode
from streamgmm.online.discovery.memory import Codes, blank_codes
from streamgmm.online.discovery.neighbours import Remembered, Search, hidden_topic
from streamgmm.online.discovery.settings import Arrival
from streamgmm.online.discovery.spheres import (
    Row,
    Space,
    Spheres,
    Vectors,
    add_level,
    compete,
    count_row,
    learn,
    log_odds,
    root_distance,
    score,
    total_odds,
)


class Rows(NamedTuple):
    x: Vectors  # (n, D)
    clock: Ints
    cluster: Ints  # the position of the mixture's choice
    slot: Ints  # in the memory; -1 for a row that is only answered
    fresh: Mask  # no repeat
    searched: Mask  # whether it may open or join a candidate
    compared: Mask  # whether to look for a hidden topic among its neighbours
    remembered: Ints  # how many rows the memory holds, with this one
    # The next three are the answer.
    choice: Ints  # a position among the shaped clusters, and after them the young
    posterior: Floats  # where that is not the mixture's choice
    z_score: Floats  # by a young cluster that fits it best; otherwise infinite


class Scratch(NamedTuple):
    code: Codes  # of a row that has no slot
    is_host: Mask  # for each cluster
    search: Search

    @classmethod
    def of(cls, features: int, most_clusters: int, rules: Arrival) -> "Scratch":
        search = Search(np.empty(rules.compared_rows), *np.empty((2, rules.compared_rows), np.int64))
        return cls(blank_codes(1, features)[0], np.empty(most_clusters, np.bool_), search)


@inner
def _answer(
    rows: Rows, i: int, row: Row, shaped: Spheres, young: Spheres, space: Space, rules: Arrival
) -> float:
    """Fill in a row's answer. Returns the score of its cluster."""
    even = (1 - rules.recency) / (len(shaped.ids) + len(young.ids))
    favourite = rows.cluster[i]
    own = score(row, shaped, favourite, even, space, rules)
    k, best = compete(row, shaped, even, own, space, rules)
    j, best = compete(row, young, even, best, space, rules)
    rows.choice[i], rows.z_score[i] = len(shaped.ids) + j if j >= 0 else k if k >= 0 else favourite, math.inf
    if rows.choice[i] != favourite:
        total = total_odds(row, shaped, even, best, space, rules) + total_odds(
            row, young, even, best, space, rules
        )
        total += math.exp(own - best) * (shaped.table[favourite]["active_until"] < row.clock)
        rows.posterior[i] = 1 / max(total, 1)
    return best


@inner
def _fits_better(
    x: Vectors, young: Spheres, j: int, shaped: Spheres, k: int, space: Space, rules: Arrival
) -> bool:
    """Recent traffic has no say in who learns a row, or a busy cluster would grow until it held them all."""
    return log_odds(x, young, j, space) > max(log_odds(x, shaped, k, space), rules.least_fit)


@inner
def _z_score(entry: Any, root: float, space: Space, rules: Arrival) -> float:
    """By a young cluster's own level and variance, with the usual ones standing in for rows that it lacks."""
    rows, usual = entry["level_rows"], space.within ** (1 / 3)
    level = (rows * entry["level"] + rules.level_prior_rows * usual) / (rows + rules.level_prior_rows)
    variance = rows * entry["level_variance"] + rules.variance_prior_rows * (space.deviation * level) ** 2
    return float((root - level) / math.sqrt(variance / (rows + rules.variance_prior_rows)))


@inner
def _join_young(
    rows: Rows, i: int, row: Row, young: Spheres, j: int, learns: bool, space: Space, rules: Arrival
) -> None:
    root = root_distance(row.x, young, j, space)
    rows.z_score[i] = _z_score(young.table[j], root, space, rules)
    if learns:
        add_level(young.table[j], root)
        learn(row, young, j, space, space.run_rows if rows.fresh[i] else rules.repeat_pause)


@inner
def _may_be_mixed(entry: Any, space: Space, rules: Arrival) -> bool:
    """Whether a young cluster is wider than a topic, asked each time that its rows have doubled."""
    rows = int(entry["mean_rows"])
    is_due = rules.bisection_rows[0] <= rows <= rules.bisection_rows[1] and rows & (rows - 1) == 0
    return bool(is_due and entry["level"] ** 3 > space.within)


@inner
def _encode_means(spheres: Spheres, space: Space) -> None:
    for k in spheres.contenders:
        encode(spheres.means[k], space.resolution, spheres.codes[k])


@compiled
def run(
    start: int,
    rows: Rows,
    shaped: Spheres,
    young: Spheres,
    candidates: Spheres,
    memory: Remembered,
    space: Space,
    rules: Arrival,
    scratch: Scratch,
) -> tuple[int, int, int]:
    """Answer and learn rows from `start` on, until one needs the registry. Returns its position, or the end.

    Then come the size of the search's group, if that is a topic, and the candidate that is one, or -1. With
    neither, the row's young cluster may have to be bisected.
    """
    _encode_means(shaped, space)
    _encode_means(young, space)
    _encode_means(candidates, space)
    for i in range(start, len(rows.clock)):
        slot, favourite = rows.slot[i], rows.cluster[i]
        row = Row(rows.x[i], memory.codes[slot] if slot >= 0 else scratch.code, rows.clock[i])
        encode(row.x, space.resolution, row.code)
        best = _answer(rows, i, row, shaped, young, space, rules)
        k, j = rows.choice[i], rows.choice[i] - len(shaped.ids)
        poor_fit = rules.episode_fit if row.clock < shaped.table[favourite]["whole_until"] else rules.poor_fit
        is_poor = slot >= 0 and rows.searched[i] and memory.slots[slot]["p_value"] <= poor_fit
        c = candidate_for(row, best, candidates, space, rules) if is_poor else -1
        goes_to_young = j >= 0 and _fits_better(row.x, young, j, shaped, favourite, space, rules)
        if goes_to_young:
            _join_young(rows, i, row, young, j, slot >= 0 and c < 0, space, rules)
        if slot < 0:
            continue
        entry, memory.is_coded[slot] = memory.slots[slot], True
        if goes_to_young:
            entry["cluster_id"] = young.ids[j]
        else:
            memory.previous[slot], memory.newest[favourite] = memory.newest[favourite], slot
        if c >= 0:
            entry["candidate"] = candidates.table[c]["first_seen"]
            candidates.table[c]["far"] += entry["p_value"] < rules.far_p_value
            if is_topic(
                candidates, c, (shaped, young), rows.remembered[i], memory, space, rules, scratch.is_host
            ):
                return i, 0, c
            continue
        if j >= 0:
            count_row(young.table[j], row.clock, rules)
        else:
            count_row(shaped.table[k], row.clock, rules)
        if goes_to_young and _may_be_mixed(young.table[j], space, rules):
            return i, 0, -1
        if rows.compared[i] and not goes_to_young:
            size = hidden_topic(slot, shaped, favourite, memory, space, rules, scratch.search)
            if size:
                return i, size, -1
    return len(rows.clock), 0, -1
