"""The CPU time of each feature around the stream, from Python and as a command.

    python benchmarks/features.py DATA
    python benchmarks/features.py DATA --width 1536
    python benchmarks/features.py DATA --scale 10      # ten times the rows, clusters and segments

DATA is a folder made by embed.py. At scale 1, 150 clusters are fitted to 10,000 rows of 8 segments, and
20,000 more rows follow. Everything runs in this process on one thread, after a small run that loads the
compiled loops. A command's time includes reading and writing its files, but not starting Python.
"""

import argparse
import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from command import FITTED, cpu_seconds, load, save
from harness import machine, restart_without_blas_pins, threads

from streamgmm import StreamingGMM
from streamgmm.cli import main as streamgmm
from streamgmm.report import write_report

CLUSTERS, SEGMENTS, LIVE, PAIRS, BATCH = 150, 8, 20_000, 5000, 2048
FIELDS = "--text-field text --time-field time --segment-field segment"

Columns = dict[str, np.ndarray]
Feature = tuple[str, Callable[[], object] | None, str | None]
"""Its name, the call in Python, and the command line."""


def part(columns: Columns, rows: slice) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def about(rows: Columns) -> Columns:
    return {f"{name}s": rows[name] for name in ("id", "text", "time", "segment")}


def process(gmm: StreamingGMM, rows: Columns) -> None:
    for start in range(0, len(rows["id"]), BATCH):
        batch = part(rows, slice(start, start + BATCH))
        gmm.process(batch["embedding"], **about(batch))


def fits(export: Columns, k: int, gmm: StreamingGMM) -> Iterator[Feature]:
    x, row = export["embedding"], np.arange(len(export["id"]))
    dated = {"times": export["time"], "segments": export["segment"]}
    save(Path("export.parquet"), export)
    yield "fit, `-k auto`", lambda: StreamingGMM().fit(x), "fit export.parquet -o auto"
    yield "fit", lambda: gmm.fit(x, **dated), f"fit export.parquet -k {k} -o model {FIELDS}"
    yield (
        "refit",
        lambda: StreamingGMM(k).fit(x, keep_ids_from=gmm),
        f"fit export.parquet -k {k} --keep-ids-from model -o refit",
    )
    labels = np.where((gmm.predict(x) < k // 10) & (row % 4 == 0), gmm.predict(x).astype(str), None)
    save(Path("labelled.parquet"), export | {"label": labels})
    yield (
        "fit with labels",
        lambda: StreamingGMM(k).fit(x, labels=labels),
        f"fit labelled.parquet -k {k} --label-field label -o named",
    )


def streams(live: Columns, gmm: StreamingGMM) -> Iterator[Feature]:
    save(Path("live.parquet"), live)
    yield "score", lambda: gmm.evaluate(live["embedding"]), "score live.parquet -m model -o scores.jsonl"
    yield "cold start", lambda: process(StreamingGMM(), live), f"consume live.parquet -o cold.jsonl {FIELDS}"
    outputs = "--state state --snapshots published -o live.jsonl --alerts alerts.jsonl"
    yield "consume", lambda: process(gmm, live), f"consume live.parquet -m model {outputs} {FIELDS}"
    with StreamingGMM.follow("published") as follower:
        for size in (1, 32):
            batches = [live["embedding"][start : start + size] for start in range(1000)]
            yield f"`follow`, 1,000 calls of {size}", lambda b=batches: list(map(follower.evaluate, b)), None


def readings(live: Columns, gmm: StreamingGMM) -> Iterator[Feature]:
    yield "inspect", None, "inspect state"
    yield "history", gmm.history, "inspect state --history history.csv"
    yield "report", lambda: write_report(gmm, "a.html"), "report state -o b.html"
    yield (
        "report on rows",
        lambda: write_report(gmm, "a.html", live["embedding"], **about(live)),
        f"report state live.parquet -o b.html {FIELDS}",
    )


def controls(live: Columns, gmm: StreamingGMM) -> Iterator[Feature]:
    shared = np.intersect1d(gmm.cluster_ids_, StreamingGMM.load("state").cluster_ids_)
    first, second = shared[:2]
    yield "name", lambda: gmm.name_cluster(first, "news"), f"cluster name state {first} news"
    yield "mute", lambda: gmm.mute_cluster(first), f"cluster mute state {first}"
    yield "merge", lambda: gmm.merge_clusters(first, second), f"cluster merge state {first} {second}"
    yield "rollback", None, f"state rollback state --to {StreamingGMM.load('state').model_.version - 1}"
    Path("ids.txt").write_text("\n".join(ids := live["id"][::20]))
    yield "forget", lambda: gmm.forget(ids), "state forget state --ids ids.txt"

    pairs = part(live, slice(len(live["id"]) * PAIRS // LIVE))
    x, rng = pairs["embedding"], np.random.default_rng(0)
    anew = np.tanh(x @ rng.standard_normal((x.shape[1],) * 2, np.float32) / np.linalg.norm(x[0]))
    save(Path("old.parquet"), pairs)
    save(Path("new.parquet"), pairs | {"embedding": anew})
    yield "migrate", lambda: gmm.migrate(x, anew), "migrate state --old old.parquet --new new.parquet -o new"

    shifted = part(live, slice(2 * BATCH))
    shifted["embedding"] = shifted["embedding"] + x.std() * rng.standard_normal(x.shape[1], np.float32)
    save(Path("shifted.parquet"), shifted)
    yield "an incident", lambda: process(gmm, shifted), f"consume shifted.parquet --state state {FIELDS}"
    yield "accept", gmm.accept, "state accept state"


def features(columns: Columns, scale: float) -> Iterator[Feature]:
    """In the order in which they must run."""
    fitted, k = int(scale * FITTED), int(scale * CLUSTERS)
    export, live = part(columns, slice(fitted)), part(columns, slice(fitted, fitted + int(scale * LIVE)))
    gmm = StreamingGMM(k)
    yield from fits(export, k, gmm)
    for more in (streams, readings, controls):
        yield from more(live, gmm)


def measure(columns: Columns, scale: float) -> Iterator[str]:
    def run(line: str) -> None:
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
            streamgmm(line.split(), standalone_mode=False)

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name, call, line in features(columns, scale):
            seconds = [call and cpu_seconds(call), line and cpu_seconds(lambda line=line: run(line))]
            yield (
                " | ".join([f"| {name}", *("" if each is None else f"{each:.3f}" for each in seconds)]) + " |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--width", type=int, help="project the rows at random to so many dimensions")
    parser.add_argument("--scale", type=int, default=1)
    options = parser.parse_args()
    restart_without_blas_pins()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    columns = load(options.data, options.scale * (FITTED + LIVE) - FITTED, options.width)
    segments = np.random.default_rng(0).integers(options.scale * SEGMENTS, size=len(columns["id"]))
    columns["segment"] = segments.astype(str).astype(object)
    with threads(1):
        list(measure(columns, 0.25))
        print(machine(), f"{columns['embedding'].shape[1]} dimensions, scale {options.scale}", sep="\n")
        print("| Feature | Python, s | Command, s |\n|---|--:|--:|")
        for line in measure(columns, options.scale):
            print(line, flush=True)


if __name__ == "__main__":
    main()
