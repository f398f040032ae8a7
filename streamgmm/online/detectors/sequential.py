"""The row-by-row part of the incident tests, compiled by Numba. See rates.py for their terms.

The loop only gathers evidence. It stops wherever a test has enough, and `paging/` decides what follows.
"""

import math
from typing import Any, NamedTuple

from numpy.typing import NDArray

from streamgmm.mixture.compiling import compiled, inner
from streamgmm.online.block import Floats, Ints, Records
from streamgmm.online.detectors.rates import (
    BAD,
    CHANGE,
    FLOOD,
    OUTLIERS,
    REMEMBERED,
    SHIFT,
    STRAYS,
    STUCK,
    WHOLE,
)
from streamgmm.online.detectors.segments import FOLLOWED, SUMS, USUAL
from streamgmm.online.detectors.settings import Sequential

Vectors = NDArray[Any]  # in the model's precision


class Ring(NamedTuple):
    """The numbers of a `Recent`."""

    x: Vectors
    meta: Records
    added: int


class Model(NamedTuple):
    means: Vectors  # (K, D)
    weights: Vectors  # (D,), of the squared differences
    rules: Records  # (2, TESTS)
    muted: Ints  # IDs of clusters
    popular: Ints  # fingerprints of vectors that are known to be common


class Context(NamedTuple):
    near_copy: float  # the squared distance within which two rows are one vector
    false_alarm_rate: float
    outlier_p_value: float
    calibrated: bool  # if not, rows count only as bad or good
    tests_shift: bool
    change_row: int  # at which the open change fired, or 0
    suspect_rows: float  # a young cluster excuses no outlier if it was born within so many rows of a change


class Tables(NamedTuple):
    """Those of `Segments`."""

    tests: Records  # (S, TESTS)
    segments: Records  # (S,)
    vectors: Floats  # (4, S, D)


@inner
def _normal_rate(test: Any, rule: Any, limits: Sequential) -> float:
    """With no history it is high, so that a new segment's first rows are no incident."""
    most = limits.max_normal if test["accepted"] else rule["most_normal"]
    usual = (test["usual_hits"] + 1.5) / (test["usual_trials"] + 3)
    return float(max(min(usual, most), rule["least_normal"]))


@inner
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


@inner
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


@inner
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


@inner
def _counts_copies(kind: int) -> bool:
    return STUCK <= kind <= FLOOD


@inner
def _is_trial(
    kind: int, row: Any, is_muted: bool, is_paused: bool, is_changed: bool, calibrated: bool
) -> bool:
    if kind == BAD or row["bad"] or not calibrated:
        return kind == BAD
    if kind == CHANGE:
        return bool(row["fresh"] and (is_changed or not is_paused))
    return not is_paused and bool(_counts_copies(kind) or (row["fresh"] and not is_muted))


@inner
def _match_followed(row: Any, x: Vectors, test: Any, followed: Floats, weights: Vectors, most: float) -> None:
    """Make a row a copy of the followed one if it differs by less than `most`, as by an embedder's noise."""
    distance = 0.0
    for feature in range(len(x)):
        distance += weights[feature] * (x[feature] - followed[feature]) ** 2
        if distance >= most:
            return
    row["fingerprint"], row["fresh"], row["hits"] = test["vector"], False, 1 << STUCK


@inner
def _is_copy(kind: int, test: Any, row: Any, is_flagged: bool) -> bool:
    """Of the vector that this test follows. With no evidence, it starts to follow any suitable row."""
    if test["evidence"] > 0 or test["open"]:
        is_odd = is_flagged or row["hits"] & 1 << STUCK or test["open"]
        return bool(row["fingerprint"] == test["vector"] and (is_odd or kind == FLOOD))
    test["vector"] = row["fingerprint"]
    if kind == FLOOD:
        return not (row["fresh"] or is_flagged)
    return bool(is_flagged or (row["fresh"] and row["explained_since"] > 0))  # near-copies look like a topic


@inner
def _is_hit(kind: int, test: Any, row: Any, is_excused: bool, context: Context) -> bool:
    is_flagged = row["p_value"] <= context.false_alarm_rate
    if _counts_copies(kind):
        return not is_excused and _is_copy(kind, test, row, is_flagged)
    is_outlier = row["p_value"] <= context.outlier_p_value
    if kind == CHANGE:
        since = (context.change_row or row["row"]) - context.suspect_rows
        return bool(is_outlier or row["explained_since"] > max(since, 0))
    return bool(row["bad"] if kind == BAD else is_flagged if kind == STRAYS else is_outlier)


@inner
def _is_troubled(test: Any, limits: Sequential) -> bool:
    return bool(test["open"] or test["evidence"] > limits.warning)


@inner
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


@inner
def _is_among(value: int, values: Ints) -> bool:
    found = False
    for at in range(len(values)):
        found |= values[at] == value
    return found


