"""The row-by-row part of the incident tests, compiled by Numba. See rates.py for their terms.

The loop only gathers evidence. It stops wherever a test has enough, and `paging/` decides what follows.
"""

import math
from typing import Any, NamedTuple

from numpy.typing import NDArray

from streamgmm.mixture.compiling import compiled
from streamgmm.online.block import Floats, Mask, Records
from streamgmm.online.detectors.rates import BAD, CHANGE, FLOOD, OUTLIERS, SHIFT, STRAYS, STUCK, WHOLE
from streamgmm.online.detectors.segments import Segments
from streamgmm.online.detectors.settings import Sequential


class Rows(NamedTuple):
    x: NDArray[Any]  # (n, D)
    meta: Records  # the loop fills in `trials`, `hits` and `troubled`, and makes near-copies repeats
    muted: Mask
    popular: Mask  # copies of a vector that is known to be common


class Model(NamedTuple):
    means: NDArray[Any]  # (K, D)
    weights: NDArray[Any]  # (D,), of the squared differences
    rules: Records  # (2, TESTS)


class Context(NamedTuple):
    """It holds no array, so passing it on costs no reference counting."""

    near_copy: float  # the squared distance within which two rows are one vector
    false_alarm_rate: float
    outlier_p_value: float
    calibrated: bool  # if not, rows count only as bad or good
    tests_shift: bool
    change_row: int  # at which the open change fired, or 0
    suspect_rows: float  # a young cluster excuses no outlier if it was born within so many rows of a change


class Tables(NamedTuple):
    tests: Records  # (S, TESTS)
    segments: Records  # (S,)
    sums: Floats  # (S, D): of the residuals in the present step
    usual: Floats  # (S, D): their running mean over the earlier steps
    followed: Floats  # (S, D): the row whose copies `STUCK` counts


def tables_of(segments: Segments) -> Tables:
    return Tables(segments.tests, segments.table, segments.sums, segments.usual, segments.followed)


@compiled
def _normal_rate(test: Any, rule: Any, limits: Sequential) -> float:
    """With no history it is high, so that a new segment's first rows are no incident."""
    most = limits.max_normal if test["accepted"] else rule["most_normal"]
    usual = (test["usual_hits"] + 1.5) / (test["usual_trials"] + 3)
    return float(max(min(usual, most), rule["least_normal"]))


@compiled
def _log_ratio(test: Any, rule: Any, hit: bool, limits: Sequential) -> float:
    """One trial's evidence that the test should open its incident, or resolve it."""
    normal = _normal_rate(test, rule, limits)
    if test["open"]:
        # Against the incident's own rate: junk that stays just as it was never looks like a recovery.
        hits, other = test["incident_hits"], normal if normal > rule["least_normal"] else rule["recovered"]
        own = min((hits - 2 * math.sqrt(hits)) / (test["incident_trials"] + 1), rule["ongoing"])
        now = max(own, other + min(rule["rise"] * (1 - other), other) / 2)
    else:
        now, other = normal, normal + rule["rise"] * (1 - normal)
    return math.log(other / now if hit else (1 - other) / (1 - now))


@compiled
def restart(test: Any, is_usual: bool, limits: Sequential) -> None:
    """Drop the evidence. Its trials go to the open incident, or to the history if they were usual."""
    if test["open"]:
        test["incident_hits"] += test["hits"]
        test["incident_trials"] += test["trials"]
    else:
        test["affected"] = 0
    if is_usual and not test["open"]:
        kept = min(limits.usual_trials / (test["usual_trials"] + test["trials"] + 1), 1)
        test["usual_hits"] = (test["usual_hits"] + test["hits"]) * kept
        test["usual_trials"] = (test["usual_trials"] + test["trials"]) * kept
    test["evidence"] = test["hits"] = test["trials"] = 0


