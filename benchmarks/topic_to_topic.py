"""`streamgmm consume` from topic to topic, with each client, beside the bare clients; and its latency.

    python tests/kafka/local_broker.py 9092 &
    python benchmarks/topic_to_topic.py                  # generated embeddings
    python benchmarks/topic_to_topic.py --data FOLDER    # a folder made by embed.py

Messages are raw float32, and none repeats. A rate runs from the first poll until the last message is
confirmed and the last checkpoint is written. The runs alternate, and the medians are shown. The rate for
a CPU second leaves out what the same command costs with nothing to read, and depends less on other load.
"""

import argparse
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import chdir, closing, contextmanager
from itertools import product
from pathlib import Path
from typing import NamedTuple

import confluent_kafka
import inputs
import kafka
import numpy as np
from harness import machine, restart_without_blas_pins

from streamgmm.connectors.kafka.choice import choose_client
from streamgmm.connectors.kafka.client import Client, Partition
from streamgmm.connectors.kafka.settings import KafkaSettings
from streamgmm.connectors.kafka.sinks import TopicWriter
from streamgmm.connectors.kafka.topics import create_topic

PARTITIONS = 3
FIT_ROWS = 15_000
STREAMGMM = [sys.executable, "-m", "streamgmm"]
ROLES = {
    "learner": "--model model",
    "learner on a 10% sample": "--model model --no-records --learn-share 0.1 --threads 1",
    "scorer": "--model model --no-learn --threads 1",  # which also watches for incidents
    "scorer of snapshots": "--snapshots published --no-learn --threads 1",
}


class Run(NamedTuple):
    a_second: float  # messages
    a_cpu_second: float
    flagged: float  # their share


