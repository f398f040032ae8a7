"""Faults that hide: each pages once with its cause, teaches the model nothing, and resolves."""

from functools import cache

import numpy as np
import pytest
from model_helpers import Topics, copy_of, fired, fit, means

from streamgmm.errors import InputError
from streamgmm.online.incidents import accept

KNOWN = 16


def traffic(seed=1):
    topics = Topics(KNOWN + 1, 48, 1, unit=True)
    topics.rng = np.random.default_rng(seed)
    return topics


@cache
def first_model():
    return fit(traffic(0).rows(6000, KNOWN), KNOWN, "lowrank", rank=4)


@pytest.fixture
def model():
    return copy_of(first_model())


@pytest.fixture
def topics():
    return traffic()


def story(*results):
    return [(alert.cause or alert.kind, alert.state) for result in results for alert in result.alerts]


def pages_once(cause):
    return [(cause, "firing"), (cause, "resolved")]


def with_boilerplate(topics, x, strength):
    return topics.finish(x + strength * traffic(9).rows(1, KNOWN))


def with_junk(topics, rows, share, junk=None):
    x, at = topics.rows(rows, KNOWN), topics.rng.random(rows) < share
    x[at] = topics.strays(at.sum()) if junk is None else junk
    return x


@pytest.mark.parametrize("share", [0.1, 0.3, 1])
def test_a_stuck_vector_pages(model, topics, share):
    x = [topics.rows(1000, KNOWN), with_junk(topics, 1500, share, topics.strays(1)), topics.rows(800, KNOWN)]
    result = model.process(np.concatenate(x))
    assert story(result) == pages_once("repeated_vector")
    assert 1000 < result.alerts[0].row < 1600
    assert result.alerts[1].affected_rows == pytest.approx(1500 * share, rel=0.2)


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_a_stuck_vector_with_an_embedders_noise_pages_and_becomes_no_cluster(model, topics, share):
    x, stuck = topics.rows(5000, KNOWN), 500 + np.flatnonzero(topics.rng.random(2000) < share)
    x[stuck] = topics.strays(1) + 2e-3 * topics.rng.normal(size=(len(stuck), 48))
    assert story(model.process(x)) == pages_once("repeated_vector")
    assert model.n_clusters == KNOWN


def test_a_viral_post_pages_nobody(model, topics):
    assert not model.process(with_junk(topics, 500, 0.8, topics.rows(1, KNOWN))).alerts


def test_an_odd_vector_that_was_popular_in_the_fit_pages_nobody(topics):
    greeting = topics.strays(1)
    model = fit(with_junk(topics, 2000, 0.2, greeting), KNOWN, "spherical")
    result = model.process(with_junk(topics, 2000, 0.2, greeting))
    assert result.is_anomaly.mean() > 0.15
    assert not result.alerts


@pytest.mark.parametrize("strength", [0.3, 1.5])
@pytest.mark.parametrize("onset", [600, 700, 730], ids="at row {}".format)
def test_a_deploy_pages_as_a_shift_and_its_rollback_resolves_it(model, topics, strength, onset):
    """The model's first check is at row 750."""
    deployed = with_boilerplate(topics, topics.rows(2500, KNOWN), strength)
    outage = model.process(np.concatenate([topics.rows(onset, KNOWN), deployed]))
    assert np.abs(means(model) - means(first_model())).max() < 0.01
    assert model.n_clusters == KNOWN
    rollback = model.process(topics.rows(3000, KNOWN))
    assert story(outage, rollback) == pages_once("shift")
    assert outage.alerts[0].row < onset + 260
    assert rollback.is_anomaly.mean() < 0.02
    assert rollback.model_version[-1] > outage.model_version[-1]


def test_a_half_done_rollback_resolves_nothing(model, topics):
    deployed = with_boilerplate(topics, topics.rows(1600, KNOWN), 0.5)
    x = np.concatenate([deployed[:400], topics.mix(deployed[400:], topics.rows(800, KNOWN))])
    assert story(model.process(x)) == [("shift", "firing")]


@pytest.mark.parametrize("share", [0.3, 0.9])
def test_a_big_new_topic_is_no_shift(model, topics, share):
    x = topics.rows(3000, chances=[(1 - share) / KNOWN] * KNOWN + [share])
    assert story(model.process(x)) == [("new_cluster", "firing")]


def test_a_steady_inflow_of_new_topics_pages_nobody(model, topics):
    news, x = Topics(50, 48, 1, seed=5, unit=True), topics.rows(10_000, KNOWN)
    for topic, start in enumerate(range(0, len(x), 200)):
        x[start : start + 200 : 10] = news.rows(20, [topic])
    result = model.process(x)
    assert result.is_anomaly.mean() > 0.025
    assert not any(alert.cause for alert in result.alerts)


@pytest.mark.parametrize("seed", range(3))
def test_many_new_topics_at_once_page_nobody_but_junk_among_them_does(model, topics, seed):
    x = topics.mix(topics.rows(900, KNOWN), Topics(8, 48, 1, seed=5 + seed, unit=True).rows(600))
    assert not any(alert.cause for alert in copy_of(model).process(x).alerts)
    x[::2] = topics.strays(750)
    assert next(alert.row for alert in model.process(x).alerts if alert.cause) < 400


