"""Inputs that break other mixtures, for every family."""

import numpy as np
import pytest
from model_helpers import FAMILIES, Topics, covariances, dense, fit, is_finite, means, naive_scores, weights
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from streamgmm.errors import InputError

every_family = pytest.mark.parametrize("family", FAMILIES)


def variances(model):
    matrices = dense(covariances(model), model.covariance_type, model.n_clusters, model.n_features)
    return matrices.diagonal(axis1=1, axis2=2)


@every_family
@pytest.mark.parametrize("features", [384, 768])
def test_no_cluster_takes_all_when_few_rows_lie_in_a_thin_subspace(family, features):
    rng = np.random.default_rng(0)
    latent, labels = make_blobs(300, n_features=6, centers=8, center_box=(-5, 5), random_state=0)
    x = latent @ rng.normal(size=(6, features)) + 0.1 * rng.normal(size=(300, features))
    assert adjusted_rand_score(labels, fit(x, 8, family).score(x).cluster_id) > 0.85


@every_family
def test_a_large_mean_moves_only_the_means(family):
    rng = np.random.default_rng(0)
    far = (3000 + 0.1 * rng.normal(size=(3000, 8)) + rng.integers(2, size=(3000, 1))).astype(np.float32)
    at_a_distance, at_zero = fit(far, 2, family), fit(far - 3000, 2, family)
    np.testing.assert_allclose(variances(at_a_distance), 0.01, rtol=0.15)
    order, other_order = means(at_a_distance)[:, 0].argsort(), means(at_zero)[:, 0].argsort()
    np.testing.assert_allclose(means(at_a_distance)[order] - 3000, means(at_zero)[other_order], atol=1e-3)
    np.testing.assert_allclose(variances(at_a_distance)[order], variances(at_zero)[other_order], rtol=0.02)


@every_family
@pytest.mark.parametrize("factor", [1e-4, 1e4, 1e-30, 1e30])
def test_scale_changes_neither_clusters_nor_p_values(family, factor):
    topics = Topics(5, 40, 0.8)
    x, unseen = topics.rows(1500), topics.rows(500)
    plain = fit(x, 5, family).score(unseen)
    scaled = fit(x * np.float32(factor), 5, family).score(unseen * np.float32(factor))
    np.testing.assert_array_equal(scaled.cluster_id, plain.cluster_id)
    np.testing.assert_allclose(scaled.p_value, plain.p_value, atol=2e-3)


@every_family
@pytest.mark.parametrize("options", [{}, {"prior_strength": 0}, {"prior_strength": 0, "reg_covar": 0}])
def test_fewer_rows_than_dimensions(family, options):
    x = Topics(2, 128).rows(60)
    model = fit(x, 2, family, **options)
    assert is_finite(model, x)
    assert model.mixture.gaussians.log_det.isfinite().all()
    if not options:
        assert np.linalg.eigvalsh(dense(covariances(model), family, 2, 128)).min() > 0


@every_family
@pytest.mark.parametrize("features", [4, 48])
def test_a_constant_column(family, features):
    x, topic = Topics(3, features, 8).draw(600)
    x[:, 1] = 7
    model = fit(x, 3, family)
    assert is_finite(model, np.concatenate([x, x + 1]))
    assert adjusted_rand_score(topic, model.score(x).cluster_id) > 0.95


@every_family
def test_too_few_distinct_rows(family, caplog):
    x = np.repeat(Topics(5, 16).rows(5), 40, axis=0)
    model = fit(x, 8, family)
    ids = model.score(x).cluster_id.reshape(5, 40)
    assert is_finite(model, x)
    assert (ids == ids[:, :1]).all()
    assert len(set(ids[:, 0])) == 5
    assert "too few distinct rows: 5 for 8" in caplog.text


@pytest.mark.parametrize("rows", [0, 3])
def test_fewer_rows_than_clusters(rows):
    with pytest.raises(InputError, match=f"{rows} rows are too few for 8 clusters"):
        fit(np.ones((rows, 4)), 8)


