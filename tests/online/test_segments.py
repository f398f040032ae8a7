"""Each segment has its own tests, and a fault is one page whomever it hits."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from model_helpers import Topics, copy_of, fit

from streamgmm.fields import Fields
from streamgmm.online.detectors.segments import POOLED, Segments
from streamgmm.online.detectors.settings import DETECTION
from streamgmm.online.incidents import accept
from streamgmm.online.model import Model
from streamgmm.options import FitOptions

ROWS = 7000
OUTAGE = (np.arange(ROWS) >= 2000) & (np.arange(ROWS) < 4500)


@cache
def first_model():
    return fit(Topics(16, 48, 1, unit=True).rows(5000), 16, "spherical", dtype="float64")


class Stream:
    def __init__(self, seed=1, shares=(0.03, 0.37, 0.6)):
        self.topics, self.model = Topics(16, 48, 1, unit=True), copy_of(first_model())
        self.rng = self.topics.rng = np.random.default_rng(seed)
        names = ["small", "bank", "shop"] if len(shares) == 3 else list(map(str, range(len(shares))))
        self.x, self.tenant = self.topics.rows(ROWS), self.rng.choice(names, ROWS, p=shares)
        self.boilerplate = self.x[0].copy()

    def spoil(self, rows, share=1.0, fault="strays", strength=0.4):
        rows = rows & (self.rng.random(ROWS) < share)
        self.x[rows] = {
            "strays": self.topics.strays(rows.sum()),
            "repeated_vector": self.topics.strays(1),
            "unreadable": np.nan,
            "shift": self.topics.finish(self.x[rows] + strength * self.boilerplate),
        }[fault]

    def incidents(self, rows=slice(None)):
        result = self.model.process(self.x[rows], fields=Fields(segments=self.tenant[rows].tolist()))
        return [alert for alert in result.alerts if alert.cause]


def story(alerts):
    return [(alert.cause, alert.segment, alert.state) for alert in alerts]


def pages_once(cause, segment):
    return [(cause, segment, "firing"), (cause, segment, "resolved")]


@pytest.mark.parametrize("fault", ["strays", "repeated_vector", "unreadable"])
def test_a_small_tenants_outage_pages_within_25_of_its_rows(fault):
    stream = Stream()
    stream.spoil(broken := OUTAGE & (stream.tenant == "small"), fault=fault)
    alerts = stream.incidents()
    assert story(alerts) == pages_once(fault, "small")
    assert broken[: alerts[0].row].sum() <= 25
    assert "small" not in alerts[0].key + alerts[0].summary


@pytest.mark.parametrize(("fault", "share"), [("strays", 0.06), ("strays", 1), ("shift", 1)])
def test_a_large_tenants_outage_is_its_own_and_the_others_go_on_learning(fault, share):
    stream = Stream()
    stream.spoil(OUTAGE & (stream.tenant == "shop"), share, fault)
    alerts, version = stream.incidents(slice(2600)), stream.model.version
    alerts += stream.incidents(slice(2600, 4500))
    assert stream.model.version > version
    assert story(alerts + stream.incidents(slice(4500, None))) == pages_once(fault, "shop")
    assert stream.model.score(stream.topics.rows(3000)).is_anomaly.mean() < 0.02


@pytest.mark.parametrize("shares", [(0.03, 0.37, 0.6), (0.02,) * 50], ids=["3 tenants", "50 tenants"])
@pytest.mark.parametrize(
    ("fault", "share"),
    [("strays", 0.1), ("strays", 1), ("repeated_vector", 0.3), ("unreadable", 0.5), ("shift", 1)],
)
def test_a_fault_of_all_is_one_page(fault, share, shares):
    stream = Stream(shares=shares)
    stream.spoil(OUTAGE, share, fault)
    assert story(stream.incidents()) == pages_once(fault, None)


def test_a_fault_of_all_from_the_first_row_is_not_taken_for_their_habit():
    stream = Stream()
    stream.spoil(np.arange(ROWS) < 3000, 0.2)
    assert story(stream.incidents()) == pages_once("strays", None)


def test_a_tenants_outage_pages_even_during_a_trickle_of_all():
    stream = Stream()
    stream.spoil(np.arange(ROWS) > 500, 0.05)
    stream.spoil(OUTAGE & (stream.tenant == "small"))
    assert story(stream.incidents()) == [("strays", None, "firing"), *pages_once("strays", "small")]


@pytest.mark.parametrize("tenant", ["small", "bank"])
def test_a_tenant_that_always_fits_worse_pages_only_for_an_outage(tenant):
    stream = Stream()
    stream.spoil(stream.tenant == tenant, 0.2)
    stream.spoil((np.arange(ROWS) >= 5000) & (stream.tenant == tenant))
    alerts = stream.incidents()
    assert story(alerts) == [("strays", tenant, "firing")]
    assert alerts[0].row > 5000


def test_a_tenant_that_has_always_lain_to_one_side_is_no_shift():
    stream = Stream()
    stream.spoil(stream.tenant == "bank", fault="shift", strength=0.2)
    stream.spoil(OUTAGE & (stream.tenant == "bank"), fault="shift", strength=0.15)
    assert not any(alert.cause == "shift" for alert in stream.incidents())


@pytest.mark.parametrize("first_row", [20, 40, 60])
def test_a_new_small_tenants_deploy_pages_even_within_its_first_step(first_row):
    stream = Stream(shares=(0.035, 0.365, 0.6))
    is_small = stream.tenant == "small"
    stream.spoil(is_small & (is_small.cumsum() > first_row), fault="shift", strength=0.3)
    assert story(stream.incidents()) == [("shift", "small", "firing")]


@pytest.mark.parametrize("first_row", [10, 25])
def test_a_known_small_tenants_deploy_counts_from_the_step_in_which_it_began(first_row):
    stream = Stream()
    fields = Fields(segments=stream.tenant[:1000].tolist())
    stream.model = Model.fit(stream.x[:1000], FitOptions(16, "spherical"), fields=fields)
    is_small = (stream.tenant == "small") & (np.arange(ROWS) >= 1000)
    stream.spoil(is_small & (is_small.cumsum() > first_row), fault="shift")
    (alert,) = stream.incidents(slice(1000, None))
    assert (alert.cause, alert.segment, is_small[: 1000 + alert.row].sum()) == ("shift", "small", 128)


def test_a_fit_tells_what_is_usual_so_that_an_outage_from_the_first_row_pages_at_once():
    stream = Stream()
    fields = Fields(segments=stream.tenant[:3000].tolist())
    stream.model = Model.fit(stream.x[:3000], FitOptions(16, "spherical"), fields=fields)
    stream.spoil(stream.tenant == "small")
    (alert,) = stream.incidents(slice(3000, None))
    assert (stream.tenant[3000 : 3000 + alert.row] == alert.segment).sum() <= 15


@pytest.mark.parametrize("fault", ["strays", "shift"])
def test_a_tenants_accepted_change_pages_no_more(fault):
    stream = Stream()
    stream.spoil(
        (np.arange(ROWS) >= 2000) & (stream.tenant == "bank"), 0.7 if fault == "strays" else 1, fault
    )
    assert story(stream.incidents(slice(3000)) + accept(stream.model)) == pages_once(fault, "bank")
    assert not stream.incidents(slice(3000, None))


def test_segments_beyond_the_limit_are_pooled_and_their_outage_still_pages():
    stream = Stream()
    stream.tenant = np.where(stream.tenant == "small", np.arange(ROWS).astype(str), stream.tenant)
    stream.tenant[:300] = [f"early {i}" for i in range(300)]
    stream.tenant[[0, 1]] = "bank", "shop"
    stream.spoil(OUTAGE & ~np.isin(stream.tenant, ["bank", "shop"]))
    assert story(stream.incidents()) == pages_once("strays", POOLED)
    assert len(stream.model.detectors.segments.names) == DETECTION.max_segments + 2


def test_a_long_silent_segment_gives_its_place_to_a_pooled_one():
    segments = Segments()
    first = segments.positions(list(map(str, range(DETECTION.max_segments + 1))))
    segments.make_room(2)
    segments.table["last_seen"][first[1:]] = 10
    assert segments.positions(["late"])[0] == first[-1]
    segments.drop_silent(DETECTION.segment_patience + 5)
    assert segments.positions(["late", "later", "1", None]) == [first[0], first[-1], first[1], 0]


def test_healthy_traffic_of_many_uneven_segments_pages_nobody():
    topics, sizes = Topics(4, 4, 6), 1 / np.arange(1, 301)
    model, names = fit(topics.rows(5000), 4), topics.rng.choice(300, 150_000, p=sizes / sizes.sum())
    result = model.process(topics.rows(len(names)), fields=Fields(segments=names.astype(str).tolist()))
    assert not any(alert.cause for alert in result.alerts)


def test_neither_batches_nor_restarts_change_an_alert(tmp_path):
    stream, row = Stream(), np.arange(ROWS)
    stream.spoil((row > 1000) & (row < 1800) & (stream.tenant == "small"))
    stream.spoil((row > 2500) & (row < 3300) & (stream.tenant == "bank"), fault="shift")
    stream.spoil((row > 4000) & (row < 4500), fault="shift")
    stream.spoil((row > 5200) & (row < 5800), 0.3, "repeated_vector")
    fields = Fields(row * 60.0, stream.tenant.tolist(), {"user": row.tolist()})
    texts = np.array([f"word{i % 7} and word{i % 11}" for i in row], object)

    def run(cuts):
        model, alerts = copy_of(first_model()), []
        for number, rows in enumerate(slice(*ends) for ends in pairwise(sorted({0, *cuts, ROWS}))):
            alerts += model.process(stream.x[rows], texts=texts[rows], fields=fields.take(rows)).alerts
            if number % 8 == 7:
                model.save(tmp_path / "model")
                model = Model.load(tmp_path / "model")
        return [replace(alert, time="") for alert in alerts]

    whole = run([])
    assert sum(bool(alert.cause) for alert in whole) == 8
    assert run([*stream.rng.integers(ROWS, size=100), *(alert.row - 1 for alert in whole)]) == whole
