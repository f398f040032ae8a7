"""Scoring with a learner's newest snapshot, also while its traffic goes over to another embedder."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from threading import Event, Thread, current_thread
from typing import Any

import numpy as np

from streamgmm.errors import StreamGMMError
from streamgmm.mixture.rows import Array
from streamgmm.online.block import Ints
from streamgmm.online.model import Device, Model
from streamgmm.pipeline.batch import Batch
from streamgmm.pipeline.protocols import Source
from streamgmm.pipeline.snapshots import Published, SnapshotFolder
from streamgmm.results import Result

log = logging.getLogger("streamgmm")

_FOREIGN_P_VALUE = 1e-6  # another embedder's rows lie far below it, and ordinary rows hardly ever


@dataclass(frozen=True, eq=False)
class Models:
    """The newest model and, after a migration, the last one for the embedder before."""

    newest: Model
    former: Model | None = None

    def followed_by(self, model: Model) -> "Models":
        if model.model_id != self.newest.model_id:
            return Models(model)
        return Models(model, self.former if model.embedder_id == self.newest.embedder_id else self.newest)

    def score(self, x: Array, errors: Mapping[int, str] | None = None) -> Result:
        """Rows of one width, each by the model of its embedder."""
        newest, former = self.newest, self.former
        if former is None or x.shape[1] != former.n_features:
            return newest.score(x, errors)
        if former.n_features != newest.n_features:
            return former.score(x, errors)
        result = newest.score(x, errors)
        # The learner may have taken the former embedder's rows for new topics.
        doubtful = (result.p_value < _FOREIGN_P_VALUE) | (result.cluster_id >= former.next_cluster_id)
        if len(rows := np.flatnonzero(doubtful)):
            other = former.score(x[rows.tolist()])
            fits = np.flatnonzero(other.p_value > result.p_value[rows].clip(max=_FOREIGN_P_VALUE))
            _overwrite(result, rows[fits], other, fits)
        return result

    def answer(self, batch: Batch) -> Result:
        """Rows of either width."""
        own = batch.at_width(self.newest.n_features)
        result = self.score(own.vectors, own.errors)
        if own.errors and self.former and self.former.n_features != self.newest.n_features:
            earlier = batch.at_width(self.former.n_features)
            if len(rows := np.flatnonzero(earlier.good_rows())):
                _overwrite(result, rows, self.former.score(earlier.vectors[rows]), np.arange(len(rows)))
        return result


def _overwrite(result: Result, rows: Ints, other: Result, other_rows: Ints) -> None:
    for name, column in vars(result).items():
        if isinstance(column, np.ndarray):
            column[rows] = getattr(other, name)[other_rows]
    for row in rows.tolist():
        result.errors.pop(row, None)


class Follower:
    """The role of a scorer. A thread loads the snapshots, and alerts are the learner's job.

    The `source` of its batches is told when the model's width has changed.
    """

    def __init__(
        self,
        folder: SnapshotFolder,
        device: Device,
        stream_changes: Mapping[str, Any],
        source: Source | None = None,
    ) -> None:
        self.models: Models | None = None  # replaced as a whole, so read it once for each answer
        self._folder, self._device, self._stream_changes = folder, device, stream_changes
        self._source = source
        self._loaded: Published | None = None
        self._closed = Event()
        self._thread = Thread(target=self._follow, name="snapshots", daemon=True)

    @property
    def model(self) -> Model | None:
        return self.models.newest if self.models else None

    def open(self, stop: Event) -> None:
        """Return once there is a model, or on `stop`."""
        self._load_newest()
        if self.models is None:
            log.info("waiting for a learner to publish a snapshot in %s", self._folder)
        self._thread.start()
        while self.models is None and not stop.wait(0.05):
            pass

    def answer(self, batch: Batch) -> tuple[Result, bool]:
        models = self.models
        assert models is not None
        if self._source and batch.vectors.shape[1] != models.newest.n_features:
            self._source.expect_width(models.newest.n_features)
        return models.answer(batch), False

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive() and self._thread is not current_thread():
            self._thread.join()

    def _follow(self) -> None:
        reported = ""
        while not self._closed.wait(self._folder.poll_seconds):
            try:
                self._load_newest()
                reported = ""
            except Exception as error:  # or one lack of memory would end the following for good
                is_explained = isinstance(error, StreamGMMError)
                cause = str(error) if is_explained else f"cannot load a snapshot: {error!r}"
                if cause != reported:
                    log.warning("%s; going on with the model at hand", cause)
                reported = cause

    def _load_newest(self) -> None:
        published, before = self._folder.published(), self.model
        if not published or published[-1] == self._loaded:
            return
        model = Model.restore(self._folder.read(published[-1]), device=self._device)
        model.stream = replace(model.stream, **self._stream_changes)
        model.score(model.frame.centre[None])  # prepares its operands here, and not while a row waits
        self.models = self.models.followed_by(model) if self.models else Models(model)
        self._loaded = published[-1]
        if before is None or before.model_id != model.model_id:
            log.info("following model %s in %s", model.model_id, self._folder)
        elif before.embedder_id != model.embedder_id:
            log.info("model %s has been migrated; rows of both embedders are scored", model.model_id)
