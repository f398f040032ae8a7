"""Parquet and Arrow."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamgmm.connectors.codecs.changes import DELETED
from streamgmm.connectors.codecs.extras import from_columns
from streamgmm.connectors.codecs.fields import DEFAULT_ID, FieldNames, find_name
from streamgmm.connectors.codecs.rows import NO_VECTOR, Row, Rows, to_ids
from streamgmm.connectors.codecs.vectors import to_vector
from streamgmm.connectors.files.columns import Columns, Kind, choose_columns
from streamgmm.connectors.files.part import PART_BYTES, PART_ROWS, Part, Parts, joined_files, rows_per_part
from streamgmm.errors import InputError
from streamgmm.plain import iso_times, to_text

_SAMPLE_ROWS = 64
_MIN_BUFFER_BYTES = 16 << 10
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_ARROW_MAGIC = b"ARROW1"


def read_parquet(path: Path, fields: FieldNames) -> Parts:
    """Holds a page of each column that is used, however large the row groups are."""
    with pa.OSFile(str(path)) as stream:
        metadata = pq.read_metadata(stream)
        # A footer describes only its own file, so a seam would lie within the bytes that it leaves over.
        _refuse_seam(path, b"PAR1PAR1", 0, stream.size() - metadata.serialized_size - _data_end(metadata))
        if not metadata.num_rows:
            return
        buffer_size = max(_MIN_BUFFER_BYTES, PART_BYTES // metadata.num_columns)
        file = pq.ParquetFile(stream, metadata=metadata, buffer_size=buffer_size, pre_buffer=False)
        sample = pa.table(next(file.iter_batches(_SAMPLE_ROWS, use_threads=False)))
        columns = _choose(sample, fields)
        roots = _roots(columns, sample)
        step = _rows_per_part(sample.select(roots), columns)
        del sample

        def read(group: int) -> Iterator[Rows]:
            batches = file.iter_batches(step, [group], roots, use_threads=False)
            return (table_rows(table, columns) for table in _gathered(batches))

        for group in range(metadata.num_row_groups):
            yield Part(metadata.row_group(group).num_rows, partial(read, group))


def read_arrow(path: Path, fields: FieldNames) -> Parts:
    """The file format (Feather 2), or streams one after another (Hugging Face saves a dataset as one)."""
    with pa.memory_map(str(path)) as stream:
        if stream.read_at(len(_ARROW_MAGIC), 0) == _ARROW_MAGIC:
            _refuse_seam(path, 2 * _ARROW_MAGIC, _first_footer(stream), stream.size())
            file = pa.ipc.open_file(stream)
            yield from _batch_parts(map(file.get_batch, range(file.num_record_batches)), fields)
        else:
            stream.seek(0)
            while stream.tell() < stream.size():
                yield from _batch_parts(pa.ipc.open_stream(stream), fields)


def declared_types(paths: Iterable[Path], wanted: Iterable[str]) -> dict[str, pa.DataType]:
    """Of the wanted columns that the first Parquet or Arrow file among `paths` has."""
    for path in filter(Path.is_file, paths):
        with suppress(pa.ArrowException, OSError), pa.OSFile(str(path)) as file:
            is_arrow = file.read_at(len(_ARROW_MAGIC), 0) == _ARROW_MAGIC
            schema = pa.ipc.open_file(file).schema if is_arrow else pq.read_schema(file)
            schema = _flatten(schema.empty_table()).schema
            return {name: schema.field(own).type for name in wanted if (own := find_name(name, schema.names))}
    return {}


def table_rows(table: pa.Table, columns: Columns) -> Rows:
    extras = {name: _member(table, column) for name, column in columns.extras.items()}
    table = _flatten(table)
    if columns.vector is None:
        rows = Rows(_matrix(table.select(columns.features)))
    else:
        rows = _vectors(_plain(table[columns.vector]))
    changes = table[columns.change].to_pylist() if columns.change else []
    if deletes := {row: DELETED for row, change in enumerate(changes) if columns.is_delete(change)}:
        vectors = [NO_VECTOR if row in deletes else vector for row, vector in enumerate(rows.vectors)]
        rows = replace(rows, vectors=vectors, errors=rows.errors | deletes)
    return replace(
        rows,
        ids=None if columns.id is None else to_ids(table[columns.id].to_pylist()),
        texts=None if columns.text is None else _texts(table[columns.text]),
        fields=from_columns(columns.names, extras, len(table), _to_list),
    )


def _gathered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Batches that were kept short for fear of long texts, joined where that was needless."""
    held, n_bytes, n_rows = [], 0, 0
    for batch in batches:
        held.append(batch)
        n_bytes, n_rows = n_bytes + batch.get_total_buffer_size(), n_rows + len(batch)
        if n_bytes >= PART_BYTES or n_rows >= PART_ROWS:
            yield pa.Table.from_batches(held)
            held, n_bytes, n_rows = [], 0, 0
    if held:
        yield pa.Table.from_batches(held)


