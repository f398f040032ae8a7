"""INPUT arguments to the files that they name."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from streamgmm.connectors.files.formats import SUFFIXES, format_suffix
from streamgmm.errors import InputError
from streamgmm.online.storage import is_model

STDIN = Path("-")

_NOT_DATA = re.compile(
    r"[._].*|(readme|license)\.txt"
    r"|(dataset_info|dataset_dict|state)\.json|cache-[0-9a-f]{16}\w*\.arrow",  # Hugging Face's own files
    re.IGNORECASE,
)


def list_files(
    inputs: Sequence[str | Path], *, exclude: Iterable[Path] = (), missing_ok: bool = False
) -> list[Path]:
    """In the order given; within a folder or a glob, by name with part-2 before part-10.

    Folders and globs leave out model files, `exclude`, and whatever lies under it.
    """
    excluded = {path.resolve() for path in exclude}
    files = []
    for name in map(str, inputs):
        path = Path(name)
        if path == STDIN or (path.exists() and not path.is_dir()):
            files.append(path)
            continue
        matches = [path] if path.is_dir() else map(Path, glob.glob(name, recursive=True))  # noqa: PTH207
        found = {file for match in matches for file in _files_under(match, excluded)}
        found -= {file for file in found if file.suffix == ".safetensors" and is_model(file)}
        if not found and not missing_ok:
            raise InputError(_nothing_at(name))
        files += sorted(found, key=_natural_order)
    return files


def is_pipe(path: Path) -> bool:
    return path == STDIN or path.is_fifo() or path.is_char_device() or path.is_socket()


def _files_under(path: Path, excluded: set[Path]) -> Iterator[Path]:
    if path.resolve() in excluded or (path.name.startswith("_") and path.is_file()):
        return
    if not path.is_dir():
        yield path
        return
    excluded_names = {other.name for other in excluded}

    def is_data(entry: Path) -> bool:
        skipped = _NOT_DATA.fullmatch(entry.name)
        return not skipped and not (entry.name in excluded_names and entry.resolve() in excluded)

    for folder, folders, names in os.walk(path, onerror=_raise_unless_gone, followlinks=False):
        folders[:] = [name for name in folders if is_data(Path(folder, name))]
        yield from filter(is_data, (Path(folder, name) for name in names if format_suffix(name) in SUFFIXES))


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _natural_order(path: Path) -> list[str | int]:
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"(\d+)", str(path)))]


def _nothing_at(name: str) -> str:
    if "://" in name:
        return "an input cannot be a URL; download it, or pipe it to -"
    if Path(name).is_dir():
        return f"{name} holds no file that ends in {', '.join(sorted(SUFFIXES))}"
    return f"no file matches {name}" if glob.has_magic(name) else f"{name} does not exist"
