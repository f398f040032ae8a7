"""Choosing the number of clusters by the likelihood of held-out rows."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
from torch import Tensor

from streamgmm.mixture.em import Progress
from streamgmm.mixture.estep import Mixture, expect, log_densities
from streamgmm.mixture.kmeans import lloyd
from streamgmm.mixture.linkage import Floats
from streamgmm.mixture.mstep import MStep
from streamgmm.mixture.sample import Sample
from streamgmm.mixture.statistics import Responsibilities
from streamgmm.mixture.topics import TopicTree

MAX_HELD_OUT = 4096  # rows; more would not change which model wins
_MIN_FITTED = 20  # rows; fewer are one cluster
_MAX_FITTED = 8192  # rows behind each trial; with more, ever finer differences would pay for a cluster
_PENALTY_FOR_TOPICS = 0.08  # of the largest gain; the phrasings of a topic gain less for each factor of e
_PENALTY_FOR_BLOBS = 0.06  # likewise, in few dimensions, where cutting a cluster gains next to nothing
_TIE = 0.05  # of the penalty
_WIDE_GAP = 7.0  # clear gaps, a tenfold cost; halving one long Gaussian shows about five
_COST_OF_COVARIANCES = 0.5  # nats a row; distinct topics gain several
_PATIENCE = 2  # doublings past the best count; the gain can stall before it rises again
_REFINEMENTS_OF_BLOBS = 3  # halvings of the steps around the best count, which is then within about 6%
_REFINEMENTS_OF_TOPICS = 2  # likewise; their gain changes too slowly for a finer count to matter
_MAX_FEATURES_FOR_EM = 8  # up to here k-means cuts across long or unequal clusters, and only EM mends that
_EM_STEPS, _EM_TOL = 20, 2e-3  # enough to compare counts; the tolerance is in nats a row


@dataclass(frozen=True)
class Choice:
    count: int
    tree: TopicTree | None = None  # if the clusters are to start from its cut


def comparable(likelihoods: Floats) -> Floats:
    """Log-densities (models, rows) less each row's median, clipped so that no wild row outweighs the rest."""
    table = likelihoods - np.median(likelihoods, axis=0)
    bound = np.quantile(np.abs(table), 0.99, axis=1, keepdims=True)
    return np.asarray(table.clip(-bound, bound))