@compiled
def _weigh(test: Any, rule: Any, hit: bool, row: Any, is_usual: bool, limits: Sequential) -> bool:
    """Add one trial. Returns whether the evidence has reached the threshold."""
    evidence, ceiling, clock = test["evidence"], limits.max_step, row["clock"]
    test["affected"] += hit
    hit = hit and not row["p_value"] > rule["p_value"]
    if hit and not test["open"]:
        if evidence > 0 and clock - test["last_hit"] < rule["run_rows"]:
            test["trials"] += 1
            return False
        test["last_hit"] = clock
    test["hits"] += hit
    test["trials"] += 1
    if evidence > 0:
        rows = limits.recovery_rows if test["open"] else rule["rows"]
        gain = (clock - test["last_trial"]) * (limits.threshold - limits.max_step) / rows
        ceiling = min(test["ceiling"] + gain, evidence + limits.max_step)
    else:
        test["onset"] = clock
    if evidence > 0 or hit != test["open"]:
        test["evidence"] = min(evidence + _log_ratio(test, rule, hit, limits), ceiling)
        test["ceiling"], test["last_trial"] = ceiling, clock
    if test["evidence"] <= 0:
        # A long run of near misses may be junk that is just too little to page, and must not become usual.
        is_long = rule["p_value"] < 1 and test["hits"] > limits.max_usual_hits
        restart(test, is_usual and not is_long, limits)
    return bool(test["evidence"] >= limits.threshold)


@compiled
def _is_trial(
    kind: int, row: Any, is_muted: bool, is_paused: bool, is_changed: bool, calibrated: bool
) -> bool:
    if kind == BAD or row["bad"] or not calibrated:
        return kind == BAD
    if kind == CHANGE:
        return bool(row["fresh"] and (is_changed or not is_paused))
    return not is_paused and bool(kind in (STUCK, FLOOD) or (row["fresh"] and not is_muted))


@compiled
def _match_followed(
    row: Any, x: NDArray[Any], test: Any, followed: Floats, weights: NDArray[Any], most: float
) -> None:
    """Make a row a copy of the followed one if it differs by less than `most`, as by an embedder's noise."""
    distance = 0.0
    for feature in range(len(x)):
        distance += weights[feature] * (x[feature] - followed[feature]) ** 2
        if distance >= most:
            return
    row["fingerprint"], row["fresh"], row["hits"] = test["vector"], False, 1 << STUCK


@compiled
def _follow(x: NDArray[Any], test: Any, followed: Floats) -> None:
    """The test's evidence has begun with this row. That of a recovery begins with any other."""
    for feature in range(0 if test["open"] else len(x)):
        followed[feature] = x[feature]


@compiled
def _is_copy(kind: int, test: Any, row: Any, is_flagged: bool) -> bool:
    """Of the vector that this test follows. With no evidence, it starts to follow any suitable row."""
    if test["evidence"] > 0 or test["open"]:
        is_odd = is_flagged or row["hits"] & 1 << STUCK or test["open"]
        return bool(row["fingerprint"] == test["vector"] and (is_odd or kind == FLOOD))
    test["vector"] = row["fingerprint"]
    if kind == FLOOD:
        return not (row["fresh"] or is_flagged)
    return bool(is_flagged or (row["fresh"] and row["explained_since"] > 0))  # near-copies look like a topic


@compiled
def _is_hit(kind: int, test: Any, row: Any, is_excused: bool, context: Context) -> bool:
    is_flagged = row["p_value"] <= context.false_alarm_rate
    if kind in (STUCK, FLOOD):
        return not is_excused and _is_copy(kind, test, row, is_flagged)
    is_outlier = row["p_value"] <= context.outlier_p_value
    if kind == CHANGE:
        since = (context.change_row or row["row"]) - context.suspect_rows
        return bool(is_outlier or row["explained_since"] > max(since, 0))
    return bool(row["bad"] if kind == BAD else is_flagged if kind == STRAYS else is_outlier)


@compiled
def _is_troubled(test: Any, limits: Sequential) -> bool:
    return bool(test["open"] or test["evidence"] > limits.warning)


@compiled
def _count(
    kind: int,
    row: Any,
    is_excused: bool,
    tests: Records,
    rules: Records,
    context: Context,
    limits: Sequential,
) -> bool:
    """One trial for the whole stream and for the row's segment. Returns whether either is to decide."""
    segment, whole, is_due = row["segment"], tests[WHOLE, kind], False
    own = tests[segment, STRAYS if kind == CHANGE else kind]
    if segment == WHOLE or whole["open"] or not (own["open"] or own["apart"]):
        hit = _is_hit(kind, whole, row, is_excused, context)
        row["hits"] |= hit << kind
        is_due = _weigh(whole, rules[0, kind], hit, row, True, limits)
    if segment != WHOLE and kind != CHANGE:
        hit = _is_hit(kind, own, row, is_excused, context)
        row["hits"] |= hit << kind
        is_due |= _weigh(
            own, rules[1, kind], hit, row, own["apart"] or not _is_troubled(whole, limits), limits
        )
        own["apart"] &= own["usual_hits"] > rules[0, kind]["most_normal"] * own["usual_trials"]
    row["trials"] |= 1 << kind
    return is_due


