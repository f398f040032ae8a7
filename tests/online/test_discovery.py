"""New topics, from their first rows to their notice."""

from dataclasses import replace

import numpy as np
import pytest
from model_helpers import FAMILIES, Topics, announced, copy_of, fired, fit, means
from sklearn.metrics import adjusted_rand_score

from streamgmm.online.clusters.registry import Birth
from streamgmm.online.discovery.memory import RECENT
from streamgmm.online.lifecycle import give_birth
from streamgmm.online.model import Model
from streamgmm.options import FitOptions

KNOWN = 8


def known_model(topics, family="auto", **stream):
    return fit(topics.rows(4000, KNOWN), KNOWN, family, stream=stream)


def with_guests(topics, rows, guests, share):
    """Rows and their topics, of which the guests together have this share."""
    chances = [(1 - share) / KNOWN] * KNOWN + [share / len(guests)] * len(guests)
    return topics.draw(rows, [*range(KNOWN), *guests], chances)


@pytest.mark.parametrize("features", [4, 48, 384])
@pytest.mark.parametrize("share", [0.02, 0.3])
def test_a_new_topic_has_its_id_within_a_handful_of_rows_and_pages_nobody(features, share):
    topics = Topics(9, features, 1.5 if features > 4 else 15)
    model, (x, topic) = known_model(topics), with_guests(topics, 4000, [8], share)
    result = model.process(x)
    assert (result.cluster_id[topic == 8][10:] >= 8).mean() > 0.97
    assert model.cluster_ids.tolist() == list(range(9))
    assert (result.cluster_id[topic < 8] < 8).mean() > 0.99
    assert result.is_anomaly[topic == 8][20:].mean() < 0.1
    assert [(alert.kind, alert.cluster_id) for alert in result.alerts] == [("new_cluster", 8)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_young_cluster_is_in_the_mixture_and_reading_it_changes_nothing(family):
    topics = Topics(9)
    model = known_model(topics, family)
    assert not model.process(with_guests(topics, 100, [8], 0.2)[0]).alerts
    twin, scorer = copy_of(model), Model.restore(model.snapshot(private=False))
    assert (len(model.emerging.young), model.cluster_ids.tolist()) == (1, list(range(9)))
    assert [cluster["id"] for cluster in model.snapshot().description["clusters"]] == list(range(9))
    assert np.abs(means(model)[8] - topics.centres[8]).mean() < 0.4
    for reader in (model, scorer):
        result = reader.score(topics.rows(300, [8]))
        assert (result.cluster_id == 8).all()
        assert result.is_anomaly.mean() < 0.2
    x = topics.rows(1500)
    np.testing.assert_array_equal(model.process(x).p_value, twin.process(x).p_value)


def test_topics_that_come_together_share_a_notice():
    topics = Topics(11)
    result = known_model(topics).process(with_guests(topics, 2000, [8, 9, 10], 0.45)[0])
    (notice,) = fired(result, "new_cluster")
    assert sorted(announced(notice)) == [8, 9, 10]


def test_a_topic_of_a_few_rows_gets_an_id_and_no_notice_and_is_dropped_in_the_end():
    topics = Topics(9, 16, 3)
    model = known_model(topics)
    assert model.process(topics.rows(6, [8])).cluster_id[-1] == 8
    assert not model.process(topics.rows(30_000, KNOWN)).alerts
    assert [(gone.id, gone.merged_into) for gone in model.clusters.registry.retired] == [(8, None)]


@pytest.mark.parametrize("topic", [0, 8], ids=["of an old topic", "of a young one"])
def test_a_fragment_merges_into_the_older_cluster(topic):
    topics = Topics(9)
    model = known_model(topics)
    older = model.process(topics.rows(60, [topic])).cluster_id[-1]
    fragment = model.next_cluster_id
    assert give_birth(model, Birth(model.memory.of_cluster(older)[-25:], None), model.rows_seen)
    assert (model.process(topics.rows(1500, [1, 2, topic])).cluster_id[-500:] != fragment).all()
    assert [(gone.id, gone.merged_into) for gone in model.clusters.registry.retired] == [(fragment, older)]


def test_recent_traffic_decides_between_a_young_cluster_and_an_old_one():
    topics = Topics(9)
    topics.factors[:] = 0
    model = known_model(topics)
    model.process(topics.rows(30, [8]))
    line = np.linspace(topics.centres[0], topics.centres[8], 401)[150:251]

    def rows_for_the_young_one(busy):
        twin = copy_of(model)
        twin.process(topics.rows(150, [busy]))
        return sum(copy_of(twin).process(row[None]).cluster_id[0] == 8 for row in line[::4])

    assert rows_for_the_young_one(busy=8) > rows_for_the_young_one(busy=0)


def test_a_topic_hidden_in_a_vague_new_cluster_is_split_off_and_an_episode_is_not():
    topics = Topics(12, 96, 1)
    topics.factors[:], direction = 0, topics.centres[11]
    topics.centres[8] *= 0.6
    topics.centres[9], topics.centres[10] = (topics.centres[8] + step * direction for step in (0.35, 0.7))
    model = known_model(topics)
    model.process(with_guests(topics, 4000, [8], 0.2)[0])
    assert model.clusters.registry.ids.tolist() == list(range(9))
    for guest, new_ids in ((9, 0), (10, 1)):
        twin = copy_of(model)
        twin.process(with_guests(topics, 600, [guest], 0.1)[0])
        assert twin.next_cluster_id == 9 + new_ids


@pytest.mark.parametrize("guests", [[8], [8, 9]])
def test_a_young_cluster_is_bisected_only_if_it_holds_two_topics(guests):
    topics = Topics(10, 96)
    model = known_model(topics, fixed_k=True)
    model.process(np.concatenate([topics.rows(8 // len(guests), [guest]) for guest in guests]))
    model.stream, mixed = replace(model.stream, fixed_k=False), model.memory.where(RECENT)
    model.memory.slots["p_value"][mixed] = 0.5  # so that they pass for a topic
    assert give_birth(model, Birth(mixed, parent=0), model.rows_seen)
    x, topic = topics.draw(80, guests)
    ids = model.process(x).cluster_id
    assert adjusted_rand_score(topic[30:], ids[30:]) > 0.9
    notices = fired(model.process(with_guests(topics, 1500, guests, 0.2)[0]), "new_cluster")
    assert sorted(new for notice in notices for new in announced(notice)) == guests


def log_lines(topics, count):
    """One row of each of so many new topics."""
    return np.concatenate([topics.rows(1, [KNOWN + line]) for line in range(count)])


def test_lines_that_never_vary_get_ids_where_many_such_lines_recur():
    topics = Topics(KNOWN + 12, 192)
    model, lines = known_model(topics), log_lines(topics, 12)
    x = topics.mix(topics.rows(5400, KNOWN), lines.repeat(50, 0))
    twin, result = copy_of(model), model.process(x)
    assert sorted(model.score(lines).cluster_id) == list(range(KNOWN, KNOWN + 12))
    assert not model.score(lines).is_anomaly.any()
    first = twin.process(x[:777]).cluster_id
    np.testing.assert_array_equal(np.r_[first, copy_of(twin).process(x[777:]).cluster_id], result.cluster_id)


def test_posts_that_are_shared_a_few_times_get_no_ids():
    topics = Topics(KNOWN + 12, 192)
    model, posts = known_model(topics), log_lines(topics, 12)
    for post in posts:
        model.process(topics.mix(topics.rows(400, KNOWN), post[None].repeat(10, 0)))
    assert model.n_clusters == KNOWN


def test_recurring_lines_get_ids_though_a_wide_cluster_makes_them_no_outliers():
    topics = Topics(KNOWN, 192, 0.8)
    topics.centres[0] = 0
    wide = 1.6 * topics.rows(1500, [0])
    model = fit(topics.mix(topics.rows(3500, range(1, KNOWN)), wide[:700]), KNOWN)
    p_value = model.score(wide[700:]).p_value
    lines = wide[700:][(p_value > 0.03) & (p_value < 0.09)][:8]
    x = topics.mix(topics.rows(5400, range(1, KNOWN)), lines.repeat(50, 0))
    model.process(x)
    assert len(lines) == 8
    assert (model.score(lines).cluster_id >= KNOWN).all()


def test_a_sudden_topic_does_not_share_the_notice_of_one_that_was_born_long_before():
    topics = Topics(KNOWN + 2)
    model = known_model(topics)
    model.process(topics.mix(topics.rows(500, KNOWN), topics.rows(20, [KNOWN])))
    assert not fired(model.process(topics.rows(4000, KNOWN)))
    x = np.concatenate([topics.rows(50, [KNOWN]), topics.rows(50, [KNOWN + 1]), topics.rows(2000, KNOWN)])
    notices = fired(model.process(x), "new_cluster")
    assert sorted(notice.cluster_ids for notice in notices) == [[KNOWN], [KNOWN + 1]]
    assert notices[0].row == notices[1].row


@pytest.mark.parametrize("others", [0, 12])
def test_a_flood_stays_anomalous_whether_or_not_other_lines_recur(others):
    topics = Topics(KNOWN + 13)
    model, (flood, lines) = known_model(topics), np.split(log_lines(topics, 1 + others), [1])
    model.process(topics.mix(topics.rows(3000, KNOWN), lines.repeat(20, 0)))
    x = topics.mix(topics.rows(5400, KNOWN), flood.repeat(600, 0))
    assert model.process(x).is_anomaly[(x == flood).all(1)][100:].all()
    assert model.score(flood).is_anomaly.all()
    assert others or model.next_cluster_id == KNOWN


def test_a_stream_that_never_stops_bringing_topics_keeps_finding_them_in_flat_memory():
    topics = Topics(KNOWN + 150, 32, 2)
    model, found, sizes = known_model(topics, max_clusters=60), [], []
    for guest in range(KNOWN, KNOWN + 150):
        next_id, (x, topic) = model.next_cluster_id, with_guests(topics, 300, [guest], 0.2)
        found.append((model.process(x).cluster_id[topic == guest] >= next_id).mean() > 0.7)
        sizes.append(model.memory.x.nbytes)
        assert model.n_clusters <= 60
    assert np.mean(found[-75:]) > 0.9
    assert set(range(KNOWN)) <= set(model.cluster_ids)
    assert sizes[-1] == sizes[-40]


def test_a_burst_of_loosely_related_junk_founds_no_cluster():
    topics = Topics(KNOWN + 20_000, 96, 1)
    topics.centres[KNOWN:] += 0.4
    model = known_model(topics)
    result = model.process(with_guests(topics, 3000, range(KNOWN, KNOWN + 20_000), 0.3)[0])
    assert ([alert.kind for alert in result.alerts], model.next_cluster_id) == (["anomaly_burst"], KNOWN)


def test_a_cold_start_on_noise_recovers_when_topics_come_and_a_restart_changes_nothing():
    topics = Topics(12, 48, 1, unit=True)
    model, _ = Model.bootstrap(topics.finish(topics.rng.normal(size=(4096, 48))), FitOptions())
    assert model.n_clusters == 1
    x, topic = topics.draw(9000)
    model.process(x[:3000])
    twin, ids = copy_of(model), model.process(x[3000:]).cluster_id
    assert adjusted_rand_score(topic[-2000:], ids[-2000:]) > 0.95
    restarted = [twin.process(rows).cluster_id for rows in np.split(x[3000:], 6)]
    np.testing.assert_array_equal(np.concatenate(restarted), ids)
