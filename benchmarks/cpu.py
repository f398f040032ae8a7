"""Speed on a CPU, beside scikit-learn's `GaussianMixture`.

    python benchmarks/cpu.py DATA        # DATA is a folder made by embed.py, with 22,000 rows or more
    python benchmarks/cpu.py DATA score  # or some of: iteration, score, shapes
    python benchmarks/cpu.py DATA iteration --peers torchgmm tgmm broadcast

Everyone gets the same float32 rows, and the faster of one thread and all (OMP_NUM_THREADS sets how many).
"""

import argparse
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import peers
from harness import (
    at_best_threads,
    isolated,
    machine,
    median_seconds,
    print_header,
    print_row,
    restart_without_blas_pins,
    thread_counts,
    timed,
)
from inputs import generated, labelled
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

from streamgmm import StreamingGMM

FITTED, CLUSTERS = 15_000, 150
PEERS = ("scikit_learn", "torchgmm", "tgmm", "broadcast")
GENERATED = (  # the family, the rows, K and the spread
    ("full", 100_000, 16, 0.4),
    ("diag", 100_000, 256, 0.4),
    ("tied", 50_000, 64, 0.4),
    ("full", 100_000, 16, 0),
)
SHAPES = ((2, 7), (2, 1000), (64, 100), (100, 1000), (768, 100), (3072, 100))  # D and K


def real_rows(options: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    x, labels = labelled(options.data)
    return x[labels >= 0][:FITTED], x[labels >= 0][FITTED:]


@dataclass(frozen=True)
class Iterations:
    seconds: list[float]  # of the median iteration, at each thread count from one up
    megabytes: float
    means: np.ndarray


def iterate(name: str, problem: peers.Problem, limit: float) -> Iterations | str:
    """Or why the contender failed."""
    outcomes = [isolated(peers.run, name, problem, count, limit=limit) for count in thread_counts()]
    if failures := [outcome.failure for outcome in outcomes if outcome.failure]:
        return failures[0]
    seconds = [float(np.median(np.diff(outcome.value[0]))) for outcome in outcomes]
    best = outcomes[np.argmin(seconds)]
    return Iterations(seconds, best.megabytes, best.value[1])


def compare_iterations(title: str, x: np.ndarray, family: str, k: int, options: argparse.Namespace) -> None:
    kmeans = KMeans(k, n_init=1, max_iter=10, random_state=0).fit(x)
    problem = peers.Problem(x, family, kmeans.cluster_centers_, kmeans.inertia_ / x.size, iterations=4)
    ours = iterate("streamgmm", problem, options.limit)
    assert isinstance(ours, Iterations), ours
    for name in (name for name in options.peers if name != "broadcast" or family == "full"):
        case = title, f"`{family}`", f"{len(x):,}", x.shape[1], k, f"{min(ours.seconds):.3f} s"
        theirs, name = iterate(name, problem, options.limit), name.replace("_", "-")
        if isinstance(theirs, str):
            print_row(*case, f"{name}: {theirs}")
            continue
        gap = np.median(np.abs(theirs.means - ours.means).max(1)) / x.std()
        print_row(
            *case,
            f"{name}: {min(theirs.seconds):.2f} s"
            + (f", but means differ by {gap:.0e}" if gap > 0.01 else ""),
            f"{min(theirs.seconds) / min(ours.seconds):.1f}x",
            f"{theirs.seconds[0] / ours.seconds[0]:.1f}x",
            f"{ours.megabytes:.0f}, {theirs.megabytes:.0f} MB",
        )


def iteration(options: argparse.Namespace) -> None:
    print_header(
        "Rows | Family | N | D | K | streamgmm | Peer | Ratio | On one thread | Memory, ours and theirs"
    )
    for family, rows, k, spread in GENERATED:
        compare_iterations(
            "Generated" if spread else "Pure noise", generated(rows, 128, k, spread), family, k, options
        )
    compare_iterations("Real", real_rows(options)[0], "full", CLUSTERS, options)


def compare_calls(title: str, ours: Callable[[], object], theirs: Callable[[], object], repeats: int) -> None:
    """The peer is slow enough to be timed a third as often."""
    our_time, their_time = (
        at_best_threads(lambda work=work, count=count: statistics.median(timed(work) for _ in range(count)))[
            0
        ]
        for work, count in ((ours, repeats), (theirs, repeats // 3))
    )
    times = (f"{t:.2f} s" if t > 0.1 else f"{1e3 * t:.2f} ms" for t in (our_time, their_time))
    print_row(title, *times, f"{their_time / our_time:.1f}x")


def score(options: argparse.Namespace) -> None:
    x, unseen = real_rows(options)
    print_header("Work | streamgmm | scikit-learn | Ratio")
    textbook = {"covariance_type": "full", "prior_strength": 0, "reg_covar": peers.RIDGE}
    for title, rows, repeats, parameters in (
        (f"`score_samples` of {len(unseen):,} rows, `full`", unseen, 3, {"covariance_type": "full"}),
        ("The same with `prior_strength=0`, whose thin clusters prune badly", unseen, 3, textbook),
        ("`score_samples` of one row, `lowrank`", unseen[:1], 99, {}),
    ):
        ours = StreamingGMM(CLUSTERS, max_iter=1, random_state=0, **parameters).fit(x)
        theirs = ours.to_sklearn()
        for name in ("weights_", "means_", "precisions_cholesky_"):
            setattr(theirs, name, getattr(theirs, name).astype(np.float32))
        np.testing.assert_allclose(
            ours.score_samples(rows)[:600], theirs.score_samples(rows[:600]), 5e-3, 0.05
        )
        compare_calls(title, partial(ours.score_samples, rows), partial(theirs.score_samples, rows), repeats)
    fits = (partial(kind(CLUSTERS, random_state=0).fit, x) for kind in (StreamingGMM, GaussianMixture))
    compare_calls(f"`fit` of {len(x):,} rows, each with its defaults", *fits, repeats=3)


def shapes(options: argparse.Namespace) -> None:
    print_header(
        "D | K | `fit` | `predict`, one row | `score_samples` | `process`, batches of 1 | Of 32 | Of 1,024"
    )
    for d, k in SHAPES:
        x, gmm = generated(25_000, d, k, spread=1 if d > 2 else 30), StreamingGMM(k, random_state=0)
        fitting = timed(partial(gmm.fit, x[:10_000]))
        single = median_seconds(partial(gmm.predict, x[-1:]), repeats=99)
        rates = [8192 / median_seconds(partial(gmm.score_samples, x[-8192:]), repeats=3)]
        gmm.process(x[14_796:-8192])  # loads the stream's loops
        for rows, size in ((x[10_000:10_700], 1), (x[10_700:14_796], 32), (x[-8192:], 1024)):
            batches = np.split(rows, len(rows) // size)
            rates.append(len(rows) / timed(lambda gmm=gmm, batches=batches: list(map(gmm.process, batches))))
        times = f"{fitting:.2f} s", f"{single * 1e3:.2f} ms"
        print_row(f"{d:,}", f"{k:,}", *times, *(f"{float(f'{rate:.2g}'):,.0f}" for rate in rates))


def main() -> None:
    parts = {part.__name__: part for part in (iteration, score, shapes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--limit", type=float, default=120, help="seconds for each contender's iterations")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS[:1])
    options = parser.parse_intermixed_args()
    restart_without_blas_pins()
    warnings.simplefilter("ignore")
    print(machine())
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
