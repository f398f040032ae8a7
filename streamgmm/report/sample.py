"""The rows that a report shows, and those that a model can supply from its own memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from streamgmm.mixture.linalg import spans
from streamgmm.online.block import Floats, Ints, Mask, Records, on_host
from streamgmm.online.discovery.memory import RECENT
from streamgmm.online.model import Model
from streamgmm.report.examples import excerpt

_PRIOR_ROWS = 5
_BLOCK_ROWS = 1024
FACTS = np.dtype(
    [
        ("cluster", np.int64),  # a position among the `PublicClusters`, not an ID
        ("score", np.float64),
        ("flagged", np.bool_),
        ("sampling_key", np.float64),  # the rows that rank highest by it are a random sample
        ("time", np.float64),  # or NaN
        ("id", object),
        ("text", object),  # an `excerpt`
    ],
    align=True,
)


@dataclass(frozen=True, eq=False)
class Sample:
    x: NDArray[np.floating]  # (n, D), in the model's frame
    facts: Records

    def __len__(self) -> int:
        return len(self.facts)

    def __getitem__(self, which: Mask | Ints | slice) -> "Sample":
        return Sample(self.x[which], self.facts[which])

    @classmethod
    def join(cls, parts: Sequence["Sample"]) -> Self:
        return cls(
            np.concatenate([p.x for p in parts]), np.concatenate([p.facts for p in parts], dtype=FACTS)
        )


def by_cluster(facts: Records, clusters: int) -> list[Ints]:
    """The positions of each cluster's rows."""
    order = np.argsort(facts["cluster"], kind="stable")
    return np.split(order, np.searchsorted(facts["cluster"][order], np.arange(1, clusters)))


@dataclass(frozen=True, eq=False)
class PublicClusters:
    """The clusters as records name them. One that an operator has merged has several Gaussians."""

    ids: Ints  # (K,), ascending
    of_gaussian: Ints
    counts: Floats  # of rows, decayed
    weights: Floats
    means: Floats  # (K, D), in the model's frame

    @classmethod
    def of(cls, model: Model) -> Self:
        clusters, registry = model.clusters, model.clusters.registry
        ids, owner = np.unique(registry.public_ids(registry.ids), return_inverse=True)
        weights, means = group_sums(owner, clusters.weights), np.zeros((len(ids), model.n_features))
        np.add.at(
            means, owner, on_host(clusters.gaussians.means) * (clusters.weights / weights[owner])[:, None]
        )
        return cls(ids, owner, group_sums(owner, clusters.table["count"]), weights, means)

    def __len__(self) -> int:
        return len(self.ids)

    def positions(self, ids: Ints) -> Ints:
        return np.searchsorted(self.ids, ids)

    def squared_distances(self, rows: Sample, units: Floats | float = 1) -> Floats:
        """Of each row from its cluster's mean. In blocks, since whole copies would take most of the time."""
        squares = np.empty(len(rows))
        for part in spans(len(rows), _BLOCK_ROWS):
            deviations = (rows.x[part] - self.means[rows.facts["cluster"][part]]) * units
            squares[part] = np.vecdot(deviations, deviations)
        return squares

    def spreads(self, rows: Sample, units: Floats) -> Floats:
        """The mean squared distance of each one's ordinary rows. With few rows, it nears that of all."""
        ordinary = ~rows.facts["flagged"]
        own, squares = rows.facts["cluster"][ordinary], self.squared_distances(rows, units)[ordinary]
        sums, counts = np.bincount(own, squares, len(self)), np.bincount(own, None, len(self))
        return (sums + _PRIOR_ROWS * (squares.mean() if len(own) else 1)) / (counts + _PRIOR_ROWS)


@dataclass(frozen=True, eq=False)
class Remembered:
    sample: Sample
    first_scores: Floats  # from before each row was learned; NaN for most rows of a large fit
    latest: Mask  # an unbroken stretch of distinct rows, up to the end of the stream


def remembered(model: Model, clusters: PublicClusters) -> Remembered:
    """The rows in the model's memory. None of its clusters may be young."""
    memory, registry, used = model.memory, model.clusters.registry, model.memory.used()
    slots, facts = memory.slots[used], np.zeros(len(used), FACTS)
    gaussian = registry.positions(slots["cluster_id"])
    facts["cluster"], facts["time"] = clusters.of_gaussian[gaussian], slots["time"]
    facts["score"] = first_scores = -np.log10(slots["p_value"])
    facts["id"], facts["text"] = memory.ids[used], [excerpt(text) for text in memory.texts[used]]
    sample = Sample(memory.x[used], facts)
    # An anomaly may have been given a cluster since it came. A learned row would only look too ordinary.
    born_at = registry.born_at[gaussian]
    founder = (slots["clock"] > 0) & (slots["clock"] + model.rows_seen - model.clock <= born_at)
    passed_over = ~slots["learned"] & (slots["clock"] <= model.updated_at)
    _rescore(model, clusters, sample, np.flatnonzero(founder | passed_over | np.isnan(slots["p_value"])))
    sample.facts["flagged"] = sample.facts["score"] >= threshold(model)
    sample.facts["sampling_key"] = np.random.default_rng(0).random(len(sample))
    return Remembered(sample, first_scores, slots["kind"] == RECENT)


def group_sums(group: Ints, values: Floats) -> Floats:
    return np.bincount(group, values).astype(np.float64)


def threshold(model: Model) -> float:
    """The score from which a row is an anomaly."""
    return float(-np.log10(model.stream.false_alarm_rate))


def _rescore(model: Model, clusters: PublicClusters, sample: Sample, rows: Ints) -> None:
    centre = on_host(model.frame.centre)
    for part in spans(len(rows), _BLOCK_ROWS):
        result = model.score(sample.x[rows[part]].astype(np.float64) * model.frame.scale + centre)
        sample.facts["score"][rows[part]] = result.anomaly_score
        sample.facts["cluster"][rows[part]] = clusters.positions(result.cluster_id)
