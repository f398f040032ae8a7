"""The live mixture: online EM with decay, for clusters that come and go."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from streamgmm.mixture.estep import Mixture, accumulate, distances_between
from streamgmm.mixture.families import Gaussians, Prior
from streamgmm.mixture.linalg import small_products
from streamgmm.mixture.mstep import MStep
from streamgmm.mixture.statistics import Responsibilities, Statistics
from streamgmm.online.block import Floats, Ints, Mask, Records, joined, on_device, on_host
from streamgmm.online.calibration import Standardiser
from streamgmm.online.clusters.registry import Registry
from streamgmm.online.settings import LEARNING

CLUSTER = np.dtype(
    [
        ("count", np.float64),  # its rows, decayed
        ("mean_rows", np.float64),  # the rows that its mean rests on
        ("last_learned", np.int64),  # by the model's clock
        ("unrefined_rows", np.float64),  # those learned since its low-rank directions were last improved
        ("isolation", np.float64),  # the farthest that its nearest neighbour has ever been
        ("level_rows", np.float64),  # this and the next two: see calibration.py
        ("level", np.float64),
        ("level_variance", np.float64),
        ("peak_share", np.float64),  # this and the next: see surges.py
        ("quiet_until", np.int64),
        ("recent", np.float64),  # its rows as of `last_seen`, decayed within tens of rows
        ("last_seen", np.int64),  # this and the next two are by the model's clock
        ("active_until", np.int64),  # so long it competes for rows that the mixture gives to others
        ("whole_until", np.int64),  # so long no topic is split from it
    ],
    align=True,
)


def _kept(rows: Floats, gained: Floats | float, decay: Floats | float, floor: int) -> Floats:
    """The share of the old rows that stays: the decay, unless the total would then sink below `floor`."""
    return np.maximum(decay, (np.minimum(rows, floor) - gained) / np.maximum(rows, 1e-30))


def distances(gaussians: Gaussians, x: Tensor) -> Floats:
    """Squared Mahalanobis distances (n, K), in float64 if they need it."""
    precise = gaussians.map(Tensor.double) if gaussians.needs_float64 else gaussians
    return on_host(precise.distances(x.to(precise.means.dtype)).clamp_min(0))


def capped(count: Floats) -> Floats:
    """Counts in which no few clusters outweigh the rest, as one topic would after a long spell of it."""
    return np.minimum(count, LEARNING.max_dominance * max(np.quantile(count, 0.9, method="lower"), 1))


def weights_of(count: Floats) -> Floats:
    weights = np.maximum(count / count.sum(), LEARNING.min_weight / len(count))
    return np.asarray(weights / weights.sum())


@dataclass(eq=False)
class Clusters:
    """Position k means the same cluster in `statistics`, `mixture`, `table` and `registry`."""

    mstep: MStep
    statistics: Statistics
    prior: Prior
    mixture: Mixture
    table: Annotated[Records, CLUSTER]
    registry: Registry

    def __len__(self) -> int:
        return len(self.table)

    @property
    def gaussians(self) -> Gaussians:
        return self.mixture.gaussians

    @property
    def weights(self) -> Floats:
        return on_host(self.mixture.log_weights.double().exp())

    def asleep(self, clock: int, half_life: float) -> Mask:
        """Silent for a whole half-life."""
        return np.asarray(clock - self.table["last_learned"] >= half_life)

    def are_sampled_by(self, cluster: Ints, clock: int, half_life: float) -> bool:
        """Whether rows of these clusters stand for the traffic, and are not a spell of a few topics."""
        awake = len(self) - self.asleep(clock, half_life).sum()
        return bool(len(np.unique(cluster)) > LEARNING.min_coverage * min(len(cluster), awake))

    def standardiser(self) -> Standardiser:
        return Standardiser.of(self.table, on_host(self.gaussians.log_det), self.gaussians.means.shape[1])

    def learn(self, x: Tensor, resp: Responsibilities, clock: int, span: int, half_life: float) -> None:
        """Decay by the `span` rows up to `clock`, add these rows, and re-estimate their clusters."""
        self._forget_excess(half_life / math.log(2))
        table, gained = self.table, on_host(resp.totals(len(self)))
        table["count"] = table["count"] * 0.5 ** (span / half_life) + gained
        changed = gained.nonzero()[0]
        if not len(changed):
            return self._publish(self.gaussians)
        gained, counts = gained[changed], on_host(self.statistics.count)
        replaceable = LEARNING.max_lost_per_row * gained * counts.sum() / np.maximum(counts[changed], 1e-30)
        decay = 0.5 ** (np.minimum(clock - table["last_learned"][changed], replaceable) / half_life)
        mean_rows = table["mean_rows"][changed]
        mean_rows = mean_rows * _kept(mean_rows, gained, decay, LEARNING.min_mean_rows) + gained
        table["mean_rows"][changed], table["last_learned"][changed] = mean_rows, clock

        keep, family = np.ones(len(self)), self.mstep.family
        keep[changed] = _kept(counts[changed], gained, decay, self._min_shape_rows)
        table["unrefined_rows"][changed] += gained
        due = changed[table["unrefined_rows"][changed] >= LEARNING.refine_share * counts[changed]]
        table["unrefined_rows"][due] = 0

        sums = self.statistics.decayed(on_device(keep, x))
        accumulate(family, sums, x, resp)
        means = sums.origin + sums.first / on_device(table["mean_rows"], x).clamp_min(1e-30)[:, None]
        self.statistics = replace(family.recentre(sums, on_device(due, x)), origin=means)
        if family.scatter_is_square and len(changed) < len(self):  # each costs a factorisation
            index = on_device(changed, x)
            return self._publish(self.gaussians.put(index, self.estimate(self.statistics[index])))
        return self._publish(self.estimate(self.statistics))

    def summarise(self, x: Tensor, cluster: Tensor, count: int) -> Statistics:
        """Statistics of `count` clusters made of these rows alone, to be `add`ed."""
        resp = Responsibilities.hard(cluster, x.new_ones(len(x)))
        own = self.mstep.summarise(x, resp, x.mean(0).expand(count, -1).contiguous())
        return replace(own, pooled=self.statistics.pooled, pooled_count=self.statistics.pooled_count)

    def estimate(self, statistics: Statistics) -> Gaussians:
        return self.mstep.family.estimate(statistics, self.prior)

    def add(self, entry: Records, statistics: Statistics, registry: Registry) -> None:
        self.table, self.registry = joined([self.table, entry]), registry
        self.statistics = Statistics.join([self.statistics, statistics])
        if self.mstep.family.scatter_is_square:  # each estimate costs a factorisation
            return self._publish(self.gaussians.join([self.gaussians, self.estimate(statistics)]))
        return self._publish(self.estimate(self.statistics))

    def select(self, positions: Ints, registry: Registry) -> None:
        """Keep these clusters alone, in this order."""
        index = on_device(positions, self.statistics.count)
        self.table, self.statistics, self.registry = self.table[positions], self.statistics[index], registry
        self._publish(self.gaussians[index])

    def translate(self, shift: Tensor) -> None:
        """Move the means by (D,) or (K, D), and leave the shapes alone."""
        self.statistics = replace(self.statistics, origin=self.statistics.origin + shift)
        self._publish(replace(self.gaussians, means=self.gaussians.means + shift))

    def scale_levels(self, ratio: float) -> None:
        self.table["level"] *= ratio
        self.table["level_variance"] *= ratio**2

    def common_shift(self, x: Tensor, resp: Responsibilities) -> Tensor | None:
        """Drift (D,) that all clusters share, which no single one sees enough rows to follow in time."""
        means = self.gaussians.means
        counts, busiest = resp.totals(len(means)).topk(min(len(means), LEARNING.drift_clusters))
        weights = counts.clamp_max(LEARNING.drift_rows)
        offsets = (resp.means(x, means) - means)[busiest] * weights[:, None]
        products = small_products(offsets[None], offsets.T[None])[0].double()
        everything = products.sum()
        agreement = products.fill_diagonal_(0).sum()
        if not agreement > LEARNING.drift_significance * (2 * products.square().sum()).sqrt():
            return None
        shift = offsets.sum(0) * (agreement / everything / weights.sum()).to(x.dtype)
        return (
            shift
            if (shift.square() / (self.prior.variance + self.prior.ridge)).mean() > LEARNING.min_drift
            else None
        )

    def measure_gaps(self) -> Floats:
        """Squared distances (K, K) between clusters, less the noise in their means. Updates `isolation`."""
        noise = self.gaussians.means.shape[1] / np.maximum(self.table["mean_rows"], 1)
        apart = on_host(distances_between(self.mixture, on_device(0.5 * noise, self.gaussians.means)))
        # Under a narrow cluster a wide neighbour is far, and both must see the other as near.
        gaps: Floats = np.maximum(apart, apart.T) - 0.5 * np.add.outer(noise, noise)
        np.fill_diagonal(gaps, 1e300)
        self.table["isolation"] = np.maximum(self.table["isolation"], gaps.min(1))
        return gaps

    def refresh_prior(self) -> Mixture | None:
        """If what the clusters share has moved, re-estimate all and return the old mixture."""
        statistics, before, count = self.statistics, self.mixture, on_host(self.statistics.count) + 1e-30
        if ((kept := capped(count) / count) < 1).any():
            statistics = statistics.decayed(on_device(kept, statistics.count))
        prior = self.mstep.prior(statistics)
        ratio = (prior.variance + prior.ridge) / (self.prior.variance + prior.ridge)
        new, old = on_host(torch.stack([prior.shrinkage, self.prior.shrinkage]).logit(1e-6))
        same_variance = float(ratio.log().abs().max()) < LEARNING.stale_variance
        if same_variance and abs(new - old) < LEARNING.stale_shrinkage:
            return None
        self.prior = prior
        self._publish(self.estimate(self.statistics))
        return before

    @property
    def _min_shape_rows(self) -> int:
        return max(self.statistics.origin.shape[1], LEARNING.min_mean_rows)

    def _forget_excess(self, remembered_rows: float) -> None:
        """A fit may hold far more rows than the half-life remembers, and would otherwise outlast it."""
        keep = remembered_rows / max(self.table["count"].sum(), 1e-30)
        if keep < 0.9:
            kept = _kept(on_host(self.statistics.count), 0, keep, self._min_shape_rows)
            self.statistics = self.statistics.decayed(on_device(kept, self.statistics.count))
            self.table["mean_rows"] *= _kept(self.table["mean_rows"], 0, keep, LEARNING.min_mean_rows)
            self.table["count"] *= keep

    def _publish(self, gaussians: Gaussians) -> None:
        count = self.table["count"] + 1e-300
        log_weights = on_device(np.log(weights_of(count)), gaussians.means)
        self.mixture = self.mstep.mix(gaussians, log_weights, float(count.sum()), self.statistics.count)
