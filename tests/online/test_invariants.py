"""What holds for every kind of stream: neither batches nor restarts change the result."""

from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise, product

import numpy as np
import pytest
from model_helpers import CLASSIC, Topics

from streamgmm.online.model import Model
from streamgmm.options import FitOptions, StreamOptions

COLUMNS = ("cluster_id", "model_version", "is_anomaly", "p_value", "posterior", "log_density")
KNOWN = 4


@dataclass(frozen=True)
class Scenario:
    past: np.ndarray
    x: np.ndarray
    events: set  # that it must bring about, or it would test nothing
    stream: dict = field(default_factory=dict)
    call: dict = field(default_factory=dict)
    cold: bool = False


def scenario(parts, events, features=12, **choices):
    """`parts(topics)` follow a fit on the known topics."""
    topics = Topics(6, features, 12 / features**0.5, unit=features > 32)
    topics.factors *= 0.5
    past = topics.rows(7 if choices.get("cold") else 1200, KNOWN)
    return Scenario(past, np.concatenate(parts(topics)), set(events.split()), **choices)


def repeats(topics):
    return [topics.mix(topics.rows(1200, KNOWN), topics.rows(3, KNOWN).repeat(100, axis=0))]


def new_topic(topics):
    return [topics.rows(300, KNOWN), topics.rows(2200, KNOWN + 1)]


def burst(topics):
    return [
        topics.rows(100, KNOWN),
        topics.mix(topics.rows(400, KNOWN), topics.strays(150)),
        topics.rows(900, KNOWN),
    ]


def stuck(topics):
    flood = topics.mix(topics.rows(200, KNOWN), topics.strays(1).repeat(300, axis=0))
    return [flood, topics.rows(900, KNOWN)]


def unreadable(topics):
    x = topics.rows(1300, KNOWN)
    x[100:500:2] = np.nan
    return [x]


