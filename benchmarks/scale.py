"""Time and memory at large sizes, and over a long healthy stream.

python benchmarks/scale.py    # or one of: commands (writes 1 GB to the temporary folder), stream
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import machine, memory_in_use, print_header, print_row, restart_without_blas_pins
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
    print_row(title, f"{time.perf_counter() - started:.0f} s", f"{peak:,.0f} MB")


def commands(folder: Path) -> None:
    print_header("Command | Time | Memory")
    for count in (500_000, 2_000_000):
        x = write(folder / "x.npy", count, 128, 16, spread=0.8)
        options = ("-k", 16, "--max-iter", 5, "--tol", 0, "-o", folder / f"{count}.safetensors")
        run(f"`fit`, {count:,} x 128, K=16, 5 iterations", "fit", x, *options)
    model, x = folder / "wide.safetensors", write(folder / "x.npy", 30_000, 1536, 512, spread=0.8)
    run("`fit`, 30,000 x 1,536, K=512", "fit", x, "-k", 512, "-o", model)
    x = write(folder / "x.npy", 30_000, 1536, 512, spread=0.8, first_seed=100)
    options = ("--model", model, "--state", folder / "state", "-o", folder / "records.jsonl")
    run("`consume`, 30,000 more rows, with checkpoints", "consume", x, *options)


def stream(folder: Path) -> None:
    gmm, alerts = StreamingGMM(50, random_state=0).fit(generated(PIECE, 128, 50, spread=0.8)), 0
    print_header("Million | Rows/s | Clusters | Flagged | Alerts so far | Memory")
    for million in range(3):
        seconds, flagged = 0.0, 0
        for piece in range(100):
            x = generated(PIECE, 128, 50, spread=0.8, seed=1 + 100 * million + piece)
            started, result = time.perf_counter(), gmm.process(x)
            seconds += time.perf_counter() - started
            flagged, alerts = flagged + result.is_anomaly.sum(), alerts + len(result.alerts)
        figures = f"{round(1e6 / seconds, -3):,.0f}", len(gmm.cluster_ids_), f"{flagged / 1e6:.2%}", alerts
        print_row(million + 1, *figures, f"{memory_in_use('RssAnon'):.0f} MB")


def main() -> None:
    parts = {part.__name__: part for part in (commands, stream)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    chosen = parser.parse_args().parts
    restart_without_blas_pins()
    print(machine())
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
