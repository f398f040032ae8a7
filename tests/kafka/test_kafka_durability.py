"""Nothing is lost or passed over in silence, whatever happens to the process or the topic."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Event, Timer

import pytest
from kafka import TopicPartition
from kafka_helpers import BRISK, ids, one_client
from stream_helpers import ListSink, consume, consuming, describe, draw, parse_lines, wait_for

from streamgmm.connectors.kafka import sinks, watch
from streamgmm.connectors.kafka.choice import choose_client
from streamgmm.connectors.kafka.client import BrokerError
from streamgmm.connectors.kafka.settings import KafkaSettings


@pytest.fixture
def topic(kafka):
    return kafka.topic()


@pytest.fixture
def command(kafka, topic, known_model):
    return kafka.consume(topic, "--model", known_model, "--state", "state", "--stop-at-end")


def test_kill_9_learns_each_message_once_and_answers_each_at_least_once(cli, spawn, kafka, known_model):
    source, sink = kafka.topic(3), kafka.topic(3)
    keys = kafka.send(source, draw(5000))
    command = kafka.consume(source, "--model", known_model, "--state", "state", "--output-topic", sink)
    command += ("--checkpoint-every", 150, "--stop-at-end")
    for least in (300, 1200):
        process = spawn(*command, "--batch-size", 8)
        process.wait_for(lambda least=least: kafka.committed(f"streamgmm.learner.{source}") > least)
        process.kill()
    assert describe(Path("state"))["rows_seen"] < len(keys)
    cli(*command, "--batch-size", 1000)
    assert describe(Path("state"))["rows_seen"] == len(keys)
    assert {record["id"] for record in kafka.records(sink)} == set(keys)


def test_a_refused_delivery_stops_the_run_and_loses_nothing(cli, kafka, topic, command):
    kafka.send(topic, draw(10))
    cli(*command)
    keys = kafka.send(topic, draw(200, seed=2))
    refusing, working = kafka.topic(**{"max.message.bytes": "100"}), kafka.topic()
    assert "Kafka refused a message" in cli(*command, "--output-topic", refusing, code=1).stderr
    cli(*command, "--output-topic", working)
    assert [record["id"] for record in kafka.records(working)] == keys
    assert describe(Path("state"))["rows_seen"] == 210


def test_no_checkpoint_passes_a_record_that_the_broker_did_not_take(cli, kafka, topic, command):
    kafka.send(topic, draw(200))
    sink = kafka.topic(**{"max.message.bytes": "8000"})
    kafka.send(topic, [b'{"id": "%s", "embedding": []}' % (b"\\u0001" * 4000)])
    kafka.send(topic, draw(2000, seed=2))
    cli(*command, "--output-topic", sink, "--batch-size", 20, "--checkpoint-every", 20, code=1)
    delivered = {record["source"] for record in kafka.records(sink)}
    delivered |= {record["source"] for record in parse_lines(cli(*command).stdout)}
    assert len(delivered) == 2201


def test_a_stalled_broker_blocks_the_writer_until_it_is_told_to_stop(own_broker, own_kafka, monkeypatch):
    monkeypatch.setattr(sinks, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(sinks, "MAX_UNCONFIRMED_BYTES", 100_000)
    stop, sent = Event(), []

    def send_for_ever():
        while True:
            writer.send([(None, bytes(10_000), 0, None)])
            sent.append(10_000)

    writer = sinks.TopicWriter(own_kafka.product_client(), own_kafka.topic(), stop)
    with closing(writer), own_broker.frozen():
        Timer(0.2, stop.set).start()
        with pytest.raises(BrokerError, match="count as unsent"):
            send_for_ever()
    assert 0 < sum(sent) <= 100_000


def test_a_writer_waits_for_a_topic_that_the_broker_denies(kafka, topic, monkeypatch, caplog):
    """As one does for a moment after its restart. librdkafka forgives that only in a topic's first 30 s."""

    def write():
        for message in messages:
            writer.send([message])
            time.sleep(0.02)
        writer.confirm()

    monkeypatch.setattr(sinks, "PATIENCE_SECONDS", 0.5)
    messages = [(b"%d" % n, b"x" * n, 0, [("number", b"%d" % n)]) for n in range(20)]
    settings = KafkaSettings(kafka.address, BRISK | {"topic.metadata.propagation.max.ms": "0"})
    writer = sinks.TopicWriter(choose_client(settings, kafka.client_name), topic, stop := Event())
    with closing(writer), ThreadPoolExecutor(1) as pool:
        kafka.delete(topic)
        written = pool.submit(write)
        try:
            wait_for(lambda: "is not taking messages" in caplog.text or written.done())
            kafka.topic(name=topic)
            written.result(60)
        finally:
            stop.set()
    assert [(each.key, each.value, each.partition, each.headers) for each in kafka.read(topic)] == messages


