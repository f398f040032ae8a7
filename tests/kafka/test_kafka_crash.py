"""What must hold when the broker crashes. A restart is slow, so all scenarios share one, each in a thread."""

import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager
from itertools import product
from threading import Barrier

import pytest
from fork_server import QUICK_EXIT
from kafka_helpers import CLIENTS, Cluster
from stream_helpers import ListSink, consume, consuming, describe, draw, saved, wait_for

from streamgmm.connectors.kafka.client import BrokerError, Partition
from streamgmm.connectors.kafka.exclusive import ExclusiveSource
from streamgmm.connectors.kafka.shared import SharedSource


class Crash:
    """The broker is killed once all scenarios have entered `outage`, and is back when they leave it."""

    def __init__(self, broker, n_scenarios):
        self.broker, self._is_down = broker, False
        self._barrier = Barrier(n_scenarios, self._switch, timeout=200)

    @contextmanager
    def outage(self):
        self._barrier.wait()
        yield
        self._barrier.wait()

    def call_off(self):
        self._barrier.abort()

    def _switch(self):
        (self.broker.start if self._is_down else self.broker.crash)()
        self._is_down = not self._is_down


class Scenarios:
    """With one client, and a folder of their own."""

    def __init__(self, kafka, folder, crash, spawn, model, caplog):
        self.kafka, self.folder, self.crash = kafka, folder, crash
        self.model, self.caplog, self._spawn = model, caplog, spawn

    def spawn(self, *arguments, **variables):
        """With a whole exit, in which a client could still print."""
        env = {name: value for name, value in os.environ.items() if name != QUICK_EXIT} | variables
        return self._spawn(*arguments, "--kafka-client", self.kafka.client_name, env=env)

    def produce(self, n_rows, topic, rate):
        """It waits out a denial of the topic, since sending again could repeat a message in flight."""
        rows = saved(self.folder / "x.npy", draw(n_rows))
        options = "--topic", topic, "--bootstrap-servers", self.kafka.address, "--rate", rate
        return self.spawn(
            "produce", rows, *options, STREAMGMM_KAFKA_TOPIC_METADATA_PROPAGATION_MAX_MS="600000"
        )

    def the_crash_is_reported_and_waited_for(self):
        kafka, n_rows, state = self.kafka, 2000, self.folder / "state"
        source, outputs = kafka.topic(2), {"learner": kafka.topic(2), "scorers": kafka.topic(2)}
        command = kafka.consume(source, "--model", self.model, "--checkpoint-every", 100)
        readers = [
            self.spawn(*command, "--output-topic", outputs["learner"], "--state", state),
            self.spawn(*command, "--output-topic", outputs["scorers"], "--no-learn"),
        ]
        for reader in readers:
            reader.wait_for_log("reading")
        writer = self.produce(n_rows, source, rate=200)
        writer.wait_for(lambda: len(kafka.read(source)) > 200)
        writer.child.send_signal(signal.SIGSTOP)  # so that it is still sending, however slow the others are
        wait_for(lambda: all(kafka.committed(f"streamgmm.{role}.{source}") for role in outputs))
        with self.crash.outage():
            writer.child.send_signal(signal.SIGCONT)
            for reader in readers:
                reader.wait_for_log("waiting for it")
            assert 0 < describe(state)["rows_seen"] < n_rows
        assert writer.child.wait(60) == 0, writer.log
        for reader, (role, sink) in zip(readers, outputs.items(), strict=True):
            reader.wait_for(lambda sink=sink: {r["id"] for r in kafka.records(sink)} == set(range(n_rows)))
            reader.wait_for_log("is back")
            reader.stop()
            assert kafka.committed(f"streamgmm.{role}.{source}") == n_rows
        assert describe(state)["rows_seen"] == n_rows

    def stopping_meanwhile_prints_nothing_after_the_last_line(self):
        kafka = self.kafka
        topic, fed = kafka.topic(), kafka.topic()
        kafka.send(topic, draw(10))
        command = kafka.consume(topic, "--model", self.model, "--output-topic", kafka.topic())
        readers = [self.spawn(*command, "--state", self.folder / "state"), self.spawn(*command, "--no-learn")]
        writer = self.produce(5000, fed, rate=10)
        for reader, role in zip(readers, ("learner", "scorers"), strict=True):
            reader.wait_for(lambda role=role: kafka.committed(f"streamgmm.{role}.{topic}") == 10)
        writer.wait_for(lambda: kafka.read(fed))
        with self.crash.outage():
            for reader in readers:
                reader.wait_for_log("waiting for it")
            for process in (writer, *readers):
                process.child.terminate()
            assert [process.child.wait(60) for process in (writer, *readers)] == [1, 0, 0]
            assert writer.log.endswith("they count as unsent\n")
            assert all(reader.log.splitlines()[-1].startswith("done: 10 rows") for reader in readers)

    def send_100(self, topic, sinks=()):
        """The crash is to lose the last 30 of them."""
        self.kafka.send(topic, draw(70))
        self._log_file = self.crash.broker.log_file(topic)
        self._surviving_bytes = self._log_file.stat().st_size
        wait_for(lambda: all(len(sink.records) == 70 for sink in sinks))
        self.kafka.send(topic, draw(30, seed=2))
        wait_for(lambda: all(len(sink.records) == 100 for sink in sinks))

    def lose_30_and_send(self, topic, count):
        with self.crash.outage():
            os.truncate(self._log_file, self._surviving_bytes)
        return self.kafka.send(topic, draw(count, seed=3))

    def run_to_end(self, source, **choices):
        consume(source, sink := ListSink(), model=self.model, **choices)
        return [record["id"] for record in sink.records]

    def running_readers_go_on_from_where_the_log_diverges(self):
        topic, sinks = self.kafka.topic(), [ListSink(), ListSink()]
        learner, scorer = self.kafka.source(topic), self.kafka.source(topic, SharedSource, group="scorers")
        with (
            consuming(learner, sinks[0], model=self.model, state=self.folder / "state"),
            consuming(scorer, sinks[1], model=self.model, learn=False),
        ):
            self.send_100(topic, sinks)
            new = set(self.lose_30_and_send(topic, 50))
            wait_for(lambda: all({record["id"] for record in sink.records} >= new for sink in sinks))
        assert len(sinks[0].records) == describe(self.folder / "state")["rows_seen"] == 150

    def a_restarted_learner_goes_on_in_a_log_that_is_now_longer(self, count=50):
        def learn():
            return self.run_to_end(self.kafka.source(topic, stop_at_end=True), state=self.folder / "state")

        self.send_100(topic := self.kafka.topic())
        learn()
        new = self.lose_30_and_send(topic, count)
        assert learn() == new
        assert f"lost offsets 70 to 99 of {topic}:0" in self.caplog.text
        assert not learn()

    def a_restarted_learner_goes_on_in_a_log_that_is_now_shorter(self):
        self.a_restarted_learner_goes_on_in_a_log_that_is_now_longer(count=10)

    def a_restarted_scorer_repeats_some_and_skips_none(self):
        def score(**choices):
            return self.run_to_end(
                self.kafka.source(topic, SharedSource, stop_at_end=True), learn=False, **choices
            )

        self.send_100(topic := self.kafka.topic())
        score(batch_size=5)
        new = self.lose_30_and_send(topic, 50)
        assert (again := score())[-50:] == new
        assert len(again) < 120

    def a_loss_beyond_the_recent_checksums_stops_the_learner(self):
        class Forgetful(ExclusiveSource):
            def _recent_marks(self):
                return 10

        def learn(kind=ExclusiveSource, force=False, **choices):
            source = self.kafka.source(topic, kind, stop_at_end=True, force=force)
            return self.run_to_end(source, state=self.folder / "state", **choices)

        self.send_100(topic := self.kafka.topic())
        learn(Forgetful, batch_size=5)
        new = self.lose_30_and_send(topic, 50)
        with pytest.raises(BrokerError, match="has lost the end of"):
            learn()
        assert (forced := learn(force=True))[-50:] == new
        assert len(forced) < 120

    def a_new_leader_is_checked_though_no_outage_was_seen(self):
        """As in a larger cluster, when only the partition's leader fails."""

        def read(count):
            keys = []
            wait_for(lambda: keys.extend(source.next_batch(100).ids) or len(keys) >= count)
            return keys

        self.send_100(topic := self.kafka.topic())
        with closing(self.kafka.source(topic)) as source:
            source.open(None, None)
            read(100)
            new = self.lose_30_and_send(topic, 50)
            source._watch.close()
            source._watch.healthy, source._checked_after = True, source._watch.outages
            source._consumer.close()
            source._consumer = elected = self.kafka.product_client().consumer("unaware")
            elected.seek({Partition(topic, 0): 100})
            elected.poll = lambda count, poll=elected.poll: [
                each._replace(leader_epoch=99) for each in poll(count)
            ]
            assert read(50) == new


