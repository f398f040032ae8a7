"""Telling a shift of all rows, as when a deploy adds the same words to every text, from new topics.

Both move the traffic's mean. But once a shift is taken out, the rows fit the old clusters again, and spread
over them. The rows of a new topic, less their mean, resemble no cluster.

The compiled loop watches the mean *residual*, a row less its cluster's mean, in steps of 64 rows. Where that
jumps, the step's rows are examined here. Two shifted steps in a row open the incident.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamgmm.online.block import Floats
from streamgmm.online.detectors.geometry import Geometry
from streamgmm.online.detectors.settings import DETECTION
from streamgmm.online.settings import EMBEDDING_FEATURES

_TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Shift:
    """A row lies about `centre + scale * (mean - centre) + offset`, for the mean of its cluster.

    The scale is below 1 where the embedder brings each row back to unit length.
    """

    offset: Floats  # (D,)
    scale: float
    size: float  # the offset's squared length, over that of the residuals, less what chance adds
    fit: float  # the share of the rows' variance that the clusters explain
    carried: float  # the share of the offset that nine rows in ten have
    clusters: float  # how many the rows spread over
    rows: int

    @classmethod
    def of(cls, x: NDArray[Any], means: NDArray[Any], geometry: Geometry) -> Self:
        """The best for these rows (n, D) and cluster means (K, D), by least squares."""
        centre, units = geometry.centre.cpu().numpy(), geometry.units.cpu().numpy()
        means, middle = means - centre, (x.mean(0) - centre) * units
        means *= units
        rows, squares = (x - centre) * units - middle, np.vecdot(means, means)
        products = rows @ means.T
        cluster = (products / np.sqrt(squares + _TINY)).argmax(1)  # by angle, as the scale is not yet known
        for _ in range(2):
            scale, fitted, mean = _regress(rows, means[cluster])
            cluster = (2 * products + scale * (2 * (means @ mean) - squares)).argmax(1)
        scale, fitted, mean = _regress(rows, means[cluster])
        offset, residuals = middle - scale * mean, rows - fitted
        unexplained, length = np.vdot(residuals, residuals) + _TINY, offset @ offset + _TINY
        return cls(
            offset=(offset / units).astype(np.float64),
            scale=scale,
            size=float(len(x) * length / unexplained - 1 / len(x)),
            fit=float(1 - unexplained / (np.vdot(rows, rows) + _TINY)),
            carried=float(1 + np.sort(residuals @ offset)[len(x) // 10] / length),
            clusters=effective_count(np.bincount(cluster)),
            rows=len(x),
        )

    def is_real(self, geometry: Geometry, usual_clusters: float = 0) -> bool:
        """Given how many clusters the traffic usually spreads over. A spell of a few topics has far fewer.

        In a few dimensions any clusters fit any rows fairly well, and no embedder shrinks them.
        """
        expected = 1 / (1 / self.rows + 1 / (usual_clusters + _TINY))
        usual_fit = 1 - geometry.within / (geometry.overall + _TINY)
        is_wide = len(self.offset) >= EMBEDDING_FEATURES
        fit = DETECTION.shift_fit if is_wide else DETECTION.narrow_shift
        scale = DETECTION.shift_scale if is_wide else DETECTION.narrow_shift
        return (
            self.size > DETECTION.shift_size
            and self.fit > max(fit * usual_fit, DETECTION.chance_fit)
            and self.carried > DETECTION.shift_carried
            and self.clusters > max(DETECTION.shift_clusters, DETECTION.shift_spread * expected)
            and self.scale > scale
        )

    def share_of(self, offset: Floats) -> float:
        """How much of that offset this one holds."""
        return float(self.offset @ offset / (offset @ offset + _TINY))


def effective_count(sizes: NDArray[Any]) -> float:
    """The number of equal groups in which two rows would be as likely to meet as in these."""
    return float(sizes.sum() ** 2 / (np.square(sizes).sum() + _TINY))


def _regress(rows: NDArray[Any], means: NDArray[Any]) -> tuple[float, NDArray[Any], NDArray[Any]]:
    """Centred rows on their clusters' means, both (n, D): the slope, the fitted rows, and the means' mean."""
    mean = means.mean(0)
    centred = means - mean
    slope = float(np.vdot(rows, centred) / (np.vdot(centred, centred) + _TINY))
    return slope, slope * centred, mean
