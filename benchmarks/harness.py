"""Running a contender in a process of its own, with a time limit, and describing the machine."""

import multiprocessing
import os
import platform
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_info, threadpool_limits

from streamgmm.mixture.linalg import linear

MEMORY_LIMIT = 14 << 30
ALL_THREADS = torch.get_num_threads()
BLAS_PINS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    megabytes: float = 0  # how far the peak of resident memory rose
    failure: str = ""


def restart_without_blas_pins() -> None:
    """They hold NumPy and scikit-learn to older instructions, and are read only when OpenBLAS is loaded."""
    if any(name in os.environ for name in BLAS_PINS):
        unpinned = {name: value for name, value in os.environ.items() if name not in BLAS_PINS}
        os.execve(sys.executable, sys.orig_argv, unpinned)


def thread_counts() -> list[int]:
    """Those to try for each contender: one, and all that torch may use."""
    return sorted({1, ALL_THREADS})


@contextmanager
def threads(count: int) -> Iterator[None]:
    with threadpool_limits(count):
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(ALL_THREADS)


def at_best_threads(seconds: Callable[[], float]) -> tuple[float, int]:
    """The least time over the thread counts, and the count that gave it."""
    found = []
    for count in thread_counts():
        time.sleep(0.3)  # the idle threads of OpenBLAS and OpenMP spin on the cores for a while
        with threads(count):
            found.append((seconds(), count))
    return min(found)


def memory_in_use(kind: str, pid: int | str = "self") -> float:
    """In megabytes, from Linux's /proc: VmRSS, VmHWM (its peak) or RssAnon."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith(f"{kind}:")), 0)


def _child(pipe: Any, work: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    warnings.simplefilter("ignore")
    before = memory_in_use("VmRSS")
    try:
        pipe.send(Outcome(work(*arguments), memory_in_use("VmHWM") - before))
    except Exception as error:
        cause = "out of memory" if "alloc" in str(error) or isinstance(error, MemoryError) else repr(error)
        pipe.send(Outcome(failure=cause[:60]))


def isolated(work: Callable[..., Any], *arguments: Any, limit: float) -> Outcome:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(theirs, work, arguments))
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(limit) else Outcome(failure=f"over {limit:.0f} s")
    except EOFError:
        return Outcome(failure="crashed")
    finally:
        child.kill()
        child.join()


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def median_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    work()
    return statistics.median(timed(work) for _ in range(repeats))


def print_row(*cells: object) -> None:
    """Of a Markdown table, as the docs have them."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(titles: str) -> None:
    print(f"\n| {titles} |\n" + "|---" * len(titles.split("|")) + "|")


def product_rate() -> float:
    """Float32 operations a second in a large matrix product."""
    square = torch.randn(2048, 2048)
    return 2 * 2048**3 / median_seconds(lambda: linear(square, square), repeats=9)


def machine() -> str:
    names = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    processor = next(names, f": {platform.machine()}").partition(": ")[2]
    kernels = {pool["architecture"] for pool in threadpool_info() if pool.get("architecture")}
    return (
        f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}, "
        f"BLAS kernel {' and '.join(sorted(kernels)) or 'unknown'}, "
        f"products at {product_rate() / 1e9:.0f} GFLOP/s, load {os.getloadavg()[0]:.1f}"
    )