def other_embedder(topics, rows=500):
    rotation = np.linalg.qr(topics.rng.normal(size=(topics.centres.shape[1],) * 2))[0]
    return [topics.rows(rows // 2, KNOWN), topics.rows(rows, KNOWN) @ rotation, topics.rows(2 * rows, KNOWN)]


def surge(topics):
    return [topics.rows(1000, KNOWN, [0.85, 0.05, 0.05, 0.05])]


def drift(topics):
    return [topics.rows(1200, KNOWN) + np.linspace(0, 1, 1200)[:, None]]


def meeting():
    """The second topic moves onto the first."""
    topics, axis = Topics(KNOWN, 16, 5), np.eye(16)[0]
    topics.centres[1], topics.factors[:] = topics.centres[0] + 5 * axis, 0
    past, parts = topics.rows(1200), []
    for gap in np.linspace(5, -1, 30).clip(0):
        topics.centres[1] = topics.centres[0] + gap * axis
        parts.append(topics.rows(60, chances=[0.45, 0.45, 0.05, 0.05]))
    return Scenario(past, np.concatenate(parts), {"merged"}, {"half_life": 100, "max_clusters": KNOWN})


def replacement(topics):
    return [topics.rows(4300, 3), topics.rows(1200, [0, 1, 2, 4])]


def passing_topics(topics):
    """One of a few rows, and then one that lasts, with some of its rows repeated."""
    brief, lasting = topics.rows(8, [5]), topics.rows(150, [4])
    return [
        topics.mix(topics.rows(100, KNOWN), brief),
        topics.mix(topics.rows(700, KNOWN), lasting, lasting[:9]),
    ]


def hidden_topic(gap):
    topics = Topics(KNOWN + 1, 24, 3)
    topics.centres[KNOWN], topics.factors[:] = topics.centres[0] + gap, 0
    return Scenario(topics.rows(1200, KNOWN), topics.rows(900), {"new_cluster", "split"})


def everything(topics):
    return [*other_embedder(topics, 1200), topics.rows(4000, KNOWN + 1)]


SAMPLE = {"learn_share": 0.4}
SCENARIOS = {
    "repeats": scenario(repeats, ""),
    "new topic": scenario(new_topic, "new_cluster"),
    "passing topics": scenario(passing_topics, "new_cluster young"),
    "hidden topic": hidden_topic(0.8),
    "burst": scenario(burst, "anomaly_burst resolved"),
    "burst at another rate": scenario(burst, "anomaly_burst resolved", stream={"false_alarm_rate": 0.02}),
    "burst, not learning": scenario(burst, "anomaly_burst resolved", call={"learn": False}),
    "stuck embedder": scenario(stuck, "anomaly_burst resolved"),
    "unreadable rows": scenario(unreadable, "bad_input resolved"),
    "other embedder": scenario(other_embedder, "embedding_change resolved", 40),
    "surge": scenario(surge, "cluster_surge"),
    "drift": scenario(drift, "", stream={"half_life": 600}),
    "merge": meeting(),
    "at the limit": scenario(
        replacement, "new_cluster dropped", stream={"half_life": 4000, "max_clusters": 4}
    ),
    "sample": scenario(everything, "embedding_change resolved new_cluster", 40, stream=SAMPLE),
    "sample alone": scenario(unreadable, "bad_input", stream=SAMPLE, call={"answer_all": False}),
    "cold start": scenario(unreadable, "bad_input resolved", cold=True),
}
# The others take the classic families through no further code of theirs.
BY_FAMILY = ("new topic", "hidden topic", "other embedder", "drift", "merge", "at the limit", "cold start")
CASES = [*product(SCENARIOS, ["lowrank"]), *product(BY_FAMILY, CLASSIC)]
pytestmark = pytest.mark.parametrize(("name", "family"), CASES)


@dataclass(frozen=True)
class Outcome:
    model: Model
    columns: dict
    errors: dict
    alerts: list


@cache
def first_snapshot(name, family):
    """In float64, where rounding is too small to move a row across a threshold."""
    case = SCENARIOS[name]
    arguments = case.past, FitOptions(KNOWN, family, rank=3, dtype="float64"), StreamOptions(**case.stream)
    return (
        Model.bootstrap(*arguments, device="cpu")[0] if case.cold else Model.fit(*arguments, device="cpu")
    ).snapshot()


def run(name, family, cuts, restarts=(), path=None):
    case, model, results = SCENARIOS[name], Model.restore(first_snapshot(name, family), "cpu"), {}
    for start, stop in pairwise(sorted({0, *cuts, len(case.x)})):
        if start in restarts:
            model.save(path)
            model = Model.load(path, "cpu")
        results[start] = model.process(case.x[start:stop], **case.call)
    return Outcome(
        model,
        {column: np.concatenate([getattr(r, column) for r in results.values()]) for column in COLUMNS},
        {start + at: cause for start, result in results.items() for at, cause in result.errors.items()},
        [replace(alert, time="") for result in results.values() for alert in result.alerts],
    )


@cache
def in_one_batch(name, family):
    return run(name, family, [])


def cuts_of(name, family):
    """The rows at which an alert is about to be raised or just has been, and random ones."""
    whole, rows = in_one_batch(name, family), len(SCENARIOS[name].x)
    alerts = [alert.row - (whole.model.rows_seen - rows) for alert in whole.alerts]
    batch_rows = 40 if family == "lowrank" else 160
    at_random = np.random.default_rng(0).integers(rows, size=rows // batch_rows).tolist()
    return [*alerts, *(row - 1 for row in alerts)], at_random


@cache
def in_small_batches(name, family):
    at_alerts, at_random = cuts_of(name, family)
    return run(name, family, at_alerts + at_random)


def assert_same(ours, theirs, tolerance):
    assert (ours.alerts, ours.errors) == (theirs.alerts, theirs.errors)
    for column in COLUMNS:
        np.testing.assert_allclose(ours.columns[column], theirs.columns[column], rtol=0, atol=tolerance)
    for part in ("live", "young", "retired", "next_id"):
        assert getattr(ours.model.clusters.registry, part) == getattr(theirs.model.clusters.registry, part)


def test_the_scenario_takes_its_course_and_every_id_is_accounted_for(name, family):
    whole = in_one_batch(name, family)
    registry = whole.model.clusters.registry
    events = {alert.kind if alert.state == "firing" else alert.state for alert in whole.alerts}
    events |= {"dropped" if gone.merged_into is None else "merged" for gone in registry.retired}
    events |= {"young" for _ in registry.young}
    events |= {"split" for cluster in registry.live if cluster.split_from is not None}
    assert SCENARIOS[name].events <= events
    ids = sorted(cluster.id for cluster in (*registry.live, *registry.young, *registry.retired))
    assert ids == list(range(registry.next_id))
    assert set(whole.columns["cluster_id"].tolist()) <= {-1, *ids}


def test_batches_of_any_size_give_the_same_result(name, family):
    assert_same(in_small_batches(name, family), in_one_batch(name, family), 1e-5)


def test_a_save_and_load_at_any_row_changes_no_bit(name, family, tmp_path):
    at_alerts, at_random = cuts_of(name, family)
    restarted = run(name, family, at_alerts + at_random, at_alerts + at_random[:4], tmp_path / "model")
    assert_same(restarted, in_small_batches(name, family), 0)
