"""Finding traffic that was not there before.

A new topic is seldom anomalous: it hides in a related cluster. So discovery asks little of the mixture.
It grows regions around a few recent rows, and reports those that have no past and are tight enough.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from streamgmm.mixture.kmeans import bisect
from streamgmm.mixture.linalg import squared_norms
from streamgmm.mixture.runs import comes_in_runs
from streamgmm.online.block import Floats, Ints, Records, on_host
from streamgmm.online.geometry import Geometry
from streamgmm.online.incidents import TICK
from streamgmm.online.memory import FAR, RECENT, RECENT_ROWS, Memory, best_of_each
from streamgmm.online.scan import Region, Scan

MIN_TOPIC_ROWS = 16
_SIGNIFICANCE_BY_ROUND = (5.0, 9.0, 16.0)  # what a region must reach to go on, and at last to be a topic
_MIN_OCCASIONS = 6
_RANDOM_SEEDS = 24
_FAR_SEEDS = 8
_SEEDS_FOR_A_SUSPECT = 6
_MAX_SEEDS = 256
_MAX_GROUPS = 48
_FIRST_NEIGHBOURS = 12
_POOR_FIT = 0.05  # a p-value
_SUSPICIOUS = 2.5  # standard deviations
_EXTRA_TRAFFIC = 2.4  # standard deviations
_OVERLAP = 0.25
_STILL_DISTINCT = 0.6
_APART = 1.0  # times the usual squared gap between neighbouring clusters
_TWO_PEAKS = 4.0  # standard deviations; the halves of one Gaussian are 2.7 apart
_MISFIT = 0.02  # a median p-value


def find_topics(
    memory: Memory,
    roster: Records,
    means: Tensor,
    geometry: Geometry,
    reach: float,
    half_life: float,
    rng: np.random.Generator,
) -> tuple[list[Region], bool]:
    """Groups of recent rows that deserve a cluster, the best first; and whether any came close to that."""
    scan, p_values = Scan(memory, roster, means, geometry.units), memory.slots["p_value"]
    if scan.recent_counts.sum() < MIN_TOPIC_ROWS:
        return [], False
    recent = memory.where(RECENT)
    excess, noise = _excess_traffic(
        scan.cluster[recent[memory.slots["learned"][recent]]], roster["lasting_share"]
    )
    groups = _first_groups(scan, _seeds(scan, memory, excess / noise, rng))
    for significant in _SIGNIFICANCE_BY_ROUND:
        promising, regions = bool(groups), scan.regions_around(groups, reach) if groups else []
        regions = [region for region in regions if region.significance >= significant]
        groups = [region.members for region in regions]

    # Under a short half-life clusters soon leave their past behind, which alone makes a region significant.
    least_extra = _EXTRA_TRAFFIC * (1 + 2 * RECENT_ROWS / (RECENT_ROWS + half_life))

    def is_topic(region: Region) -> bool:
        # Rows that fit, and add nothing to their clusters' traffic, are those clusters, drifting.
        hosted = np.bincount(scan.cluster[region.members], minlength=len(excess)) / noise
        expected = float(np.linalg.norm(hosted))
        extra = hosted @ (excess / noise) / expected > max(0.6 * expected - 1.5, least_extra)
        new = extra or np.median(p_values[region.members]) < _MISFIT
        if not new or 4 * region.halo >= len(region.members):
            return False
        x = memory.rows(region.members)
        return region.spread <= geometry.widest_topic(x) and not geometry.signature.is_foreign(x)

    topics = _without_passages(list(filter(is_topic, regions)), memory)
    topics.sort(key=lambda region: -region.significance)
    least_gap = _APART * scan.usual_gap() if topics else 0.0
    return [part for topic in topics for part in _parts(scan, topic, least_gap)], promising


def _occasions(clock: Ints) -> float:
    """Over how many ticks these rows are spread, were they spread evenly."""
    _, counts = np.unique(clock // TICK, return_counts=True)
    return float(len(clock) ** 2 / (counts @ counts))


def _without_passages(topics: list[Region], memory: Memory) -> list[Region]:
    """Where rows come in runs, one long document fills a region. A topic is what keeps coming back."""
    clock = memory.slots["clock"]
    lasting = [topic for topic in topics if _occasions(clock[topic.members]) >= _MIN_OCCASIONS]
    if len(lasting) == len(topics):
        return topics
    recent = memory.where(RECENT, FAR)
    recent = recent[np.argsort(clock[recent])]
    return lasting if comes_in_runs(len(recent), lambda at: memory.rows(recent[at.numpy()])) else topics


def _parts(scan: Scan, topic: Region, least_gap: float) -> list[Region]:
    """Related topics that appear together fill one region. Halves that are far apart get an ID each."""
    x = scan.rows(topic.members)
    x = x - x.mean(0)
    side = bisect(x)
    sizes = np.bincount(on_host(side), minlength=2)
    if sizes.min() < 4:
        return [topic]
    centres = torch.stack([x[side == half].mean(0) for half in (0, 1)])
    across, deviations = centres[1] - centres[0], x - centres[side]
    gap, noise = float(across @ across), float(squared_norms(deviations).mean()) * (1 / sizes).sum()
    two_peaks = gap**2 > _TWO_PEAKS**2 * float((deviations @ across).square().mean())
    if not two_peaks or gap - noise < least_gap:
        return [topic]
    halves = (replace(topic, members=topic.members[on_host(side) == half]) for half in (0, 1))
    return [part for half in halves for part in _parts(scan, half, least_gap)]


def _excess_traffic(recent_cluster: Ints, share: Floats) -> tuple[Floats, Floats]:
    """How many more recent rows each cluster has than its earlier share explains, and the noise in that."""
    counts = np.bincount(recent_cluster, minlength=len(share))
    earlier = np.maximum(share - counts, 0) + 1
    # New traffic dilutes the old, so the typical cluster sets the scale rather than the total.
    overall = len(recent_cluster) / earlier.sum()
    scale = np.clip(np.median(counts / earlier), overall / 4, overall)
    return counts - scale * earlier, np.sqrt(scale * earlier * (1 + scale) + 1)


def _seeds(scan: Scan, memory: Memory, surprise: Floats, rng: np.random.Generator) -> Ints:
    """A few recent rows at random, and more from clusters with extra traffic or many rows that fit poorly.

    Far outliers pile up by chance in a long stream, so those from before the other recent rows do not count.
    """
    clock, far = memory.slots["clock"], memory.where(FAR)
    since = clock[memory.where(RECENT)].min(initial=clock.max() - RECENT_ROWS)
    recent = rng.permutation(np.flatnonzero(scan.recent & (clock >= since)))
    cluster, poor = scan.cluster[recent], memory.slots["p_value"][recent] < _POOR_FIT
    expected = _POOR_FIT * np.bincount(cluster, minlength=len(surprise))
    misfit = (np.bincount(cluster[poor], minlength=len(surprise)) - expected - 1) / np.sqrt(expected + 1)
    suspects = recent[(surprise > _SUSPICIOUS)[cluster] | ((misfit > _SUSPICIOUS)[cluster] & poor)]
    suspects = suspects[best_of_each(scan.cluster[suspects], rng.random(len(suspects)), _SEEDS_FOR_A_SUSPECT)]
    latest_far = far[np.argsort(clock[far])[-_FAR_SEEDS:]]
    return np.concatenate([recent[:_RANDOM_SEEDS], suspects[:_MAX_SEEDS], latest_far])


def _first_groups(scan: Scan, seeds: Ints) -> list[Ints]:
    """The recent rows around those seeds whose closest neighbours are nearly all recent."""
    neighbours, _ = scan.neighbours(scan.rows(seeds), _FIRST_NEIGHBOURS)
    groups = sorted((near[scan.recent[near]] for near in neighbours), key=len, reverse=True)
    chosen, taken = [], np.zeros(len(scan.recent), np.bool_)
    for group in groups:
        if len(group) >= 0.7 * _FIRST_NEIGHBOURS and taken[group].mean() <= _OVERLAP:
            chosen.append(group)
            taken[group] = True
    return chosen[:_MAX_GROUPS]


def unclaimed(topic: Region, memory: Memory) -> Ints:
    """The topic's members that no earlier birth has taken; none, if that was much the same topic."""
    free = topic.members[memory.slots["kind"][topic.members] >= RECENT]
    return free if len(free) >= max(_STILL_DISTINCT * len(topic.members), MIN_TOPIC_ROWS) else free[:0]
