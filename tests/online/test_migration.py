"""Carrying a model over to another embedder."""

import json

import numpy as np
import pytest
from model_helpers import FAMILIES, Topics, copy_of, fit

from streamgmm import InputError, StreamingGMM
from streamgmm.online import storage
from streamgmm.online.incidents import accept, expect_cut_over
from streamgmm.online.model import Model
from streamgmm.online.startup.pairing import Pairing
from streamgmm.pipeline.checkpoint import Checkpoint
from streamgmm.pipeline.state import CHECKPOINT


def embed(x, width=64):
    """Another view of the rows: bent, in other units, and with detail of its own."""
    mixing = np.random.default_rng(width).normal(size=(x.shape[1], width)) / x.shape[1] ** 0.5
    detail = np.random.default_rng(len(x)).normal(size=(len(x), width))
    return (5 + 0.01 * (np.tanh(x @ mixing / 3) + 0.1 * detail)).astype(np.float32)


def migrated(model, x, width=64):
    new = embed(x, width)
    return model.migrate(x, new, Pairing.by_id(x, range(len(x)), new, range(len(x))), None, None)


def kept_share(old, new, x):
    return np.mean(new.score(embed(x, new.n_features)).cluster_id == old.score(x).cluster_id)


@pytest.fixture
def topics():
    return Topics(6)


@pytest.fixture(scope="module")
def fitted():
    return fit(Topics(6).rows(3000)[::-1], 6)


@pytest.mark.parametrize(
    ("family", "width"), [*((family, 64) for family in FAMILIES), ("auto", 12), ("auto", 48)]
)
def test_ids_and_the_false_alarm_rate_hold_at_any_width(topics, family, width):
    old = fit(topics.rows(2000), 6, family)
    new, agreement = migrated(old, topics.rows(3000), width)
    new, x = copy_of(new), topics.rows(6000)
    assert (new.model_id, new.n_features) == (old.model_id, width)
    assert min(agreement.share, kept_share(old, new, x)) > 0.97
    result = new.process(embed(x, width))
    assert 0.004 < result.is_anomaly.mean() < 0.02
    assert not result.alerts
    assert new.next_cluster_id == 6


def test_the_reported_agreement_is_that_of_unseen_rows_even_if_the_model_has_learned_the_pairs():
    topics = Topics(12, separation=0.45)
    old = fit(x := topics.rows(1500), 12)
    new, agreement = migrated(old, x)
    unseen = topics.rows(5000)
    assert agreement.rows == 1500
    assert 0.6 < agreement.share < 0.97
    assert agreement.share == pytest.approx(kept_share(old, new, unseen), abs=0.06)
    assert new.score(embed(unseen)).is_anomaly.mean() < 0.02
    shares = [cluster.kept / cluster.rows for cluster in agreement.clusters]
    assert shares[0] < np.median(shares) < shares[-1]


@pytest.mark.parametrize("remembers_rows", [True, False])
def test_a_cluster_with_no_pairs_is_carried_over_and_reported(fitted, topics, remembers_rows):
    old, absent = Model.restore(fitted.snapshot(private=remembers_rows)), topics.rows(300, among=[5])
    new, agreement = migrated(old, topics.rows(1500, among=5))
    assert agreement.without_rows == np.unique(old.score(absent).cluster_id).tolist()
    assert kept_share(old, new, absent) > 0.95


def test_names_merges_lineage_and_history_go_along_and_the_source_stays(topics):
    gmm = StreamingGMM(5).fit(topics.rows(2000, among=5))
    gmm.process(topics.rows(1500), times=1.7e9)
    registry = gmm.model_.clusters.registry
    gmm.model_.clusters.registry = registry.with_names({0: "refunds"}).with_public_id(0, 1, 1500)
    before, x = gmm.model_.snapshot(), topics.rows(1000)
    new = gmm.migrate(x, embed(x))
    np.testing.assert_array_equal(new.predict(embed(x)), gmm.predict(x))
    assert (new.model_.cluster_names, new.history()) == ({0: "refunds"}, gmm.history())
    assert new.agreement_.share == 1
    for facts in ("retired", "rows_seen", "model_id"):
        assert new.model_.snapshot().description[facts] == before.description[facts]
    assert new.model_.clusters.registry.live[-1].born_at > 0
    new.process(embed(x), times=1.8e9)
    np.testing.assert_equal(gmm.model_.snapshot().arrays, before.arrays)


@pytest.mark.parametrize("width", [48, 64])
def test_a_takeover_gives_out_none_of_the_ids_that_the_learner_gave_meanwhile(width):
    topics = Topics(6)
    live = fit(topics.rows(2000, among=4), 4)
    new = copy_of(migrated(live, topics.rows(1000, among=4), width)[0])
    live.process(topics.rows(2000, among=5))
    assert new.take_over(live)
    assert kept_share(live, new, topics.rows(500, among=4)) == 1
    assert [gone.id for gone in new.clusters.registry.retired] == [4]
    new.process(embed(topics.rows(3000, among=[0, 1, 2, 3, 5]), width))
    assert sorted(new.cluster_ids) == [0, 1, 2, 3, 5]


