"""Searches among rows, rounded or not, against float64."""

import numpy as np
import pytest
import torch

from streamgmm.mixture.kmeans import distance_offsets, kmeans_plus_plus, nearest, rounded_for
from streamgmm.mixture.rounding import RELATIVE_ERROR, Rounded
from streamgmm.mixture.rows import fingerprints, rounded_fingerprints


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("features", [128, 1536])
def test_distances_from_rounded_rows_are_within_the_stated_error(features):
    x, centres = torch.randn(2, 200, features)
    squares = x.square().sum(1, keepdim=True)
    got = distance_offsets(Rounded.of(x), centres) + squares
    errors = (got - torch.cdist(x.double(), centres.double()) ** 2).abs()
    assert (errors < RELATIVE_ERROR * squares).float().mean() > 0.99


@pytest.mark.parametrize("prepare", [torch.clone, Rounded.of])
def test_seeding_with_twice_the_centres_misses_none_of_many_tight_blobs(prepare):
    blob = torch.arange(4000) % 100
    x = torch.randn(100, 128)[blob] + 0.01 * torch.randn(4000, 128)
    centres = kmeans_plus_plus(x, torch.ones(4000), 200, np.random.default_rng(0), points=prepare(x))
    labels = nearest(prepare(x), centres)
    assert len(set(zip(labels.tolist(), blob.tolist(), strict=True))) == len(labels.unique())


def test_rows_are_not_rounded_where_that_would_blur_their_groups():
    x = torch.randn(50, 128).repeat(100, 1) + 1e-3 * torch.randn(5000, 128)
    assert rounded_for(x, 500) is x


def test_fingerprints_are_the_same_in_every_release():
    """Stored models hold them."""
    x = torch.tensor([[1.5, -0.0, -3e20], [1.5, 0.0, -3e20], [0.0, 1.5, -3e20]])
    multipliers = [int(raw) | 1 for raw in np.random.PCG64(0).random_raw(3)]
    words = (x + 0.0).view(torch.int32).tolist()
    wanted = [sum(w * m for w, m in zip(row, multipliers, strict=True)) % 2**64 for row in words]
    assert fingerprints(x).numpy().view(np.uint64).tolist() == wanted
    assert wanted[0] == wanted[1] != wanted[2]


@pytest.mark.parametrize("scale", [1, 0.37, 1e9])
def test_compiled_fingerprints_of_rounded_rows_are_the_plain_ones(scale):
    x = 3 * torch.randn(500, 67)
    x[0], x[1] = torch.arange(67) - 30.5, -0.1  # ties, and negative zeros
    assert torch.equal(rounded_fingerprints(x, scale), fingerprints((x * scale).round()))
