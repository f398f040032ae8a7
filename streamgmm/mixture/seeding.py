"""First guesses at the clusters' centres."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from streamgmm.errors import StreamGMMError
from streamgmm.mixture.kmeans import centroids, kmeans_plus_plus, lloyd, nearest, rounded_for
from streamgmm.mixture.linkage import ward_linkage

KMeans = Callable[[Tensor, Tensor, int, np.random.Generator], tuple[Tensor, Tensor]]

_ROWS_FOR_A_SEED = 32  # more rows than this hardly improve where k-means++ puts a centre
_LLOYD_STEPS = 20


def fine_groups(x: Tensor, weight: Tensor, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Rough k-means centres and labels, to be merged afterwards. The rows must be in random order."""
    head = slice(max(_ROWS_FOR_A_SEED * count, 4096))
    points = rounded_for(x, count)
    seeds = kmeans_plus_plus(x[head], weight[head], count, rng, points=points[head])
    return lloyd(x, weight, seeds, max_iter=4, points=points)


def merged_kmeans(
    x: Tensor, weight: Tensor, count: int, rng: np.random.Generator, kmeans: KMeans = fine_groups
) -> Tensor:
    """k-means with twice the centres, merged down to `count`, then polished.

    In many dimensions all distances are alike, so plain k-means leaves some clusters without a centre and
    gives others two, and no later step repairs that.
    """
    fine, labels = kmeans(x, weight, min(2 * count, len(x)), rng)
    fine, sizes = centroids(x, weight, labels, fine)
    groups = ward_linkage(fine, sizes).cut(count).to(x.device)
    centres, _ = centroids(fine, sizes, groups, fine[:count])
    return lloyd(x, weight, centres, _LLOYD_STEPS, rounded_for(x, count))[0]


def grow_from(
    kept_centres: Tensor, x: Tensor, weight: Tensor, count: int, rng: np.random.Generator
) -> Tensor:
    """The kept centres as they are, and new centres in the gaps that they leave."""
    centres = kmeans_plus_plus(x, weight, count, rng, kept_centres)
    for _ in range(_LLOYD_STEPS // 4 if count > len(kept_centres) else 0):
        centres, _ = centroids(x, weight, nearest(x, centres), centres)
        centres[: len(kept_centres)] = kept_centres
    return centres


def random_rows(x: Tensor, weight: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    chances = weight.double().cpu().numpy()
    drawn = rng.choice(len(x), count, replace=False, p=chances / chances.sum())
    return x[torch.from_numpy(drawn).to(x.device)]


def faiss_kmeans(x: Tensor, weight: Tensor, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    with tempfile.TemporaryDirectory() as name:
        folder, script = Path(name), Path(__file__).with_name("faiss_kmeans.py")
        np.save(folder / "x.npy", x.float().cpu().numpy())
        np.save(folder / "weight.npy", weight.float().cpu().numpy())
        command = [sys.executable, "-P", str(script), name, str(count), str(rng.integers(2**31))]
        child = subprocess.run(command, capture_output=True, text=True, check=False)
        if child.returncode:
            cause = child.stderr.strip().rpartition("\n")[2] or f"exit code {child.returncode}"
            raise StreamGMMError(f"FAISS k-means failed ({cause}); seed with k-means++ instead")
        centres = torch.from_numpy(np.load(folder / "centres.npy")).to(x)
    return centres, nearest(x, centres)


SEEDERS: dict[str, Callable[[Tensor, Tensor, int, np.random.Generator], Tensor]] = {
    "k-means++": merged_kmeans,
    "kmeans": merged_kmeans,
    "faiss": partial(merged_kmeans, kmeans=faiss_kmeans),
    "random": random_rows,
    "random_from_data": random_rows,
}
