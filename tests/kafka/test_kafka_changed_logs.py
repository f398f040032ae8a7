"""Logs that change under a reader: compacted, or filled anew. For a crash, see test_kafka_crash.py."""

import struct
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka import KafkaProducer
from kafka.errors import KafkaError
from kafka_helpers import CLIENTS, Cluster, ids
from stream_helpers import describe, draw, wait_for

from streamgmm.connectors.kafka.client import Bounds, Fetched, Partition
from streamgmm.connectors.kafka.history import History, Mark
from streamgmm.online import storage

RELEASED = Path(__file__).parents[1] / "online/released"


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(1, 50), st.data())
def test_a_history_finds_a_recent_divergence_exactly_and_never_passes_an_older_one(polls, recent, data):
    def fetched(offsets, value):
        count = len(offsets)
        return Fetched(
            Partition("t", 0), offsets[-1] + 1, offsets, [0] * count, [None] * count, [value] * count
        )

    def probe(offset):
        one = History.of(fetched([offset], b"old" if offset < diverges else b"new"), 1)
        return Mark(offset, one.checksums[0])

    history, read = None, 0
    for count in polls:
        history, read = History.of(fetched(range(read, read + count), b"old"), recent, history), read + count
    assert len(history.offsets) <= recent + read.bit_length()
    diverges = data.draw(st.integers(0, read))
    left = History.from_json(history.json).surviving(
        Bounds(0, diverges + data.draw(st.integers(0, 99))), probe
    )
    assert left is None or left.last < diverges
    if diverges > max(read - recent, 0) or (left and left.last >= left.complete_from):
        assert left.last == diverges - 1 >= left.complete_from


def has_an_empty_control_batch(segment):
    """By the record batch format in Kafka's documentation."""
    while segment:
        length, attributes, n_records = struct.unpack_from(">8xi9xh34xi", segment)
        if attributes & 0x20 and not n_records:
            return True
        segment = segment[12 + length :]
    return False


@pytest.mark.usefixtures("_brisk")
def test_a_marker_that_compaction_has_emptied_is_passed(cli, own_broker, known_model):
    def marker_is_empty():
        keys.extend(kafka.send(topic, draw(1, seed=len(keys))))
        with suppress(FileNotFoundError):  # the cleaner is replacing it
            return has_an_empty_control_batch(own_broker.log_file(topic).read_bytes())
        return False

    hasty = {
        "segment.ms": "300",
        "segment.bytes": "1200",
        "delete.retention.ms": "500",
        "min.cleanable.dirty.ratio": "0.001",
    }
    with Cluster(own_broker.address) as kafka:
        topic = kafka.topic(**hasty, **{"cleanup.policy": "compact"})
        keys = kafka.send(topic, draw(3))
        fenced, successor = (KafkaProducer(**kafka.client, transactional_id=topic) for _ in range(2))
        fenced.init_transactions()
        fenced.begin_transaction()
        fenced.send(topic, b"aborted", b"key").get(30)
        successor.init_transactions()
        for producer in (fenced, successor):
            with suppress(KafkaError):
                producer.close(timeout=1)
        wait_for(marker_is_empty)
        for name in CLIENTS:
            options = ("--model", known_model, "--stop-at-end", "--state", name, "--group", topic + name)
            assert ids(cli(*kafka.consume(topic, *options, "--kafka-client", name))) == keys


@pytest.mark.parametrize("folder", ["1-kafka", "2-kafka"])
def test_a_state_that_a_release_wrote_is_checked_against_the_log_and_goes_on(folder, cli, kafka):
    def fill(delay_ms):
        messages = np.load(RELEASED / "1-kafka/messages.npz")
        columns = (
            messages["vector"],
            messages["partition"].tolist(),
            (messages["timestamp_ms"] + delay_ms).tolist(),
        )
        with KafkaProducer(**kafka.client) as producer:
            for number, (vector, partition, time) in enumerate(zip(*columns, strict=True)):
                producer.send(topic, vector.tobytes(), b"m%d" % number, None, partition, time)

    # The copy is moved to this broker, under a topic of its own. All else is as the release stored it.
    topic, stored = kafka.topic(2), storage.read(RELEASED / folder / "state/checkpoint.safetensors")
    position = stored.extra["checkpoint"]["source"]
    with closing(kafka.product_client().admin()) as admin:
        position["kafka_cluster"] = admin.metadata([topic]).cluster_id
    for row in position["partitions"]:
        row[0] = topic
    Path("state").mkdir()
    storage.write("state/checkpoint.safetensors", stored)
    command = kafka.consume(topic, "--state", "state", "--stop-at-end")
    fill(delay_ms=1)
    assert "recreated" in cli(*command, code=1).stderr
    kafka.recreate(topic, 2)
    fill(delay_ms=0)
    assert sorted(ids(cli(*command))) == [f"m{number}" for number in range(300, 500)]
    assert describe(Path("state"))["rows_seen"] == 500
