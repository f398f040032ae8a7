"""The two clients together, and brokers that speak other versions of the protocol than ours."""

import json
import socket
import socketserver
import struct
from contextlib import suppress
from itertools import product
from pathlib import Path

import confluent_kafka
import pytest
from kafka_helpers import CLIENTS, Cluster, ids, serving
from stream_helpers import ListSink, consuming, describe, draw, saved, wait_for

from streamgmm.connectors.kafka.client import Commit, Partition, retrying
from streamgmm.connectors.kafka.shared import SharedSource
from streamgmm.connectors.kafka.tags import read_commits

METADATA, FIND_COORDINATOR, API_VERSIONS, DESCRIBE_CLUSTER = 3, 10, 18, 60


@pytest.fixture
def cluster(address):
    with Cluster(address) as cluster:
        yield cluster


def test_one_state_serves_both_clients_and_the_log_says_which_runs(cli, cluster, known_model):
    topic = cluster.topic(2)
    command = cluster.consume(topic, "--model", known_model, "--stop-at-end")
    for turn, (wanted, library) in enumerate([("kafka-python",) * 2, ("auto", "confluent-kafka")] * 2):
        keys = cluster.send(topic, draw(20, seed=turn))
        run = cli(*command, "--kafka-client", wanted)
        assert sorted(ids(run)) == sorted(keys)
        assert f", with {library} " in run.stderr
        assert "warning" not in run.stderr


def test_a_tag_reads_the_same_whichever_client_wrote_it(cluster):
    topic, history = cluster.topic(), 'streamgmm-scorer ["eA/+", "AQ==", 5, -1]'
    partition, admins = Partition(topic, 0), [cluster.product_client(name).admin() for name in CLIENTS]
    retrying(lambda: read_commits(admins[0], topic, [partition]), 30)
    for writer, tag in product(admins, ("streamgmm-start", "streamgmm-learner 0123abcd", history, "")):
        writer.commit(topic, commits := {partition: Commit(0, tag)})
        assert all(read_commits(reader, topic, [partition]) == commits for reader in admins * 5)
    for admin in admins:
        admin.close()


def test_both_clients_put_a_key_in_the_same_partition(cli, cluster):
    def placed(name):
        options = ("--topic", topic := cluster.topic(5), "--bootstrap-servers", cluster.address)
        cli("produce", saved(Path("x.npy"), draw(50)), *options, "--kafka-client", name)
        return {message.key: message.partition for message in cluster.read(topic)}

    assert placed("kafka-python") == placed("confluent")


def test_scorers_with_different_clients_share_one_group(cluster, known_model):
    topic, sinks = cluster.topic(4), [ListSink(), ListSink()]
    sources = [cluster.source(topic, SharedSource, name) for name in CLIENTS]
    with (
        consuming(sources[0], sinks[0], model=known_model, learn=False),
        consuming(sources[1], sinks[1], model=known_model, learn=False),
    ):
        wait_for(lambda: [len(source.snapshot()["partitions"]) for source in sources] == [2, 2])
        keys = cluster.send(topic, draw(100))
        wait_for(lambda: cluster.committed(f"{topic}-group") == 100)
    assert sorted(record["id"] for sink in sinks for record in sink.records) == sorted(keys)


@pytest.mark.parametrize("name", CLIENTS)
def test_a_lone_scorer_joins_once_and_so_repeats_nothing_of_a_backlog(cluster, known_model, caplog, name):
    caplog.set_level("INFO", "streamgmm")
    topic, sink = cluster.topic(2), ListSink()
    keys = cluster.send(topic, draw(100))
    with consuming(cluster.source(topic, SharedSource, name), sink, model=known_model, learn=False):
        wait_for(lambda: cluster.committed(f"{topic}-group") == 100)
        keys += cluster.send(topic, draw(100, seed=1))
        wait_for(lambda: cluster.committed(f"{topic}-group") == 200)
    assert caplog.text.count("this scorer now has") == 1
    assert sorted(record["id"] for record in sink.records) == sorted(keys)


def test_a_broker_that_offers_only_the_first_describe_cluster_is_not_asked_for_it(
    cli, own_kafka, known_model
):
    """Kafka 2.8 to 3.6 do, and kafka-python fails on their answer. A relay makes our broker offer it too."""

    def endpoint(port):
        return b"127.0.0.1" + struct.pack(">i", port)

    class Relay(socketserver.StreamRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as broker, suppress(OSError):
                answers = broker.makefile("rb")
                while size := self.rfile.read(4):
                    request = self.rfile.read(int.from_bytes(size))
                    asked.add(api := int.from_bytes(request[:2]))
                    broker.sendall(size + request)
                    answer = answers.read(int.from_bytes(answers.read(4)))
                    if api in (METADATA, FIND_COORDINATOR):
                        answer = answer.replace(endpoint(port), endpoint(relay.server_address[1]))
                    elif api == API_VERSIONS and answer[4:6] == bytes(2):
                        offer = struct.pack(">i3h", int.from_bytes(answer[6:10]) + 1, DESCRIBE_CLUSTER, 0, 0)
                        answer = answer[:6] + offer + answer[10:]
                    self.wfile.write(len(answer).to_bytes(4) + answer)

    port, asked, topic = int(own_kafka.address.split(":")[1]), set(), f"relayed-{own_kafka.client_name}"
    with serving(socketserver.ThreadingTCPServer, Relay) as relay:
        options = ("--bootstrap-servers", relay.address, "--topic", topic)
        cli("produce", saved(Path("x.npy"), draw(20)), *options, "--partitions", 1)
        run = cli("consume", *options, "--model", known_model, "--stop-at-end")
    assert ids(run) == list(range(20))
    assert METADATA in asked
    assert DESCRIBE_CLUSTER not in asked


@pytest.mark.usefixtures("_brisk")
def test_the_job_runs_on_librdkafkas_mock_cluster_which_speaks_a_current_protocol(cli, known_model):
    owner = confluent_kafka.Producer({"test.mock.num.brokers": 3, "log_level": 0})
    servers = ",".join(
        f"{broker.host}:{broker.port}" for broker in owner.list_topics(timeout=30).brokers.values()
    )
    options = ("--bootstrap-servers", servers, "--kafka-client", "confluent", "--topic", "in")
    job = ("consume", *options, "--model", known_model, "--stop-at-end")
    rows = [{"id": f"m{number}", "embedding": row} for number, row in enumerate(draw(600).tolist())]
    for part in (rows[:400], rows[400:]):
        cli("produce", "-", *options, input="\n".join(map(json.dumps, part)))
        cli(*job, "--output-topic", "learned")
    cli(*job, "--no-learn", "--output-topic", "scored")
    assert describe(Path("streamgmm-state/in"))["rows_seen"] == 600
    assert not cli(*job).stdout
    assert not cli(*job, "--no-learn").stdout
    for topic in ("learned", "scored"):
        reader = confluent_kafka.Consumer(
            {"bootstrap.servers": servers, "group.id": "test", "fetch.wait.max.ms": 10}
        )
        numbers = reader.list_topics(topic, timeout=30).topics[topic].partitions
        partitions = [confluent_kafka.TopicPartition(topic, number, 0) for number in numbers]
        reader.assign(partitions)
        assert sum(reader.get_watermark_offsets(partition)[1] for partition in partitions) == 600
        assert {json.loads(m.value())["id"] for m in reader.consume(600, 30)} == {row["id"] for row in rows}
        reader.close()
