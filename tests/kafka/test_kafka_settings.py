"""Properties files and environment variables. These need no broker."""

import sys
from importlib import metadata

import confluent_kafka
import kafka
import pytest

from streamgmm.connectors.kafka.choice import choose_client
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
KAFKA_PYTHON = """\
bootstrap_servers=one:9092,two:9092
security_protocol=SASL_SSL
sasl_mechanism=PLAIN
sasl_plain_username=me
sasl_plain_password=hunter2=#
"""


def load(tmp_path, text, servers=None):
    (tmp_path / "client.properties").write_text(text, encoding="utf-8")
    return KafkaSettings.load(servers, tmp_path / "client.properties")


def arguments(monkeypatch, settings, client_name, role):
    """What the library's consumer or producer is made with. None is made."""

    class Seen(Exception):
        pass

    def stop(config=None, **keywords):
        raise Seen(config or keywords)

    library, kind = (kafka, f"Kafka{role}") if client_name == "kafka-python" else (confluent_kafka, role)
    stop.DEFAULT_CONFIG = getattr(kafka, f"Kafka{role}").DEFAULT_CONFIG
    monkeypatch.setattr(library, kind, stop)
    with pytest.raises(Seen) as seen:
        getattr(choose_client(settings, client_name), role.lower())("name")
    return seen.value.args[0]


@pytest.mark.parametrize("text", [JAVA, LIBRDKAFKA, KAFKA_PYTHON])
def test_files_written_for_any_client_are_understood(tmp_path, text, caplog):
    settings = load(tmp_path, text)
    assert settings.servers == "one:9092,two:9092"
    login = {"sasl.mechanism": "PLAIN", "sasl.username": "me", "sasl.password": "hunter2=#"}
    assert settings.values == {"security.protocol": "SASL_SSL", **login}
    assert "hunter2" not in repr(settings)
    assert not caplog.text


def test_the_option_wins_over_the_environment_which_wins_over_the_file(tmp_path, monkeypatch):
    assert KafkaSettings.load().servers == "localhost:9092"
    monkeypatch.setenv("STREAMGMM_KAFKA_SASL_PASSWORD", "1234")
    settings = load(tmp_path, JAVA, "three:9092")
    assert (settings.servers, settings.values["sasl.password"]) == ("three:9092", "1234")


def test_variables_that_are_no_settings_are_passed_over(monkeypatch):
    for name in ("CLIENT", "CONFIG", "PORT", "PORT_9092_TCP", "SERVICE_HOST"):
        monkeypatch.setenv(f"STREAMGMM_KAFKA_{name}", "tcp://127.0.0.1:9092")
    assert KafkaSettings.load().values == {}


def test_each_client_gets_a_setting_under_its_own_name_and_type(tmp_path, monkeypatch):
    text = (
        "linger.ms=50\ncheck.crcs=False\nsend.buffer.bytes=9\ncompression.type=none\nssl_check_hostname=false"
    )
    settings = load(tmp_path, text + "\nfetch.wait.max.ms=7")
    producer, consumer = (
        arguments(monkeypatch, settings, "kafka-python", r) for r in ("Producer", "Consumer")
    )
    assert {"linger_ms": 50, "send_buffer_bytes": 9, "compression_type": None}.items() <= producer.items()
    assert {
        "check_crcs": False,
        "ssl_check_hostname": False,
        "fetch_max_wait_ms": 7,
    }.items() <= consumer.items()
    assert "linger_ms" not in consumer
    assert {
        "socket.send.buffer.bytes": "9",
        "fetch.wait.max.ms": "7",
        "ssl.endpoint.identification.algorithm": "none",
    }.items() <= arguments(monkeypatch, settings, "confluent", "Consumer").items()


