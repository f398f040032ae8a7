"""A file that only grows, and that a checkpoint can cut back."""

import io
import logging
import os
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from streamgmm.errors import InputError
from streamgmm.pipeline.protocols import Position

log = logging.getLogger("streamgmm")

_WITNESS_BYTES = 4096


class AppendFile:
    """Opened at a position, it drops what came after it, so that after a crash each line is there once.

    It overwrites no other content unless told to. Standard output (`None` or `-`), a pipe or a device
    cannot be cut back, and is simply written to.
    """

    def __init__(self, path: Path | None, *, overwrite: bool = False) -> None:
        self._path = None if path == Path("-") else path
        self._overwrite = overwrite
        self._file: io.FileIO | None = None
        self._is_regular = False
        self._witness = b""
        self.length = 0

    def open(self, position: Position | None) -> None:
        if (path := self._path) is None:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = file = path.open("ab", buffering=0)
        # /dev/stdout may be a regular file that the shell opened, and is the shell's to cut.
        self._is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode) and not _names_a_descriptor(path)
        if not self._is_regular:
            return
        if position and self._resumes(path, position):
            self.length = position["length"]
        elif path.stat().st_size and not self._overwrite:
            raise not_ours(path)
        elif position and position.get("length"):
            log.info("%s starts empty; earlier lines went to %s", path, position.get("path"))
        file.truncate(self.length)
        sync_folder(path.parent)

    def write(self, data: bytes) -> None:
        if self._file is None:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        else:
            rest = memoryview(data)
            with naming(self._path):
                while rest:
                    rest = rest[self._file.write(rest) :]
        self.length += len(data)
        self._witness = (self._witness + data[-_WITNESS_BYTES:])[-_WITNESS_BYTES:]

    def snapshot(self) -> Position:
        if not (self._file and self._path and self._is_regular):
            return {}
        with naming(self._path):
            os.fsync(self._file.fileno())
        return {
            "path": str(self._path.resolve()),
            "length": self.length,
            "checksum": zlib.crc32(self._witness),
        }

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _resumes(self, path: Path, position: Position) -> bool:
        length = position.get("length")
        if not length:
            return length == 0 and position["path"] == str(path.resolve())
        with path.open("rb") as file:
            start = file.seek(max(0, length - _WITNESS_BYTES))
            witness = file.read(length - start)
        if len(witness) != length - start or zlib.crc32(witness) != position["checksum"]:
            return False
        self._witness = witness
        return True


def not_ours(path: Path) -> InputError:
    return InputError(f"{path} already holds other content; choose another name, or give --overwrite")


def refuse_protected(output: Path, protected: Iterable[Path]) -> None:
    """No option lets an output replace what the command reads, under any of its names."""
    if output.is_file() and any(path.exists() and output.samefile(path) for path in protected):
        raise InputError(
            f"{output} is read by this command, so it cannot also be written; choose another name"
        )


def sync_folder(folder: Path) -> None:
    """Make a new or renamed file's name as durable as its content."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def naming(path: Path | None) -> Iterator[None]:
    """A full disk is reported without the name of the file; add it."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from None


def _names_a_descriptor(path: Path) -> bool:
    return str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
