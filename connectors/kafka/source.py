"""What the two ways of reading topics share: polling, decoding, and lag."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, Literal

from streamgmm.connectors.codecs.messages import MessageDecoder
from streamgmm.connectors.kafka.client import (
    POLL_SECONDS,
    BrokerError,
    Client,
    ConnectError,
    Consumer,
    Fetched,
    Offsets,
    PositionLostError,
    UnavailableError,
)
from streamgmm.connectors.kafka.positions import Positions
from streamgmm.connectors.kafka.watch import ClusterWatch
from streamgmm.limits import MAX_BATCH_BYTES, MAX_ID_BYTES
from streamgmm.pipeline.batch import EMPTY_BATCH, Batch
from streamgmm.pipeline.protocols import Position

log = logging.getLogger("streamgmm")

FIRST_POLL_MESSAGES = 256

DecoderFactory = Callable[[int | None], MessageDecoder]
"""Given the model's width, if there is a model."""


@dataclass(frozen=True)
class Subscription:
    """What to read. `start` applies where there is no position yet. `force` goes on past a lost one."""

    topics: Sequence[str]
    group: str
    start: Literal["earliest", "latest"] = "earliest"
    stop_at_end: bool = False
    force: bool = False


class TopicSource(ABC):
    """Messages as rows, in order within a partition. Tombstones and aborted transactions give no row.

    Positions are checked against the log after an outage or an election, and when the broker rejects one.
    """

    _consumer: Consumer

    def __init__(self, client: Client, subscription: Subscription, make_decoder: DecoderFactory) -> None:
        self._client = client
        self._subscription = subscription
        self._make_decoder = make_decoder
        self._watch = ClusterWatch(client, subscription.topics, subscription.group)
        open_reader = partial(client.consumer, subscription.group)
        self._positions = Positions(subscription.force, open_reader, self._accept_repeats)
        self._ends: Offsets = {}  # as of `open`
        self._checked_after = 0  # outages
        self._messages_a_poll = FIRST_POLL_MESSAGES
        self._tombstones = 0
        self._is_open = False

    def open(self, position: Position | None, n_features: int | None) -> None:
        self._decoder = self._make_decoder(n_features)
        try:
            self._watch.connect()
            self._consumer, self._is_open = self._client.consumer(self._subscription.group), True
            self._open(position)
        except UnavailableError as error:
            hint = "check its advertised.listeners"
            raise BrokerError(f"cannot read from Kafka at {self._client.servers}: {error}; {hint}") from error
        self._watch.start()
        topics, group, client = ", ".join(self._subscription.topics), self._subscription.group, self._client
        log.info("reading %s from %s as the group %s, with %s", topics, client.servers, group, client.name)

    def expect_width(self, n_features: int) -> None:
        self._decoder.n_features = n_features

    def next_batch(self, max_rows: int) -> Batch | None:
        self._watch.check()
        if self._subscription.stop_at_end and self._at_end():
            return None
        polled = self._poll(min(max_rows, self._messages_a_poll))
        for fetched in polled:
            self._positions.advance(fetched, self._recent_marks())
        return self._decode(polled)

    def lag(self) -> int | None:
        if not self._watch.healthy:
            return None
        offsets = self._positions.offsets
        ends = {at: self._consumer.highwater(at) or self._ends.get(at, 0) for at in offsets}
        return sum(max(0, ends[partition] - offset) for partition, offset in offsets.items())

    def close(self) -> None:
        self._watch.close()
        if self._is_open:
            self._consumer.close()
            if skipped := self._tombstones + self._decoder.deletes:
                log.info("skipped %s tombstones and deletes", f"{skipped:,}")

    @abstractmethod
    def snapshot(self) -> Position: ...

    @abstractmethod
    def acknowledge(self, position: Position) -> None: ...

    @abstractmethod
    def _open(self, position: Position | None) -> None:
        """Note the ends of the partitions, and choose where to read from."""

    @abstractmethod
    def _reposition(self) -> None:
        """Check the offsets, and point the consumer at them."""

    @abstractmethod
    def _recent_marks(self) -> int:
        """How many of a partition's last messages are all remembered."""

    @abstractmethod
    def _accept_repeats(self, problem: str) -> None:
        """Hear that going on after a truncation may read some messages a second time."""

    @abstractmethod
    def _at_end(self) -> bool:
        """Whether all that the topics held at `open` has been read."""

    def _is_in_doubt(self) -> bool:
        return bool(self._positions.doubted) or self._checked_after != self._watch.outages

    def _poll(self, max_messages: int) -> list[Fetched]:
        try:
            if self._is_in_doubt():
                if not self._watch.healthy:
                    raise UnavailableError
                if (outages := self._watch.outages) != self._checked_after:
                    self._positions.doubted |= self._positions.histories.keys()
                self._reposition()
                self._checked_after, self._positions.doubted = outages, set()
            return self._positions.before_elections(self._consumer.poll(max_messages))
        except PositionLostError as error:
            self._positions.doubted |= error.partitions
        except (UnavailableError, ConnectError):
            time.sleep(POLL_SECONDS)
        return []

    def _decode(self, polled: list[Fetched]) -> Batch:
        sources: list[str] = []
        keys: list[bytes | None] = []
        values: list[Any] = []
        timestamps: list[int] = []
        for fetched in polled:
            prefix = f"{fetched.partition}:"
            sources += [f"{prefix}{offset}" for offset in fetched.offsets]
            keys += fetched.keys
            values += fetched.values
            timestamps += fetched.timestamps
        if None in values:
            kept = [value is not None for value in values]
            self._tombstones += kept.count(False)
            sources, keys = list(compress(sources, kept)), list(compress(keys, kept))
            values, timestamps = list(compress(values, kept)), list(compress(timestamps, kept))
        if not values:
            return EMPTY_BATCH
        # A client is asked for a number of messages, so the last ones' size has to stand for the next ones'.
        self._messages_a_poll = max(1, MAX_BATCH_BYTES * len(values) // (sum(map(len, values)) + 1))
        # One byte past the limit shows that a key is too long for an id, and still fits in a message.
        cut = slice(MAX_ID_BYTES + 1)
        keys = [key and key[cut] for key in keys]
        ids = [
            key.decode("utf-8", "backslashreplace") if key else source
            for key, source in zip(keys, sources, strict=True)
        ]
        return self._decoder.decode(values, ids, sources, keys, timestamps)