def _refuse_seam(path: Path, seam: bytes, start: int, stop: int) -> None:
    """Where files were joined, as by `cat`, the last one's footer would describe the first one's data."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data.find(seam, start, max(start, stop)) >= 0:
            raise joined_files()


def _data_end(metadata: pq.FileMetaData) -> int:
    if not (metadata.num_row_groups and metadata.num_columns):
        return 0
    last = metadata.row_group(metadata.num_row_groups - 1).column(metadata.num_columns - 1)
    return int((last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size)


def _first_footer(file: pa.MemoryMappedFile) -> int:
    """An Arrow file is a stream, whose messages can be stepped over unread, between a mark and a footer."""
    file.seek(8)
    with suppress(pa.ArrowException, OSError):
        for _ in pa.ipc.MessageReader.open_stream(file):
            pass
        return int(file.tell())
    return 0


def _batch_parts(batches: Iterator[pa.RecordBatch], fields: FieldNames) -> Parts:
    columns = None
    for batch in filter(len, batches):
        table = pa.table(batch)
        columns = columns or _choose(table.slice(0, _SAMPLE_ROWS), fields)
        yield Part(len(table), partial(_slices, table.select(_roots(columns, table)), columns))


def _slices(table: pa.Table, columns: Columns) -> Iterator[Rows]:
    table.validate(full=True)  # Offsets in a damaged file could point anywhere.
    step = _rows_per_part(table, columns)
    return (table_rows(table.slice(start, step), columns) for start in range(0, len(table), step))


def _roots(columns: Columns, table: pa.Table) -> list[str]:
    """The columns that hold those that are used."""
    names = set(table.column_names)
    return list(dict.fromkeys(name if name in names else name.partition(".")[0] for name in columns.used))


def _rows_per_part(table: pa.Table, columns: Columns) -> int:
    """In older pyarrow, `nbytes` fails on the views in which polars holds text."""
    has_text = columns.text is not None or bool(columns.names.kept) or columns.names.keep_all
    return rows_per_part(table.get_total_buffer_size() // len(table), has_text)


def _choose(sample: pa.Table, fields: FieldNames) -> Columns:
    sample.validate(full=True)
    index = [
        name for name in (sample.schema.pandas_metadata or {}).get("index_columns", []) if type(name) is str
    ]
    structs, sample = list(_struct_names(sample.schema)), _flatten(sample)
    kinds = dict(zip(sample.column_names, map(_kind, sample.columns), strict=True))
    kinds |= {name: Kind.OTHER for name in index if name in kinds}
    if not fields.id and not find_name(DEFAULT_ID, kinds) and len(index) == 1 and index[0] in kinds:
        is_unnamed_number = index[0].startswith("__") and pa.types.is_integer(sample[index[0]].type)
        fields = fields if is_unnamed_number else replace(fields, id=index[0])
    if fields.embedding and not find_name(fields.embedding, kinds):  # A Spark vector is read as a whole.
        fields = replace(fields, embedding=fields.embedding.removesuffix(".values"))
    columns = choose_columns(kinds, fields, structs)
    shape = getattr(sample[columns.vector].type, "shape", ()) if columns.vector else ()
    if sum(length > 1 for length in shape) > 1:
        raise InputError(f"each row holds several vectors, in a tensor of shape {tuple(shape)}; pool them")
    return columns


def _flatten(table: pa.Table) -> pa.Table:
    """Members of structs become columns with dotted names."""
    while nested := [at for at, kind in enumerate(table.schema.types) if _is_record(kind)]:
        for at in reversed(nested):
            members, table = table.select([at]).flatten(), table.remove_column(at)
            for name, column in zip(members.column_names[::-1], members.columns[::-1], strict=True):
                table = table.add_column(at, name, column)
    return table


def _struct_names(members: Iterable[pa.Field], prefix: str = "") -> Iterator[str]:
    for member in members:
        if _is_record(member.type):
            yield prefix + member.name
            yield from _struct_names(member.type, f"{prefix}{member.name}.")


def _member(table: pa.Table, name: str) -> pa.ChunkedArray:
    """The column, or the member of a struct, that has this dotted name."""
    while table.schema.get_field_index(name) < 0:
        holder = next(each for each in table.column_names if name.startswith(f"{each}."))
        table = table.select([holder]).flatten()
    return table[name]


def _texts(column: pa.ChunkedArray) -> list[str | None]:
    values = column.to_pylist()
    return values if column.type in (pa.string(), pa.large_string()) else list(map(to_text, values))


def _to_list(column: pa.ChunkedArray) -> list[Any]:
    if pa.types.is_timestamp(column.type):
        return iso_times(column.to_numpy(), "Z" if column.type.tz else "")
    if pa.types.is_dictionary(column.type):  # as a pandas category is; decoding each cell alone is slow
        column = column.cast(column.type.value_type)
    values: list[Any] = column.to_pylist()
    return values


def _is_record(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.StructType) and not _is_spark_vector(kind)


def _is_spark_vector(kind: pa.DataType) -> bool:
    names = {member.name for member in kind} if isinstance(kind, pa.StructType) else set()
    return {"indices", "values"} <= names <= {"type", "size", "indices", "values"}


def _plain(column: pa.ChunkedArray) -> pa.Array:
    """Without an extension type, or the struct around Spark's vectors where none of them is sparse."""
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if _is_spark_vector(array.type) and pc.struct_field(array, "indices").null_count == len(array):
        return pc.struct_field(array, "values")
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind))


