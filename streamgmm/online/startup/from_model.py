"""Carrying cluster IDs from an old model to a new fit, and handing a stream from one to the other.

Neither model may have young clusters.
"""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from streamgmm.errors import InputError, wrong_width
from streamgmm.mixture.linalg import spans
from streamgmm.mixture.shard import Shard
from streamgmm.mixture.start import Start
from streamgmm.online.block import Ints, Mask, on_device, on_host
from streamgmm.online.clusters.matching import contingency, match, matching_order
from streamgmm.online.clusters.registry import Identity, Registry
from streamgmm.online.scoring import score
from streamgmm.online.settings import LEARNING, STARTUP
from streamgmm.online.startup.from_fit import NewFit
from streamgmm.online.startup.from_labels import Labels
from streamgmm.online.startup.sleeping import add_sleeping
from streamgmm.online.startup.stand_ins import StandIns
from streamgmm.online.state import State
from streamgmm.options import FitOptions

_PROBED_ROWS = 65_536
_STRAY_SHARE = 0.1  # of a cluster's usual rows; so few are other topics' rows that happen to fit it
_MAX_STRAYS = 16  # rows; more are a topic, however large it once was
_USE_MIGRATE = "If they come from another embedder, use migrate; otherwise fit without keeping IDs"


@dataclass(frozen=True)
class IdChanges:
    """What a refit has done with the public IDs."""

    kept: list[int]  # of clusters that have rows in it
    asleep: list[int]  # kept too, with none
    added: list[int]
    lost: list[int]

    @classmethod
    def between(cls, old: State, new: State) -> Self:
        """Of a refit that has not yet taken a row."""
        before, after = set(old.cluster_ids.tolist()), set(new.cluster_ids.tolist())
        awake = set(new.cluster_ids[~new.clusters.asleep(new.clock, new.half_life)].tolist())
        return cls(*map(sorted, (before & awake, after - awake, after - before, before - after)))


def seed_from(
    old: State, shard: Shard, start: Start, options: FitOptions, labels: Labels | None
) -> tuple[Start, FitOptions]:
    """Start from the old clusters that still have rows. `auto` adds more, in proportion to new traffic."""
    if shard.total and shard.x.shape[1] != old.n_features:
        cause = wrong_width(shard.x.shape[1], old.n_features, "the old model")
        raise InputError(f"no ID can be kept: rows have {cause}. {_USE_MIGRATE}")
    step = shard.total // _PROBED_ROWS + 1
    results = shard.ranks.gather(score(old, shard.x[-shard.place.start % step :: step]))
    known = np.concatenate([result.p_value for result in results]) > LEARNING.outlier_p_value
    if not shard.total or known.mean() < STARTUP.min_known_share:
        return start, options
    label = old.clusters.registry.positions(np.concatenate([result.cluster_id for result in results])[known])
    present = ~_absent(old, np.bincount(label, minlength=old.n_clusters))
    centres = old.frame.inverse_transform(old.clusters.gaussians.means)[on_device(present, old.frame.centre)]
    if options.n_components == "auto":
        if labels:  # which may merge or split the old clusters, so that their count says little
            return start, options
        old_share = min(known.mean() + 3 * LEARNING.outlier_p_value, 1)
        options = replace(options, n_components=min(math.ceil(len(centres) / old_share), shard.total))
    return replace(start, kept_centres=centres), options


def make_refit(new: NewFit, old: State) -> None:
    """Under the old `model_id`. The IDs of its new clusters are tentative until `take_over`."""
    state, labels = new.state, _names(new.state)
    overlap = _Overlap.of(state, old, new.sample.x, new.cluster)
    inherited = overlap.matched([None] * state.n_clusters)
    if not any(inherited):
        raise InputError(f"no ID can be kept: the old model takes these rows for anomalies. {_USE_MIGRATE}")
    overlap.pass_on(state, inherited, keep_absent=True)
    registry = state.clusters.registry.tentative_after(old.clusters.registry)
    state.clusters.registry = registry.with_names({registry.live[k].id: name for k, name in labels.items()})
    state.model_id, state.embedder_id, state.history = old.model_id, old.embedder_id, deepcopy(old.history)


def continue_ids(new: NewFit, old: State) -> None:
    """After EM from the old parameters, which keeps the clusters in place unless it has dropped some."""
    if new.state.n_clusters == old.n_clusters:
        _renumber(new.state, old.clusters.registry)
    else:
        inherit_ids(new.state, old, new.sample.x, new.cluster)
    new.state.rows_seen, new.state.history = old.rows_seen, old.history


def inherit_ids(new: State, old: State, x: Tensor, cluster: Ints) -> None:
    """Give each cluster the ID of the old one that has most of the same rows, or else an ID never used.

    `x` are rows in the new frame, and `cluster` their new clusters.
    """
    overlap = _Overlap.of(new, old, x, cluster)
    overlap.pass_on(new, overlap.matched([None] * new.n_clusters), keep_absent=False)


def inherit_positions(new: State, old: State, x: Tensor, cluster: Ints) -> None:
    """As `inherit_ids`, where the IDs must stay 0 to K-1: each cluster moves to its predecessor's place."""
    order = matching_order(_old_labels(new, old, x)[0], cluster, new.n_clusters)
    same_count = new.n_clusters == old.n_clusters
    new.clusters.select(order, (old if same_count else new).clusters.registry)
    new.memory.slots["cluster_id"] = order.argsort()[new.memory.slots["cluster_id"]]
    new.standardiser = new.clusters.standardiser()


