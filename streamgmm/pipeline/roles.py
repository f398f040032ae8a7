"""The ways to answer a batch: with a fixed model or a live one. For another process's, see following.py."""

import logging
from dataclasses import replace
from typing import Any, Protocol

from streamgmm.online.alerts import resolve
from streamgmm.online.model import Model
from streamgmm.online.startup.from_nothing import bootstrap_rows
from streamgmm.options import FitOptions, StreamOptions
from streamgmm.pipeline.batch import Batch
from streamgmm.results import Alert, Result

log = logging.getLogger("streamgmm")


class Role(Protocol):
    @property
    def model(self) -> Model | None:
        """`None` until a cold start has had its rows."""

    def answer(self, batch: Batch) -> tuple[Result, bool]:
        """The result, and whether it is the first of a new model."""


class Scorer:
    """Scores with a model that never changes, and raises no alert."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def answer(self, batch: Batch) -> tuple[Result, bool]:
        return self.model.score(batch.vectors, batch.errors), False


class ColdStart:
    """How to make a model from the first rows of a stream that has already had `rows_seen` rows."""

    def __init__(self, options: FitOptions, stream: StreamOptions, rows_seen: int) -> None:
        self.rows_wanted = bootstrap_rows(options)
        self._options, self._stream, self._rows_seen = options, stream, rows_seen

    def fit(self, batch: Batch, device: str) -> tuple[Model, Result]:
        log.info("fitting a first model on %s rows", f"{len(batch):,}")
        rows: Any = {"ids": batch.ids, "texts": batch.texts, "fields": batch.fields, "errors": batch.errors}
        model, result = Model.bootstrap(
            batch.vectors, self._options, self._stream, device=device, rows_seen=self._rows_seen, **rows
        )
        proviso = "; it is provisional, and is refitted as rows arrive" if model.provisional else ""
        log.info("model %s has %d clusters%s", model.model_id, model.n_clusters, proviso)
        return model, result


class Watcher:
    """Scores, raises alerts and, if told to, learns."""

    def __init__(
        self, start: Model | ColdStart, *, device: str, learn: bool, answer_all: bool = True
    ) -> None:
        self._current, self._device = start, device
        self._choices = {"learn": learn, "answer_all": answer_all}

    @property
    def model(self) -> Model | None:
        return None if isinstance(self._current, ColdStart) else self._current

    def answer(self, batch: Batch) -> tuple[Result, bool]:
        model = self._current
        if isinstance(model, ColdStart):
            self._current, result = model.fit(batch, self._device)
            return result, True
        if model.provisional and batch.vectors.shape[1] != model.n_features:
            return self._start_again(model, batch), True
        result = model.process(
            batch.vectors,
            ids=batch.ids,
            texts=batch.texts,
            fields=batch.fields,
            errors=batch.errors,
            **self._choices,
        )
        return result, False

    def _start_again(self, old: Model, batch: Batch) -> Result:
        widths = batch.vectors.shape[1], old.n_features
        log.warning("most rows have %d dimensions, and not the %d of the first ones; starting again", *widths)
        self._current, result = ColdStart(old.options, old.stream, old.rows_seen).fit(batch, self._device)
        return replace(result, alerts=[*end_incidents(old), *result.alerts])


def end_incidents(replaced: Model) -> list[Alert]:
    return [resolve(alert, replaced.rows_seen, "the model was replaced") for alert in replaced.open_incidents]
