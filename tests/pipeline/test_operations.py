"""What an operator sees: help, exit codes, signals, the status line, metrics and `inspect`."""

import json
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families
from stream_helpers import (
    WIDTH,
    ArraySource,
    ListSink,
    consume,
    consuming,
    describe,
    draw,
    eventful_stream,
    parse_lines,
    saved,
    wait_for,
)

from streamgmm.cli import main
from streamgmm.online.model import Model
from streamgmm.pipeline import metrics, status


@pytest.mark.parametrize("name", main.commands)
def test_each_help_has_an_example(cli, name):
    assert re.search(rf"Examples?:\s+streamgmm {name}", cli(name, "--help").stdout)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "streamgmm", "consume", "--help"]
    imported = set(
        re.findall(r"\| +(\w+)$", subprocess.run(command, capture_output=True, text=True).stderr, re.M)
    )
    assert "click" in imported
    assert not imported & {"torch", "numpy", "sklearn", "pyarrow", "kafka", "rich"}


@pytest.mark.skipif(not find_spec("triton"), reason="triton is not installed")
def test_a_process_that_has_loaded_triton_ends_without_a_word():
    program = "import triton, streamgmm.cli; streamgmm.cli.main(['--help'])"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""


def test_options_come_from_the_environment(cli, tmp_path, known_model):
    environment = {"STREAMGMM_MODEL": str(known_model), "STREAMGMM_STATE": "s", "STREAMGMM_HALF_LIFE": "777"}
    cli("consume", saved(tmp_path / "x.npy", draw(5)), env=environment)
    assert describe(tmp_path / "s")["stream"]["half_life"] == 777


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("consume", 2, "either INPUT files or --topic"),
        ("consume x.npy --topic t", 2, "either INPUT files or --topic"),
        ("consume --topic t --output-topic t", 2, "both read and written"),
        ("consume x.npy -k many", 2, "nor 'auto'"),
        ("consume x.npy --no-learn --snapshots s --alerts a", 2, "the learner raises the alerts"),
        ("consume --topic ../t", 2, "no topic's name"),
        ("consume x.npy --state s3://bucket/state", 2, "not a URL"),
        ("fit x.npy -o s3://bucket/model", 2, "not a URL"),
        ("score x.npy -m m -o s3://bucket/out.jsonl", 2, "not a URL"),
        ("consume x.npy --alerts hooks.example.com/token", 2, "https:// for a webhook"),
        ("consume x.npy -o a.jsonl --output=b.jsonl", 2, "--output takes one value, but is given 2 times"),
        ("consume --topic t --output-topic a --output-topic b", 2, "--output-topic takes one value"),
        ("fit x.npy -k2 -o m -k 3", 2, "--n-components takes one value"),
        ("consume s3://bucket/x.npy", 1, "cannot be a URL"),
        ("consume missing.npy", 1, "missing.npy does not exist"),
        ("consume x.npy --half-life 0", 1, "--half-life must be"),
        ("fit x.npy -o m --max-iter -1", 1, "--max-iter must be"),
        ("score x.npy -m s3://bucket/models", 2, "not a URL"),
        ("consume x.npy --replace-model", 1, "needs a --state"),
        ("consume x.npy --state x.npy", 1, "must be a folder"),
        ("consume x.npy --model missing", 1, "missing"),
        ("consume x.npy --state s --snapshots nowhere://x", 1, "cannot open snapshots"),
        ("inspect x.npy", 1, "x.npy"),
        ("inspect .", 1, "no checkpoint"),
    ],
)
def test_a_mistake_gets_one_line_and_its_exit_code(cli, tmp_path, arguments, code, cause):
    saved(tmp_path / "x.npy", draw(5))
    last = cli(*arguments.split(), code=code).stderr.splitlines()[-1]
    assert last.startswith("Error: ")
    assert cause in last


def test_a_name_that_the_outputs_encoding_lacks_is_escaped(known_model, tmp_path):
    model, runner = shutil.copy(known_model, str(tmp_path)), CliRunner(charset="cp1252")
    for arguments in (["cluster", "name", model, "0", "绿 café"], ["inspect", model]):
        assert '"\\u7eff café"' in runner.invoke(main, arguments, catch_exceptions=False).stdout


