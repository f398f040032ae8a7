"""Which rows the model learns from, and for what. `admit` is the one rule."""

import math
from typing import Any, NamedTuple

import numpy as np

from streamgmm.online.block import Block, Floats, Ints, Mask
from streamgmm.online.clusters.em import capped
from streamgmm.online.detectors.cusum import log_ratio, times_odds
from streamgmm.online.detectors.settings import DETECTION
from streamgmm.online.settings import CALIBRATION, LEARNING
from streamgmm.online.state import State


class Flags(NamedTuple):
    """A mask over the rows for each fact, or one value for all."""

    fresh: Any  # see block.py
    outlier: Any  # its p-value is low, as that of a row with an odd norm always is
    odd_norm: Any
    extreme: Any  # so far out that it is not even in the tail of the normal rows
    newborn: Any  # its cluster is still finding its shape
    young: Any = np.False_  # a young cluster has taken it, and learns it by itself
    foreign: Any = np.False_  # see block.py
    near_outliers: Any = np.False_  # its cluster draws many outliers, and more hide among those that pass
    in_flurry: Any = np.False_  # it came among many outliers, even if too few to page
    suspect: Any = np.False_  # its cluster has an outlier, in an update that has too many
    surplus: Any = np.False_  # its update has too many outliers, or rows of its cluster, to calibrate by
    in_spell: Any = np.False_  # its update is of a few topics that fit well, and would lower the thresholds
    disputed: Any = np.False_  # its record went to a newer cluster, whose rows must not widen this one
    troubled: Any = np.False_  # its segment has too many outliers, however calm the stream is


class Admission(NamedTuple):
    """The rows that update each part of the model."""

    traffic: Mask  # the surge tests
    cluster: Mask  # and with it the prior, and the drift that clusters share
    level: Mask
    baseline: Mask  # and the usual norm
    memory: Mask


def admit(row: Flags, calm: bool) -> Admission:
    """`calm`: no burst or change is open or suspected.

    A newborn cluster goes on learning in an incident, which may end only once that has found its shape.
    """
    native, quiet = ~row.foreign | row.newborn, ~row.troubled & calm
    ordinary, remembered = row.fresh & ~row.young & ~row.outlier & native, row.fresh & ~row.odd_norm
    measured = remembered & ~row.young & ~row.extreme & (row.newborn | (native & ~row.in_flurry & quiet))
    return Admission(
        traffic=ordinary,
        cluster=ordinary & ~row.disputed & (row.newborn | ~row.near_outliers | quiet),
        level=measured & (row.newborn | ~(row.suspect | row.in_spell)),
        baseline=measured & quiet & ~(row.surplus | row.in_spell),
        memory=remembered,
    )


def own_flags(state: State, rows: Block) -> Flags:
    """The facts that concern each row alone."""
    meta = rows.meta
    born_at = state.clusters.registry.born_at[meta["cluster"]]
    young, young_ids = meta["slot"] >= 0, state.clusters.registry.young_ids
    stored, slots = young.nonzero()[0], state.memory.slots
    young[stored] = slots["learned"][meta["slot"][stored]]
    if len(young_ids):
        young[stored] |= np.isin(slots["cluster_id"][meta["slot"][stored]], young_ids)
    return Flags(
        fresh=meta["fresh"],
        outlier=meta["p_value"] <= LEARNING.outlier_p_value,
        odd_norm=meta["odd_norm"],
        extreme=meta["z_score"] > state.baseline.limit,
        newborn=(born_at > 0) & (state.rows_seen - born_at < LEARNING.newborn_rows),
        young=young | (meta["explained_since"] > 0),
        troubled=meta["troubled"],
    )


def all_flags(state: State, rows: Block) -> Flags:
    """With those that depend on the other rows of the update."""
    own, cluster = own_flags(state, rows), rows.meta["cluster"]
    rates = times_odds(LEARNING.outlier_p_value, DETECTION.flurry_odds)
    hit = own.fresh & own.outlier & ~own.young
    # Another embedder's rows may be packed so close that learning a few makes all look ordinary.
    passed = rows.meta["foreign"][own.fresh & ~own.outlier]
    foreign = rows.meta["foreign"] & (2 * passed.sum() <= len(passed))  # if most are, our own have drifted
    outliers = np.bincount(cluster, hit)
    near_outliers = outliers > rates[1] * np.bincount(cluster, own.fresh)
    _, step = np.unique((rows.meta["clock"] - 1) // DETECTION.flurry_rows, return_inverse=True)
    in_flurry = log_ratio(np.bincount(step, hit), np.bincount(step, own.fresh), *rates) > DETECTION.warning
    counted = own.fresh & ~own.young & ~own.extreme & ~own.odd_norm
    surplus = _surplus_outliers(rows.meta["p_value"], counted, len(state.baseline.values))
    is_broad = state.clusters.are_sampled_by(cluster[counted], state.clock, state.half_life)
    # Without just its outliers a busy cluster would narrow, and have more of them in the next update.
    suspect = (outliers > 0)[cluster] & surplus.any()
    surplus |= _surplus_of_clusters(state.clusters.table["count"], cluster, counted, is_broad)
    fits_well = np.count_nonzero(hit) <= LEARNING.outlier_p_value * np.count_nonzero(counted)
    return own._replace(
        foreign=foreign,
        disputed=rows.meta["cluster_id"] > state.clusters.registry.ids[cluster],
        near_outliers=near_outliers[cluster],
        in_flurry=in_flurry[step],
        suspect=suspect,
        surplus=surplus,
        in_spell=np.bool_(fits_well and not is_broad),
    )


def _surplus_outliers(p_values: Floats, counted: Mask, baseline_rows: int) -> Mask:
    """The furthest outliers, where there are too many. Else a trickle of junk would set the threshold."""
    limit = LEARNING.outlier_p_value
    outliers, surplus = np.flatnonzero(counted & (p_values <= limit)), np.zeros(len(p_values), np.bool_)
    shoulder = np.count_nonzero(counted & (p_values <= CALIBRATION.shoulder)) - len(outliers)
    excess = 1 + 2 / math.sqrt(1 + limit * baseline_rows)  # the threshold itself may be off by so much
    expected = excess * shoulder * limit / (CALIBRATION.shoulder - limit)
    mildest_first = outliers[np.argsort(-p_values[outliers], kind="stable")]
    surplus[mildest_first[int(expected) + CALIBRATION.spare_outliers :]] = True
    return surplus


def _surplus_of_clusters(count: Floats, cluster: Ints, counted: Mask, is_broad: bool) -> Mask:
    """The rows of those with far more than their share, so that no few topics set the threshold for all."""
    rows, weight = np.bincount(cluster, counted, len(count)), capped(count) + 1
    surplus = np.zeros(len(cluster), np.bool_)
    usual = rows.sum() * weight / weight.sum()
    allowed = np.maximum(LEARNING.max_dominance * usual * is_broad, LEARNING.min_mean_rows)
    for busy in np.flatnonzero(rows > allowed):
        surplus[np.flatnonzero(counted & (cluster == busy))[: -int(allowed[busy])]] = True
    return surplus
