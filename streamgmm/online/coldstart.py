"""Starting with no model. On too few rows a model is provisional: it keeps them, and is refitted."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamgmm.errors import InputError
from streamgmm.mixture.fit import fit_mixture
from streamgmm.mixture.rows import Array, fingerprints, finite_rows, require_matrix, to_tensor
from streamgmm.online.block import Block, Indexed, objects, on_device, on_host
from streamgmm.online.founding import Founding, found
from streamgmm.online.inheritance import inherit_ids
from streamgmm.online.scoring import Incoming
from streamgmm.online.state import State
from streamgmm.options import FitOptions, StreamOptions
from streamgmm.results import Result

LEAST_ROWS_FOR_A_CLUSTER = 4
_NEAR_ENOUGH = 0.9  # of the rows wanted, so that a few repeats among them cost no further fit


def bootstrap_rows(options: FitOptions) -> int:
    """How many distinct rows a cold start wants for a model that is not provisional."""
    return max(4096, 0 if options.n_components == "auto" else 16 * options.n_components)


def bootstrap(
    x: Array,
    options: FitOptions,
    stream: StreamOptions,
    device: torch.device,
    ids: Sequence[Any] | None,
    texts: Sequence[str | None] | None,
    errors: Mapping[int, str] | None,
) -> tuple[State, Result]:
    require_matrix(x)
    raw = to_tensor(x, device)
    good = np.setdiff1d(np.flatnonzero(on_host(finite_rows(raw))), np.array(list(errors or ()), np.int64))
    if not len(good):
        raise InputError(f"a model needs at least 1 good row to start from, but {len(x)} rows gave 0")
    _, first, copy_of = np.unique(on_host(fingerprints(raw))[good], return_index=True, return_inverse=True)
    distinct, copy_of = np.unique(good[first][copy_of], return_inverse=True)  # in their order, for its runs
    ids = range(len(x)) if ids is None else ids
    labels = (objects(given, len(x))[distinct] for given in (ids, texts))
    founding = _fit(raw[on_device(distinct, raw)], options, stream, *labels)

    model, scores = founding.state, np.zeros(len(distinct))
    scores[on_host(founding.sample.position)] = founding.unseen_scores
    batch = Incoming.of(raw, model, errors, ids, texts)
    rows = batch.score(slice(0, len(x)), model)
    usual = ~rows.notes["odd_norm"][good]
    batch.set_scores(good[usual], scores[copy_of[usual]], stream.false_alarm_rate)
    model.clock = len(x)
    _begin(model, rows[distinct])
    return model, batch.finish()


def rows_until_refit(model: State) -> int:
    held = sum(int(rows.notes["fresh"].sum()) for rows in model.learner.waiting)
    return max(_rows_for_next_fit(model) - held, 8)


def refit(model: State) -> None:
    """Fit a provisional model again, under the same IDs, if its rows have doubled."""
    rows = Block.join(model.learner.waiting)
    rows = rows[rows.notes["fresh"]]
    model.learner.waiting = [rows]
    if len(rows) < _NEAR_ENOUGH * _rows_for_next_fit(model):
        return
    x = model.frame.leave(rows.x)
    founding = _fit(x, model.options, model.stream, rows.ids, rows.texts)
    inherit_ids(founding, model)
    for name in ("summary", "frame", "learner", "repeats", "provisional"):
        setattr(model, name, getattr(founding.state, name))
    model.version += 1
    _begin(model, replace(rows, x=model.frame.place(x)))


def _rows_for_next_fit(model: State) -> int:
    return min(2 * model.summary.n_rows, bootstrap_rows(model.options))


def _fit(x: Tensor, options: FitOptions, stream: StreamOptions, ids: Indexed, texts: Indexed) -> Founding:
    """On distinct rows, which may be too few for the clusters that were asked for."""
    started, count = time.perf_counter(), options.n_components
    if count != "auto":
        count = min(count, max(len(x) // LEAST_ROWS_FOR_A_CLUSTER, 1))
    fit = fit_mixture(x, replace(options, n_components=count), x.device, sample_everything=True)
    founding = found(fit, options, stream, ids, texts, started)
    founding.state.provisional = len(x) < _NEAR_ENOUGH * bootstrap_rows(options)
    return founding


def _begin(model: State, fitted_on: Block) -> None:
    """Date the fit to the present clock."""
    learner = model.learner
    learner.updated_at = learner.clusters.roster["last_learned"] = learner.memory.slots["clock"] = model.clock
    if model.provisional:
        fitted_on.notes["fresh"] = True
        learner.waiting = [fitted_on]
