"""A model stored by a release opens, whole, in every later one. Never regenerate these files."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from stream_helpers import describe, parse_lines

from streamgmm import ClusterMonitor, StreamingGMM
from streamgmm.online import schedule, storage
from streamgmm.online.model import Model
from streamgmm.options import StreamOptions
from streamgmm.pipeline.checkpoint import Checkpoint

RELEASED = Path(__file__).with_name("released")
FILES = sorted(RELEASED.glob("*.safetensors"))
PYTHON = RELEASED / "1-python"
ROWS = np.load(PYTHON / "rows.npy")
TEXT = ("--text-field", "text")
ALL_FIELDS = (*TEXT, "--time-field", "time", "--segment-field", "tenant", "--keep-fields", "page")


def test_every_released_format_has_its_files():
    unreleased = "## Unreleased" in (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    newest = storage.FORMAT_VERSION - 1 if unreleased else storage.FORMAT_VERSION
    assert {int(path.name.split("-")[0]) for path in FILES} >= set(range(1, newest + 1))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_released_file_scores_as_it_did_and_goes_on(path):
    """Each was saved in an open incident, with rows waiting, and holds some rows with their scores."""
    saved, model = storage.read(path), Model.load(path)
    probes = np.array(saved.extra["probes"], np.float32)
    result = model.score(probes)
    assert result.cluster_id.tolist() == saved.extra["cluster_id"]
    np.testing.assert_allclose(result.log_density, saved.extra["log_density"], atol=1e-3)
    np.testing.assert_allclose(result.p_value, saved.extra["p_value"], atol=1e-3)
    described = json.loads(json.dumps(model.snapshot().description))
    for name in ("model_id", "model_version", "rows_seen", "open_incidents", "retired"):
        assert described[name] == saved.description[name]

    rng, (incident,) = np.random.default_rng(0), model.open_incidents
    later = model.process(rng.choice(probes, 1500) + rng.normal(size=(1500, model.n_features)) * 0.1)
    assert (incident.key, "resolved") in [(alert.key, alert.state) for alert in later.alerts]
    assert model.version > saved.description["model_version"]


def expected_of(folder):
    return json.loads((RELEASED / folder / "expected.json").read_text())


def assert_same_answers(ours, theirs):
    """An update now calibrates by other rules, and an incident is resolved by another test."""
    for name, wanted in theirs.items():
        if name == "p_value":
            before_an_update = np.equal(ours["model_version"], ours["model_version"][0])
            assert (np.abs(np.subtract(ours[name], wanted)) <= np.where(before_an_update, 2e-3, 0.04)).all()
        elif name == "alerts":
            for alert, released in zip(ours[name], wanted, strict=True):
                assert abs(alert["row"] - released["row"]) <= 256
                assert {key: alert[key] for key in alert if key != "time"} == released | {"row": alert["row"]}
        else:
            assert list(ours[name]) == wanted


def columns_of(text):
    records = parse_lines(text)
    return {name: [record[name] for record in records] for name in records[0]}


@pytest.mark.parametrize(
    "folder", ["1-incident", "1-provisional", "1-kafka", "1-snapshot", "2-incident", "2-kafka"]
)
def test_inspect_shows_all_that_the_release_showed(folder, cli):
    path = min((RELEASED / folder).glob("*/*.safetensors"))  # the checkpoint, and not an older one
    facts = expected_of(folder)["inspect"]
    Model.load(path).save("saved-again.safetensors")
    again = json.loads(cli("inspect", "saved-again.safetensors", "--json").stdout)
    again["format_version"] = facts["format_version"]
    if facts["format_version"] == 1:
        assert again["stream"].pop("max_junk") == StreamOptions.max_junk
    for shown in (json.loads(cli("inspect", path, "--json").stdout), again):
        pairs = zip(shown["clusters"], facts["clusters"], strict=True)  # a cluster has more fields by now
        assert shown | {"clusters": [{name: ours[name] for name in old} for ours, old in pairs]} == facts


@pytest.mark.parametrize(
    ("folder", "fields"), [("1-incident", TEXT), ("1-provisional", TEXT), ("2-incident", ALL_FIELDS)]
)
def test_a_released_state_goes_on_from_its_positions_as_the_release_did(folder, fields, cli, tmp_path):
    shutil.copytree(RELEASED / folder, tmp_path, dirs_exist_ok=True)
    alerts = tmp_path / "alerts.jsonl"
    earlier = alerts.read_text()
    alerts.write_text(earlier + "a line that a crash left after the checkpoint\n" * (folder == "1-incident"))
    run = cli("consume", "input", "--state", "state", "--alerts", alerts, *fields)
    assert alerts.read_text().startswith(earlier)
    later = parse_lines(alerts.read_text().removeprefix(earlier))
    assert_same_answers(columns_of(run.stdout) | {"alerts": later}, expected_of(folder)["next"])
    assert describe(tmp_path / "state")["model_id"] == expected_of(folder)["inspect"]["model_id"]


def test_a_released_state_keeps_its_history_and_its_log_and_rolls_back(cli, tmp_path):
    folder = RELEASED / "2-incident"
    shutil.copytree(folder / "state", tmp_path / "state")
    cli("inspect", "state", "--history", "history.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "history.csv"), pd.read_csv(folder / "history.csv"))
    log = json.loads(cli("state", "log", "state", "--json").stdout)
    assert log == expected_of(folder)["log"]
    cli("state", "rollback", "state", "--to", log["checkpoints"][0]["version"])
    assert not describe(tmp_path / "state")["open_incidents"]


def test_a_released_kafka_state_keeps_its_offsets():
    saved = storage.read(RELEASED / "1-kafka" / "state" / "checkpoint.safetensors")
    partitions = Checkpoint.from_json(saved.extra).source["partitions"]
    assert [row[:3] for row in partitions] == [["fixture-embeddings", index, 150] for index in (0, 1)]


def test_a_scorer_follows_a_released_snapshot(cli):
    folder = RELEASED / "1-snapshot"
    run = cli("consume", folder / "rows.npy", "--no-learn", "--snapshots", folder / "snapshots")
    assert_same_answers(columns_of(run.stdout), expected_of("1-snapshot")["next"])


def test_a_released_pickle_goes_on_as_the_release_did(monkeypatch):
    """On the release's schedule, which here updated at every check."""
    monkeypatch.setattr(schedule, "is_due", lambda state: True)
    gmm, expected = pickle.loads((PYTHON / "estimator.pickle").read_bytes()), expected_of(PYTHON)["estimator"]
    assert (gmm.cluster_ids_.tolist(), gmm.half_life) == (expected["cluster_ids"], 5000)
    assert gmm.feature_names_in_.tolist() == list("abcdef")
    result = gmm.process(pd.DataFrame(ROWS, columns=list("abcdef")))
    assert_same_answers(vars(result) | {"alerts": [a.to_dict() for a in result.alerts]}, expected["next"])


