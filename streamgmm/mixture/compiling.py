"""Compiling loops with Numba. It is slow to import, so import a module that uses this only when it is needed.

Numba's cache does not see a change to another file, so a compiled function calls only those of its own,
and those of `simd.py` and `tiles.py`.
"""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import register_jitable

log = logging.getLogger("streamgmm.compiling")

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
    return register_jitable(_nrt=False, **_ARITHMETIC)(function)


class _Notice(event.Listener):
    """Explains the pause, once in a process. Loading a loop from the cache is no such event."""

    is_due = True

    def on_start(self, started: event.Event) -> None:
        if self.is_due and started.data["dispatcher"].py_func.__module__.startswith("streamgmm."):
            self.is_due = False
            log.info("compiling for this processor, which may take half a minute; later runs use the cache")

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _Notice())  # type: ignore[no-untyped-call]
