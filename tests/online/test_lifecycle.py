"""Births, splits, merges, the limit, cold starts and refits: an ID keeps its meaning through all of them."""

from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from model_helpers import FAMILIES, Topics, announced, fired, fit, id_of, means
from sklearn.metrics import adjusted_rand_score

from streamgmm.errors import InputError
from streamgmm.online.clusters.registry import Merge
from streamgmm.online.model import Model
from streamgmm.options import FitOptions

every_family = pytest.mark.parametrize("family", FAMILIES)


def lineage(model):
    description = model.snapshot().description
    return {cluster["id"]: cluster for cluster in description["clusters"] + description["retired"]}


@every_family
@pytest.mark.parametrize("fitted_rows", [2000, 40_000])
def test_new_topics_get_new_ids_and_old_ones_keep_theirs(family, fitted_rows):
    topics = Topics(11)
    model = fit(topics.rows(fitted_rows, among=8), 8, family, max_iter=5)
    old_ids = [id_of(model, topics, topic) for topic in range(8)]
    x, topic = topics.draw(6000, chances=[0.11] * 8 + [0.02, 0.04, 0.06])
    births = fired(model.process(x), "new_cluster")
    assert [id_of(model, topics, topic) for topic in range(8)] == old_ids
    assert {id_of(model, topics, topic) for topic in (8, 9, 10)} == {8, 9, 10}
    assert sorted(new for birth in births for new in announced(birth)) == [8, 9, 10]
    for birth in births:
        assert {id_of(model, topics, topic[row]) for row in birth.examples} == {birth.cluster_id}
        assert lineage(model)[birth.cluster_id]["born_at"] < birth.row
    assert model.score(topics.rows(3000, among=[8, 9, 10])).is_anomaly.mean() < 0.04


@every_family
def test_a_topic_that_hides_in_a_sibling_is_split_off(family):
    topics = Topics(9, 128)
    topics.factors *= family not in ("diag", "spherical")  # which could not tell them apart otherwise
    topics.centres[8], topics.factors[8] = (
        topics.centres[0] + topics.rng.normal(size=128) * 0.5,
        topics.factors[0],
    )
    model = fit(topics.rows(3000, among=8), 8, family)
    host = id_of(model, topics, 0)
    assert model.score(topics.rows(500, among=[8])).is_anomaly.mean() < 0.5
    model.process(topics.rows(8000))
    assert (id_of(model, topics, 0), id_of(model, topics, 8), model.n_clusters) == (host, 8, 9)
    assert lineage(model)[8]["split_from"] == host


def test_a_rare_topic_gathers_over_a_long_time():
    topics = Topics(5, 32, 2)
    model = fit(topics.rows(3000, among=4), 4)
    model.process(topics.rows(80_000, chances=[0.9995 / 4] * 4 + [0.0005]))
    assert id_of(model, topics, 4) == 4


def test_fixed_k_holds_the_count():
    topics = Topics(6)
    model = fit(topics.rows(2000, among=5), 5, stream={"fixed_k": True})
    assert not fired(model.process(topics.rows(5000)), "new_cluster")
    assert model.n_clusters == 5


@every_family
def test_clusters_that_meet_merge_and_the_lost_id_never_returns(family):
    topics = Topics(5, 8, 4)
    away = topics.centres[1] - topics.centres[0]
    topics.centres[1] = topics.centres[0] + 7 * away / np.linalg.norm(away)
    topics.factors[1] = topics.factors[0]
    model = fit(topics.rows(2000, among=4), 4, family, stream={"half_life": 400})
    ids, gap = [id_of(model, topics, topic) for topic in range(4)], topics.centres[0] - topics.centres[1]
    for step in range(74):
        topics.centres[1] += gap / 44 * (step < 44)
        model.process(topics.rows(300, among=4))
    kept = id_of(model, topics, 0)
    (lost,) = set(ids[:2]) - {kept}
    assert (model.n_clusters, lineage(model)[lost]["merged_into"]) == (3, kept)
    model.process(topics.rows(4000))
    assert [id_of(model, topics, topic) for topic in range(5)] == [kept, kept, *ids[2:], 4]
    for topic in (0, 2, 3, 4):
        position = list(model.cluster_ids).index(id_of(model, topics, topic))
        np.testing.assert_allclose(means(model)[position], topics.centres[topic], atol=0.5)
    assert model.score(topics.rows(4000)).is_anomaly.mean() < 0.025


