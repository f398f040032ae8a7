"""`streamgmm state`."""

import codecs
import json
import logging
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from streamgmm.cli.cluster import state_argument
from streamgmm.cli.group import Subgroup
from streamgmm.errors import InputError

if TYPE_CHECKING:
    from streamgmm.pipeline.control import Operator

_log = logging.getLogger("streamgmm")

_REASONS = {"routine": "", "stop": "at a clean stop", "command": "before a command"}


@click.group(cls=Subgroup)
def state() -> None:
    """Accept a change, roll back, forget rows, or see what was done.

    STATE is a state folder, whether or not its learner is running. Each command returns once a checkpoint
    holds the change.

    \b
    Example:
      streamgmm state rollback streamgmm-state/embeddings --to 1h
    """


@state.command()
@state_argument
def accept(operator: "Operator") -> None:
    """Take the traffic of the open incidents as the new normal.

    \b
    Example:
      streamgmm state accept streamgmm-state/embeddings
    """
    click.echo(operator.accept().summary)


@state.command()
@state_argument
@click.option(
    "--to",
    required=True,
    metavar="VERSION|TIME|AGE",
    help="A version that `state log` lists, a time (UTC unless it says otherwise), or an age such as 1h.",
)
def rollback(operator: "Operator", to: str) -> None:
    """Go back to an older model. The positions stay, so no row is read again.

    \b
    Examples:
      streamgmm state rollback streamgmm-state/embeddings --to 1h
      streamgmm state rollback streamgmm-state/embeddings --to 2026-05-01T14:30Z
    """
    click.echo(operator.rollback(to).summary)


@state.command()
@state_argument
@click.option("--ids", required=True, type=click.File("rb"), help="One row id a line; - is standard input.")
def forget(operator: "Operator", ids: BinaryIO) -> None:
    """Remove rows' vectors, ids and texts. They leave every file of the state, or a model file.

    \b
    Example:
      streamgmm state forget streamgmm-state/embeddings --ids erased.txt
    """
    click.echo(operator.forget(_read_ids(ids)).summary)


@state.command()
@state_argument
@click.option("--json", "as_json", is_flag=True, help="Print it as one JSON object.")
def log(operator: "Operator", as_json: bool) -> None:
    """List past commands, and the checkpoints to roll back to.

    \b
    Example:
      streamgmm state log streamgmm-state/embeddings
    """
    facts = operator.log()
    click.echo(json.dumps(facts) if as_json else "\n".join([*_commands(facts), "", *_checkpoints(facts)]))


def _read_ids(file: BinaryIO) -> set[str]:
    """A misread id would stay in the state unnoticed, so a line counts in each way that it may be meant."""
    data = file.read()
    try:
        text = data.decode(
            "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError("--ids takes text in UTF-8, with one row id a line, which this file is not")
    lines = {line for line in text.replace("\r", "\n").split("\n") if line.strip()}
    if not lines:
        raise InputError("the file after --ids is empty; it takes one row id a line")
    bare = {line.strip().rstrip(",;").rstrip() for line in lines}
    if all(set(line) & set(",;\t") for line in bare):
        _log.warning("--ids seems to have several columns, but each whole line is taken as one row id")
    unquoted = {each[1:-1].replace('""', '"') for each in bare if each[:1] == each[-1:] == '"'}
    return (lines | bare | unquoted) - {""}


def _commands(facts: dict[str, Any]) -> list[str]:
    lines = [f"{c['version']:>8}  {c['time']}  {c['row']:>13,}  {c['summary']}" for c in facts["commands"]]
    lines += [f"{'':>8}  {'waiting':<24}  {'':>13}  {verb}" for verb in facts["waiting"]]
    return [f"{'version':>8}  {'time':<24}  {'row':>13}  command", *lines] if lines else ["no commands yet"]


def _checkpoints(facts: dict[str, Any]) -> list[str]:
    kept = facts["checkpoints"]
    lines = [f"{c['version']:>8}  {c['time']}  {c['rows_seen']:>13,}  {_REASONS[c['reason']]}" for c in kept]
    total = f"{len(kept)} to roll back to, in {sum(c['bytes'] for c in kept) / 1e6:,.1f} MB"
    header = [f"{'version':>8}  {'time':<24}  {'row':>13}  checkpoint"] * bool(kept)
    return [*header, *map(str.rstrip, lines), f"{total}; the model is at version {facts['model_version']}"]
