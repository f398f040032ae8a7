"""Small groups of related rows, such as the chunks of a document, in an input that has been shuffled.

Their rows are one another's nearest neighbours. Among independent rows that relation is less often mutual,
because those at the edge of a topic point inwards and nothing points back.
"""

import math

import numpy as np
import torch
from torch import Tensor

from streamgmm.mixture.kmeans import distance_offsets, offsets_in_chunks, rounded_for
from streamgmm.mixture.linalg import spans, squared_norms
from streamgmm.mixture.rounding import Points, Rounded
from streamgmm.mixture.searching import counts_below, smallest

_MIN_ROWS = 3000  # with fewer, ordinary topics are small groups too
_MIN_PROBES = 1024  # rows; they give the mutual share to within 0.01
_PROBED_PAIRS = 1 << 24  # a small input can afford more
_PROBES_AT_A_TIME = 128
_STANDARD_ERRORS = 3  # under the mutual share; more probes would hardly ever make up for so many
_NEIGHBOURS = 8  # of a row, that it may be linked to; about the chunks of a document
_MUTUAL_SHARE = 0.89  # of rows; independent texts reach 0.88, and chunks of articles start at 0.90
_TOPICS = 128  # rounding must resolve the rows of a topic, but need not those of a group
MAX_GROUP = 12  # rows; a larger one may be a whole topic, which will come again


def nearest_rows(queries: Points, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The squared distances and positions (m, count) of each query's nearest rows, the nearest first."""
    chunks = offsets_in_chunks(queries, x)
    offsets, positions = zip(*(smallest(chunk, count) for chunk in chunks), strict=True)
    squares = queries.squares if isinstance(queries, Rounded) else squared_norms(queries)
    return torch.cat(offsets).add_(squares[:, None]).clamp_min_(0), torch.cat(positions)


def comes_in_groups(x: Tensor) -> bool:
    """Whether nearly each of these distinct rows, in random order, is a neighbour of its nearest one."""
    if len(x) < _MIN_ROWS:
        return False
    probes, mutual = min(max(_PROBED_PAIRS // len(x), _MIN_PROBES), len(x)), 0
    points = rounded_for(x, len(x) // MAX_GROUP)
    for some in spans(probes, _PROBES_AT_A_TIME):
        closest = smallest(distance_offsets(x[some], points), 2)[1][:, 1]
        offsets = distance_offsets(x[closest], points)
        mutual += int((counts_below(offsets, offsets[:, some].diagonal()[:, None]) <= _NEIGHBOURS).sum())
        error = math.sqrt(_MUTUAL_SHARE * (1 - _MUTUAL_SHARE) * some.stop)
        if mutual < _MUTUAL_SHARE * some.stop - _STANDARD_ERRORS * error:
            return False
    return mutual > _MUTUAL_SHARE * probes


def neighbour_groups(x: Tensor) -> Tensor:
    """The first row (n,) of each row's group. Mutual neighbours are joined, the closest first."""
    nearest = nearest_rows(rounded_for(x, _TOPICS), x, _NEIGHBOURS + 1)  # with the row itself
    distances, positions = (found.cpu().numpy() for found in nearest)
    rows = np.arange(len(x))
    row, rank = np.nonzero((positions[positions] == rows[:, None, None]).any(2) & (positions > rows[:, None]))
    order = distances[row, rank].argsort(kind="stable")
    group, members = rows.copy(), [[first] for first in rows.tolist()]
    for pair in zip(row[order], positions[row, rank][order], strict=True):
        kept, absorbed = sorted(group[list(pair)])
        if kept != absorbed and len(members[kept]) + len(members[absorbed]) <= MAX_GROUP:
            group[members[absorbed]] = kept
            members[kept] += members[absorbed]
    return torch.from_numpy(group).to(x.device)