def test_the_defaults_are_within_what_event_hubs_asks_for(monkeypatch, client_name):
    producer, consumer = (
        {
            name.replace("_", "."): v
            for name, v in arguments(monkeypatch, KafkaSettings(), client_name, r).items()
        }
        for r in ("Producer", "Consumer")
    )
    assert int(producer.get("max.request.size") or producer["message.max.bytes"]) < 1_046_528
    assert int(producer["request.timeout.ms"]) >= 60_000
    assert int(consumer["session.timeout.ms"]) >= 30_000
    assert all(int(each["connections.max.idle.ms"]) < 240_000 for each in (producer, consumer))


@pytest.mark.parametrize(
    "line",
    [
        "enable.auto.commit=true",
        "acks=0",
        "enable.partition.eof=false",
        "value.deserializer=x",
        "made.up=hunter2",
    ],
)
def test_settings_that_would_lose_data_or_mean_nothing_are_named_and_ignored(
    tmp_path, line, caplog, own_kafka
):
    choose_client(load(tmp_path, line, own_kafka.address), own_kafka.client_name).admin().close()
    assert f"ignoring the Kafka setting {line.partition('=')[0]}," in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# password:\nhunter2", "line 2"),
        ("bootstrap.servers=sasl://me:hunter2@127.0.0.1:1", "must be HOST:PORT"),
        ("linger.ms=hunter2", "linger.ms|queue.buffering.max.ms"),
        ("security.protocol=hunter2", "must be PLAINTEXT"),
        ("security.protocol=SASL_SSL\nsasl.password=hunter2", "needs sasl.mechanism"),
        (
            "security.protocol=SASL_SSL\nsasl.mechanism=OAUTHBEARER",
            "needs sasl.oauthbearer.token.endpoint.url",
        ),
        ("security.protocol=SSL\nssl.ca.location=missing.jks", "must be PEM"),
    ],
)
def test_a_wrong_setting_is_refused_without_its_value(tmp_path, text, cause, client_name):
    with pytest.raises(StreamGMMError, match=cause) as refusal:
        choose_client(load(tmp_path, text), client_name).admin()
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("port", [0, 65_536])
def test_a_port_out_of_range_is_refused(port):
    with pytest.raises(StreamGMMError, match="from 1 to 65535"):
        KafkaSettings.load(f"127.0.0.1:65535,127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("produce", "-", "--topic", "a b"), "'a b' is no topic's name"),
        (("consume", "-", "--output-topic", "a/b"), "'a/b' is no topic's name"),
        (("produce", "-", "--topic", "a", "--rate", "nan"), "--rate must be a finite number"),
    ],
)
def test_a_wrong_option_is_refused_before_any_connection(cli, monkeypatch, arguments, cause):
    monkeypatch.delattr(KafkaSettings, "load")
    assert cause in cli(*arguments, code=2).stderr


@pytest.mark.parametrize(("mechanism", "library"), [("AWS_MSK_IAM", "botocore"), ("GSSAPI", "gssapi")])
def test_a_missing_login_library_is_named(tmp_path, monkeypatch, mechanism, library):
    monkeypatch.setitem(sys.modules, library, None)
    settings = load(tmp_path, f"security.protocol=SASL_SSL\nsasl.mechanism={mechanism}")
    with pytest.raises(StreamGMMError, match=f"pip install {library}"):
        choose_client(settings)
    with pytest.raises(StreamGMMError, match="use kafka-python"):
        choose_client(settings, "confluent")


def test_auto_takes_confluent_unless_it_is_missing_or_would_bypass_a_proxy(tmp_path, monkeypatch):
    def missing(name):
        raise metadata.PackageNotFoundError

    assert choose_client(KafkaSettings()).name.startswith("confluent-kafka")
    assert choose_client(load(tmp_path, "proxy.url=socks5://127.0.0.1:1")).name.startswith("kafka-python")
    monkeypatch.setattr(metadata, "version", missing)
    assert choose_client(KafkaSettings()).name.startswith("kafka-python")
    with pytest.raises(StreamGMMError, match=r"streamgmm\[confluent\]"):
        choose_client(KafkaSettings(), "confluent")
