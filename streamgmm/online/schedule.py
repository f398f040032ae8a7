"""When the pending rows are learned: soon while something is happening, and otherwise seldom.

It goes by counts of rows alone, never by time or by batches, so a replay takes the same course.
"""

import numpy as np

from streamgmm.online.settings import SCHEDULE
from streamgmm.online.state import State


def within_half_life(state: State, rows: float) -> int:
    return int(max(min(rows, state.half_life / SCHEDULE.updates_per_half_life), SCHEDULE.min_interval))


def rows_until_check(state: State) -> int:
    soon = within_half_life(state, min(state.clusters.table["count"].sum() / 8, SCHEDULE.eventful_interval))
    checks = SCHEDULE.checks_per_interval if state.frame.centre.is_cpu else 1
    return soon if _is_eventful(state) else max(soon, -(-_calm_interval(state) // checks))


def is_due(state: State) -> bool:
    waited = state.clock - state.updated_at
    if _is_eventful(state) or waited >= 0.9 * _calm_interval(state):
        return True
    return waited >= SCHEDULE.rows_per_cluster * len(state.clusters) and _has_busy_cluster(state)


def _calm_interval(state: State) -> int:
    young = min(state.clusters.table["count"].sum() / 4, SCHEDULE.young_interval)
    settled = SCHEDULE.settled_interval if state.frame.centre.is_cpu else SCHEDULE.settled_interval_on_gpu
    worthwhile = max(state.clock / 16, SCHEDULE.rows_per_cluster * len(state.clusters))
    return within_half_life(state, max(young, min(worthwhile, settled)))


def _is_eventful(state: State) -> bool:
    return not state.detectors.calm


def _has_busy_cluster(state: State) -> bool:
    """Whether some cluster has far more of the pending rows than its share explains."""
    count = state.clusters.table["count"] + 1
    cluster = np.concatenate([rows.meta["cluster"][rows.meta["fresh"]] for rows in state.pending])
    ratio = len(cluster) / count.sum()
    # The root of a Poisson count has a deviation of one half, whatever its mean.
    excess = np.sqrt(np.bincount(cluster, minlength=len(count))) - np.sqrt(ratio * count)
    return bool(2 * excess.max() > SCHEDULE.early_update_excess * np.sqrt(1 + ratio))
