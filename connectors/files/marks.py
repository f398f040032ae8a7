"""How far one file has been read, in a form that tells that file from any other.

A file is known by its rows, not by its name or its bytes. So it can grow, be moved, be compressed or be
exported again with more rows, and still be resumed; and a file with other rows never is.
"""

import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from streamgmm.connectors.codecs.rows import Rows

WITNESS_ROWS = 32


class Witness(NamedTuple):
    """The checksums of some rows that were read. Release 0.1.0 took none of their ids."""

    start: int
    n_rows: int
    checksum: int
    id_bytes: int = 0
    id_checksum: int = 0

    @classmethod
    def of(cls, rows: Rows, start: int, unterminated: bool) -> "Witness":
        """In a line that has no end yet, the id may be only the start of the id."""
        ids = _joined_ids(rows)[: -1 if unterminated else None]
        return cls(start, len(rows), vector_checksum(rows), len(ids), zlib.crc32(ids))

    def matches(self, rows: Rows) -> bool:
        same_ids = zlib.crc32(_joined_ids(rows)[: self.id_bytes]) == self.id_checksum
        return same_ids and vector_checksum(rows) == self.checksum


@dataclass(frozen=True)
class Mark:
    path: str
    rows: int = 0
    witnesses: tuple[Witness, ...] = ()
    """Of the first row, of the next few, and of the latest."""
    inode: int = 0
    exhausted_at: str | None = None
    """The file's size and time when it was last read to its end, to spare opening it again."""
    rotated_from: str | None = None
    """The input that it was, for a file that no input names any more."""
    id_field: str | None = None
    missing_since: int | None = None

    def after(self, rows: Rows, unterminated: bool) -> "Mark":
        """With `rows` read as well."""
        witnesses, used = list(self.witnesses), 0

        def witness(start: int, stop: int) -> Witness:
            return Witness.of(rows[start:stop], self.rows + start, unterminated and stop >= len(rows))

        for count in (1, WITNESS_ROWS - 1)[len(witnesses) :]:
            if used < len(rows):
                witnesses.append(witness(used, used + count))
                used += count
        if used < len(rows):
            witnesses[2:] = [witness(max(used, len(rows) - WITNESS_ROWS), len(rows))]
        return replace(self, rows=self.rows + len(rows), witnesses=tuple(witnesses), exhausted_at=None)

    def with_id_field(self, name: str | None) -> "Mark":
        """Taking the ids from another field does not make it another file."""
        if name == self.id_field:
            return self
        return replace(self, id_field=name, witnesses=tuple(Witness(*each[:3]) for each in self.witnesses))


def vector_checksum(rows: Rows) -> int:
    """Leaves out each vector's last value: a writer may have been half-way through its digits."""
    checksum = len(rows)
    with np.errstate(over="ignore", invalid="ignore"):
        for block in [rows.vectors] if isinstance(rows.vectors, np.ndarray) else rows.vectors:
            values = block[..., : max(1, block.shape[-1] - 1)]
            checksum = zlib.crc32(values.astype("<f4").tobytes(), checksum)
    return checksum


def _joined_ids(rows: Rows) -> bytes:
    ids = (each for row, each in enumerate(rows.ids or ()) if each is not None and row not in rows.errors)
    return "".join(f"{each}\n" for each in ids).encode()
