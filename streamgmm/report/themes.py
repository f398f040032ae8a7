"""Themes: groups of similar clusters, cut from the tree over their means."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from streamgmm.online.block import Floats, Ints

_MOST_WITHOUT_THEMES = 40  # clusters
_MOST_THEMES = 36


@dataclass(frozen=True, eq=False)
class Themes:
    """With few clusters, each is a theme of its own."""

    of_cluster: Ints  # (K,); the largest theme is 0
    merges: Ints  # (m, 2): the steps that made the themes. Step i makes the branch K + i

    @classmethod
    def of(cls, means: Floats, weights: Floats) -> Self:
        """By Ward's rule on the means' directions from their centre, which gives themes of similar sizes."""
        count = len(means)
        if count <= _MOST_WITHOUT_THEMES:
            return cls(np.arange(count), np.zeros((0, 2), np.int64))
        points = means - means.mean(0)
        if means.shape[1] > 2:  # in a plane, directions would make wedges
            points /= np.linalg.norm(points, axis=1, keepdims=True) + 1e-30
        squares = -2 * (points @ points.T)  # many times faster than SciPy's own distances
        squares += (lengths := np.vecdot(points, points)) + lengths[:, None]
        tree = linkage(np.sqrt(squareform(squares, checks=False).clip(0)), "ward")
        merges = tree[: count - min(round(1.6 * count**0.5), _MOST_THEMES), :2].astype(np.int64)
        root = np.arange(count + len(merges))
        for step in reversed(range(len(merges))):
            root[merges[step]] = root[count + step]
        theme = np.unique(root[:count], return_inverse=True)[1]
        return cls(np.argsort(-np.bincount(theme, weights), kind="stable").argsort()[theme], merges)

    @property
    def count(self) -> int:
        return int(self.of_cluster.max()) + 1

    @property
    def are_clusters(self) -> bool:
        return not len(self.merges)

    @property
    def branches(self) -> list[list[int]]:
        """The clusters of each. The first K are the single clusters."""
        members = [[k] for k in range(len(self.of_cluster))]
        for left, right in self.merges.tolist():
            members.append(members[left] + members[right])
        return members

    def branch_sums(self, values: Floats) -> Floats:
        """From values (K, ...) by cluster."""
        sums = list(values)
        for left, right in self.merges.tolist():
            sums.append(sums[left] + sums[right])
        return np.array(sums)
