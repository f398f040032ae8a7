"""A fit on rows with junk among them is held to the fit on the clean rows alone."""

import numpy as np
import pytest
import torch
from model_helpers import FAMILIES, Topics, fit, means, weights
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

from streamgmm.mixture import fit as fitting
from streamgmm.mixture.neighbours import nearest_rows
from streamgmm.online.model import Model
from streamgmm.options import FitOptions


def noise(topics, rows):
    return topics.finish(topics.rng.normal(size=(rows, topics.centres.shape[1])))


def dirty_rows(topics, clean):
    """With 30 rows of noise, a wild row, and 1,500 copies of a row that differ by an embedder's rounding."""
    copies = clean[:1] + 1e-7 * topics.rng.normal(size=(1500, clean.shape[1])).astype(np.float32)
    return topics.mix(clean, noise(topics, 30), clean[:1] * 1e4, copies)


@pytest.mark.parametrize("rows", [300, 3072, 3199], ids=["few", "whole blocks", "blocks and a rest"])
def test_nearest_rows_agree_with_scipy(rows):
    x = np.random.default_rng(0).normal(size=(rows, 7))
    distances, positions = nearest_rows(torch.tensor(x[:200]), torch.tensor(x), 5)
    wanted = cdist(x[:200], x, "sqeuclidean")
    np.testing.assert_array_equal(positions, wanted.argsort(1)[:, :5])
    np.testing.assert_allclose(distances, np.sort(wanted, 1)[:, :5], atol=1e-9)


@pytest.mark.parametrize("count", [6, "auto"])
@pytest.mark.parametrize("family", FAMILIES)
def test_junk_gets_no_cluster_bends_none_and_sets_no_threshold(family, count):
    topics = Topics(6, 128, unit=True)
    clean, (unseen, topic) = topics.rows(1000), topics.draw(2000)
    model, wanted = fit(dirty_rows(topics, clean), count, family), fit(clean, count, family)
    result = model.score(unseen)
    assert model.n_clusters == 6
    assert adjusted_rand_score(topic, result.cluster_id) > 0.99
    assert cdist(means(wanted), means(model)).min(1).max() < 0.02
    assert 0.002 < result.is_anomaly.mean() < 0.03
    assert model.score(noise(topics, 200)).is_anomaly.all()
    assert (model.summary.n_isolated, model.summary.n_copies) == (31, 1498)


@pytest.mark.parametrize("length", [0, 1e-7, 0.01])
def test_zero_vectors_are_junk_and_hide_no_noise(length):
    topics = Topics(6, 384, separation=1.1, unit=True)
    model = fit(topics.mix(topics.rows(1000), noise(topics, 30), length * noise(topics, 20)), "auto")
    assert (model.n_clusters, model.summary.n_isolated) == (6, 50)
    assert model.score(noise(topics, 200)).is_anomaly.all()


def test_noise_is_junk_among_rows_of_uneven_length():
    topics = Topics(6, 256, unit=True)
    clean = topics.rows(2000) * topics.rng.lognormal(0, 0.4, (2000, 1)).astype(np.float32)
    assert fit(clean, 6).summary.n_isolated == 0
    assert fit(topics.mix(clean, noise(topics, 60)), 6).summary.n_isolated == 60


@pytest.mark.parametrize(("separation", "width"), [(1, 1), (10, 1), (10, 2), (1000, 1)])
@pytest.mark.parametrize("features", [48, 384])
def test_a_rare_cluster_around_the_origin_is_learned(features, separation, width):
    rng = np.random.default_rng(0)
    centres = np.r_[np.zeros((1, features)), separation * rng.normal(size=(4, features))]
    topic = np.repeat(range(5), [100, 500, 500, 500, 500])
    x = centres[topic] + rng.normal(size=(len(topic), features)) * np.where(topic, 1, width)[:, None]
    model = fit(x, 5)
    assert model.summary.n_isolated == 0
    assert adjusted_rand_score(topic, model.score(x).cluster_id) > 0.99


def test_junk_outside_the_sample_is_set_aside_too(monkeypatch):
    monkeypatch.setattr(fitting, "_SAMPLE_ROWS", 600)
    topics = Topics(6, 128, unit=True)
    model = fit(dirty_rows(topics, topics.rows(3000)), 6)
    assert model.summary.n_isolated == 31
    np.testing.assert_allclose(weights(model), 1 / 6, atol=0.03)


def test_a_heavy_sample_weight_is_treated_as_copies():
    x = Topics(4, 48).rows(400)
    copies = np.r_[900, np.ones(399, int)]
    weighted, repeated = fit(x, 4, sample_weight=copies), fit(np.repeat(x, copies, axis=0), 4)
    np.testing.assert_allclose(means(weighted), means(repeated), atol=1e-4)
    assert weights(weighted).max() < 0.35


def test_a_recurring_text_is_learned_but_a_stuck_embedder_is_not():
    topics = Topics(6, 384, unit=True)
    fixed = topics.finish(0.45 * topics.rows(1) + noise(topics, 1))
    recurring = np.repeat(np.r_[fixed, noise(topics, 1)], 100, axis=0)
    model = fit(topics.mix(topics.rows(600), recurring), "auto")
    assert model.summary.n_isolated == 100
    assert model.score(recurring[-1:]).is_anomaly.all()


def test_copies_of_a_measurement_are_a_peak():
    x = np.r_[np.random.default_rng(0).normal(size=(700, 2)), np.full((300, 2), 500.0)]
    np.testing.assert_allclose(np.sort(weights(fit(x, 2))), [0.3, 0.7], atol=1e-3)


@pytest.mark.parametrize("features", [1, 2, 16, 48, 384])
def test_a_gaussian_loses_no_row_but_the_wild_one(features):
    x = np.random.default_rng(0).normal(size=(2000, features))
    model = fit(np.r_[x, np.full((1, features), 1e6)], "auto")
    assert (model.n_clusters, model.summary.n_isolated) == (1, 1)
    np.testing.assert_allclose(means(model)[0], x.mean(0), atol=1e-4)


def test_textbook_em_learns_every_row():
    topics = Topics(6, 128, unit=True)
    x = dirty_rows(topics, topics.rows(300))
    model = fit(x, 1, "diag", prior_strength=0, dtype="float64")
    np.testing.assert_allclose(means(model)[0], x.mean(0, dtype=np.float64), atol=1e-9)


def test_a_cold_start_flags_the_junk_among_its_first_rows():
    topics = Topics(6, 128, unit=True)
    x, order = np.r_[noise(topics, 30), topics.rows(1000)], topics.rng.permutation(1030)
    model, result = Model.bootstrap(x[order], FitOptions())
    assert model.n_clusters == 6
    assert result.is_anomaly[order < 30].all()
    assert result.is_anomaly[order >= 30].mean() < 0.03
