"""Reading every partition alone, from the offsets in a checkpoint. The group only mirrors them."""

import time
import zlib
from typing import Any, NamedTuple

from kafka import KafkaAdminClient, TopicPartition, errors

from streamgmm.connectors.kafka import clients
from streamgmm.connectors.kafka.settings import KafkaSettings
from streamgmm.connectors.kafka.source import POLL_MS, DecoderFactory, Polled, Subscription, TopicSource
from streamgmm.connectors.kafka.watch import START_TAG
from streamgmm.pipeline.protocols import Position


class Mark(NamedTuple):
    """The last message read from a partition."""

    offset: int
    checksum: int


class ExclusiveSource(TopicSource):
    """After a restart or an outage, each partition's last message is read again and compared.

    That tells a recreated topic from the old one, even on brokers that have no topic IDs.
    """

    def __init__(
        self, settings: KafkaSettings, subscription: Subscription, make_decoder: DecoderFactory
    ) -> None:
        super().__init__(settings, subscription, make_decoder)
        self._watch.exclusive = True
        self._cluster = ""
        self._marks: dict[TopicPartition, Mark] = {}
        self._unverified: dict[TopicPartition, Mark] = {}
        self._other_topics: list[Any] = []  # positions in topics that this run leaves out
        self._sought: tuple[int, set[TopicPartition]] | None = None  # the cluster, as of the last seek

    def snapshot(self) -> Position:
        partitions = [[*tp, offset, self._marks.get(tp)] for tp, offset in sorted(self._offsets.items())]
        return {"kafka_cluster": self._cluster, "partitions": partitions + self._other_topics}

    def acknowledge(self, position: Position) -> None:
        self._watch.commit({TopicPartition(*row[:2]): row[2] for row in position["partitions"]})

    def _open(self, admin: KafkaAdminClient, position: Position | None) -> None:
        self._cluster = admin.describe_cluster()["cluster_id"]
        self._consumer = clients.consumer(self._settings)
        if position and position.get("kafka_cluster") != self._cluster:
            origin = "another Kafka cluster" if "kafka_cluster" in position else "files"
            self._lose(f"the state's position belongs to {origin}", "keep its model and read from --start")
        elif position:
            self._restore(position)
        else:
            self._adopt_commits()
        self._ends = self._seek()
        self._refuse_to_fork()

    def _restore(self, position: Position) -> None:
        for topic, index, offset, mark in position["partitions"]:
            if topic not in self._subscription.topics:
                self._other_topics.append([topic, index, offset, mark])
                continue
            self._offsets[TopicPartition(topic, index)] = offset
            if mark:
                self._marks[TopicPartition(topic, index)] = Mark(*mark)

    def _adopt_commits(self) -> None:
        commits = self._watch.committed
        if any(commit.metadata != START_TAG for commit in commits.values()):
            self._lose(
                f"the group {self._subscription.group} has committed offsets, but there is no state: "
                "its volume was lost, or another learner has it. Restore the state, or start over with "
                "a new --group",
                "go on from the group's offsets without what was learned",
            )
        elif self._subscription.start == "earliest":
            return
        self._offsets = {tp: commit.offset for tp, commit in commits.items()}

    def _refuse_to_fork(self) -> None:
        commits = self._watch.committed.items()
        if any(
            c.metadata != START_TAG and self._offsets[tp] < c.offset <= self._ends[tp] for tp, c in commits
        ):
            self._lose(
                f"the group {self._subscription.group} is ahead of this state: another learner is running, "
                "or the state is an older copy",
                "answer the messages in between again",
            )

    def _seek(self) -> clients.Offsets:
        """Point the consumer at our offsets in all partitions, new ones too, and return their ends."""
        outages, partitions = self._watch.outages, sorted(self._watch.partitions)
        self._consumer.assign(partitions)
        begins, ends = clients.bounds_of(self._consumer, partitions)
        for partition in self._offsets.keys() - begins.keys():
            self._lose_offset(partition, self._offsets.pop(partition), 0)
        if self._subscription.start == "latest":
            self._skip_to(ends)
        self._offsets = begins | self._offsets
        self._unverified = {}
        for partition in partitions:
            if not begins[partition] <= self._offsets[partition] <= ends[partition]:
                self._start_over(partition, begins[partition])
            offset = self._offsets[partition]
            if (mark := self._marks.get(partition)) and mark.offset >= begins[partition]:
                self._unverified[partition], offset = mark, mark.offset
            self._consumer.seek(partition, offset)
        self._sought = outages, set(partitions)
        return ends

    def _skip_to(self, ends: clients.Offsets) -> None:
        """Only in new topics: a partition that was added to a known one came after the start."""
        known = {partition.topic for partition in self._offsets}
        if skipped := {partition: end for partition, end in ends.items() if partition.topic not in known}:
            self._offsets |= skipped
            if not known:
                self._watch.pin_start(skipped)

    def _start_over(self, partition: TopicPartition, begin: int) -> None:
        self._lose_offset(partition, self._offsets[partition], begin)
        self._offsets[partition] = begin
        self._marks.pop(partition, None)

    def _poll(self, max_rows: int) -> Polled:
        try:
            if self._sought != (self._watch.outages, self._watch.partitions):
                if not self._watch.healthy:
                    time.sleep(POLL_MS / 1000)
                    return {}
                self._seek()
            polled: Polled = self._consumer.poll(POLL_MS, max_rows)
        except (errors.OffsetOutOfRangeError, errors.LogTruncationError, errors.RetriableError):
            self._sought = None
            return {}
        self._verify(polled)
        self._marks |= {tp: _mark(messages[-1]) for tp, messages in polled.items() if messages}
        return {tp: messages for tp, messages in polled.items() if messages}

    def _verify(self, polled: Polled) -> None:
        """Take the messages that were read again out of `polled`."""
        for partition, mark in list(self._unverified.items()):
            messages = polled.get(partition, [])
            if not messages and self._consumer.position(partition, timeout_ms=0) in (None, mark.offset):
                continue
            del self._unverified[partition]
            # The marked message may be gone, by compaction. Then nothing can be told.
            if messages and messages[0].offset == mark.offset and _mark(messages.pop(0)) != mark:
                begins, _ = clients.bounds_of(self._consumer, [partition])
                self._start_over(partition, begins[partition])
                self._consumer.seek(partition, self._offsets[partition])
                messages.clear()

    def _pass_markers(self) -> None:
        if self._sought:
            super()._pass_markers()

    def _at_end(self) -> bool:
        reached = all(self._offsets.get(tp, end) >= end for tp, end in self._ends.items())
        return reached and not self._unverified


def _mark(message: Any) -> Mark:
    return Mark(message.offset, zlib.crc32(message.value or b"", zlib.crc32(b"%d" % message.timestamp)))
