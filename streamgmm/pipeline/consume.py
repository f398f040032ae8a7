"""A whole run of `consume`: choosing the model, resuming source and sinks, and saving on the way."""

import logging
import zlib
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Event

from streamgmm.errors import InputError
from streamgmm.online.incidents import expect_cut_over
from streamgmm.online.model import Model
from streamgmm.online.startup.from_nothing import bootstrap_rows
from streamgmm.options import FitOptions, StreamOptions
from streamgmm.pipeline import loop
from streamgmm.pipeline.checkpoint import Checkpoint, Unsent
from streamgmm.pipeline.committer import Committer, Outputs, Schedule
from streamgmm.pipeline.executor import Executor
from streamgmm.pipeline.following import Follower
from streamgmm.pipeline.intake import Intake
from streamgmm.pipeline.job import CHECKPOINT_SECONDS, Job
from streamgmm.pipeline.protocols import IncidentSink, SelfResumingSource, Source
from streamgmm.pipeline.roles import ColdStart, Role, Watcher, end_incidents
from streamgmm.pipeline.snapshots import Published, SnapshotFolder
from streamgmm.pipeline.state import StateFolder, model_file
from streamgmm.pipeline.status import Tally
from streamgmm.pipeline.widths import WidthVotes
from streamgmm.results import Alert

log = logging.getLogger("streamgmm")

STATELESS_SECONDS = 1.0
"""With no model to write, committing is cheap, and keeps short what a rebalance repeats."""


@dataclass(frozen=True)
class _Start:
    """Where a run begins. `ended` are the open incidents of a model that is being replaced."""

    role: Role
    checkpoint: Checkpoint
    rows_wanted: int
    ended: list[Alert] = field(default_factory=list)


def consume(source: Source, outputs: Outputs, job: Job, stop: Event | None = None) -> Tally:
    """Score each row, then learn it, until the source ends or `stop` is set. Opens and closes everything.

    With a state, each row is learned exactly once however often the run is killed and started again.
    """
    stop, tally = stop or Event(), Tally()
    with ExitStack() as stack:
        state = stack.enter_context(StateFolder(job.state, job.rollback_mb)) if job.state else None
        on_batch = _serve_metrics(tally, *job.metrics_address, stack) if job.metrics_address else None
        folder = SnapshotFolder(job.snapshots) if job.snapshots else None
        start = _follow(folder, source, job, stop, stack) if folder and job.follows else _resume(state, job)
        role, last = start.role, replace(start.checkpoint, rollback_mb=job.rollback_mb)
        if folder and job.learn:
            folder.check_turn(Published(last.sequence + 1, last.learner))

        n_features = None if role.model is None else role.model.n_features
        stack.enter_context(closing(source)).open(last.source, n_features)
        for name, sink in outputs.all.items():
            stack.enter_context(closing(sink)).open(last.sinks.get(name))

        restarted = isinstance(source, SelfResumingSource) and source.seen_good_row
        intake = Intake(source, 0 if restarted else start.rows_wanted, stop, _width_votes(start, job))
        store = partial(_store, role, state, folder) if state else None
        schedule = Schedule(job.checkpoint_every, CHECKPOINT_SECONDS if state else STATELESS_SECONDS)
        committer = stack.enter_context(closing(Committer(intake, outputs, last, store, schedule)))
        for sink in outputs.results.values():
            if isinstance(sink, IncidentSink):
                sink.reconcile([] if role.model is None else role.model.open_incidents)
        if start.ended:
            committer.submit(*Unsent(alerts=start.ended).unpack())
        if role.model is None and not stop.is_set():
            log.info(
                "no model yet: waiting for %s good rows, or a pause, to fit one", f"{start.rows_wanted:,}"
            )
        executor = Executor(state, committer) if state else None
        loop.run(intake, role, committer, job.batch_size, tally, on_batch, executor)
        if state and role.model:
            state.keep("stop")
    return tally


