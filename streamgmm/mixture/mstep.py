"""The M-step, which batch, online and distributed EM all share."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from streamgmm.mixture.estep import Mixture, accumulate
from streamgmm.mixture.families import FAMILIES, Gaussians, Prior
from streamgmm.mixture.statistics import Responsibilities, Statistics
from streamgmm.mixture.variational import corrected
from streamgmm.options import FitOptions

_DEFAULT_RANK = 16
_MAX_FEATURES_FOR_FULL = 64


@dataclass(frozen=True)
class MStep:
    """How statistics become parameters: the options that concern it, with every default resolved."""

    covariance_type: str
    rank: int
    prior_strength: float
    ridge: float
    variational: bool = False

    @classmethod
    def choose(cls, options: FitOptions, features: int, scale: float) -> Self:
        """For rows that have been divided by `scale`."""
        name = options.covariance_type
        if name == "auto":
            name = "full" if features <= _MAX_FEATURES_FOR_FULL and options.rank is None else "lowrank"
        family = FAMILIES[name]
        rank = min(options.rank or _DEFAULT_RANK, max(features - 1, 1))
        strength = options.prior_strength
        if strength is None:
            strength = family.prior_rows_per_feature * features
        if options.reg_covar is None:
            ridge = 1e-10 if strength else 1e-6
        else:  # never quite zero, so that a cluster of one point still has a finite density
            ridge = max(options.reg_covar / scale / scale, 1e-15 if options.dtype == "float32" else 1e-60)
        return cls(
            family.name, int(rank), float(strength), float(min(ridge, 1e30)), bool(options.variational)
        )

    @property
    def family(self) -> type[Gaussians]:
        return FAMILIES[self.covariance_type]

    @property
    def is_textbook(self) -> bool:
        """Whether this is plain maximum likelihood, which learns every row and works out every cluster."""
        return not self.prior_strength

    @property
    def rough_passes(self) -> int:
        """For a model that only compares: a third sharpens low-rank densities, but gives no better labels."""
        return min(self.family.passes, 2)

    def n_parameters(self, clusters: int, features: int) -> int:
        return (
            self.family.covariance_parameters(clusters, features, self.rank) + clusters * (features + 1) - 1
        )

    def prior(self, statistics: Statistics) -> Prior:
        return self.family.prior(statistics, self.prior_strength, self.ridge)

    def maximise(self, statistics: Statistics) -> Mixture:
        """The mixture for centred statistics."""
        gaussians = self.family.estimate(statistics, self.prior(statistics))
        rows = statistics.divisor.sum()
        return self.mix(gaussians, (statistics.divisor / rows).log(), rows, statistics.count)

    def mix(
        self, gaussians: Gaussians, log_weights: Tensor, rows: Tensor | float, evidence: Tensor
    ) -> Mixture:
        """For weights that rest on `rows` in all, and Gaussians that each rest on their `evidence` (K,)."""
        mixture = Mixture(gaussians, log_weights)
        return (
            corrected(mixture, rows, evidence, self.prior_strength, self.rank)
            if self.variational
            else mixture
        )

    def summarise(
        self, x: Tensor, resp: Responsibilities, fallback_means: Tensor, passes: int | None = None
    ) -> Statistics:
        """Centred statistics of these rows alone. A cluster with no rows stays at its fallback mean."""
        statistics = self.family.empty(resp.means(x, fallback_means), self.rank)
        accumulate(self.family, statistics, x, resp)
        for _ in range(1, passes or self.family.passes):
            statistics = self.family.for_another_pass(statistics)
            accumulate(self.family, statistics, x, resp)
        return self.family.recentre(statistics)


Recipe = MStep
"""The name in monitors that release 0.1.0 pickled."""
