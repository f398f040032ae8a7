"""Which rows update which part of the model."""

from itertools import product

import numpy as np
import pytest
from model_helpers import Topics, copy_of, fit

from streamgmm.online.admission import Flags, admit, all_flags
from streamgmm.online.block import Block

CALM, INCIDENT = True, False
TABLE = [
    ("fresh", CALM, "traffic cluster level baseline memory"),
    ("fresh", INCIDENT, "traffic cluster memory"),
    # A repeat or a bad row counts for nothing.
    ("", CALM, ""),
    ("newborn", INCIDENT, ""),
    # The tail of the normal rows must be in the baseline, or the threshold would creep inward.
    ("fresh outlier", CALM, "level baseline memory"),
    ("fresh outlier suspect", CALM, "baseline memory"),
    ("fresh outlier suspect surplus", CALM, "memory"),
    ("fresh outlier", INCIDENT, "memory"),
    ("fresh outlier extreme", CALM, "memory"),
    ("fresh outlier odd_norm", CALM, ""),
    ("fresh in_flurry", CALM, "traffic cluster memory"),
    ("fresh outlier in_flurry", CALM, "memory"),
    ("fresh disputed", CALM, "traffic level baseline memory"),
    ("fresh in_spell", CALM, "traffic cluster memory"),
    ("fresh near_outliers", CALM, "traffic cluster level baseline memory"),
    ("fresh near_outliers", INCIDENT, "traffic memory"),
    # A segment's trouble is an incident for its own rows.
    ("fresh troubled", CALM, "traffic cluster memory"),
    ("fresh troubled near_outliers", CALM, "traffic memory"),
    ("fresh foreign", CALM, "memory"),
    ("fresh foreign", INCIDENT, "memory"),
    # A newborn finds its shape whatever goes on around it, but never moves the baseline in an incident.
    ("fresh newborn foreign in_flurry", CALM, "traffic cluster level baseline memory"),
    ("fresh newborn in_spell", CALM, "traffic cluster level memory"),
    ("fresh newborn near_outliers foreign", INCIDENT, "traffic cluster level memory"),
    ("fresh newborn outlier", INCIDENT, "level memory"),
    ("fresh newborn outlier extreme", INCIDENT, "memory"),
]


@pytest.mark.parametrize(("flags", "calm", "updates"), TABLE)
def test_what_a_row_updates(flags, calm, updates):
    admitted = admit(Flags(*(np.array([name in flags.split()]) for name in Flags._fields)), calm)
    assert [part for part, mask in admitted._asdict().items() if mask[0]] == updates.split()


def test_no_combination_lets_a_repeat_count_an_outlier_bend_a_cluster_or_an_incident_move_the_baseline():
    rows = Flags(*np.array(list(product([False, True], repeat=len(Flags._fields)))).T)
    calm, incident = admit(rows, CALM), admit(rows, INCIDENT)
    assert not np.array(calm)[:, ~rows.fresh].any()
    assert not calm.cluster[rows.outlier].any()
    assert not incident.baseline.any()
    assert (np.array(incident) <= np.array(calm)).all()


def test_with_too_many_outliers_no_level_is_learned_from_a_clusters_other_rows_alone():
    topics = Topics(4, 16, 3)
    model = fit(topics.rows(20_000), 4, stream={"max_junk": 0.2})
    others = topics.rows(3000)
    model.process(topics.mix(topics.rows(900), others[model.score(others).is_anomaly]))
    rows = Block.join(model.pending)
    flags, cluster = all_flags(model, rows), rows.meta["cluster"]
    has_outlier = np.isin(cluster, cluster[flags.outlier])
    assert flags.surplus.any()
    assert (has_outlier & ~flags.outlier).sum() > 500
    assert not admit(flags, CALM).level[has_outlier].any()


@pytest.mark.parametrize("rate", [1e-5, 0.3])
def test_the_false_alarm_rate_sets_what_is_flagged_and_not_what_is_learned(rate):
    topics = Topics(5, 16, 3)
    model = fit(topics.rows(2000, among=4), 4)
    twin, strays = copy_of(model, false_alarm_rate=rate), topics.strays(200)
    x = np.concatenate([topics.rows(1000, 4), topics.mix(topics.rows(1500, 4), strays), topics.rows(3000)])
    usual, other = model.process(x), twin.process(x)
    assert model.n_clusters == 5
    for column in ("cluster_id", "p_value", "log_density", "model_version"):
        np.testing.assert_allclose(getattr(other, column), getattr(usual, column), atol=1e-3)
    np.testing.assert_array_equal(other.is_anomaly, other.p_value <= rate)
    assert (other.is_anomaly != usual.is_anomaly).any()