SCENARIOS = (
    Scenarios.the_crash_is_reported_and_waited_for,
    Scenarios.stopping_meanwhile_prints_nothing_after_the_last_line,
    Scenarios.running_readers_go_on_from_where_the_log_diverges,
    Scenarios.a_restarted_learner_goes_on_in_a_log_that_is_now_longer,
    Scenarios.a_restarted_learner_goes_on_in_a_log_that_is_now_shorter,
    Scenarios.a_restarted_scorer_repeats_some_and_skips_none,
    Scenarios.a_loss_beyond_the_recent_checksums_stops_the_learner,
    Scenarios.a_new_leader_is_checked_though_no_outage_was_seen,
)


def test_every_scenario_with_each_client(own_broker, spawn, known_model, tmp_path, caplog):
    def run(scenario, client_name):
        (folder := tmp_path / f"{scenario.__name__}-{client_name}").mkdir()
        with Cluster(own_broker.address, client_name) as kafka:
            scenario(Scenarios(kafka, folder, crash, spawn, known_model, caplog))

    caplog.set_level(logging.INFO, "streamgmm")
    cases = list(product(SCENARIOS, CLIENTS))
    crash = Crash(own_broker, len(cases))
    with ExitStack() as stack:
        stack.callback(own_broker.start)
        pool = stack.enter_context(ThreadPoolExecutor(len(cases)))
        stack.callback(crash.call_off)  # after the first failure, which is the one to report
        for done in as_completed(pool.submit(run, *case) for case in cases):
            done.result()
