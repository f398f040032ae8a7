"""Every family and every fast path, against scikit-learn or a naive float64 formula."""

from itertools import product

import numpy as np
import pytest
import torch
from model_helpers import (
    CLASSIC,
    FAMILIES,
    Topics,
    covariances,
    dense,
    fit,
    means,
    naive_log_joint,
    naive_scores,
    weights,
)
from scipy.special import logsumexp
from sklearn.mixture import GaussianMixture

from streamgmm.mixture.estep import Mixture, accumulate
from streamgmm.mixture.families import FAMILIES as BY_NAME
from streamgmm.mixture.families.rough import worth_a_rough_pass
from streamgmm.mixture.start import Start
from streamgmm.mixture.statistics import Responsibilities

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def unit_precisions(family, k, d):
    return {
        "full": np.tile(np.eye(d), (k, 1, 1)),
        "tied": np.eye(d),
        "diag": np.ones((k, d)),
        "spherical": np.ones(k),
    }[family]


def both_from_the_same_start(x, k, family, dtype="float64", **settings):
    start = Start(x[:k].astype(np.float64), np.full(k, 1 / k), unit_precisions(family, k, x.shape[1]))
    theirs = GaussianMixture(
        k,
        covariance_type=family,
        reg_covar=1e-5,
        means_init=start.means,
        weights_init=start.weights,
        precisions_init=start.precisions,
        init_params="random",
        **settings,
    ).fit(x.astype(np.float64))
    return fit(x, k, family, start=start, prior_strength=0, reg_covar=1e-5, dtype=dtype, **settings), theirs


