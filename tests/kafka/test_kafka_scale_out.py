"""One learner and many scorers, as real processes."""

import os
from pathlib import Path

from kafka_helpers import one_client, whole_lines
from stream_helpers import (
    NEW_TOPIC,
    ListSink,
    consuming,
    describe,
    draw,
    eventful_stream,
    parse_lines,
    wait_for,
)

from streamgmm.connectors.kafka.shared import SharedSource


def test_scorers_come_and_go_and_agree_on_a_topic_that_the_learner_found(spawn, kafka, known_model, tmp_path):
    topic, answers = kafka.topic(4), {}
    quick = os.environ | {"STREAMGMM_KAFKA_SESSION_TIMEOUT_MS": "2000"}

    def scorer(name):
        return spawn(*kafka.consume(topic, "--no-learn", "--snapshots", "published", "-o", name), env=quick)

    def read(name):
        answers[name] = {record["id"]: record for record in whole_lines(tmp_path / name)}
        return answers[name]

    keys = kafka.send(topic, draw(200))
    options = ("--model", known_model, "--snapshots", "published", "--no-records", "--alerts", "alerts")
    learner, steady, doomed = spawn(*kafka.consume(topic, *options)), scorer("steady"), scorer("doomed")
    for process in (steady, doomed):
        process.wait_for_log("has 2 of the partitions")

    keys += kafka.send(topic, eventful_stream())
    doomed.wait_for(lambda: len(read("doomed")) > 200)
    doomed.kill()
    keys += kafka.send(topic, draw(500, seed=4))
    late = scorer("late")
    late.wait_for_log("has 2 of the partitions")

    # A scorer has the birth a moment after the learner tells of it.
    learner.wait_for_log("new_cluster")
    born = {a["cluster_id"] for a in whole_lines(tmp_path / "alerts") if a["kind"] == "new_cluster"}

    def ids_for_the_new_topic():
        probes = kafka.send(topic, draw(40, [NEW_TOPIC], seed=len(keys)))
        keys.extend(probes)
        wait_for(lambda: set(probes) <= read("steady").keys() | read("late").keys())
        return [
            {answers[name][key]["cluster_id"] for key in probes if key in answers[name]}
            for name in ("steady", "late")
        ]

    assert len(born) == 1
    wait_for(lambda: ids_for_the_new_topic() == [born, born])
    wait_for(lambda: read("steady").keys() | read("doomed").keys() | read("late").keys() == set(keys))
    # The first to stop starts a rebalance, which may drop a commit that the other has yet to make.
    wait_for(lambda: kafka.committed(f"streamgmm.scorers.{topic}") == len(keys))
    for process in (steady, late, learner):
        process.stop()
    model_id = describe(tmp_path / "streamgmm-state" / topic)["model_id"]
    assert {record["model_id"] for records in answers.values() for record in records.values()} == {model_id}
    assert kafka.committed(f"streamgmm.scorers.{topic}") == len(keys)


@one_client
def test_a_learner_and_its_scorers_share_no_default_group_or_state(cli, kafka, known_model):
    topic = kafka.topic(2)
    kafka.send(topic, draw(20))
    command = kafka.consume(topic, "--model", known_model, "--stop-at-end")
    assert len(parse_lines(cli(*command, "--no-learn").stdout)) == 20
    assert not Path("streamgmm-state").exists()
    assert len(parse_lines(cli(*command).stdout)) == 20
    refused = cli(*command, "--no-learn", "--group", f"streamgmm.learner.{topic}", code=1)
    assert "is a learner's" in refused.stderr


def test_scorers_that_start_at_latest_skip_only_once(cli, kafka, known_model):
    topic = kafka.topic(2)
    kafka.send(topic, draw(20))
    command = kafka.consume(topic, "--model", known_model, "--stop-at-end", "--no-learn", "--start", "latest")
    assert not cli(*command).stdout
    keys = kafka.send(topic, draw(20, seed=2))
    assert sorted(record["id"] for record in parse_lines(cli(*command).stdout)) == sorted(keys)


def test_scorers_share_out_partitions_that_are_added_later(kafka, known_model, monkeypatch):
    monkeypatch.setattr("streamgmm.connectors.kafka.client.POLL_SECONDS", 0.01)  # ends during a rejoin
    topic, sinks = kafka.topic(2), [ListSink(), ListSink()]
    sources = [kafka.source(topic, SharedSource) for _ in sinks]

    def shares():
        return [len(source.snapshot()["partitions"]) for source in sources]

    with (
        consuming(sources[0], sinks[0], model=known_model, learn=False),
        consuming(sources[1], sinks[1], model=known_model, learn=False),
    ):
        wait_for(lambda: shares() == [1, 1])
        kafka.admin.create_partitions({topic: 4})
        wait_for(lambda: shares() == [2, 2])
        keys = kafka.send(topic, draw(100))
        wait_for(lambda: {record["id"] for sink in sinks for record in sink.records} == set(keys))


@one_client
def test_only_a_new_group_of_scorers_stops_at_a_run_of_bad_rows(cli, kafka, known_model):
    topic = kafka.topic()
    command = kafka.consume(topic, "--model", known_model, "--stop-at-end", "--no-learn")
    kafka.send(topic, draw(1))
    cli(*command)
    cli(*command, "--group", f"{topic}-new", "--start", "latest")
    kafka.send(topic, [b"junk"] * 150)
    assert len(parse_lines(cli(*command).stdout)) == 150
    assert "first 100 rows are bad" in cli(*command, "--group", f"{topic}-new", code=1).stderr
