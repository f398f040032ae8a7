"""How often a shortlist lacks a row's best cluster: where `evaluate` and the exact `predict` disagree.

    python benchmarks/shortlist.py DATA...        # folders made by embed.py

The default fit takes the first third of a set, in its own order. The last third is scored by that model,
and again once the model has processed the rows between.
"""

import argparse
from pathlib import Path

import numpy as np
from harness import print_header, print_row

from streamgmm import StreamingGMM


def misses(gmm: StreamingGMM, x: np.ndarray) -> str:
    return f"{gmm.n_components_} | {np.mean(gmm.evaluate(x).cluster_id != gmm.predict(x)):.2%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+")
    print_header("Set | Clusters after the fit | Missed | Clusters after the stream | Missed")
    for folder in parser.parse_args().data:
        first, between, last = np.array_split(np.load(folder / "x.npy").astype(np.float32), 3)
        gmm = StreamingGMM(device="cpu").fit(first)
        fitted = misses(gmm, last)
        gmm.process(between)
        print_row(folder.name, fitted, misses(gmm, last))