@inner
def _test_rates(
    x: Vectors, row: Any, tables: Tables, model: Model, context: Context, limits: Sequential
) -> bool:
    """Count a row for each test of which it is a trial. Returns whether one of them is to decide."""
    tests, followed, segment, is_due = tables.tests, tables.vectors[FOLLOWED], row["segment"], False
    owners = range(0, segment + 1, segment + (segment == WHOLE))  # the whole stream, and then any segment
    for owner in owners:
        stuck = tests[owner, STUCK]
        if row["fresh"] and (stuck["evidence"] > 0 or stuck["open"]):
            _match_followed(row, x, stuck, followed[owner], model.weights, context.near_copy)
    is_changed = tests[WHOLE, CHANGE]["open"]
    is_paused = is_changed or tests[WHOLE, SHIFT]["open"] or tests[segment, SHIFT]["open"]
    is_muted = _is_among(row["cluster_id"], model.muted)
    is_excused = is_muted or _is_among(row["fingerprint"], model.popular)
    for kind in range(SHIFT):
        if _is_trial(kind, row, is_muted, is_paused, is_changed, context.calibrated):
            is_due |= _count(kind, row, is_excused, tests, model.rules, context, limits)
    for owner in owners:
        stuck = tests[owner, STUCK]
        if stuck["onset"] == row["clock"] and stuck["evidence"] > 0 and not stuck["open"]:
            for feature in range(len(x)):
                followed[owner, feature] = x[feature]
    row["troubled"] = segment != WHOLE and _is_troubled(tests[segment, OUTLIERS], limits)
    return is_due


@inner
def exceeds_chance(gap: float, squares: float, rows: float, limits: Sequential) -> bool:
    """Given the squared distance of a step's mean residual from the usual one, and its rows' own squares."""
    return gap > (limits.least_move + 1 / rows) * squares / rows


@inner
def _add_residual(x: Vectors, mean: Vectors, weights: Vectors, sums: Floats) -> float:
    """Returns its squared length."""
    squares = weights.dtype.type(0)
    for feature in range(len(x)):
        residual = x[feature] - mean[feature]
        sums[feature] += residual
        squares += weights[feature] * residual * residual
    return float(squares)


@inner
def _end_step(
    test: Any, entry: Any, sums: Floats, usual: Floats, weights: Vectors, is_first: bool, limits: Sequential
) -> None:
    """Note whether the rows of this step are to be examined for a shift, and start the next."""
    rows, gap, is_suspect = test["trials"], 0.0, test["open"] or test["evidence"] > 0
    gain = 1.0 if is_first else 0.0 if is_suspect else 1 / limits.usual_steps
    for feature in range(len(weights)):
        difference = sums[feature] / rows - usual[feature]
        gap += weights[feature] * difference * difference
        usual[feature] += gain * difference
        sums[feature] = 0
    entry["moved"] = not is_first and exceeds_chance(gap, entry["squares"], rows, limits)
    entry["due"] = entry["moved"] or is_suspect
    test["trials"] = entry["squares"] = 0
    entry["steps"] += 1


@inner
def _test_shift(x: Vectors, row: Any, owner: int, tables: Tables, model: Model, limits: Sequential) -> bool:
    """Add a row to the present step of `owner`. Returns whether that is now to be examined."""
    test, entry, sums = tables.tests[owner, SHIFT], tables.segments[owner], tables.vectors[SUMS, owner]
    entry["squares"] += _add_residual(x, model.means[row["cluster"]], model.weights, sums)
    test["trials"] += 1
    is_first = owner != WHOLE and entry["steps"] == 0  # a segment may always have lain to one side
    if test["trials"] >= (limits.first_step_rows if is_first else limits.step_rows):
        _end_step(test, entry, sums, tables.vectors[USUAL, owner], model.weights, is_first, limits)
    return bool(entry["due"])


@inner
def _put(x: Vectors, row: Any, ring: Ring, earlier: int) -> None:
    """After so many `earlier` rows of this run."""
    place = (ring.added + earlier) % len(ring.meta)
    ring.meta[place] = row
    target = ring.x[place]
    for feature in range(len(x)):
        target[feature] = x[feature]


@compiled
def mark_foreign(x: Vectors, meta: Records, means: Vectors, null_axes: Vectors) -> None:
    """Note which rows stray from their clusters' means along the embedder's null axes."""
    for i in range(len(meta)):
        cluster, squares = meta[i]["cluster"], 0.0
        for axis in range(len(null_axes)):
            along = x.dtype.type(0)
            for feature in range(x.shape[1]):
                along += (x[i, feature] - means[cluster, feature]) * null_axes[axis, feature]
            squares += along * along
        meta[i]["foreign"] = squares > 1


@compiled
def run(
    x: Vectors,
    meta: Records,
    start: int,
    window: Ring,
    hits: Ring,
    tables: Tables,
    model: Model,
    context: Context,
    limits: Sequential,
) -> tuple[int, int, bool]:
    """Take rows from `start` on, up to the first at which a test is to decide, and put them in the rings.

    It fills in their `trials`, `hits` and `troubled`, and makes near-copies repeats. Returns where it has
    stopped, how many rows went to `hits`, and whether a test is to decide.
    """
    tests, hit_count = tables.tests, 0
    tests_shift = context.tests_shift and not tests[WHOLE, CHANGE]["open"]
    is_shifted = tests[WHOLE, SHIFT]["open"]
    for i in range(start, len(meta)):
        row, segment = meta[i], meta[i]["segment"]
        is_due = _test_rates(x[i], row, tables, model, context, limits)
        if tests_shift and row["fresh"]:
            if is_shifted or not tests[segment, SHIFT]["open"]:
                is_due |= _test_shift(x[i], row, WHOLE, tables, model, limits)
            if segment != WHOLE and not is_shifted:
                is_due |= _test_shift(x[i], row, segment, tables, model, limits)
        tables.segments[segment]["last_seen"] = row["clock"]
        _put(x[i], row, window, i - start)
        if row["hits"] & REMEMBERED:
            _put(x[i], row, hits, hit_count)
            hit_count += 1
        if is_due:
            return i + 1, hit_count, True
    return len(meta), hit_count, False
