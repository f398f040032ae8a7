"""The one model behind the commands, the estimator and the monitor."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamgmm.mixture.em import Progress
from streamgmm.mixture.fit import fit_mixture
from streamgmm.mixture.journal import Journal
from streamgmm.mixture.linalg import exact_arithmetic, spans
from streamgmm.mixture.ranks import ALONE, Ranks
from streamgmm.mixture.rows import (
    Array,
    require_finite,
    resolve_device,
    to_tensor,
    to_weights,
)
from streamgmm.mixture.share import Share
from streamgmm.mixture.start import Start
from streamgmm.online import coldstart, saving, schedule, storage
from streamgmm.online.block import Block, Indexed, on_host
from streamgmm.online.founding import found
from streamgmm.online.inheritance import carry_over, inherit_ids
from streamgmm.online.learner import Moment
from streamgmm.online.sampling import process_sample
from streamgmm.online.scoring import Incoming, score
from streamgmm.online.state import State
from streamgmm.options import FitOptions, StreamOptions
from streamgmm.results import Alert, Result

Device = str | torch.device

_ALERTS_KEPT = 200
_DEFAULT_STREAM = StreamOptions()
_LEARNED_TOGETHER = 16_384


class Model(State):
    """A mixture with lasting cluster IDs, calibrated scores, and all that it needs to follow a stream.

    It is updated after fixed numbers of rows, so results do not depend on how rows are cut into batches.
    Calls that change it must not overlap with any other call.
    """

    @classmethod
    @exact_arithmetic()
    def fit(
        cls,
        x: Array,
        options: FitOptions,
        stream: StreamOptions = _DEFAULT_STREAM,
        *,
        device: Device = "auto",
        sample_weight: Array | None = None,
        start: Start | None = None,
        ids: Indexed | None = None,
        texts: Indexed | None = None,
        keep_ids_from: "Model | None" = None,
        progress: Progress | None = None,
        ranks: Ranks = ALONE,
        journal: Journal | None = None,
    ) -> "Model":
        """Fit and calibrate on all rows (N, D), which are read in blocks. Refuses rows that are not finite.

        Several `ranks` each give their own rows, within `ranks.together()`, and all get the same model.
        """
        started, start = time.perf_counter(), start or Start()
        if old := keep_ids_from:
            start, options = carry_over(old, Share.of(x, ranks), start, options)
        fit = fit_mixture(
            x,
            options,
            resolve_device(device),
            sample_weight=sample_weight,
            start=start,
            progress=progress,
            ranks=ranks,
            journal=journal,
        )
        if progress:
            progress("calibrating", 0, 1)
        founding = found(fit, options, stream, ids, texts, started)
        if old:
            inherit_ids(founding, old)
        model = cls(**vars(founding.state))
        return ranks.agree(model, cls.snapshot, lambda snapshot: cls.restore(snapshot, device))

    @classmethod
    @exact_arithmetic()
    def bootstrap(
        cls,
        x: Array,
        options: FitOptions,
        stream: StreamOptions = _DEFAULT_STREAM,
        *,
        device: Device = "auto",
        ids: Sequence[Any] | None = None,
        texts: Sequence[str | None] | None = None,
        errors: Mapping[int, str] | None = None,
    ) -> tuple["Model", Result]:
        """A cold start: fit on the distinct good rows, and answer all rows, with out-of-fold p-values."""
        state, result = coldstart.bootstrap(x, options, stream, resolve_device(device), ids, texts, errors)
        return cls(**vars(state)), result

    def succeed(self, previous: "Model") -> None:
        """Take over a stream. Even as a copy of the same file, it then reuses no ID and no version."""
        self.rows_seen, self.version = previous.rows_seen, max(self.version, previous.version + 1)
        self.learner.clusters.next_id = max(self.next_cluster_id, previous.next_cluster_id)

    @exact_arithmetic()
    def score(self, x: Array, errors: Mapping[int, str] | None = None) -> Result:
        """Never learns. `errors` names the rows that the caller could not read."""
        return score(self, x, errors)

    @exact_arithmetic()
    def process(
        self,
        x: Array,
        *,
        ids: Sequence[Any] | None = None,
        texts: Sequence[str | None] | None = None,
        errors: Mapping[int, str] | None = None,
        learn: bool = True,
        answer_all: bool = True,
    ) -> Result:
        """Score each row, then learn it if it is good, ordinary and no repeat. Raises alerts on the way.

        Under a `learn_share` below 1, the rows outside the sample are only scored, and only if `answer_all`.
        """
        ids = range(self.rows_seen, self.rows_seen + len(x)) if ids is None else ids
        batch = Incoming.of(x, self, errors, ids, texts)
        if self.stream.learn_share < 1:
            return process_sample(self, batch, partial(self._process, learn=learn), answer_all)
        return self._process(batch, learn)

    def _process(self, batch: Incoming, learn: bool) -> Result:
        alerts, done = [], 0
        while done < len(batch):
            if self.next_check <= self.clock:
                self.next_check = self.clock + schedule.rows_until_check(self)
            part = slice(done, min(done + self.next_check - self.clock, len(batch)))
            block, done = self._take(batch, part), part.stop
            if learn:
                self.learner.waiting.append(block)
            if not self.provisional:
                alerts += self._observe(block, batch.result.is_anomaly[part])
            if self.clock == self.next_check:
                alerts += self._update(learn)
        if alerts:
            self.alerts = [*self.alerts, *alerts][-_ALERTS_KEPT:]
        return batch.finish(alerts)

    @exact_arithmetic()
    def learn(self, x: Array, sample_weight: Array | None = None) -> None:
        """Plain online EM, in effect at once: every row is learned, and the clusters stay the same."""
        batch, weight = Incoming.of(x, self), to_weights(sample_weight, len(x))
        weights = np.ones(len(x)) if weight is None else on_host(weight)
        for part in spans(len(x), _LEARNED_TOGETHER):
            require_finite(to_tensor(x[part], self.frame.centre.device), range(part.start, part.stop))
        if self.provisional:
            self.provisional, self.learner.waiting = False, []
        for part in spans(len(x), schedule.within_half_life(self, _LEARNED_TOGETHER)):
            self.learner.learn_all(self._take(batch, part), weights[part], self._moment())
            self.repeats.age()
            self.version += 1

    def _take(self, batch: Incoming, part: slice) -> Block:
        block = batch.score(part, self)
        notes, good = block.notes, ~block.notes["bad"]
        notes["clock"] = np.arange(self.clock + 1, self.clock + len(block) + 1)
        notes["fingerprint"] = self.repeats.fingerprints(block.x)
        notes["fresh"][good] = self.repeats.first_sightings(notes["fingerprint"][good])
        self.clock += len(block)
        return block

    def _observe(self, block: Block, is_anomaly: NDArray[np.bool_]) -> list[Alert]:
        """Run the incident tests. Rows from another embedder are flagged, in place, and never learned."""
        alerts, changed = self.watch.observe(
            block, self.stream.false_alarm_rate, self.learner.geometry, self.rows_before
        )
        is_anomaly |= changed
        block.notes["fresh"] &= ~changed
        for alert in alerts:
            if (alert.kind, alert.state) == ("embedding_change", "firing"):
                self.learner.distrust(alert.row - self.rows_before)
        return alerts

    def _moment(self) -> Moment:
        rng = np.random.default_rng([self.options.seed, self.clock])
        stream = replace(self.stream, half_life=max(self.half_life, 1))
        return Moment(self.clock, self.rows_seen, stream, self.watch.calm, rng)

    def _update(self, learn: bool) -> list[Alert]:
        self.repeats.age()
        if self.provisional:
            if learn:
                coldstart.refit(self)
            return []
        if self.watch.suspects_change:
            self.learner.distrust(self.clock)
        if self.watch.suspects_change or not learn:
            self.learner.pause_until(self.clock)
            return []
        if not schedule.is_due(self):
            return []
        self.version += 1
        return self.learner.update(self._moment())

    def snapshot(self, extra: dict[str, Any] | None = None, private: bool = True) -> storage.Snapshot:
        """Everything needed to go on exactly. Unless `private`, it holds no row, id or text of the users."""
        return saving.snapshot(self, extra or {}, private)

    def save(self, path: str | os.PathLike[str]) -> None:
        storage.write(path, self.snapshot())

    @classmethod
    def restore(cls, snapshot: storage.Snapshot, device: Device = "auto") -> "Model":
        return saving.restore(cls, snapshot, resolve_device(device))

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Device = "auto") -> "Model":
        return cls.restore(storage.read(path), device)