def test_an_id_cannot_forge_a_log_line(cli, known_model):
    rows = [
        {"id": "a", "embedding": draw(1)[0].tolist()},
        *[{"id": "b\nError: \x1b[2J", "embedding": []}] * 300,
    ]
    run = cli("consume", "-", "--model", known_model, input="\n".join(map(json.dumps, rows)))
    assert "bad row" in run.stderr
    assert not re.search("^Error|\x1b", run.stderr, re.M)


@pytest.fixture
def pipe(tmp_path):
    """Makes a named pipe, for one of a forked process's standard streams."""

    def make(name):
        os.mkfifo(tmp_path / name)
        return tmp_path / name

    return make


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_cleanly_with_everything_saved(spawn, pipe, tmp_path, known_model, number):
    streams = {0: pipe("in"), 1: pipe("out")}
    process = spawn("consume", "-", "--model", known_model, "--state", "state", streams=streams)
    with streams[0].open("w") as rows, streams[1].open() as records:
        for row in draw(25).tolist():
            print(json.dumps(row), file=rows, flush=True)
            assert "cluster_id" in records.readline()
        process.child.send_signal(number)
        assert process.child.wait(60) == 0, process.log
    assert describe(tmp_path / "state")["rows_seen"] == 25


@pytest.mark.parametrize("command", ["consume", "score"])
def test_a_closed_pipe_ends_quietly(spawn, pipe, tmp_path, known_model, command):
    rows, out = saved(tmp_path / "x.npy", draw(20_000)), pipe("out")
    process = spawn(command, rows, "--model", known_model, streams={1: out})
    with out.open() as records:
        assert "cluster_id" in records.readline()
    assert process.child.wait(60) == 0
    assert not re.search("Error|Traceback|Exception", process.log)


@pytest.mark.parametrize("how", ["reader gone", "never open"])
def test_a_closed_log_loses_no_record(spawn, pipe, tmp_path, known_model, how):
    rows = draw(5000)
    rows[10] = np.nan
    closed = {"streams": {2: pipe("log")}} if how == "reader gone" else {"preexec_fn": lambda: os.close(2)}
    process = spawn("score", saved(tmp_path / "x.npy", rows), "-m", known_model, "-o", "out.jsonl", **closed)
    if how == "reader gone":
        (tmp_path / "log").open().close()
    assert process.child.wait(60) == 0
    assert len(parse_lines((tmp_path / "out.jsonl").read_text())) == 5000


def test_a_closed_pipe_that_is_not_standard_output_is_a_failure(cli, tmp_path, known_model):
    os.mkfifo("pipe")
    threading.Thread(target=lambda: Path("pipe").open().close()).start()
    rows = saved(tmp_path / "x.npy", draw(5000))
    assert "Broken pipe: 'pipe'" in cli("score", rows, "-m", known_model, "-o", "pipe", code=1).stderr


@pytest.mark.parametrize("allocate", [np.empty, torch.empty, pyarrow.allocate_buffer])
def test_running_out_of_memory_gets_one_line(cli, tmp_path, monkeypatch, allocate):
    monkeypatch.setattr(Model, "fit", lambda *_, **__: allocate(1 << 58))
    run = cli("fit", saved(tmp_path / "x.npy", draw(5)), "-o", "model", code=1)
    assert re.fullmatch("Error: out of memory; .*\n", run.stderr)


def test_every_alerts_file_gets_every_alert_once(cli, tmp_path, known_model):
    command = ("consume", saved(tmp_path / "x.npy", eventful_stream()), "-m", known_model, "--state", "state")
    cli(*command, "--alerts", "first one", "--alerts", "second")
    cli(*command, env={"STREAMGMM_ALERTS": "first one\nsecond"})
    assert Path("first one").read_text() == Path("second").read_text() != ""
    assert not Path("first").exists()


def test_metrics_are_served_on_ipv6(known_model, caplog):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    caplog.set_level(logging.INFO, "streamgmm")
    with consuming(
        ArraySource(draw(5), endless=True), ListSink(), model=known_model, metrics_address=("::1", 0)
    ):
        connection = HTTPConnection(
            "::1", int(wait_for(lambda: re.search(r"\[::1\]:(\d+)/", caplog.text))[1])
        )
        connection.request("GET", "/health")
        assert connection.getresponse().status == 200


