"""The compiled loops of full and diagonal EM, against float64 formulas at awkward shapes.

With NUMBA_CPU_NAME=generic in the environment, these test the narrow vectors of other processors.
"""

from dataclasses import replace

import pytest
import torch

from streamgmm.mixture import grouping
from streamgmm.mixture.estep import Mixture, expect
from streamgmm.mixture.families import Diagonal, Full, Spherical
from streamgmm.mixture.maps import AffineMaps

SHAPES = [(1, 1, 1), (70, 1, 3), (333, 2, 64), (1000, 5, 67), (700, 3, 130)]
every_shape = pytest.mark.parametrize(("rows", "clusters", "features"), SHAPES)


@pytest.fixture(autouse=True)
def _loops_for_any_size_in_three_threads(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(grouping, "_MIN_ROWS_FOR_A_LOOP", 0)
    monkeypatch.setattr(grouping, "_MIN_PRODUCTS_FOR_A_LOOP", 0)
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
