"""Whole topics in embeddings, whatever their sizes.

k-means and Ward's rule favour equal sizes, so they cut up large topics and swallow rare ones. Here k-means
only makes many small *fragments*, and average linkage, which is blind to size, joins those.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from streamgmm.mixture.kmeans import centroids, kmeans_plus_plus, lloyd, nearest, rounded_for
from streamgmm.mixture.linalg import squared_distances, squared_norms
from streamgmm.mixture.linkage import Dendrogram, average_linkage, ward_linkage
from streamgmm.mixture.neighbours import nearest_rows
from streamgmm.mixture.sample import as_copies

_FRAGMENTS = 640  # a few for each topic; finer ones cost more, and are joined no better
_LEAST_ROWS, _MOST_ROWS = 8, 32  # on average; the centre of fewer is noise, and more hide a rare topic
_MAX_FRAGMENTS = 1024  # bounds the cost where the sample is a whole input
_MIN_FRAGMENT_ROWS = 3  # k-means++ is drawn to stray rows, and their fragments would join nothing
_SELECTION_BIAS = 2.0  # times a random sample's error, as k-means groups rows that deviate the same way
_TRIALS = 2  # of k-means++; with several centres for each topic, more would find no other
_LLOYD_STEPS = 2
_LINKS = 2  # of a row, to the fragments that are next nearest
_LONGEST_LINK = 4.0  # times the squared distance to its own; a fixed log line borders on nothing


@dataclass(frozen=True, eq=False)
class TopicTree:
    fragments: Tensor  # (M, D): their centres
    sizes: Tensor  # (M,): their weights
    dendrogram: Dendrogram

    @classmethod
    def grow(cls, x: Tensor, weight: Tensor, rng: np.random.Generator) -> Self:
        count = max(min(len(x) // _LEAST_ROWS, _FRAGMENTS), min(len(x) // _MOST_ROWS, _MAX_FRAGMENTS), 1)
        points = rounded_for(x, count)
        seeds = kmeans_plus_plus(x, weight, count, rng, trials=_TRIALS, points=points)
        centres, labels = lloyd(x, weight, seeds, _LLOYD_STEPS, points)
        copies = as_copies(weight)
        rows = weight.new_zeros(count).index_add_(0, labels, copies)
        kept = rows >= min(_MIN_FRAGMENT_ROWS, float(rows.max()))
        centres = centroids(x, weight, labels, centres)[0][kept]
        distances, near = nearest_rows(points, centres, min(1 + _LINKS, len(centres)))
        centres, sizes = centroids(x, weight, near[:, 0], centres)
        dissimilarity = _dissimilarity(centres, sizes, _sampling_errors(x, copies, near[:, 0], centres))
        border, links = _borders(distances, near, len(sizes))
        return cls(centres, sizes, average_linkage(dissimilarity, sizes, border, links))

    def by_ward(self) -> Self:
        """The same fragments joined by Ward's rule, which finds round blobs however they are placed."""
        return replace(self, dendrogram=ward_linkage(self.fragments, self.sizes))

    def fragment_of(self, x: Tensor) -> Tensor:
        """The nearest one (n,) to each row."""
        return nearest(rounded_for(x, len(self.fragments)), self.fragments)

    def partition(self, fragment: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The topics (n,) of rows in these fragments, and a point (count, D) within each topic."""
        topic = self.dendrogram.cut(count).to(fragment.device)
        centres, _ = centroids(self.fragments, self.sizes, topic, self.fragments[:count])
        return topic[fragment], centres


def _borders(distances: Tensor, near: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The weight (M, M) of the short links between two fragments, and that (M,) of all of a fragment's links.

    A row links its nearest fragment to the next ones. The parts of one topic touch, so they share many links.
    """
    links, short = distances.new_zeros(2, count * count)
    for rank in range(1, near.shape[1]):
        pair, weight = near[:, 0] * count + near[:, rank], torch.full_like(distances[:, 0], 1 / rank)
        links.index_add_(0, pair, weight)
        short.index_add_(0, pair, weight * (distances[:, rank] < _LONGEST_LINK * distances[:, 0]))
    links, short = links.view(count, count), short.view(count, count)
    return short + short.T, links.sum(0) + links.sum(1)


def _sampling_errors(x: Tensor, copies: Tensor, labels: Tensor, centres: Tensor) -> Tensor:
    """The squared distance (M,) by which each centre is expected to miss its fragment's true mean."""
    rows = x.new_zeros(len(centres)).index_add_(0, labels, copies)
    residuals = squared_norms(centres.index_select(0, labels).sub_(x))
    scatter = x.new_zeros(len(centres)).index_add_(0, labels, copies * residuals)
    # One more usual row makes up for the degree of freedom that the centre takes.
    return _SELECTION_BIAS * (scatter + residuals.mean()) / rows.clamp_min(1).square()


def _dissimilarity(centres: Tensor, sizes: Tensor, errors: Tensor) -> Tensor:
    """`|a - b|^2 / (|a|^2 + |b|^2)`, (M, M), which for equal lengths is the cosine distance.

    So the more two fragments stand out from the rest, the further apart they may be. Distance that is only
    sampling error does not count.
    """
    # Far fragments weigh more in the origin. The plain mean would lie inside a dominant topic, whose
    # fragments would then point in all directions.
    remoteness = squared_norms(centres - sizes @ centres / sizes.sum())
    pull = sizes * (remoteness / remoteness.max().clamp_min(1e-30)).square() + 1e-30
    points = (centres - (pull / pull.sum()) @ centres).double()
    lengths = squared_norms(points) + 1e-30
    distances = (squared_distances(points, points) - errors - errors[:, None]).clamp_min_(0)
    return distances / (lengths + lengths[:, None])
