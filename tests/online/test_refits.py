"""Refits under the same IDs, and handing a stream over to one."""

import numpy as np
import pytest
from model_helpers import FAMILIES, Topics, copy_of, fit, id_of
from stream_helpers import describe, draw, saved

from streamgmm.errors import InputError
from streamgmm.fields import Fields
from streamgmm.online.clusters.registry import Merge
from streamgmm.online.history import history_table
from streamgmm.online.model import Model
from streamgmm.online.startup.from_model import IdChanges

every_family = pytest.mark.parametrize("family", FAMILIES)


def asleep(model):
    return {cluster["id"] for cluster in model.snapshot().description["clusters"] if cluster["asleep"]}


def name(model, names):
    model.clusters.registry = model.clusters.registry.with_names(names)


@every_family
@pytest.mark.parametrize("k", [9, "auto"])
def test_a_refit_keeps_each_id(family, k):
    topics = Topics(9)
    x = topics.rows(2000)
    old = fit(x, 9, family)
    new = fit(topics.mix(x), k, family, seed=1, keep_ids_from=old)
    np.testing.assert_array_equal(new.score(x).cluster_id, old.score(x).cluster_id)


@pytest.mark.parametrize("k", [5, "auto"])
def test_a_refit_gives_no_old_id_to_a_new_topic(k):
    topics = Topics(6)
    old = fit(topics.rows(2000, among=5), 5)
    new = fit(topics.rows(2000, among=[1, 2, 3, 4, 5]), k, keep_ids_from=old)
    assert [id_of(new, topics, t) for t in range(1, 6)] == [id_of(old, topics, t) for t in range(1, 5)] + [5]
    gone = id_of(old, topics, 0)
    assert IdChanges.between(old, new) == IdChanges(sorted(set(range(5)) - {gone}), [gone], [5], [])


@pytest.mark.parametrize(("before", "after"), [*zip(FAMILIES, FAMILIES, strict=True), ("full", "lowrank")])
@pytest.mark.parametrize("remembers_rows", [True, False])
def test_a_cluster_with_no_rows_sleeps_and_wakes_under_its_id(before, after, remembers_rows):
    topics = Topics(4)
    old = Model.restore(fit(topics.rows(2000), 4, before).snapshot(private=remembers_rows))
    name(old, {(sleeper := int(id_of(old, topics, 0))): "winter"})
    new = copy_of(fit(topics.rows(1500, among=[1, 2, 3]), 3, after, keep_ids_from=old))
    assert (asleep(new), new.cluster_names) == ({sleeper}, {sleeper: "winter"})
    x, topic = topics.draw(4500)
    result = new.process(x)
    assert np.mean(result.cluster_id[topic == 0] == sleeper) > 0.95
    assert result.is_anomaly[topic == 0].mean() < 0.2
    assert not asleep(new)


def test_a_stray_row_does_not_replace_a_sleeping_cluster():
    topics = Topics(4)
    model = fit(topics.rows(1500), 4)
    sleeper = id_of(model, topics, 0)
    for strays in (0, 1):
        x = topics.mix(topics.rows(1000, among=[1, 2, 3]), topics.rows(strays, among=[0]))
        model = fit(x, "auto", keep_ids_from=model)
    assert asleep(model) == {sleeper} == {id_of(model, topics, 0)}
    assert model.score(topics.rows(500, among=[0])).is_anomaly.mean() < 0.1


@pytest.mark.parametrize("among", [[0, 1, 2], [0, 2], [1, 2]])
def test_an_operators_merge_outlasts_a_refit_and_its_takeover(among):
    topics = Topics(3)
    live = fit(topics.rows(900), 3)
    kept, absorbed, other = (int(id_of(live, topics, topic)) for topic in range(3))
    live.clusters.registry = live.clusters.registry.with_public_id(kept, absorbed, 0)
    refit = fit(topics.rows(900, among=among), "auto", keep_ids_from=live)
    assert IdChanges.between(live, refit) == IdChanges(sorted([kept, other]), [], [], [])
    refit.take_over(live)
    assert [id_of(refit, topics, topic) for topic in range(3)] == [kept, kept, other]


def test_a_cluster_that_a_refit_joins_to_another_is_lost_and_hands_on_its_name():
    x = Topics(4).rows(2000)
    old = fit(x, 4)
    name(old, dict(enumerate("abcd")))
    new = fit(x, 3, keep_ids_from=old)
    changes, (retired,) = IdChanges.between(old, new), new.clusters.registry.retired
    assert (len(changes.kept), changes.asleep, changes.added, changes.lost) == (3, [], [], [retired.id])
    assert set(new.score(x).cluster_id[old.score(x).cluster_id == retired.id]) == {retired.merged_into}
    assert new.cluster_names == {kept: "abcd"[kept] for kept in changes.kept}


def test_a_few_strays_do_not_give_an_absent_clusters_id_to_a_new_topic():
    topics = Topics(5)
    old = fit(topics.rows(2000, among=4), 4)
    topics.centres[4] = topics.centres[0] + topics.rng.normal(size=48)
    x = topics.mix(topics.rows(2000, among=[1, 2, 3, 4]), topics.rows(3, among=[0]))
    new = fit(x, 4, keep_ids_from=old)
    assert (id_of(new, topics, 4), id_of(new, topics, 0)) == (4, id_of(old, topics, 0))


