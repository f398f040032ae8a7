"""Properties files and environment variables. These need no broker."""

import pytest
from kafka import KafkaConsumer, KafkaProducer

from streamgmm.connectors.kafka import clients
from streamgmm.connectors.kafka.settings import KafkaSettings
from streamgmm.errors import StreamGMMError

JAVA = """\
# From a cloud console
bootstrap.servers=SASL_SSL://one:9092, two:9092
security.protocol = SASL_SSL
sasl.mechanism=PLAIN
sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \\
    username='me' \\
    password="hunter2=#";
acks=all
"""
LIBRDKAFKA = """\ufeffbootstrap.servers=one:9092,two:9092\r
security.protocol=sasl_ssl\r
sasl.mechanisms=plain\r
\r
sasl.username=me\r
sasl.password=hunter2=#\r
"""


def load(tmp_path, text, servers=None):
    (tmp_path / "client.properties").write_text(text, encoding="utf-8")
    return KafkaSettings.load(servers, tmp_path / "client.properties")


@pytest.mark.parametrize("text", [JAVA, LIBRDKAFKA])
def test_files_written_for_other_clients_are_understood(tmp_path, text, caplog):
    settings = load(tmp_path, text)
    assert settings.for_client(KafkaConsumer, {}) == {
        "bootstrap_servers": ["one:9092", "two:9092"],
        "security_protocol": "SASL_SSL",
        "sasl_mechanism": "PLAIN",
        "sasl_plain_username": "me",
        "sasl_plain_password": "hunter2=#",
    }
    assert "hunter2" not in repr(settings)
    assert not caplog.text


def test_the_option_wins_over_the_environment_which_wins_over_the_file(tmp_path, monkeypatch):
    assert KafkaSettings.load().servers == "localhost:9092"
    monkeypatch.setenv("STREAMGMM_KAFKA_SASL_PASSWORD", "1234")
    settings = load(tmp_path, JAVA, "three:9092")
    assert (settings.servers, settings.values["sasl_plain_password"]) == ("three:9092", "1234")


def test_each_client_gets_its_own_settings_with_their_types(tmp_path):
    settings = load(tmp_path, "linger.ms=50\ncheck.crcs=False\nsend.buffer.bytes=9\ncompression.type=none")
    producer, consumer = (
        settings.for_client(kind, {"linger_ms": 5}) for kind in (KafkaProducer, KafkaConsumer)
    )
    assert {"linger_ms": 50, "send_buffer_bytes": 9, "compression_type": None}.items() <= producer.items()
    assert consumer["check_crcs"] is False
    assert "linger_ms" not in consumer


@pytest.mark.parametrize(
    "line", ["enable.auto.commit=true", "acks=0", "value.deserializer=x", "made.up=hunter2"]
)
def test_settings_that_would_lose_data_or_mean_nothing_are_named_and_ignored(tmp_path, line, caplog):
    assert load(tmp_path, line).values == {}
    assert line.partition("=")[0].replace(".", "_") in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# password:\nhunter2", "line 2"),
        ("bootstrap.servers=sasl://me:hunter2@127.0.0.1:1", "must be HOST:PORT"),
        ("linger.ms=hunter2", "whole number"),
        ("security.protocol=hunter2", "must be PLAINTEXT"),
        ("security.protocol=SASL_SSL\nsasl.password=hunter2", "needs sasl.mechanism"),
        ("security.protocol=SSL\nssl.ca.location=missing.jks", "must be PEM"),
    ],
)
def test_a_wrong_setting_is_refused_without_its_value(tmp_path, text, cause):
    with pytest.raises(StreamGMMError, match=cause) as refusal:
        clients.admin(load(tmp_path, text))
    assert "hunter2" not in str(refusal.value)