@every_family
def test_far_more_clusters_than_blobs_in_tiny_batches(family):
    topics = Topics(3, 4, 6)
    model = fit(topics.rows(64), 40, family, stream={"half_life": 50})
    for _ in range(500 if family == "full" else 100):  # 80 half-lives, or 16
        model.learn(topics.rows(8))
    assert is_finite(model, topics.rows(100))
    assert weights(model).sum() == pytest.approx(1)


@every_family
def test_restarts_keep_the_best_run_whole(family):
    x = Topics(12, 4, 3).rows(900)
    one, best = (fit(x, 12, family, init="random", n_init=n, tol=1e-4, max_iter=200) for n in (1, 4))
    cluster, posterior, log_density = naive_scores(best, x)
    assert best.summary.log_likelihood >= one.summary.log_likelihood - 1e-6  # a GPU sums in any order
    assert best.summary.log_likelihood == pytest.approx(log_density.mean(), abs=2e-3)
    np.testing.assert_array_equal(best.score(x).cluster_id[posterior > 0.51], cluster[posterior > 0.51])


@every_family
def test_integer_weights_equal_repeated_rows(family):
    x = Topics(4, 20, 1).rows(500)
    copies = np.random.default_rng(0).integers(4, size=500)
    weighted = fit(x, 4, family, sample_weight=copies, dtype="float64")
    repeated = fit(np.repeat(x, copies, axis=0)[::-1], 4, family, dtype="float64")
    for quantity in (weights, means, covariances):
        np.testing.assert_allclose(quantity(weighted), quantity(repeated), atol=1e-8)


@pytest.mark.parametrize(
    ("weight", "message"), [(np.ones(9), "10 rows"), (-np.ones(10), "0 or more"), (np.zeros(10), "zero")]
)
def test_unusable_weights_are_refused(weight, message):
    with pytest.raises(InputError, match=message):
        fit(Topics().rows(10), 2, sample_weight=weight)


@every_family
def test_tiny_clusters_far_apart_keep_their_variance(family):
    rng = np.random.default_rng(0)
    x = (
        rng.normal(size=(3, 6))[rng.integers(3, size=3000)] * 1000 + rng.normal(size=(3000, 6)) * 0.1
    ).astype(np.float32)
    model = fit(x, 3, family)
    np.testing.assert_allclose(variances(model), 0.01, rtol=0.2)
    np.testing.assert_allclose(model.score(x).log_density, naive_scores(model, x)[2], atol=0.05)


@every_family
@pytest.mark.parametrize("seed", range(12))
def test_no_finite_input_gives_nan(family, seed):
    rng = np.random.default_rng(seed)
    rows, features = rng.choice([1, 2, 9, 70]), rng.choice([1, 3, 40])
    magnitudes = 10.0 ** rng.uniform(-44, 37, [(), (rows, 1), (features,), (rows, features)][seed % 4])
    x = (rng.normal(size=(rows, features)) * magnitudes * (rng.random((rows, features)) < 0.8)).astype(
        np.float32
    )
    options = {"prior_strength": 0, "reg_covar": 0} if seed % 3 == 0 else {"normalize": seed % 3 == 1}
    model = fit(x, int(rng.integers(1, min(rows, 5) + 1)), family, **options)
    extremes = np.full((2, features), [[3e38], [-3e38]], np.float32)
    model.learn(np.concatenate([x[::-1], extremes]))
    model.process(np.concatenate([x * np.float32(0.5), extremes] * 20))
    assert is_finite(model, np.concatenate([x, extremes]))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_row_is_named_even_outside_the_sample(value):
    x = np.random.default_rng(0).normal(size=(200_000, 2))
    x[123_456, 1] = value
    with pytest.raises(InputError, match="row 123456"):
        fit(x, 2)


@pytest.mark.parametrize("family", ["diag", "spherical"])
def test_one_needle_among_overlapping_clusters_keeps_its_variance(family):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 40)).astype(np.float32)
    x[:100] = 2 + x[:100] * 1e-3
    model = fit(x, 6, family, prior_strength=0, reg_covar=1e-12, max_iter=3)
    needle = model.score(x[:1]).cluster_id[0]
    assert variances(model)[needle].mean() == pytest.approx(x[:100].astype(float).var(0).mean(), rel=0.01)
