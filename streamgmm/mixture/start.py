"""Where EM starts: a partition of the sample, or the parameters that the user gives."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from streamgmm.errors import InputError
from streamgmm.mixture.crossfit import reassignments
from streamgmm.mixture.em import EMState, Progress
from streamgmm.mixture.estep import Mixture
from streamgmm.mixture.kmeans import nearest
from streamgmm.mixture.mstep import MStep
from streamgmm.mixture.rows import Array, Frame, to_tensor
from streamgmm.mixture.sample import Sample
from streamgmm.mixture.seeding import SEEDERS, grow_from
from streamgmm.mixture.selection import Choice
from streamgmm.mixture.statistics import Responsibilities

_MAX_REASSIGNMENTS = 6  # rounds; later ones move few rows
_REASSIGNMENTS_OF_TOPICS = 1  # round; a topic of several fragments has nearly its shape already
_ROWS_TO_OUTGROW_BIAS = 4  # for each cluster and dimension; with more, plain EM moves rows well enough


@dataclass(frozen=True, eq=False)
class Start:
    """Initial parameters in the user's units and scikit-learn's shapes. Any of them may be left out."""

    means: Array | None = None
    weights: Array | None = None
    precisions: Array | None = None
    kept_centres: Array | None = None
    """Centres of earlier clusters, which seeding keeps and adds to."""
    lower_bound: float = -math.inf
    """That of the fit which this one continues, so that its first step can already count as converged."""

    @property
    def count(self) -> int | None:
        return next((len(given) for given in (self.means, self.weights) if given is not None), None)


def overfits(rows: int, clusters: int, features: int) -> bool:
    """Whether each cluster bends so far toward its own rows that EM moves hardly any."""
    return rows < _ROWS_TO_OUTGROW_BIAS * clusters * features


def initial_state(
    mstep: MStep,
    sample: Sample,
    frame: Frame,
    choice: Choice,
    init: str,
    start: Start,
    rng: np.random.Generator,
    progress: Progress,
) -> EMState:
    progress("seeding", 0, _MAX_REASSIGNMENTS + 1)
    count, tree = choice.count, choice.tree
    if tree:
        labels, centres = tree.partition(tree.fragment_of(sample.x), count)
    else:
        centres = _centres(sample, frame, count, init, start, rng)
        labels = nearest(sample.x, centres)
    few_rows = count < len(sample.x) and overfits(len(sample.x), count, sample.x.shape[1])
    if start.means is None and mstep.prior_strength and few_rows and count > 1:
        rounds = reassignments(mstep, sample, labels, centres, rng)
        most = _REASSIGNMENTS_OF_TOPICS if tree else _MAX_REASSIGNMENTS
        for done, labels in zip(range(most), rounds, strict=False):  # noqa: B007
            progress("seeding", done + 2, _MAX_REASSIGNMENTS + 1)
    statistics = mstep.summarise(sample.x, Responsibilities.hard(labels, sample.weight), centres)
    return EMState(
        _overridden(mstep.maximise(statistics), start, centres, frame), statistics, start.lower_bound
    )


def _centres(
    sample: Sample, frame: Frame, count: int, init: str, start: Start, rng: np.random.Generator
) -> Tensor:
    if start.means is not None:
        return frame.transform_points(_given("means_init", start.means, (count, sample.x.shape[1]), frame))
    if len(sample.x) <= count:
        return sample.x[torch.arange(count, device=sample.x.device) % len(sample.x)]
    if start.kept_centres is not None and len(start.kept_centres) <= count:
        kept_centres = frame.transform_points(to_tensor(start.kept_centres, sample.x.device))
        return grow_from(kept_centres, sample.x, sample.weight, count, rng)
    return SEEDERS[init](sample.x, sample.weight, count, rng)


def _overridden(mixture: Mixture, start: Start, centres: Tensor, frame: Frame) -> Mixture:
    gaussians, log_weights = mixture.gaussians, mixture.log_weights
    if start.means is not None:
        gaussians = replace(gaussians, means=centres)
    if start.precisions is not None:
        shape = gaussians.covariance_shape(*gaussians.means.shape)
        precisions = _given("precisions_init", start.precisions, shape, frame) * frame.scale**2
        gaussians = gaussians.from_precisions(gaussians.means, precisions).map(lambda t: t.to(frame.dtype))
    if start.weights is not None:
        weights = _given("weights_init", start.weights, (len(mixture),), frame)
        if (weights < 0).any() or abs(float(weights.sum()) - 1) > 1e-4:
            raise InputError("weights_init must be 0 or more, and add up to 1")
        log_weights = weights.clamp_min(1e-30).log().to(frame.dtype)
    return Mixture(gaussians, log_weights)


def _given(name: str, values: Array, shape: tuple[int, ...], frame: Frame) -> Tensor:
    tensor = to_tensor(values, frame.centre.device).double()
    if tensor.shape != shape:
        raise InputError(f"{name} must have the shape {shape}, but has {tuple(tensor.shape)}")
    if not tensor.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity")
    return tensor