def test_clusters_that_always_overlapped_keep_their_ids():
    topics = Topics(2, 2, 8)
    model = fit(topics.rows(3000), 10)
    model.process(topics.rows(20_000))
    assert list(model.cluster_ids) == list(range(10))


def test_at_the_limit_only_a_sleeping_cluster_gives_way():
    topics = Topics(5)
    model = fit(topics.rows(2000, among=4), 4, stream={"max_clusters": 4, "half_life": 2000})
    sleeper = id_of(model, topics, 0)
    assert not fired(model.process(topics.rows(4000)), "new_cluster")
    model.process(topics.rows(9000, among=[1, 2, 3, 4]))
    assert (model.n_clusters, id_of(model, topics, 4)) == (4, 4)
    assert sleeper not in model.cluster_ids
    assert lineage(model)[sleeper]["merged_into"] is None


@pytest.mark.parametrize("k", ["auto", 12])
@pytest.mark.parametrize("first_rows", [1, 5])
def test_a_cold_start_on_a_few_rows_ends_as_well_as_any(k, first_rows):
    topics = Topics(12, 80, 1)
    model, first = Model.bootstrap(topics.rows(first_rows), FitOptions(k))
    assert model.provisional
    assert np.isfinite(first.p_value).all()
    model_id, (x, topic) = model.model_id, topics.draw(10_000)
    result = model.process(x)
    assert not model.provisional
    assert not result.alerts
    assert (result.model_id, model.model_id, model.n_clusters) == (model_id, model_id, 12)
    assert adjusted_rand_score(topic[1100:], result.cluster_id[1100:]) > 0.99
    assert 0.004 < result.is_anomaly[5000:].mean() < 0.02


def test_a_cold_start_answers_its_own_rows_out_of_fold():
    topics = Topics(10, 200, 1)
    x = topics.rows(4096)
    x[5], x[6] = np.nan, x[7]
    model, result = Model.bootstrap(x, FitOptions(), errors={9: "cut short"})
    assert (model.provisional, model.rows_seen, sorted(result.errors)) == (False, 4096, [5, 9])
    assert result.p_value[6] == result.p_value[7]
    assert 0.007 < result.is_anomaly.mean() < 0.013
    assert model.score(x).is_anomaly.mean() < 0.005


@every_family
def test_a_merge_between_batches_takes_the_pending_rows_along(family):
    topics = Topics(4)
    topics.centres[1], topics.factors[1] = topics.centres[0], topics.factors[0]
    model = fit(topics.rows(8000), 4, family, stream={"fixed_k": True})
    twins = np.unique(model.score(topics.rows(500, among=2)).cluster_id).tolist()
    others = [id_of(model, topics, topic) for topic in (2, 3)]
    assert len(twins) == 2
    model.process(topics.rows(300))
    assert model.pending
    model.apply(Merge(kept=twins[1], absorbed=twins[0]))
    model.process(topics.rows(3000))
    assert [id_of(model, topics, topic) for topic in range(4)] == [twins[1], twins[1], *others]
    assert lineage(model)[twins[0]]["merged_into"] == twins[1]
    for topic in (0, 2, 3):
        position = list(model.cluster_ids).index(id_of(model, topics, topic))
        np.testing.assert_allclose(means(model)[position], topics.centres[topic], atol=0.2)


@pytest.mark.parametrize("merge", [Merge(0, 0), Merge(0, 9), Merge(-1, 0)])
def test_a_merge_of_wrong_ids_changes_nothing(merge):
    model = fit(Topics(3, 4).rows(300), 3)
    before = model.snapshot().state
    with pytest.raises(InputError, match="two live clusters"):
        model.apply(merge)
    assert model.snapshot().state == before


def test_ids_and_lineage_cannot_be_written_past_the_registry():
    registry = fit(Topics(3, 4).rows(300), 3).clusters.registry
    with pytest.raises(ValueError, match="read-only"):
        registry.ids[0] = 7
    for owner, name in ((registry, "next_id"), (registry.live[0], "split_from")):
        with pytest.raises(FrozenInstanceError):
            setattr(owner, name, 7)
