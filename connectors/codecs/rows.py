"""Rows as they were read, before they are held to one width and become a batch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import length_hint
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamgmm.connectors.codecs.changes import DELETED
from streamgmm.connectors.codecs.encodings import SAMPLE_ROWS, why_not_float32, why_packed_bits
from streamgmm.connectors.codecs.extras import Extras, from_rows, kept_sizes
from streamgmm.connectors.codecs.fields import ALL_OTHERS, FieldNames
from streamgmm.connectors.codecs.vectors import Vector
from streamgmm.errors import InputError, wrong_width
from streamgmm.fields import NO_FIELDS, Fields, join_columns
from streamgmm.limits import MAX_ID_BYTES, MAX_KEPT_BYTES
from streamgmm.options import MAX_FEATURES
from streamgmm.pipeline.batch import Batch
from streamgmm.plain import to_text
from streamgmm.results import RowId

MAX_ROW_BYTES = 16 << 20
NO_VECTOR: Vector = np.empty(0)
_MAX_CAUSE_CHARS = 1000
_CUT_ID_CHARS = 64

Row = tuple[Vector | str, RowId | None, str | None, Extras | None]
"""The vector, or the cause why there is none; the id; the text; the extra fields."""

T = TypeVar("T")


@dataclass(frozen=True)
class Rows:
    """A matrix, or vectors of any widths, of which those that `errors` names are empty.

    Deletes among change events keep their places here, so that positions count a file's records.
    """

    vectors: NDArray[Any] | Sequence[Vector]
    ids: Sequence[RowId | None] | None = None
    texts: Sequence[str | None] | None = None
    errors: dict[int, str] = field(default_factory=dict)
    payloads: Sequence[bytes | None] | None = None
    from_bytes: bool = False
    """Whether the vectors were bytes or base64, which were taken for float32 unseen."""
    fields: Fields = NO_FIELDS

    @classmethod
    def decode(cls, values: Sequence[T], decode_row: Callable[[T], Row], names: FieldNames) -> "Rows":
        """Rows from `decode_row` of each value. A value that it refuses becomes a bad row."""
        vectors, texts, extras, errors = [], [], [], {}
        ids: list[RowId | None] = []
        for value in values:
            try:
                vector, row_id, text, others = decode_row(value)
            except InputError as error:
                vector, row_id, text, others = str(error), None, None, None
            if isinstance(vector, str):
                errors[len(ids)], vector = vector[:_MAX_CAUSE_CHARS], NO_VECTOR
            vectors.append(vector)
            ids.append(row_id)
            texts.append(text)
            extras.append(others)
        payloads: Any = values if values and isinstance(values[0], bytes) else None
        first = next(filter(len, vectors), NO_VECTOR)  # Numbers that were spelled out are float64.
        from_bytes, fields = first.dtype == np.float32, from_rows(names, extras)
        return cls(vectors, ids, texts if any(texts) else None, errors, payloads, from_bytes, fields)

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        blocks, lengths = [part.vectors for part in parts], list(map(len, parts))
        widths = {block.shape[1] if isinstance(block, np.ndarray) else None for block in blocks}
        starts = np.cumsum([0, *lengths]).tolist()
        return cls(
            np.concatenate(blocks) if len(widths) == 1 and None not in widths else list(chain(*blocks)),
            join_columns([part.ids for part in parts], lengths),
            join_columns([part.texts for part in parts], lengths),
            {starts[i] + row: cause for i, part in enumerate(parts) for row, cause in part.errors.items()},
            join_columns([part.payloads for part in parts], lengths),
            any(part.from_bytes for part in parts),
            Fields.join([part.fields for part in parts], lengths),
        )

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, span: slice) -> "Rows":
        start, stop, _ = span.indices(len(self))
        return Rows(
            self.vectors[span],
            self.ids and self.ids[span],
            self.texts and self.texts[span],
            {row - start: cause for row, cause in self.errors.items() if start <= row < stop},
            self.payloads and self.payloads[span],
            self.from_bytes,
            self.fields.take(span),
        )

    def compacted(self) -> "Rows":
        """A float32 matrix without the payloads if no row is out of line, which takes far less memory."""
        if self.errors or len(set(map(len, self.vectors))) != 1:
            return self
        matrix, _ = _stack(self.vectors, len(self.vectors[0]))
        return replace(self, vectors=matrix, payloads=None) if np.isfinite(matrix).all() else self

    def sizes(self) -> NDArray[np.int64]:
        """The bytes that each row takes in a batch, or about so many."""
        if isinstance(self.vectors, np.ndarray):
            sizes = np.full(len(self), 4 * self.vectors.shape[1])
        else:
            sizes = 4 * np.fromiter(map(len, self.vectors), np.int64, len(self))
        texts = [text if not text or text.isascii() else text.encode() for text in self.texts or ()]
        for column in filter(None, (self.ids, texts, self.payloads)):
            sizes += np.fromiter(map(length_hint, column), np.int64, len(self))
        return sizes + np.array(kept_sizes(self.fields), np.int64) if self.fields.kept else sizes

    def usual_width(self) -> int | None:
        """The commonest width that a model could have, unless the rows of that width are no vectors."""
        groups = [
            rows for width, rows in self._by_width(range(len(self))).items() if 0 < width <= MAX_FEATURES
        ]
        rows = max(groups, key=len, default=None)
        return len(self.vectors[rows[0]]) if rows and not self._other_encoding(rows) else None

    def to_batch(self, width: int | None, default_ids: Sequence[RowId], owner: str = "the model") -> Batch:
        """A float32 batch in which every row that is not `width` finite numbers is marked as bad.

        It still holds the deletes, for `without_deletes` to drop once all else is attached.
        """
        matrix, misfits = _stack(self.vectors, width)
        causes, other_widths = self._explain_misfits(misfits, width, owner)
        errors = causes | self.errors
        if not (finite := np.isfinite(matrix)).all():
            for row in np.flatnonzero(~finite.all(axis=1)).tolist():
                kind = "NaN" if np.isnan(matrix[row]).any() else "a value that is infinite in float32"
                errors.setdefault(row, f"the vector holds {kind}")
        ids: Any = self.ids or default_ids
        if self.ids and None in self.ids:
            ids = [default if own is None else own for own, default in zip(ids, default_ids, strict=True)]
        if long_ids := _long_ids(ids):
            ids = [f"{each[:_CUT_ID_CHARS]}..." if row in long_ids else each for row, each in enumerate(ids)]
        fields, long_kept = _without_long_kept(self.fields)
        if too_long := long_kept | long_ids:
            errors |= {row: cause for row, cause in too_long.items() if errors.get(row) != DELETED}
            other_widths = {row: vector for row, vector in other_widths.items() if row not in too_long}
        matrix[list(errors)] = np.nan
        payloads = {row: data for row in errors if self.payloads and (data := self.payloads[row]) is not None}
        errors = dict(sorted(errors.items()))
        return Batch(matrix, ids, errors, self.texts, None, None, payloads, other_widths, fields)

    def _by_width(self, rows: Iterable[int]) -> dict[int, list[int]]:
        groups = defaultdict(list)
        for row in rows:
            groups[len(self.vectors[row])].append(row)
        return groups

    def _explain_misfits(
        self, misfits: list[int], width: int | None, owner: str
    ) -> tuple[dict[int, str], dict[int, Vector]]:
        """Each one's cause, and the vectors of those that would be good rows for another model."""
        causes: dict[int, str] = {}
        vectors: dict[int, Vector] = {}
        for n_values, rows in self._by_width(misfits).items():
            cause = wrong_width(n_values, width, owner) if width else f"{n_values:,} values, unlike most rows"
            if n_values == 0:
                cause = "the vector is empty"
            elif n_values > MAX_FEATURES:
                cause = f"{n_values:,} values, but the limit is {MAX_FEATURES:,}"
            elif encoding := self._other_encoding(rows):
                cause = f"{cause}: {encoding}" if width else encoding
            else:
                matrix, _ = _stack([self.vectors[row] for row in rows], n_values)
                vectors |= {row: x for row, x in zip(rows, matrix, strict=True) if np.isfinite(x).all()}
            causes |= dict.fromkeys(rows, cause)
        return causes, vectors

    def _other_encoding(self, rows: list[int]) -> str | None:
        """Why these rows, which have one width, are not the vectors that they seem."""
        spread = rows[:: -(-len(rows) // SAMPLE_ROWS)]
        sample, _ = _stack([self.vectors[row] for row in spread], len(self.vectors[rows[0]]))
        return why_not_float32(sample) if self.from_bytes else why_packed_bits(sample)


def without_deletes(batch: Batch) -> Batch:
    if DELETED not in batch.errors.values():
        return batch
    kept = [row for row in range(len(batch)) if batch.errors.get(row) != DELETED]

    def column(values: Sequence[T] | None) -> list[T] | None:
        return None if values is None else [values[row] for row in kept]

    def by_row(values: dict[int, T]) -> dict[int, T]:
        return {place: values[row] for place, row in enumerate(kept) if row in values}

    return Batch(
        batch.vectors[kept],
        [batch.ids[row] for row in kept],
        by_row(batch.errors),
        column(batch.texts),
        column(batch.sources),
        column(batch.keys),
        by_row(batch.payloads),
        by_row(batch.other_widths),
        batch.fields.take(kept),
    )


def to_id(value: object) -> RowId | None:
    """Text and numbers stay as they are; anything else becomes text."""
    if type(value) is int:
        return value
    if isinstance(value, float):
        return value if np.isfinite(value) else None
    return to_text(value)


def to_ids(values: Iterable[object]) -> list[RowId | None]:
    return [value if type(value) is str or type(value) is int else to_id(value) for value in values]


@np.errstate(over="ignore", invalid="ignore")
def _stack(
    vectors: NDArray[Any] | Sequence[Vector], width: int | None
) -> tuple[NDArray[np.float32], list[int]]:
    """A writable matrix, and the rows that are missing from it because they are not `width` wide."""
    if isinstance(vectors, np.ndarray) and vectors.shape[1] == width:
        return np.require(vectors, np.float32, ("C", "W", "A", "E")), []
    misfits = [row for row, n_values in enumerate(map(len, vectors)) if n_values != width]
    if not width or not len(vectors):
        return np.empty((len(vectors), width or 0), np.float32), misfits
    if misfits:
        blank = np.zeros(width, np.float32)
        vectors = [vector if len(vector) == width else blank for vector in vectors]
    return np.concatenate(vectors, dtype=np.float32).reshape(-1, width), misfits


def _long_ids(ids: Sequence[RowId]) -> dict[int, str]:
    """The cause for each id that is past the limit. A character is at most 4 bytes."""
    if isinstance(ids, range) or 4 * max(map(length_hint, ids), default=0) <= MAX_ID_BYTES:
        return {}
    sizes = (len(str(each).encode(errors="replace")) for each in ids)
    return {
        row: f"the id has {size:,} bytes, but the limit is {MAX_ID_BYTES:,}"
        for row, size in enumerate(sizes)
        if size > MAX_ID_BYTES
    }


def _without_long_kept(fields: Fields) -> tuple[Fields, dict[int, str]]:
    """With nulls for the rows whose kept fields are past the limit, and the cause for each of those."""
    sizes = [] if ALL_OTHERS in fields.kept else kept_sizes(fields)
    if max(sizes, default=0) <= MAX_KEPT_BYTES:
        return fields, {}
    causes = {
        row: f"the kept fields have {size:,} bytes, but the limit is {MAX_KEPT_BYTES:,}"
        for row, size in enumerate(sizes)
        if size > MAX_KEPT_BYTES
    }
    kept = {
        name: [None if row in causes else value for row, value in enumerate(column)]
        for name, column in fields.kept.items()
    }
    return replace(fields, kept=kept), causes
