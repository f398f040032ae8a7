from copy import deepcopy
from functools import cache

import numpy as np
import pytest
from model_helpers import FAMILIES, Topics, copy_of, fired, fit, means

from streamgmm.online.incidents import expect_cut_over
from streamgmm.online.model import Model
from streamgmm.options import FitOptions

every_family = pytest.mark.parametrize("family", FAMILIES)


@cache
def _first_fit(rows, family, world):
    topics = Topics(*world)
    return topics, fit(topics.rows(rows), len(topics.centres), family).snapshot()


def fitted(rows, family="auto", count=6, features=48, separation=1.5, unit=False):
    """Topics, and a model that knows them all."""
    topics, snapshot = _first_fit(rows, family, (count, features, separation, 0, unit))
    return deepcopy(topics), Model.restore(snapshot)


def story(result):
    return [(alert.kind, alert.state) for alert in result.alerts]


def fires_and_resolves(kind):
    return [(kind, "firing"), (kind, "resolved")]


@every_family
def test_a_burst_pages_once_and_is_never_learned(family):
    topics, model = fitted(3000, family)
    strays = topics.strays(1500)
    x = np.concatenate([topics.rows(1000), topics.mix(topics.rows(4500), strays), topics.rows(2000)])
    result = model.process(x, ids=[f"m-{i}" for i in range(len(x))])
    assert story(result) == fires_and_resolves("anomaly_burst")
    firing, resolved = result.alerts
    assert firing.key == resolved.key
    assert 1000 < firing.row < 1250
    assert 7000 < resolved.row < 7700
    assert len(firing.examples) == 5
    assert all(result.is_anomaly[int(example[2:])] for example in firing.examples)
    assert model.score(topics.strays(500)).is_anomaly.all()
    assert model.score(topics.rows(3000)).is_anomaly.mean() < 0.02


@every_family
def test_another_embedder_stops_learning(family):
    topics = Topics(24, 96, 1, unit=True)
    shared = np.geomspace(3, 0.3, 96)  # an embedder uses some directions far more than others

    def rows(count):
        return topics.finish(topics.rows(count) * shared)

    first = fit(rows(4000), 24, family, stream={"half_life": 2000})
    rotation = np.linalg.qr(topics.rng.normal(size=(96, 96)))[0]
    for packing in (1, 0.3):  # the latter is a narrow cone
        model = copy_of(first)
        result = model.process(topics.finish(rows(1500) @ rotation * packing + (1 - packing) * rotation[0]))
        assert story(result) == [("embedding_change", "firing")]
        assert (result.alerts[0].cause, "migrate" in result.alerts[0].summary) == ("other_embedder", True)
        np.testing.assert_array_equal(means(model), means(first))
        assert model.score(rows(10)).is_anomaly.all()
        recovery = model.process(rows(1500))
        assert story(recovery) == [("embedding_change", "resolved")]
        assert recovery.is_anomaly[: recovery.alerts[0].row - 1500].all()
        assert recovery.is_anomaly[300:].mean() < 0.025


@pytest.mark.parametrize("calm_rows", [100, 400, 700, 1100])
def test_the_rows_that_came_before_a_change_was_noticed_found_no_cluster(calm_rows):
    topics, model = fitted(20_000, "auto", 4, 96, 1)
    rotation = np.linalg.qr(topics.rng.normal(size=(96, 96)))[0]
    x = np.concatenate([topics.rows(calm_rows), topics.rows(2000) @ rotation, topics.rows(5000)])
    assert story(model.process(x)) == fires_and_resolves("embedding_change")


class Embedder:
    """Like a transformer, it uses some directions far more than others, and one not at all."""

    def __init__(self, topics):
        self.topics, self.gains = topics, np.r_[np.geomspace(3, 0.3, 95), 0]
        self.rotation = np.linalg.qr(topics.rng.normal(size=(96, 96)))[0]

    def rows(self, count, among=24):
        return self.topics.finish(self.topics.rows(count, among) * self.gains @ self.rotation)


@cache
def _first_embedder():
    embedder = Embedder(Topics(24, 96, 1, unit=True))
    return embedder, fit(embedder.rows(4000), 24)


def embedded():
    """Topics, an embedder of them, and its model."""
    embedder, model = _first_embedder()
    embedder = deepcopy(embedder)
    return embedder.topics, embedder, copy_of(model)