class _Sweep:
    """The held-out likelihood of cuts of trees over the same fragments."""

    def __init__(self, mstep: MStep, sample: Sample, rng: np.random.Generator) -> None:
        held, self.is_wide = sample.first_fold, sample.is_wide
        self.mstep, self.held_out = mstep, sample.x[: min(held, MAX_HELD_OUT)]
        self.x, self.weight = sample.x[held:][:_MAX_FITTED], sample.weight[held:][:_MAX_FITTED]
        if self.is_wide:
            topics = TopicTree.grow(sample.x[held:], sample.weight[held:], rng)
            self.trees = [topics, topics.by_ward()]
        else:  # directions from the middle say little about clusters in a few dimensions
            self.trees = [TopicTree.grow(self.x, self.weight, rng).by_ward()]
        self.fragment = self.trees[0].fragment_of(self.x)
        self.likelihoods: dict[Choice, Floats] = {}
        self.entropies: dict[Choice, float] = {}

    def measure(self, count: int, tree: TopicTree | None = None) -> Choice:
        """Try a cut, by default of the first tree."""
        tree = tree or self.trees[0]
        if (choice := Choice(count, tree)) not in self.likelihoods:
            mixture = self._mixture(*tree.partition(self.fragment, count))
            self.likelihoods[choice] = (
                log_densities(mixture, self.held_out, exact=False).double().cpu().numpy()
            )
            self.entropies[choice] = -float(mixture.log_weights.exp() @ mixture.log_weights)
        return choice

    def _mixture(self, labels: Tensor, centres: Tensor) -> Mixture:
        if not self.is_wide:
            centres, labels = lloyd(self.x, self.weight, centres, max_iter=2)
        resp = Responsibilities.hard(labels, self.weight)
        statistics = self.mstep.summarise(self.x, resp, centres, self.mstep.rough_passes)
        mixture, bound = self.mstep.maximise(statistics), -math.inf
        for _ in range(_EM_STEPS if self.x.shape[1] <= _MAX_FEATURES_FOR_EM else 0):
            statistics.clear()
            before = bound
            bound = float(expect(mixture, statistics, self.x, self.weight) / self.weight.sum())
            statistics = self.mstep.family.recentre(statistics)
            mixture = self.mstep.maximise(statistics)
            if bound - before < _EM_TOL:
                break
        return mixture

    def gains(self) -> dict[Choice, float]:
        """The mean log-density of each cut tried, above that of one cluster."""
        table = np.array(list(self.likelihoods.values()))
        means = (table if self.is_wide else comparable(table)).mean(1)  # clipping would hide a rare topic
        return dict(zip(self.likelihoods, (means - means[0]).tolist(), strict=True))

    def penalty(self) -> float:
        """The price of a nat of entropy in the clusters' weights. Without one, topics are cut into phrasings.

        For equal clusters the entropy is the log of their count. A rare topic adds little, so it can pay.
        """
        share = _PENALTY_FOR_TOPICS if self.is_wide else _PENALTY_FOR_BLOBS
        return share * max(self.gains().values()) + 0.5 / math.sqrt(len(self.held_out))

    def best(self) -> int:
        """The least count that ties with the best, since chance in k-means moves the gains by that much."""
        penalty = self.penalty()
        net = {cut.count: gain - penalty * self.entropies[cut] for cut, gain in self.gains().items()}
        return min(count for count in net if net[count] >= max(net.values()) - _TIE * penalty)

    def at_a_gap(self, best: Choice) -> Choice:
        """A flexible covariance covers two separate clusters at little cost, so a clear gap wins a tie."""
        for tree, least in product(self.trees, (2, 2 * best.count // 3)):
            if count := tree.dendrogram.natural_count(least):
                natural, gains, penalty = self.measure(count, tree), self.gains(), self.penalty()
                if gains[natural] > max(gains[best], penalty) - 2 * _TIE * penalty:
                    best = natural
        # In many dimensions, each further covariance costs enough to cancel the gain of even a wide gap.
        if self.is_wide and (count := self.trees[-1].dendrogram.natural_count(2, _WIDE_GAP)):
            natural, gains = self.measure(count, self.trees[-1]), self.gains()
            best = natural if gains[natural] > gains[best] - _COST_OF_COVARIANCES else best
        return best


def choose_count(mstep: MStep, sample: Sample, rng: np.random.Generator, progress: Progress) -> Choice:
    """Doubles the count while that pays, then narrows down around the best."""
    if len(sample.x) - sample.first_fold < _MIN_FITTED:
        return Choice(1)
    progress("choosing K", 0, 1)
    sweep = _Sweep(mstep, sample, rng)
    most = len(sweep.trees[0].fragments)
    doublings = most.bit_length() + 1
    refinements = _REFINEMENTS_OF_TOPICS if sample.is_wide else _REFINEMENTS_OF_BLOBS
    for step in range(doublings):
        progress("choosing K", step, doublings + refinements)
        sweep.measure(count := min(1 << step, most))
        if count >= max(sweep.best() << _PATIENCE, 32):
            break
    for step in range(refinements):
        progress("choosing K", doublings + step, doublings + refinements)
        best, tried = sweep.best(), [cut.count for cut in sweep.likelihoods]
        below = max((count for count in tried if count < best), default=best)
        above = min((count for count in tried if count > best), default=best)
        sweep.measure((below + best) // 2)
        sweep.measure((best + above + 1) // 2)
    choice = sweep.at_a_gap(sweep.measure(sweep.best()))
    return choice if sample.is_wide else Choice(choice.count)
