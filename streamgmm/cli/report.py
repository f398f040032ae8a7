"""`streamgmm report`."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamgmm.cli.inputs import field_options
from streamgmm.cli.shared import LocalPath, hardware_options, scoring_options
from streamgmm.connectors.codecs.fields import FieldNames

if TYPE_CHECKING:
    from streamgmm.report.survey import Survey

log = logging.getLogger("streamgmm")

_SIGNATURE = b'<meta name="generator" content="streamgmm report">'


@click.command()
@click.argument("model", type=LocalPath())
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@click.option(
    "-o",
    "--output",
    type=LocalPath(dir_okay=False),
    required=True,
    metavar="FILE.html",
    help="The page to write. It may replace an earlier report.",
)
@click.option("--overwrite", is_flag=True, help="Replace the output even if it is no report.")
@click.option(
    "--since",
    metavar="WHEN",
    show_default="the last week, or a length that suits the traffic",
    help="Start of the period to compare with the one before: 2024-10-01, 7d, or without times a row.",
)
@field_options
@scoring_options
@hardware_options
def report(
    model: Path,
    inputs: tuple[str, ...],
    output: Path,
    overwrite: bool,
    since: str | None,
    fields: FieldNames,
    stream_changes: dict[str, Any],
    device: str,
) -> None:
    """Write an HTML page on what changed in the traffic.

    It shows topics over time, incidents and segments. MODEL is a model file or a state folder, even
    one that is in use. The page describes the rows that the model has seen. With INPUT it describes
    those rows instead, which are scored and never learned.

    \b
    Examples:
      streamgmm report streamgmm-state/embeddings --since 7d -o report.html
      streamgmm report model.safetensors today.parquet --text-field text -o today.html
    """
    from streamgmm.connectors.files.listing import list_files
    from streamgmm.connectors.files.output import refuse_protected
    from streamgmm.pipeline.state import model_file
    from streamgmm.report.since import Since

    files, model = list_files(inputs), model_file(model)
    refuse_protected(output, [*files, model])
    if not overwrite:
        refuse_other_content(output)
    start = None if since is None else Since.parse(since)

    # Most mistakes have been reported by now, without the wait for torch.
    from streamgmm.report.page import render

    write_page(output, render(_survey(model, files, fields, stream_changes, device), start))
    log.info("wrote %s", output)


def _survey(
    path: Path, files: list[Path], fields: FieldNames, stream_changes: dict[str, Any], device: str
) -> "Survey":
    from streamgmm.online.model import Model
    from streamgmm.report.survey import Survey

    model = Model.load(path, device)
    model.stream = replace(model.stream, **stream_changes)
    if not files:
        return Survey.of(model)

    from streamgmm.connectors.files.source import FileSource
    from streamgmm.pipeline import loop

    loop.score(FileSource(files, fields), survey := Survey(model), model)
    return survey


def refuse_other_content(output: Path) -> None:
    """A report may replace a report, but nothing else."""
    from streamgmm.connectors.files.output import not_ours

    if output.is_file():
        with output.open("rb") as file:
            if (head := file.read(256)) and _SIGNATURE not in head:
                raise not_ours(output)


def write_page(output: Path, page: bytes) -> None:
    from streamgmm.connectors.files.output import AppendFile

    with closing(AppendFile(output, overwrite=True)) as file:
        file.open(None)
        file.write(page)
