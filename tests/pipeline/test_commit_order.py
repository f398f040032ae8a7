"""Whatever step a crash hits, each row is learned once, and nothing leaves that a restart could deny."""

import itertools
import math
import threading
from contextlib import closing, nullcontext

import numpy as np
import pytest
from stream_helpers import (
    ArraySource,
    ListSink,
    consume,
    consuming,
    describe,
    draw,
    eventful_stream,
    wait_for,
)

from streamgmm.online import storage
from streamgmm.pipeline import committer
from streamgmm.pipeline.checkpoint import Checkpoint, Unsent
from streamgmm.pipeline.intake import Intake
from streamgmm.pipeline.state import CHECKPOINT
from streamgmm.results import Alert

OPTIONS = {"batch_size": 250, "checkpoint_every": 1000}


class CrashError(Exception):
    pass


class LiveSource(ArraySource):
    """As a topic, it does not promise a restart the same rows."""

    is_repeatable = False


class ServiceSink(ListSink):
    """Passes for a webhook, so alerts wait for their checkpoint."""

    def drain(self):
        pass

    def revise(self, change):
        pass


def crash_at(patch, owner, name, call, after):
    """Make one call of `owner.name` fail, before or after it has done its work."""
    real, calls = getattr(owner, name), itertools.count()

    def faulty(*arguments, **options):
        hit = next(calls) == call
        if hit and not after:
            raise CrashError
        value = real(*arguments, **options)
        if hit:
            raise CrashError
        return value

    patch.setattr(owner, name, faulty)


def outcome(sink):
    return sink.records, [(alert.key, alert.state, alert.row, alert.examples) for alert in sink.alerts]


@pytest.fixture(scope="module")
def calm(known_model, tmp_path_factory):
    sink = ListSink()
    consume(
        ArraySource(eventful_stream()), sink, model=known_model, state=tmp_path_factory.mktemp("s"), **OPTIONS
    )
    assert "new_cluster" in {alert.kind for alert in sink.alerts}
    return outcome(sink)


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (ListSink, "write", 2),
        (ListSink, "snapshot", 1),
        (storage, "write", 1),
        (ArraySource, "acknowledge", 1),
    ],
)
def test_repeated_crashes_change_nothing(tmp_path, known_model, calm, monkeypatch, owner, name, call, after):
    sink, crashes = ServiceSink(), 0
    while True:
        with monkeypatch.context() as patch:
            crash_at(patch, owner, name, call + crashes, after)
            try:
                consume(ArraySource(eventful_stream()), sink, model=known_model, state=tmp_path, **OPTIONS)
                break
            except CrashError:
                crashes += 1
    assert crashes
    assert outcome(sink) == calm
    assert describe(tmp_path)["rows_seen"] == len(eventful_stream())


@pytest.mark.parametrize("cold", [False, True])
def test_ids_and_alerts_leave_only_once_they_are_on_disk(tmp_path, known_model, cold, monkeypatch):
    class Auditor(ListSink):
        def write(self, batch, result):
            stored = describe(tmp_path)
            reserved = Checkpoint.from_json(storage.read(tmp_path / CHECKPOINT).extra).reserved_ids
            assert (result.cluster_id < reserved).all()
            assert all(alert.row <= stored["rows_seen"] for alert in result.alerts)
            super().write(batch, result)

    monkeypatch.setattr(committer, "RESERVED_IDS", 0)
    sink, source = Auditor(), LiveSource(draw(4096, seed=9) if cold else draw(0))
    source.append(eventful_stream())
    consume(source, sink, model=None if cold else known_model, state=tmp_path, batch_size=250)
    assert "new_cluster" in {alert.kind for alert in sink.alerts}


