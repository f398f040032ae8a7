"""An operator's commands on a model in memory and in a file."""

import json
import pickle
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from model_helpers import Topics, copy_of, fired, fit, id_of, naive_log_joint

from streamgmm import InputError, Operator, StreamingGMM
from streamgmm.commands import Forget, MergeIds, Mute, Name, Unmute
from streamgmm.online import storage
from streamgmm.online.clusters.merging import propose_merge
from streamgmm.online.clusters.registry import Merge, Registry
from streamgmm.online.model import Model
from streamgmm.online.operations import Restore
from streamgmm.options import FitOptions

KNOWN = range(4)
WORDS = ["refund", "password", "delivery", "invoice", "weather", "recipe"]


@pytest.fixture
def topics():
    return Topics(6, 32)


@pytest.fixture(scope="module")
def fitted():
    x, topic = Topics(6, 32).draw(2000, KNOWN)
    ids, texts = [f"fit-{i}" for i in range(len(x))], [f"about {WORDS[t]}" for t in topic]
    return Model.fit(x, FitOptions(4), ids=ids, texts=texts)


@pytest.fixture
def model(fitted, topics):
    topics.rng = np.random.default_rng(1)  # not the rows of the fit again
    return copy_of(fitted)


def contents(model):
    saved = model.snapshot()
    return json.dumps(saved.state).encode() + b"".join(array.tobytes() for array in saved.arrays.values())


def test_far_clusters_keep_one_id_and_their_scores_through_a_stream_and_a_refit(model, topics):
    kept, absorbed = id_of(model, topics, 0), id_of(model, topics, 1)
    twin, both = copy_of(model), topics.rows(300, [0, 1])
    model.apply(Name(absorbed, "billing"))
    model.apply(MergeIds(kept, (absorbed,)))
    x, topic = topics.draw(6000, KNOWN)
    result, unmerged = model.process(x), twin.process(x)
    assert set(result.cluster_id[topic < 2]) == {kept}
    assert np.array_equal(result.p_value, unmerged.p_value)
    assert not result.alerts
    for later in (copy_of(model), fit(topics.rows(2000, KNOWN), 4, keep_ids_from=model)):
        assert set(later.score(both).cluster_id) == {kept}
        assert later.cluster_names == {kept: "billing"}
        description = later.snapshot().description
        assert [(gone["id"], gone["merged_into"]) for gone in description["retired"]] == [(absorbed, kept)]
        weights = {cluster["id"]: cluster["weight"] for cluster in description["clusters"]}
        assert (len(weights), weights[kept]) == (3, pytest.approx(0.5, abs=0.05))


def test_the_posterior_of_merged_neighbours_is_their_sum():
    x = np.random.default_rng(0).normal(size=(900, 2)) + np.repeat([[0, 0], [3, 0], [0, 3]], 300, axis=0)
    gmm = StreamingGMM(3, covariance_type="full", random_state=0).fit(x)
    joint = np.exp(naive_log_joint(x, gmm.weights_, gmm.means_, gmm.covariances_))
    gmm.merge_clusters(2, 0)
    result = gmm.evaluate(x)
    expected = np.where(result.cluster_id == 2, joint[:, 0] + joint[:, 2], joint[:, 1]) / joint.sum(1)
    assert result.posterior == pytest.approx(expected, abs=1e-4)
    assert gmm.cluster_ids_.tolist() == [2, 1, 2]
    assert np.array_equal(gmm.predict(x), result.cluster_id)


@pytest.mark.parametrize("seed", range(20))
def test_a_public_id_lives_as_long_as_any_of_its_gaussians(seed):
    rng, registry = np.random.default_rng(seed), Registry.numbered(8)
    for row in range(12):
        public = np.unique(registry.public_ids(registry.ids))
        if rng.random() < 0.5 and len(public) > 1:
            registry = registry.with_public_id(*rng.choice(public, 2, replace=False).tolist(), row)
        else:
            inherited = [cluster if rng.random() < 0.7 else None for cluster in registry.live]
            expected = [cluster and registry.public_id(cluster.id) for cluster in inherited]
            registry = registry.refitted(inherited, {}, row)
            found = registry.public_ids(registry.ids).tolist()
            assert all(was in (None, now) for was, now in zip(expected, found, strict=True))
        live, gone = set(registry.public_ids(registry.ids).tolist()), [c.id for c in registry.retired]
        assert live <= set(registry.ids.tolist())
        assert sorted([*live, *gone]) == list(range(registry.next_id))


def test_a_name_passes_to_an_heir_that_has_none(model):
    for cluster_id, text in enumerate(["first", "second", "third"]):
        model.apply(Name(cluster_id, text))
    model.apply(Merge(kept=3, absorbed=0))
    model.apply(Merge(kept=1, absorbed=2))
    assert model.cluster_names == {3: "first", 1: "second"}
    model.apply(Name(3, ""))
    assert model.cluster_names == {1: "second"}


