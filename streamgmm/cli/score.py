"""`streamgmm score`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from streamgmm.cli.destinations import output_option
from streamgmm.cli.inputs import input_arguments, record_field_options
from streamgmm.cli.shared import LocalPath, hardware_options, scoring_options
from streamgmm.connectors.codecs.fields import FieldNames


@click.command()
@input_arguments
@click.option(
    "-m",
    "--model",
    type=LocalPath(),
    required=True,
    help="A model file, a state folder or a folder of snapshots.",
)
@output_option
@click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
@click.option("--batch-size", type=click.IntRange(min=1), default=4096, help="Rows scored at a time.")
@record_field_options
@scoring_options
@hardware_options
def score(
    inputs: tuple[str, ...],
    model: Path,
    output: Path | None,
    overwrite: bool,
    batch_size: int,
    fields: FieldNames,
    stream_changes: dict[str, Any],
    device: str,
) -> None:
    """Give each row a cluster ID and an anomaly score. Never learns.

    INPUT is a file, a folder, a glob, or - for standard input.

    \b
    Example:
      streamgmm score new.jsonl --model model.safetensors -o scores.csv
    """
    from streamgmm.connectors.files.listing import list_files
    from streamgmm.connectors.files.sinks import record_sink
    from streamgmm.connectors.files.source import FileSource
    from streamgmm.pipeline.state import model_file

    files, model = list_files(inputs), model_file(model)
    sink = record_sink(output, kept=fields.kept, overwrite=overwrite, protected=[*files, model])

    # A wrong path has been reported by now, without the wait for torch.
    from streamgmm.online.model import Model
    from streamgmm.pipeline import loop

    scorer = Model.load(model, device)
    scorer.stream = replace(scorer.stream, **stream_changes)
    loop.score(FileSource(files, fields), sink, scorer, batch_size=batch_size)
