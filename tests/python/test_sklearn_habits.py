"""Code written for `GaussianMixture` runs with the name changed, and gets the same numbers."""

import pickle
import subprocess
import sys
import warnings
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from python_helpers import CLASSIC, FAMILIES, blobs
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn import datasets
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import streamgmm
from streamgmm import InputError, StreamingGMM

ATTRIBUTES = ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_")
METHODS = ("predict", "predict_proba", "score_samples", "score", "bic", "aic")
X, LABELS = blobs()


def assert_same_mixture(ours, theirs, x, tolerance=1e-6):
    for name in ATTRIBUTES:
        assert_allclose(getattr(ours, name), getattr(theirs, name), tolerance, tolerance, err_msg=name)
    for name in METHODS:
        assert_allclose(getattr(ours, name)(x), getattr(theirs, name)(x), tolerance, tolerance, err_msg=name)


@parametrize_with_checks([StreamingGMM()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_it_takes_every_parameter_of_gaussian_mixture():
    gmm = StreamingGMM(**GaussianMixture(3).get_params()).fit(X)
    assert adjusted_rand_score(LABELS, gmm.predict(X)) == 1


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("stop", [{"tol": 0, "max_iter": 7}, {"tol": 1e-3}])
@pytest.mark.parametrize("family", CLASSIC)
def test_textbook_em_follows_gaussian_mixture(family, stop):
    x = blobs(separation=1.5)[0] * 40 + 1000
    rough = GaussianMixture(3, covariance_type=family, max_iter=1, init_params="random", random_state=0).fit(
        x
    )
    start = {"means_init": x[:3], "weights_init": [0.2, 0.3, 0.5], "precisions_init": rough.precisions_}
    options = {"covariance_type": family, "reg_covar": 1e-3, **start, **stop}
    ours, theirs = StreamingGMM(3, prior_strength=0, **options).fit(x), GaussianMixture(3, **options).fit(x)
    assert_same_mixture(ours, theirs, x)
    assert (ours.n_iter_, ours.converged_) == (theirs.n_iter_, theirs.converged_)
    assert ours.lower_bound_ == ours.lower_bounds_[-1] == pytest.approx(theirs.lower_bound_, abs=1e-6)


def test_low_rank_attributes_describe_the_density():
    gmm = StreamingGMM(3, rank=2).fit(X)
    parts = zip(gmm.weights_, gmm.means_, gmm.covariances_, strict=True)
    expected = logsumexp([np.log(w) + multivariate_normal(m, c).logpdf(X) for w, m, c in parts], axis=0)
    assert_allclose(gmm.score_samples(X), expected, atol=1e-8)
    assert_allclose(gmm.precisions_, np.linalg.inv(gmm.covariances_), atol=1e-8)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_warm_starts_of_one_step_add_up_to_one_fit():
    x = blobs(separation=1)[0]
    whole, stepped = StreamingGMM(3, tol=1e-4).fit(x), StreamingGMM(3, tol=1e-4, max_iter=1, warm_start=True)
    converged = [stepped.fit(x).converged_ for _ in range(whole.n_iter_)]
    assert converged == [False] * (whole.n_iter_ - 1) + [True]
    assert_same_mixture(stepped, whole, x)


@pytest.mark.parametrize(("count", "family"), [(5, "full"), (3, "diag")])
def test_a_warm_start_heeds_another_count_or_family(count, family):
    gmm = StreamingGMM(3, warm_start=True).fit(X).set_params(n_components=count, covariance_type=family)
    assert (gmm.fit(X).n_components_, gmm.covariance_type_) == (count, family)


def test_warnings_point_at_the_caller():
    with pytest.warns(ConvergenceWarning, match="did not converge in 1 iter") as caught:
        StreamingGMM(3, max_iter=1).fit(X)
    assert caught[0].filename == __file__
    with pytest.warns(ConvergenceWarning, match="too few distinct rows: 5 for 8"):
        labels = StreamingGMM(8).fit_predict(np.repeat(X[:5], 40, axis=0)).reshape(5, 40)
    assert (labels == labels[:, :1]).all()
    with warnings.catch_warnings(action="error"):
        StreamingGMM().fit(X)


def test_only_verbose_prints(capsys):
    StreamingGMM(3).fit(X)
    assert capsys.readouterr() == ("", "")
    StreamingGMM(3, verbose=1, verbose_interval=1).fit(X)
    assert "EM: step 2 of at most 100" in capsys.readouterr().out


def test_grid_search_over_a_pipeline():
    grid = {"streaminggmm__n_components": [1, 2, 3]}
    search = GridSearchCV(make_pipeline(StandardScaler(), StreamingGMM()), grid, cv=3).fit(X)
    assert adjusted_rand_score(LABELS, pickle.loads(pickle.dumps(search)).predict(X)) == 1


def test_an_unfitted_estimator_says_so():
    gmm = clone(StreamingGMM(3).fit(X))
    assert not hasattr(gmm, "means_")
    for name in (*METHODS, "evaluate", "detect_anomalies", "save"):
        with pytest.raises(NotFittedError):
            getattr(gmm, name)(X)
    for call in (gmm.sample, gmm.to_sklearn):
        with pytest.raises(NotFittedError):
            call()


def test_feature_names_are_checked_even_after_a_save(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    StreamingGMM(3).fit(frame).save(tmp_path / "model")
    gmm = StreamingGMM.load(tmp_path / "model")
    assert list(gmm.feature_names_in_) == list("abcd")
    with pytest.raises(InputError, match="same order"):
        gmm.predict(frame[list("dcba")])
    with pytest.warns(UserWarning, match="valid feature names"):
        assert_array_equal(gmm.predict(X), gmm.predict(frame))


def test_columns_in_another_order_are_refused_in_batches_and_conversions():
    frame = pd.DataFrame(X, columns=list("abcd"))
    swapped, theirs = frame[list("dcba")], GaussianMixture(3, random_state=0).fit(frame)
    with pytest.raises(InputError, match="columns at row 600 differ"):
        StreamingGMM(3).fit(iter([frame, swapped]))
    with pytest.raises(ValueError, match="same order"):
        StreamingGMM.from_sklearn(theirs, swapped)
    with pytest.raises(InputError, match="same order"):
        StreamingGMM.from_sklearn(theirs).predict(swapped)


def test_a_column_of_vectors_is_rows():
    column = pd.Series(list(X), index=range(7, 607))
    assert_array_equal(StreamingGMM(3).fit(column).means_, StreamingGMM(3).fit(X).means_)


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_have_the_fitted_moments(family):
    gmm = StreamingGMM(3, covariance_type=family, rank=2, random_state=0).fit(X * 100)
    rows, labels = gmm.sample(30_000)
    assert_allclose(np.bincount(labels) / 30_000, gmm.weights_, atol=0.01)
    covariance = gmm.covariances_ if family == "tied" else gmm.covariances_[1]
    covariance = covariance if covariance.ndim == 2 else np.eye(4) * covariance
    assert_allclose(rows[labels == 1].mean(0), gmm.means_[1], atol=5)
    assert_allclose(np.cov(rows[labels == 1].T), covariance, atol=0.06 * covariance.max())


@pytest.mark.parametrize("given_rows", [X, None])
@pytest.mark.parametrize("family", CLASSIC)
def test_a_gaussian_mixture_converts_and_goes_on(family, given_rows):
    theirs = GaussianMixture(3, covariance_type=family, random_state=0).fit(X)
    ours = StreamingGMM.from_sklearn(theirs, given_rows)
    assert_same_mixture(ours, theirs, X)
    assert_same_mixture(ours.to_sklearn(), theirs, X)
    unseen = blobs(5000, seed=1)[0] if given_rows is X else theirs.sample(5000)[0]
    assert 0.002 < ours.evaluate(unseen).is_anomaly.mean() < 0.03
    assert_allclose(ours.partial_fit(X[:20]).covariances_, theirs.covariances_, atol=0.15)


@pytest.mark.parametrize("options", [{"rank": 2}, {"normalize": True}, {"variational": True}])
def test_what_gaussian_mixture_lacks_still_converts(options):
    x = blobs(separation=1.5)[0]
    gmm = StreamingGMM(3, **options).fit(x)
    assert_allclose(gmm.to_sklearn().predict_proba(x), gmm.predict_proba(x), atol=1e-8)


def long_blobs():
    x, labels = datasets.make_blobs(1500, random_state=170)
    return x @ [[0.6, -0.6], [-0.4, 0.8]], labels


def one_column():
    return datasets.make_blobs(900, centers=[[-5], [0], [6]], cluster_std=[1, 0.5, 1.5], random_state=0)


@pytest.mark.parametrize("name", ["iris", "wine", "digits"])
def test_defaults_are_as_good_as_gaussian_mixture_on_plain_data(name):
    x, labels = getattr(datasets, f"load_{name}")(return_X_y=True)

    def agreement(kind):
        found = (kind(labels.max() + 1, random_state=seed).fit_predict(x) for seed in range(3))
        return np.mean([adjusted_rand_score(labels, clusters) for clusters in found])

    assert agreement(StreamingGMM) >= agreement(GaussianMixture)


@pytest.mark.parametrize("make", [long_blobs, one_column])
@pytest.mark.parametrize("count", [3, "auto"])
def test_defaults_find_the_clusters_of_toys(make, count):
    x, labels = make()
    assert adjusted_rand_score(labels, StreamingGMM(count, random_state=1).fit_predict(x)) > 0.95


def test_importing_the_package_is_light():
    code = "import streamgmm, sys; assert not {'torch', 'sklearn', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert streamgmm.__version__ == version("streamgmm")
    assert all(getattr(streamgmm, name).__name__ == name for name in streamgmm.__all__)
