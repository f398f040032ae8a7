"""The one owner of the order in which things become durable and visible.

1. The sinks confirm all that they were given.
2. Model, positions and whatever is held are written as one file, on a background thread.
3. The model is published, the source hears of the position, and what was held goes to the sinks.

An alert is held for a checkpoint, while the records go on. A crash after step 2 sends it again; one before
it has shown it to nobody. While more rows are at hand, notices wait a moment, to share a checkpoint.

New cluster IDs are too frequent to wait for that. Each checkpoint reserves a block of them, as a database
sequence does, and records are held only for an ID beyond it. After a crash, the restart skips the block.

Where a restart reads the same rows again and cuts every output back, neither is needed.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

from streamgmm.pipeline.batch import Batch
from streamgmm.pipeline.checkpoint import Checkpoint, LogEntry, Unsent
from streamgmm.pipeline.intake import Intake
from streamgmm.pipeline.protocols import BackgroundSink, Sink
from streamgmm.pipeline.purging import purged_checkpoint, purged_position
from streamgmm.results import INCIDENT_KINDS, Alert, Result

log = logging.getLogger("streamgmm")

MAX_HELD_ROWS = 16_384
RESERVED_IDS = 1000
SECONDS_AFTER_A_BIRTH = 1.0
"""The time between checkpoints while clusters are born or notices wait, so that others soon hear of them."""
CPU_SHARE = 0.05
"""A large model's lie further apart, so that they take no more than this share of the time."""

Store = Callable[[Checkpoint], Callable[[], None]]
"""Copies the model as it is now, and returns the slow job of writing it with that checkpoint."""


@dataclass(frozen=True)
class Outputs:
    """Sinks, by the names that their positions are stored under.

    Dead letters are never held: they have no cluster ID, and their content must stay out of checkpoints.
    """

    results: Mapping[str, Sink] = field(default_factory=dict)
    dead_letters: Mapping[str, Sink] = field(default_factory=dict)

    @property
    def all(self) -> dict[str, Sink]:
        return {**self.results, **self.dead_letters}


@dataclass(frozen=True)
class Schedule:
    """A checkpoint is due after so many rows or seconds, if anything has changed."""

    rows: int
    seconds: float


