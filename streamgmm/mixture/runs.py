"""Input that comes in short runs of related rows, such as the chunks of a document or the turns of a chat.

Later traffic brings other runs, so a row is not unseen by a model that has learned its neighbours.
Long runs are another matter: they are topics in a sorted export, and will come again.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_NEXT, _LATER = 1, 8  # lags: in a run, neighbours are much more similar than rows eight apart
_MIN_PROBES, _MAX_PROBES = 64, 1024
MIN_ROWS = _MIN_PROBES * (_LATER + 1)
"""Fewer never count as runs."""
_MIN_SIMILARITY = 0.1  # a cosine
_COPY = 1 - 1e-6  # a cosine; 1 but for rounding
_STANDARD_ERRORS = 4
_SEGMENT_ROWS = 128  # rows; few runs are cut by holding out so many together
_SEGMENTS_IN_A_FOLD = 4


def comes_in_runs(count: int, read: Callable[[Tensor], Tensor]) -> bool:
    """Of `count` rows, of which `read` gives those at ascending positions."""
    step = max(count // _MAX_PROBES, _LATER + 1)
    starts = torch.arange(count // step, device="cpu") * step
    if len(starts) < _MIN_PROBES:
        return False
    x = read((starts[:, None] + starts.new_tensor([0, _NEXT, _LATER])).flatten())
    triples = (x - x.mean(0)).view(len(starts), 3, -1)
    lengths = torch.linalg.vector_norm(triples, dim=2).clamp_min(1e-12)
    cosines = torch.linalg.vecdot(triples[:, :1], triples[:, 1:]) / (lengths[:, :1] * lengths[:, 1:])
    near, far = cosines[(cosines < _COPY).all(1)].T  # copies are folded into one anyway
    if len(near) < _MIN_PROBES:
        return False
    fading = near - far
    noise = _STANDARD_ERRORS * fading.std() / len(fading) ** 0.5
    return bool(near.mean() > _MIN_SIMILARITY and fading.mean() > max(near.mean() / 2, noise))


def contiguous_folds(position: Tensor, count: int, folds: int) -> Tensor:
    """The fold of each of these positions among `count`, such that neighbours stay together."""
    return position // min(max(count // (folds * _SEGMENTS_IN_A_FOLD), 1), _SEGMENT_ROWS) % folds
