"""Records as Parquet."""

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from streamgmm.connectors.files.kept_types import KeptTypes
from streamgmm.connectors.files.output import lock_output, naming, not_ours
from streamgmm.connectors.files.record_table import output_columns, record_schema, record_table
from streamgmm.errors import InputError
from streamgmm.online.storage.file import sync_folder
from streamgmm.pipeline.batch import Batch
from streamgmm.pipeline.protocols import Position
from streamgmm.results import Result

_OWNER = b"streamgmm.output"
_ROWS_PER_GROUP = 1 << 18


class ParquetSink:
    """Parquet cannot be appended to. Records gather in a journal beside it, and `close` converts that.

    The ids are int64 if all of them are, and otherwise text.
    """

    def __init__(self, path: Path, kept: Sequence[str], types: KeptTypes, *, overwrite: bool = False) -> None:
        self._path, self._kept, self._types, self._overwrite = path, kept, types, overwrite
        self._journal = path.with_name(f".{path.name}.journal")
        self._draft = path.with_name(f".{path.name}.draft")
        self._file: IO[bytes] | None = None
        self._owner, self._rows, self._integer_ids = uuid.uuid4().hex, 0, True
        self._confirmed = False

    def open(self, position: Position | None) -> None:
        if self._path.exists() and not self._path.is_file():
            raise InputError(f"{self._path} is not a regular file, which Parquet needs")
        owner = (position or {}).get("owner")
        own_output, own_journal = (owner and owner == _owner_of(path) for path in (self._path, self._journal))
        if not (own_output or self._overwrite) and self._path.exists() and self._path.stat().st_size:
            raise not_ours(self._path)
        if self._journal.exists():
            with self._journal.open("ab") as journal:
                lock_output(journal, self._path)
            if not (own_journal or self._overwrite) and _holds_records(self._journal):
                raise InputError(
                    f"{self._journal} holds the records of another run that did not finish; "
                    "choose another name, or give --overwrite"
                )
        position = position if own_journal or own_output else None
        self._schema = record_schema(output_columns(self._path, self._kept, position))
        earlier: Iterable[pa.RecordBatch] = ()
        if position:
            earlier = _first_rows(self._journal if own_journal else self._path, position["rows"])
            self._owner, self._rows = position["owner"], position["rows"]
            self._integer_ids = position["integer_ids"]
            self._types.restore(position.get("types", {}))
        self._start_journal(earlier)

    def write(self, batch: Batch, result: Result) -> None:
        assert self._file is not None
        with naming(self._path):
            self._file.write(record_table(batch, result, self._schema).serialize())
        self._rows += len(batch)
        self._integer_ids &= all(type(value) is int and -(2**63) <= value < 2**63 for value in batch.ids)
        self._types.add(batch.fields.kept)

    def snapshot(self) -> Position:
        assert self._file is not None
        with naming(self._path):
            self._file.flush()
            os.fsync(self._file.fileno())
        self._confirmed = True
        layout = {"columns": self._schema.names, "types": self._types.to_json()}
        return {"owner": self._owner, "rows": self._rows, "integer_ids": self._integer_ids, **layout}

    def close(self) -> None:
        if self._file is None:
            return
        file, self._file = self._file, None
        with naming(self._path), file:  # Its lock lasts until the output is whole.
            file.flush()
            if self._rows or self._confirmed:  # A run that failed at its start leaves nothing in the way.
                self._convert_journal()
        self._journal.unlink()

    def _convert_journal(self) -> None:
        types = self._types.chosen() | {"id": pa.int64() if self._integer_ids else pa.string()}
        columns = {column.name: types.get(column.name, column.type) for column in self._schema}
        schema = pa.schema(columns, {_OWNER: self._owner})
        with self._replacing(self._path) as draft, pq.ParquetWriter(draft, schema) as writer:
            for group in _groups(_first_rows(self._journal, self._rows)):
                writer.write_table(group.cast(schema))

    def _start_journal(self, earlier: Iterable[pa.RecordBatch]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with naming(self._path), self._replacing(self._journal) as draft:
            draft.write(self._schema.with_metadata({_OWNER: self._owner}).serialize())
            for records in earlier:
                draft.write(records.cast(self._schema).serialize())
        self._file = self._journal.open("ab")
        lock_output(self._file, self._path)

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[IO[bytes]]:
        """A draft that becomes `path` once it is whole, and closed: Windows renames no open file."""
        with self._draft.open("wb") as draft:
            yield draft
            draft.flush()
            os.fsync(draft.fileno())
        self._draft.replace(path)
        sync_folder(path.parent)


def _owner_of(path: Path) -> str | None:
    with suppress(OSError, pa.ArrowException), pa.OSFile(str(path)) as file:
        schema = pa.ipc.open_stream(file).schema if path.suffix == ".journal" else pq.read_schema(file)
        return bytes((schema.metadata or {}).get(_OWNER, b"")).decode()
    return None


def _holds_records(journal: Path) -> bool:
    with suppress(OSError, pa.ArrowException), pa.OSFile(str(journal)) as file:
        return any(map(len, pa.ipc.open_stream(file)))
    return False


def _first_rows(path: Path, n_rows: int) -> Iterator[pa.RecordBatch]:
    """Reads no further, so whatever a crash left at the end of a journal does no harm."""
    with pa.OSFile(str(path)) as file:
        is_journal = path.suffix == ".journal"
        batches = iter(pa.ipc.open_stream(file) if is_journal else pq.ParquetFile(file).iter_batches())
        while n_rows > 0:
            if (records := next(batches, None)) is None:
                raise InputError(f"{path} lacks {n_rows:,} of the records that were written to it")
            yield records.slice(0, n_rows)
            n_rows -= len(records)


def _groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    group, n_rows = [], 0
    for records in batches:
        group.append(records)
        n_rows += len(records)
        if n_rows >= _ROWS_PER_GROUP or len(group) >= 4096:
            yield pa.Table.from_batches(group)
            group, n_rows = [], 0
    if group:
        yield pa.Table.from_batches(group)
