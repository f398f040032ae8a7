"""`select_model` and `streamgmm select`."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from python_helpers import CLASSIC, blobs
from safetensors.numpy import save_file
from sklearn.mixture import GaussianMixture
from stream_helpers import saved

from streamgmm import InputError, StreamingGMM, select_model

X = blobs(1000)[0].astype(np.float32)


def test_bic_and_aic_match_scikit_learn():
    x = X.astype(np.float64)
    for candidate in select_model(x, [1, 3], CLASSIC, prior_strength=0, reg_covar=1e-6).candidates:
        theirs = GaussianMixture(candidate.n_components, covariance_type=candidate.covariance_type)
        theirs.set_params(random_state=0).fit(x)
        assert (candidate.bic, candidate.aic) == pytest.approx((theirs.bic(x), theirs.aic(x)), rel=1e-6)


def test_a_low_rank_count_is_the_dimension_of_its_family():
    """The rank of the Jacobian of (factors, noise) -> covariances, which leaves out rotations."""
    factors = np.random.default_rng(0).standard_normal((4, 2))
    steps = np.eye(8).reshape(8, 4, 2)
    own = np.linalg.matrix_rank([(step @ factors.T + factors @ step.T).ravel() for step in steps])
    assert select_model(X, 3, covariance_type="lowrank", rank=2).best.n_parameters == 3 * own + 1 + 3 * 4 + 2


@pytest.mark.parametrize("criterion", ["held-out", "bic"])
def test_the_true_model_wins(criterion):
    selection = select_model(X, range(1, 6), ["spherical", "full"], criterion=criterion)
    assert (selection.best.n_components, selection.best.covariance_type) == (3, "full")
    assert selection.estimator.bic(X) == pytest.approx(selection.best.bic)


def test_held_out_rows_expose_overfitting():
    x, unseen = (np.random.default_rng(seed).standard_normal((500, 20)) for seed in (0, 1))
    one, many = select_model(x, [1, 6], prior_strength=0).candidates
    assert many.log_likelihood > one.log_likelihood
    assert many.held_out < one.held_out - 1
    assert one.held_out == pytest.approx(GaussianMixture().fit(x).score(unseen), abs=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"n_components": []}, "from 1 to 1000"),
        ({"n_components": range(1, 10**12)}, "from 1 to 1000"),
        ({"n_components": ["auto"]}, "whole numbers"),
        ({"n_components": [900]}, "1000 rows are too few to try 900"),
        ({"criterion": "taste"}, "criterion"),
    ],
)
def test_impossible_sweeps_are_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        select_model(X, **arguments)


def test_the_command_agrees_with_python_and_saves_the_winner(cli, tmp_path):
    arguments = ("select", saved(tmp_path / "x.npy", X), "-k", "2..3,5", "--covariance-type", "Full, diag")
    report = json.loads(cli(*arguments, "--json", "-o", "best.safetensors").stdout)
    selection = select_model(X, [2, 3, 5], ["full", "diag"])
    assert report["candidates"] == [asdict(candidate) for candidate in selection.candidates]
    assert_array_equal(StreamingGMM.load("best.safetensors").means_, selection.estimator.means_)


def test_the_table_names_the_winner(cli, tmp_path):
    result = cli("select", saved(tmp_path / "x.npy", X), "-k", "1..2", "--criterion", "BIC")
    assert result.stdout.endswith("winner by bic: -k 2 --covariance-type full\n")
    assert "more may be better" in result.stderr


@pytest.mark.parametrize(
    "option", [("-k", "8..2"), ("-k", "0..3"), ("-k", "auto"), ("--covariance-type", "x")]
)
def test_a_wrong_option_is_quoted(cli, option):
    assert repr(option[1]) in cli("select", "x.npy", *option, code=2).stderr


def test_the_winner_never_replaces_the_input(cli, tmp_path):
    cli("select", saved(tmp_path / "x.npy", X), "-o", "x.npy", code=1)
    assert_array_equal(np.load("x.npy"), X)


@pytest.mark.parametrize("command", ["fit", "select"])
def test_a_model_replaces_a_model_and_nothing_else(cli, tmp_path, command):
    arguments = (command, saved(tmp_path / "x.npy", X), "-k", 2, "-o")
    save_file({"embeddings": X}, "export.safetensors")
    (tmp_path / "notes.md").write_text("mine")
    for name in ("export.safetensors", "notes.md"):
        before = (tmp_path / name).read_bytes()
        assert "is not a model" in cli(*arguments, name, code=1).stderr
        assert (tmp_path / name).read_bytes() == before
    assert "standard output" in cli(*arguments, "-", code=1).stderr
    (tmp_path / "model.npy").touch()
    for _ in range(2):
        cli(*arguments, "model.npy")
