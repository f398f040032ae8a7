"""Files of plain arrays: .npy, .npz, safetensors, .pt and .fvecs. Nothing is ever unpickled."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from streamgmm.connectors.codecs.extras import from_columns
from streamgmm.connectors.codecs.fields import (
    DEFAULT_EMBEDDING,
    DEFAULT_ID,
    FieldNames,
    find_name,
    only_vector,
    require_name,
)
from streamgmm.connectors.codecs.rows import Rows, to_ids
from streamgmm.connectors.files.part import PART_BYTES, DamagedFile, Part, Parts, joined_files, rows_per_part
from streamgmm.errors import InputError
from streamgmm.options import MAX_FEATURES
from streamgmm.plain import iso_times, to_text


def read_npy(path: Path, fields: FieldNames) -> Parts:
    """`np.save` to an open file adds an array to those that it holds."""
    fields.refuse_extras("the file holds")
    for array in _map_arrays(path):
        yield from _parts(array, fields, {})


def read_fvecs(path: Path, fields: FieldNames) -> Parts:
    """Each vector is its width as an int32, then its float32 values."""
    fields.refuse_extras("the file holds")
    if not path.stat().st_size:
        return
    words = np.memmap(path, "<i4", mode="r")
    width = int(words[0])
    if not 0 < width <= MAX_FEATURES or len(words) % (width + 1):
        raise DamagedFile(f"{words.nbytes:,} bytes are not a whole number of vectors of {width:,} values")
    table = words.reshape(-1, width + 1)
    if (table[:: max(1, len(table) // 1024), 0] != width).any():
        raise InputError("its vectors differ in width")
    yield from _parts(table[:, 1:].view("<f4"), fields, {})


def read_npz(path: Path, fields: FieldNames) -> Parts:
    """The arrays that are used are unpacked to temporary files, so that they can be mapped."""
    with zipfile.ZipFile(path) as archive, ExitStack() as files:

        def shape(name: str) -> tuple[int, ...]:
            with archive.open(f"{name}.npy") as member:
                return _npy_header(member)[0]

        def unpack(name: str) -> np.ndarray:
            file = files.enter_context(tempfile.NamedTemporaryFile(prefix="streamgmm-"))
            with archive.open(f"{name}.npy") as member:
                shutil.copyfileobj(member, file, PART_BYTES)
            file.flush()
            try:
                return next(_map_arrays(Path(file.name)))
            except InputError as error:
                raise InputError(f"its array {name!r} {error}") from None

        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if {"format", "shape", "data"} <= set(names):
            raise InputError("is a SciPy sparse matrix; save it dense, with np.save(path, matrix.toarray())")
        yield from _named_parts({name: shape(name) for name in names}, unpack, fields)


def read_safetensors(path: Path, fields: FieldNames) -> Parts:
    from safetensors import safe_open

    with safe_open(path, framework="pt") as file:  # NumPy has no bfloat16.
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        yield from _named_parts(shapes, file.get_tensor, fields)


def read_torch(path: Path, fields: FieldNames) -> Parts:
    """A tensor, a list of tensors, or a dict of those with lists of ids and texts."""
    import torch

    try:
        if zipfile.is_zipfile(path):
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        else:
            with path.open("rb") as file:
                saved = torch.load(file, map_location="cpu", weights_only=True)
                if file.read(1):
                    raise joined_files()
    except UnpicklingError:
        raise InputError(
            "holds more than tensors, lists and dicts, which is not safe to load; save the tensor alone"
        ) from None

    def as_array(value: Any) -> Any:
        if isinstance(value, list | tuple) and value and all(isinstance(v, torch.Tensor) for v in value):
            return torch.vstack(list(value)) if value[0].ndim else torch.stack(list(value))
        return value

    members = saved if isinstance(saved, dict) else {DEFAULT_EMBEDDING: saved}
    arrays = {str(name): as_array(value) for name, value in members.items()}
    sized = {name: value for name, value in arrays.items() if isinstance(value, torch.Tensor | list | tuple)}
    shapes = {name: getattr(value, "shape", None) or (len(value),) for name, value in sized.items()}
    return _named_parts(shapes, sized.__getitem__, fields)


def _map_arrays(path: Path) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        while True:
            shape, is_fortran, dtype = _npy_header(file)
            if dtype.hasobject:
                raise InputError(
                    "holds pickled Python objects, which are not safe to load; "
                    "save np.stack(vectors).astype('float32'), or np.array(ids, dtype=str)"
                )
            end = file.tell() + math.prod(shape) * dtype.itemsize
            yield np.memmap(file, dtype, "r", file.tell(), shape, "F" if is_fortran else "C")
            file.seek(end)
            if not (magic := file.read(len(npy.MAGIC_PREFIX))):
                return
            if magic != npy.MAGIC_PREFIX:
                raise DamagedFile(f"has more data after its array of shape {shape}, which is not an array")
            file.seek(end)


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read(file)


def _named_parts(
    shapes: Mapping[str, Sequence[int]], load: Callable[[str], Any], fields: FieldNames
) -> Parts:
    names = list(shapes)
    if fields.embedding:
        vectors = require_name(fields.embedding, names, "--embedding-field")
    else:
        matrices = [name for name in names if len(shapes[name]) > 1 and shapes[name][-1] > 1]
        vectors = find_name(DEFAULT_EMBEDDING, names) or only_vector(matrices or names, names)
    ids = require_name(fields.id, names, "--id-field") if fields.id else find_name(DEFAULT_ID, names)
    ids = ids or find_name("ids", names)
    texts = fields.text and require_name(fields.text, names, "--text-field")
    extras = {name: require_name(name, names, option) for name, option in fields.extras.items()}
    if fields.keep_all:
        extras = {name: name for name in names if tuple(shapes[name]) == tuple(shapes[vectors][:1])}
        extras.pop(vectors, None)
    for name in filter(None, (ids, texts, *extras.values())):
        if tuple(shapes[name]) != tuple(shapes[vectors][:1]):
            raise InputError(f"{name!r} has shape {tuple(shapes[name])}, not one value for each vector")
    columns = {name: load(array) for name, array in extras.items()}
    return _parts(load(vectors), fields, columns, load(ids) if ids else None, load(texts) if texts else None)


def _parts(
    vectors: Any, fields: FieldNames, extras: Mapping[str, Any], ids: Any = None, texts: Any = None
) -> Parts:
    vectors = _as_matrix(vectors)

    def read(span: slice) -> list[Rows]:
        matrix = _to_numpy(vectors[span])
        own_ids = None if ids is None else to_ids(_values(ids[span]))
        own_texts = None if texts is None else list(map(to_text, _values(texts[span])))
        own = from_columns(fields, {name: each[span] for name, each in extras.items()}, len(matrix), _cells)
        return [Rows(matrix, own_ids, own_texts, fields=own)]

    label_bytes = sum(getattr(column, "itemsize", 0) for column in (ids, texts, *extras.values()))
    step = rows_per_part(vectors.shape[-1] + label_bytes)
    for start in range(0, len(vectors), step):
        yield Part(min(step, len(vectors) - start), partial(read, slice(start, start + step)))


def _as_matrix(vectors: Any) -> Any:
    """`vectors` is an array or a tensor: (N, D), (N, 1, D), or one vector."""
    shape = tuple(getattr(vectors, "shape", ()))
    if "sparse" in str(getattr(vectors, "layout", "")):
        raise InputError("holds a sparse tensor; save tensor.to_dense()")
    if len(shape) == 1 and shape[0]:
        vectors = vectors[None]
    elif len(shape) == 3 and shape[1] == 1:
        vectors = vectors[:, 0]
    elif len(shape) != 2 and shape != (0,):
        advice = "; each row holds several vectors, so pool them" if len(shape) == 3 else ""
        raise InputError(f"holds an array of shape {shape}, not one of (rows, dimensions){advice}")
    if (dtype := _to_numpy(vectors[:0]).dtype).kind not in "fiub":
        raise InputError(f"holds values of type {str(dtype)[:80]}, not real numbers")
    if vectors.shape[-1] > MAX_FEATURES:
        raise InputError(f"its vectors have {vectors.shape[-1]:,} values, but the limit is {MAX_FEATURES:,}")
    return vectors


def _values(column: Any) -> list[Any]:
    return list(column if isinstance(column, list | tuple) else column.tolist())


def _cells(column: Any) -> list[Any]:
    """NumPy's times as ISO 8601, and its strings of bytes as text."""
    kind = column.dtype.kind if isinstance(column, np.ndarray) else ""
    if kind == "M":
        return iso_times(column)
    return list(map(to_text, _values(column))) if kind == "S" else _values(column)


def _to_numpy(values: Any) -> np.ndarray:
    if not isinstance(values, np.ndarray):
        values = (values if values.is_complex() else values.float()).numpy(force=True)
    return np.asarray(values)
