"""A JSON document, or any nest of dicts and lists, to a row."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from streamgmm.connectors.codecs.changes import (
    DELETED,
    DELETED_FLAG,
    OLD_ROW_FIELDS,
    has_change_type,
    is_delete,
    is_delete_operation,
    is_true,
    names_a_delete,
)
from streamgmm.connectors.codecs.extras import Extras
from streamgmm.connectors.codecs.fields import (
    DEFAULT_EMBEDDING,
    DEFAULT_ID,
    FieldNames,
    only_vector,
)
from streamgmm.connectors.codecs.paths import Path, follow, pick, pointer, resolve, without
from streamgmm.connectors.codecs.rows import MAX_ROW_BYTES, Row, to_id
from streamgmm.connectors.codecs.vectors import (
    Vector,
    fast_parser,
    is_spark_vector,
    to_vector,
    vector_likeness,
)
from streamgmm.errors import InputError
from streamgmm.plain import to_text

log = logging.getLogger("streamgmm")

_SEARCH_DEPTH = 8
_VOTES_TO_SETTLE = 8
_MIN_CONVINCING_WIDTH = 8


class _Pointers(NamedTuple):
    """JSON pointers. An empty `vector` is the whole document; an empty `id` or `text` is absent."""

    vector: str = ""
    id: str = ""
    text: str = ""
    lists_of_one: tuple[str, ...] = ()
    holder: str = ""
    """Of the object or list that holds the vector."""
    has_change_type: bool = False


class DocumentDecoder:
    """Finds the fields in each document, and remembers where they were.

    Until several documents agree on the vector's field, each is searched, so that one stray document
    cannot choose it. From then on a document without that field is a bad row.
    """

    def __init__(self, fields: FieldNames) -> None:
        self._fields = fields
        self._votes = Counter[Path]()
        self._settled: Path | None = None
        self._pointers: _Pointers | None = None
        self._never_seen = fields.expected
        self._reads_extras = fields.reads_extras
        self._roots = {key.casefold() for name in fields.extras for key in (name, name.partition(".")[0])}
        self._parser = fast_parser()
        self._reads_old_rows = not OLD_ROW_FIELDS.isdisjoint((fields.embedding or "").split("."))

    def from_json(self, data: bytes) -> Row:
        if len(data) > MAX_ROW_BYTES:
            raise InputError(f"longer than the limit of {MAX_ROW_BYTES >> 20} MiB")
        if self._parser and self._pointers:
            try:
                if row := self._like_the_last(data, self._pointers):
                    return row
            except (ValueError, TypeError, LookupError, RuntimeError, AttributeError):
                pass  # The general path reads it, or says what is wrong.
        return self.from_object(parse_json(data))

    def from_object(self, document: object) -> Row:
        if not isinstance(document, dict):
            self._pointers = _Pointers()
            return to_vector(document), None, None, None
        if is_delete(document) and not self._reads_old_rows:
            return DELETED, None, None, None
        fields, path, lists = self._fields, None, None
        try:
            path = self._vector_path(document)
            lists = self._lists_of_one(document, path)
            value = follow(document, path)
            if path[-1] == "values" and is_spark_vector(holder := follow(document, path[:-1])):
                value, lists = holder, None  # The next may be sparse, which the fast path would not see.
            vector: Vector | str = to_vector(value)
        except InputError as error:
            if names_a_delete(document) and (path is None or follow(document, path) is None):
                return DELETED, None, None, None
            vector = str(error)
        id_path = self._named(document, fields.id) if fields.id else _default_id_path(document, path)
        text_path = self._named(document, fields.text) if fields.text else None
        complete = (id_path or not fields.id) and (text_path or not fields.text)
        if lists is not None and self._settled and complete:
            self._pointers = _Pointers(
                pointer(path),
                pointer(id_path),
                pointer(text_path),
                tuple(map(pointer, lists)),
                pointer(path and path[:-1]),
                has_change_type(document),
            )
        return (
            vector,
            to_id(follow(document, id_path)) if id_path else None,
            to_text(follow(document, text_path)) if text_path else None,
            self._extras(document, path) if self._reads_extras else None,
        )

    def _like_the_last(self, data: bytes, at: _Pointers) -> Row | None:
        """Read a document laid out as the last one was, making no Python object for each number."""
        document = self._parser.parse(data)
        if at.lists_of_one and any(len(document.at_pointer(each)) != 1 for each in at.lists_of_one):
            return None
        value = document.at_pointer(at.vector)
        if type(value) is str:
            vector = to_vector(value)
        elif len(vector := np.frombuffer(value.as_buffer(of_type="d"))) != len(value):
            return None  # `as_buffer` flattens nested lists.
        elif type(value[0]) not in (float, int):
            return None
        row_id = document.at_pointer(at.id) if at.id else None
        text = document.at_pointer(at.text) if at.text else None
        if at.vector and _needs_a_closer_look(document, at):
            return None
        if not (type(row_id) in (str, int) or row_id is None) or not (text is None or type(text) is str):
            return None
        if not (self._reads_extras and at.vector):
            return vector, row_id, text, None
        return vector, row_id, text, self._extras(self._wanted_members(document), self._settled)

    def _wanted_members(self, document: Any) -> dict[str, Any]:
        """Python objects for only those members of a simdjson document that may hold an extra field."""
        if self._fields.keep_all:
            keys = [key for key in document if (key,) != self._settled]
        else:
            keys = [key for key in document if key.casefold() in self._roots]
        return {key: _from_simdjson(document[key]) for key in keys}

    def _extras(self, document: dict[str, Any], vector_path: Path | None) -> Extras:
        if self._fields.keep_all:
            path = vector_path or ()
            is_spark = path[-1:] == ("values",) and is_spark_vector(follow(document, path[:-1]))
            others: Extras = without(document, path[:-1] if is_spark else path)
            return others
        for name in self._never_seen and self._never_seen & self._fields.extras.keys():
            self._named(document, name)
        return pick(document, self._fields.extras)

    def _vector_path(self, document: dict[str, Any]) -> Path:
        if wanted := self._fields.embedding or ".".join(self._settled or ()):
            if (path := resolve(document, wanted)) is None:
                raise InputError(f"no field {wanted!r}")
            self._settled = path
            return path
        path = resolve(document, DEFAULT_EMBEDDING) or _only_vector_path(document)
        self._votes[path] += 1
        if self._votes[path] >= _VOTES_TO_SETTLE or path[0].casefold() == DEFAULT_EMBEDDING:
            self._settled = path
        return path

    def _lists_of_one(self, document: dict[str, Any], path: Path) -> list[Path]:
        """The lists that lead to a vector which nobody named. Further items in them would go unanswered."""
        if self._fields.embedding:
            return []
        lists = [path[:n] for n in range(1, len(path)) if isinstance(follow(document, path[:n]), list)]
        if longer := next((each for each in lists if len(follow(document, each)) > 1), None):
            raise InputError(
                f"{'.'.join(longer)} holds several vectors, but a row has one; write a line for each"
            )
        return lists

    def _named(self, document: dict[str, Any], wanted: str) -> Path | None:
        path = resolve(document, wanted)
        if wanted in self._never_seen:
            self._never_seen.remove(wanted)
            if path is None:
                log.warning("the first row has no field %r", wanted)
        return path


def parse_json(data: bytes) -> object:
    """JSON as Python writes it, with NaN and with whole numbers of any size."""
    try:
        return json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"not UTF-8 text (at byte {error.start})") from None
    except RecursionError:
        raise InputError("nested too deeply") from None
    except ValueError as error:
        raise InputError(f"not valid JSON: {str(error).replace('line 1 column', 'column')[:100]}") from None


def holds_a_vector(document: object) -> bool:
    return any(_vector_fields(document, ()))


def _from_simdjson(value: Any) -> Any:
    if hasattr(value, "as_dict"):
        return value.as_dict()
    return value.as_list() if hasattr(value, "as_list") else value


def _default_id_path(document: dict[str, Any], vector_path: Path | None) -> Path | None:
    """`id` at the top, or else beside the vector, as Debezium's `after.id` is."""
    beside = ".".join((*(vector_path or ())[:-1], DEFAULT_ID))
    return resolve(document, DEFAULT_ID) or resolve(document, beside)


