"""Judging rows by models that have not learned them.

In many dimensions a cluster bends toward each of its own rows. So EM never moves a row out of the cluster
that it started in, and scores of training rows say little about unseen ones.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from streamgmm.mixture.em import EMState, full_pass
from streamgmm.mixture.estep import Mixture, Scores, assign, most_probable
from streamgmm.mixture.mstep import MStep
from streamgmm.mixture.neighbours import MAX_GROUP
from streamgmm.mixture.rows import Rows
from streamgmm.mixture.runs import contiguous_folds
from streamgmm.mixture.sample import FOLDS, Sample
from streamgmm.mixture.statistics import Responsibilities

_CONVERGED_SHARE = 0.005
_MAX_HELD_OUT = 32_768
_GROUPS_IN_A_TOPIC = 4  # at least; with fewer, one fold often holds all of a topic


def _held_out(
    mstep: MStep, x: Tensor, resp: Responsibilities, means: Tensor, fold: Tensor, passes: int
) -> Iterator[tuple[Mixture, Tensor]]:
    """For each fold in turn, the mixture of the rows in all others, and its own rows."""
    for held in torch.unique(fold).tolist():
        statistics = mstep.summarise(x, resp.weighted(fold != held), means, passes)
        yield mstep.maximise(statistics), x.index_select(0, (fold == held).nonzero()[:, 0])


def reassignments(
    mstep: MStep, sample: Sample, labels: Tensor, means: Tensor, rng: np.random.Generator
) -> Iterator[Tensor]:
    """Ever better labels, each round moving every row to the cluster that fits it best without it."""
    passes = mstep.rough_passes
    while True:
        fold = torch.from_numpy(rng.permutation(len(labels)) % FOLDS).to(labels.device)
        folds = _held_out(mstep, sample.x, Responsibilities.hard(labels, sample.weight), means, fold, passes)
        moved = torch.empty_like(labels)
        moved[fold.argsort(stable=True)] = torch.cat(
            [most_probable(mixture, x, exact=False) for mixture, x in folds]
        )
        emptied = torch.bincount(moved, minlength=len(means)) == 0
        previous, labels = labels, torch.where(emptied[labels], labels, moved)
        yield labels
        if int((labels != previous).sum()) <= _CONVERGED_SHARE * len(labels):
            return


def _folds(sample: Sample, cluster: Tensor) -> Tensor:
    """The sample's own, unless its groups of neighbours have turned out to be small topics."""
    if sample.in_groups and torch.bincount(cluster)[cluster].median() < _GROUPS_IN_A_TOPIC * MAX_GROUP:
        return torch.arange(len(cluster), device=cluster.device) % FOLDS
    return sample.fold


def out_of_fold_scores(mstep: MStep, rows: Rows, sample: Sample, em: EMState) -> tuple[Scores, Tensor]:
    """Scores of the sample's first rows (all, if it is complete) as if the run had never seen them.

    Also the cluster (n,) that the run itself gives each row of the sample.
    """
    score = partial(assign, exact=mstep.is_textbook)
    if sample.complete or sample.in_groups:  # outside the sample, a group's other rows are not known
        scores, resp = score(em.mixture, sample.x)
        resp, fold = resp.weighted(sample.weight), _folds(sample, scores.cluster)
        folds = _held_out(mstep, sample.x, resp, em.statistics.origin, fold, mstep.family.passes)
        unseen = Scores.join([score(mixture, x)[0] for mixture, x in folds])
        return unseen[fold.argsort(stable=True).argsort()], scores.cluster
    weight = sample.weight.new_ones(len(rows.x)) if rows.weight is None else rows.weight.clone()
    if sample.in_runs:
        held, place = slice(sample.first_fold), rows.shard.place
        position = torch.arange(place.start, place.stop, device=rows.device)
        weight[contiguous_folds(position, len(rows), FOLDS) == 0] = 0
    else:
        held = slice(max(min(len(rows) // FOLDS, _MAX_HELD_OUT), 1))
        weight[rows.shard.own(rows.shard.ranks.broadcast(sample.position[held]))] = 0
    statistics = mstep.family.empty(em.statistics.origin, mstep.rank)
    for _ in range(mstep.family.passes):
        statistics, _ = full_pass(rows, mstep, em.mixture, statistics, weight)
    unseen = score(mstep.maximise(statistics), sample.x[held])[0]
    return unseen, most_probable(em.mixture, sample.x, exact=mstep.is_textbook)
