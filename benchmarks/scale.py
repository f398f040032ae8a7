"""Time and memory at large sizes, and over a long healthy stream.

python benchmarks/scale.py               # or some of: rows (writes 5 GB to the temporary folder), wide, long
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from harness import machine, memory_in_use
from inputs import generated

from streamgmm import StreamingGMM

PIECE = 10_000


def write(path: Path, rows: int, features: int, clusters: int, spread: float, first_seed: int = 0) -> Path:
    x = np.lib.format.open_memmap(path, "w+", np.float32, (rows, features))
    for seed, start in enumerate(range(0, rows, PIECE), first_seed):
        x[start : start + PIECE] = generated(PIECE, features, clusters, spread, seed)
    x.flush()
    return path


def run(title: str, *arguments: object) -> None:
    """Run the command, and print its time and its peak of anonymous memory."""
    started, peak = time.perf_counter(), 0.0
    with subprocess.Popen(
        [sys.executable, "-m", "streamgmm", *map(str, arguments)], stderr=subprocess.DEVNULL
    ) as child:
        while child.poll() is None:
            peak = max(peak, memory_in_use("RssAnon", child.pid))
            time.sleep(0.01)
    assert child.returncode == 0
    print(f"{title:60}{time.perf_counter() - started:7.1f} s {peak:6.0f} MB", flush=True)


def rows(folder: Path) -> None:
    for count in (1_000_000, 10_000_000):
        x = write(folder / "x.npy", count, 128, 16, spread=0.8)
        options = ("-k", 16, "--max-iter", 5, "--tol", 0, "-o", folder / f"{count}.safetensors")
        run(f"fit, {count:,} x 128, K=16, 5 iterations", "fit", x, *options)


def wide(folder: Path) -> None:
    model, x = folder / "wide.safetensors", write(folder / "x.npy", 50_000, 1536, 1024, spread=0.8)
    run("fit, 50,000 x 1536, K=1024", "fit", x, "-k", 1024, "-o", model)
    x = write(folder / "x.npy", 50_000, 1536, 1024, spread=0.8, first_seed=100)
    options = ("--model", model, "--state", folder / "state", "-o", folder / "records.jsonl")
    run("consume, 50,000 more rows, with checkpoints", "consume", x, *options)


def long(folder: Path) -> None:
    gmm, alerts = StreamingGMM(50, random_state=0).fit(generated(PIECE, 128, 50, spread=0.8)), Counter()
    print("A healthy stream, D=128:  rows   rows/s  clusters  flagged  anonymous MB  alerts so far")
    for million in range(12):
        seconds, flagged = 0.0, 0
        for piece in range(100):
            x, started = (
                generated(PIECE, 128, 50, spread=0.8, seed=1 + 100 * million + piece),
                time.perf_counter(),
            )
            result = gmm.process(x)
            seconds, flagged = seconds + time.perf_counter() - started, flagged + result.is_anomaly.sum()
            alerts.update(alert.kind for alert in result.alerts)
        figures = f"{1e6 / seconds:9,.0f}{len(gmm.cluster_ids_):10}{flagged / 1e6:9.2%}"
        figures += f"{memory_in_use('RssAnon'):14.0f}"
        print(f"{million + 1:29}M{figures}  {dict(alerts) or 'none'}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (rows, wide, long)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    chosen = parser.parse_args().parts
    print(machine())
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
