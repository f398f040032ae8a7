"""Clusters as spheres, which is how the compiled loop sees them, and the competition among them for a row.

If rows vary by `within` about their topic's mean, and topics by the rest of the total variance, then n rows
predict the next with a variance of `within * (1 + gain(n))`. So one row is already a cluster, and a wide
one. Distances are squared, in units of the total variance.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamgmm.mixture.compiling import inner
from streamgmm.online.block import Floats, Ints, Records
from streamgmm.online.discovery.codes import encode, squared_steps
from streamgmm.online.discovery.memory import Codes, blank_codes
from streamgmm.online.discovery.settings import Arrival

Vectors = NDArray[Any]  # in the model's precision
_CODE_ERROR = 0.5  # nats; several times what rounding to codes does to a score
_NEGLIGIBLE = 4.0  # nats under the best score


class Spheres(NamedTuple):
    means: Vectors
    table: Records
    ids: Ints
    contenders: Ints  # the positions of all that may be active
    codes: Codes  # of their means
    bounds: Floats  # on the contenders' scores for the row that they last competed for


def of(means: Vectors, table: Records, ids: Ints, contenders: Ints | None = None) -> Spheres:
    contenders = np.arange(len(table)) if contenders is None else contenders
    return Spheres(means, table, ids, contenders, blank_codes(*means.shape), np.empty(len(contenders)))


class Space(NamedTuple):
    centre: Vectors  # (D,)
    weights: Vectors  # (D,), of the squared differences
    resolution: Vectors  # (D,): a vector times this is in the steps of its code
    squared_step: float  # as a distance
    within: float
    features: float  # how many of them count as independent
    deviation: float  # of the cube root of a row's distance to its cluster, over the mean of that
    significance: float  # the nats that a birth takes
    run_rows: int  # rows closer together than this are one piece of evidence


class Row(NamedTuple):
    x: Vectors
    code: Codes
    clock: int


@inner
def distance(x: Vectors, other: Vectors, space: Space) -> float:
    total = space.weights.dtype.type(0)
    for j in range(len(x)):
        total += space.weights[j] * (x[j] - other[j]) ** 2
    return float(total)


@inner
def _gain(count: float, within: float) -> float:
    """How far the last of `count` rows moves the predicted mean toward itself."""
    return (1 - within) / (count * (1 - within) + within)


@inner
def _log_likelihood(x: Vectors, spheres: Spheres, k: int, space: Space) -> float:
    variance = space.within * (1 + _gain(spheres.table[k]["mean_rows"], space.within))
    return -space.features / 2 * (math.log(variance) + distance(x, spheres.means[k], space) / variance)


@inner
def background(x: Vectors, space: Space) -> float:
    """The row's log-likelihood under the traffic as a whole."""
    return -space.features / 2 * distance(x, space.centre, space)


@inner
def log_odds(x: Vectors, spheres: Spheres, k: int, space: Space) -> float:
    """For sphere k, against the traffic as a whole."""
    return _log_likelihood(x, spheres, k, space) - background(x, space)


@inner
def recent_count(entry: Any, clock: int, rules: Arrival) -> float:
    return float(entry["recent"] * math.exp((entry["last_seen"] - clock) / rules.recent_rows))


@inner
def score(row: Row, spheres: Spheres, k: int, even_share: float, space: Space, rules: Arrival) -> float:
    prior = rules.recency * recent_count(spheres.table[k], row.clock, rules) / rules.recent_rows + even_share
    return _log_likelihood(row.x, spheres, k, space) + math.log(prior)


@inner
def _bound_scores(row: Row, spheres: Spheres, even_share: float, space: Space, rules: Arrival) -> None:
    """From above, by codes. The loop has no logarithm and no branch, so its turns overlap."""
    log_even_share, log_within = math.log(even_share), math.log(space.within)
    for at, k in enumerate(spheres.contenders):
        entry = spheres.table[k]
        gain = _gain(entry["mean_rows"], space.within)
        relative = squared_steps(row.code, spheres.codes[k]) * (space.squared_step / space.within)
        fit = -space.features / 2 * (log_within + (gain + relative) / (1 + gain))
        prior = max((entry["last_seen"] - row.clock) * (1 / rules.recent_rows) + 2, log_even_share)
        spheres.bounds[at] = fit + prior + _CODE_ERROR if entry["active_until"] >= row.clock else -math.inf


@inner
def compete(
    row: Row, spheres: Spheres, even_share: float, rival: float, space: Space, rules: Arrival
) -> tuple[int, float]:
    """The best active sphere and its score, if that beats the rival's. Otherwise -1 and the rival's."""
    _bound_scores(row, spheres, even_share, space, rules)
    best, best_score = -1, rival
    for at, k in enumerate(spheres.contenders):
        if spheres.bounds[at] > best_score:
            own = score(row, spheres, k, even_share, space, rules)
            if own > best_score:
                best, best_score = k, own
    return best, best_score


@inner
def total_odds(
    row: Row, spheres: Spheres, even_share: float, best: float, space: Space, rules: Arrival
) -> float:
    """Of the active spheres, against the best score. They must have competed for this row."""
    total = 0.0
    for at, k in enumerate(spheres.contenders):
        if spheres.bounds[at] > best - _NEGLIGIBLE:
            total += math.exp(score(row, spheres, k, even_share, space, rules) - best)
    return total


@inner
def root_distance(x: Vectors, spheres: Spheres, k: int, space: Space) -> float:
    """The cube root of the row's distance, without what the uncertainty of the mean adds."""
    widening = 1 + _gain(spheres.table[k]["mean_rows"], space.within)
    return float(np.cbrt(distance(x, spheres.means[k], space) / widening))


@inner
def add_level(entry: Any, root: float) -> None:
    rows, step = entry["level_rows"] + 1, root - entry["level"]
    entry["level_rows"], entry["level"] = rows, entry["level"] + step / rows
    entry["level_variance"] += (step * (root - entry["level"]) - entry["level_variance"]) / rows


@inner
def count_row(entry: Any, clock: int, rules: Arrival) -> None:
    entry["recent"] = recent_count(entry, clock, rules) + 1
    entry["last_seen"] = clock


@inner
def learn(row: Row, spheres: Spheres, k: int, space: Space, pause: int) -> None:
    """The row is a new occasion if the last one was at least `pause` rows ago."""
    entry, mean = spheres.table[k], spheres.means[k]
    entry["mean_rows"] += 1
    gain = mean.dtype.type(_gain(entry["mean_rows"], space.within))
    for j in range(len(mean)):
        mean[j] += gain * (row.x[j] - mean[j])
    encode(mean, space.resolution, spheres.codes[k])
    if row.clock - entry["last_occasion"] >= pause:
        entry["occasions"] += 1
        entry["last_occasion"] = row.clock
