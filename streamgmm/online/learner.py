"""What happens to rows after they have been scored: they wait, and are then learned together."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from streamgmm.mixture.estep import assign
from streamgmm.online.alerts import make_alert, times_odds
from streamgmm.online.births import Nursery
from streamgmm.online.block import Block, Ints, Records, on_device, on_host
from streamgmm.online.calibration import Baseline, NormRange, Yardstick, learn_levels
from streamgmm.online.clusters import Clusters
from streamgmm.online.discovery import find_topics, unclaimed
from streamgmm.online.drift import common_shift
from streamgmm.online.geometry import Geometry
from streamgmm.online.incidents import TICK, in_flurries
from streamgmm.online.memory import PAST, RECENT, Memory
from streamgmm.online.merging import find_merge
from streamgmm.online.roster import parent_of, positions_of
from streamgmm.online.surges import SETTLING_ROWS, find_surges
from streamgmm.options import StreamOptions
from streamgmm.results import Alert

_DISCOVER_EVERY = 1024  # rows, or at each update if those are further apart
_MERGE_EVERY = 4096
_SURVEY_EVERY = 65_536
_ROWS_TO_NOTICE_A_CHANGE = 4 * TICK


@dataclass(frozen=True)
class Moment:
    """The circumstances of one update."""

    clock: int
    rows_seen: int
    stream: StreamOptions
    calm: bool
    rng: np.random.Generator


def _ordinary(notes: Records) -> NDArray[np.bool_]:
    ordinary: NDArray[np.bool_] = notes["fresh"] & ~notes["flagged"]
    return ordinary


def _besieged(notes: Records, rate: float) -> NDArray[np.bool_]:
    """The rows of clusters that draw many anomalies. More strays hide among those that pass."""
    cluster, fresh = notes["cluster"], notes["fresh"]
    anomalies, rows = np.bincount(cluster, fresh & notes["flagged"]), np.bincount(cluster, fresh)
    besieged: NDArray[np.bool_] = (anomalies > times_odds(rate, 10) * rows)[cluster]
    return besieged


@dataclass(eq=False)
class Learner:
    clusters: Clusters
    baseline: Baseline
    norms: NormRange
    geometry: Geometry
    memory: Memory
    yardstick: Yardstick
    waiting: list[Block] = field(default_factory=list)
    updated_at: int = 0  # by the model's clock
    expectant: bool = False  # whether the last scan saw a topic forming

    def learn_all(self, block: Block, weight: NDArray[np.float64], moment: Moment) -> None:
        """Plain online EM: each row of the block counts by its weight, and the clusters stay the same."""
        earlier = [_ordinary(waiting.notes) for waiting in self.waiting]
        self.waiting.append(block)
        rows = self._take_waiting()
        self._learn(rows, np.concatenate([*earlier, weight]), np.ones(len(rows), np.bool_), moment)
        self._finish(moment)

    def update(self, moment: Moment) -> list[Alert]:
        """Learn the waiting rows that deserve it, and let clusters be born and merge. Returns the notices."""
        rows, stream = self._take_waiting(), moment.stream
        native = self._native(rows, moment)
        ordinary = _ordinary(rows.notes) & native
        usual, decay = rows[ordinary], 0.5 ** ((moment.clock - self.updated_at) / stream.half_life)
        alerts: list[Alert] = []
        surges = find_surges(self.clusters.roster, usual, moment.clock, decay, moment.rows_seen)
        if moment.calm:
            self._follow_drift(usual)
        else:
            ordinary &= ~_besieged(rows.notes, stream.false_alarm_rate) | self._in_newborn(rows, moment)
        typical = native & ~in_flurries(rows.notes, stream.false_alarm_rate)
        self._learn(rows, ordinary.astype(np.float64), typical, moment)
        if not stream.fixed_k and self._is_due(_DISCOVER_EVERY, moment):
            alerts, hosts = self._discover(moment)
            surges = [surge for surge in surges if surge.cluster_id not in hosts]
        if not stream.fixed_k and self._is_due(min(_MERGE_EVERY, stream.half_life), moment):
            self._merge(moment)
        self._finish(moment)
        return alerts + surges

    def distrust(self, clock: int) -> None:
        """Forget the rows just before this clock that are not learned yet: they may be another embedder's."""
        slots, since = self.memory.slots, clock - _ROWS_TO_NOTICE_A_CHANGE
        self.memory.forget(np.flatnonzero((slots["clock"] > since) & ~slots["learned"]))
        for rows in self.waiting:
            rows.notes["fresh"] &= (rows.notes["clock"] <= since) | (rows.notes["clock"] > clock)

    def pause_until(self, clock: int) -> None:
        """Let the rows up to this clock pass with no decay."""
        self.waiting = [rows for rows in self.waiting if rows.notes["fresh"].any()]
        self.clusters.roster["last_learned"] += clock - self.updated_at
        self.updated_at = clock

    def _take_waiting(self) -> Block:
        rows, self.waiting = Block.join(self.waiting), []
        return rows

    def _is_due(self, every: float, moment: Moment) -> bool:
        return moment.clock // every > self.updated_at // every

    def _native(self, rows: Block, moment: Moment) -> NDArray[np.bool_]:
        """Another embedder's rows may be packed so close that learning a few makes all look ordinary."""
        cluster, means = on_device(rows.notes["cluster"], rows.x), self.clusters.gaussians.means
        foreign: NDArray[np.bool_] = on_host(self.geometry.signature.foreign_rows(rows.x, cluster, means))
        passed = foreign[_ordinary(rows.notes)]
        if 2 * passed.sum() > len(passed):  # then they are our own, and have drifted
            foreign[:] = False
        return ~foreign | self._in_newborn(rows, moment)

    def _learn(
        self, rows: Block, weight: NDArray[np.float64], typical: NDArray[np.bool_], moment: Moment
    ) -> None:
        """Rows are learned by their `weight`, and the `typical` ones also calibrate."""
        notes, clusters, half_life = rows.notes, self.clusters, moment.stream.half_life
        assert rows.shares is not None
        candidates = notes["fresh"] & ~notes["odd_norm"]
        self._calibrate(
            notes[candidates & ((typical & moment.calm) | self._in_newborn(rows, moment))], moment
        )
        self._refresh_prior(rows.x, np.flatnonzero(weight))
        aged = weight * 0.5 ** ((moment.clock - notes["clock"]) / half_life)
        shares = rows.shares.weighted(on_device(aged, rows.x))
        clusters.learn(rows.x, shares, moment.clock, moment.clock - self.updated_at, half_life)
        self.memory.admit(rows, candidates, weight > 0, clusters.roster, half_life, moment.rng)

    def _in_newborn(self, rows: Block, moment: Moment) -> NDArray[np.bool_]:
        """A newborn goes on learning during an incident, which may end only once it has found its shape."""
        born_at = self.clusters.roster["born_at"][rows.notes["cluster"]]
        young: NDArray[np.bool_] = (born_at > 0) & (moment.rows_seen - born_at < SETTLING_ROWS)
        return young

    def _calibrate(self, notes: Records, moment: Moment) -> None:
        usual = notes[notes["strangeness"] <= self.baseline.limit]
        distance = self.yardstick.winsorised(usual["cluster"], usual["distance"])
        learn_levels(self.clusters.roster, usual["cluster"], distance)
        if moment.calm:
            self.baseline = self.baseline.extended(usual["strangeness"], moment.stream.half_life)
            self.norms = self.norms.following(usual["log_norm"])

    def _finish(self, moment: Moment) -> None:
        if self._is_due(_SURVEY_EVERY, moment) and moment.calm:
            self._survey()
        self.yardstick, self.updated_at = yardstick_of(self.clusters), moment.clock

    def _survey(self) -> None:
        clusters, past = self.clusters, self.memory.where(PAST)
        past = past[self.memory.slots["learned"][past]]
        if len(past):
            x = self.memory.rows(past)
            cluster = on_device(positions_of(clusters.roster, self.memory.slots["cluster_id"][past]), x)
            self.geometry = Geometry.of(x, cluster, clusters.gaussians.means, clusters.prior.variance)

    def _follow_drift(self, rows: Block) -> None:
        shift = common_shift(rows.x, on_device(rows.notes["cluster"], rows.x), self.clusters.gaussians.means)
        if shift is not None:
            self.clusters.translate(shift)
            self.memory.x += shift

    def _refresh_prior(self, x: Tensor, unseen: Ints) -> None:
        """Carry the levels over to a new prior, by what it does to the distances of rows not yet learned."""
        if len(unseen) and (before := self.clusters.refresh_prior()):
            x = x[on_device(unseen[:: len(unseen) // 64 + 1], x)]
            old, new = (on_host(assign(m, x)[0].distance) + 1e-30 for m in (before, self.clusters.mixture))
            ratio = np.cbrt(np.median(new / old))
            self.clusters.roster["level"] *= ratio
            self.clusters.roster["level_variance"] *= ratio**2

    def _make_room(self, moment: Moment) -> bool:
        """At the limit, the cluster that has slept longest gives way. If all are awake, none does."""
        clusters = self.clusters
        if len(clusters) < moment.stream.max_clusters:
            return True
        in_use = np.isin(clusters.roster["id"], self.memory.slots["cluster_id"][self.memory.where(RECENT)])
        asleep = np.flatnonzero(clusters.asleep(moment.clock, moment.stream.half_life) & ~in_use)
        if len(asleep):
            self._retire(int(asleep[clusters.roster["last_learned"][asleep].argmin()]), None, moment)
        return bool(len(asleep))

    def _discover(self, moment: Moment) -> tuple[list[Alert], list[int]]:
        """The notices of the births, and the IDs of the clusters that had hosted those topics."""
        clusters, memory, alerts = self.clusters, self.memory, []
        means, reach = clusters.gaussians.means, self.yardstick.reach
        topics, self.expectant = find_topics(
            memory, clusters.roster, means, self.geometry, reach, moment.stream.half_life, moment.rng
        )
        hosts = clusters.roster["id"][[topic.host for topic in topics]].tolist()
        nursery = Nursery(clusters, memory, moment.clock, moment.stream.half_life)
        for topic, host_id in zip(topics, hosts, strict=True):
            members = unclaimed(topic, memory)
            if not len(members) or not self._make_room(moment):
                continue
            members = nursery.give_birth(members, host_id, moment.rows_seen)
            new_id, parent = int(clusters.roster["id"][-1]), parent_of(clusters.roster[-1])
            summary = f"cluster {new_id} holds {len(members)} recent rows of a kind not seen before"
            summary += "" if parent is None else f", split from cluster {parent}"
            alerts.append(
                make_alert("new_cluster", moment.rows_seen, summary, memory.ids[members], cluster_id=new_id)
            )
        return alerts, hosts

    def _merge(self, moment: Moment) -> None:
        """The two have one shape by now, so the older keeps its own, and takes the other's share."""
        clusters = self.clusters
        if pair := find_merge(clusters, ~clusters.asleep(moment.clock, moment.stream.half_life)):
            (kept, absorbed), roster, means = pair, clusters.roster, clusters.gaussians.means
            for name in ("share", "lasting_share"):
                roster[name][kept] += roster[name][absorbed]
            roster["isolation"][kept] = 0
            shift = torch.zeros_like(means)
            shift[kept] = (means[absorbed] - means[kept]) * roster["share"][absorbed] / roster["share"][kept]
            clusters.translate(shift)
            self._retire(absorbed, int(roster["id"][kept]), moment)

    def _retire(self, position: int, heir_id: int | None, moment: Moment) -> None:
        self.memory.reassign(int(self.clusters.roster["id"][position]), heir_id)
        self.clusters.retire(position, moment.rows_seen, heir_id)


def yardstick_of(clusters: Clusters) -> Yardstick:
    gaussians = clusters.gaussians
    return Yardstick.of(clusters.roster, on_host(gaussians.log_det), gaussians.means.shape[1])