@compiled
def has_moved(tables: Tables, segment: int, weights: NDArray[Any], limits: Sequential) -> bool:
    """Whether the mean residual of the present step is far from that of the steps before."""
    rows, gap = tables.tests[segment, SHIFT]["trials"], 0.0
    for feature in range(len(weights)):
        difference = tables.sums[segment, feature] / rows - tables.usual[segment, feature]
        gap += weights[feature] * difference * difference
    return bool(gap > (limits.least_move + 1 / rows) * tables.segments[segment]["squares"] / rows)


@compiled
def _add_residual(x: NDArray[Any], mean: NDArray[Any], weights: NDArray[Any], sums: Floats) -> float:
    """Returns its squared length."""
    squares = weights.dtype.type(0)
    for feature in range(len(x)):
        residual = x[feature] - mean[feature]
        sums[feature] += residual
        squares += weights[feature] * residual * residual
    return float(squares)


@compiled
def _end_step(segment: int, tables: Tables, weights: NDArray[Any], limits: Sequential) -> bool:
    """Start the next step. Returns whether the rows of this one are to be examined for a shift."""
    test, entry = tables.tests[segment, SHIFT], tables.segments[segment]
    is_first = segment != WHOLE and entry["steps"] == 0  # a segment may always have lain to one side
    is_suspect = test["open"] or test["evidence"] > 0
    entry["moved"] = not is_first and has_moved(tables, segment, weights, limits)
    gain = 1 if is_first else 0 if is_suspect else 1 / limits.usual_steps
    for feature in range(len(weights)):
        mean = tables.sums[segment, feature] / test["trials"]
        tables.usual[segment, feature] += gain * (mean - tables.usual[segment, feature])
        tables.sums[segment, feature] = 0
    test["trials"] = entry["squares"] = 0
    entry["steps"] += 1
    entry["due"] = entry["moved"] or is_suspect
    return bool(entry["due"])


@compiled
def run(start: int, rows: Rows, tables: Tables, model: Model, context: Context, limits: Sequential) -> int:
    """Take rows from `start` on. Returns the first at which a test is to decide, or else their number."""
    (x, meta, muted, popular), (means, weights, rules) = rows, model
    tests, segments, sums, _, followed = tables
    is_changed, is_shifted = tests[WHOLE, CHANGE]["open"], tests[WHOLE, SHIFT]["open"]
    for i in range(start, len(meta)):
        row, is_due = meta[i], False
        segment = row["segment"]
        is_paused = is_changed or is_shifted or tests[segment, SHIFT]["open"]
        owners = range(0, segment + 1, max(segment, 1))  # the whole stream, and the segment if there is one
        for owner in owners:
            if row["fresh"] and (tests[owner, STUCK]["evidence"] > 0 or tests[owner, STUCK]["open"]):
                _match_followed(row, x[i], tests[owner, STUCK], followed[owner], weights, context.near_copy)
        for kind in range(SHIFT):
            if _is_trial(kind, row, muted[i], is_paused, is_changed, context.calibrated):
                is_due |= _count(kind, row, muted[i] or popular[i], tests, rules, context, limits)
        for owner in owners:
            if tests[owner, STUCK]["onset"] == row["clock"] and tests[owner, STUCK]["evidence"] > 0:
                _follow(x[i], tests[owner, STUCK], followed[owner])
            is_watched = is_shifted or not is_paused if owner == WHOLE else not is_shifted
            if context.tests_shift and row["fresh"] and is_watched and not is_changed:
                segments[owner]["squares"] += _add_residual(x[i], means[row["cluster"]], weights, sums[owner])
                tests[owner, SHIFT]["trials"] += 1
                if tests[owner, SHIFT]["trials"] == limits.step_rows:
                    is_due |= _end_step(owner, tables, weights, limits)
        segments[segment]["last_seen"] = row["clock"]
        row["troubled"] = segment != WHOLE and _is_troubled(tests[segment, OUTLIERS], limits)
        if is_due:
            return i
    return len(meta)