def test_a_young_cluster_that_is_named_outlasts_its_silence(model, topics):
    while not len(model.clusters.registry.young):
        model.process(topics.rows(2, [5]))
    born = model.clusters.registry.young[0].id
    model.apply(Name(born, "recipes"))
    assert model.process(topics.rows(8000, KNOWN)).cluster_names == {born: "recipes"}
    assert born in model.cluster_ids


def test_a_mute_covers_merged_clusters_and_ends(model):
    model.apply(MergeIds(0, (1,)))
    model.apply(Mute(0))
    model.apply(Mute(2, until=time.time() - 1))
    assert sorted(copy_of(model).muted_ids) == [0, 1]
    model.apply(Unmute(0))
    assert not len(model.muted_ids)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (Name(9, "x"), "there is no cluster 9"),
        (Mute(-1), "there is no cluster -1"),
        (Unmute(2**70), "there is no cluster"),
        (Name(3, "x"), "cluster 3 was merged into 2"),
        (MergeIds(0, (1, 9)), "there is no cluster 9"),
        (MergeIds(0, (1, 1)), "different clusters"),
        (MergeIds(0, ()), "two or more"),
    ],
)
def test_a_wrong_id_changes_nothing(model, topics, command, message):
    model.process(topics.rows(30, [5]))
    model.apply(MergeIds(2, (3,)))
    before = contents(model)
    with pytest.raises(InputError, match=message):
        model.apply(command)
    assert contents(model) == before


def test_a_rollback_gives_out_no_id_twice_and_can_be_undone(model, topics):
    probes, early = topics.rows(200), copy_of(model)
    model.process(topics.rows(1500, [*KNOWN, 4]))
    first, late = id_of(model, topics, 4), copy_of(model)
    model.apply(Restore(copy_of(early)))
    assert np.array_equal(model.score(probes).p_value, early.score(probes).p_value)
    assert (model.model_id, model.rows_seen, model.version) == (late.model_id, 1500, late.version + 1)
    model.process(topics.rows(1500, [*KNOWN, 5]))
    second = id_of(model, topics, 5)
    assert second > first > 3
    model.apply(Restore(copy_of(late)))
    assert np.array_equal(model.score(probes).cluster_id, late.score(probes).cluster_id)
    retired = {gone.id for gone in model.clusters.registry.retired}
    assert retired & {first, second} == {second}
    assert model.next_cluster_id > second


def test_a_rollback_resolves_incidents_which_fire_again_if_the_cause_stays(model, topics):
    early = copy_of(model)
    (firing,) = fired(model.process(topics.strays(1000)))
    (resolved,) = model.apply(Restore(early)).alerts
    assert (resolved.key, resolved.state, model.open_incidents) == (firing.key, "resolved", [])
    (again,) = fired(model.process(topics.strays(1000)))
    assert (again.kind, again.key != firing.key) == (firing.kind, True)