@pytest.mark.parametrize("ending", ["crash", "stop"])
@pytest.mark.parametrize("escape", ["source", "sink"])
def test_a_birth_waits_for_no_checkpoint_and_its_id_gets_no_second_meaning(
    tmp_path, known_model, monkeypatch, escape, ending
):
    class Sink(ListSink):
        def snapshot(self):
            return {} if escape == "sink" else super().snapshot()

        def write(self, batch, result):
            super().write(batch, result)
            if crashes and (result.cluster_id > 3).any():
                assert describe(tmp_path)["rows_seen"] == 100
                raise CrashError

    class Source(ArraySource):
        def next_batch(self, max_rows):
            return super().next_batch(100)  # a short batch means that it has caught up

    def last_id(*parts):
        source = Source(np.concatenate([draw(500), *parts]))
        source.is_repeatable = escape == "sink"
        with pytest.raises(CrashError) if crashes else nullcontext():
            consume(source, sink, model=known_model, state=tmp_path, **OPTIONS)
        return sink.records[-1]["cluster_id"]

    monkeypatch.setattr(committer, "SECONDS_AFTER_A_BIRTH", 60)
    sink, crashes = Sink(), ending == "crash"
    assert last_id(draw(20, [4])) == 4
    crashes, skipped = False, committer.RESERVED_IDS if crashes else 1
    assert last_id(draw(20, seed=5), draw(20, [5])) == 4 + skipped


def test_a_birth_is_soon_saved_for_the_scorers(tmp_path, known_model, monkeypatch):
    monkeypatch.setattr("streamgmm.pipeline.consume.CHECKPOINT_SECONDS", 3600)
    monkeypatch.setattr(committer, "SECONDS_AFTER_A_BIRTH", 0.01)
    source, sink = LiveSource(draw(10), endless=True), ListSink()
    with consuming(source, sink, model=known_model, state=tmp_path, **OPTIONS):
        wait_for(lambda: sink.records)
        source.append(draw(20, [4]))
        wait_for(lambda: len(describe(tmp_path)["clusters"]) == 5)
    assert not sink.alerts


def test_an_alert_that_may_not_have_left_is_sent_again(tmp_path, known_model):
    seen = []

    class Pager(ListSink):
        def write(self, batch, result):
            seen.extend(result.alerts)
            if result.alerts and len(seen) == len(result.alerts):
                raise CrashError

    with pytest.raises(CrashError):
        consume(LiveSource(eventful_stream()), Pager(), model=known_model, state=tmp_path, **OPTIONS)
    first = list(seen)
    consume(LiveSource(eventful_stream()), Pager(), state=tmp_path, **OPTIONS)
    assert seen[len(first) : 2 * len(first)] == first
    seen.clear()
    consume(LiveSource(eventful_stream()), Pager(), state=tmp_path, **OPTIONS)
    assert not seen


def test_the_source_hears_only_of_what_is_confirmed_and_stored(tmp_path, known_model):
    sink, heard = ListSink(), []

    class Source(ArraySource):
        def acknowledge(self, position):
            stored = Checkpoint.from_json(storage.read(tmp_path / CHECKPOINT).extra)
            answered = stored.sinks["records"]["records"] + sum(len(unsent.ids) for unsent in stored.unsent)
            assert position == stored.source == {"row": answered}
            heard.append(answered)

    consume(Source(eventful_stream()), sink, model=known_model, state=tmp_path, **OPTIONS)
    assert len(heard) > 1
    assert heard[-1] == len(sink.records)


@pytest.fixture
def disk(monkeypatch):
    """Checkpoints are written only while this event is set."""
    working, real = threading.Event(), storage.write

    def write(path, snapshot, **options):
        assert working.wait(60)
        real(path, snapshot, **options)

    monkeypatch.setattr(storage, "write", write)
    return working


def test_records_flow_while_an_alert_waits_for_its_checkpoint(tmp_path, known_model, disk):
    source, sink = LiveSource(draw(10), endless=True), ListSink()
    disk.set()
    with consuming(source, sink, model=known_model, state=tmp_path, **OPTIONS):
        wait_for(lambda: len(sink.records) == 10)
        disk.clear()
        source.append(eventful_stream())
        wait_for(lambda: len(sink.records) == len(source.rows))
        assert (describe(tmp_path)["rows_seen"], sink.alerts) == (10, [])
        disk.set()
        wait_for(lambda: sink.alerts)


