"""Speed with the defaults on a real stream in its own order, beside k-means.

    python benchmarks/stream.py DATA              # a folder made by embed.py, with 20,000 rows or more
    python benchmarks/stream.py DATA --shuffle    # calm traffic, in which no topic comes or goes

Both sides are fitted on the first 10,000 rows, and take the rest in batches of 1,024. MiniBatchKMeans
answers each batch with `transform`, and beside `process` it then learns the batch with `partial_fit`.
The sides take turns. Each gets its best turn, and the faster of one thread and all.
"""

import argparse
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from harness import at_best_threads, machine, print_header, print_row, restart_without_blas_pins, timed
from sklearn.cluster import KMeans, MiniBatchKMeans

from streamgmm import StreamingGMM

FITTED, BATCH, ROWS_FOR_A_FIT = 10_000, 1024, 20_000
Turn = Callable[[], float]


def compare(title: str, rows: int, ours: Turn, theirs: Turn, turns: int) -> None:
    times = [(at_best_threads(ours), at_best_threads(theirs)) for _ in range(turns)]
    (our_time, our_threads), (their_time, their_threads) = map(min, zip(*times, strict=True))
    rates = (
        f"{round(rows / our_time, -2):,.0f} ({our_threads})",
        f"{round(rows / their_time, -2):,.0f} ({their_threads})",
    )
    print_row(title, *rates, f"{their_time / our_time:.2f}x")


def through(fitted: object, step: Callable[..., object], batches: list[np.ndarray]) -> float:
    """The time that a fresh copy of the model takes over the stream."""
    model = pickle.loads(pickle.dumps(fitted))
    return timed(lambda: [step(model, batch) for batch in batches])


def answer(kmeans: MiniBatchKMeans, batch: np.ndarray) -> None:
    kmeans.transform(batch).argmin(1)


def answer_and_learn(kmeans: MiniBatchKMeans, batch: np.ndarray) -> None:
    answer(kmeans, batch)
    kmeans.partial_fit(batch)


def stream(x: np.ndarray, k: int, turns: int) -> None:
    past, live = x[:FITTED], x[FITTED:]
    batches = np.array_split(live, len(live) // BATCH)
    gmm, kmeans = StreamingGMM(k, device="cpu").fit(past), MiniBatchKMeans(k, random_state=0).fit(past)
    for ours, theirs in ((StreamingGMM.process, answer_and_learn), (StreamingGMM.evaluate, answer)):
        sides = partial(through, gmm, ours, batches), partial(through, kmeans, theirs, batches)
        compare(f"`{ours.__name__}`, K={k:,}", len(live), *sides, turns)


def fit(x: np.ndarray) -> None:
    gmm = StreamingGMM(device="cpu").fit(x)
    kmeans = KMeans(gmm.n_components_, n_init=1, random_state=0)
    sides = (partial(timed, partial(model.fit, x)) for model in (gmm, kmeans))
    compare(f"The default `fit`, beside `KMeans` told K={gmm.n_components_}", len(x), *sides, turns=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--shuffle", action="store_true")
    parser.add_argument("--clusters", type=int, nargs="+", default=[150, 1000])
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args()
    restart_without_blas_pins()
    x = np.load(options.data / "x.npy").astype(np.float32)
    x = np.random.default_rng(0).permutation(x) if options.shuffle else x
    print(machine())
    print_header("Work | streamgmm, rows/s (threads) | k-means | Ratio")
    for k in options.clusters:
        stream(x, k, options.turns)
    fit(x[:ROWS_FOR_A_FIT])


if __name__ == "__main__":
    main()
