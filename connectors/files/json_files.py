"""JSON Lines, and files that are one JSON document."""

import codecs
import json
import mmap
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from streamgmm.connectors.codecs.documents import DocumentDecoder, holds_a_vector, parse_json
from streamgmm.connectors.codecs.fields import (
    DEFAULT_EMBEDDING,
    DEFAULT_ID,
    FieldNames,
    find_name,
    only_vector,
)
from streamgmm.connectors.codecs.paths import pick
from streamgmm.connectors.codecs.rows import MAX_ROW_BYTES, Row, Rows, to_id
from streamgmm.connectors.files.lines import Chunks, parts_of, split_lines
from streamgmm.connectors.files.part import PART_BYTES, PART_ROWS, DamagedFile, Part, Parts
from streamgmm.errors import InputError
from streamgmm.plain import to_text

_MAX_LENIENT_BYTES = 256 << 20
_SEARCH_DEPTH = 4
_SAMPLE_ROWS = 8
_NESTED_LIST = re.compile(rb"\[\s*[\[{]")
_FLAT_LIST = re.compile(rb"\[\s*[-\d]")

Json = bytes | memoryview | msgspec.Raw


def read_json_lines(chunks: Chunks, fields: FieldNames) -> Parts:
    decode = _Decoder(fields, fields).decode
    for lines in split_lines(chunks, _is_complete):
        if lines is None:
            yield None
        else:
            yield from parts_of([line for line in lines if not line.isspace()], decode)


def read_json_document(path: Path, fields: FieldNames) -> Parts:
    """A list of rows, bare or inside an object. The file is mapped, and its rows are decoded in parts."""
    with path.open("rb") as file:
        document = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if bytes(document[:3]) == codecs.BOM_UTF8:
        document = document[3:]
    items, within_rows, ids, texts, others = _find_rows(document, fields) or _Table([document], fields)
    decode = _Decoder(fields, within_rows).decode

    def read(span: slice) -> list[Rows]:
        rows = decode(list(map(bytes, items[span])), {name: each[span] for name, each in others.items()})
        if ids is not None:
            rows = replace(rows, ids=[to_id(parse_json(bytes(item))) for item in ids[span]])
        if texts is not None:
            rows = replace(rows, texts=[to_text(parse_json(bytes(item))) for item in texts[span]])
        return [rows]

    for span in _spans(zip(*filter(None, (items, ids, texts)), *others.values(), strict=True)):
        yield Part(span.stop - span.start, partial(read, span))


def _spans(rows: Iterable[tuple[Json, ...]]) -> Iterator[slice]:
    start = stop = size = 0
    for row in rows:
        stop, size = stop + 1, size + sum(map(len, row))
        if size >= PART_BYTES or stop - start == PART_ROWS:
            yield slice(start, stop)
            start, size = stop, 0
    if start < stop:
        yield slice(start, stop)


class _Decoder:
    """`within_rows` are those of the `fields` that lie in a row's own document."""

    def __init__(self, fields: FieldNames, within_rows: FieldNames) -> None:
        self._fields = fields
        self._documents = DocumentDecoder(within_rows)
        self._unseen_id = within_rows.id

    def decode(self, documents: list[bytes], others: Mapping[str, Sequence[Json]] | None = None) -> Rows:
        """`others` are columns of extra fields that lie apart from the documents."""
        if others:
            beside = (dict(zip(others, cells, strict=True)) for cells in zip(*others.values(), strict=True))
            rows = Rows.decode(documents, lambda data: self._with_others(data, next(beside)), self._fields)
        else:
            rows = Rows.decode(documents, self._documents.from_json, self._fields)
        if self._unseen_id and len(rows.errors) < len(rows):
            if all(row_id is None for row_id in rows.ids or ()):
                raise InputError(f"--id-field is {self._unseen_id!r}, which none of the first rows has")
            self._unseen_id = None
        return rows.compacted()

    def _with_others(self, data: bytes, cells: dict[str, Json]) -> Row:
        vector, row_id, text, extras = self._documents.from_json(data)
        others = {name: parse_json(bytes(cell)) for name, cell in cells.items()}
        others = others if self._fields.keep_all else pick(others, self._fields.extras)
        return vector, row_id, text, {**(extras or {}), **others}


def _is_complete(line: bytes) -> bool:
    try:
        return isinstance(parse_json(line), dict | list)
    except InputError:
        return False


class _Table(NamedTuple):
    """The rows of a document, the fields within a row, and any columns that lie apart from the rows."""

    rows: Sequence[Json]
    fields: FieldNames
    ids: Sequence[Json] | None = None
    texts: Sequence[Json] | None = None
    others: Mapping[str, Sequence[Json]] = {}


