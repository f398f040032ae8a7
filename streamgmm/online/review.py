"""Looking after the young clusters at each check: which merge, which are dropped, and which are news."""

import numpy as np

from streamgmm.online import lifecycle
from streamgmm.online.alerts import make_alert
from streamgmm.online.block import Floats, Ints
from streamgmm.online.clusters.registry import Merge
from streamgmm.online.discovery.emerging import within_share
from streamgmm.online.discovery.growth import has_grown
from streamgmm.online.discovery.memory import RECENT
from streamgmm.online.discovery.plausibility import could_be_topic
from streamgmm.online.discovery.settings import ARRIVAL, DISCOVERY
from streamgmm.online.settings import LEARNING
from streamgmm.online.state import State
from streamgmm.results import Alert

_IDS_IN_A_SUMMARY = 20


def review(state: State) -> list[Alert]:
    """Returns the notices for the clusters that have proved to matter since the last check."""
    registry, rows = state.clusters.registry, DISCOVERY.recent_rows / state.stream.learn_share
    born_at = np.r_[registry.born_at, registry.young_born_at]
    state.emerging.recent_births = max(int((born_at > max(state.rows_seen - rows, 0)).sum()) - 1, 0)
    state.emerging.recurrence.review(state.clock)
    if not len(state.emerging.young):
        return []
    _merge_fragments(state)
    table, ids = state.emerging.young.table, state.clusters.registry.young_ids
    proved = ~table["announced"] & (table["occasions"] >= DISCOVERY.notice_rows)
    table["announced"] |= proved
    largest_first = ids[proved][np.argsort(-table["mean_rows"][proved], kind="stable")]
    news = [cluster_id for cluster_id in largest_first.tolist() if _confirm(state, cluster_id)]
    _drop_unproved(state)
    return [_notice(state, together) for together in _born_together(state, news)]


def forget_discarded(state: State) -> None:
    """Forget the pending rows that turned out to be suspect, and the topics that rest on them alone."""
    for meta in (rows.meta for rows in state.pending):
        if (gone := (meta["slot"] >= 0) & ~meta["fresh"]).any():
            state.memory.forget(meta["slot"][gone])
            meta["slot"][gone], state.emerging.candidates.table[:] = -1, 0
    if len(ids := state.clusters.registry.young_ids):
        owners = np.sort(state.memory.slots["cluster_id"][state.memory.of_clusters(ids)])
        rows = owners.searchsorted(ids, "right") - owners.searchsorted(ids)
        lifecycle.retire(state, ids[rows < ARRIVAL.min_rows])


def make_room(state: State) -> None:
    """For twice the births of the last interval. Only silent clusters give way, the smallest first."""
    emerging, clusters, memory = state.emerging, state.clusters, state.memory
    excess, emerging.room_wanted = state.n_clusters + 2 * emerging.room_wanted - state.stream.max_clusters, 0
    recent = memory.where(RECENT)
    if excess <= 0 or len(recent) < DISCOVERY.recent_rows:
        return
    ids, sizes = clusters.registry.all_ids, np.r_[clusters.table["count"], emerging.young.table["mean_rows"]]
    # An outlier carries the ID of the nearest cluster, and is no sign of its life.
    ordinary = recent[memory.slots["p_value"][recent] > LEARNING.outlier_p_value]
    silent = ~np.isin(ids, memory.slots["cluster_id"][ordinary])
    silent &= ~np.isin(ids, clusters.registry.pinned_ids)
    silent[len(clusters) :] &= emerging.young.table["last_seen"] <= state.clock - DISCOVERY.recent_rows
    leaving = ids[silent][np.argsort(sizes[silent], kind="stable")[:excess]]
    shaped = leaving[np.isin(leaving, clusters.registry.ids)]
    lifecycle.retire(state, leaving[leaving != shaped[-1]] if len(shaped) == len(clusters) else leaving)


def _confirm(state: State, cluster_id: int) -> bool:
    """Judge a young cluster again, on more rows than it was born with. Unless it passes, it is retired."""
    registry, memory = state.clusters.registry, state.memory
    slots, parent = memory.of_cluster(cluster_id), registry.young_one(cluster_id).split_from
    (gaps,) = _gaps_to_older(state, np.flatnonzero(registry.young_ids == cluster_id))
    nearest = int(registry.all_ids[gaps.argmin()])
    if not could_be_topic(memory, state.geometry, slots, parent is not None):
        lifecycle.retire(state, [cluster_id])
    elif parent is not None and parent in registry.ids and _was_there_before(state, slots, parent):
        lifecycle.merge(state, Merge(parent, cluster_id))
    elif np.isfinite(gaps.min()) and _is_fragment(state, slots, nearest):
        lifecycle.merge(state, Merge(nearest, cluster_id))
    return cluster_id in state.clusters.registry.young_ids


def _is_fragment(state: State, slots: Ints, other: int) -> bool:
    """A busy new topic may be born twice, in halves whose means differ.

    A new kind of row is an episode of a new cluster, but beside an old one it is a topic.
    """
    if not _have_one_peak(state, slots, state.memory.of_cluster(other)):
        return False
    is_old = (state.clusters.table["whole_until"][state.clusters.registry.ids == other] <= state.clock).any()
    return not is_old or _was_there_before(state, slots, other)