def _needs_a_closer_look(document: Any, at: _Pointers) -> bool:
    """Whether it may be a delete, or has a default id that the last document lacked."""
    holder = document.at_pointer(at.holder) if at.holder else document
    names = list(holder)  # Asking simdjson for a missing key takes ten times as long.
    if DELETED_FLAG in names and is_true(holder[DELETED_FLAG]):
        return True
    if at.has_change_type and is_delete_operation(document["type"]):
        return True
    return not at.id and DEFAULT_ID in map(str.lower, (*names, *document))


def _only_vector_path(document: dict[str, Any]) -> Path:
    found = dict(_vector_fields(document, ()))
    best = max(found.values(), default=0)
    rivals = [path for path, likeness in found.items() if likeness == best]
    if all(len(follow(document, path)) < _MIN_CONVINCING_WIDTH for path in rivals):
        rivals = list(found)  # A box or a colour among the metadata must not win over base64.
    paths = {".".join(path): path for path in rivals}
    return paths[only_vector(list(paths), list(document))]


def _vector_fields(node: object, path: Path) -> Iterator[tuple[Path, int]]:
    if likeness := vector_likeness(node):
        yield path, likeness
    elif isinstance(node, dict) and is_spark_vector(node) and isinstance(node["values"], list):
        is_whole = "size" in node or node.get("indices") is None  # Or it is the sparse half of a hybrid.
        yield (*path, "values"), 2 if is_whole else 1
    elif isinstance(node, dict | list) and len(path) < _SEARCH_DEPTH:
        for key, child in node.items() if isinstance(node, dict) else enumerate(node[:1]):
            if not (key in OLD_ROW_FIELDS and ("op" in node or "type" in node)):
                yield from _vector_fields(child, (*path, str(key)))
