"""The rows that a fit is seeded and calibrated on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from streamgmm.mixture.linalg import allocate, spans, tile_size
from streamgmm.mixture.neighbours import comes_in_groups, neighbour_groups
from streamgmm.mixture.ranks import Ranks
from streamgmm.mixture.rows import Frame, fingerprints, require_finite, to_tensor
from streamgmm.mixture.runs import comes_in_runs, contiguous_folds
from streamgmm.mixture.shard import Shard
from streamgmm.mixture.table import Table
from streamgmm.options import FitOptions

FOLDS = 5
_MAX_NARROW_FEATURES = 32


@dataclass(frozen=True, eq=False)
class Sample(Table):
    """Distinct rows from all over the input, fold after fold, and in random order within each."""

    x: Tensor  # (n, D), in the frame
    weight: Tensor  # (n,): the total weight of each row's copies
    position: Tensor  # (n,): where a copy stands in the input
    fold: Tensor  # (n,): rows that are held out together
    complete: bool  # whether it stands for every row of the input
    in_runs: bool  # if not, the input's order has no effect
    in_groups: bool = False  # whether the folds keep near neighbours together

    def learned(self) -> "Sample":
        """Without the rows that weigh nothing, which only calibrate."""
        return self if self.weight.all() else self[self.weight > 0]

    @property
    def is_wide(self) -> bool:
        """Whether the rows are taken for embeddings. Narrower ones are often measurements."""
        return self.x.shape[1] > _MAX_NARROW_FEATURES

    @property
    def first_fold(self) -> int:
        """Its number of rows."""
        return int((self.fold == 0).sum())


def as_copies(weight: Tensor) -> Tensor:
    """How many rows (n,) each weight stands for, whatever their unit. A usual or a lighter row is one."""
    return (weight / weight.median()).clamp_min_(1)


def read_rows(shard: Shard, device: torch.device, position: Tensor) -> Tensor:
    """The rows at ascending positions among those of all ranks."""
    x, own = shard.x, shard.own(position)
    return shard.join(to_tensor(x[own.to(x.device)] if isinstance(x, Tensor) else x[own.numpy()], device))


def distinct(prints: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted distinct fingerprints, where each first stands, and which of them each row has."""
    values, copy_of = torch.unique(prints, return_inverse=True)
    places = torch.arange(len(prints), device=prints.device)
    first = torch.empty_like(values).scatter_reduce_(0, copy_of, places, "amin", include_self=False)
    return values, first, copy_of


def _chunks(x: Tensor) -> Iterator[slice]:
    return spans(len(x), tile_size(x) // (8 * x.shape[1]))


def _shuffled(raw: Tensor, first: Tensor, rng: np.random.Generator) -> Tensor:
    """A random order of the rows `raw[first]` that survives reordering, shifting or scaling the input."""
    direction = torch.from_numpy(rng.normal(size=raw.shape[1]) / raw.shape[1]).to(raw.device)
    along = torch.cat([raw[rows].double() @ direction for rows in _chunks(raw)])[first]
    return along.argsort(stable=True)[torch.from_numpy(rng.permutation(len(first))).to(raw.device)]


def draw_sample(
    shard: Shard,
    weight: Tensor | None,
    size: int,
    options: FitOptions,
    device: torch.device,
    rng: np.random.Generator,
) -> tuple[Sample, Frame]:
    """Up to `size` rows at random, with copies folded into one, and the frame around them."""
    usable = None if weight is None else weight.numpy().nonzero()[0]
    count = shard.total if usable is None else len(usable)
    drawn = np.arange(count) if count <= size else np.sort(rng.choice(count, size, replace=False))
    position = torch.from_numpy(shard.ranks.broadcast(drawn if usable is None else usable[drawn]))
    raw = read_rows(shard, device, position)
    require_finite(raw, position)
    # Hashed as float64, so that the same values give the same order whatever their type.
    _, first, copy_of = distinct(fingerprints(raw, torch.float64))
    order = _shuffled(raw, first, rng)
    frame = shard.ranks.broadcast(Frame.around(raw[first[order[:1024]]], options.normalize, options.dtype))
    fold = contiguous_folds(position.to(device)[first[order]], shard.total, FOLDS)
    in_runs = comes_in_runs(shard.total, lambda at: frame.transform(read_rows(shard, device, at)))
    if in_runs := shard.ranks.broadcast(in_runs and len(torch.unique(fold)) == FOLDS):
        fold, by_fold = fold.sort(stable=True)
        order = order[by_fold]
    else:
        fold = torch.arange(len(order), device=device) * FOLDS // len(order)
    first, copy_of = first[order], order.argsort()[copy_of]
    rows = allocate(raw[:0].to(frame.dtype), len(first))
    for some in _chunks(rows):
        rows[some] = frame.transform(raw.index_select(0, first[some]))
    copies = rows.new_ones(len(raw)) if weight is None else weight[position].to(rows)
    totals = rows.new_zeros(len(first)).index_add_(0, copy_of, copies)
    sample = Sample(rows, totals, position.to(device)[first], fold, count <= size, in_runs)
    return _regrouped(sample, shard.ranks), frame


def _regrouped(sample: Sample, ranks: Ranks) -> Sample:
    """If runs of related rows have been shuffled apart, the sample with each of them in one fold."""
    if sample.in_runs or not sample.is_wide or not ranks.compute_once(lambda: comes_in_groups(sample.x)):
        return sample
    fold = ranks.compute_once(lambda: neighbour_groups(sample.x)) % FOLDS
    return replace(sample, fold=fold, in_groups=True)[fold.argsort(stable=True)]
