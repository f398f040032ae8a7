"""The loop: read a batch, answer it, hand the result on."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import closing
from threading import Event

from streamgmm.online.model import Model
from streamgmm.pipeline.batch import Batch
from streamgmm.pipeline.checkpoint import Checkpoint
from streamgmm.pipeline.committer import Committer, Outputs, Schedule
from streamgmm.pipeline.executor import Executor
from streamgmm.pipeline.intake import Intake
from streamgmm.pipeline.protocols import Sink, Source
from streamgmm.pipeline.roles import Role, Scorer
from streamgmm.pipeline.status import Status, Tally
from streamgmm.results import Result

OnBatch = Callable[[Batch, Result, float], None]
"""Is told of each batch, its result, and the seconds that it took."""


def score(source: Source, sink: Sink, model: Model, *, batch_size: int = 4096) -> Tally:
    """Answer every row and learn nothing. Opens and closes source and sink, and logs progress and counts.

    Raises `InputError`, with nothing written, when the first hundred rows (or all) are bad.
    """
    tally = Tally()
    with closing(source), closing(sink):
        source.open(None, model.n_features)
        sink.open(None)
        intake, at_the_end = Intake(source, 1, Event()), Schedule(sys.maxsize, math.inf)
        committer = Committer(intake, Outputs({"records": sink}), Checkpoint(), None, at_the_end)
        run(intake, Scorer(model), committer, batch_size, tally)
    return tally


def run(
    intake: Intake,
    role: Role,
    committer: Committer,
    batch_size: int,
    tally: Tally,
    on_batch: OnBatch | None = None,
    executor: Executor | None = None,
) -> None:
    """Go on until the intake ends, then commit everything."""

    def serve_requests() -> None:
        if executor:
            tally.count_alerts(executor.poll(role.model))

    with Status(tally) as status:
        serve_requests()
        while (batch := intake.next_batch(batch_size)) is not None:
            if len(batch):
                started = time.monotonic()
                result, is_new_model = role.answer(batch)
                next_id = role.model.next_cluster_id if role.model else 0
                committer.submit(batch, result, needs_checkpoint=is_new_model, next_id=next_id)
                tally.count(batch, result)
                if role.model and not role.model.provisional:
                    intake.settle_width()
                if on_batch:
                    on_batch(batch, result, time.monotonic() - started)
            if role.model is not None:
                committer.advance(caught_up=len(batch) < batch_size)
            serve_requests()
            _take_readings(tally, intake, role, committer)
            status.update()
        if role.model is not None:
            committer.finish()
        status.summarize()


def _take_readings(tally: Tally, intake: Intake, role: Role, committer: Committer) -> None:
    tally.lag, tally.checkpoint_at, tally.alive_at = intake.lag(), committer.stored_at, time.monotonic()
    if (model := role.model) is not None:
        tally.clusters = model.n_clusters - len(model.clusters.registry.merged)
        tally.model_version = model.version
        tally.incidents = list(model.open_incidents)
