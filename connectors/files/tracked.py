"""How far one file has been read, in a form that tells that file from any other.

A file is known by its rows, not by its name or its bytes. So it can grow, be moved, be compressed or be
exported again with more rows, and still be resumed; and a file with other rows never is.
"""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamgmm.connectors.codecs.fields import Fields
from streamgmm.connectors.codecs.rows import Rows
from streamgmm.connectors.files.cursor import Cursor
from streamgmm.connectors.files.part import DamagedFile

_WITNESS_ROWS = 32


class Witness(NamedTuple):
    """The checksum of some rows that were read."""

    start: int
    n_rows: int
    checksum: int


@dataclass(frozen=True)
class Mark:
    path: str
    rows: int = 0
    witnesses: tuple[Witness, ...] = ()
    """Of the first rows and of the latest."""
    inode: int = 0
    exhausted_at: str | None = None
    """The file's size and time when it was last read to its end, to spare opening it again."""
    rotated_from: str | None = None
    """The input that it was, for a file that no input names any more."""


class TrackedFile:
    def __init__(self, mark: Mark, fields: Fields, follow: bool) -> None:
        self.mark = mark
        self._fields, self._follow = fields, follow
        self._cursor: Cursor | None = None
        self._opened_at: str | None = None
        self.row = mark.rows

    @property
    def path(self) -> Path:
        return Path(self.mark.path)

    @property
    def is_open(self) -> bool:
        return self._cursor is not None

    def is_exhausted(self) -> bool:
        return self.mark.exhausted_at is not None and self.mark.exhausted_at == self._stamp()

    def is_in_place(self) -> bool:
        """Whether the path still holds the rows that were read. May open the file."""
        if self._cursor is not None:
            if inode_of(self.path) == self.mark.inode:
                return True
            self.close()
        return self.is_exhausted() or self.open()

    def open(self) -> bool:
        """Go to the first unread row, unless the file is gone or its rows are not those that were read."""
        self._opened_at, inode = self._stamp(), inode_of(self.path)
        if inode is None:
            return False
        cursor = Cursor(self.path, self._fields, follow=self._follow, format_name=self.mark.rotated_from)
        try:
            for start, n_rows, checksum in self.mark.witnesses:
                cursor.skip_to(start)
                if cursor.row != start or _checksum(cursor.take(n_rows)) != checksum:
                    return False
            cursor.skip_to(self.mark.rows)
            if cursor.row != self.mark.rows:
                return False
            self._cursor, self.mark, self.row = cursor, replace(self.mark, inode=inode), cursor.row
            return True
        finally:
            if self._cursor is not cursor:
                cursor.close()

    def take(self, n_rows: int) -> Rows:
        if self._cursor is None and not self.open():
            self._opened_at = None  # That is another file's stamp, under which this one must not rest.
            raise DamagedFile(f"{self.path} was removed or replaced while it was being read")
        assert self._cursor is not None
        cursor = self._cursor
        rows = cursor.take(n_rows)
        self.row = cursor.row
        if rows:
            # A half-written last line gets its error record, and is read again once it is whole.
            is_cut = cursor.at_unterminated_end and len(rows) - 1 in rows.errors
            self._remember(rows[:-1] if is_cut else rows)
        if len(rows) < n_rows:
            self.rest()
        if cursor.ended:
            self.close()
        return rows

    def rest(self) -> None:
        """Leave the file alone until it changes."""
        self.mark = replace(self.mark, exhausted_at=self._opened_at)

    def close(self) -> None:
        if self._cursor is not None:
            self._cursor.close()
        self._cursor = None

    def _remember(self, rows: Rows) -> None:
        start, witnesses = self.mark.rows, self.mark.witnesses
        if rows and not witnesses:
            first = rows[:_WITNESS_ROWS]
            witnesses = (Witness(0, len(first), _checksum(first)),)
        if rows and (latest := rows[max(len(rows) - _WITNESS_ROWS, witnesses[0].n_rows - start, 0) :]):
            witnesses = (
                witnesses[0],
                Witness(start + len(rows) - len(latest), len(latest), _checksum(latest)),
            )
        self.mark = replace(self.mark, rows=start + len(rows), witnesses=witnesses, exhausted_at=None)

    def _stamp(self) -> str | None:
        """Following leaves an unterminated last line unread, so it exhausts a file only for following."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{self._follow:d}"


def inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


def _checksum(rows: Rows) -> int:
    """Leaves out each vector's last value: a writer may have been half-way through its digits."""
    checksum = len(rows)
    with np.errstate(over="ignore", invalid="ignore"):
        for vector in rows.vectors:
            checksum = zlib.crc32(vector[: max(1, len(vector) - 1)].astype("<f4").data, checksum)
    return checksum
