"""Full-batch EM over blocks of rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from streamgmm.mixture.estep import Mixture, expect
from streamgmm.mixture.mstep import Recipe
from streamgmm.mixture.rows import Rows
from streamgmm.mixture.statistics import Statistics

Progress = Callable[[str, int, int], None]
"""Told the stage, and how many of its steps are done out of at most how many."""


@dataclass(frozen=True, eq=False)
class Run:
    """Where EM stands."""

    mixture: Mixture
    statistics: Statistics  # settled; those that the mixture was estimated from
    bound: float = -math.inf  # the latest, which the next step must improve on
    lower_bounds: tuple[float, ...] = ()  # the mean log-density before each M-step, in the user's units
    converged: bool = False


def full_pass(
    rows: Rows, mixture: Mixture, statistics: Statistics, weight: Tensor | None
) -> tuple[Statistics, Tensor]:
    """One E-step: settled statistics, gathered in the place of these, and the log-density."""
    statistics.clear()
    log_density = torch.zeros((), dtype=torch.float64, device=rows.device)
    for place, block in rows.blocks():
        log_density += expect(mixture, statistics, block, None if weight is None else weight[place])
    rows.share.ranks.add(statistics.sums().values(), log_density)
    statistics = mixture.gaussians.settle(statistics)
    if statistics.basis is not None:  # the next sums add only if every rank chose the same eigenvectors
        rows.share.ranks.align(statistics.basis)
    return statistics, log_density


def iterate(rows: Rows, recipe: Recipe, run: Run, tol: float) -> Run:
    """One E-step and one M-step. Consumes the run's statistics."""
    statistics, log_density = full_pass(rows, run.mixture, run.statistics, rows.weight)
    mixture = recipe.maximise(statistics)
    bound = float(log_density) / rows.total_weight - rows.frame.log_volume
    return Run(mixture, statistics, bound, (*run.lower_bounds, bound), abs(bound - run.bound) < tol)
