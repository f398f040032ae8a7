"""From a row's distance to its p-value, by way of rows that the model had not learned when it scored them.

The cube root of a squared distance is close to normal in any dimension (Wilson and Hilferty). Each cluster
tracks its mean, the *level*, and its variance. These give a row its z-score, and its p-value is the rank of
that among the latest ordinary rows.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from streamgmm.online.block import Floats, Ints, Mask, Records
from streamgmm.online.settings import CALIBRATION, EMBEDDING_FEATURES

_KNOTS = np.linspace(1, 0, 512)  # their ranks fall geometrically
_LINEAR_SCORES = 20.0  # above this, scores grow as a logarithm, so that the p-value never underflows


@dataclass(frozen=True, eq=False)
class Standardiser:
    """Turns distances into z-scores, each by its own cluster's level and deviation."""

    level: Floats
    deviation: Floats
    offset: Floats

    @classmethod
    def of(cls, table: Records, log_det: Floats, features: int) -> Self:
        rows, variance = table["level_rows"], table["level_variance"]
        # What is usual must not follow a few busy clusters, or all others' z-scores would move with it.
        weights = np.minimum(rows, _quantile(np.sort(rows[rows > 0]), 0.5) if rows.any() else 0) + 1e-30
        weights /= weights.sum()
        usual_level = float(weights @ table["level"]) + 1e-30
        level = _shrunk(table["level"], rows, usual_level, CALIBRATION.level_prior_rows)
        gaussian_variance = 2 / (9 * features) * usual_level**2
        usual_variance = float(_shrunk(weights @ variance, rows.sum(), gaussian_variance, 2))
        deviation = np.sqrt(_shrunk(variance, rows, usual_variance, CALIBRATION.variance_prior_rows))
        # In real embeddings strays collect in the widest clusters, and equal alarm rates for all clusters
        # would excuse them. So width counts in part, and not at all where clusters are truly Gaussian.
        radius = np.log(level) + log_det / (3 * features)
        ascending = np.sort(radius)
        usual_radius = weights @ radius.clip(_quantile(ascending, 0.25), _quantile(ascending, 0.75))
        width = (radius - usual_radius) * usual_level / math.sqrt(usual_variance)
        offset = CALIBRATION.width_weight * max(1 - 2 * gaussian_variance / usual_variance, 0) * width
        return cls(level, deviation, offset.clip(-CALIBRATION.max_offset, CALIBRATION.max_offset))

    def z_scores(self, cluster: Ints, distance: Floats) -> Floats:
        return (np.cbrt(distance) - self.level[cluster]) / self.deviation[cluster] + self.offset[cluster]

    def usual_roots(self, cluster: Ints, z_score: float) -> Floats:
        """The cube roots of the distances that have this z-score."""
        return self.level[cluster] + (z_score - self.offset[cluster]) * self.deviation[cluster]

    def winsorised(self, cluster: Ints, distance: Floats) -> Floats:
        return np.minimum(distance, (self.level + CALIBRATION.winsor * self.deviation)[cluster] ** 3)

    @cached_property
    def relative_deviation(self) -> float:
        """A usual cluster's deviation, as a share of its level."""
        return _quantile(np.sort(self.deviation / self.level), 0.5)


def _quantile(ascending: Floats, share: float) -> float:
    """As `np.quantile`, whose overhead would be most of an update's calibration."""
    part, at = math.modf(share * (len(ascending) - 1))
    low, high = ascending[int(at)], ascending[int(at) + (part > 0)]
    return float(low + part * (high - low) if high > low else low)


def _shrunk(value: Floats, rows: Floats, target: float, prior_rows: float) -> Floats:
    return (value * rows + target * prior_rows) / (rows + prior_rows)


def learn_levels(table: Records, cluster: Ints, distance: Floats) -> None:
    """Add unseen rows to their clusters' levels, in place."""
    root, size = np.cbrt(distance), len(table)
    gained = np.bincount(cluster, minlength=size)
    # A young cluster fits better with every row, so its level must look back less far than it does itself.
    window = np.clip(table["mean_rows"], 16, CALIBRATION.level_rows)
    old = np.minimum(table["level_rows"], window * np.exp(-gained / window))
    old = np.where(gained > 0, old, table["level_rows"])
    rows = np.maximum(old + gained, 1e-30)
    level = (old * table["level"] + np.bincount(cluster, root, size)) / rows
    scatter = old * (table["level_variance"] + (table["level"] - level) ** 2)
    table["level_variance"] = (scatter + np.bincount(cluster, (root - level[cluster]) ** 2, size)) / rows
    table["level"], table["level_rows"] = level, old + gained


