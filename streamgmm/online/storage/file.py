"""The model file: one safetensors file, written atomically and checked when read. Needs no torch."""

import json
import os
import shutil
import uuid
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_IMODE
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from streamgmm.errors import ModelFileError

FORMAT_VERSION = 2
_FORMAT = "streamgmm"
_DOCUMENT = "document"
_OWNER_ONLY = 0o600


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A model at one moment. It shares nothing that the model will change."""

    description: dict[str, Any]  # what `inspect` shows
    state: dict[str, Any]  # JSON; with the arrays, the values that formats.py lists
    arrays: dict[str, NDArray[Any]]
    extra: dict[str, Any]  # the caller's own JSON
    holds_text: bool = False
    format_version: int = FORMAT_VERSION


def _checksum(arrays: dict[str, NDArray[Any]]) -> str:
    total = 0
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Make a new or renamed file's name as durable as its content. Windows cannot open a folder."""
    if os.name == "posix":
        _sync(folder, os.O_RDONLY)


def write(path: str | os.PathLike[str], snapshot: Snapshot, *, owner_only: bool = False) -> None:
    """Replace the file with the whole snapshot, or raise `OSError` and leave it as it was.

    One that holds text is `owner_only` in any case. A mode that somebody gave the old file is kept.
    """
    path, owner_only = Path(path), owner_only or snapshot.holds_text
    document = {"description": snapshot.description, "state": snapshot.state, "extra": snapshot.extra}
    # The JSON is an array, not metadata, because safetensors limits the size of its header.
    arrays = {**snapshot.arrays, _DOCUMENT: np.frombuffer(json.dumps(document).encode(), np.uint8)}
    metadata = {
        "format": _FORMAT,
        "format_version": str(snapshot.format_version),
        "checksum": _checksum(arrays),
    }
    metadata |= {"owner_only": "true"} if owner_only else {}
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.touch()
        usual_mode = S_IMODE(partial.stat().st_mode)  # the umask's, which safetensors ignores
        partial.chmod(_OWNER_ONLY)
        save_file(arrays, partial, metadata)
        _sync(partial, os.O_RDWR)
        if _has_chosen_mode(path, usual_mode):
            _copy_access(path, partial)
        elif not owner_only:
            partial.chmod(usual_mode)
        partial.replace(path)
        sync_folder(path.parent)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}") from error
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def _has_chosen_mode(path: Path, usual_mode: int) -> bool:
    """The umask's mode is nobody's choice, unless the file was written with another."""
    return path.is_file() and (S_IMODE(path.stat().st_mode) != usual_mode or "owner_only" in _metadata(path))


def _copy_access(old: Path, new: Path) -> None:
    shutil.copymode(old, new)
    if os.name == "posix":
        with suppress(PermissionError):
            os.chown(new, -1 if os.geteuid() else old.stat().st_uid, old.stat().st_gid)


def read(path: str | os.PathLike[str]) -> Snapshot:
    """Raises `ModelFileError` if the file is missing, damaged, or from a newer release."""
    if not Path(path).is_file():
        raise ModelFileError(f"there is no model file at {path}; make one with `streamgmm fit`")
    Path(path).open("rb").close()  # safetensors would call a file that may not be read missing
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = _known_format(path, metadata)
            arrays = {name: file.get_tensor(name) for name in list(file.keys())}
    except (SafetensorError, OSError, TypeError) as error:
        raise ModelFileError(f"{path} is damaged or is not a model file ({error})") from error
    if _checksum(arrays) != metadata.get("checksum"):
        raise ModelFileError(f"{path} is damaged: its checksum is wrong. Restore a copy, or fit again")
    document = json.loads(arrays.pop(_DOCUMENT).tobytes())
    return Snapshot(document["description"], document["state"], arrays, document["extra"], False, version)


def is_model(path: Path) -> bool:
    """By its header, since embeddings come as safetensors too. It may be damaged, or of any release."""
    return _metadata(path).get("format") == _FORMAT


def _metadata(path: Path) -> dict[str, str]:
    if path.is_file():
        with suppress(SafetensorError, OSError), safe_open(path, "numpy") as file:
            return file.metadata() or {}
    return {}


def _known_format(path: str | os.PathLike[str], metadata: dict[str, str]) -> int:
    version = metadata.get("format_version", "")
    if metadata.get("format") != _FORMAT or not version.isdecimal():
        raise ModelFileError(f"{path} is a safetensors file, but not a streamgmm model")
    if int(version) > FORMAT_VERSION:
        raise ModelFileError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade streamgmm"
        )
    return int(version)


def describe(path: str | os.PathLike[str]) -> dict[str, Any]:
    saved = read(path)
    return {"format_version": saved.format_version, **saved.description}
