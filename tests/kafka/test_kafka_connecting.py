"""TLS and SASL, and a message of its own for each way of failing to connect."""

import base64
import json
import socket
import socketserver
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import product
from pathlib import Path

import pytest
from kafka.admin import ACL, ACLOperation, ACLPermissionType, ResourcePattern, ResourceType
from kafka_helpers import CLIENTS, ids, serving
from local_broker import LIMITED_USER, PASSWORD, USER
from stream_helpers import draw, saved

from streamgmm.connectors.kafka import oauth


def properties(broker, path=Path("client.properties"), **changes):
    settings = {
        "bootstrap.servers": broker.secure_address,
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": broker.authority,
        "sasl.mechanism": "PLAIN",
        "sasl.username": USER,
        "sasl.password": PASSWORD,
    } | {name.replace("_", "."): value for name, value in changes.items()}
    path.write_text("".join(f"{k}={v}\n" for k, v in settings.items() if v is not None))
    return "--kafka-config", path


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_tls_with_sasl_leaves_the_password_nowhere(cli, own_broker, own_kafka, known_model, mechanism):
    source, sink = own_kafka.topic(), own_kafka.topic()
    config = properties(own_broker, sasl_mechanism=mechanism, sasl_password=None)
    secret = {"STREAMGMM_KAFKA_SASL_PASSWORD": PASSWORD}
    cli("produce", saved(Path("x.npy"), draw(50)), "--topic", source, *config, env=secret)
    options = ("--topic", source, "--output-topic", sink, "--model", known_model, "--stop-at-end")
    run = cli("consume", *options, *config, env=secret)
    assert len(own_kafka.records(sink)) == 50
    assert PASSWORD not in run.stderr
    assert not any(PASSWORD.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())


@pytest.fixture
def deaf_address():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{deaf.getsockname()[1]}"