def outer_limit(values: Floats) -> float:
    """Where even an exponential tail would hold under 1e-5. Outliers cannot move it: it rests on the bulk."""
    return _outer_limit(np.sort(values))


def _outer_limit(ascending: Floats) -> float:
    if len(ascending) < CALIBRATION.min_rows_for_limit:
        return math.inf
    fifth, tenth = _quantile(ascending, 0.8), _quantile(ascending, 0.9)
    return tenth + 14 * (tenth - fifth)


@dataclass(frozen=True, eq=False)
class Baseline:
    """The z-scores of the latest ordinary rows, oldest first."""

    values: Floats

    def extended(self, z_scores: Floats, half_life: float) -> "Baseline":
        window = int(min(max(2 * half_life, CALIBRATION.min_window), CALIBRATION.max_window))
        return Baseline(np.concatenate([self.values, z_scores])[-window:])

    @cached_property
    def _ascending(self) -> Floats:
        return np.sort(self.values)

    @cached_property
    def _curve(self) -> tuple[Floats, Floats, float]:
        """Knots of z-score and anomaly score, and the slope beyond the last."""
        descending, count = self._ascending[::-1], len(self.values)
        # The few highest values are too noisy to be knots: an exponential tail stands in for them.
        first = min(max(count // 200, 1), 10)
        ranks = (first * (count / first) ** _KNOTS).round().astype(np.int64)
        ranks = ranks[ranks > np.append(ranks[1:], 0)]
        tail = min(max(count // 50, 10), count)
        halving = descending[tail // 2 - 1] - descending[tail - 1] if count >= 20 else 0
        return descending[ranks - 1], -np.log10(ranks / (count + 1)), math.log10(2) / (halving or 0.5)

    @cached_property
    def limit(self) -> float:
        """No row above it calibrates, so that a trickle of outliers cannot hide itself."""
        return float(self._ascending[-1:].max(initial=_outer_limit(self._ascending)))

    def score(self, z_scores: Floats) -> Floats:
        """`-log10(p_value)`."""
        knots, scores, slope = self._curve
        score = np.interp(z_scores, knots, scores, left=0) + slope * np.maximum(z_scores - knots[-1], 0)
        damped: Floats = np.minimum(score, _LINEAR_SCORES) + np.log1p(np.maximum(score - _LINEAR_SCORES, 0))
        return damped


@dataclass(frozen=True)
class NormRange:
    """The usual lengths of rows. A zero vector is near every cluster, yet means a failed embedder."""

    centre: float  # of the logarithm
    tolerance: float

    @classmethod
    def of(cls, log_norms: Floats, features: int) -> Self:
        centre = float(np.median(log_norms))
        spread = float(np.quantile(np.abs(log_norms - centre), 0.9))
        # In a few dimensions, a point near zero is as good as any other.
        informative = features >= EMBEDDING_FEATURES or (features > 1 and spread < 1e-3)
        tolerance = max(math.log(CALIBRATION.min_norm_ratio), 6 * spread)
        return cls(centre, tolerance if informative and len(log_norms) >= 32 else 1e300)

    @classmethod
    def covering(cls, log_norms: Floats, earlier: "NormRange") -> Self:
        """The earlier range, widened to hold all but the rarest of these."""
        reach = float(np.quantile(np.abs(log_norms - earlier.centre), 0.99))
        return cls(earlier.centre, max(earlier.tolerance, reach + math.log(CALIBRATION.min_norm_ratio) / 2))

    def excludes(self, log_norms: Floats) -> Mask:
        return np.abs(log_norms - self.centre) > self.tolerance

    def following(self, log_norms: Floats) -> "NormRange":
        step = float((log_norms - self.centre).sum()) / (len(log_norms) + CALIBRATION.level_rows)
        return NormRange(self.centre + step, self.tolerance)
