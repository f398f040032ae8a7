"""Whether a young cluster holds several topics, as it may when they begin at the same time."""

import numpy as np

from streamgmm.online.block import Floats, Mask
from streamgmm.online.clusters.registry import Birth
from streamgmm.online.detectors.geometry import Geometry
from streamgmm.online.discovery.emerging import within_share
from streamgmm.online.discovery.memory import Memory
from streamgmm.online.discovery.settings import ARRIVAL, DISCOVERY


def propose_bisection(memory: Memory, geometry: Geometry, cluster_id: int) -> Birth | None:
    """The smaller side of its first principal axis, if the sides are further apart than a usual topic
    is from the centre, and each has a peak of its own.
    """
    slots = memory.of_cluster(cluster_id)
    if len(slots) < 2 * ARRIVAL.min_rows:
        return None
    x = memory.x[slots] * np.sqrt(geometry.host_weights)
    x -= x.mean(0)
    products = x @ x.T
    np.fill_diagonal(products, 0)  # a row's own noise is no evidence
    side = _smaller_side(np.linalg.eigh(products)[1][:, -1])
    if side.sum() < ARRIVAL.min_rows:
        return None
    gap, deviation = _gap(products, side)
    is_far = gap > max(1 - within_share(geometry), DISCOVERY.bisection_peaks * deviation)
    return Birth(slots[side], cluster_id) if is_far else None


def _smaller_side(values: Floats) -> Mask:
    """After one step of 2-means from a cut at their mean."""
    high = values >= values.mean()
    if not high.all():
        high = values > (values[high].mean() + values[~high].mean()) / 2
    return np.asarray(~high if 2 * high.sum() > len(high) else high)


def _gap(products: Floats, side: Mask) -> tuple[float, float]:
    """The squared distance between the two sides' means, and how much a row's part in it varies.

    Their ratio is the distance in standard deviations along the line between them. Each row is compared
    with the means of the others.
    """
    to_few, to_many = (products[:, own].sum(1) / (own.sum() - own) for own in (side, ~side))
    few, many = (to_few - to_many)[side], (to_few - to_many)[~side]
    return float(few.mean() - many.mean()), float(np.sqrt((few.var() + many.var()) / 2))