@pytest.mark.parametrize("family", CLASSIC)
@pytest.mark.parametrize(("features", "separation"), [(1, 3), (7, 0.3), (40, 0.5)])
def test_textbook_em_follows_scikit_learn_step_for_step(family, features, separation):
    x = Topics(4, features, separation).rows(1500)
    ours, theirs = both_from_the_same_start(x, 4, family, tol=0, max_iter=12)
    np.testing.assert_allclose(ours.summary.lower_bounds, theirs.lower_bounds_, rtol=0, atol=1e-6)
    np.testing.assert_allclose(weights(ours), theirs.weights_, rtol=0, atol=1e-6)
    np.testing.assert_allclose(means(ours), theirs.means_, rtol=0, atol=1e-6)
    np.testing.assert_allclose(covariances(ours), theirs.covariances_, rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", CLASSIC)
def test_textbook_em_stops_when_scikit_learn_does(family):
    ours, theirs = both_from_the_same_start(Topics(3, 5, 1).rows(900), 3, family)
    assert (ours.summary.n_iter, ours.summary.converged) == (theirs.n_iter_, theirs.converged_)


@pytest.mark.parametrize("family", CLASSIC)
@pytest.mark.parametrize("separation", [0, 2], ids=["dense responsibilities", "sparse responsibilities"])
def test_float32_em_over_many_blocks_stays_close_to_float64(family, separation, monkeypatch):
    monkeypatch.setattr("streamgmm.mixture.rows._MAX_CPU_BLOCK_ROWS", 2100)
    x = Topics(12, 130, separation).rows(5000)
    ours, theirs = both_from_the_same_start(x / 4, 12, family, "float32", tol=0, max_iter=1)
    np.testing.assert_allclose(ours.summary.lower_bounds, theirs.lower_bounds_, rtol=0, atol=1e-3)
    np.testing.assert_allclose(means(ours), theirs.means_, rtol=0, atol=1e-4)
    np.testing.assert_allclose(covariances(ours), theirs.covariances_, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("k", "features", "separation"), [(1, 1, 1), (5, 2, 1), (7, 33, 0.2), (40, 200, 0.2), (40, 200, 0.9)]
)
def test_scores_equal_the_naive_formula(family, k, features, separation, monkeypatch):
    monkeypatch.setattr(Mixture, "shortlist", None)  # which is not exact, and has its own tests
    topics = Topics(k, features, separation)
    model = fit(topics.rows(60 * k), k, family, max_iter=2, init="random", prior_strength=features / 4)
    x = np.concatenate([topics.rows(600), topics.strays(40)])
    cluster, posterior, log_density = naive_scores(model, x)
    for rows in (slice(None), slice(1)):
        got, clear = model.score(x[rows]), posterior[rows] > 0.51
        np.testing.assert_array_equal(got.cluster_id[clear], cluster[rows][clear])
        np.testing.assert_allclose(got.posterior, posterior[rows], atol=1e-3)
        np.testing.assert_allclose(got.log_density, log_density[rows], rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("family", ["full", "tied"])
def test_given_precisions_with_strong_correlations(family):
    rng = np.random.default_rng(0)
    covariance = 0.999 + 0.001 * np.eye(6) + np.diag(rng.random(6)) * 1e-3
    centres, x = rng.normal(size=(2, 6)), rng.multivariate_normal(np.zeros(6), covariance, 200)
    covariance = dense(covariance, "tied", 2, 6)
    precisions = np.linalg.inv(covariance if family == "full" else covariance[0])
    model = fit(
        x, 2, family, start=Start(centres, np.array([0.3, 0.7]), precisions), max_iter=0, dtype="float64"
    )
    wanted = logsumexp(naive_log_joint(x, [0.3, 0.7], centres, covariance), axis=1)
    np.testing.assert_allclose(model.score(x).log_density, wanted, rtol=1e-8)


def test_low_rank_finds_the_maximum_likelihood_factors():
    x = Topics(1, 30).rows(3000).astype(np.float64)
    model = fit(x, 1, "lowrank", rank=3, prior_strength=0, reg_covar=0, dtype="float64", tol=0, max_iter=40)
    values, vectors = np.linalg.eigh(np.cov(x.T, bias=True))
    values[:-3] = values[:-3].mean()  # Tipping and Bishop's closed form
    np.testing.assert_allclose(covariances(model)[0], vectors * values @ vectors.T, atol=1e-6)


def test_low_rank_state_grows_with_the_rank_and_not_with_the_square_of_the_width():
    model = fit(Topics(6, 1536).rows(300), 6, max_iter=1)
    arrays = model.snapshot(private=False).arrays.values()
    assert model.covariance_type == "lowrank"
    assert sum(array.size for array in arrays) < 5 * 6 * 1536 * model.rank


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(3))
def test_statistics_of_parts_add_up_to_the_naive_sums(family, seed):
    rng = np.random.default_rng(seed)
    n, k, d = rng.integers(2, 900), rng.integers(1, 9), rng.integers(3, 60) + 50 * seed
    x, origin = torch.tensor(rng.normal(size=(n, d))), torch.tensor(rng.normal(size=(k, d)))
    share = torch.tensor(rng.random((n, k)) * (rng.random((n, k)) < 0.4))
    got = BY_NAME[family].empty(origin, 2)
    for part in (slice(n // 3), slice(n // 3, n)):
        row, cluster = share[part].nonzero().T
        accumulate(BY_NAME[family], got, x[part], Responsibilities(row, cluster, share[part][row, cluster]))
    deviations = x[:, None] - origin
    scatter = torch.einsum("nk,nki,nkj->kij", share, deviations, deviations)
    wanted = {
        "count": share.sum(0),
        "first": torch.einsum("nk,nki->ki", share, deviations),
        "square": scatter.diagonal(dim1=1, dim2=2),
        "scatter": scatter if got.basis is None else got.basis @ scatter,
        "pooled": scatter.sum(0),
        "pooled_count": share.sum(),
    }
    for name, value in got.sums().items():
        torch.testing.assert_close(value, wanted[name])


@pytest.mark.parametrize("family", FAMILIES)
def test_coloured_noise_has_the_covariance(family):
    model = fit(Topics(2, 5).rows(500), 2, family, rank=2, dtype="float64")
    factor = (
        model.mixture.gaussians.colour(1, torch.eye(5).to(model.frame.centre)).cpu().numpy()
        * model.frame.scale
    )
    np.testing.assert_allclose(factor.T @ factor, dense(covariances(model), family, 2, 5)[1], atol=1e-9)


@pytest.mark.parametrize(
    ("family", "clusters", "seed"), [*product(["full", "lowrank"], [48], range(4)), ("lowrank", 520, 2)]
)
def test_pruning_drops_only_clusters_that_cannot_matter(family, clusters, seed):
    topics = Topics(clusters, 192, [1.2, 1.5, 2, 4][seed], seed)
    units = np.geomspace(1, 3**seed, 192, dtype=np.float32)
    model = fit(topics.rows(2500) * units, clusters, family, max_iter=1, init="random", prior_strength=30)
    between = (topics.rows(100) + topics.rows(100)) / 2
    x = model.frame.transform(
        torch.tensor(np.concatenate([topics.rows(500), between]) * units).to(model.frame.centre.device)
    )
    gaussians, normaliser = model.mixture.gaussians, model.mixture.normaliser
    exact, got = (
        gaussians.map(torch.Tensor.double).distances(x.double()),
        gaussians.relevant_distances(x, normaliser, 28),
    )
    matters = exact + normaliser <= (exact + normaliser).amin(1, keepdim=True) + 28
    assert got[matters].isfinite().all()
    torch.testing.assert_close(got[got.isfinite()].double(), exact[got.isfinite()], rtol=1e-3, atol=0.01)
    if family == "full" or worth_a_rough_pass(x, clusters):
        assert got.isinf().float().mean() > 0.5


@pytest.mark.parametrize("family", FAMILIES)
def test_solving_undoes_a_clusters_covariance(family):
    gaussians = fit(Topics(3, 20, 1).rows(600), 3, family, dtype="float64").clusters.gaussians
    vector, covariance = np.random.default_rng(0).normal(size=20), gaussians.covariances().numpy()
    solved = gaussians.solve(1, torch.from_numpy(vector)).numpy()
    np.testing.assert_allclose(dense(covariance, family, 3, 20)[1] @ solved, vector, atol=1e-8)
