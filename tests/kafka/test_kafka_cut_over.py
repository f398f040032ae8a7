"""Changing the embedder of a live topic, as docs/migration.md tells it."""

import numpy as np
import pytest
from stream_helpers import describe, draw, parse_lines, saved

from streamgmm import StreamingGMM


def embed(x, width):
    rng = np.random.default_rng(0)
    return (x @ rng.normal(size=(x.shape[1], width)) + rng.normal(size=(len(x), width))).astype(np.float32)


@pytest.mark.parametrize(("client_name", "width"), [("auto", 16), ("auto", 24)], indirect=["client_name"])
def test_a_scorer_answers_every_row_while_the_producers_go_over(
    cli, spawn, kafka, known_model, tmp_path, width
):
    def send(x, is_new):
        keys = kafka.send(
            topic, [new if now else old for old, new, now in zip(x, embed(x, width), is_new, strict=True)]
        )
        expected.update(zip(keys, StreamingGMM.load(known_model).predict(x).tolist(), strict=True))
        scorer.wait_for(lambda: (tmp_path / "records").read_text().count("\n") == len(expected))

    def learn(*more):
        options = "--state", "state", "--snapshots", "published", "--no-records", "--alerts", "alerts"
        cli(*kafka.consume(topic, *options, "--stop-at-end", *more))

    topic, expected = kafka.topic(), {}
    scorer = spawn(*kafka.consume(topic, "--no-learn", "--snapshots", "published", "-o", "records"))
    expected[kafka.send(topic, draw(1))[0]] = StreamingGMM.load(known_model).predict(draw(1))[0]
    learn("--model", known_model)
    scorer.wait_for_log("has 1 of the partitions")

    pairs = draw(1500, seed=2)
    old, new = saved(tmp_path / "old.npy", pairs), saved(tmp_path / "new.npy", embed(pairs, width))
    cli("migrate", "state", "--old", old, "--new", new, "-o", "migrated")
    send(draw(300, seed=3), [False] * 300)
    learn("--model", "migrated", "--replace-model")
    scorer.wait_for_log("has been migrated")
    send(draw(400, seed=4), [False, True] * 200)
    send(draw(2000, seed=5), [True] * 2000)
    learn()
    scorer.stop()

    records, state = parse_lines((tmp_path / "records").read_text()), describe(tmp_path / "state")
    assert {record["id"]: record["cluster_id"] for record in records} == expected
    assert (
        {record["model_id"] for record in records}
        == {state["model_id"]}
        == {describe(known_model)["model_id"]}
    )
    assert np.mean([record["p_value"] <= 0.01 for record in records]) < 0.03
    assert (state["n_features"], state["rows_seen"], state["open_incidents"]) == (width, len(expected), [])
    assert {alert["kind"] for alert in parse_lines((tmp_path / "alerts").read_text())} <= {"new_cluster"}
    assert [cluster["id"] for cluster in state["clusters"]][:4] == [0, 1, 2, 3]