class Committer:
    """Passes results to open sinks and takes checkpoints. With no `store`, nothing is held or written."""

    def __init__(
        self, intake: Intake, outputs: Outputs, last: Checkpoint, store: Store | None, schedule: Schedule
    ) -> None:
        self._intake = intake
        self._outputs = outputs
        self._store = store
        self._schedule = schedule
        self._last = last
        self._has_stored = False
        # Each waits for the checkpoint with that sequence number, and for those before it in its queue.
        self._held = deque[tuple[int, Unsent]]()
        self._held_alerts = deque[tuple[int, Unsent]]()
        self._held_rows = self._new_rows = 0
        self._next_id = 0  # the model's; 0 before its first result and after its last
        self._reserved_ids = 0  # by the checkpoint that is on disk
        self._ids_can_escape = self._alerts_can_escape = True  # a restart could not take them back
        self._has_birth = self._is_urgent = False
        self._cpu_seconds = 0.0  # of the last checkpoint
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: tuple[Checkpoint, Future[float]] | None = None
        self._begun_at = self.stored_at = time.monotonic()
        for unsent in last.unsent:
            self._deliver(*unsent.unpack())

    def submit(
        self, batch: Batch, result: Result, *, needs_checkpoint: bool = False, next_id: int = 0
    ) -> None:
        """Take the result of the batch that was read last. All of its cluster IDs are below `next_id`."""
        self._new_rows += len(batch)
        if result.errors:
            for sink in self._outputs.dead_letters.values():
                sink.write(batch, result)
        if self._store is None:
            self._deliver(batch, result)
            return
        self._has_birth |= self._ids_can_escape and next_id != self._next_id
        self._next_id, coming = next_id, self._last.sequence + 1
        if result.alerts and self._alerts_can_escape:
            self._held_alerts.append((coming, Unsent(alerts=result.alerts)))
            self._is_urgent |= any(alert.kind in INCIDENT_KINDS for alert in result.alerts)
            result = replace(result, alerts=[])
        sequence = coming if needs_checkpoint else self._awaited(next_id)
        self._is_urgent |= sequence == coming
        if sequence or self._held:
            self._held.append((sequence, Unsent.pack(batch, result)))
            self._held_rows += len(batch)
        else:
            self._deliver(batch, result)

    def advance(self, *, caught_up: bool) -> None:
        """Do what is due. Waits for the disk only if records are held and there is no reading to be done."""
        if self._writing and self._writing[1].done():
            self._complete()
        while self._held_rows and (caught_up or self._held_rows > MAX_HELD_ROWS):
            self._checkpoint_now()
        if not self._writing and self._is_due(caught_up):
            self._begin()

    def flush(self) -> Checkpoint:
        """Deliver everything, and return the checkpoint on disk once it holds the model as it is."""
        self._deliver_held()
        self._checkpoint_now()
        return self._last

    def record(self, entry: LogEntry, alerts: list[Alert], forgotten: Collection[str]) -> None:
        """After a `flush` and an operator's command, return once a checkpoint holds the change."""
        for sink in self._outputs.all.values():
            if forgotten and isinstance(sink, BackgroundSink):
                sink.revise(partial(purged_position, ids=forgotten))
        self._last, self._has_stored = purged_checkpoint(self._last.with_entry(entry), forgotten), False
        if alerts:
            self.submit(*Unsent(alerts=alerts).unpack(), next_id=self._next_id)
        self._checkpoint_now()
        log.info("%s", entry)

    def finish(self) -> None:
        """Deliver everything, then take a checkpoint that leaves nothing to send again."""
        self._deliver_held()
        for sink in self._outputs.all.values():
            if isinstance(sink, BackgroundSink):
                sink.drain()
        self._next_id = 0
        self._checkpoint_now()

    def close(self) -> None:
        """Wait for the writer, so that the state's lock outlives it."""
        self._writer.shutdown()

    def _awaited(self, next_id: int) -> int:
        """The sequence number of the checkpoint that records must wait for, or 0."""
        needed = next_id if self._ids_can_escape else 0
        # A restart may cut an output back only if a checkpoint says that the output is this state's own.
        if self._has_stored and needed <= self._reserved_ids:
            return 0
        return self._last.sequence + (not self._writing or needed > self._last.reserved_ids)

    def _is_due(self, caught_up: bool) -> bool:
        if self._is_urgent or (caught_up and self._held_alerts) or self._new_rows >= self._schedule.rows:
            return True
        seconds = self._schedule.seconds
        if self._has_birth or self._held_alerts:
            seconds = min(seconds, max(SECONDS_AFTER_A_BIRTH, self._cpu_seconds / CPU_SHARE))
        return time.monotonic() - self._begun_at >= seconds

    def _deliver_held(self) -> None:
        while self._held or self._held_alerts or self._writing:
            self._checkpoint_now()

    def _checkpoint_now(self) -> None:
        if not self._writing:
            self._begin()
        self._complete()

    def _begin(self) -> None:
        self._begun_at, self._has_birth, self._is_urgent = time.monotonic(), False, False
        sinks = {name: sink.snapshot() for name, sink in self._outputs.all.items()}
        # Output that is cut back, and written again from the same rows, ends as if nothing had happened.
        results = self._outputs.results
        self._ids_can_escape = not (self._intake.is_repeatable and all(sinks[name] for name in results))
        has_service = any(isinstance(sink, BackgroundSink) for sink in results.values())
        self._alerts_can_escape = self._ids_can_escape or has_service
        checkpoint = replace(
            self._last,
            source=self._intake.snapshot(),
            # An output that this run leaves out is still the state's own when a later run names it again.
            sinks=self._last.sinks | sinks,
            unsent=[unsent for _, unsent in (*self._held_alerts, *self._held)],
            seen_good_row=self._intake.seen_good_row,
            reserved_ids=self._next_id + RESERVED_IDS if self._ids_can_escape and self._next_id else 0,
        )
        if self._has_stored and checkpoint == self._last and not self._new_rows:
            self.stored_at = self._begun_at
            return
        self._new_rows = 0
        self._last = checkpoint = replace(checkpoint, sequence=self._last.sequence + 1)
        if self._store:
            started = time.thread_time()
            write = self._store(checkpoint)
            self._cpu_seconds = time.thread_time() - started
            self._writing = checkpoint, self._writer.submit(_cpu_seconds, write)
        else:
            self._release(checkpoint)

    def _complete(self) -> None:
        if self._writing:
            (checkpoint, written), self._writing = self._writing, None
            self._cpu_seconds += written.result()
            self._release(checkpoint)

    def _release(self, checkpoint: Checkpoint) -> None:
        self._has_stored, self.stored_at = True, self._begun_at
        self._reserved_ids = checkpoint.reserved_ids
        self._intake.acknowledge(checkpoint.source or {})
        for queue in (self._held_alerts, self._held):
            while queue and queue[0][0] <= checkpoint.sequence:
                _, unsent = queue.popleft()
                self._held_rows -= len(unsent.ids)
                self._deliver(*unsent.unpack())

    def _deliver(self, batch: Batch, result: Result) -> None:
        for alert in result.alerts:
            notice = alert.state == "resolved" or alert.kind not in INCIDENT_KINDS
            level = logging.INFO if notice else logging.WARNING
            log.log(level, "%s %s at row %d: %s", alert.key, alert.state, alert.row, alert.summary)
        for sink in self._outputs.results.values():
            sink.write(batch, result)


def _cpu_seconds(work: Callable[[], None]) -> float:
    started = time.thread_time()
    work()
    return time.thread_time() - started
