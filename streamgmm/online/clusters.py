"""The live mixture: online EM with decay, and clusters that come and go under lasting IDs."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from streamgmm.mixture.estep import Mixture, accumulate
from streamgmm.mixture.families import Gaussians, Prior
from streamgmm.mixture.mstep import Recipe
from streamgmm.mixture.statistics import Responsibilities, Statistics
from streamgmm.online.block import Floats, Records, on_device, on_host
from streamgmm.online.roster import Retired

MIN_MEAN_EVIDENCE = 32
"""However short the half-life, a mean rests on this many rows, and a shape on one for each dimension."""
MAX_RETIRED = 10_000
_MOST_LOST_FOR_A_ROW = 8  # a cluster back from silence forgets only as fast as new rows replace the old
_SLEEPING_WEIGHT = 1e-3  # as a share of the average weight
_STALE_VARIANCE, _STALE_BLUR = 0.05, 0.2  # changes of the logarithm, and of the log-odds
_LASTING_HALF_LIFE = 32_768


def _kept(evidence: Floats, gained: Floats, decay: Floats, floor: int) -> Floats:
    """The share of the evidence that stays: the decay, unless the total would then sink below `floor`."""
    return np.maximum(decay, (np.minimum(evidence, floor) - gained) / np.maximum(evidence, 1e-30))


@dataclass(eq=False)
class Clusters:
    """Position k means the same cluster in `statistics`, `mixture` and `roster`."""

    recipe: Recipe
    statistics: Statistics
    prior: Prior
    mixture: Mixture
    roster: Records
    next_id: int
    retired: list[Retired] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.roster)

    @property
    def gaussians(self) -> Gaussians:
        return self.mixture.gaussians

    @property
    def weights(self) -> Floats:
        return on_host(self.mixture.log_weights.double().exp())

    def asleep(self, clock: int, half_life: float) -> NDArray[np.bool_]:
        """Silent for a whole half-life."""
        silent: NDArray[np.bool_] = clock - self.roster["last_learned"] >= half_life
        return silent

    def learn(self, x: Tensor, shares: Responsibilities, clock: int, span: int, half_life: float) -> None:
        """Decay by the `span` rows up to `clock`, add these rows, and re-estimate their clusters."""
        self._forget_excess(half_life / math.log(2))
        gained = on_host(shares.totals(len(self)))
        for name, rows in (("share", half_life), ("lasting_share", max(half_life, _LASTING_HALF_LIFE))):
            self.roster[name] = self.roster[name] * 0.5 ** (span / rows) + gained
        changed = gained.nonzero()[0]
        if not len(changed):
            return self._publish(self.gaussians)
        entries, gained, evidence = self.roster[changed], gained[changed], on_host(self.statistics.count)
        replaceable = _MOST_LOST_FOR_A_ROW * gained * evidence.sum() / np.maximum(evidence[changed], 1e-30)
        decay = 0.5 ** (np.minimum(clock - entries["last_learned"], replaceable) / half_life)
        mean_evidence = entries["mean_evidence"]
        mean_evidence = mean_evidence * _kept(mean_evidence, gained, decay, MIN_MEAN_EVIDENCE) + gained
        self.roster["mean_evidence"][changed] = mean_evidence
        self.roster["last_learned"][changed] = clock

        index = on_device(changed, x)
        keep = _kept(evidence[changed], gained, decay, self._min_shape_evidence)
        part = self.statistics[index].decayed(on_device(keep, x))
        shares = replace(shares, cluster=torch.searchsorted(index, shares.cluster))
        accumulate(self.recipe.family, part, x, shares)
        means = part.origin + part.first / on_device(mean_evidence, x).clamp_min(1e-30)[:, None]
        return self.put(index, replace(self.recipe.family.settle(part), origin=means))

    def summarise(self, x: Tensor, cluster: Tensor, count: int) -> Statistics:
        """Statistics of `count` clusters made of these rows alone, to be `put` or `add`ed."""
        shares = Responsibilities.hard(cluster, x.new_ones(len(x)))
        own = self.recipe.summarise(x, shares, x.mean(0).expand(count, -1).contiguous())
        return replace(own, pooled=self.statistics.pooled, pooled_count=self.statistics.pooled_count)

    def estimate(self, statistics: Statistics) -> Gaussians:
        return self.recipe.family.estimate(statistics, self.prior)

    def put(self, index: Tensor, statistics: Statistics) -> None:
        if len(index) == len(self):
            self.statistics = statistics
            self._publish(self.estimate(statistics))
        else:
            self.statistics = self.statistics.put(index, statistics)
            self._publish(self.gaussians.put(index, self.estimate(statistics)))

    def add(self, entry: Records, statistics: Statistics) -> None:
        self.roster, self.next_id = np.concatenate([self.roster, entry]), int(entry["id"][-1]) + 1
        self.statistics = Statistics.join([self.statistics, statistics])
        self._publish(self.gaussians.join([self.gaussians, self.estimate(statistics)]))

    def retire(self, position: int, rows_seen: int, merged_into: int | None = None) -> None:
        gone = Retired.of(self.roster[position], rows_seen, merged_into)
        self.retired = [*self.retired, gone][-MAX_RETIRED:]
        others = np.delete(np.arange(len(self)), position)
        index = on_device(others, self.statistics.count)
        self.roster, self.statistics = self.roster[others], self.statistics[index]
        self._publish(self.gaussians[index])

    def translate(self, shift: Tensor) -> None:
        """Move the means by (D,) or (K, D), and leave the shapes alone."""
        self.statistics = replace(self.statistics, origin=self.statistics.origin + shift)
        self._publish(replace(self.gaussians, means=self.gaussians.means + shift))

    def refresh_prior(self) -> Mixture | None:
        """If what the clusters share has moved, re-estimate all and return the old mixture."""
        prior, before = self.recipe.prior(self.statistics), self.mixture
        change = (prior.variance + prior.ridge) / (self.prior.variance + prior.ridge)
        blurs = on_host(torch.stack([prior.blur, self.prior.blur]).logit(1e-6))
        if float(change.log().abs().max()) < _STALE_VARIANCE and abs(blurs[0] - blurs[1]) < _STALE_BLUR:
            return None
        self.prior = prior
        self._publish(self.estimate(self.statistics))
        return before

    @property
    def _min_shape_evidence(self) -> int:
        return max(self.statistics.origin.shape[1], MIN_MEAN_EVIDENCE)

    def _forget_excess(self, memory: float) -> None:
        """A fit may hold far more rows than the half-life remembers, and would otherwise outlast it."""
        keep = memory / max(self.roster["share"].sum(), 1e-30)
        if keep < 0.9:
            evidence, none = on_host(self.statistics.count), np.zeros(len(self))
            kept = _kept(evidence, none, none + keep, self._min_shape_evidence)
            self.statistics = self.statistics.decayed(on_device(kept, self.statistics.count))
            self.roster["mean_evidence"] *= _kept(
                self.roster["mean_evidence"], none, none + keep, MIN_MEAN_EVIDENCE
            )
            self.roster["share"] *= keep

    def _publish(self, gaussians: Gaussians) -> None:
        share = self.roster["share"] + 1e-300
        weights = np.maximum(share / share.sum(), _SLEEPING_WEIGHT / len(self))
        log_weights = on_device(np.log(weights / weights.sum()), gaussians.means)
        self.mixture = self.recipe.mix(gaussians, log_weights, float(share.sum()), self.statistics.count)