def _width_votes(start: _Start, job: Job) -> WidthVotes | None:
    """The width is open until a learner's own cold start has had all of its rows."""
    if (model := start.role.model) is None:
        return WidthVotes(start.rows_wanted)
    if not (job.learn and model.provisional) or start.rows_wanted:
        return None
    votes = WidthVotes(bootstrap_rows(model.options))
    votes.add({model.n_features: model.summary.n_rows})
    return votes


def _follow(folder: SnapshotFolder, source: Source, job: Job, stop: Event, stack: ExitStack) -> _Start:
    follower = stack.enter_context(closing(Follower(folder, job.device, job.stream_changes, source)))
    follower.open(stop)
    return _Start(follower, Checkpoint(), rows_wanted=1)


def _resume(state: StateFolder | None, job: Job) -> _Start:
    """An existing state wins over the job's model, unless that is to replace it."""
    saved = state.read() if state else None
    last = Checkpoint.from_json(saved.extra) if saved else Checkpoint()
    old = Model.restore(saved, device=job.device) if saved else None
    if old:
        old.skip_ids(last.reserved_ids)
    watch = partial(Watcher, device=job.device, learn=job.learn, answer_all=job.answer_all)
    if old and not job.replace_model:
        ignored = f"; it wins over --model {job.model} unless --replace-model is given" if job.model else ""
        log.info("resuming from the state in %s at row %s%s", job.state, f"{old.rows_seen:,}", ignored)
        old.stream = replace(old.stream, **job.stream_changes)
        return _Start(watch(old), last, rows_wanted=0 if last.seen_good_row else 1)

    new, ended = _new_model(job, old), []
    if state and old:
        state.keep("command")
        log.info("replacing model %s in %s, and keeping its positions", old.model_id, job.state)
        ended = end_incidents(old)
        if isinstance(new, ColdStart) or not new.take_over(old):  # a refit goes on under the same model_id
            last = replace(last, former_models=[*last.former_models, old.model_id])
    if isinstance(new, ColdStart):
        return _Start(watch(new), last, new.rows_wanted, ended)
    # A model that comes back would give out the cluster IDs that it has given before, for other things.
    while new.model_id in last.former_models:
        new.model_id = f"{zlib.crc32(new.model_id.encode()):08x}"
    # Producers go over to a new embedder once its snapshot is out. Until then, scorers answer their rows.
    if old and old.embedder_id != new.embedder_id and job.snapshots and not job.answer_all:
        log.info("until the producers have gone over, the former embedder's rows page nobody")
        expect_cut_over(new, old.n_features)
        return _Start(watch(new), last, 0, ended)
    return _Start(watch(new), last, 1, ended)


def _new_model(job: Job, old: Model | None) -> Model | ColdStart:
    if job.model is None:
        if not job.learn:
            raise InputError("--no-learn needs a model: give --model, or --snapshots to follow a learner")
        stream = replace(old.stream if old else StreamOptions(), **job.stream_changes)
        return ColdStart(job.fit_options, stream, old.rows_seen if old else 0)
    if job.fit_options != FitOptions():
        log.warning("options of the fit, such as -k, have no effect with --model")
    model = Model.load(model_file(job.model), device=job.device)
    model.stream = replace(model.stream, **job.stream_changes)
    return model


def _store(
    role: Role, state: StateFolder, folder: SnapshotFolder | None, checkpoint: Checkpoint
) -> Callable[[], None]:
    assert role.model is not None
    whole = role.model.snapshot(checkpoint.to_json())
    public = role.model.snapshot(private=False) if folder else None

    def write() -> None:
        state.write(whole)
        if folder and public:
            folder.publish(Published(checkpoint.sequence, checkpoint.learner), public)

    return write


def _serve_metrics(tally: Tally, host: str, port: int, stack: ExitStack) -> loop.OnBatch:
    from streamgmm.pipeline.metrics import MetricsServer

    return stack.enter_context(closing(MetricsServer(tally, host, port))).observe
