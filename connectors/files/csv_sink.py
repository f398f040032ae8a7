"""Records as CSV or TSV."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamgmm.connectors.files.record_table import output_columns, record_schema, record_table
from streamgmm.connectors.files.sinks import LineSink
from streamgmm.pipeline.batch import Batch
from streamgmm.pipeline.protocols import Position
from streamgmm.results import Result

_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_PLAIN_NUMBER = r"^-\d+(\.\d+)?([eE][-+]?\d+)?$"


class CsvSink(LineSink):
    """Quotes all text, and puts an apostrophe before any that a spreadsheet would run as a formula."""

    def __init__(
        self, path: Path, separator: str, kept: Sequence[str], *, overwrite: bool, state: Path | None
    ) -> None:
        super().__init__(path, self._lines, overwrite=overwrite, state=state)
        self._path, self._separator, self._kept = path, separator, kept

    def open(self, position: Position | None) -> None:
        super().open(position)
        resumed = position if self._file.length else None
        self._schema = record_schema(output_columns(self._path, self._kept, resumed))

    def snapshot(self) -> Position:
        position = super().snapshot()
        return position and position | {"columns": self._schema.names}

    def _lines(self, batch: Batch, result: Result) -> bytes:
        columns = record_table(batch, result, self._schema).columns
        columns = [_as_text(each) if pa.types.is_string(each.type) else each for each in columns]
        buffer = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter=self._separator)
        pyarrow.csv.write_csv(pa.record_batch(columns, schema=self._schema), buffer, options)
        return (b"" if self._file.length else self._header()) + bytes(buffer.getvalue())

    def _header(self) -> bytes:
        """Arrow would quote every name."""
        line, names = io.StringIO(), _as_text(pa.array(self._schema.names)).to_pylist()
        csv.writer(line, delimiter=self._separator, lineterminator="\n").writerow(names)
        return line.getvalue().encode()


def _as_text(cells: pa.Array) -> pa.Array:
    if cells.null_count == len(cells) or not (risky := pc.match_substring_regex(cells, _FORMULA)).true_count:
        return cells
    risky = pc.and_not(risky, pc.match_substring_regex(cells, _PLAIN_NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", cells, ""), cells)
