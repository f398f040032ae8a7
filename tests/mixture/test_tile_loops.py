"""The compiled loops of full and diagonal EM, against float64 formulas at awkward shapes.

With NUMBA_CPU_NAME=generic, or NUMBA_CPU_NAME=haswell and NUMBA_CPU_FEATURES=+avx,+avx2,+fma,
in the environment, these test the narrow vectors of other processors.
"""

from dataclasses import replace

import pytest
import torch

from streamgmm.mixture import grouping
from streamgmm.mixture.estep import Mixture, expect
from streamgmm.mixture.families import Diagonal, Full, Spherical
from streamgmm.mixture.maps import AffineMaps, whiten
from streamgmm.mixture.simd import HAS_FAST_PAIRS

SHAPES = [(1, 1, 1), (70, 1, 3), (333, 2, 64), (1000, 5, 67), (700, 3, 130)]
every_shape = pytest.mark.parametrize(("rows", "clusters", "features"), SHAPES)


@pytest.fixture(autouse=True)
def _loops_for_any_size_in_three_threads(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(grouping, "_JOBS_FOR_A_LOOP", [(0, 0)])
    monkeypatch.setattr(grouping, "_LOOPS_ARE_FASTER", True)
    monkeypatch.setattr(grouping, "_threads", lambda items: 3)


def whiteners(clusters, features):
    return torch.eye(features) + torch.randn(clusters, features, features).tril() / (3 * features)


@every_shape
def test_norms_of_all_pairs_and_of_some(rows, clusters, features):
    maps, centres = whiteners(clusters, features), torch.randn(clusters, features)
    x, fast = torch.randn(features, rows).T, AffineMaps(maps, centres, triangular=True)
    wanted = torch.einsum("kmd,nkd->nkm", maps.double(), x.double()[:, None] - centres).square().sum(2)
    row, cluster = torch.randint(rows, (500,)), torch.randint(clusters, (500,))
    got = fast.squared_norms(x), fast.squared_norms_at(x, row, cluster)
    torch.testing.assert_close(got, (wanted, wanted[row, cluster]), rtol=2e-6, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize(("features", "scale"), [(64, 1), (67, 1e-3), (130, 100)])
@pytest.mark.parametrize("separation", [0, 0.5, 3])
def test_a_pass_in_int16_drops_only_pairs_that_cannot_matter(features, scale, separation):
    maps, centres = whiteners(12, features) / scale, separation * scale * torch.randn(12, features)
    x = centres[torch.randint(12, (900,))] + scale * torch.randn(900, features)
    x[0], x[1], x[2, 0], x[3] = 0, 1e8, 1e3 * scale, scale * maps[0, -1]
    fast, normaliser = AffineMaps(maps, centres, triangular=True), 10 * torch.randn(12)
    got, costs = fast.relevant_norms(x, normaliser, 5.0), fast.squared_norms(x) + normaliser
    kept = got.isfinite()
    assert kept[costs <= costs.amin(1, keepdim=True) + 5].all()
    torch.testing.assert_close((got + normaliser)[kept], costs[kept], rtol=1e-6, atol=1e-5)
    assert separation < 3 or not HAS_FAST_PAIRS or kept.float().mean() < 0.1


@pytest.mark.parametrize("features", [1, 2, 3, 64, 67, 130])
def test_whiteners_are_those_of_float64_and_a_singular_matrix_is_repaired(features):
    rows = torch.randn(4, 2 * features + 3, features) * torch.logspace(-2, 2, features)
    covariances, got = rows.mT @ rows, torch.empty(4, features, features)
    whiten(covariances, got, 4)
    assert torch.equal(got, got.tril())
    products = got.double() @ torch.linalg.cholesky(covariances.double())
    torch.testing.assert_close(products, torch.eye(features).double().expand_as(got), rtol=0, atol=2e-5)
    covariances[1, -1] = covariances[1, :, -1] = 0
    whiten(covariances, got, 4)
    assert got.isfinite().all()


def gaussians_of(family, means):
    shapes = {
        Full: whiteners(*means.shape),
        Diagonal: 0.8 + 0.4 * torch.rand(means.shape),
        Spherical: 0.9 + 0.2 * torch.rand(len(means)),
    }
    return family(means, shapes[family])


def assert_e_step_follows_the_formula(gaussians, x, weight):
    means, covariances = gaussians.means.double(), gaussians.covariances().double()
    if not isinstance(gaussians, Full):
        covariances = covariances.view(len(means), -1).expand_as(means).diag_embed()
    log_weights = torch.randn(len(means)).log_softmax(0)
    normal = torch.distributions.MultivariateNormal(means, (covariances + covariances.mT) / 2)
    log_joint = normal.log_prob(x.double()[:, None]) + log_weights
    share, deviations = log_joint.softmax(1) * weight[:, None], x.double()[:, None] - means
    scatter = torch.einsum("nk,nki,nkj->kij", share, deviations, deviations)
    wanted = {
        "count": share.sum(0),
        "first": torch.einsum("nk,nki->ki", share, deviations),
        "square": scatter.diagonal(dim1=1, dim2=2),
        "scatter": scatter,
    }
    got = gaussians.empty(gaussians.means, 0)
    for _ in range(2):  # the second must add to the first
        log_density = expect(Mixture(gaussians, log_weights), got, x, weight)
    assert float(log_density) == pytest.approx(float(log_joint.logsumexp(1) @ weight.double()), rel=1e-6)
    for name, value in got.sums().items():
        torch.testing.assert_close(value.double() / 2, wanted[name], rtol=2e-5, atol=2e-6 * len(x))


@every_shape
@pytest.mark.parametrize("family", [Full, Diagonal, Spherical])
@pytest.mark.parametrize("separation", [0.1, 3], ids=["overlapping", "apart"])
def test_a_weighted_e_step(family, separation, rows, clusters, features):
    means = separation * torch.randn(clusters, features)
    x = means[torch.randint(clusters, (rows,))] + torch.randn(rows, features)
    weight = torch.rand(rows) * (torch.arange(rows) % 5 < 4)
    assert_e_step_follows_the_formula(gaussians_of(family, means), x, weight)


def test_a_tiny_diagonal_cluster_far_from_zero_needs_no_float64():
    gaussians = gaussians_of(Diagonal, torch.tensor([[0.0], [0.3], [50]]).repeat(1, 40))
    gaussians = replace(gaussians, variances=gaussians.variances * torch.tensor([[1], [1], [1e-6]]))
    own = torch.randint(3, (600,))
    x = gaussians.means[own] + torch.randn(600, 40) * gaussians.variances[own].sqrt()
    assert_e_step_follows_the_formula(gaussians, x, torch.ones(600))
