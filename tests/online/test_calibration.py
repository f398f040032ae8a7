import numpy as np
import pytest
from model_helpers import FAMILIES, Topics, fired, fit
from scipy.stats import kstest

from streamgmm.online.calibration import Baseline, outer_limit

every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
@pytest.mark.parametrize(("features", "rows"), [(2, 4000), (100, 4000), (12, 50_000)])
def test_p_values_of_unseen_rows_are_uniform(family, features, rows):
    topics = Topics(8, features, 10 / features**0.5)
    result = fit(topics.rows(rows), 8, family, max_iter=10).score(topics.rows(20_000))
    assert kstest(result.p_value, "uniform").statistic < 0.06
    assert 0.004 < result.is_anomaly.mean() < 0.018
    np.testing.assert_allclose(result.anomaly_score, -np.log10(result.p_value), atol=1e-9)


@every_family
def test_they_stay_uniform_while_a_young_model_learns(family):
    topics = Topics(8, 64)
    result = fit(topics.rows(500), 8, family).process(topics.rows(24_000))
    assert not result.alerts
    assert 0.005 < result.is_anomaly[4000:].mean() < 0.015
    assert kstest(result.p_value[-8000:], "uniform").statistic < 0.05


@every_family
@pytest.mark.parametrize("features", [3, 64])
def test_wide_narrow_and_rare_clusters_all_alarm_at_the_stated_rate(family, features):
    rng, spread = np.random.default_rng(0), np.array([0.5, 1, 2, 1])
    centres = rng.normal(size=(4, features)) * 60 / features**0.5

    def draw(rows, chances=None):
        topic = rng.choice(4, rows, p=chances)
        return centres[topic] + rng.normal(size=(rows, features)) * spread[topic, None], topic

    model = fit(draw(20_000, [0.33, 0.33, 0.32, 0.02])[0], 4, family, stream={"false_alarm_rate": 0.05})
    x, topic = draw(16_000)
    rates = np.bincount(topic, model.score(x).is_anomaly) / np.bincount(topic)
    assert rates.min() > 0.02
    assert rates.max() < 0.09


@pytest.mark.parametrize("count", [100, 101, 1234])
def test_the_outer_limit_rests_on_two_quantiles(count):
    values = np.random.default_rng(0).normal(size=count)
    fifth, tenth = np.quantile(values, [0.8, 0.9])
    assert Baseline(values).limit == outer_limit(values) == pytest.approx(tenth + 14 * (tenth - fifth))


def test_scores_keep_their_order_however_far_out():
    topics = Topics(3)
    model = fit(topics.rows(600), 3)
    direction = topics.rng.normal(size=48)
    scores = model.score(topics.centres[0] + np.geomspace(2, 1e7, 30)[:, None] * direction).anomaly_score
    assert (np.diff(scores) > 0).all()
    assert np.isfinite(scores).all()


@pytest.mark.parametrize("length", [0, 0.6, 2])
def test_where_rows_have_unit_norm_any_other_is_an_anomaly(length):
    topics = Topics(8, 64, 0.4, unit=True)
    assert fit(topics.rows(2000), 8).score(topics.rows(100) * length).is_anomaly.all()


def test_wild_training_rows_do_not_set_the_threshold():
    topics = Topics(4, 16, 4)
    model = fit(topics.mix(topics.rows(3000), topics.strays(60) * 3), 4)
    assert model.score(topics.strays(500) * 3).is_anomaly.mean() > 0.95


@every_family
def test_popular_repeats_raise_nothing_and_leave_the_rate_alone(family):
    topics = Topics(6)
    model, popular = fit(topics.rows(3000), 6, family), np.concatenate([topics.rows(2), topics.strays(1)])
    x, repeat = topics.rows(15_000), topics.rng.random(15_000) < 0.2
    x[repeat] = popular[topics.rng.integers(3, size=repeat.sum())]
    x[repeat] += topics.rng.normal(size=x[repeat].shape) * 1e-6  # as one text does, in different batches
    result = model.process(x)
    assert not fired(result)
    assert 0.005 < result.is_anomaly[~repeat].mean() < 0.016


def test_plain_learning_recalibrates_for_rows_that_it_first_flags():
    topics = Topics(6)

    def wider(count):
        return topics.rows(count) + 0.6 * topics.rng.normal(size=(count, 48)).astype(np.float32)

    model = fit(topics.rows(30_000), 6)
    assert model.score(wider(2000)).is_anomaly.mean() > 0.2
    for _ in range(20):
        model.learn(wider(500))
    assert model.score(wider(5000)).is_anomaly.mean() < 0.03