@pytest.mark.parametrize("role", ["learner", "scorer"])
def test_expired_offsets_stop_the_run(cli, kafka, topic, known_model, role):
    command = kafka.consume(
        topic, "--model", known_model, "--stop-at-end", *["--no-learn"] * (role == "scorer")
    )
    kafka.send(topic, draw(10))
    cli(*command)
    keys = kafka.send(topic, draw(10, seed=2))
    kafka.admin.delete_records({TopicPartition(topic, 0): 15})
    assert f"offsets 10 to 14 of {topic}:0 expired" in cli(*command, code=1).stderr
    forced = cli(*command, "--force-resume")
    assert ids(forced) == keys[5:]
    assert "expired" in forced.stderr


def test_messages_that_expire_after_they_were_read_are_no_gap(cli, kafka, topic, command):
    kafka.send(topic, draw(10))
    cli(*command)
    kafka.admin.delete_records({TopicPartition(topic, 0): 10})
    keys = kafka.send(topic, draw(10, seed=2))
    assert ids(cli(*command)) == keys


@pytest.mark.parametrize("refilled", [3, 10, 25])
def test_a_recreated_topic_stops_the_run(cli, kafka, topic, command, refilled):
    kafka.send(topic, draw(10))
    cli(*command)
    kafka.recreate(topic)
    keys = kafka.send(topic, draw(refilled, seed=2))
    refused = cli(*command, code=1)
    assert "recreated" in refused.stderr
    assert not refused.stdout
    assert ids(cli(*command, "--force-resume")) == keys


def test_a_topic_recreated_mid_stream_stops_the_run(kafka, topic, known_model, tmp_path):
    def recreate_while_running():
        with consuming(kafka.source(topic), sink, model=known_model, state=tmp_path) as run:
            wait_for(lambda: len(sink.records) == 10)
            kafka.recreate(topic)
            wait_for(run.done)

    sink = ListSink()
    kafka.send(topic, draw(10))
    with pytest.raises(BrokerError, match="recreated"):
        recreate_while_running()


@pytest.mark.parametrize(
    ("position", "origin"),
    [({"kafka_cluster": "other", "partitions": []}, "another Kafka cluster"), ({"files": {}}, "files")],
)
@one_client
def test_a_position_from_elsewhere_is_refused(kafka, topic, position, origin):
    with closing(kafka.source(topic)) as source, pytest.raises(BrokerError, match=f"belongs to {origin}"):
        source.open(position, None)


@one_client
def test_a_lost_volume_stops_the_run(cli, kafka, topic, command):
    kafka.send(topic, draw(10))
    cli(*command)
    shutil.rmtree("state")
    keys = kafka.send(topic, draw(10, seed=2))
    assert "volume was lost" in cli(*command, code=1).stderr
    assert ids(cli(*command, "--force-resume")) == keys


def test_an_idle_learner_renews_offsets_that_would_expire(kafka, topic, known_model, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "RENEW_SECONDS", 0.5)
    kafka.send(topic, draw(10))
    with consuming(kafka.source(topic), ListSink(), model=known_model, state=tmp_path):
        wait_for(lambda: kafka.committed(f"{topic}-group") == 10)
        assert kafka.admin.delete_groups([f"{topic}-group"]) == {f"{topic}-group": "OK"}
        wait_for(lambda: kafka.committed(f"{topic}-group") == 10, seconds=8)


@one_client
def test_a_copy_of_the_state_cannot_fork_the_learner(cli, kafka, topic, command):
    kafka.send(topic, draw(10))
    cli(*command)
    shutil.copytree("state", "copy")
    kafka.send(topic, draw(10, seed=2))
    cli(*command)
    assert "is ahead of this state" in cli(*kafka.consume(topic, "--state", "copy"), code=1).stderr


@one_client
def test_of_two_learners_that_start_together_only_one_goes_on(kafka, topic, known_model, tmp_path):
    with closing(kafka.source(topic)) as late:
        late.open(None, None)
        kafka.send(topic, draw(10))
        consume(kafka.source(topic, stop_at_end=True), ListSink(), model=known_model, state=tmp_path)
        with pytest.raises(BrokerError, match="another learner"):
            wait_for(lambda: late.next_batch(10) is None)


def test_latest_stays_where_it_was_first_found(cli, kafka, topic, command):
    kafka.send(topic, draw(10))
    cold = kafka.consume(topic, "--state", "state", "--start", "latest", "--stop-at-end")
    assert not cli(*cold).stdout
    keys = kafka.send(topic, draw(10, seed=2))
    assert ids(cli(*command, "--start", "latest")) == keys