@pytest.mark.parametrize("width", [48, 32])
def test_a_refit_that_would_keep_no_id_is_refused(width):
    old = fit(Topics(3).rows(600), 3)
    with pytest.raises(InputError, match=r"no ID can be kept.*use migrate"):
        fit(Topics(3, width, seed=1).rows(600), 3, keep_ids_from=old)


def test_the_command_counts_the_ids_or_writes_nothing(cli, tmp_path, known_model):
    rows = saved(tmp_path / "rows.npy", draw(1500, (0, 1, 2, 5)))
    run = cli("fit", rows, "-k", 4, "--keep-ids-from", known_model, "-o", "refit")
    assert "cluster IDs: 4 kept (1 of them asleep, with no rows here), 1 added, 0 lost" in run.stderr
    assert describe(tmp_path / "refit")["model_id"] == describe(known_model)["model_id"]
    foreign = saved(tmp_path / "foreign.npy", draw(500)[:, ::-1])
    assert "use migrate" in cli("fit", foreign, "--keep-ids-from", known_model, "-o", "none", code=1).stderr
    assert not (tmp_path / "none").exists()


def test_the_learners_names_and_history_win_at_a_takeover():
    def an_hour(hour):
        live.process(topics.rows(100, among=3), fields=Fields(np.full(100, 1.7e9 + 3600 * hour)))

    topics = Topics(4)
    live = fit(topics.rows(1500, among=3), 3)
    an_hour(0)
    name(live, {0: "before", 1: "stays"})
    refit = fit(topics.rows(2000), 4, keep_ids_from=live)
    name(refit, {3: "new"})
    assert history_table(refit) == history_table(live)
    an_hour(1)
    name(live, {0: "after"})
    live.skip_ids(7)
    refit.take_over(live)
    assert refit.cluster_names == {0: "after", 1: "stays", 7: "new"}
    assert sum(history_table(refit)["rows"].to_pylist()) == 200


def test_a_model_that_replaces_its_own_descendant_reuses_no_id():
    topics = Topics(6)
    live = fit(topics.rows(2000, among=4), 4)
    original = Model.restore(live.snapshot())
    live.process(topics.rows(2000, among=5))
    original.take_over(live)
    original.process(topics.rows(2000, among=[0, 1, 2, 3, 5]))
    assert (id_of(live, topics, 4), id_of(original, topics, 5)) == (4, live.next_cluster_id)
    assert original.rows_seen == 4000


@pytest.mark.parametrize("meanwhile", [[], [4], [4, 5], [5, 6]])
def test_a_refit_numbers_its_new_clusters_when_it_takes_over(meanwhile):
    topics = Topics(7)
    live = fit(topics.rows(2000, among=4), 4)
    refit = fit(topics.rows(2500, among=[0, 1, 2, 3, 5]), 5, keep_ids_from=live)
    live.process(topics.rows(3000, among=[0, 1, 2, 3, *meanwhile]))
    given = {topic: id_of(live, topics, topic) for topic in (0, 1, 2, 3, *meanwhile)}
    refit = Model.restore(refit.snapshot())
    assert refit.take_over(live)
    assert refit.model_id == live.model_id
    for topic in (0, 1, 2, 3, 5):
        assert id_of(refit, topics, topic) == given.get(topic, live.next_cluster_id)
    assert asleep(refit) == {given[topic] for topic in meanwhile if topic != 5}
    refit.process(topics.rows(3000))
    for topic in (4, 6):
        now = id_of(refit, topics, topic)
        assert now == given[topic] if topic in given else now not in given.values()


def test_a_refit_of_a_sibling_state_brings_none_of_its_later_ids():
    topics = Topics(6)
    live = fit(topics.rows(2000, among=4), 4)
    sibling = copy_of(live)
    live.process(topics.rows(2000, among=5))
    sibling.process(np.concatenate([topics.rows(3000, among=4), topics.rows(2000, among=[0, 1, 2, 3, 5])]))
    refit = fit(topics.rows(2500, among=[0, 1, 2, 3, 5]), 5, keep_ids_from=sibling)
    assert id_of(refit, topics, 5) == id_of(live, topics, 4) == 4
    refit.take_over(live)
    assert id_of(refit, topics, 5) == live.next_cluster_id


def test_nor_one_that_both_gave_out_at_the_very_same_row():
    topics = Topics(6)
    live = fit(topics.rows(2000, among=4), 4)
    sibling = fit(topics.rows(2500, among=[0, 1, 2, 3, 5]), 5, keep_ids_from=live)
    live = fit(topics.rows(2500, among=5), 5, keep_ids_from=live)
    for model in (live, sibling):
        model.process(topics.rows(10, among=4))
    assert live.clusters.registry.live[-1] == sibling.clusters.registry.live[-1]
    refit = fit(topics.rows(2500, among=[0, 1, 2, 3, 5]), 5, keep_ids_from=sibling)
    refit.take_over(live)
    assert (id_of(refit, topics, 4), id_of(refit, topics, 5)) == (4, 5)


def test_an_id_that_the_learner_merged_away_meanwhile_is_listed_once():
    topics = Topics(4)
    live = fit(topics.rows(2000), 4)
    refit = fit(topics.rows(2000), 4, keep_ids_from=live)
    ids = [id_of(live, topics, topic) for topic in range(4)]
    live.apply(Merge(0, 1))
    refit.take_over(live)
    assert [id_of(refit, topics, topic) for topic in range(4)] == ids
    assert not refit.clusters.registry.retired
