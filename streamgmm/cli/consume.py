"""`streamgmm consume`."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamgmm.cli.destinations import Destinations, destination_options
from streamgmm.cli.inputs import record_field_options
from streamgmm.cli.kafka_options import Cluster, Reading, cluster_options, reading_options
from streamgmm.cli.shared import URL, LocalPath, bundle, hardware_options, learning_options, model_options
from streamgmm.cli.signals import stop_on_signal
from streamgmm.connectors.codecs.fields import FieldNames
from streamgmm.pipeline.job import CHECKPOINT_SECONDS, Job

if TYPE_CHECKING:
    from streamgmm.pipeline.protocols import Source

DEFAULT_STATES = Path("streamgmm-state")
MAX_BATCH_ROWS = 65_536


def _job_choices(no_learn: bool, metrics_host: str, metrics_port: int | None, **rest: Any) -> dict[str, Any]:
    metrics_address = None if metrics_port is None else (metrics_host, metrics_port)
    return {"learn": not no_learn, "metrics_address": metrics_address, **rest}


class _PortOption(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """For a service named streamgmm-metrics, Kubernetes sets this variable to tcp://... in every pod."""
        value = super().resolve_envvar_value(ctx)
        return None if value and URL.match(value) else value


_job_options = bundle(
    "choices",
    _job_choices,
    click.option(
        "-m",
        "--model",
        type=LocalPath(),
        show_default="fitted on the first rows",
        help="Model file, state or snapshots to start from. It is never written, and an existing state wins.",
    ),
    click.option(
        "--state",
        type=LocalPath(),
        metavar="DIR",
        show_default=f"{DEFAULT_STATES}/TOPIC for a learner on Kafka, else none",
        help="Folder for the checkpoints to resume from.",
    ),
    click.option(
        "--replace-model",
        is_flag=True,
        help="Put --model, or a fresh fit, into the state. Its positions stay.",
    ),
    click.option(
        "--no-learn", is_flag=True, help="Never change the model. On Kafka, such runs share the topic."
    ),
    click.option(
        "--snapshots", metavar="DIR|URL", help="Publish the model here; with --no-learn, follow the one here."
    ),
    click.option(
        "--batch-size",
        type=click.IntRange(1, MAX_BATCH_ROWS),
        default=Job.batch_size,
        metavar="ROWS",
        help="Most rows handled at once.",
    ),
    click.option(
        "--checkpoint-every",
        type=click.IntRange(min=1),
        default=Job.checkpoint_every,
        metavar="ROWS",
        help=f"Save after so many rows, or {CHECKPOINT_SECONDS:g} seconds if that is sooner.",
    ),
    click.option(
        "--rollback-mb",
        type=click.IntRange(min=0),
        default=Job.rollback_mb,
        metavar="MB",
        help="Most megabytes of older checkpoints to keep for `state rollback`.",
    ),
    click.option(
        "--metrics-port",
        cls=_PortOption,
        type=click.IntRange(0, 65_535),
        help="Serve /metrics and /health here.",
    ),
    click.option("--metrics-host", default="127.0.0.1", help="Address to serve them on."),
)


@click.command()
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@click.option("--follow", is_flag=True, help="Keep reading as the files grow and new ones appear.")
@reading_options
@cluster_options
@record_field_options
@_job_options
@destination_options
@learning_options
@model_options
@hardware_options
def consume(
    inputs: tuple[str, ...],
    follow: bool,
    reading: Reading,
    cluster: Cluster,
    fields: FieldNames,
    choices: dict[str, Any],
    destinations: Destinations,
    **model_choices: Any,
) -> None:
    """Score each row of a Kafka topic or of files, then learn from it.

    With no model, the first rows are held back and fitted on. The options from -k to --variational are
    for that fit.

    \b
    Examples:
      streamgmm consume --topic embeddings --output-topic scores
      streamgmm consume logs/ --follow --model model.safetensors --state state -o scores.jsonl
      streamgmm consume --topic embeddings --no-learn --snapshots s3://models/live --output-topic scores
    """
    if bool(inputs) == bool(reading.topics):
        raise click.UsageError("give either INPUT files or --topic")
    if looped := set(reading.topics) & set(destinations.topics):
        raise click.UsageError(f"the topic {min(looped)!r} cannot be both read and written")
    if reading.topics and choices["learn"] and choices["state"] is None:
        choices["state"] = DEFAULT_STATES / reading.name
    job = Job(**choices, **model_choices, answer_all=not destinations.no_records)
    if job.follows and destinations.wants_alerts:
        raise click.UsageError("the learner raises the alerts, not the scorers that follow its --snapshots")

    with stop_on_signal() as stop:
        if inputs:
            source, read = _file_source(inputs, follow, fields, [*destinations.files, job.state])
        else:
            source, read = reading.source(cluster, fields, learn=job.learn, has_state=bool(job.state)), []
        stream = reading.name or (job.state or Path(inputs[0])).absolute().name
        outputs = destinations.outputs(
            cluster, stop, [*read, *_model_files(job)], job.state, fields.kept, stream
        )

        from streamgmm.pipeline import consume as pipeline

        gc.freeze()  # or each full collection walks all of torch, and stalls the stream
        click.get_current_context().call_on_close(gc.unfreeze)
        pipeline.consume(source, outputs, job, stop)


def _file_source(
    inputs: tuple[str, ...], follow: bool, fields: FieldNames, written: list[Path | None]
) -> tuple["Source", list[Path]]:
    """The source, and the files that it will read first."""
    from streamgmm.connectors.files.listing import list_files
    from streamgmm.connectors.files.source import FileSource

    exclude = [path for path in written if path]
    files = list_files(inputs, exclude=exclude, missing_ok=follow)
    return FileSource(inputs, fields, follow=follow, exclude=exclude), files


def _model_files(job: Job) -> list[Path]:
    places = [place for place in (job.model, job.state) if place]
    return [*places, *(file for place in places for file in place.glob("*.safetensors"))]