def rows_to_fit_and_stream(data: Path | None, n_rows: int) -> tuple[np.ndarray, np.ndarray, int]:
    """With the number of clusters."""
    if data is None:
        return inputs.generated(FIT_ROWS, 384, 150), inputs.generated(n_rows, 384, 150, seed=1), 150
    x, labels = inputs.labelled(data)
    x, labels = x[labels >= 0], labels[labels >= 0]
    cut = min(FIT_ROWS, 2 * len(x) // 3)
    return x[:cut], blends(x[cut:], labels[cut:], n_rows), len(set(labels))


def blends(x: np.ndarray, labels: np.ndarray, n_rows: int) -> np.ndarray:
    """As many different unit rows as wanted, each from two of one class, keeping its mean and covariance."""
    rng = np.random.default_rng(0)
    rows, wanted = np.empty((n_rows, x.shape[1]), np.float32), rng.choice(labels, n_rows)
    for label in np.unique(wanted):
        own, at = x[labels == label], np.flatnonzero(wanted == label)
        first = rng.integers(len(own), size=len(at))
        second = (first + rng.integers(1, len(own), size=len(at))) % len(own)
        mean, angle = own.mean(axis=0), rng.uniform(0, np.pi / 2, (len(at), 1))
        rows[at] = mean + np.cos(angle) * (own[first] - mean) + np.sin(angle) * (own[second] - mean)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@contextmanager
def topic(client: Client) -> Iterator[str]:
    name = f"benchmark-{uuid.uuid4().hex[:8]}"
    create_topic(client, name, PARTITIONS)
    try:
        yield name
    finally:
        with kafka.KafkaAdminClient(bootstrap_servers=client.servers) as admin:
            admin.delete_topics([name])


def partitions(name: str) -> list[Partition]:
    return [Partition(name, number) for number in range(PARTITIONS)]


def bare_kafka_python(servers: str, source: str, sink: str, n_rows: int) -> Iterator[None]:
    """Passes messages through, with large polls and batches. Yields when it starts and when it is done."""
    common = {"bootstrap_servers": servers, "metrics_enabled": False}
    fetching = {"max_partition_fetch_bytes": 8 << 20, "auto_offset_reset": "earliest"}
    with (
        kafka.KafkaConsumer(**common, **fetching) as consumer,
        kafka.KafkaProducer(**common, linger_ms=20, batch_size=256 << 10) as producer,
    ):
        consumer.assign([kafka.TopicPartition(*partition) for partition in partitions(source)])
        yield
        while n_rows:
            for messages in consumer.poll(100, 5000).values():
                for message in messages:
                    producer.send(sink, message.value, message.key, None, message.partition)
                n_rows -= len(messages)
        producer.flush()
        yield


def bare_confluent(servers: str, source: str, sink: str, n_rows: int) -> Iterator[None]:
    """As `bare_kafka_python`."""
    common = {"bootstrap.servers": servers, "log_level": 0}
    consumer = confluent_kafka.Consumer(common | {"group.id": sink, "fetch.queue.backoff.ms": 5})
    sending = {"enable.idempotence": True, "linger.ms": 20, "queue.buffering.max.messages": 0}
    producer = confluent_kafka.Producer(common | sending)
    producer.list_topics(sink)
    consumer.assign([confluent_kafka.TopicPartition(*partition, 0) for partition in partitions(source)])
    yield
    while n_rows:
        for message in (messages := consumer.consume(min(2048, n_rows), 0.1)):
            producer.produce(sink, message.value(), message.key(), message.partition())
        n_rows -= len(messages)
    producer.flush()
    yield
    consumer.close()


BARE = {"kafka-python": bare_kafka_python, "confluent": bare_confluent}


def count_messages(client: Client, name: str) -> int:
    with closing(client.consumer(name)) as consumer:
        return sum(end for _, end in consumer.bounds(partitions(name)).values())


def pass_through(client: Client, library: str, source: str, n_rows: int) -> Run:
    with topic(client) as sink:
        steps = BARE[library](client.servers, source, sink, n_rows)
        (started, cpu), (ended, cpu_after) = ((time.perf_counter(), time.process_time()) for _ in steps)
        assert count_messages(client, sink) == n_rows
    return Run(n_rows / (ended - started), n_rows / (cpu_after - cpu), 0)


def consume_command(client: Client, source: str, sink: str, options: str) -> list[str]:
    command = [*STREAMGMM, "consume", "--bootstrap-servers", client.servers, "--topic", source]
    command += ["--group", sink, "--value-format", "float32", *options.split()]
    command += [] if "--no-learn" in options else ["--state", sink]
    return command if "--no-records" in options else [*command, "--output-topic", sink]


def log_and_cpu_seconds(command: list[str]) -> tuple[str, float]:
    before = os.times()
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    after = os.times()
    return log, after.children_user + after.children_system - before.children_user - before.children_system


def consume(client: Client, source: str, options: str, n_rows: int) -> Run:
    with topic(client) as sink:
        command = consume_command(client, source, sink, f"{options} --stop-at-end")
        log, cpu = log_and_cpu_seconds(command)
        _, cpu_to_start = log_and_cpu_seconds(command)
        written = count_messages(client, sink)
    rows, rate, bad, flagged = map(int, re.findall(r"\d+", log.partition("done:")[2].replace(",", ""))[:4])
    assert (rows, bad, written) == (n_rows, 0, 0 if "--no-records" in options else n_rows)
    return Run(rate, n_rows / (cpu - cpu_to_start), flagged / n_rows)


def throughput(client: Client, rows: np.ndarray, repeats: int) -> None:
    runs = defaultdict(list)
    with topic(client) as source:
        with closing(TopicWriter(client, source)) as writer:
            for start in range(0, len(rows), 1000):
                numbered = enumerate(rows[start : start + 1000], start)
                writer.send((b"m%d" % i, row.tobytes(), i, None) for i, row in numbered)
            writer.confirm()
        for _, library in product(range(repeats), BARE):
            runs[library, "the client alone"].append(pass_through(client, library, source, len(rows)))
            for role, options in ROLES.items():
                chosen = f"{options} --kafka-client {library}"
                runs[library, role].append(consume(client, source, chosen, len(rows)))
    baseline = Run(*np.median(runs["kafka-python", "the client alone"], axis=0))
    for (library, role), results in runs.items():
        run = Run(*np.median(results, axis=0))
        learned = f"; {1 - run.flagged:.1%} not flagged, and so learned" * (role == "learner")
        print(
            f"{library:14}{role:24}{run.a_second:8,.0f} a second ({run.a_second / baseline.a_second:5.2f}x)"
            f"{run.a_cpu_second:9,.0f} a CPU second{learned}"
        )


def latency(client: Client, options: str, rows: np.ndarray) -> np.ndarray:
    """Milliseconds from `send` until the record is read back, one message at a time, with pauses."""
    rng, waits = np.random.default_rng(0), []
    with (
        topic(client) as source,
        topic(client) as sink,
        closing(client.consumer(sink)) as consumer,
        closing(TopicWriter(client, source)) as writer,
        subprocess.Popen(consume_command(client, source, sink, options), stderr=subprocess.DEVNULL) as child,
    ):
        try:
            consumer.seek(dict.fromkeys(partitions(sink), 0))
            for i, row in enumerate(rows):
                sent = time.perf_counter()
                writer.send([(b"m%d" % i, row.tobytes(), None, None)])
                while not (records := [value for fetched in consumer.poll(10) for value in fetched.values]):
                    assert child.poll() is None
                waits.append(1000 * (time.perf_counter() - sent))
                assert [json.loads(record)["id"] for record in records] == [f"m{i}"]
                time.sleep(rng.uniform(0, 0.03))
        finally:
            child.terminate()
    return np.array(waits[1:])  # the first waits for the process to start


def latencies(client: Client, rows: np.ndarray) -> None:
    for library, role in product(BARE, ("learner", "scorer")):
        waits = latency(client, f"{ROLES[role]} --kafka-client {library}", rows)
        p50, p99, worst = np.percentile(waits, [50, 99, 100])
        shown = f"median {p50:.0f} ms, p99 {p99:.0f} ms, worst {worst:.0f} ms of {len(waits):,}"
        print(f"{library:14}{role:8}a lone message: {shown}")


def fit_and_publish(rows: np.ndarray, k: int) -> None:
    np.save("x.npy", rows)
    np.save("one.npy", rows[:1])
    for command in (
        f"fit x.npy -k {k} -o model",
        "consume one.npy --model model --state state --snapshots published --no-records",
    ):
        subprocess.run([*STREAMGMM, *command.split()], check=True, stderr=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bootstrap-servers", default="localhost:9092")
    parser.add_argument("--data", type=Path, help="folder made by embed.py")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--lone-messages", type=int, default=1500)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    client = choose_client(KafkaSettings.load(options.bootstrap_servers), "confluent")
    fitted, rows, k = rows_to_fit_and_stream(options.data, options.rows)
    print(f"{options.rows:,} messages, D={rows.shape[1]}, K={k}; {machine()}")
    gc.freeze()  # as the command does
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        fit_and_publish(fitted, k)
        throughput(client, rows, options.repeats)
        latencies(client, rows[: options.lone_messages + 1])


if __name__ == "__main__":
    restart_without_blas_pins()
    main()