@pytest.mark.parametrize("packing", [1, 0.3], ids=["spread out", "in a narrow cone"])
def test_a_slow_rollout_of_another_embedder_pages_and_founds_no_cluster(packing):
    topics, old, model = embedded()
    new, x = Embedder(topics), old.rows(12_000)
    moved = topics.rng.random(len(x)) < np.linspace(0, 1.2, len(x))
    x[moved] = topics.finish(new.rows(moved.sum()) * packing + (1 - packing) * new.rotation[0])
    assert story(model.process(x)) == [("anomaly_burst", "firing"), ("embedding_change", "firing")]


def test_a_half_done_rollout_pages_once():
    topics, old, model = embedded()
    new = Embedder(topics)
    x = np.concatenate([new.rows(500), topics.mix(new.rows(14_000), old.rows(6000)), old.rows(500)])
    assert story(model.process(x)) == fires_and_resolves("embedding_change")


def test_junk_that_outlasts_a_cut_over_pages():
    topics, ours, model = embedded()
    former = Embedder(topics)
    expect_cut_over(model, model.n_features)
    assert not model.process(topics.mix(ours.rows(3000), former.rows(1000))).alerts
    other_subjects = topics.finish(topics.strays(300) * ours.gains @ ours.rotation)
    result = model.process(topics.mix(ours.rows(1700), other_subjects))
    assert story(result) == [("anomaly_burst", "firing")]
    assert [alert.key for alert in model.open_incidents] == [result.alerts[0].key]


def test_rows_that_fit_but_leave_the_embedders_subspace_are_not_learned():
    _, embedder, model = embedded()
    x = embedder.rows(9000)
    x[::4] += 0.1 * embedder.rotation[-1]
    assert model.process(x).is_anomaly.mean() < 0.03
    assert np.abs(means(model) @ embedder.rotation[-1]).max() < 1e-3


def test_a_subject_in_directions_that_the_traffic_seldom_used_is_still_a_topic():
    topics = Topics(25, 96, 1, unit=True)
    topics.centres[24, :30] = topics.factors[24, :, :30] = 0
    topics.centres[24, 30:70] *= 3
    topics.factors[24, :, 30:70] *= 3
    embedder = Embedder(topics)
    model = fit(embedder.rows(4000), 24)
    result = model.process(embedder.rows(4000, among=[24]))
    assert not fired(result, "embedding_change")
    assert (result.cluster_id[-1000:] >= 24).all()


def test_flurries_of_junk_that_is_tolerated_do_not_raise_the_threshold():
    topics = Topics(6)
    model, x = fit(topics.rows(3000), 6, stream={"max_junk": 0.2}), topics.rows(64 * 300)
    wide = topics.centres[0] + 1.5 * topics.rng.normal(size=(len(x), 48))
    flurry = np.arange(len(x)) % 640 < 24
    x[flurry] = wide[flurry]
    before = model.score(wide[-2000:]).is_anomaly.mean()
    assert not fired(model.process(x), "anomaly_burst")
    assert model.score(wide[-2000:]).is_anomaly.mean() > 0.95 * before


def test_a_remote_topic_may_be_wider_than_all_the_earlier_traffic():
    topics = Topics(7, 96, 0.7)
    model = fit(topics.rows(3000, among=6), 6)
    remote = topics.rows(1500, among=[6]) * 1.25 + 1.8
    result = model.process(topics.mix(topics.rows(6000, among=6), remote))
    assert fired(result, "new_cluster")
    assert not model.open_incidents
    assert (model.score(topics.rows(500, among=[6]) * 1.25 + 1.8).cluster_id >= 6).all()


@every_family
@pytest.mark.parametrize("features", [2, 48])
def test_one_new_topic_as_all_the_traffic_is_a_cluster_at_once_and_pages_nobody(family, features):
    topics = Topics(7, features, 1.5 if features > 2 else 25)
    model = fit(topics.rows(3000, among=6), 6, family)
    result = model.process(topics.rows(4000, among=[6]))
    assert story(result) == [("new_cluster", "firing")]
    assert (result.cluster_id[10:] == 6).all()
    assert result.is_anomaly[-2000:].mean() < 0.03


