"""Traffic that comes as the chunks of documents, each of which is seen once."""

import numpy as np
import pytest
import torch
from model_helpers import Topics, fired, fit
from sklearn.metrics import adjusted_rand_score

from streamgmm.mixture import fit as fitting
from streamgmm.mixture.comparison import compare, plan
from streamgmm.mixture.neighbours import comes_in_groups, neighbour_groups
from streamgmm.mixture.runs import comes_in_runs
from streamgmm.online.model import Model
from streamgmm.options import FitOptions


def chunks(topics, lengths, among=None):
    """A document is a row of its topic, and its chunks lie close around that."""
    documents = np.repeat(topics.rows(len(lengths), among), lengths, axis=0)
    return documents + 0.7 * topics.rng.normal(size=documents.shape).astype(np.float32)


def documents(topics, rows, among=None):
    return chunks(topics, topics.rng.geometric(1 / 6, rows), among)[:rows]


def in_runs(x):
    return comes_in_runs(len(x), torch.from_numpy(x).__getitem__)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("features", [2, 96])
def test_only_short_runs_of_distinct_rows_count(features, seed):
    topics = Topics(40, features, seed=seed)
    x, topic = topics.draw(1200)
    assert in_runs(documents(topics, 1200))
    assert not in_runs(x)
    assert not in_runs(x[np.argsort(topic)])
    assert not in_runs(x[np.argsort(x[:, 0])])
    assert not in_runs(np.repeat(x, 4, axis=0))


@pytest.mark.parametrize("sample_rows", [32_768, 3000], ids=["all rows sampled", "some sampled"])
def test_a_fit_is_calibrated_for_documents_that_it_has_not_seen(sample_rows, monkeypatch):
    monkeypatch.setattr(fitting, "_SAMPLE_ROWS", sample_rows)
    topics = Topics(12, 96)
    model = fit(documents(topics, 8000), 12)
    assert 0.002 < model.score(documents(topics, 30_000)).is_anomaly.mean() < 0.03


@pytest.mark.parametrize("sample_rows", [32_768, 4000], ids=["all rows sampled", "some sampled"])
def test_a_fit_on_shuffled_chunks_is_calibrated_too(sample_rows, monkeypatch):
    monkeypatch.setattr(fitting, "_SAMPLE_ROWS", sample_rows)
    topics = Topics(12, 96)
    model = fit(topics.mix(documents(topics, 5000)), "auto")
    result = model.process(documents(topics, 8000))
    assert model.n_clusters <= 24  # of some 800 documents
    assert 0.002 < result.is_anomaly.mean() < 0.03
    assert not fired(result, "anomaly_burst")


def test_independent_rows_are_not_taken_for_shuffled_chunks():
    assert not comes_in_groups(torch.from_numpy(Topics(40, 96).rows(4000)))


@pytest.mark.parametrize("separation", [1.5, 100], ids=["loose topics", "topics too tight for rounding"])
def test_shuffled_chunks_are_grouped_by_document(separation):
    topics = Topics(12, 128, separation)
    order = topics.rng.permutation(6000)
    x, document = chunks(topics, [12] * 500)[order], order // 12
    assert adjusted_rand_score(document, neighbour_groups(torch.from_numpy(x))) > 0.95


def test_many_small_topics_are_not_held_out_like_documents(monkeypatch):
    topics, others = Topics(130, 96, 1), Topics(130, 96, 1, seed=1).rows(300)
    x = topics.rows(3000)
    model = fit(x, 130)
    assert 0.002 < model.score(topics.rows(5000)).is_anomaly.mean() < 0.03
    monkeypatch.setattr("streamgmm.mixture.sample.comes_in_groups", lambda x: False)
    assert model.score(others).is_anomaly.mean() > fit(x, 130).score(others).is_anomaly.mean() - 0.05


def test_a_cold_start_does_not_take_documents_for_clusters():
    topics = Topics(12, 96)
    model, _ = Model.bootstrap(documents(topics, 4096), FitOptions())
    assert 6 <= model.n_clusters <= 24  # of some 700 documents
    assert not fired(model.process(documents(topics, 8000)), "anomaly_burst")


def test_held_out_likelihood_is_of_unseen_documents():
    x, plans = documents(Topics(6, 96), 3000), plan(FitOptions(), [6, 150], ["diag"])
    assert compare(x, plans, torch.device("cpu"), lambda *_: None).winners["held-out"].n_components == 6


def test_a_long_document_is_no_news_but_a_recurring_subject_is():
    topics = Topics(41, 96)
    model = fit(documents(topics, 20_000, among=40), 40, stream={"false_alarm_rate": 1e-4})
    parts = [(documents(topics, 3000, among=40), chunks(topics, [100], among=40)) for _ in range(5)]
    result = model.process(np.concatenate([part for pair in parts for part in pair]))
    assert not fired(result, "new_cluster")
    assert not fired(result, "cluster_surge")
    model.process(documents(topics, 12_000, among=[*range(40), 40, 40, 40]))
    assert (model.score(documents(topics, 200, among=[40])).cluster_id >= 40).all()