@pytest.mark.parametrize("width", [48, 64])
def test_a_cut_over_pages_nobody_and_teaches_nothing_but_a_later_fault_pages(fitted, topics, width):
    def process(is_old):
        """A reader gives rows of another width as bad ones."""
        old = topics.rows(len(is_old))
        x = embed(old, width)
        x[is_old] = old[is_old] if width == 48 else np.nan
        return new.process(x)

    new = migrated(fitted, topics.rows(1500), width)[0]
    expect_cut_over(new, fitted.n_features)
    results = [process(np.ones(2500, bool))]
    new = copy_of(new)
    assert (new.open_incidents, accept(new)) == ([], [])
    assert new.score(embed(topics.rows(500), width)).is_anomaly.mean() < 0.03
    results += [process(topics.rng.random(4000) > np.linspace(0, 1, 4000)), process(np.zeros(3000, bool))]
    assert not any(result.alerts for result in results)
    assert new.next_cluster_id == 6
    assert [alert.state for alert in process(np.ones(200, bool)).alerts] == ["firing"]


def test_rows_are_joined_by_id_whatever_their_order_and_type():
    old = np.arange(1.0, 306)[:, None] ** [1, 2]
    old_ids = [*range(300), 0, 1, None, float("nan"), "old only"]
    old[300] = old[0]
    order = np.random.default_rng(0).permutation(np.arange(20, 310))
    new_ids = ["0", 1.0, *(str(i) if i % 2 else float(i) for i in order), None]
    pairing = Pairing.by_id(old, old_ids, np.ones((len(new_ids), 3)), new_ids)
    assert [old_ids[at] for at in pairing.old] == [0, *order[order < 300]]
    assert [float(new_ids[at]) for at in pairing.new] == [0, *order[order < 300]]
    assert (pairing.n_old_only, pairing.n_new_only, pairing.n_ambiguous) == (19, 10, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: (x[:150], embed(x[:150])), "150 rows are paired.*at least 200"),
        (lambda x: (x, embed(x)[1:]), "equally many rows"),
        (lambda x: (x, embed(x)[::-1]), "unrelated"),
        (lambda x: (embed(x, 48), x), "wrong way round"),
        (lambda x: (embed(x), x), "64 features"),
        (lambda x: (x, embed(x)[np.arange(600) % 50]), "only 50 of the new rows are distinct"),
        (lambda x: (x, embed(x) * np.r_[1, np.nan, np.ones(598)][:, None]), "row 1 holds NaN"),
        (lambda x: (x * np.r_[1, 1, np.inf, np.ones(597)][:, None], embed(x)), "row 2 holds NaN"),
    ],
)
def test_pairs_that_cannot_be_used_are_refused(fitted, topics, tmp_path, arguments, message):
    fitted.save(tmp_path / "model")
    with pytest.raises(InputError, match=message):
        StreamingGMM.load(tmp_path / "model").migrate(*arguments(topics.rows(600)))


def test_an_embedder_that_sees_other_topics_is_refused():
    rng = np.random.default_rng(0)
    old = np.c_[rng.normal(size=(2000, 8)), 20 * rng.integers(6, size=2000)]
    with pytest.raises(InputError, match="would keep their ID"):
        StreamingGMM(6).fit(old).migrate(old, old[:, :8])


def test_the_command_joins_two_formats_and_reports(cli, tmp_path, fitted, topics):
    x = topics.rows(700, among=5)
    rows = [{"id": str(i), "embedding": v, "body": f"text {i}"} for i, v in enumerate(embed(x).tolist())]
    (tmp_path / "new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:99:-1]))
    np.save(tmp_path / "old.npy", x)
    fitted.save(tmp_path / "model")
    command = "migrate", "model", "--old", "old.npy", "--new", "new.jsonl", "--text-field", "body"
    run = cli(*command, "-o", "moved")
    assert "600 rows are paired by id; ids left out: 100 only among the old rows" in run.stderr
    assert "agreement: 100.0% of 600 held-out rows" in run.stdout
    assert "no rows among these" in run.stdout
    new = Model.load(tmp_path / "moved")
    assert kept_share(fitted, new, topics.rows(500)) > 0.97
    assert list(new.memory.texts) == [f"text {row_id}" for row_id in new.memory.ids]
    cli(*command, "-o", "new.jsonl", code=1)


def test_a_new_state_gives_out_no_id_that_a_crashed_learner_may_have(cli, tmp_path, fitted, topics):
    (tmp_path / "state").mkdir()
    storage.write(tmp_path / "state" / CHECKPOINT, fitted.snapshot(Checkpoint(reserved_ids=1000).to_json()))
    x = topics.rows(300)
    np.save("old.npy", x)
    np.save("new.npy", embed(x))
    cli("migrate", "state", "--old", "old.npy", "--new", "new.npy", "-o", "moved")
    cli("consume", "new.npy", "--model", "moved", "--state", "new-state")
    assert Model.load(tmp_path / "new-state" / CHECKPOINT).next_cluster_id == 1000
