"""A whole batch fit: sample, choose K, seed, run EM with restarts."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from streamgmm.errors import InputError
from streamgmm.mixture.em import Progress, Run, full_pass, iterate
from streamgmm.mixture.journal import Journal, Standing
from streamgmm.mixture.mstep import Recipe
from streamgmm.mixture.ranks import ALONE, Ranks
from streamgmm.mixture.rows import Array, Rows, all_weights, require_matrix
from streamgmm.mixture.sample import Sample, draw_sample
from streamgmm.mixture.selection import choose_count
from streamgmm.mixture.share import Share
from streamgmm.mixture.start import Start, start_run
from streamgmm.options import FitOptions

log = logging.getLogger("streamgmm")

_SAMPLE_ROWS = 32_768
_SAMPLE_ROWS_FOR_A_CLUSTER = 64
_MAX_SAMPLE_VALUES = 1 << 25


@dataclass(frozen=True, eq=False)
class Fit:
    rows: Rows
    sample: Sample
    recipe: Recipe
    run: Run


def fit_mixture(
    x: Array,
    options: FitOptions,
    device: torch.device,
    *,
    sample_weight: Array | None = None,
    start: Start | None = None,
    progress: Progress | None = None,
    sample_everything: bool = False,
    ranks: Ranks = ALONE,
    journal: Journal | None = None,
) -> Fit:
    """Fit the rows (N, D) of all ranks, which are read in blocks and never copied whole."""
    options, start = ranks.agree((options, start or Start()))
    progress, journal = progress or (lambda stage, done, total: None), journal or Journal()
    share = Share.of(x, ranks)
    require_matrix(share.x)
    count = start.count if options.n_components == "auto" else options.n_components
    weight, features = all_weights(share, sample_weight), share.x.shape[1]
    _require_rows(share.total, count or 1, weight)
    rng = np.random.default_rng(options.seed)
    size = share.total if sample_everything else _sample_size(count or 1, features)
    sample, frame = draw_sample(share, weight, size, options, device, rng)
    rows, recipe = Rows(share, weight, frame), Recipe.choose(options, features, frame.scale)

    def clusters() -> int:
        if count is None:
            # Counted with the default family: a more rigid one would spend several clusters on each topic.
            flexible = Recipe.choose(FitOptions(dtype=options.dtype), features, frame.scale)
            return choose_count(flexible, sample, rng, progress)
        if options.variational and start.count is None and start.anchors is None:
            # Variational EM takes hundreds of steps to empty a cluster that held-out rows reject at once.
            return min(count, choose_count(recipe, sample, rng, progress))
        return count

    def seed(standing: Standing) -> Run:
        # A restart draws from a stream of its own, so a resumed fit seeds it as an unbroken one would.
        own = np.random.default_rng([options.seed, standing.attempts]) if standing.attempts else rng
        return ranks.lead(
            lambda: start_run(recipe, sample, frame, standing.count, options.init, start, own, progress)
        )

    standing = journal.recall(rows, options, start) or Standing(ranks.lead(clusters))
    if len(sample.x) < standing.count and not ranks.rank:
        log.warning(
            "too few distinct rows: %d for %d clusters, so some stay empty", len(sample.x), standing.count
        )
    while standing.best is None or standing.attempts < options.n_init:
        standing = _attempt(
            rows, recipe, options, standing, standing.run or seed(standing), journal, progress
        )
    return Fit(rows, sample, recipe, standing.best)


def _attempt(
    rows: Rows,
    recipe: Recipe,
    options: FitOptions,
    standing: Standing,
    run: Run,
    journal: Journal,
    progress: Progress,
) -> Standing:
    """Take the run to its end, and keep it if it is the best so far."""
    tol = _default_tol(recipe, rows, standing.count) if options.tol is None else options.tol
    while len(run.lower_bounds) < options.max_iter and not run.converged:
        progress("EM", len(run.lower_bounds), options.max_iter)
        run = iterate(rows, recipe, run, tol)
        journal.note(replace(standing, run=run))
    if not run.lower_bounds:  # the stream must go on from the given parameters, not from the seeding
        run = replace(run, statistics=full_pass(rows, run.mixture, run.statistics, rows.weight)[0])
    run = _without_empty_clusters(recipe, run) if options.variational else run
    best = max(standing.best or run, run, key=lambda run: tuple(run.lower_bounds[-1:]))
    return Standing(standing.count, standing.attempts + 1, best)


def _without_empty_clusters(recipe: Recipe, run: Run) -> Run:
    used = run.statistics.count > 1e-6 * run.statistics.count.mean()
    if used.all():
        return run
    return replace(run, mixture=recipe.maximise(run.statistics[used]), statistics=run.statistics[used])


def _require_rows(rows: int, clusters: int, weight: Tensor | None) -> None:
    if rows < clusters:
        raise InputError(f"{rows} rows are too few for {clusters} clusters; give more rows or fewer clusters")
    if weight is not None and not weight.any():
        raise InputError("every sample_weight is zero; at least one must be a non-zero number")


def _default_tol(recipe: Recipe, rows: Rows, clusters: int) -> float:
    """Except in textbook EM, it grows with the dimensions, and with what fitting mere noise would gain."""
    features = rows.x.shape[1]
    from_noise = recipe.n_parameters(clusters, features) / (2 * max(rows.total_weight, len(rows)))
    return max(1e-3, 1e-4 * features, 0.01 * from_noise) if recipe.prior_strength else 1e-3


def _sample_size(clusters: int, features: int) -> int:
    wanted = max(_SAMPLE_ROWS, _SAMPLE_ROWS_FOR_A_CLUSTER * clusters)
    return max(min(wanted, _MAX_SAMPLE_VALUES // features), 8 * clusters)
