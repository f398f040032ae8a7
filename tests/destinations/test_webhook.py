"""Alerts to a plain webhook on loopback, and the delivery that all services share."""

import base64
import json
from email.utils import formatdate
from pathlib import Path

import pytest
from destination_helpers import PRIVATE, SECRET, STREAM, bodies, deliver, incident, notice, opened, told
from stream_helpers import parse_lines, wait_for

from streamgmm.connectors.destinations import sender
from streamgmm.connectors.destinations.service import USERS_TEXT


def accepted(server):
    return [(body["key"], body["state"]) for body in bodies(server)]


def test_the_webhook_the_file_and_the_log_get_each_alert_once(cli, server, command):
    Path("url").write_text(server.url + "\n")
    runs = [cli(*command, "--alerts", "alerts.jsonl", "--webhook-file", "url") for _ in range(2)]
    alerts = parse_lines(Path("alerts.jsonl").read_text())
    assert alerts
    assert accepted(server) == [(alert["key"], alert["state"]) for alert in alerts]
    for alert, (_, body, _) in zip(alerts, server.requests, strict=True):
        assert {name: alert[name] for name in alert if name not in USERS_TEXT}.items() <= body.items()
        assert runs[0].stderr.count(f"{alert['key']} {alert['state']}") == 1


def test_what_a_failing_endpoint_missed_goes_out_in_the_next_run(cli, server, command, monkeypatch):
    monkeypatch.setattr(sender, "DRAIN_SECONDS", 0.3)
    server.statuses = [503] * 1000
    first = cli(*command, env={"STREAMGMM_ALERTS": server.url})
    assert "HTTP 503" in first.stderr
    assert SECRET not in first.stderr
    assert not any(SECRET.encode() in path.read_bytes() for path in Path("state").iterdir())
    server.statuses = []
    monkeypatch.setattr(sender, "DRAIN_SECONDS", 10)
    cli(*command, env={"STREAMGMM_ALERTS": server.url})
    assert accepted(server)
    assert all(f"{key} {state}" in first.stderr for key, state in accepted(server))


def test_an_endpoint_that_hangs_does_not_hold_the_stream(cli, server, command, monkeypatch):
    monkeypatch.setattr(sender, "DRAIN_SECONDS", 0)
    server.awake.clear()
    run = cli(*command, "--alerts", server.url)
    assert len(parse_lines(run.stdout)) == len(STREAM)
    assert not server.requests


def test_retries_are_bounded_and_keep_the_order(server, caplog):
    server.statuses = [500, 302, 404]
    with opened(server.url) as sink:
        sink.write(*told(notice(1)))
        wait_for(lambda: "still fails" in caplog.text)
        assert len(server.requests) == 3
        sink.write(*told(notice(2)))
        sink.drain()
    assert accepted(server) == [("new_cluster/1", "firing"), ("new_cluster/2", "firing")]
    assert sink.snapshot() == {"waiting": []}


def test_an_alert_that_is_rejected_does_not_block_the_rest(server):
    server.statuses = [400]
    deliver(server.url.replace("//", "//me:p%40ss@"), notice(1), notice(2, "<!channel> @here"))
    assert accepted(server) == [("new_cluster/2", "firing")]
    _, body, login = server.requests[-1]
    assert login == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert "<" not in body["text"]
    assert "@here" not in body["text"]


def test_a_url_is_escaped_where_it_is_not_yet(server):
    paths = []
    server.judge = lambda request, data: paths.append(request.path) or (200, "")
    deliver(f"http://{server.address}/café/a%2Fb?room=on call&x=1", notice())
    assert paths == ["/caf%C3%A9/a%2Fb?room=on%20call&x=1"]


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("120", 120), (formatdate(2**32, usegmt=True), 3600), ("soon", 0.01), ("-5", 0.01)],
)
def test_a_retry_waits_for_as_long_as_the_service_asks(server, waits, header, seconds):
    server.statuses, server.headers = [429], {"Retry-After": header}
    deliver(server.url, notice())
    assert waits == [seconds]
    assert len(accepted(server)) == 1


def test_a_refusal_shows_its_reason_but_no_secret_and_no_text(server, caplog):
    def echo(request, data):
        return (
            400,
            f"channel_is_archived\n{request.path} {request.headers['Authorization']} {data.decode()[-260:]}",
        )

    server.judge = echo
    deliver(server.url.replace("//", "//me:pw@"), incident(text=f"{PRIVATE}\nZoë"), with_text=True)
    assert "HTTP 400: channel_is_archived" in caplog.text
    for hidden in ("s3cr3t", base64.b64encode(b"me:pw").decode(), "4111", "card", "Zo"):
        assert hidden not in caplog.text


@pytest.mark.parametrize("with_text", [False, True])
def test_users_text_is_sent_only_when_asked_for(server, with_text):
    left_by_a_run_with_text = {"waiting": [incident(1).to_dict()]}
    deliver(server.url, incident(2), position=left_by_a_run_with_text, with_text=with_text)
    assert ["card" in json.dumps(body) for body in bodies(server)] == [with_text] * 2
    assert [body["segment"] for body in bodies(server)] == ["acme"] * 2


def test_an_alert_that_is_revised_on_its_way_is_sent_once(server):
    def purge(position):
        return {"waiting": [alert | {"samples": []} for alert in position["waiting"]]}

    server.awake.clear()
    with opened(server.url, with_text=True) as sink:
        sink.write(*told(incident(1), incident(2)))
        sink.revise(purge)
        server.awake.set()
        sink.drain()
    assert [body["row"] for body in bodies(server)] == [1, 2]
    assert bodies(server)[1]["samples"] == []


@pytest.mark.parametrize(
    "url",
    [
        *(f"nothing://127.0.0.1/{SECRET}", f"http://127.0.0.1:{SECRET}/", f"http:///{SECRET}"),
        *(f"pagerduty+http://{SECRET}@127.0.0.1", f"pagerduty+ftp://{SECRET}@127.0.0.1"),
        *(f"alertmanager+http://127.0.0.1:{SECRET}", f"alertmanager+http://127.0.0.1?{SECRET}=1"),
    ],
)
def test_a_wrong_url_is_refused_without_being_shown(cli, command, url):
    assert SECRET not in cli(*command, "--alerts", url, code=1).stderr
