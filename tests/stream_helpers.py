"""Generated streams, in-memory sources and sinks, and ways to run the command."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import numpy as np

from streamgmm.pipeline.batch import EMPTY_BATCH, Batch

WIDTH = 16
KNOWN_TOPICS = (0, 1, 2, 3)
NEW_TOPIC = 4
_CENTRES = 6 * np.random.default_rng(0).standard_normal((8, WIDTH))


def draw(n_rows, topics=KNOWN_TOPICS, seed=1):
    """Rows of well-separated topics, in random order."""
    rng = np.random.default_rng(seed)
    return (_CENTRES[rng.choice(topics, n_rows)] + rng.standard_normal((n_rows, WIDTH))).astype(np.float32)


def eventful_stream():
    """Normal rows, then a new topic among them, so that an ID is born and alerts are raised."""
    return np.concatenate([draw(1000, seed=2), draw(5000, (*KNOWN_TOPICS, NEW_TOPIC), seed=3)])


def saved(path, rows):
    np.save(path, rows)
    return path


def parse_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def describe(model):
    from streamgmm.online import storage
    from streamgmm.pipeline.state import model_file

    return storage.describe(model_file(model))


class ArraySource:
    """Rows numbered from 0. If `endless`, it idles at the end, and takes more through `append`."""

    is_repeatable = True

    def __init__(self, rows, endless=False):
        self.rows, self.endless = rows, endless
        self.read = self.acknowledged = 0

    def append(self, rows):
        self.rows = np.concatenate([self.rows, rows])

    def open(self, position, n_features):
        self.read = position["row"] if position else 0

    def expect_width(self, n_features):
        """Its rows have one width, which the pipeline compares with the model's."""

    def next_batch(self, max_rows):
        rows = self.rows[self.read : self.read + max_rows]
        if len(rows):
            self.read += len(rows)
            return Batch(rows, list(range(self.read - len(rows), self.read)))
        time.sleep(0.01)
        return EMPTY_BATCH if self.endless else None

    def snapshot(self):
        return {"row": self.read}

    def acknowledge(self, position):
        self.acknowledged = position["row"]

    def lag(self):
        return len(self.rows) - self.read

    def close(self):
        pass


class ListSink:
    """Keeps records and alerts. Like a file, it is cut back to the position that it is opened at."""

    def __init__(self):
        self.records, self.alerts = [], []

    def open(self, position):
        del self.records[position["records"] if position else 0 :]
        del self.alerts[position["alerts"] if position else 0 :]

    def write(self, batch, result):
        from streamgmm.connectors.codecs.records import encode_lines

        self.records += parse_lines(encode_lines(batch, result).decode())
        self.alerts += result.alerts

    def snapshot(self):
        return {"records": len(self.records), "alerts": len(self.alerts)}

    def close(self):
        pass


def consume(source, sink, stop=None, **choices):
    from streamgmm.pipeline import consume as pipeline
    from streamgmm.pipeline.committer import Outputs
    from streamgmm.pipeline.job import Job

    return pipeline.consume(source, Outputs({"records": sink}), Job(**choices), stop)


@contextmanager
def consuming(source, sink, **choices):
    """Run in a thread for the length of the block. Yields its future."""
    stop = Event()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(consume, source, sink, stop, **choices)
        try:
            yield run
        finally:
            stop.set()
            run.result()


class Process:
    """The real command in a process of its own, with its standard error in a file."""

    def __init__(self, arguments, log_path, **options):
        self._log_path = log_path
        with log_path.open("w") as log:
            options = {"stdout": subprocess.DEVNULL, "stderr": log} | options
            self.child = subprocess.Popen(
                [sys.executable, "-m", "streamgmm", *map(str, arguments)], **options
            )

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for(self, condition):
        """Fails early, with the log, if the process has ended."""

        def check():
            ended = self.child.poll() is not None
            value = condition()
            assert value or not ended, self.log
            return value

        return wait_for(check)

    def wait_for_log(self, text):
        self.wait_for(lambda: text in self.log)

    def stop(self):
        self.child.terminate()
        assert self.child.wait(60) == 0, self.log

    def kill(self):
        self.child.kill()
        self.child.wait()
