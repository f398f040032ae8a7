"""Counts over any number of scored rows, and a bounded sample of them."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from streamgmm.errors import InputError
from streamgmm.estimator import StreamingGMM
from streamgmm.fields import Fields
from streamgmm.interop.arrays import as_rows
from streamgmm.interop.columns import column_of
from streamgmm.mixture.linalg import spans
from streamgmm.mixture.rows import Array, fingerprints, to_tensor
from streamgmm.online.block import Records, objects, on_host
from streamgmm.online.history import History
from streamgmm.online.model import Model
from streamgmm.online.repeats import Repeats
from streamgmm.online.scoring import require_width
from streamgmm.pipeline.batch import Batch
from streamgmm.pipeline.protocols import Position
from streamgmm.report.examples import excerpt
from streamgmm.report.reservoir import Reservoir
from streamgmm.report.sample import FACTS, PublicClusters, Sample, remembered, threshold
from streamgmm.results import Result

BINS, BINS_BELOW_THRESHOLD = 60, 20
_BATCH_ROWS = 4096

Fitted = Model | StreamingGMM


def model_of(fitted: Fitted) -> Model:
    if isinstance(fitted, StreamingGMM):
        return fitted._streaming()
    if not isinstance(fitted, Model):
        raise InputError(f"expected a fitted StreamingGMM, but got {type(fitted).__name__}")
    return fitted


class Survey:
    """What one model makes of some traffic. It is a `Sink`, so the pipeline can feed it.

    `basis` says which rows were counted: those given, the stream's latest, or a sample of the fit's.
    """

    def __init__(self, model: Model) -> None:
        self.model = model = model.whole
        self.clusters = PublicClusters.of(model)
        self.remembered = remembered(model, self.clusters)
        self.history = History()  # of the input, or else the model's
        self.basis: Literal["input", "stream", "fit"] = "input"
        self.bad_rows = 0
        self.counts = np.zeros(len(self.clusters), np.int64)  # of the rows that are no anomalies
        self.histogram = np.zeros(BINS, np.int64)  # the last bin has no upper end
        self.edges = threshold(model) * (np.arange(BINS + 1) / BINS_BELOW_THRESHOLD)
        # A fit's weights count every copy of a row, and a stream's only the first. Shares must count alike.
        self.skips_repeats = model.rows_seen >= model.summary.n_rows
        self._repeats = Repeats(model.repeats.step)
        self._reservoir = Reservoir(self.remembered.sample[:0], len(self.clusters))

    @classmethod
    def of(
        cls,
        fitted: Fitted,
        x: Any = None,
        ids: Any = None,
        texts: Any = None,
        times: Any = None,
        segments: Any = None,
    ) -> Self:
        """Of rows (N, D), which are read in blocks; without them, of the rows that the model remembers."""
        survey = cls(model_of(fitted))
        if x is None:
            survey._recall()
            return survey
        x = fitted._rows(x) if isinstance(fitted, StreamingGMM) else as_rows(x)
        ids, texts = column_of(ids, len(x), "ids"), column_of(texts, len(x), "texts")
        survey._score(x, ids or range(len(x)), texts, Fields.parse(len(x), times, segments))
        return survey

    @property
    def rows(self) -> int:
        return int(self.histogram.sum())

    @property
    def anomalies(self) -> int:
        return int(self.histogram[BINS_BELOW_THRESHOLD:].sum())

    @property
    def expected_histogram(self) -> NDArray[np.float64]:
        """Of normal rows, whose p-values are uniform."""
        return -self.rows * np.diff(10**-self.edges)

    @property
    def sample(self) -> Sample:
        """Distinct rows: a random few of each cluster, a random few anomalies, and the strangest."""
        return self._reservoir.sample

    def open(self, position: Position | None) -> None:
        pass

    def write(self, batch: Batch, result: Result) -> None:
        self._add(batch.vectors, result, batch.ids, batch.texts, batch.fields)

    def snapshot(self) -> Position:
        return {}

    def close(self) -> None:
        pass

    def _recall(self) -> None:
        memory, self.history = self.remembered, self.model.history
        self.basis = "stream" if memory.latest.any() else "fit"
        counted = memory.latest if self.basis == "stream" else np.isfinite(memory.first_scores)
        self._count(memory.sample.facts[counted], memory.first_scores[counted])
        self._reservoir.add(memory.sample)

    def _score(self, x: Array, ids: Sequence[Any], texts: Sequence[Any] | None, fields: Fields) -> None:
        require_width(x, self.model.n_features)
        for part in spans(len(x), _BATCH_ROWS):
            own_texts = None if texts is None else texts[part]
            self._add(x[part], self.model.score(x[part]), ids[part], own_texts, fields.take(part))

    def _add(
        self, x: Array, result: Result, ids: Sequence[Any], texts: Sequence[str | None] | None, fields: Fields
    ) -> None:
        frame, good = self.model.frame, np.flatnonzero(np.isfinite(result.anomaly_score))
        self.history.count(result, fields, self.rows + self.bad_rows, self.model.clusters.registry)
        self.bad_rows += len(result) - len(good)
        if not len(good):
            return
        raw, facts = to_tensor(x, frame.centre.device)[good], np.zeros(len(good), FACTS)
        rows = frame.transform(raw)
        facts["cluster"] = self.clusters.positions(result.cluster_id[good])
        facts["time"] = np.nan if fields.times is None else fields.times[good]
        facts["score"] = result.anomaly_score[good]
        facts["flagged"] = result.p_value[good] <= self.model.stream.false_alarm_rate
        # A key from a row's own values makes the sample the same for any batches, and shows up the repeats.
        facts["sampling_key"] = on_host(fingerprints(raw)).view(np.uint64) / 2.0**64
        self._count(facts[self._first_sightings(rows)] if self.skips_repeats else facts, facts["score"])
        wanted = self._reservoir.wants(facts)
        facts, at = facts[wanted], good[wanted]
        facts["id"] = objects(ids, len(result))[at]
        facts["text"] = [excerpt(text) for text in objects(texts, len(result))[at]]
        self._reservoir.add(Sample(rows.cpu().numpy()[wanted], facts))

    def _first_sightings(self, rows: Tensor) -> NDArray[np.bool_]:
        self._repeats.age()
        return self._repeats.first_sightings(self._repeats.fingerprints(rows))

    def _count(self, facts: Records, scores: NDArray[np.float64]) -> None:
        """The facts add to the clusters' counts, and the scores to the histogram."""
        self.counts += np.bincount(facts["cluster"][~facts["flagged"]], minlength=len(self.counts))
        bins = np.searchsorted(self.edges[1:-1], scores, side="right")
        self.histogram += np.bincount(bins, minlength=BINS)
