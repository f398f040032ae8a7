"""Candidates: groups of rows that fit no cluster. One becomes a topic if its rows are bunched in time."""

import math
from typing import Any

from streamgmm.mixture.compiling import inner
from streamgmm.online.block import Mask
from streamgmm.online.discovery.neighbours import Remembered
from streamgmm.online.discovery.settings import Arrival
from streamgmm.online.discovery.spheres import (
    Row,
    Space,
    Spheres,
    add_level,
    background,
    compete,
    count_row,
    learn,
    log_odds,
    recent_count,
    root_distance,
)


@inner
def _open(clock: int, candidates: Spheres, space: Space, rules: Arrival) -> int:
    """In place of the one that has least to show for its time."""
    table, k, least = candidates.table, 0, math.inf
    for other in range(len(table)):
        standing = table[other]["last_seen"] + rules.candidate_patience * table[other]["mean_rows"]
        if standing < least:
            k, least = other, standing
    entry = table[k]
    entry["first_seen"] = entry["last_seen"] = clock
    entry["mean_rows"] = entry["recent"] = entry["evidence"] = 0
    entry["level_rows"] = entry["level"] = entry["level_variance"] = 0
    entry["occasions"] = entry["earlier"] = entry["far"] = entry["retry_at"] = 0
    entry["active_until"], entry["last_occasion"] = rules.forever, clock - space.run_rows
    for j in range(len(space.centre)):
        candidates.means[k, j] = space.centre[j]
    return k


@inner
def candidate_for(row: Row, score: float, candidates: Spheres, space: Space, rules: Arrival) -> int:
    """The candidate that takes a row whose cluster has this score, or -1. It may be opened for it."""
    c, best = compete(row, candidates, rules.candidate_share, score, space, rules)
    if best < background(row.x, space) + rules.opening_odds:
        c = _open(row.clock, candidates, space, rules)
    elif c >= 0:
        add_level(candidates.table[c], root_distance(row.x, candidates, c, space))
        candidates.table[c]["evidence"] += log_odds(row.x, candidates, c, space)
    else:
        return -1
    count_row(candidates.table[c], row.clock, rules)
    learn(row, candidates, c, space, space.run_rows)
    return c


@inner
def binomial_surprise(hits: int, misses: int, chance: float) -> float:
    """-log of the probability of so many hits or more."""
    trials, tail = hits + misses, 1e-300
    for k in range(hits, trials + 1):
        log_choices = math.lgamma(trials + 1) - math.lgamma(k + 1) - math.lgamma(trials - k + 1)
        tail += math.exp(log_choices + k * math.log(chance) + (trials - k) * math.log1p(-chance))
    return -math.log(tail)


@inner
def _is_new(entry: Any, clock: int, remembered: int, space: Space, rules: Arrival) -> bool:
    """Whether too many of the rows that a candidate would hold have come since it was opened.

    Rows that are far from every cluster need only be enough, however slowly they came. They must be as
    close together as a cluster's, since in a few dimensions any region gathers strays in the end.
    """
    is_tight = entry["level"] ** 3 < rules.far_width * space.within
    if is_tight and min(entry["far"], entry["occasions"]) >= rules.far_rows:
        return True
    chance = min((clock - entry["first_seen"]) / remembered, 0.99)
    return binomial_surprise(entry["occasions"] - 1, entry["earlier"], chance) > space.significance


@inner
def _stands_out(candidates: Spheres, c: int, clock: int, rules: Arrival) -> bool:
    """The more of the recent rows fit no cluster, the closer together some of them lie by chance."""
    strays = 0.0
    for other in range(len(candidates.table)):
        strays += recent_count(candidates.table[other], clock, rules) * (other != c)
    return bool(candidates.table[c]["evidence"] > rules.stray_nats * strays + rules.least_evidence)


@inner
def _earlier_rows(
    candidates: Spheres, k: int, hosts: Spheres, memory: Remembered, space: Space, is_host: Mask
) -> int:
    """How many rows from before it was opened a candidate would take from the clusters of its members."""
    opened, slots, taken = candidates.table[k]["first_seen"], memory.slots, 0
    for host in range(len(hosts.ids)):
        is_host[host] = False
    for row in slots:
        for host in range(len(hosts.ids) if row["candidate"] == opened and row["kind"] else 0):
            is_host[host] |= hosts.ids[host] == row["cluster_id"]
    for host in range(len(hosts.ids)):
        for slot in range(len(slots) if is_host[host] else 0):
            row = slots[slot]
            if row["cluster_id"] == hosts.ids[host] and row["kind"] and row["clock"] < opened:
                ours = log_odds(memory.x[slot], candidates, k, space)
                taken += ours > 0 and ours > log_odds(memory.x[slot], hosts, host, space)
    return taken


@inner
def is_topic(
    candidates: Spheres,
    c: int,
    hosts: tuple[Spheres, Spheres],
    remembered: int,
    memory: Remembered,
    space: Space,
    rules: Arrival,
    is_host: Mask,
) -> bool:
    """Whether candidate c, which has just had a row, is one. The slow count of earlier rows comes last."""
    entry = candidates.table[c]
    clock = entry["last_seen"]
    if entry["occasions"] < rules.min_rows or clock < entry["retry_at"]:
        return False
    if not (_stands_out(candidates, c, clock, rules) and _is_new(entry, clock, remembered, space, rules)):
        return False
    entry["earlier"] = _earlier_rows(candidates, c, hosts[0], memory, space, is_host)
    entry["earlier"] += _earlier_rows(candidates, c, hosts[1], memory, space, is_host)
    return _is_new(entry, clock, remembered, space, rules)
