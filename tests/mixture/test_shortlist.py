"""Scoring by shortlist and the compiled loops, against float64 formulas over all clusters."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from model_helpers import Topics, fit, naive_scores

from streamgmm.mixture import grouping, rounding
from streamgmm.mixture.estep import Mixture, accumulate, assign, distances_between
from streamgmm.mixture.families import LowRank
from streamgmm.mixture.loops import to_bytes
from streamgmm.mixture.mstep import MStep
from streamgmm.mixture.statistics import Responsibilities


def drawn(clusters=120, features=100, rank=7, spacing=1.0, elongation=20.0, groups_apart=0.0, rows=1500):
    """A mixture, and rows of which a fifth lie between two of its clusters."""
    rng = np.random.default_rng(0)
    means = spacing * rng.normal(size=(clusters, features))
    means += groups_apart * rng.normal(size=(2, features))[np.arange(clusters) % 2]
    directions = np.linalg.qr(rng.normal(size=(clusters, features, rank))).Q.transpose(0, 2, 1)
    variances = 1 + elongation * rng.random((clusters, rank)) ** 3
    own = rng.integers(clusters, size=rows)
    along = rng.normal(size=(rows, rank)) * np.sqrt(variances[own] - 1)
    x = means[own] + rng.normal(size=(rows, features)) + np.einsum("nr,nrd->nd", along, directions[own])
    x[::5] += (means[own[::5] - 2] - means[own[::5]]) / 2
    parts = means, directions, variances, np.ones(clusters), np.log(rng.dirichlet(np.full(clusters, 3))), x
    *gaussians, log_weights, x = (torch.tensor(part, dtype=torch.float32) for part in parts)
    return Mixture(LowRank(*gaussians), log_weights), x


def naive_costs(mixture, x):
    gaussians = mixture.gaussians.map(torch.Tensor.double)
    normals = map(torch.distributions.MultivariateNormal, gaussians.means, gaussians.covariances())
    return -2 * (torch.stack([normal.log_prob(x.double()) for normal in normals], 1) + mixture.log_weights)


def quick(mixture, x):
    return assign(mixture, x, exact=False)[0]


def assert_same(scores, others):
    assert torch.equal(scores.cluster, others.cluster)
    assert torch.equal(scores.distance, others.distance)
    torch.testing.assert_close(scores.log_density, others.log_density)


@pytest.mark.parametrize(
    "shape", [{}, {"features": 67, "rank": 16}, {"groups_apart": 10}, {"groups_apart": 300}]
)
def test_listed_costs_are_exact_and_the_best_cluster_is_among_them(shape):
    mixture, x = drawn(**shape)
    costs, (row, cluster, listed) = naive_costs(mixture, x), mixture.shortlist.costs(x)
    np.testing.assert_allclose(listed, costs[row, cluster], rtol=1e-5)
    scores = quick(mixture, x)
    assert (scores.cluster == costs.argmin(1)).float().mean() >= 0.995
    assert ((scores.log_density - (-costs / 2).logsumexp(1)).abs() < 0.01).float().mean() >= 0.99
    assert ((scores.posterior - (-costs / 2).softmax(1).amax(1)).abs() < 0.01).float().mean() >= 0.99


def test_the_length_of_a_shortlist_does_not_grow_with_the_clusters():
    mixture, x = drawn(clusters=1000, rows=300)
    noise = 3 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    for rows in (x, noise):
        assert np.bincount(mixture.shortlist.pairs(rows.numpy())[0]).max() <= 40


@pytest.mark.parametrize("shape", [{"spacing": 0.2, "elongation": 100}, {"elongation": 1e6}, {"rank": 40}])
def test_clusters_that_differ_mostly_in_shape_are_scored_exactly(shape):
    mixture, x = drawn(**shape)
    assert_same(quick(mixture, x), assign(mixture, x)[0])


@pytest.mark.parametrize("size", [1, 3, 32, 257])
def test_a_row_gets_the_same_scores_in_any_batch(size):
    mixture, x = drawn(rows=600)
    parts = [quick(mixture, rows) for rows in x.split(size)]
    assert_same(type(parts[0]).join(parts), quick(mixture, x))


@pytest.mark.parametrize("features", [100, 3072])
def test_a_processor_without_fast_bytes_lists_the_same_clusters(features, monkeypatch):
    mixture, x = drawn(clusters=60, features=features, rows=200)
    x = torch.cat([x, mixture.gaussians.means.sign()]).numpy()  # the latter have the largest products
    pairs = mixture.shortlist.pairs(x)
    monkeypatch.setattr(rounding, "has_fast_int8", lambda: False)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(mixture)).shortlist.pairs(x), pairs)


def test_whole_numbers_are_within_half_a_step_and_their_products_fit_float32():
    x = np.random.default_rng(0).normal(size=(4, 8192)).astype(np.float32)
    x[1], x[2], x[3, 0] = 0, np.sign(x[2]), -1e8
    whole, (steps, squares) = np.empty(x.shape, np.int8), np.empty((2, 4), np.float32)
    to_bytes(x, whole, steps, squares)
    assert (np.abs(whole * steps[:, None] - x) <= 0.501 * steps[:, None]).all()
    assert (whole.astype(np.int64) ** 2).sum(1).max() < 2**24
    np.testing.assert_allclose(squares, (x.astype(np.float64) ** 2).sum(1), rtol=1e-5)


def test_rows_at_the_origin_at_a_mean_or_far_away_get_finite_scores():
    mixture, x = drawn()
    x = torch.cat([0 * x[:1], mixture.gaussians.means[:1], 1e8 * x[:1].sign()])
    scores = quick(mixture, x)
    assert scores.cluster[1] == 0
    assert all(column.isfinite().all() for column in scores.columns().values())


def test_threads_change_nothing(monkeypatch):
    mixture, x = drawn()
    alone, shared = quick(mixture, x), pickle.loads(pickle.dumps(mixture))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(grouping, "_ITEMS_FOR_A_THREAD", 100)
    with ThreadPoolExecutor(4) as callers:
        for scores in callers.map(quick, [shared] * 8, [x] * 8):
            assert_same(scores, alone)


def test_a_model_scores_by_shortlist_as_the_formula_does():
    topics = Topics(40, 96)
    model, x = fit(topics.rows(2000), 40), topics.rows(300)
    result, (cluster, posterior, log_density) = model.score(x), naive_scores(model, x)
    assert model.mixture.shortlist or not model.frame.centre.is_cpu
    np.testing.assert_array_equal(result.cluster_id, cluster)
    np.testing.assert_allclose(result.posterior, posterior, atol=1e-3)
    np.testing.assert_allclose(result.log_density, log_density, rtol=1e-4)


def test_distances_between_clusters_are_exact_for_the_nearest_and_never_understated():
    mixture, _ = drawn(clusters=150)
    allowance, means = torch.linspace(0, 60, 150), mixture.gaussians.means
    got, exact = distances_between(mixture, allowance), mixture.gaussians.distances(means)
    assert (got >= exact - 0.01).all()
    gaps = ((torch.maximum(d, d.T) - allowance).fill_diagonal_(torch.inf).amin(1) for d in (got, exact))
    torch.testing.assert_close(*gaps, rtol=1e-4, atol=0)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_compiled_sums_are_the_naive_ones(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    generator = torch.Generator().manual_seed(0)
    x, origin = torch.randn(3001, 67, generator=generator), torch.randn(9, 67, generator=generator)
    share = torch.rand(3001, 9, generator=generator)
    share *= share > torch.tensor([0, 0, 0, 0, 0.5, 0.9, 0.999, 1, 0.998])
    row, cluster = share.nonzero().T
    got = LowRank.empty(origin, 5)
    accumulate(LowRank, got, x, Responsibilities(row, cluster, share[row, cluster]))
    deviations = (x[:, None] - origin).double()
    scatter = torch.einsum("nk,nki,nkj->kij", share.double(), deviations, deviations)
    first = torch.einsum("nk,nki->ki", share.double(), deviations)
    wanted = first, scatter.diagonal(dim1=1, dim2=2), got.basis.double() @ scatter
    for value, naive in zip((got.first, got.square, got.scatter), wanted, strict=True):
        torch.testing.assert_close(value.double(), naive, rtol=1e-4, atol=0.01)


def test_passes_without_eigenvectors_end_where_those_in_float64_do():
    """The clusters have many rows, fewer than the rank, one or none."""
    x = torch.randn(304, 67, generator=torch.Generator().manual_seed(0)) * torch.linspace(3, 1, 67)
    cluster, mstep = torch.tensor([0] * 300 + [1] * 3 + [2]), MStep("lowrank", 5, 67.0, 1e-10)
    got, wanted = (
        mstep.summarise(rows, Responsibilities.hard(cluster, rows.new_ones(304)), rows[:20])
        for rows in (x, x.double())
    )
    torch.testing.assert_close(got.basis @ got.basis.mT, torch.eye(5).expand(20, 5, 5), atol=0.01, rtol=0)
    got, wanted = (mstep.maximise(part).gaussians.covariances().float() for part in (got, wanted))
    torch.testing.assert_close(got, wanted, atol=0.01, rtol=0)
