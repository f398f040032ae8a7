"""What `streamgmm consume` adds to `StreamingGMM.process`, on a real stream in its own order.

    python benchmarks/command.py DATA                               # Parquet to JSON Lines, with all fields
    python benchmarks/command.py DATA --cases all --width 1536      # every format and field option
    python benchmarks/command.py DATA --batch-size 1 --rows 2000
    python benchmarks/command.py DATA --rows 500000                 # the rows again and again, with noise

DATA is a folder made by embed.py. Where it has no times.npy or segments.txt, those are made up. Both sides
start from one fit of the first 10,000 rows, and run in this process on one thread. The command's CPU time
includes loading the model, and the thread that writes checkpoints. Each side gets its best turn.
"""

import argparse
import logging
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
from harness import machine, restart_without_blas_pins, threads

from streamgmm import StreamingGMM
from streamgmm.cli import main as streamgmm

FITTED = 10_000
OPTIONS = {
    "text": "--text-field=text",
    "time": "--time-field=time",
    "segment": "--segment-field=segment",
    "kept": "--keep-fields=text,segment",
}


class Case(NamedTuple):
    source: str
    fields: tuple[str, ...] = ("text", "time", "segment")
    output: str = "jsonl"


CASES = {
    "parquet": Case("parquet"),
    "no-fields": Case("parquet", ()),
    **{name: Case("parquet", (name,)) for name in OPTIONS},
    **{suffix: Case(suffix) for suffix in ("arrow", "npz", "jsonl", "csv")},
    "npy": Case("npy", ()),
    **{f"to-{suffix}": Case("parquet", tuple(OPTIONS), suffix) for suffix in ("jsonl", "csv", "parquet")},
}


def load(folder: Path, n_rows: int | None, width: int | None) -> dict[str, np.ndarray]:
    """The columns, of the fitted rows and then `n_rows` more."""
    x, rng = np.load(folder / "x.npy").astype(np.float32), np.random.default_rng(0)
    times, segments = folder / "times.npy", folder / "segments.txt"
    columns = {
        "text": np.array((folder / "texts.txt").read_text("utf-8").split("\n")[: len(x)], object),
        "time": np.load(times) if times.exists() else 1_700_000_000 + np.arange(len(x)),
        "segment": np.array(segments.read_text().split("\n"), object) if segments.exists() else None,
    }
    if columns["segment"] is None:
        columns["segment"] = rng.choice(np.array(list("abcdefgh"), object), len(x))
    rows = np.arange(FITTED + n_rows if n_rows else len(x)) % len(x)
    vectors = x[rows]
    vectors[len(x) :] += 0.3 * x.std() * rng.standard_normal(vectors[len(x) :].shape, np.float32)
    if width:
        vectors = vectors @ rng.standard_normal((x.shape[1], width), np.float32)
        vectors += 0.1 * vectors[:FITTED].std() * rng.standard_normal(vectors.shape, np.float32)
    columns = {name: column[rows] for name, column in columns.items()}
    columns["time"] = columns["time"].astype("datetime64[s]")
    return {"id": np.array([f"m-{row}" for row in range(len(rows))], object), **columns, "embedding": vectors}


def save(path: Path, columns: dict[str, np.ndarray]) -> None:
    x = columns["embedding"]
    table = pa.table(columns | {"embedding": pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])})
    if path.suffix == ".npy":
        np.save(path, x)
    elif path.suffix == ".npz":
        np.savez(path, **{name: c.astype(str) if c.dtype == object else c for name, c in columns.items()})
    elif path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(table, path, "uncompressed")
    elif path.suffix == ".csv":
        features = {f"e{at}": column for at, column in enumerate(x.T)}
        pyarrow.csv.write_csv(
            pa.table(dict(zip(table.column_names[:-1], table, strict=False)) | features), path
        )
    else:
        with path.open("wb") as file:
            for rows in table.to_batches(1024):
                file.write(msgspec.json.Encoder().encode_lines(rows.to_pylist()))


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def in_python(case: Case, folder: Path, columns: dict[str, np.ndarray], batch_size: int) -> float:
    model, x = StreamingGMM.load(folder / "model.safetensors", device="cpu"), columns["embedding"]
    given = {f"{name}s": columns[name] for name in ("id", *case.fields) if name != "kept"}

    def process() -> None:
        for start in range(0, len(x), batch_size):
            rows = slice(start, start + batch_size)
            kept = {
                f"own_{name}": columns[name][rows] for name in ("text", "segment") if "kept" in case.fields
            }
            model.process(x[rows], fields=kept or None, **{name: each[rows] for name, each in given.items()})

    return cpu_seconds(process)


def as_command(case: Case, folder: Path, batch_size: int) -> float:
    shutil.rmtree(run := folder / "run", ignore_errors=True)
    arguments = [
        *("consume", folder / f"rows.{case.source}", "--model", folder / "model.safetensors"),
        *("--state", run / "state", "-o", run / f"records.{case.output}"),
        *("--batch-size", batch_size, "--device", "cpu", *map(OPTIONS.get, case.fields)),
    ]
    return cpu_seconds(partial(streamgmm, list(map(str, arguments)), standalone_mode=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "all"], default=["parquet"])
    parser.add_argument("--rows", type=int, help="after the fitted ones; all by default")
    parser.add_argument("--width", type=int, help="project the rows at random to so many dimensions")
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--clusters", type=int, default=150)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    restart_without_blas_pins()
    logging.disable(logging.WARNING)
    columns = load(options.data, options.rows, options.width)
    live = {name: column[FITTED:] for name, column in columns.items()}
    n_rows = len(live["id"])
    print(machine(), f"{n_rows:,} rows of {live['embedding'].shape[1]} dimensions", sep="\n")
    print("| Case | `process`, rows/s | `consume`, rows/s | Share |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch, threads(1):
        folder = Path(scratch)
        fitted = StreamingGMM(options.clusters, device="cpu").fit(columns["embedding"][:FITTED])
        fitted.save(folder / "model.safetensors")
        fitted.process(live["embedding"][:FITTED])  # loads the compiled loops
        for name in CASES if "all" in options.cases else options.cases:
            case, size = CASES[name], options.batch_size
            if not (path := folder / f"rows.{case.source}").exists():
                save(path, live)
            turns = [
                (in_python(case, folder, live, size), as_command(case, folder, size))
                for _ in range(options.turns)
            ]
            bare, whole = np.min(turns, axis=0)
            print(
                f"| {name} | {n_rows / bare:,.0f} | {n_rows / whole:,.0f} | {bare / whole:.0%} |", flush=True
            )


if __name__ == "__main__":
    main()