def _have_one_peak(state: State, ours: Ints, theirs: Ints) -> bool:
    """Along the line between the means of these two sets of slots."""
    if len(theirs) < ARRIVAL.min_rows:
        return False
    first, second = (state.memory.x[slots] * np.sqrt(state.geometry.host_weights) for slots in (ours, theirs))
    across = first.mean(0) - second.mean(0)
    variance = ((first @ across).var() + (second @ across).var()) / 2
    return bool((across @ across) ** 2 < DISCOVERY.two_peaks**2 * variance)


def _was_there_before(state: State, slots: Ints, parent: int) -> bool:
    memory, theirs = state.memory, state.memory.of_cluster(parent)
    if state.emerging.in_runs:
        slots, theirs = (_one_of_each_run(state, some) for some in (slots, theirs))
    earlier = memory.slots["clock"][theirs] < memory.slots["clock"][slots[0]]
    (k,) = state.clusters.registry.positions([parent])
    rows = (memory.x[some] for some in (theirs[earlier], theirs[~earlier], slots))
    return bool(earlier.any()) and not has_grown(state.clusters.gaussians, k, *rows)


def _one_of_each_run(state: State, slots: Ints) -> Ints:
    """Of slots in the order of time. A fit's rows have one clock, and are a sample already."""
    gaps = np.diff(state.memory.slots["clock"][slots], prepend=-DISCOVERY.run_rows)
    return slots.compress((gaps == 0) | (gaps >= DISCOVERY.run_rows))


def _born_together(state: State, ids: list[int]) -> list[list[int]]:
    """Groups of these young clusters, each in the given order."""
    born_at = {cluster_id: state.clusters.registry.young_one(cluster_id).born_at for cluster_id in ids}
    groups = []
    while ids:
        groups.append(
            [each for each in ids if abs(born_at[each] - born_at[ids[0]]) <= DISCOVERY.together_rows]
        )
        ids = [each for each in ids if each not in groups[-1]]
    return groups


def _notice(state: State, news: list[int]) -> Alert:
    first, *others = news
    slots, born = state.memory.of_cluster(first), state.clusters.registry.young_one(first)
    origin = "is new"
    if born.split_from is not None:
        origin = f"has split from cluster {state.clusters.registry.public_id(born.split_from)}"
    summary = f"cluster {first} {origin}, with {len(slots)} rows so far"
    if others:
        summary += f". Also new: {', '.join(map(str, others[:_IDS_IN_A_SUMMARY]))}"
        summary += f" and {len(others) - _IDS_IN_A_SUMMARY} more" * (len(others) > _IDS_IN_A_SUMMARY)
    examples = state.memory.ids[slots[::-1]]
    return make_alert("new_cluster", state.rows_seen, summary, examples, first, cluster_ids=news)


def _merge_fragments(state: State) -> None:
    """A young cluster joins an older one that has the same mean."""
    registry, within = state.clusters.registry, within_share(state.geometry)
    grown = np.flatnonzero(state.emerging.young.table["last_seen"] > state.updated_at)
    gaps, ids = _gaps_to_older(state, grown), registry.all_ids
    close = np.flatnonzero(gaps.min(1) < DISCOVERY.merge_gap * min(within, 1 - within))
    for at in close[::-1]:  # the youngest first, so that no heir is gone already
        lifecycle.merge(state, Merge(int(ids[gaps[at].argmin()]), registry.young[grown[at]].id))


def _gaps_to_older(state: State, which: Ints) -> Floats:
    """Squared distances from these young clusters' means to all, less their noise.

    They are infinite to younger clusters, and to the one that a cluster was split from.
    """
    young, clusters, geometry = state.emerging.young, state.clusters, state.geometry
    rows = np.r_[np.maximum(clusters.table["mean_rows"], 1), young.table["mean_rows"]]
    means = np.concatenate([clusters.gaussians.means.cpu().numpy(), young.means])
    means -= geometry.centre.cpu().numpy()
    means *= np.sqrt(geometry.host_weights)
    # A young cluster's mean is drawn toward the centre, which would bring all of them together.
    within = within_share(geometry)
    means[len(clusters) :] *= (1 + within / (1 - within) / rows[len(clusters) :, None]).astype(means.dtype)
    own, squares = len(clusters) + which, np.vecdot(means, means) - within / rows
    gaps: Floats = squares[own, None] + squares - 2 * (means[own] @ means.T)
    parents = np.array([clusters.registry.young[j].split_from for j in which], float)  # None is NaN
    gaps[(np.arange(len(rows)) >= own[:, None]) | (clusters.registry.all_ids == parents[:, None])] = np.inf
    return gaps


def _drop_unproved(state: State) -> None:
    """Of those that have not proved to matter: the long silent, the floods, and the least of too many."""
    table, ids = state.emerging.young.table, state.clusters.registry.young_ids
    unproved = np.flatnonzero(~table["announced"])
    expiry = table["last_seen"][unproved] + DISCOVERY.young_patience * table["mean_rows"][unproved]
    gone = (expiry < state.clock) | (table["flood_rows"][unproved] >= DISCOVERY.lasting_flood)
    gone[np.argsort(expiry, kind="stable")[: -DISCOVERY.max_unproved]] = True
    lifecycle.retire(state, ids[unproved[gone]])