def _find_rows(document: Json, fields: FieldNames, depth: int = 0) -> _Table | None:
    """The rows that a list or an object holds, or `None` if it is at most one row itself."""
    members = _split(document)
    if isinstance(members, list):
        return None if _holds_numbers(document) else _Table(members, fields)
    first_step, _, within = (fields.embedding or DEFAULT_EMBEDDING).partition(".")
    if (name := find_name(first_step, members)) is not None:
        # `data.embedding` leads through each row of a list; `data.0.embedding` picks one.
        if _holds_numbers(members[name]) or within.partition(".")[0].isdecimal():
            return None
        inner = replace(fields, embedding=within or None)
        return _with_siblings(members, name, inner) or _nested_rows(members[name], inner, depth)
    if table := _rows_by_id(members, fields):
        return table
    tables = {
        name: table
        for name, value in members.items()
        if (
            table := _nested_rows(value, fields, depth)
            if _is_object(value)
            else _listed_rows(members, name, fields)
        )
    }
    if not tables:
        return None
    name = only_vector(list(tables), list(members))
    columns = _with_siblings(members, name, fields)  # As pandas writes them, the keys are no ids.
    return columns if columns and (columns.ids or columns.texts or columns.others) else tables[name]


def _listed_rows(members: dict[str, Json], name: str, fields: FieldNames) -> _Table | None:
    """A vector store's dump also has lists of metadata, which hold no vectors."""
    table = _with_siblings(members, name, fields) if _NESTED_LIST.match(members[name]) else None
    return table if table and any(map(_holds_a_vector, table.rows[:_SAMPLE_ROWS])) else None


def _nested_rows(value: Json, fields: FieldNames, depth: int) -> _Table | None:
    """A lone vector further down belongs to the document as one row, whose id may lie further up."""
    table = _find_rows(value, fields, depth + 1) if _is_object(value) and depth < _SEARCH_DEPTH else None
    return table if table and len(table.rows) > 1 else None


def _rows_by_id(members: dict[str, Json], fields: FieldNames) -> _Table | None:
    """Vectors under their ids, bare or in objects. The few members that hold none are bad rows."""
    sample = list(islice(members.values(), _SAMPLE_ROWS))
    rows = [row for row in sample if _holds_numbers(row) or (_is_object(row) and _holds_a_vector(row))]
    if len(members) < 3 or 4 * len(rows) <= 3 * len(sample):
        return None
    is_bare = _holds_numbers(rows[0])
    has_own_ids = not is_bare and (fields.id or find_name(DEFAULT_ID, list(map(str, _split(rows[0])))))
    ids = None if has_own_ids else list(map(msgspec.json.encode, members))
    return _Table(list(members.values()), FieldNames() if is_bare else fields, ids)


def _with_siblings(members: dict[str, Json], name: str, fields: FieldNames) -> _Table | None:
    """The rows of one member, with the ids, texts and extra fields of other members that are as long."""
    rows = _column(members, name)

    def sibling(*names: str | None) -> list[Json] | None:
        columns = (_column(members, find_name(wanted, members)) for wanted in names if wanted)
        return next((values for values in columns if len(values) == len(rows)), None)

    ids, texts = sibling(fields.id) if fields.id else sibling(DEFAULT_ID, "ids"), sibling(fields.text)
    holders = {wanted: _holder(wanted, members) for wanted in fields.extras}
    wanted = members.keys() - {name} if fields.keep_all else set(holders.values())
    others = {each: column for each in members if each in wanted and (column := sibling(each))}
    apart = {path for path, holder in holders.items() if holder in others}
    within_rows = replace(
        fields,
        id=None if ids else fields.id,
        text=None if texts else fields.text,
        time=None if fields.time in apart else fields.time,
        segment=None if fields.segment in apart else fields.segment,
        kept=tuple(path for path in fields.kept if path not in apart),
    )
    return _Table(rows, within_rows, ids, texts, others) if rows else None


def _holder(dotted: str, members: dict[str, Json]) -> str | None:
    return find_name(dotted, members) or find_name(dotted.partition(".")[0], members)


def _column(members: dict[str, Json], name: str | None) -> list[Json]:
    """The values of a member that is a list, or an object by row number as pandas writes them."""
    if name is None or bytes(memoryview(members[name])[:1]) not in (b"[", b"{"):
        return []
    values = _split(members[name])
    if isinstance(values, dict):
        return list(values.values()) if all(map(str.isdecimal, values)) else []
    return values


def _is_object(value: Json) -> bool:
    return bytes(memoryview(value)[:1]) == b"{"


def _holds_a_vector(value: Json) -> bool:
    return len(value) <= MAX_ROW_BYTES and holds_a_vector(parse_json(bytes(value)))


def _holds_numbers(value: Json) -> bool:
    return bool(_FLAT_LIST.match(value))


def _split(value: Json) -> list[Json] | dict[str, Json]:
    """The members of a list or an object, still undecoded."""
    members: Any
    try:
        members = msgspec.json.decode(value, type=list[msgspec.Raw] | dict[str, msgspec.Raw])
    except msgspec.DecodeError as error:
        if len(value) > _MAX_LENIENT_BYTES:
            raise DamagedFile(f"not valid JSON: {error}") from None
        return _split_with_nan(bytes(value))
    return members  # type: ignore[no-any-return]


def _split_with_nan(value: bytes) -> list[Json] | dict[str, Json]:
    """Python writes NaN, which is not JSON, and which only its own slower parser reads."""
    try:
        members: Any = parse_json(value)
    except InputError as error:
        advice = "; if it holds several documents, put each row on a line of its own, as `jq -c` does"
        raise DamagedFile(f"{error}{advice if 'Extra data' in str(error) else ''}") from None
    if isinstance(members, dict):
        return {key: json.dumps(member).encode() for key, member in members.items()}
    return [json.dumps(member).encode() for member in members]
