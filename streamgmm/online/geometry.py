"""The broad shape of the traffic, which tells one new topic from scattered strays and from a new embedder."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from streamgmm.mixture.linalg import squared_norms
from streamgmm.online.signature import Signature

_ROWS = 2048
_ROWS_FOR_A_SIGNATURE = 4096
_REMOTE = 1.5  # times the usual squared distance from the centre; strays of unit length stay below it
_MOST_WIDENING = 2.0
_MIN_FEATURES_TO_WIDEN = 32  # in fewer, every chance clump of strays is remote


def _thinned(rows: Tensor, most: int) -> Tensor:
    return rows[:: -(-len(rows) // most)]


def _spread(deviations: Tensor) -> float:
    """The median, so that a few strays among the rows do not count."""
    return float(squared_norms(deviations).median())


@dataclass(frozen=True, eq=False)
class Geometry:
    units: Tensor  # (D,): multiplying by these makes the dimensions comparable
    centre: Tensor  # (D,)
    within: float  # the usual squared distance from a row to its cluster's mean, in those units
    overall: float  # and to the mean of all rows
    signature: Signature

    @classmethod
    def of(cls, x: Tensor, cluster: Tensor, means: Tensor, variance: Tensor) -> Self:
        """From a sample of rows (n, D), their clusters (n,), and the variance (D,) that clusters share."""
        x, cluster = _thinned(x, _ROWS_FOR_A_SIGNATURE), _thinned(cluster, _ROWS_FOR_A_SIGNATURE)
        signature = Signature.of(x, cluster, means)
        x, cluster = _thinned(x, _ROWS), _thinned(cluster, _ROWS)
        variance = variance.clamp_min(1e-9 * float(variance.max()) + 1e-30)
        units, centre = (variance.min() / variance).sqrt(), x.mean(0)
        within, overall = (_spread((x - point).mul_(units)) for point in (means[cluster], centre))
        return cls(units, centre, within, overall, signature)

    def widest_topic(self, x: Tensor) -> float:
        """The largest spread at which these rows are one topic: between a usual cluster's and everything's.

        Where rows differ in length, as image features do, those further out also lie further apart.
        """
        remoteness = _spread((x - self.centre) * self.units) / (_REMOTE * self.overall + 1e-30)
        usual = max(self.within**0.4 * self.overall**0.6, 1.2 * self.within)
        most = _MOST_WIDENING if x.shape[1] >= _MIN_FEATURES_TO_WIDEN else 1
        return float(usual * min(max(remoteness, 1), most))

    def could_be_topics(self, x: Tensor) -> bool:
        """Whether these strange rows may be one or two new topics, from the same embedder as before."""
        widest = max(0.25 * self.within + 0.75 * self.overall, self.within)
        narrow = _spread((x - x.mean(0)) * self.units) < min(widest, 0.9 * self.overall)
        return narrow and not self.signature.is_foreign(x)