def _kind(column: pa.ChunkedArray) -> Kind:
    if _is_number(column.type):
        return Kind.NUMBER
    if _is_spark_vector(column.type):  # Without a size, it may be the sparse half of a hybrid.
        return Kind.VECTOR if column.type.get_field_index("size") >= 0 else Kind.MAYBE_VECTOR
    array = _plain(column)
    if isinstance(array.type, _LISTS) and _is_number(array.type.value_type):
        is_unused = array.null_count == len(array) and pa.types.is_integer(array.type.value_type)
        return Kind.OTHER if is_unused else Kind.VECTOR
    if pa.types.is_temporal(array.type):
        return Kind.OTHER
    cells = islice((cell.as_py() for cell in array if cell.is_valid), 9)
    kinds = list(map(Kind.of_cell, cells))
    return max(kinds, key=kinds.count, default=Kind.OTHER)


def _floats(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Nulls become NaN."""
    if not pa.types.is_floating(values.type):
        values = values.cast(pa.float32(), safe=False)
    return np.asarray(values.to_numpy(zero_copy_only=False))


def _matrix(table: pa.Table) -> np.ndarray:
    if len(set(table.schema.types)) > 1 or not pa.types.is_floating(table.schema.types[0]):
        table = table.cast(pa.schema([(name, pa.float32()) for name in table.column_names]), safe=False)
    return np.asarray(table.combine_chunks().to_batches()[0].to_tensor(null_to_nan=True))


def _vector_row(cell: object) -> Row:
    return to_vector(cell), None, None, None


def _vectors(cells: pa.Array) -> Rows:
    if not (isinstance(cells.type, _LISTS) and _is_number(cells.type.value_type)):
        return Rows.decode(cells.to_pylist(), _vector_row, FieldNames()).compacted()
    values = _floats(cells.flatten())
    lengths = pc.list_value_length(cells)
    widths = (lengths.fill_null(0) if cells.null_count else lengths).to_numpy()
    if not cells.null_count and (widths == widths[0]).all():
        return Rows(values.reshape(len(cells), widths[0]))
    nulls = np.flatnonzero(cells.is_null().to_numpy(zero_copy_only=False)).tolist()
    return Rows(np.split(values, np.cumsum(widths)[:-1]), errors=dict.fromkeys(nulls, "the vector is null"))
