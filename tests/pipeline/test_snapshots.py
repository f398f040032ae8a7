"""A learner publishing to a folder or an object store, and scorers following it."""

import json
import shutil
import uuid
from contextlib import closing
from pathlib import Path
from threading import Event
from unittest.mock import Mock

import pytest
from fsspec.asyn import AsyncFileSystem
from stream_helpers import (
    NEW_TOPIC,
    ArraySource,
    ListSink,
    consume,
    consuming,
    describe,
    draw,
    eventful_stream,
    wait_for,
)

from streamgmm.pipeline import following, snapshots
from streamgmm.pipeline.following import Follower
from streamgmm.pipeline.snapshots import SnapshotError, SnapshotFolder


@pytest.fixture(autouse=True)
def _follow_quickly(monkeypatch):
    monkeypatch.setattr(snapshots, "LOCAL_POLL_SECONDS", 0.02)


@pytest.fixture(params=["folder", "object store"])
def location(request, tmp_path):
    return str(tmp_path / "published") if request.param == "folder" else f"memory://{uuid.uuid4().hex}"


def test_a_scorer_waits_for_the_learner_then_follows_it(tmp_path, known_model, location):
    source, scored, learned = ArraySource(draw(1), endless=True), ListSink(), ListSink()
    learner = {"model": known_model, "state": tmp_path / "state", "snapshots": location}

    def answer_to_new_topic():
        source.append(draw(1, [NEW_TOPIC], seed=5))
        wait_for(lambda: len(scored.records) == len(source.rows))
        return scored.records[-1]

    with consuming(source, scored, learn=False, snapshots=location):
        consume(ArraySource(eventful_stream()[:500]), learned, **learner)
        assert answer_to_new_topic()["is_anomaly"]
        consume(ArraySource(eventful_stream()), learned, **learner, batch_size=100, checkpoint_every=100)
        version = describe(tmp_path / "state")["model_version"]
        wait_for(lambda: answer_to_new_topic()["model_version"] == version)
    assert scored.records[-1]["cluster_id"] in {
        a.cluster_id for a in learned.alerts if a.kind == "new_cluster"
    }
    assert not scored.alerts
    assert 0 < len(SnapshotFolder(location).published()) <= snapshots.KEPT


def test_a_scorer_rides_out_a_damaged_snapshot(tmp_path, known_model, caplog):
    folder, source, sink = tmp_path / "published", ArraySource(draw(1), endless=True), ListSink()
    consume(ArraySource(draw(10)), ListSink(), model=known_model, state=tmp_path / "s", snapshots=str(folder))
    with consuming(source, sink, learn=False, snapshots=str(folder)):
        wait_for(lambda: sink.records)
        (folder / "000000000099-00000000.safetensors").write_bytes(b"torn")
        wait_for(lambda: "going on with the model at hand" in caplog.text)
        source.append(draw(1))
        wait_for(lambda: len(sink.records) == 2)


def test_a_scorer_goes_on_following_after_a_lack_of_memory(tmp_path, known_model, caplog, monkeypatch):
    learner = {"model": known_model, "state": tmp_path / "s", "snapshots": str(tmp_path / "published")}
    consume(ArraySource(draw(10)), ListSink(), **learner)
    with closing(Follower(SnapshotFolder(learner["snapshots"]), "cpu", {})) as follower:
        follower.open(Event())
        with monkeypatch.context() as patch:
            patch.setattr(following, "Model", Mock(**{"restore.side_effect": MemoryError}))
            consume(ArraySource(draw(20)), ListSink(), **learner)
            wait_for(lambda: "cannot load a snapshot: MemoryError" in caplog.text)
        wait_for(lambda: follower.model.rows_seen == 20)


def test_snapshots_hold_no_ids_or_text(cli, known_model):
    rows = [
        {"id": f"private-id-{i}", "body": f"private text {i}", "embedding": row}
        for i, row in enumerate(eventful_stream().tolist())
    ]
    Path("x.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = ("--state", "state", "--snapshots", "published", "--text-field", "body", "--no-records")
    assert not cli("consume", "x.jsonl", "--model", known_model, *options).stdout
    published = [path.read_bytes() for path in Path("published").iterdir()]
    assert published
    assert not any(b"private-id" in data or b"private text" in data for data in published)


@pytest.mark.parametrize("second", ["a new state", "an older copy"])
def test_a_second_learner_is_refused(tmp_path, known_model, location, second):
    options, sink = {"model": known_model, "snapshots": location}, ListSink()
    consume(ArraySource(draw(100)), ListSink(), state=tmp_path / "first", **options)
    if second == "an older copy":
        shutil.copytree(tmp_path / "first", tmp_path / "second")
    consume(ArraySource(draw(200)), ListSink(), state=tmp_path / "first", **options)
    with pytest.raises(SnapshotError, match="another learner"):
        consume(ArraySource(draw(300)), sink, state=tmp_path / "second", **options)
    assert not sink.records


def test_credentials_in_the_url_are_not_shown():
    folder = SnapshotFolder("memory://me:a/secret@bucket/models?token=secret")
    with pytest.raises(SnapshotError) as refusal:
        folder.read(snapshots.Published(1, "missing"))
    assert str(refusal.value) == "cannot read snapshots in memory://bucket/models: FileNotFoundError"


def test_looking_at_an_object_store_takes_one_request_and_is_seldom(monkeypatch):
    class Store(AsyncFileSystem):
        async def _ls(self, path, **_):
            requests.append("list")
            raise FileNotFoundError(path)

        async def _info(self, path, **_):
            requests.append("head")

    requests = []
    monkeypatch.setattr(snapshots.fsspec, "url_to_fs", lambda _: (Store(), "bucket/models"))
    folder = SnapshotFolder("store://bucket/models")
    assert (folder.published(), requests, folder.poll_seconds) == ([], ["list"], 5)