def take_over(new: State, old: State) -> bool:
    """Go on with the old model's stream, reusing none of its IDs and versions.

    True if `new` is its refit or its migration. The old model has gone on since that was made, so its IDs,
    names and history are the ones that count.
    """
    is_refit = new.clusters.registry.tentative_from is not None and new.model_id == old.model_id
    if is_refit:
        names = _names(new)
        _settle_ids(new, old)
        registry, named = new.clusters.registry, _names(new)
        own = {registry.live[k].id: name for k, name in names.items() if k not in named}
        new.clusters.registry, new.history = registry.with_names(own), old.history
    new.clusters.registry = new.clusters.registry.confirmed(old.next_cluster_id)
    new.rows_seen, new.version = old.rows_seen, max(new.version, old.version + 1)
    return is_refit


def _settle_ids(new: State, old: State) -> None:
    given = new.clusters.registry.shared_with(old.clusters.registry)
    if new.embedder_id != old.embedder_id:  # neither model can read the other's rows
        return _renumber(new, old.clusters.registry.refitted(given, {}, old.rows_seen))
    stand_ins = StandIns.of(new, new.memory.used())
    overlap = _Overlap.of(new, old, stand_ins.x, on_host(stand_ins.cluster))
    # Two copies of a state may each have given an ID to a topic of their own, and even at the same row.
    given = [c if c and (not c.born_at or overlap.confirms(k, c.id)) else None for k, c in enumerate(given)]
    return overlap.pass_on(new, overlap.matched(given), keep_absent=True)


@dataclass(frozen=True, eq=False)
class _Overlap:
    """The rows that new and old clusters have in common."""

    old: State
    shared: Ints  # (new K, old K), without the old model's outliers, which belong to none of its topics
    new_sizes: Ints

    @classmethod
    def of(cls, new: State, old: State, x: Tensor, cluster: Ints) -> Self:
        label, known = _old_labels(new, old, x)
        shared = contingency(cluster[known], label[known], (new.n_clusters, old.n_clusters))
        sizes = np.bincount(cluster, minlength=new.n_clusters)
        # A few rows of a new topic fit an old cluster by chance.
        shared[shared.sum(1) < STARTUP.same_cluster * sizes] = 0
        return cls(old, shared, sizes)

    def confirms(self, position: int, old_id: int) -> bool:
        """Whether the old model gives this ID to enough of a new cluster's rows."""
        rows = self.shared[position, self.old.clusters.registry.ids == old_id].sum()
        return bool(rows >= max(STARTUP.same_cluster * self.new_sizes[position], 1))

    def matched(self, given: list[Identity | None]) -> list[Identity | None]:
        """The identity that each new cluster inherits, if any. Those that are `given` stay."""
        registry, old_sizes, inherited = self.old.clusters.registry, self.shared.sum(0), list(given)
        taken, absent = [identity.id for identity in given if identity], _absent(self.old, old_sizes)
        free = self.shared * np.outer([not identity for identity in given], ~np.isin(registry.ids, taken))
        for ours, theirs in zip(*match(free), strict=True):
            rows = min(self.new_sizes[ours], math.inf if absent[theirs] else 2 * old_sizes[theirs])
            if free[ours, theirs] >= max(STARTUP.same_cluster * rows, 1):
                inherited[ours] = registry.live[theirs]
        return inherited

    def pass_on(self, new: State, inherited: list[Identity | None], keep_absent: bool) -> None:
        """Renumber the new clusters. The other old ones retire or, if they have no rows, may sleep."""
        old, old_sizes, registry = self.old, self.shared.sum(0), self.old.clusters.registry
        is_left = ~np.isin(registry.ids, [identity.id for identity in inherited if identity])
        asleep = np.flatnonzero(is_left & _absent(old, old_sizes) & keep_absent)
        heirs = {registry.live[k].id: int(self.shared[:, k].argmax()) for k in np.flatnonzero(old_sizes)}
        identities = [*inherited, *(registry.live[k] for k in asleep)]
        row = max(old.rows_seen, 1)  # only the clusters of a model's first fit are born at 0
        _renumber(new, registry.refitted(identities, heirs, row))
        if len(asleep):
            add_sleeping(new, old, asleep)


def _absent(old: State, sizes: Ints) -> Mask:
    """The old clusters that have no rows to speak of, given how many (K,) each has."""
    strays = np.minimum(_STRAY_SHARE * old.clusters.weights * sizes.sum(), _MAX_STRAYS)
    too_few = min(_STRAY_SHARE * sizes.mean(), STARTUP.min_rows_per_cluster - 1)  # to estimate it again
    return np.asarray(sizes <= np.maximum(strays, too_few))


def _names(state: State) -> dict[int, str]:
    """By position."""
    names = state.cluster_names
    return {k: names[public] for k, public in enumerate(state.cluster_ids.tolist()) if public in names}


def _renumber(state: State, registry: Registry) -> None:
    """The clusters take these identities in order, and their remembered rows follow them."""
    used, cluster_id = state.memory.used(), state.memory.slots["cluster_id"]
    cluster_id[used] = registry.ids[state.clusters.registry.positions(cluster_id[used])]
    state.clusters.registry = registry


def _old_labels(new: State, old: State, x: Tensor) -> tuple[Ints, Mask]:
    """Each row's position in the old mixture, and whether that knows it. An outlier is none of its topics."""
    ids, p_values = np.empty(len(x), np.int64), np.empty(len(x))
    for rows in spans(len(x), 4096):
        result = score(old, new.frame.inverse_transform(x[rows]))
        ids[rows], p_values[rows] = result.cluster_id, result.p_value
    known = (p_values > LEARNING.outlier_p_value) | old.provisional  # which has seen too few rows to tell
    return old.clusters.registry.positions(ids), known