@pytest.mark.parametrize("rows", [1, 40, 700, 5000])
def test_forgotten_rows_leave_every_part_of_a_model_which_goes_on(model, topics, rows):
    x = topics.mix(topics.rows(rows), topics.strays(rows // 4))
    x[5::50] = np.nan
    model.process(x, ids=[f"secret-{i}" for i in range(len(x))], texts=["confidential"] * len(x))
    framed = model.memory.x[[str(each).startswith("secret") for each in model.memory.ids]].copy()
    assert len(framed)
    assert framed[0].tobytes() in contents(model)
    model.apply(Forget(frozenset(f"secret-{i}" for i in range(len(x)))))
    assert b"secret" not in (stored := contents(model))
    assert b"confidential" not in stored
    assert b"fit-" in stored
    assert not any(row.tobytes() in stored for row in framed[:: len(framed) // 50 + 1])
    assert not model.emerging.candidates.means.any()
    later = topics.rows(3000, KNOWN)
    result, restarted = copy_of(model).process(later), model.process(later)
    assert np.array_equal(result.p_value, restarted.p_value)
    assert result.is_anomaly.mean() < 0.03


def test_a_model_that_has_forgotten_all_rows_still_finds_a_topic(model, topics):
    model.apply(Forget(frozenset(f"fit-{i}" for i in range(2000))))
    assert not model.memory.x.any()
    assert fired(model.process(topics.rows(4000, [*KNOWN, 4])), "new_cluster")


def test_a_provisional_model_forgets_and_keeps_a_name_through_its_refits(topics):
    model, _ = Model.bootstrap(
        topics.rows(200, KNOWN), FitOptions(4), ids=[f"secret-{i}" for i in range(200)]
    )
    named = id_of(model, topics, 0)
    model.apply(Name(named, "refunds"))
    model.apply(Forget(frozenset(f"secret-{i}" for i in range(200))))
    assert b"secret" not in contents(model)
    model.process(topics.rows(1000, KNOWN))
    assert model.summary.n_rows > 200
    assert (id_of(model, topics, 0), model.cluster_names) == (named, {named: "refunds"})


def test_the_model_merges_a_cluster_into_a_pinned_one_and_never_two_pinned_ones(model):
    clusters, awake = model.clusters, np.ones(4, bool)
    gaps = np.full((4, 4), 1e9)
    gaps[0, 1] = gaps[1, 0] = 0
    clusters.table["isolation"] = 1e9
    proposal = propose_merge(clusters, gaps, awake)
    model.apply(Mute(proposal.absorbed))
    assert propose_merge(clusters, gaps, awake) == Merge(kept=proposal.absorbed, absorbed=proposal.kept)
    model.apply(Name(proposal.kept, "named"))
    assert propose_merge(clusters, gaps, awake) is None


def test_the_estimator_has_the_commands_and_keeps_their_effects(topics):
    gmm = StreamingGMM(4).fit(topics.rows(500, KNOWN))
    gmm.process(topics.rows(10, KNOWN), ids=np.arange(1000, 1010))
    assert gmm.name_cluster(gmm.cluster_ids_[1], " refunds ").summary == 'cluster 1 is named "refunds"'
    assert "muted until" in gmm.mute_cluster(2, "7d").summary
    assert gmm.forget(np.arange(1005, 1020)).summary.endswith("held 5")
    again = pickle.loads(pickle.dumps(gmm))
    assert (again.cluster_names_, again.model_.muted_ids.tolist()) == ({1: "refunds"}, [2])
    for wrong in (lambda: gmm.forget("1000"), lambda: gmm.mute_cluster(1.5), gmm.accept):
        with pytest.raises(InputError):
            wrong()


def test_inspect_shows_what_was_said_of_a_model_file_and_what_each_cluster_is(cli, model, topics):
    storage.write("model", replace(model.snapshot(), extra={"theirs": 1}))
    a, b, c, d = (id_of(model, topics, topic) for topic in KNOWN)
    assert (
        cli("cluster", "name", "model", c, "Zustellung ✓").stdout == f'cluster {c} is named "Zustellung ✓"\n'
    )
    cli("cluster", "mute", "model", d, "--for", "2h")
    Operator("model").merge_clusters(a, b)
    found = {
        cluster["id"]: cluster for cluster in json.loads(cli("inspect", "model", "--json").stdout)["clusters"]
    }
    assert {i: (each["name"], each["muted"]) for i, each in found.items()} == {
        a: (None, False),
        c: ("Zustellung ✓", False),
        d: (None, True),
    }
    assert {*found[a]["keywords"][:2], found[c]["keywords"][0]} == set(WORDS[:3])
    rows = model.memory.x[model.memory.of_cluster(c)] - model.geometry.centre.numpy()
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    assert found[c]["coherence"] == pytest.approx(
        (rows @ rows.T)[np.triu_indices(len(rows), 1)].mean(), abs=0.01
    )
    assert found[a]["coherence"] < 0.6 * found[c]["coherence"]
    assert all(
        part in cli("inspect", "model").stdout for part in ('"Zustellung ✓" delivery', "muted until 20")
    )
    assert storage.read("model").extra == {"theirs": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cluster", "name", "model", 0, "two\nlines"), "one line of plain text"),
        (("cluster", "name", "model", 0, "x" * 201), "at most 200"),
        (("cluster", "mute", "model", 0, "--for", "7"), "such as 90s"),
        (("cluster", "mute", "model", 0, "--for", "0d"), "no length of time"),
        (("cluster", "merge", "model", 0, 77), "no cluster 77"),
        (("cluster", "unmute", "nowhere", 0), "there is no state"),
        (("cluster", "unmute", "notes.csv", 0), "not a model file"),
        (("state", "rollback", "model", "--to", "1"), "only a state folder"),
        (("state", "log", "."), "there is no state"),
        (("inspect", "model", "--history", "notes.csv"), "--overwrite"),
    ],
)
def test_a_wrong_command_gets_one_line(cli, fitted, arguments, message):
    fitted.save("model")
    Path("notes.csv").write_text("a,b\n1,2\n")
    before = [Path(name).read_bytes() for name in ("model", "notes.csv")]
    (line,) = cli(*arguments, code=1).stderr.splitlines()
    assert message in line
    assert [Path(name).read_bytes() for name in ("model", "notes.csv")] == before


@pytest.mark.parametrize("name", ["counts.csv", "counts.parquet"])
def test_inspect_writes_the_history_and_replaces_its_own(cli, model, topics, name):
    from pyarrow import csv, parquet

    for _ in range(2):
        model.process(topics.rows(100, KNOWN))
        model.save("model")
        cli("inspect", "model", "--history", name)
    table = csv.read_csv(name) if name.endswith(".csv") else parquet.read_table(name)
    assert sum(table["rows"].to_pylist()) == 200
