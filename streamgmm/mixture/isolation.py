"""Finding the rows that have too few neighbours in a fit's sample."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from streamgmm.mixture.kmeans import distance_offsets
from streamgmm.mixture.linalg import squared_norms, tile_size
from streamgmm.mixture.neighbours import nearest_rows
from streamgmm.mixture.rounding import Points, Rounded, rounded_if_faster
from streamgmm.mixture.rows import Frame
from streamgmm.mixture.sample import Sample, as_copies

_NEIGHBOURS = 4  # rows, counting itself, that must be within a row's reach; so many make a rare topic
_PROBES = 256  # rows whose nearest neighbours are measured; enough for a quantile in the bulk
_USUAL = 0.8  # the quantile of that distance; so up to a fifth of the rows can be junk
_SPREAD = 5.0  # over the root of D: the share by which a Gaussian's own rows may exceed that distance
_CLOSE = 0.375  # a similarity; most off-topic texts lack such neighbours, and 1% to 3% of ordinary ones
_CHANCE = 1.15  # times the largest cosine that unrelated directions reach; a higher one is a resemblance
_WILD = 200.0  # times the squared radius of nine rows in ten; no neighbour is further away
_FIRST_REFERENCES = 32  # rows; the rows of a few large topics find their neighbours among so few
_SHORT = 0.9  # of the median length; a longer row is too little nearer to noise to pass for its neighbour
_NEGLIGIBLE = 0.1  # of a short row's length and of the least reach; a row under both is a zero vector


@dataclass(frozen=True, eq=False)
class _Neighbourhood:
    """The similarity of two rows is 1 less their squared distance over that from the first to a typical row.

    For rows of equal length that is their cosine, seen from the middle of all rows.
    """

    points: Points  # the rows (n, D) to search among, in random order
    copies: Tensor  # (n,): how many rows each counts as
    centre: Tensor  # (D,)
    radius: float  # their median squared distance from it
    least_reach: float  # the squared distance within which rows are neighbours, whatever their similarity
    most_reach: float

    @classmethod
    def of(cls, sample: Sample) -> Self:
        x, probes = sample.x, sample.x[:: -(-len(sample.x) // _PROBES)]
        lengths = squared_norms(x - (centre := probes.median(0).values))
        gaps = nearest_rows(probes, x, _NEIGHBOURS)[0][:, -1]
        least = float(gaps.quantile(_USUAL)) * (1 + _SPREAD / math.sqrt(x.shape[1]))
        reaches = least, _WILD * float(lengths.quantile(0.9))
        plain = cls(rounded_if_faster(x), torch.ones_like(lengths), centre, float(lengths.median()), *reaches)
        # A row that recurs, such as a fixed log line, is its own neighbour. A failing embedder's is not.
        copies = as_copies(sample.weight)
        if sample.is_wide:
            repeated = (copies > 1).nonzero()[:, 0]
            copies[repeated[plain.isolated(x[repeated], plain.chance_similarity)]] = 1
        return replace(plain, copies=copies)

    @property
    def chance_similarity(self) -> float:
        rows, features = len(self.points), len(self.centre)
        return min(_CHANCE * math.sqrt(2 * math.log(rows) / features), _CLOSE)

    def isolated(self, x: Tensor, similarity: float, own_reach: Tensor | float = 0.0) -> Tensor:
        """A mask (m,) of rows with too few so similar. Each round searches further for those still short."""
        typical = squared_norms(x - self.centre) + self.radius
        reach = ((1 - similarity) * typical).clamp_(self.least_reach, self.most_reach)
        reach = reach.clamp_min_(own_reach) - squared_norms(x)
        found, short = x.new_zeros(len(x)), torch.arange(len(x), device=x.device)
        start, stop = 0, _FIRST_REFERENCES
        points = Rounded.of(x) if isinstance(self.points, Rounded) else x
        while len(short) and len(references := self.points[start:stop]):
            for rows in torch.split(short, max(tile_size(x) // (4 * max(len(references), x.shape[1])), 256)):
                within = distance_offsets(points[rows], references).le_(reach[rows, None])
                found[rows] += within @ self.copies[start:stop]
            short, start, stop = short[found[short] < _NEIGHBOURS], stop, 2 * stop
        return found < _NEIGHBOURS


@dataclass(frozen=True, eq=False)
class _Directions:
    """The same search among the rows' directions from the origin."""

    frame: Frame
    neighbourhood: _Neighbourhood  # of unit vectors
    least_reach: float  # in the frame; without it a cluster around the origin would be taken for noise
    zero_length: float  # a row within it has no direction

    @classmethod
    def if_lengths_differ(cls, sample: Sample, frame: Frame, by_distance: _Neighbourhood) -> Self | None:
        # Further from the origin a short row is a wild one, and directions differ by little but rounding.
        if not sample.is_wide or frame.lengths(by_distance.centre[None]) ** 2 > by_distance.most_reach:
            return None
        lengths, directions = frame.polar(sample.x)
        if lengths.min() >= _SHORT * (usual := float(lengths.median())):
            return None
        zero_length = _NEGLIGIBLE * min(float(lengths.quantile(0.1)), math.sqrt(by_distance.least_reach))
        neighbourhood = _Neighbourhood.of(replace(sample, x=directions)[lengths > zero_length])
        return cls(frame, neighbourhood, max(by_distance.least_reach, (usual / 2) ** 2), zero_length)

    def isolated(self, x: Tensor, similarity: float) -> Tensor:
        lengths, directions = self.frame.polar(x)
        own_reach = self.least_reach / lengths.square().clamp_min_(1e-30)
        return self.neighbourhood.isolated(directions, similarity, own_reach) | (lengths <= self.zero_length)


@dataclass(frozen=True, eq=False)
class Isolation:
    """A row needs neighbours by distance and, where embeddings differ in length, also by direction.

    By distance alone a short row is near every other, so a few zero vectors would be neighbours to all noise.
    """

    by_distance: _Neighbourhood
    by_direction: _Directions | None

    @classmethod
    def of(cls, sample: Sample, frame: Frame) -> Self:
        by_distance = _Neighbourhood.of(sample)
        return cls(by_distance, _Directions.if_lengths_differ(sample, frame, by_distance))

    def strays(self, x: Tensor) -> Tensor:
        """A mask (m,) of the rows without close neighbours, junk among them."""
        return self._isolated(x, _CLOSE)

    def junk(self, x: Tensor) -> Tensor:
        """A mask (m,) of the rows that are no nearer to others than chance allows."""
        return self._isolated(x, self.by_distance.chance_similarity)

    def _isolated(self, x: Tensor, similarity: float) -> Tensor:
        isolated = self.by_distance.isolated(x, similarity)
        return isolated | self.by_direction.isolated(x, similarity) if self.by_direction else isolated
