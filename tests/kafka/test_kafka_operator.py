"""Every command of an operator, on a learner with two scorers, and with kills on the way."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kafka_helpers import Cluster, whole_lines
from stream_helpers import KNOWN_TOPICS, NEW_TOPIC, WIDTH, describe, draw, saved, wait_for

from streamgmm import Operator

SHIFT = 2.5 * np.random.default_rng(0).standard_normal(WIDTH).astype(np.float32)
SCORERS = ("left", "right")


class Deployment:
    def __init__(self, kafka, spawn, folder):
        self.kafka, self.spawn, self.folder = kafka, spawn, folder
        self.topic, self.state, self.sent = kafka.topic(2), folder / "state", []

    def start_learner(self, *more):
        options = ("--state", self.state, "--snapshots", "published", "--no-records", "--alerts", "alerts")
        self.learner = self.spawn(*self.kafka.consume(self.topic, *options, "--checkpoint-every", 1, *more))

    def start_scorer(self, name):
        options = ("--no-learn", "--snapshots", "published", "-o", name)
        return self.spawn(*self.kafka.consume(self.topic, *options))

    def lines(self, name):
        return whole_lines(self.folder / name)

    def send(self, rows, partition=0):
        keys = self.kafka.send(self.topic, rows, partition)
        self.sent += keys
        return keys

    def answers(self, rows):
        """The records of these rows from each scorer, once both have the state's present model."""
        version = describe(self.state)["model_version"]

        def attempt():
            keys = [key for partition in (0, 1) for key in self.send(rows, partition)]
            found = wait_for(lambda: set(keys) <= (records := self.records()).keys() and records)
            return all(found[key]["model_version"] >= version for key in keys) and [found[k] for k in keys]

        return wait_for(attempt)

    def ids(self, rows):
        return {record["cluster_id"] for record in self.answers(rows)}

    def records(self):
        return {record["id"]: record for name in SCORERS for record in self.lines(name)}

    def alerts(self, state, *kinds):
        return [alert for alert in self.lines("alerts") if alert["state"] == state and alert["kind"] in kinds]

    def wait_for_learner(self):
        self.learner.wait_for(lambda: describe(self.state)["rows_seen"] == len(self.sent))

    def wait_for_request(self):
        wait_for(lambda: Operator(self.state).log()["waiting"])


@pytest.fixture
def live(address, spawn, tmp_path, known_model):
    with Cluster(address) as kafka:
        live = Deployment(kafka, spawn, tmp_path)
        live.start_learner("--model", known_model)
        live.scorers = [live.start_scorer(name) for name in SCORERS]
        live.send(draw(300))
        for scorer in live.scorers:
            scorer.wait_for_log("has 1 of the partitions")
        yield live


def name_mute_and_merge(live, cli):
    (first,), (second,), (third,) = (live.ids(draw(5, [topic])) for topic in (0, 1, 2))
    cli("cluster", "name", live.state, first, "billing")

    # The sender dies before the learner has seen its request.
    live.learner.child.send_signal(signal.SIGSTOP)
    sender = live.spawn("cluster", "mute", live.state, third)
    live.wait_for_request()
    sender.kill()
    live.learner.child.send_signal(signal.SIGCONT)
    live.learner.wait_for_log("is muted")

    # The learner dies while the sender waits.
    live.learner.child.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        merge = pool.submit(Operator(live.state).merge_clusters, first, second)
        try:
            live.wait_for_request()
        finally:
            live.learner.kill()
        merge.result()
    live.start_learner()
    records = live.answers(draw(20, [0, 1], seed=2))
    assert {(record["cluster_id"], record["cluster_name"]) for record in records} == {(first, "billing")}

    live.send(draw(3000, [2] * 12 + [*KNOWN_TOPICS], seed=3))
    live.wait_for_learner()
    assert not live.alerts("firing", "cluster_surge")
    cli("cluster", "unmute", live.state, third)
    return first


def roll_back_and_forget(live, cli):
    before = Operator(live.state).log()["commands"][-1]["undo_version"]
    live.send(draw(1500, [*KNOWN_TOPICS, NEW_TOPIC], seed=4))
    (notice,) = live.learner.wait_for(lambda: live.alerts("firing", "new_cluster"))
    # A birth raises no version, so a scorer may answer from the snapshot before.
    wait_for(lambda: live.ids(draw(1, [NEW_TOPIC], seed=5)) == {notice["cluster_id"]})

    (live.folder / "ids.txt").write_text("\n".join(notice["examples"]))
    cli("state", "forget", live.state, "--ids", "ids.txt")
    cli("state", "rollback", live.state, "--to", before)
    live.learner.kill()
    live.start_learner()
    assert live.ids(draw(1, [NEW_TOPIC], seed=5)) < set(KNOWN_TOPICS)
    cli("state", "rollback", live.state, "--to", Operator(live.state).log()["commands"][-1]["undo_version"])
    assert live.ids(draw(1, [NEW_TOPIC], seed=5)) == {notice["cluster_id"]}
    stored = b"".join(path.read_bytes() for path in live.state.glob("*.safetensors"))
    assert not any(f'"{example}"'.encode() in stored for example in notice["examples"])


def accept_a_shift(live, cli, billing):
    kinds = ("embedding_change", "anomaly_burst")
    live.send(draw(1500, seed=6) + SHIFT)
    live.learner.wait_for(lambda: live.alerts("firing", "embedding_change"))
    live.wait_for_learner()
    cli("state", "accept", live.state)
    records = live.answers(draw(100, [0, 1], seed=7) + SHIFT)
    assert {record["cluster_id"] for record in records} == {billing}
    assert np.mean([record["is_anomaly"] for record in records]) < 0.1
    firing, resolved = (
        [alert["key"] for alert in live.alerts(state, *kinds)] for state in ("firing", "resolved")
    )
    assert sorted(firing) == sorted(resolved) == sorted(set(firing))


def migrate(live, cli, billing):
    def embed(x):
        rng = np.random.default_rng(0)
        return (x @ rng.normal(size=(WIDTH, 24)) + rng.normal(size=(len(x), 24))).astype(np.float32)

    pairs = draw(1500, [*KNOWN_TOPICS, NEW_TOPIC], seed=8)
    old, new = saved(live.folder / "old.npy", pairs + SHIFT), saved(live.folder / "new.npy", embed(pairs))
    cli("migrate", live.state, "--old", old, "--new", new, "-o", "migrated")
    live.wait_for_learner()
    live.learner.kill()
    live.start_learner("--model", "migrated", "--replace-model")
    live.learner.wait_for_log("replacing model")
    cli("cluster", "name", live.state, billing, "payments")
    for scorer in live.scorers:
        scorer.wait_for_log("has been migrated")
    records = live.answers(embed(draw(50, [0, 1], seed=9)))
    assert {(record["cluster_id"], record["cluster_name"]) for record in records} == {(billing, "payments")}


def test_each_command_takes_effect_once_and_reaches_both_scorers(live, cli):
    billing = name_mute_and_merge(live, cli)
    roll_back_and_forget(live, cli)
    accept_a_shift(live, cli, billing)
    migrate(live, cli, billing)

    live.wait_for_learner()
    for process in (*live.scorers, live.learner):
        process.stop()
    done = [entry["command"] for entry in Operator(live.state).log()["commands"]]
    assert done == ["name", "mute", "merge", "unmute", "forget", "rollback", "rollback", "accept", "name"]
    assert all(live.lines(name) for name in SCORERS)
    assert live.records().keys() == set(live.sent)
    assert {record["model_id"] for record in live.records().values()} == {describe(live.state)["model_id"]}
