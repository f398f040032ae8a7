"""A file that only grows, and that a checkpoint can cut back."""

import io
import logging
import os
import select
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from streamgmm.connectors.files.extent import ExtentFile
from streamgmm.errors import InputError
from streamgmm.online.storage.file import sync_folder
from streamgmm.pipeline.protocols import Position

log = logging.getLogger("streamgmm")

_WITNESS_BYTES = 4096


class AppendFile:
    """Opened at a position, it drops what it wrote after it, so that after a crash each line is there once.

    It overwrites no other content unless told to, and notes in the `state` folder which content is its
    own. Standard output (`None` or `-`), a pipe or a device cannot be cut back, and is simply written to.
    """

    def __init__(self, path: Path | None, *, overwrite: bool = False, state: Path | None = None) -> None:
        self._path = None if path == Path("-") else path
        self._overwrite, self._state = overwrite, state
        self._file: io.FileIO | None = None
        self._extent: ExtentFile | None = None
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
        lock_output(file, path)
        if self._state:
            name = (position or {}).get("extent") or f"output-{zlib.crc32(bytes(path.resolve())):08x}"
            self._extent = ExtentFile(self._state / name)
        self.length = self._length_to_keep(path, position or {})
        self._witness = _bytes_before(path, self.length)
        file.truncate(self.length)
        sync_folder(path.parent)
        self._record_extent()

    def write(self, data: bytes) -> None:
        self._record_extent(pending=len(data))
        with naming(self._path):
            _write_all(self._file or _standard_output(), data)
        self.length += len(data)
        self._witness = (self._witness + data[-_WITNESS_BYTES:])[-_WITNESS_BYTES:]
        self._record_extent()

    def snapshot(self) -> Position:
        if not (self._file and self._path and self._is_regular):
            return {}
        with naming(self._path):
            os.fsync(self._file.fileno())
        return {
            "path": str(self._path.resolve()),
            "length": self.length,
            "checksum": zlib.crc32(self._witness),
            "extent": self._extent and self._extent.path.name,
        }

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        if self._extent is not None:
            self._extent.close()

    def _length_to_keep(self, path: Path, position: Position) -> int:
        length: int = position.get("length", 0)
        size, is_same_path = path.stat().st_size, position.get("path") == str(path.resolve())
        if _holds(path, length, position["checksum"]) if length else is_same_path:
            if size > length and not (self._overwrite or self._wrote_the_rest(path, position)):
                raise InputError(
                    f"{path} has lines at its end that this state did not write; "
                    "choose another name, so that the state has a file of its own"
                )
            return length
        if size and not self._overwrite:
            raise not_ours(path)
        if length:
            log.info("%s starts empty; earlier lines went to %s", path, position["path"])
        return 0

    def _wrote_the_rest(self, path: Path, position: Position) -> bool:
        """Where no extent was kept, as by release 0.1.0, or a power cut lost it, the position is trusted."""
        if not (self._extent and position.get("extent")):
            return True
        if (extent := self._extent.read()) is None:
            return False
        ends_there = path.stat().st_size <= extent.length + extent.pending
        return not extent.is_reliable or (ends_there and _holds(path, extent.length, extent.checksum))

    def _record_extent(self, pending: int = 0) -> None:
        if self._extent is not None:
            with naming(self._extent.path):
                self._extent.record(self.length, zlib.crc32(self._witness), pending)


def lock_output(file: IO[bytes], path: Path) -> None:
    """Keep other runs out until `file` is closed, where the system has such locks."""
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another run is writing {path}; choose another name") from None
    except OSError as error:  # Some network file systems have none.
        log.debug("cannot lock %s: %s", path, error)


def not_ours(path: Path) -> InputError:
    return InputError(f"{path} already holds other content; choose another name, or give --overwrite")


def refuse_protected(output: Path, protected: Iterable[Path]) -> None:
    """No option lets an output replace what the command reads, under any of its names."""
    if output.is_file() and any(path.exists() and output.samefile(path) for path in protected):
        raise InputError(
            f"{output} is read by this command, so it cannot also be written; choose another name"
        )


@contextmanager
def naming(path: Path | None) -> Iterator[None]:
    """A full disk is reported without the name of the file; add it."""
    try:
        yield
    except OSError as error:
        if path is None or error.errno is None or error.filename:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from None


def _standard_output() -> IO[bytes]:
    """Without its buffer, which gives up on a full pipe that does not block."""
    sys.stdout.flush()
    return getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)


def _write_all(file: IO[bytes], data: bytes) -> None:
    """A signal can cut a write short, and a full pipe that does not block takes nothing."""
    rest = memoryview(data)
    while rest:
        if written := file.write(rest):
            rest = rest[written:]
        else:
            select.select([], [file], [])


def _bytes_before(path: Path, length: int) -> bytes:
    with path.open("rb") as file:
        return file.read(length - file.seek(max(0, length - _WITNESS_BYTES)))


def _holds(path: Path, length: int, checksum: int) -> bool:
    return length <= path.stat().st_size and zlib.crc32(_bytes_before(path, length)) == checksum


def _names_a_descriptor(path: Path) -> bool:
    return str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
