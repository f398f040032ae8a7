"""The tests' own view of a cluster, through the plain client."""

import json
import uuid
from contextlib import contextmanager, suppress
from threading import Thread

import pytest
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition, errors
from stream_helpers import parse_lines, wait_for

from streamgmm.connectors.codecs.fields import FieldNames
from streamgmm.connectors.codecs.messages import MessageDecoder
from streamgmm.connectors.kafka.choice import choose_client
from streamgmm.connectors.kafka.exclusive import ExclusiveSource
from streamgmm.connectors.kafka.settings import KafkaSettings
from streamgmm.connectors.kafka.source import Subscription

CLIENTS = ("kafka-python", "confluent")

BRISK = {
    "retry.backoff.ms": "10",
    "reconnect.backoff.ms": "10",
    "fetch.max.wait.ms": "20",
    "heartbeat.interval.ms": "200",
}
"""Settings that shorten the clients' waits. The processes that live through a crash go without them."""

one_client = pytest.mark.parametrize("client_name", ["confluent"], indirect=True)
"""For a rule that is written above the clients, and asks nothing of them that other tests do not."""


def ids(run):
    return [record["id"] for record in parse_lines(run.stdout)]


def whole_lines(path):
    """Of a file that another process is writing, or has yet to create."""
    text = path.read_text() if path.exists() else ""
    return parse_lines(text[: text.rfind("\n") + 1])


@contextmanager
def serving(kind, handler):
    """A `socketserver` of that kind on a free port of loopback, at its `address`."""
    with kind(("127.0.0.1", 0), handler) as server:
        server.daemon_threads, server.address = True, f"127.0.0.1:{server.server_address[1]}"
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def retrying(call):
    def answer():
        with suppress(errors.RetriableError):
            return [call()]

    return wait_for(answer)[0]


class Cluster:
    """Topics get names of their own, and are deleted afterwards."""

    def __init__(self, address, client_name="auto"):
        self.address, self.client_name, self._topics, self._sent = address, client_name, set(), 0
        self.client = {"bootstrap_servers": address, "reconnect_backoff_max_ms": 200, "retry_backoff_ms": 10}

    def __enter__(self):
        self.admin = KafkaAdminClient(**self.client)
        return self

    def __exit__(self, *_):
        with self.admin, suppress(errors.KafkaError):
            if self._topics:
                self.admin.delete_topics(list(self._topics))

    def topic(self, partitions=1, name=None, **configs):
        name = name or f"test-{uuid.uuid4().hex[:12]}"
        layout = {
            "num_partitions": partitions,
            "replication_factor": 1,
            "configs": {"retention.ms": "-1"} | configs,
        }

        def created():
            with suppress(errors.TopicAlreadyExistsError):  # its deletion is still under way
                return self.admin.create_topics({name: layout})

        def led():
            (found,) = self.admin.describe_topics([name])
            return sum(part["leader_id"] >= 0 for part in found["partitions"]) == partitions

        wait_for(created)
        wait_for(led)
        self._topics.add(name)
        return name

    def delete(self, topic):
        self.admin.delete_topics([topic])
        wait_for(lambda: topic not in self.admin.list_topics())

    def recreate(self, topic, partitions=1):
        self.delete(topic)
        self.topic(partitions, topic)

    def send(self, topic, values, partition=None, **client):
        """Each value, bytes or a vector, goes under a new key. Returns the keys."""
        keys = [f"m{self._sent + i}" for i in range(len(values))]
        self._sent += len(keys)
        values = [value.tobytes() if hasattr(value, "tobytes") else value for value in values]
        with KafkaProducer(**self.client, linger_ms=5, batch_size=1 << 16, **client) as producer:
            sent = [
                producer.send(topic, v, k.encode(), partition=partition)
                for k, v in zip(keys, values, strict=True)
            ]
            for future in sent:
                future.get(60)
        return keys

    def read(self, topic):
        """Every message that the topic holds now."""
        with KafkaConsumer(**self.client, auto_offset_reset="earliest", fetch_max_wait_ms=10) as consumer:
            consumer.assign(partitions := self.partitions(topic))
            ends, messages = consumer.end_offsets(partitions), []
            while len(messages) < sum(ends.values()):
                messages += [m for batch in consumer.poll(100, 100_000).values() for m in batch]
        return messages

    def records(self, topic):
        return [json.loads(message.value) for message in self.read(topic)]

    def partitions(self, topic):
        (found,) = retrying(lambda: self.admin.describe_topics([topic]))
        return [TopicPartition(topic, part["partition_index"]) for part in found["partitions"]]

    def committed(self, group):
        """The sum of the group's offsets."""
        commits = retrying(lambda: self.admin.list_group_offsets(group))[group]
        return sum(commit.offset for commit in commits.values())

    def consume(self, topic, *more):
        """Arguments for the command."""
        return ("consume", "--bootstrap-servers", self.address, "--topic", topic, *more)

    def product_client(self, name=None):
        settings = KafkaSettings(
            self.address, BRISK | {"metadata.max.age.ms": "500", "session.timeout.ms": "6000"}
        )
        return choose_client(settings, name or self.client_name)

    def source(self, topic, kind=ExclusiveSource, client_name=None, group="group", **choices):
        subscription = Subscription([topic], f"{topic}-{group}", **choices)
        return kind(
            self.product_client(client_name),
            subscription,
            lambda width: MessageDecoder("auto", FieldNames(), width),
        )
