"""Clusters of an encoder that is still being trained.

Its rows move faster than any decay can follow, so an ordinary model soon takes them all for anomalies. Here
each short run of rows is centred and scaled by itself, which removes most of the movement, and online EM with
a very short memory follows the rest. EM cannot undo a seeding that the encoder has outgrown, so now and then
a fresh one is tried, which takes over the IDs if it fits better.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from streamgmm.mixture.estep import Mixture, Scores, accumulate, assign, most_probable
from streamgmm.mixture.kmeans import nearest
from streamgmm.mixture.mstep import Recipe
from streamgmm.mixture.rows import Frame
from streamgmm.mixture.seeding import merged_kmeans
from streamgmm.mixture.statistics import Responsibilities, Statistics
from streamgmm.online.matching import matching_order
from streamgmm.options import FitOptions

ROWS_FOR_A_CLUSTER = 32  # however small the windows, the memory holds this many

_RUN_ROWS = 256
_RIDGE = 1e-3  # of the mean variance, so that a dead unit which revives is no great surprise
_LEAST_KEPT = 0.1
_EARLY_UPDATES = 6  # a young encoder changes most, so each of these tries a fresh seeding
_RESEED_EVERY = 4  # updates
_RESEED_MARGIN = 0.05  # nats a row: a tie must not reshuffle the clusters
_SAME_LABELS = 0.95
_WILD = 10  # times the median length: such a row would decide the centre and scale of its whole run
_FENCE = 6  # times the gap from median to upper quartile: four standard deviations, if normal
_IN_USE = 0.1  # of an even share


def usable_rows(raw: Tensor) -> Tensor:
    """Those that are finite and not wildly long."""
    lengths = torch.linalg.vector_norm(raw, dim=1, dtype=torch.float64).nan_to_num(torch.nan, torch.nan)
    return raw[lengths <= _WILD * lengths.nanmedian()]


def _standardised(raw: Tensor) -> tuple[Tensor, Frame]:
    """The rows, each run in a frame of its own, and the latest frame."""
    runs = []
    for run in raw.tensor_split(max(len(raw) // _RUN_ROWS, 1)):
        centre = run.double().mean(0)
        frame = Frame(centre, float((run - centre).square().mean().sqrt()) or 1.0, False, "float32")
        runs.append(frame.enter(run))
    return torch.cat(runs), frame


def _effective_rank(x: Tensor) -> float:
    """The exponential of the entropy of the singular values (Roy and Vetterli, 2007), of centred rows."""
    gram = x.T @ x if len(x) >= x.shape[1] else x @ x.T
    squares = torch.linalg.eigvalsh(gram.double())
    values = squares[squares > 1e-6 * squares[-1]].sqrt()  # the rest is rounding, which a root magnifies
    return float(torch.special.entr(values / values.sum()).sum().exp()) if len(values) else 0.0


def _count_outliers(distance: Tensor) -> int:
    """By the window's own quartiles, since no earlier window's distances compare with these."""
    root = distance.pow(1 / 3)
    median, upper = root.quantile(root.new_tensor([0.5, 0.75]))
    return int((root > median + _FENCE * (upper - median)).sum())


@dataclass(frozen=True, eq=False)
class Tracker:
    """A cluster's ID is its position."""

    options: FitOptions
    recipe: Recipe
    frame: Frame
    statistics: Statistics
    mixture: Mixture
    updates: int = 0

    @classmethod
    def start(cls, raw: Tensor, options: FitOptions) -> Self:
        """From usable rows, of which there are more than clusters."""
        x, frame = _standardised(raw)
        recipe, ones = Recipe.choose(replace(options, reg_covar=_RIDGE), x.shape[1], 1), x.new_ones(len(x))
        centres = merged_kmeans(x, ones, int(options.n_components), np.random.default_rng(options.seed))
        statistics = recipe.summarise(x, Responsibilities.hard(nearest(x, centres), ones), centres)
        return cls(options, recipe, frame, statistics, recipe.maximise(statistics))

    def follow(self, raw: Tensor, unusable: int) -> tuple[Self, dict[str, float]]:
        """The tracker after a window of usable rows, in order of arrival, and what the window showed."""
        x, frame = _standardised(raw)
        before, shares = assign(self.mixture, x)
        statistics = self._learned(x, shares)
        if self.updates < _EARLY_UPDATES or self.updates % _RESEED_EVERY == 0:
            statistics = self._challenged(statistics, x, before.cluster)
        mixture = self.recipe.maximise(statistics)
        cluster, weights = most_probable(mixture, x), mixture.log_weights.exp()
        metrics = {
            "clusters_in_use": float((weights >= _IN_USE / len(weights)).sum()),
            "largest_share": float(weights.max()),
            "churn": float((cluster != before.cluster).double().mean()),
            "effective_rank": _effective_rank(x),
            "outlier_share": (_count_outliers(before.distance) + unusable) / (len(x) + unusable),
        }
        updated = replace(self, frame=frame, statistics=statistics, mixture=mixture, updates=self.updates + 1)
        return updated, metrics

    def _learned(self, x: Tensor, shares: Responsibilities) -> Statistics:
        keep = max(1 - len(x) / (ROWS_FOR_A_CLUSTER * len(self.mixture)), _LEAST_KEPT)
        statistics = self.statistics.decayed(torch.full_like(self.statistics.count, keep))
        accumulate(self.recipe.family, statistics, x, shares)
        return self.recipe.family.settle(statistics)

    def _challenged(self, statistics: Statistics, x: Tensor, cluster: Tensor) -> Statistics:
        """These statistics or, if it clearly fits better, those of a fresh seeding under the same IDs."""
        rng = np.random.default_rng([self.options.seed, self.updates + 1])
        centres = merged_kmeans(x, x.new_ones(len(x)), len(statistics), rng)
        labels = nearest(x, centres)
        if (matching_order(cluster, labels, len(centres))[cluster] == labels).double().mean() > _SAME_LABELS:
            return statistics
        fresh, theirs = self._fitted(x, labels, centres)
        _, ours = self._fitted(x, cluster, statistics.origin)
        if (theirs.log_density - ours.log_density).mean() <= _RESEED_MARGIN:
            return statistics
        return fresh[matching_order(cluster, theirs.cluster, len(fresh))]

    def _fitted(self, x: Tensor, labels: Tensor, means: Tensor) -> tuple[Statistics, Scores]:
        """Two steps of hard EM on these rows alone, so that old and new labels compete on equal evidence."""
        for _ in range(2):
            statistics = self.recipe.summarise(x, Responsibilities.hard(labels, x.new_ones(len(x))), means)
            scores, _ = assign(self.recipe.maximise(statistics), x)
            labels = scores.cluster
        return statistics, scores
