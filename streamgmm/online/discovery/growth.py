"""Whether a kind of row has grown within its cluster, by a comparison of earlier rows with later ones.

This finds a topic that is too close to its cluster for any one row's neighbours to show it. Such a topic
adds to the cluster's traffic and moves the mean of its later rows, while the old kind of row goes on coming.
"""

from collections.abc import Callable, Iterator

import numpy as np

from streamgmm.mixture.families import Gaussians
from streamgmm.online.block import Floats, Ints, Mask, on_device
from streamgmm.online.clusters.em import Clusters
from streamgmm.online.clusters.registry import Birth
from streamgmm.online.detectors.cusum import log_ratio
from streamgmm.online.discovery.memory import Memory
from streamgmm.online.discovery.settings import ARRIVAL, DISCOVERY


def propose_splits(clusters: Clusters, memory: Memory, cluster: Ints, since: int) -> Iterator[Birth]:
    """`cluster` is the position of each row's, for the distinct rows that came after the clock `since`."""
    hits, count = np.bincount(cluster, minlength=len(clusters)), clusters.table["count"]
    usual = len(cluster) * count / (count.sum() + 1e-30)
    grown = (hits > DISCOVERY.extra_traffic * usual) & (hits >= DISCOVERY.notice_rows)
    for k in np.flatnonzero(grown & (clusters.table["whole_until"] <= since)).tolist():
        cluster_id = clusters.registry.live[k].id
        slots = memory.of_cluster(cluster_id)
        is_later = memory.slots["clock"][slots] > since
        earlier, later = slots[~is_later][-ARRIVAL.compared_rows :], slots[is_later]
        if min(len(earlier), len(later)) >= DISCOVERY.notice_rows:
            members = _new_kind(clusters.gaussians, k, memory.x[earlier], memory.x[later])
            if members.any() and (~members).sum() >= usual[k] / 2:  # or else the cluster has drifted
                yield Birth(later[members], cluster_id)


def has_grown(shapes: Gaussians, k: int, earlier: Floats, later: Floats, split_off: Floats) -> bool:
    """Whether rows like those `split_off` are far more of a cluster's later rows than of its earlier ones."""
    theirs = (earlier.sum(0) + later.sum(0)) / (len(earlier) + len(later))
    is_nearer = _boundary(shapes, k, split_off.mean(0), theirs)
    now = np.r_[is_nearer(later), is_nearer(split_off)]
    return bool(now.mean() >= DISCOVERY.min_growth * is_nearer(earlier).mean())


def _boundary(shapes: Gaussians, k: int, ours: Floats, theirs: Floats) -> Callable[[Floats], Mask]:
    """A test of which rows are nearer to our point than to theirs, by the shape of cluster k."""
    normal = shapes.solve(k, on_device(ours - theirs, shapes.means)).cpu().numpy()
    middle = (ours + theirs) @ normal / 2
    return lambda x: x @ normal >= middle


def _new_kind(shapes: Gaussians, k: int, earlier: Floats, later: Floats) -> Mask:
    """The later rows that are unlike the earlier ones. Half of the rows find them, and the rest test that."""
    old, new = earlier[::2].mean(0), later[::2].mean(0)
    if (side := _boundary(shapes, k, new, old)(later[::2])).any():
        new = later[::2][side].mean(0)
    then, now = map(_boundary(shapes, k, new, old), (earlier[1::2], later))
    hits, trials = now[1::2].sum(), len(now) // 2
    usual, raised = (then.sum() + 1) / (len(then) + 2), (hits + 1) / (trials + 2)
    is_significant = log_ratio(hits, trials, usual, raised) > DISCOVERY.growth_significance
    return np.asarray(now & (is_significant and raised > DISCOVERY.min_growth * usual))
