"""The fast products and factorisations, against plain float64 formulas at awkward shapes."""

import pytest
import torch

from streamgmm.mixture import jacobi
from streamgmm.mixture.linalg import add_outer_sum, cholesky, even_spans, invert_lower, linear
from streamgmm.mixture.maps import AffineMaps


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("rows", "width", "outputs"), [(1, 3, 2), (333, 129, 257), (4096, 1, 700)])
def test_the_fast_product_is_a_product_whatever_the_strides(rows, width, outputs):
    x = torch.randn(width, rows).T
    weight, bias = torch.randn(outputs, 3, width)[:, 1], torch.randn(outputs, 3)[:, 1]
    wanted = x.double() @ weight.double().T + bias
    torch.testing.assert_close(linear(x, weight, bias).double(), wanted, rtol=0, atol=1e-4)


def test_a_failed_cholesky_is_repaired_for_that_matrix_alone():
    thin = torch.randn(100, 3)
    matrices = torch.stack([torch.eye(100) + 0.5, thin @ thin.T, torch.zeros(100, 100)])
    factors = cholesky(matrices)
    assert torch.equal(factors[0], torch.linalg.cholesky(matrices[:1])[0])
    torch.testing.assert_close(factors @ factors.mT, matrices, rtol=0, atol=0.01)
    torch.testing.assert_close(invert_lower(factors)[0] @ factors[0], torch.eye(100))
    assert invert_lower(factors).isfinite().all()


@pytest.mark.parametrize(
    ("rows", "height", "width"), [(1, 3, 2), (512, 32, 33), (1700, 130, 47), (1024, 5, 64)]
)
def test_the_outer_sum_adds_a_product(rows, height, width):
    left, right, total = torch.randn(rows, height), torch.randn(width, rows).T, torch.randn(height, width)
    wanted = total + left.double().T @ right.double()
    add_outer_sum(total, left, right)
    torch.testing.assert_close(total.double(), wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("clusters", "height", "width"),
    [(1, 1, 1), (3, 2, 2), (5, 100, 100), (37, 70, 70), (600, 5, 40), (40, 21, 90), (3, 190, 190)],
)
@pytest.mark.parametrize("rows", [1, 1100])
def test_affine_maps_give_the_norms_of_the_images(clusters, height, width, rows):
    maps, centres, x = (
        torch.randn(clusters, height, width),
        torch.randn(clusters, width),
        torch.randn(rows, width),
    )
    maps = maps.tril() if height == width else maps
    images = torch.einsum("kmd,nkd->nkm", maps.double(), x.double()[:, None] - centres)
    wanted, fast = images.square().sum(2), AffineMaps(maps, centres, triangular=height == width)
    torch.testing.assert_close(fast.squared_norms(x).double(), wanted, rtol=1e-4, atol=1e-4)
    for pairs in (0, 300):
        row, cluster = torch.randint(rows, (pairs,)), torch.randint(clusters, (pairs,))
        got = fast.squared_norms_at(x, row, cluster)
        torch.testing.assert_close(got.double(), wanted[row, cluster], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rows", [3073, 3500])
def test_packed_bands_give_the_same_norms_with_a_short_last_tile(rows):
    maps, x = torch.randn(520, 9, 9), torch.randn(rows, 9)
    got = AffineMaps(maps, torch.zeros(520, 9)).squared_norms(x)
    wanted = torch.einsum("kmd,nd->nkm", maps.double(), x.double()).square().sum(2)
    torch.testing.assert_close(got.double(), wanted, rtol=1e-4, atol=1e-4)


def test_gradients_pass_through_the_bands():
    fast = AffineMaps(torch.randn(40, 37, 37).tril().double(), torch.randn(40, 37).double(), triangular=True)
    assert torch.autograd.gradcheck(fast.squared_norms, torch.randn(2, 37).double().requires_grad_())


@pytest.mark.parametrize(
    ("total", "step", "lengths"), [(0, 64, []), (3, 64, [3]), (128, 64, [64, 64]), (1030, 1024, [544, 486])]
)
def test_even_spans_leave_no_short_end(total, step, lengths):
    assert [span.stop - span.start for span in even_spans(total, step)] == lengths


@pytest.mark.parametrize("size", [1, 2, 7, 16, 32])
def test_jacobi_finds_the_eigenvectors_of_each_matrix_whatever_is_beside_it(size):
    factors = torch.randn(70, size, 2 * size, generator=torch.Generator().manual_seed(0)) / size
    factors[0], factors[1, 1:] = 0, factors[1, :1]
    factors[2] *= torch.logspace(0, -3, size)[:, None]
    matrices = factors @ factors.mT
    matrices[3] = torch.eye(size)
    values, vectors = jacobi.eigh(matrices)
    close = {"atol": 4e-7 * size, "rtol": 2e-7}
    torch.testing.assert_close(values, torch.linalg.eigvalsh(matrices.double()).float(), **close)
    torch.testing.assert_close(vectors * values[:, None] @ vectors.mT, matrices, **close)
    torch.testing.assert_close(vectors @ vectors.mT, torch.eye(size).expand_as(vectors), **close)
    assert torch.equal(jacobi.eigh(matrices[5:6])[1], vectors[5:6])
