"""Lines of delimited text to records, and a record to cells."""

import csv
import re

from streamgmm.connectors.codecs.rows import MAX_ROW_BYTES
from streamgmm.errors import InputError


class RecordJoiner:
    """Joins the lines of a quoted cell into one record, and drops the rows that are empty.

    A quote that is never closed, as in a line that was cut short, costs no row but its own.
    """

    def __init__(self, separator: str) -> None:
        mark = re.escape(separator.encode())
        self._quotes = separator != " "
        self._opens_quote = re.compile(rb'(?:^|%b)"[^"]*(?:""[^"]*)*\Z' % mark).search
        self._continues_quote = re.compile(rb'[^"]*+(?:""[^"]*+)*+(?:\Z|"\s*(?:%b|\Z))' % mark).match
        self._is_empty = re.compile(rb'(?:[\s%b]|"")*+\Z' % mark).match
        self._open: list[bytes] = []
        self._open_bytes = 0

    def join(self, lines: list[bytes]) -> list[bytes]:
        records = []
        for line in lines:
            odd = self._quotes and b'"' in line and line.count(b'"') % 2
            if self._open and (self._open_bytes > MAX_ROW_BYTES or not self._continues_quote(line)):
                records += self.finish()
            if self._open and odd:
                records.append(b"".join([*self._open, line]))
                self._open, self._open_bytes = [], 0
            elif self._open or (odd and self._opens_quote(line)):
                self._open.append(line)
                self._open_bytes += len(line)
            elif not self._is_empty(line):
                records.append(line)
        return records

    def finish(self) -> list[bytes]:
        """Give up on a quote that is still open: each of its lines is a record."""
        records = [line for line in self._open if not self._is_empty(line)]
        self._open, self._open_bytes = [], 0
        return records


def split_cells(record: bytes, separator: str) -> list[str]:
    if len(record) > MAX_ROW_BYTES:
        raise InputError(f"longer than the limit of {MAX_ROW_BYTES >> 20} MiB")
    text = record.decode(errors="backslashreplace").rstrip("\r\n")
    if separator == " " or '"' not in text:
        return [cell.strip() for cell in text.split(None if separator == " " else separator)]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        raise InputError("its quotes do not match") from None
