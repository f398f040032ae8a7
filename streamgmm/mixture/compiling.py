"""Compiling loops with Numba. It is slow to import, so import a module that uses this only when it is needed.

Numba's cache does not see a change to another file, so a compiled function calls only those of its own,
and those of `simd.py` and `tiles.py`.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

_Function = TypeVar("_Function", bound=Callable[..., Any])

_ARITHMETIC: Any = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}


def compiled(function: _Function) -> _Function:
    """Compiled on first use, and cached. It releases the GIL, and may add up its sums in any fixed order."""
    options = _ARITHMETIC | {"nogil": True, "no_cfunc_wrapper": True}
    try:
        return cast(_Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # no folder for the cache can be written to
        return cast(_Function, numba.njit(**options)(function))


def inner(function: _Function) -> _Function:
    """Compiled as a part of the loops that call it. Called from Python, it stays Python.

    It counts no references, so passing arrays costs nothing, but it can neither make an array nor return one.
    """
    return cast(_Function, register_jitable(_nrt=False, **_ARITHMETIC)(function))
