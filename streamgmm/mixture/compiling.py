"""Compiling loops with Numba, which is slow to import. Import a module that uses this only when needed."""

import inspect
import logging
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import register_jitable

log = logging.getLogger("streamgmm.compiling")

_Function = TypeVar("_Function", bound=Callable[..., Any])

_ARITHMETIC: Any = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz", "arcp"}}


def _add_imports(module: ModuleType | None, found: set[ModuleType]) -> set[ModuleType]:
    """Add a module of ours, and those that it imports from. What a package holds depends on the run."""
    if module and module.__name__.startswith("streamgmm.") and not hasattr(module, "__path__"):
        found.add(module)
        for value in vars(module).values():
            if (other := inspect.getmodule(value)) not in found:
                _add_imports(other, found)
    return found


@cache
def _checksum(module: str) -> int:
    sources = map(inspect.getsource, _add_imports(sys.modules[module], set()))
    return zlib.crc32("".join(sorted(sources)).encode())


@contextmanager
def _cache_outside_the_package() -> Iterator[None]:
    """pip would leave the cache behind, and the emptied package would then hide an editable install."""
    config: Any = numba.config
    chosen = config.CACHE_DIR
    config.CACHE_DIR = chosen or str(Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "numba").expanduser())
    try:
        yield
    finally:
        config.CACHE_DIR = chosen


def compiled(function: _Function) -> _Function:
    """Compiled on first use, and cached. It releases the GIL, and may add up its sums in any fixed order."""
    options = _ARITHMETIC | {"nogil": True, "no_cfunc_wrapper": True}
    try:
        # Numba names its cache after the function, and would miss a change to a helper in another file.
        function.__qualname__ += f"_{_checksum(function.__module__):x}"
        with _cache_outside_the_package():
            return cast(_Function, numba.njit(cache=True, **options)(function))
    except (OSError, RuntimeError):  # there is no source, or no folder for the cache can be written to
        return cast(_Function, numba.njit(**options)(function))


def inner(function: _Function) -> _Function:
    """Compiled as a part of the loops that call it. Called from Python, it stays Python.

    It counts no references, so passing arrays costs nothing, but it can neither make an array nor return one.
    """
    return register_jitable(_nrt=False, forceinline=True, **_ARITHMETIC)(function)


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
