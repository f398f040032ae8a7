"""TLS and SASL, and a message of its own for each way of failing to connect."""

import socket
import socketserver
import threading
from pathlib import Path

import pytest
from local_broker import PASSWORD, USER
from stream_helpers import draw, saved


def properties(broker, **changes):
    settings = {
        "bootstrap.servers": broker.secure_address,
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": broker.authority,
        "sasl.mechanism": "PLAIN",
        "sasl.username": USER,
        "sasl.password": PASSWORD,
    } | {name.replace("_", "."): value for name, value in changes.items()}
    Path("client.properties").write_text("".join(f"{k}={v}\n" for k, v in settings.items() if v is not None))
    return "--kafka-config", "client.properties"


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


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sasl_password": "wrong-guess"}, "user name or password"),
        (
            {"sasl_password": "wrong-guess", "sasl_mechanism": "SCRAM-SHA-512"},
            "user name or password",
        ),
        ({"ssl_ca_location": None}, "certificate is not trusted"),
        ({"security_protocol": "PLAINTEXT"}, "set security.protocol"),
    ],
)
def test_a_refused_connection_names_its_cause(cli, own_broker, changes, cause):
    config = properties(own_broker, bootstrap_timeout_ms=2000, **changes)
    message = cli("consume", "--topic", "any", *config, code=1).stderr
    assert cause in message
    assert "wrong-guess" not in message


def test_an_unreachable_broker_is_named(cli):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        run = cli("consume", "--topic", "any", "--bootstrap-servers", address, code=1)
    assert f"Kafka at {address}: it is unreachable" in run.stderr


def test_a_tls_alert_in_place_of_an_answer_is_named(cli):
    class Alerting(socketserver.BaseRequestHandler):
        def handle(self):
            while self.request.recv(4096):
                self.request.sendall(bytes.fromhex("15030300020250"))

    Path("client.properties").write_text("bootstrap.timeout.ms=1000\n")
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Alerting) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        servers = f"127.0.0.1:{server.server_address[1]}"
        options = ("--bootstrap-servers", servers, "--kafka-config", "client.properties")
        run = cli("consume", "--topic", "any", *options, code=1)
        server.shutdown()
    assert "if it needs TLS, set security.protocol" in run.stderr


def test_a_missing_topic_is_named_and_not_created(cli, own_kafka):
    assert "'absent' does not exist" in cli(*own_kafka.consume("absent"), code=1).stderr
    run = cli(*own_kafka.consume(own_kafka.topic(), "--output-topic", "absent"), code=1)
    assert "'absent' does not exist" in run.stderr
