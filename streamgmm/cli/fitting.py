"""What the commands that make a model share: the file that they write, and a progress bar."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from streamgmm.cli.shared import LocalPath
from streamgmm.errors import InputError

output_model_option = click.option(
    "-o",
    "--output",
    type=LocalPath(dir_okay=False),
    required=True,
    metavar="MODEL",
    help="The model file to write.",
)


@contextmanager
def progress_bar(hidden: bool = False) -> Iterator[Callable[[str, int, int], None]]:
    """Yields `progress(stage, done, total)`, which draws only on a terminal. A total of 0 is unknown."""
    if hidden or not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = "{task.description}", BarColumn(), "{task.fields[count]}", TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", count="")

        def show(stage: str, done: int, total: int) -> None:
            count = f"{done:,} of {total:,}" if total else f"{done:,}"
            # A bar that reaches its total stops its clock, and more stages follow.
            bar.update(
                task, description=stage, count=count, completed=0.999 * done / total if total else 0, total=1
            )

        yield show


def check_output(output: Path, inputs: list[Path]) -> None:
    """A model may replace a model, but nothing else. Find out now, and not after the fit."""
    from streamgmm.connectors.files.output import refuse_protected
    from streamgmm.online.storage import is_model
    from streamgmm.pipeline.state import CHECKPOINT

    refuse_protected(output, inputs)
    if output == Path("-"):
        raise InputError("a model cannot go to standard output; name a file, such as model.safetensors")
    if output.exists() and output.name == CHECKPOINT:
        raise InputError(f"{output} is a state's checkpoint; use consume --replace-model to change its model")
    is_empty = output.is_file() and not output.stat().st_size
    if output.exists() and not is_empty and not is_model(output):
        raise InputError(f"{output} exists and is not a model; choose another name")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from None