def test_the_variable_that_kubernetes_sets_for_a_metrics_service_is_no_port(cli, tmp_path, known_model):
    command = ("consume", saved(tmp_path / "x.npy", draw(5)), "--model", known_model)
    assert "metrics at" not in cli(*command, env={"STREAMGMM_METRICS_PORT": "tcp://127.0.0.1:9464"}).stderr
    assert "metrics at" in cli(*command, env={"STREAMGMM_METRICS_PORT": "0"}).stderr


def test_status_is_a_live_line_on_a_terminal_and_log_lines_elsewhere(known_model, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "streamgmm")
    monkeypatch.setattr(status, "LIVE_SECONDS", 1e-9)
    monkeypatch.setattr(status, "LOG_SECONDS", 1e-9)
    screen, terminal = os.openpty()
    with monkeypatch.context() as patch, os.fdopen(terminal, "w") as stderr:
        patch.setattr(sys, "stderr", stderr)
        consume(ArraySource(draw(300)), ListSink(), model=known_model, batch_size=100)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as output, suppress(OSError):
        while more := output.read(4096):
            shown += more
    assert re.search(rb"\r200 rows \(.*4 clusters, 100 behind", shown)
    assert b"\n" not in shown
    assert "200 rows" not in caplog.text
    consume(ArraySource(draw(300)), ListSink(), model=known_model, batch_size=100)
    assert "200 rows" in caplog.text


def test_metrics_and_health(tmp_path, known_model, caplog, monkeypatch):
    def get(path):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status, response.read().decode()

    def read():
        families = text_string_to_metric_families(get("/metrics")[1])
        return {s.name.removeprefix("streamgmm_"): s.value for family in families for s in family.samples}

    caplog.set_level(logging.INFO, "streamgmm")
    source, sink = (
        ArraySource(np.concatenate([draw(700), np.full((300, WIDTH), np.nan)]), endless=True),
        ListSink(),
    )
    with consuming(source, sink, model=known_model, state=tmp_path, metrics_address=("127.0.0.1", 0)):
        port = int(wait_for(lambda: re.search(r"127.0.0.1:(\d+)/metrics", caplog.text))[1])
        wait_for(lambda: read()["open_incidents"] == 1)
        values = read()
        anomalies = sum(record.get("is_anomaly", False) for record in sink.records)
        expected = {"rows_total": 1000, "errors_total": 300, "anomalies_total": anomalies, "clusters": 4}
        assert (expected | {"lag_rows": 0, "batch_seconds_count": 1}).items() <= values.items()
        assert 0 < values["checkpoint_age_seconds"] < 60
        assert (get("/health")[0], get("/other")[0]) == (200, 404)
        monkeypatch.setattr(metrics, "STUCK_SECONDS", -1)
        assert get("/health")[0] == 503


def test_a_metrics_port_that_is_taken_is_named(cli, tmp_path, known_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        rows = saved(tmp_path / "x.npy", draw(5))
        run = cli("consume", rows, "--model", known_model, "--metrics-port", port, code=1)
    assert f"cannot serve metrics on 127.0.0.1:{port}" in run.stderr


def test_inspect_shows_the_clusters_and_their_lineage(cli, tmp_path, known_model):
    rows = saved(tmp_path / "x.npy", eventful_stream())
    cli("consume", rows, "--model", known_model, "--state", "state", "--alerts", "alerts.jsonl")
    born = next(a for a in parse_lines(Path("alerts.jsonl").read_text()) if a["kind"] == "new_cluster")
    facts = json.loads(cli("inspect", "state", "--json").stdout)
    assert (facts["n_features"], facts["rows_seen"]) == (WIDTH, len(eventful_stream()))
    assert {"format_version", "covariance_type"} <= facts.keys()
    assert sum(cluster["weight"] for cluster in facts["clusters"]) == pytest.approx(1)
    assert re.search(
        rf"^ +{born['cluster_id']} +[\d.]+%  (born|split from \d+) at row",
        cli("inspect", "state").stdout,
        re.M,
    )
