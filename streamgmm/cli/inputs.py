"""The options of every command that reads rows."""

from typing import Any

import click

from streamgmm.cli.shared import bundle
from streamgmm.connectors.codecs.fields import RECORD_FIELDS, FieldNames


def _fields(keep_fields: tuple[str, ...] = (), **paths: Any) -> FieldNames:
    named = {option.removesuffix("_field"): path for option, path in paths.items()}
    return FieldNames(**named, kept=keep_fields)


def _parse_kept(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[str, ...]:
    names = {name.casefold(): name for each in (value or "").split(",") if (name := each.strip())}
    if taken := [name for folded, name in names.items() if folded in RECORD_FIELDS]:
        raise click.BadParameter(f"a record has its own {taken[0]!r}; rename that field in the input")
    return tuple(names.values())


_VECTOR_ID_TEXT = (
    click.option(
        "--embedding-field",
        metavar="PATH",
        show_default="embedding, or the only vector",
        help="Field that holds the vector, such as after.embedding.",
    ),
    click.option("--id-field", metavar="PATH", show_default="id", help="Field that holds the row's id."),
    click.option(
        "--text-field",
        metavar="PATH",
        help="Field that holds the row's text. A model that learns the row may keep it.",
    ),
)
_TIME_SEGMENT = (
    click.option(
        "--time-field",
        metavar="PATH",
        show_default="none, or a Kafka message's timestamp",
        help="Field that holds the row's time: ISO 8601, an epoch number or a timestamp.",
    ),
    click.option(
        "--segment-field",
        metavar="PATH",
        help="Field that holds the row's tenant, language or producer.",
    ),
)

basic_field_options = bundle("fields", _fields, *_VECTOR_ID_TEXT)
"""Passes `fields: FieldNames`, for a command that makes no use of times and segments."""

field_options = bundle("fields", _fields, *_VECTOR_ID_TEXT, *_TIME_SEGMENT)
"""Passes `fields: FieldNames`."""

record_field_options = bundle(
    "fields",
    _fields,
    *_VECTOR_ID_TEXT,
    *_TIME_SEGMENT,
    click.option(
        "--keep-fields", metavar="PATH,...", callback=_parse_kept, help="Fields to copy into each record."
    ),
)
"""Like `field_options`, for a command that writes records."""

input_arguments = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
"""Passes `inputs: tuple[str, ...]`: files, folders, globs, or `-`."""

skip_bad_rows_option = click.option(
    "--skip-bad-rows", is_flag=True, help="Leave out rows that cannot be read, instead of stopping."
)
