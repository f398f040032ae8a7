"""Carrying cluster IDs through a refit."""

import math
from dataclasses import replace

import numpy as np

from streamgmm.mixture.linalg import spans
from streamgmm.mixture.share import Share
from streamgmm.mixture.start import Start
from streamgmm.online.block import Floats, Ints, on_device
from streamgmm.online.clusters import MAX_RETIRED
from streamgmm.online.founding import Founding
from streamgmm.online.roster import Retired, positions_of
from streamgmm.online.scoring import score
from streamgmm.online.state import State
from streamgmm.options import FitOptions

_KNOWN = 0.01  # a p-value: what the old model takes for an anomaly is none of its topics
_LEAST_KNOWN_SHARE = 0.25
_PROBED_ROWS = 65_536
_SAME_CLUSTER = 1 / 3  # of the new cluster's rows; or twice that of the old one's


def carry_over(old: State, share: Share, start: Start, options: FitOptions) -> tuple[Start, FitOptions]:
    """Start from the old clusters that still have rows. `auto` adds more, in proportion to new traffic."""
    step = share.total // _PROBED_ROWS + 1
    verdicts = share.ranks.gather(score(old, share.x[-share.place.start % step :: step]))
    known = np.concatenate([verdict.p_value for verdict in verdicts]) > _KNOWN
    if not share.total or known.mean() < _LEAST_KNOWN_SHARE:
        return start, options
    present = np.isin(old.cluster_ids, np.concatenate([verdict.cluster_id for verdict in verdicts])[known])
    anchors = old.frame.leave(old.mixture.gaussians.means)[on_device(present, old.frame.centre)]
    if options.n_components == "auto":
        options = replace(options, n_components=math.ceil(len(anchors) / min(known.mean() + 3 * _KNOWN, 1)))
    return replace(start, anchors=anchors), options


def inherit_ids(founding: Founding, old: State) -> None:
    """Give each cluster the ID of the old one that has most of the same rows, or else an ID never used."""
    learner, former = founding.state.learner, old.learner.clusters
    roster, shared = learner.clusters.roster, _shared_rows(founding, old)
    heirs, elders = _matches(shared, np.bincount(founding.cluster, minlength=len(roster)))
    for name in ("id", "born_at", "split_from"):
        roster[name][heirs] = former.roster[name][elders]
    newcomers = np.setdiff1d(np.arange(len(roster)), heirs)
    roster["id"][newcomers] = former.next_id + np.arange(len(newcomers))
    roster["born_at"][newcomers] = old.rows_seen
    retired = list(former.retired)
    for gone in np.setdiff1d(np.arange(len(former)), elders):
        heir = int(roster["id"][shared[:, gone].argmax()]) if shared[:, gone].any() else None
        retired.append(Retired.of(former.roster[gone], old.rows_seen, heir))
    learner.clusters.next_id, learner.clusters.retired = (
        former.next_id + len(newcomers),
        retired[-MAX_RETIRED:],
    )
    learner.memory.slots["cluster_id"] = roster["id"][learner.memory.slots["cluster_id"]]


def _shared_rows(founding: Founding, old: State) -> Floats:
    """How many rows of the sample each new cluster (down) has in common with each old one (across)."""
    frame, x = founding.state.frame, founding.sample.x
    shared = np.zeros((founding.state.n_clusters, old.n_clusters))
    for rows in spans(len(x), 4096):
        verdict = score(old, frame.leave(x[rows]))
        known = (verdict.p_value > _KNOWN) | old.provisional  # which has seen too few rows to tell
        former = positions_of(old.learner.clusters.roster, verdict.cluster_id[known])
        np.add.at(shared, (founding.cluster[rows][known], former), 1)
    return shared


def _matches(shared: Floats, sizes: Ints) -> tuple[Ints, Ints]:
    from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

    new, old = linear_sum_assignment(shared, maximize=True)
    enough = np.maximum(_SAME_CLUSTER * np.minimum(sizes[new], 2 * shared.sum(0)[old]), 1)
    same = shared[new, old] >= enough
    return new[same], old[same]
