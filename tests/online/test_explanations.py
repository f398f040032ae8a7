"""What an alert says, where the users' text may be, and muted clusters."""

import json
import math
from datetime import date
from functools import cache

import numpy as np
import pytest
from model_helpers import Topics, copy_of, fired

from streamgmm.fields import Fields
from streamgmm.limits import MAX_TEXT_CHARS
from streamgmm.online import storage
from streamgmm.online.detectors.segments import FOLLOWED, SUMS
from streamgmm.online.incidents import forget_rows
from streamgmm.online.model import Model
from streamgmm.options import FitOptions

WORDS, START = ["refund", "parcel", "password", "invoice", "volcano", "gibberish"], 1_800_000_000


@cache
def first_model():
    x, topic = Topics(5, 16, 3).draw(2000, 4)
    return Model.fit(x, FitOptions(4), texts=[f"please {WORDS[k]}" for k in topic])


class Stream:
    """The last kind of row is a stray."""

    def __init__(self, chances, rows=2000):
        self.topics, self.model = Topics(5, 16, 3), copy_of(first_model())
        self.topics.rng = np.random.default_rng(1)
        self.kind = self.topics.rng.choice(6, rows, p=np.divide(chances, sum(chances)))
        kinds = [*(self.topics.rows(rows, [k]) for k in range(5)), self.topics.strays(rows)]
        self.x = np.stack(kinds)[self.kind, np.arange(rows)]

    def id_of(self, topic):
        return int(self.model.score(self.topics.rows(1, [topic])).cluster_id[0])

    def alerts(self, kept=None, segments=None):
        row = np.arange(len(self.x))
        fields = Fields(START + row * 60.0, segments, kept or {"user": [f"user-{i}" for i in row]})
        texts = [f"please {WORDS[k]}" for k in self.kind]
        return self.model.process(self.x, ids=[f"m-{i}" for i in row], texts=texts, fields=fields)


BURST, NEW_TOPIC, SURGE = [1, 1, 1, 1, 0, 1], [1, 1, 1, 1, 1, 0], [12, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(("chances", "kind"), [(BURST, 5), (NEW_TOPIC, 4), (SURGE, 0)])
def test_an_alert_has_the_time_keywords_and_samples_of_its_own_rows(chances, kind):
    stream = Stream(chances)
    (alert,) = stream.alerts().alerts
    assert np.datetime64(alert.event_time.rstrip("Z")) == np.datetime64(START + (alert.row - 1) * 60, "s")
    assert (alert.keywords[0], len(alert.samples)) == (WORDS[kind], 5)
    for sample in alert.samples:
        row = int(sample["id"][2:])
        assert sample == {"id": f"m-{row}", "text": f"please {WORDS[kind]}", "user": f"user-{row}"}
    assert WORDS[kind] not in alert.summary
    assert set(alert.cluster_ids) <= set(stream.model.cluster_ids.tolist())


def test_an_alert_names_its_cluster():
    stream = Stream(SURGE)
    stream.model.clusters.registry = stream.model.clusters.registry.with_names({stream.id_of(0): "Refunds"})
    (alert,) = stream.alerts().alerts
    assert (alert.cluster_name, alert.cluster_ids) == ("Refunds", [stream.id_of(0)])


def test_kept_fields_of_any_type_and_size_make_samples_that_json_can_hold():
    stream = Stream(BURST, 300)
    values = {"long": "x" * 5000, "nan": math.nan, "day": date(2027, 1, 2), "n": np.int64(3), "list": [1, {}]}
    (alert,) = stream.alerts({name: [value] * 300 for name, value in values.items()}).alerts
    wanted = values | {"long": "x" * MAX_TEXT_CHARS, "nan": None, "day": "2027-01-02"}
    assert json.loads(json.dumps(alert.samples[0], allow_nan=False)).items() >= wanted.items()


def stored(snapshot, path):
    storage.write(path, snapshot)
    return repr(vars(storage.read(path)))


def test_a_public_snapshot_has_the_incident_and_nothing_of_the_users(tmp_path):
    stream = Stream(BURST, 500)
    stream.alerts(segments=["acme", "initech"] * 250)
    private, public = (stored(stream.model.snapshot(private=way), tmp_path / "m") for way in (True, False))
    for theirs in ("m-4", "gibberish", "user-4", "acme"):
        assert (theirs in private, theirs in public) == (True, False)
    assert Model.load(tmp_path / "m").open_incidents[0].cause == "strays"


def test_forgotten_rows_leave_the_detectors_and_the_alerts():
    stream = Stream(BURST, 500)
    stream.alerts()
    strays, detectors = np.flatnonzero(stream.kind == 5), stream.model.detectors
    forget_rows(stream.model, {f"m-{row}" for row in strays})
    for rows in (detectors.window, detectors.hits):
        assert not any("gibberish" in text for text in rows.texts if text)
        assert not {f"user-{row}" for row in strays} & {json.loads(str(k))["user"] for k in rows.kept if k}
        assert np.count_nonzero(rows.x.any(1)) == np.count_nonzero(rows.ids)
    assert not detectors.segments.vectors[[SUMS, FOLLOWED]].any()
    assert "gibberish" not in repr(stream.model.alerts + stream.model.open_incidents)
    assert fired(stream.model.process(stream.topics.rows(1000, 4)), state="resolved")


@pytest.mark.parametrize("trouble", ["surge", "strays", "copies"])
def test_a_muted_cluster_raises_nothing_and_its_records_stay(trouble):
    streams = [
        Stream(SURGE if trouble == "surge" else [1, 1, 1, 1, 0, 0], 600 + 1400 * (trouble == "surge"))
        for _ in "ab"
    ]
    for stream in streams if trouble != "surge" else ():
        spread = stream.topics.rng.normal(size=(150 if trouble == "strays" else 1, 16))
        stream.x[::4] = stream.topics.centres[0] + 3 * spread
    registry = streams[1].model.clusters.registry
    streams[1].model.clusters.registry = registry.with_mute(streams[1].id_of(0), math.inf)
    loud, muted = (stream.alerts() for stream in streams)
    assert (len(loud.alerts), muted.alerts) == (1, [])
    np.testing.assert_array_equal(loud.is_anomaly[:200], muted.is_anomaly[:200])