@pytest.mark.parametrize("share", [0.012, 0.02])
def test_a_trickle_of_junk_pages_once_however_long_it_lasts_and_stays_flagged(model, topics, share):
    result = model.process(with_junk(topics, 40_000, share))
    assert story(result) == [("strays", "firing")]
    assert result.alerts[0].row < 5000
    assert model.score(topics.strays(500)).is_anomaly.mean() > 0.95


@pytest.mark.parametrize(("share", "pages"), [(0.03, 0), (0.12, 1)])
def test_max_junk_sets_how_much_pages(topics, share, pages):
    model = copy_of(first_model(), max_junk=0.1)
    assert len(fired(model.process(with_junk(topics, 6000, share)))) == pages


@pytest.mark.parametrize("junk", ["strays", "zero", "unreadable"])
def test_a_slow_topic_pages_within_eighty_rows_with_safe_advice(model, topics, junk):
    rows = {"strays": topics.strays(79), "zero": np.zeros((79, 48)), "unreadable": np.full((79, 48), np.nan)}
    (alert,) = model.process(np.concatenate([topics.rows(2, KNOWN), rows[junk]])).alerts
    assert alert.cause == {"zero": "repeated_vector"}.get(junk, junk)
    assert "streamgmm" not in alert.summary


def test_a_burst_that_grows_to_all_rows_is_still_one_page(model, topics):
    x = [with_junk(topics, 500, 0.3), topics.strays(500), topics.rows(800, KNOWN)]
    assert story(model.process(np.concatenate(x))) == pages_once("strays")


def test_related_rows_within_junk_leave_no_cluster_behind(model, topics):
    x = with_junk(topics, 1500, 0.1)
    x[700:724:2] = topics.rows(12, [KNOWN])
    result = model.process(np.concatenate([x, topics.rows(2500, KNOWN)]))
    assert story(result) == pages_once("strays")
    assert (model.n_clusters, model.next_cluster_id) == (KNOWN, KNOWN + 1)


def test_a_long_spell_of_one_narrow_topic_leaves_the_others_as_normal(model, topics):
    spell = topics.finish(topics.centres[0] + 0.4 * topics.rng.normal(size=(25_000, 48)))
    assert not any(alert.cause for alert in model.process(spell).alerts)
    assert 0.003 < model.score(topics.rows(5000, range(1, KNOWN))).is_anomaly.mean() < 0.02


@pytest.mark.parametrize("strength", [0.3, 1.5])
def test_an_accepted_shift_keeps_the_ids_and_the_calibration(model, topics, strength):
    probes = topics.rows(3000, KNOWN)
    (page,) = model.process(with_boilerplate(topics, topics.rows(600, KNOWN), strength)).alerts
    (resolved,) = accept(model)
    assert (resolved.key, resolved.state, model.alerts[-1]) == (page.key, "resolved", resolved)
    later = model.process(with_boilerplate(topics, probes, strength))
    assert not later.alerts
    assert (later.cluster_id == first_model().score(probes).cluster_id).mean() > 0.97
    assert 0.002 < later.is_anomaly.mean() < 0.03
    assert later.model_version[-1] > later.model_version[0]


@pytest.mark.parametrize("junk", ["strays", "one vector", "zero", "unreadable"])
def test_accepted_junk_pages_no_more_but_another_fault_does(model, topics, junk):
    rows = {"strays": None, "one vector": topics.strays(1), "zero": 0, "unreadable": np.nan}[junk]
    assert len(model.process(with_junk(topics, 1000, 0.15, rows)).alerts) == 1
    assert len(accept(model)) == 1
    assert not any(alert.cause for alert in model.process(with_junk(topics, 8000, 0.15, rows)).alerts)
    assert model.detectors.calm
    assert story(model.process(np.full((100, 48), np.nan))) == [("unreadable", "firing")]


@pytest.mark.parametrize("features", [4, 16])
def test_a_large_shift_of_measurements_is_accepted_under_the_same_ids(features):
    topics = Topics(5, features, 8)
    model, probes = fit(topics.rows(2000), 5), topics.rows(2000)
    before = model.score(probes).cluster_id
    assert len([alert for alert in model.process(topics.rows(300) + 5).alerts if alert.cause]) == 1
    accept(model)
    later = model.process(probes + 5)
    assert (later.cluster_id == before).mean() > 0.97
    assert not later.alerts


def test_with_no_incident_nothing_is_accepted(model):
    assert (accept(model), model.version) == ([], first_model().version)


def test_another_embedder_cannot_be_accepted():
    topics, gains = Topics(24, 96, 1, unit=True), np.geomspace(3, 0.3, 96)
    model = fit(topics.finish(topics.rows(3000) * gains), 24, "spherical")
    rotation = np.linalg.qr(topics.rng.normal(size=(96, 96)))[0]
    model.process(topics.finish(topics.rows(200) * gains) @ rotation)
    with pytest.raises(InputError, match="migrate"):
        accept(model)
    assert len(model.open_incidents) == 1
