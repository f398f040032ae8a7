"""The numbers behind a report, against the model's own records and the planted truth."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from report_helpers import CENTRES, WIDTH, WORDS, messages
from sklearn.exceptions import NotFittedError

from streamgmm import InputError, StreamingGMM
from streamgmm.keywords import keywords
from streamgmm.online.discovery.settings import DISCOVERY
from streamgmm.online.model import Model
from streamgmm.options import FitOptions
from streamgmm.pipeline.batch import Batch
from streamgmm.report.contents import Contents
from streamgmm.report.reservoir import STRANGEST_ROWS
from streamgmm.report.survey import Survey


@pytest.fixture
def model():
    x, texts, _ = messages(4000)
    return Model.fit(x, FitOptions(n_components=4), texts=texts)


def profiles(survey):
    return Contents(survey).clusters


def by_word(survey):
    return {profile.keywords[0]: profile for profile in profiles(survey)}


def test_counts_and_strangest_rows_are_those_of_the_records(model):
    x, _, _ = messages(30_000, seed=1)
    x[::100] += np.random.default_rng(0).normal(size=(300, WIDTH))
    x[[5, 9000]] = np.nan
    survey, result = Survey.of(model, x), model.score(x)
    ordinary = result.cluster_id[(result.cluster_id >= 0) & ~result.is_anomaly]
    assert survey.counts.tolist() == np.bincount(ordinary).tolist()
    assert (survey.rows, survey.bad_rows, survey.anomalies) == (29_998, 2, result.is_anomaly.sum())
    facts = survey.sample.facts
    strangest = facts["id"][np.argsort(-facts["score"])[:STRANGEST_ROWS]]
    assert strangest.tolist() == np.argsort(-result.anomaly_score)[:STRANGEST_ROWS].tolist()
    assert len(facts) < DISCOVERY.past_rows


def test_the_sample_does_not_depend_on_batches_or_order(model):
    x, _, _ = messages(12_000, seed=1)
    whole, pieces = Survey.of(model, x), Survey(model)
    for start in range(11_300, -700, -700):
        rows = range(max(start, 0), start + 700)
        pieces.write(Batch(x[rows], rows), model.score(x[rows]))
    assert sorted(pieces.sample.facts["id"]) == sorted(whole.sample.facts["id"])


def test_a_repeated_row_is_counted_each_time_and_shown_once(model):
    survey = Survey.of(model, np.vstack([np.full((5000, WIDTH), 30), messages(1000, seed=1)[0]]))
    assert survey.anomalies >= 5000
    assert (survey.sample.facts["id"] < 5000).sum() == 1


def test_the_latest_rows_of_a_stream_keep_the_verdicts_of_their_records(model):
    x, _, _ = messages(9000, seed=1)
    x[4500::3] += 3 * np.random.default_rng(0).normal(size=(1500, WIDTH))  # more than the model can keep
    flagged = model.process(x).p_value <= 0.01
    survey = Survey.of(model)
    assert survey.basis == "stream"
    assert survey.anomalies == flagged[-survey.rows :].sum()
    assert Contents(survey).has_too_many_anomalies


def test_only_shares_that_moved_have_a_trend(model):
    found = by_word(Survey.of(model, messages(4000, (2, 1, 0, 1), seed=1)[0]))
    assert found["parcel"].trend.ratio == pytest.approx(2, rel=0.1)
    assert found["password"].trend.ratio == 0
    assert found["refund"].trend.ratio is found["invoice"].trend.ratio is None


@pytest.mark.parametrize("rows", [1, 10, 100, 5000])
def test_chance_makes_no_trend(model, rows):
    for seed in range(1, 4):
        assert {p.trend.ratio for p in profiles(Survey.of(model, messages(rows, seed=seed)[0]))} == {None}


@pytest.mark.parametrize("start", [Model.fit, lambda *arguments: Model.bootstrap(*arguments)[0]])
def test_the_usual_repeats_make_no_trend(start):
    past, today = (
        np.vstack([messages(4000, seed=seed)[0], np.tile(CENTRES[0], (2000, 1))]) for seed in (0, 1)
    )
    survey = Survey.of(start(past, FitOptions(n_components=4)), today)
    assert {profile.trend.ratio for profile in profiles(survey)} == {None}


def test_an_estimator_is_surveyed_as_it_would_score():
    frame = pd.DataFrame(messages(1000)[0]).add_prefix("x")
    gmm = StreamingGMM(4).fit(frame[:500]).set_params(false_alarm_rate=0.2)
    assert Survey.of(gmm, frame.convert_dtypes()).anomalies == gmm.evaluate(frame).is_anomaly.sum()
    with pytest.raises(InputError, match="same order"):
        Survey.of(gmm, frame.iloc[:, ::-1])


def test_rows_may_come_in_batches_and_texts_from_arrow(model):
    x, texts, _ = messages(300, seed=1)
    facts = Survey.of(model, iter(np.split(x, 3)), texts=pa.array(texts), segments="north").sample.facts
    assert facts["text"].tolist() == [texts[row] for row in facts["id"]]
    assert len(facts) == 300


def test_a_new_topic_is_new_and_named(model):
    model.process(messages(6000, seed=2)[0])
    x, texts, _ = messages(5000, (2, 2, 2, 2, 1), seed=1)
    model.process(x, texts=texts)
    survey = Survey.of(model)
    found, facts = by_word(survey), survey.sample.facts
    assert facts["flagged"][facts["cluster"] == 4].mean() < 0.04  # its first rows are anomalies no longer
    assert [word for word, profile in found.items() if profile.is_new] == ["coupon"]
    assert found["coupon"].trend.share == pytest.approx(1 / 9, rel=0.2)


def test_typical_examples_are_central_and_edge_examples_are_not(model):
    x, texts, topics = messages(2000, seed=1)
    distance = np.linalg.norm(x - CENTRES[topics], axis=1)
    for word, profile in by_word(Survey.of(model, x, texts=texts)).items():
        typical, edge = ([int(row.id) for row in group] for group in (profile.typical, profile.borderline))
        assert {WORDS[topic] for topic in topics[typical + edge]} == {word}
        assert distance[typical].max() < np.quantile(distance, 0.1)
        assert distance[edge].min() > np.quantile(distance, 0.9)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["my top up failed", "can I top up", "my card is lost", "I lost my card"], ["top", "card"]),
        (["где посылка", "моя посылка", "где возврат", "мой возврат"], ["посылка", "возврат"]),
        (["मेरा पार्सल", "पार्सल कहाँ", "मेरा रिफंड", "रिफंड कहाँ"], ["पार्सल", "रिफंड"]),
        (["1", "?", "2 3", "!"], [None, None]),
    ],
)
def test_keywords(texts, expected):
    assert [next(iter(words), None) for words in keywords(texts, np.array([0, 0, 1, 1]), 2)] == expected


def test_mistakes_are_named(model):
    with pytest.raises(NotFittedError):
        Survey.of(StreamingGMM())
    with pytest.raises(InputError, match="has 24 dimensions"):
        Survey.of(model, np.zeros((5, 3)))
    with pytest.raises(InputError, match="2 texts for 5 rows"):
        Survey.of(model, messages(5)[0], texts=["a", "b"])