@every_family
@pytest.mark.parametrize("stuck_on", ["zero", "a stray", "a normal row"])
def test_an_embedder_stuck_on_one_vector_pages_and_teaches_nothing(family, stuck_on):
    topics, model = fitted(3000, family, unit=True)
    x, twin, broken = topics.rows(3000), copy_of(model), topics.rng.random(3000) < 0.5
    x[broken] = {"zero": 0, "a stray": topics.strays(1), "a normal row": topics.rows(1)}[stuck_on]
    assert story(model.process(x)) == [("anomaly_burst", "firing")]
    twin.process(x[~broken])
    np.testing.assert_allclose(means(model), means(twin), atol=0.01)


def test_a_tenth_of_the_rows_as_zero_vectors_pages():
    topics, model = fitted(3000, "lowrank", unit=True)
    x = topics.rows(2000)
    x[::10] = 0
    assert story(model.process(x)) == [("anomaly_burst", "firing")]


def test_many_unreadable_rows_page_and_a_few_do_not():
    topics = Topics(4)
    model, x = fit(topics.rows(1000), 4), topics.rows(6000)
    x[:2000:100] = x[2000:3000:3] = np.nan
    result = model.process(x)
    assert story(result) == fires_and_resolves("bad_input")
    assert 2000 < result.alerts[0].row < 2200
    assert set(result.alerts[0].examples) <= set(result.errors)


def test_a_surge_is_noticed_once():
    topics = Topics(10)
    model = fit(topics.rows(5000), 10)
    result = model.process(topics.rows(12_000, chances=[0.46] + [0.06] * 9))
    assert story(result) == [("cluster_surge", "firing")]
    assert result.alerts[0].cluster_id == model.score(topics.rows(1, among=[0])).cluster_id[0]
    assert (result.cluster_id[result.alerts[0].examples] == result.alerts[0].cluster_id).all()


def test_a_new_topic_that_soon_takes_off_is_a_surge_too():
    topics = Topics(11)
    model = fit(topics.rows(5000, among=10), 10)
    x = [topics.rows(3000), topics.rows(3000, chances=[0.05] * 10 + [0.5])]
    result = model.process(np.concatenate(x))
    assert [(alert.kind, alert.cluster_id) for alert in result.alerts] == [
        ("new_cluster", 10),
        ("cluster_surge", 10),
    ]


@pytest.mark.parametrize(("features", "rows"), [(2, 99_000), (8, 148_500), (48, 99_000)])
def test_scattered_outliers_never_become_clusters_and_the_state_stays_flat(features, rows):
    topics = Topics(5, features, 12 / features**0.5)
    model, sizes = fit(topics.rows(4000), 5, stream={"max_junk": 0.05}), []
    for _ in range(5):
        result = model.process(topics.mix(topics.rows(rows), topics.strays(rows // 99) * 2))
        assert not fired(result)
        sizes.append(sum(array.nbytes for name, array in model.snapshot().arrays.items() if "memory" in name))
    assert model.n_clusters == 5
    assert sizes[-1] < 1.1 * sizes[2]  # by then the updates are as far apart as they get
    assert len(model.repeats.newer) + len(model.repeats.older) < 300_000
    assert model.score(topics.rows(20_000)).is_anomaly.mean() > 0.004


@pytest.mark.parametrize("batch", [1, 64])
def test_a_change_resolves_soon_after_128_good_rows_in_any_batches(batch):
    topics, model = fitted(20_000, "auto", 4, 96, 1)
    rotation = np.linalg.qr(topics.rng.normal(size=(96, 96)))[0]
    assert story(model.process(topics.rows(640) @ rotation)) == [("embedding_change", "firing")]
    alerts = [
        alert for rows in np.split(topics.rows(192), 192 // batch) for alert in model.process(rows).alerts
    ]
    assert [(alert.state, alert.row) for alert in alerts] == [("resolved", 640 + 130)]


@pytest.mark.parametrize("first_rows", [5, 600], ids=["after its first batch", "in its first batch"])
def test_a_provisional_model_pages_for_unreadable_rows_and_nothing_else(first_rows):
    topics = Topics(4)
    x = topics.mix(topics.rows(500), topics.strays(200), topics.rows(1).repeat(800, axis=0))
    x[1:600:2] = np.nan
    model, first = Model.bootstrap(x[:first_rows], FitOptions(4), rows_seen=1000)
    firing, resolved = first.alerts + model.process(x[first_rows:]).alerts
    assert model.provisional
    assert (firing.key, resolved.key, resolved.state) == ("bad_input/1052", firing.key, "resolved")
    assert model.alerts == [firing, resolved]