@pytest.mark.parametrize("kind", [ListSink, ServiceSink])
def test_alerts_wait_only_if_a_restart_could_not_take_them_back(tmp_path, known_model, kind, monkeypatch):
    early = []

    class Sink(kind):
        def write(self, batch, result):
            early.extend(alert.row > describe(tmp_path)["rows_seen"] for alert in result.alerts)
            super().write(batch, result)

    monkeypatch.setattr("streamgmm.pipeline.consume.CHECKPOINT_SECONDS", 3600)
    consume(ArraySource(eventful_stream()), Sink(), model=known_model, state=tmp_path, batch_size=250)
    assert set(early) == {kind is ListSink}


def test_held_results_are_bounded(tmp_path, known_model, disk, monkeypatch):
    monkeypatch.setattr(committer, "MAX_HELD_ROWS", 1000)
    source, sink = ArraySource(draw(5000)), ListSink()
    with consuming(source, sink, model=known_model, state=tmp_path, **OPTIONS) as run:
        wait_for(lambda: source.read > 1000)
        with pytest.raises(TimeoutError):
            run.result(0.3)
        assert (source.read, sink.records) == (1250, [])
        disk.set()
        assert run.result().rows == 5000


def test_records_behind_the_first_batch_wait_for_no_checkpoint_of_their_own(tmp_path, known_model, disk):
    source, sink = ArraySource(draw(1000)), ListSink()
    with consuming(source, sink, model=known_model, state=tmp_path, batch_size=250) as run:
        wait_for(lambda: source.read == 1000)
        disk.set()
        run.result()
    assert len(sink.records) == 1000
    assert Checkpoint.from_json(storage.read(tmp_path / CHECKPOINT).extra).sequence == 2


def test_a_slow_sink_slows_the_source(known_model):
    source, ahead = ArraySource(draw(3000)), []

    class Sink(ListSink):
        def write(self, batch, result):
            ahead.append(source.read - len(self.records))
            super().write(batch, result)

    consume(source, Sink(), model=known_model, **OPTIONS)
    assert set(ahead) == {OPTIONS["batch_size"]}


def test_an_idle_stream_is_not_saved_again_and_again(tmp_path, known_model, monkeypatch):
    monkeypatch.setattr("streamgmm.pipeline.consume.CHECKPOINT_SECONDS", 0.01)
    with consuming(ArraySource(draw(0), endless=True), ListSink(), model=known_model, state=tmp_path) as run:
        wait_for((tmp_path / CHECKPOINT).exists)
        with pytest.raises(TimeoutError):
            run.result(0.3)
    assert Checkpoint.from_json(storage.read(tmp_path / CHECKPOINT).extra).sequence == 1


@pytest.mark.parametrize(
    ("kind", "caught_up", "checkpoints"),
    [("new_cluster", False, 0), ("new_cluster", True, 1), ("bad_input", False, 1)],
)
def test_only_notices_wait_for_each_other_and_only_behind_the_input(
    monkeypatch, kind, caught_up, checkpoints
):
    monkeypatch.setattr(committer, "SECONDS_AFTER_A_BIRTH", math.inf)
    stored, intake = [], Intake(LiveSource(draw(0)), 0, threading.Event())
    schedule = committer.Schedule(10**6, math.inf)
    with closing(
        committer.Committer(
            intake, committer.Outputs(), Checkpoint(), lambda c: stored.append(c) or list, schedule
        )
    ) as running:
        running.finish()
        alert, columns = Alert(kind, "firing", "key", 1, "now", ""), dict.fromkeys(Unsent().columns, bytes(8))
        running.submit(*Unsent([0], columns=columns, alerts=[alert]).unpack())
        running.advance(caught_up=caught_up)
    assert len(stored[1:]) == checkpoints
