import json
import os
import pty
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from file_helpers import json_lines

from streamgmm.cli import main

RNG = np.random.default_rng(0)
LABELS = np.arange(600) % 3
BLOBS = (10 * np.eye(3, 5)[LABELS] + RNG.normal(size=(600, 5))).astype(np.float32)


def run(*args, exit_code=0, **options):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False, **options)
    assert result.exit_code == exit_code, result.stderr
    return result


def scores(*args, **options):
    return pd.DataFrame(map(json.loads, run("score", *args, **options).stdout.splitlines()))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    np.save(path := tmp_path_factory.mktemp("data") / "rows.npy", BLOBS)
    return path


@pytest.fixture(scope="module")
def model(rows):
    run("fit", rows, "-k", 3, "-o", path := rows.with_name("model.safetensors"))
    return path


def test_fit_says_how_many_rows_it_set_aside(tmp_path):
    np.save(tmp_path / "in.npy", np.r_[BLOBS, BLOBS[:2] * 1e4])
    said = run("fit", tmp_path / "in.npy", "-o", tmp_path / "model.safetensors").stderr
    assert "3 clusters" in said
    assert "rows set aside: 2 " in said


def test_score_finds_the_blobs_and_leaves_the_model_alone(rows, model):
    before = model.read_bytes()
    records = scores(rows, "--model", model, "--batch-size", 256)
    assert records["id"].tolist() == list(range(600))
    assert sorted(pd.crosstab(records["cluster_id"], LABELS).max()) == [200, 200, 200]
    assert model.read_bytes() == before


def test_fit_says_what_it_chose_and_reads_any_format_alike(rows, model, tmp_path):
    other = tmp_path / "new" / "model.safetensors"
    result = run("fit", "-", "-k", 3, "-o", other, input=json_lines(BLOBS.tolist()))
    for words in ("600 rows of 5 dimensions: 3 clusters,", "(chosen)", "iterations", "log-likelihood"):
        assert words in result.stderr
    assert result.stdout == ""
    first, second = (scores(rows, "--model", path)["log_density"] for path in (model, other))
    np.testing.assert_allclose(first, second, atol=1e-4)


def test_a_refit_keeps_the_ids(rows, model, tmp_path):
    np.save(tmp_path / "shuffled.npy", RNG.permutation(BLOBS))
    refit = tmp_path / "refit.safetensors"
    run("fit", tmp_path / "shuffled.npy", "-k", 3, "--seed", 5, "--keep-ids-from", model, "-o", refit)
    assert scores(rows, "--model", refit)["cluster_id"].equals(scores(rows, "--model", model)["cluster_id"])


def test_fit_stops_at_a_bad_row_but_score_goes_on(model, tmp_path):
    (bad := tmp_path / "bad.jsonl").write_bytes(json_lines([*BLOBS[:50].tolist(), [1], *BLOBS[50:].tolist()]))
    fit = ["fit", bad, "-k", 3, "-o", tmp_path / "model.safetensors"]
    assert "bad.jsonl, row 50: 1 values" in run(*fit, exit_code=1).stderr
    assert not fit[-1].exists()
    assert "skipped 1 bad rows" in run(*fit, "--skip-bad-rows").stderr
    assert scores(bad, "--model", model)["error"].dropna().index.tolist() == [50]


def test_the_false_alarm_rate_can_be_set_for_one_run(rows, model):
    records = scores(rows, "--model", model, "--false-alarm-rate", 0.5)
    assert records["is_anomaly"].equals(records["p_value"] <= 0.5)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("in.npy", "is read by"), ("other.csv", "not a model"), ("other.csv/model", "cannot write")],
)
def test_fit_checks_its_output_before_it_reads(name, cause, tmp_path):
    for existing in ("in.npy", "other.csv"):
        (tmp_path / existing).write_text("precious")
    assert cause in run("fit", tmp_path / "in.npy", "-o", tmp_path / name, exit_code=1).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"] * 2


def test_score_overwrites_only_when_asked_and_never_what_it_reads(rows, model, tmp_path):
    command = ["score", rows, "--model", model, "-o"]
    run(*command, out := tmp_path / "out.csv")
    assert "--overwrite" in run(*command, out, exit_code=1).stderr
    run(*command, out, "--overwrite")
    assert len(pd.read_csv(out)) == 600
    for precious in (rows, model):
        assert "is read by" in run(*command, precious, "--overwrite", exit_code=1).stderr


def test_a_run_that_fails_at_its_start_leaves_no_parquet_file(model, tmp_path):
    (data := tmp_path / "x.jsonl").write_text("[1]\n")
    command = ["score", data, "--model", model, "-o", out := tmp_path / "out.parquet"]
    run(*command, exit_code=1)
    assert list(tmp_path.iterdir()) == [data]
    data.write_text("")
    run(*command)
    assert pd.read_parquet(out).empty


def test_progress_is_drawn_on_a_terminal(monkeypatch):
    from streamgmm.cli.fitting import progress_bar

    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w") as stderr, os.fdopen(screen, "rb", buffering=0) as shown:
        monkeypatch.setattr(sys, "stderr", stderr)
        monkeypatch.setenv("TERM", "xterm")
        with progress_bar() as progress:
            progress("fitting", 1500, 3000)
        output = b""
        while b"1,500 of 3,000" not in output:
            output += shown.read(4096)
        assert b"fitting" in output