@pytest.fixture
def alerting_address():
    """Of a server that answers anything with a TLS alert."""

    class Alerting(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                while self.request.recv(4096):
                    self.request.sendall(bytes.fromhex("15030300020250 15030300020100"))  # and close_notify

    with serving(socketserver.ThreadingTCPServer, Alerting) as server:
        yield server.address


def test_a_failure_to_connect_names_its_cause(spawn, own_broker, deaf_address, alerting_address, tmp_path):
    """Each waits out the time for connecting, so all run at once."""
    plain = {"security_protocol": "PLAINTEXT"}
    failures = [
        ({"sasl_password": "wrong-guess"}, "user name or password"),
        ({"sasl_password": "wrong-guess", "sasl_mechanism": "SCRAM-SHA-512"}, "user name or password"),
        ({"ssl_ca_location": None}, "certificate is not trusted"),
        (plain, "set security.protocol"),
        ({"security_protocol": "SASL_PLAINTEXT"}, "security.protocol"),
        (plain | {"bootstrap_servers": deaf_address}, f"Kafka at {deaf_address}: it is unreachable"),
        (plain | {"bootstrap_servers": alerting_address}, "if it needs TLS, set security.protocol"),
    ]
    runs = []
    for number, ((changes, cause), name) in enumerate(product(failures, CLIENTS)):
        config = properties(own_broker, tmp_path / f"{number}.properties", **changes)
        runs.append(
            (spawn("consume", "--topic", "any", "--state", number, "--kafka-client", name, *config), cause)
        )
    for process, cause in runs:
        assert process.child.wait(60) == 1
        assert cause in process.log
        assert "wrong-guess" not in process.log


def test_a_missing_topic_is_named_and_not_created(cli, own_kafka):
    assert "'absent' does not exist" in cli(*own_kafka.consume("absent"), code=1).stderr
    run = cli(*own_kafka.consume(own_kafka.topic(), "--output-topic", "absent"), code=1)
    assert "'absent' does not exist" in run.stderr


def unsigned_token():
    parts = {"alg": "none"}, {"sub": USER, "iat": time.time() - 5, "exp": time.time() + 600}
    return "".join(base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") + "." for p in parts)


@pytest.fixture
def token_endpoint():
    """The client credentials grant of RFC 6749, section 4.4."""

    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            form = self.rfile.read(int(self.headers["Content-Length"]))
            login = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
            granted = (form, login) == (b"grant_type=client_credentials&scope=kafka", f"me:{PASSWORD}")
            self.send_response(200 if granted and not server.broken else 401)
            self.end_headers()
            self.wfile.write(json.dumps({"access_token": unsigned_token(), "expires_in": 600}).encode())

        def log_message(self, *_):
            pass

    with serving(HTTPServer, Endpoint) as server:
        server.broken, server.url = False, f"http://{server.address}/token"
        yield server


def test_oauth_takes_a_token_from_an_endpoint_or_a_file(
    cli, own_broker, own_kafka, known_model, token_endpoint
):
    def config(url, secret=PASSWORD):
        jaas = f'Module required clientId="me" clientSecret="{secret}" scope="kafka" extension_pool="a";'
        login = {"sasl_username": None, "sasl_password": None, "sasl_jaas_config": jaas}
        return properties(
            own_broker, sasl_mechanism="OAUTHBEARER", sasl_oauthbearer_token_endpoint_url=url, **login
        )

    topic = own_kafka.topic()
    Path("token").write_text(unsigned_token() + "\n")
    cli("produce", saved(Path("x.npy"), draw(5)), "--topic", topic, *config(Path("token").resolve().as_uri()))
    command = ("consume", "--topic", topic, "--model", known_model, "--stop-at-end")
    run = cli(*command, *config(token_endpoint.url))
    assert ids(run) == list(range(5))
    assert "warning" not in run.stderr
    refusal = cli(*command, *config(token_endpoint.url, "wrong-guess"), code=1).stderr
    assert refusal.endswith("cannot get a token from sasl.oauthbearer.token.endpoint.url: HTTP 401\n")


def test_a_token_is_renewed_half_way_and_kept_while_the_endpoint_fails(token_endpoint, monkeypatch, caplog):
    def token_after(seconds):
        monkeypatch.setattr(time, "time", lambda: started + seconds)
        return tokens.current()[0]

    started = time.time()
    tokens = oauth.Tokens(
        dict(zip(oauth.SETTINGS, (token_endpoint.url, "me", PASSWORD, "kafka"), strict=False))
    )
    assert token_after(0) == token_after(290) != (second := token_after(330))
    token_endpoint.broken = True
    assert token_after(700) == second
    assert "HTTP 401" in caplog.text
    token_endpoint.broken = False
    assert token_after(720) != second


def test_the_documented_acls_are_enough_and_a_missing_one_is_named(cli, own_broker, own_kafka, known_model):
    def allow(operation, kind, name):
        pattern = ResourcePattern(ResourceType[kind], name)
        acl = ACL(f"User:{LIMITED_USER}", "*", ACLOperation[operation], ACLPermissionType.ALLOW, pattern)
        assert not own_kafka.admin.create_acls([acl])["failed"]

    source, sink = own_kafka.topic(), own_kafka.topic()
    keys = own_kafka.send(source, draw(5))
    command = ("consume", "--topic", source, "--output-topic", sink, "--model", known_model, "--stop-at-end")
    command += properties(own_broker, sasl_username=LIMITED_USER)
    allow("IDEMPOTENT_WRITE", "CLUSTER", "kafka-cluster")
    for needed in (
        ("READ", "TOPIC", source),
        ("READ", "GROUP", f"streamgmm.learner.{source}"),
        ("WRITE", "TOPIC", sink),
    ):
        assert "lacks an ACL" in cli(*command, code=1).stderr
        allow(*needed)
    cli(*command)
    assert own_kafka.committed(f"streamgmm.learner.{source}") == 5
    allow("READ", "GROUP", f"streamgmm.scorers.{source}")
    cli(*command, "--no-learn")
    assert [record["id"] for record in own_kafka.records(sink)] == keys * 2
