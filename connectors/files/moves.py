"""Where a file may have gone when it was rotated, or moved with its folder."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from streamgmm.connectors.files.formats import COMPRESSED_SUFFIXES
from streamgmm.connectors.files.tracked import Mark, inode_of

_MAX_GUESSES = 64
_ROTATION_NUMBER = re.compile(r"[._-]\d[\d._T:-]*(?=\.[^\d]|$)")


class Whereabouts:
    """An index of the inputs and of the neighbours of the `lost` files. Only rows can confirm a guess."""

    def __init__(self, inputs: Iterable[Path], lost: Iterable[Mark]) -> None:
        folders = {Path(mark.path).parent for mark in lost}
        neighbours = [path for folder in folders if folder.is_dir() for path in folder.iterdir()]
        self._by_inode: dict[int | None, list[Path]] = defaultdict(list)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for path in filter(Path.is_file, dict.fromkeys([*map(Path.absolute, inputs), *neighbours])):
            self._by_inode[inode_of(path)].append(path)
            for name in {path.name, *_names_before_rotation(path.name)}:
                self._by_name[name].append(path)

    def guesses(self, mark: Mark) -> list[Path]:
        name = Path(mark.rotated_from or mark.path).name
        unnumbered = re.sub(r"\.\d+$", "", name)  # `app.jsonl.1` may be `app.jsonl.2.gz` by now.
        namesakes = (self._by_name[name] + self._by_name[unnumbered])[:_MAX_GUESSES]
        return [
            path for path in dict.fromkeys(self._by_inode[mark.inode] + namesakes) if str(path) != mark.path
        ]


def rotated_since(marks: Collection[Mark]) -> Iterator[Mark]:
    """Files that were written and rotated away unseen, after the last rotated file that is known."""
    known = {mark.path for mark in marks}
    read = [mark for mark in marks if mark.rotated_from and mark.rows]
    latest = {mark.rotated_from: mark for mark in sorted(read, key=lambda mark: _modified(Path(mark.path)))}
    for origin, mark in latest.items():
        last = Path(mark.path)
        for path in sorted(last.parent.glob("*"), key=_modified):
            is_next = _pattern(path.name) == _pattern(last.name) and _modified(path) > _modified(last) > 0
            if is_next and not is_compressed_copy(path) and str(path) not in known:
                yield Mark(str(path), rotated_from=origin)


def is_compressed_copy(path: Path) -> bool:
    """Whether the file that it is made from is still beside it, as it is while gzip works."""
    return path.suffix in COMPRESSED_SUFFIXES and 0 < _modified(path.with_suffix("")) <= _modified(path)


def folder_times(paths: Iterable[str]) -> dict[Path, int]:
    """These change when a file beside any of `paths` is made, renamed or removed."""
    return {folder: _modified(folder) for folder in {Path(path).parent for path in paths}}


def _modified(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0


def _uncompressed(name: str) -> str:
    return Path(name).stem if Path(name).suffix in COMPRESSED_SUFFIXES else name


def _pattern(name: str) -> str:
    return _ROTATION_NUMBER.sub("#", _uncompressed(name))


def _names_before_rotation(name: str) -> list[str]:
    """`app.jsonl` is among those of `app.jsonl.1.gz` and of `app-2024-01-31.jsonl`."""
    name = _uncompressed(name)
    return [name, *(name[: match.start()] + name[match.end() :] for match in _ROTATION_NUMBER.finditer(name))]