def test_a_released_pickle_of_format_2_answers_as_the_release_did():
    gmm = pickle.loads((RELEASED / "2-python" / "estimator.pickle").read_bytes())
    expected = expected_of("2-python")["estimator"]
    assert (gmm.cluster_ids_.tolist(), gmm.half_life) == (expected["cluster_ids"], 5000)
    assert_same_answers(vars(gmm.evaluate(pd.DataFrame(ROWS, columns=list("abcdef")))), expected["next"])


@pytest.mark.parametrize("name", ["warming-up.pickle", "warming-up.safetensors"])
def test_a_released_warm_up_keeps_its_rows_and_weights(name):
    path, expected = PYTHON / name, expected_of(PYTHON)["warming-up"]
    gmm = pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else StreamingGMM.load(path)
    for batch in np.split(ROWS, 6):
        gmm.partial_fit(batch)
    np.testing.assert_allclose(gmm.means_, expected["means"], atol=1e-3)
    np.testing.assert_allclose(gmm.weights_, expected["weights"], atol=1e-3)


def test_a_released_model_that_learns_a_sample_keeps_its_row_count():
    gmm, expected = StreamingGMM.load(PYTHON / "sampling.safetensors"), expected_of(PYTHON)["sampling"]
    assert_same_answers(vars(gmm.evaluate(ROWS)), expected["next"])
    assert gmm.process(ROWS).model_version[-1] > expected["next"]["model_version"][-1]
    assert gmm.model_.rows_seen == expected["rows_seen"] + len(ROWS)


def test_a_released_model_keeps_the_evidence_and_the_rows_of_an_unfinished_step():
    """It took 99 rows one by one, 45 of them bad. The release raised this alert when its step was full."""
    (alert,) = StreamingGMM.load(PYTHON / "row-by-row.safetensors").process(ROWS[:29]).alerts
    assert (alert.key, alert.summary) == ("bad_input/100", "45% of the last 100 rows could not be read")
    assert alert.examples == ["m92", "m93", "m94", "m96", "m98"]


@pytest.mark.parametrize("name", ["monitor.pt", "hooked-network.pt"])
@pytest.mark.parametrize("folder", ["1-python", "2-python"])
def test_a_released_monitor_goes_on_as_the_release_did(folder, name):
    saved = torch.load(RELEASED / folder / name, weights_only=name == "monitor.pt")
    expected = expected_of(folder)
    network, monitor = saved["network"], saved["monitor"]
    if name == "monitor.pt":
        network = torch.nn.Linear(6, 5)
        network.load_state_dict(saved["network"])
        monitor = ClusterMonitor(4, layer=network, every=4)
        monitor.load_state_dict(saved["monitor"])
    for batch in torch.from_numpy(ROWS).split(60):
        network(batch)
        metrics = monitor.step()
    assert metrics == pytest.approx(expected["monitor"]["metrics"], abs=1e-3)
    assert monitor.predict(network(torch.from_numpy(ROWS))).tolist() == expected["monitor"]["cluster_id"]
