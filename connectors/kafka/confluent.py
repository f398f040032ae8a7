"""confluent-kafka, which wraps librdkafka, as a `Client`."""

import logging
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from threading import Thread
from typing import Any

import confluent_kafka
from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from streamgmm.connectors.kafka import client, oauth, settings
from streamgmm.connectors.kafka.client import Bounds, Commit, Fetched, Message, Offsets, Partition
from streamgmm.connectors.kafka.connecting import Cause, connection_error, overhearing
from streamgmm.errors import InputError

_CONSUMER = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",
    "enable.partition.eof": True,  # tells of transaction markers at a partition's end
    "fetch.queue.backoff.ms": 5,  # by default it rests for a second whenever its queue has been full
    "queued.max.messages.kbytes": 32 << 10,
}
_PRODUCER = {
    "partitioner": "murmur2_random",  # Java's and kafka-python's
    "queue.buffering.max.messages": 0,  # no limit: the writer above it holds back by bytes
    "delivery.report.only.error": True,
}
_SIGNS = {
    "certificate verify failed": Cause.UNTRUSTED,
    "Unsupported SASL mechanism": Cause.MECHANISM,
    "not valid in current SASL state": Cause.NO_SASL,
    "SASL authentication error": Cause.LOGIN,
    "SSL handshake failed": Cause.HANDSHAKE,
    "Failed to resolve": Cause.UNRESOLVED,
    "Invalid response size": Cause.NOT_KAFKA,
    "Disconnected": Cause.HUNG_UP,
    "reset by peer": Cause.HUNG_UP,
}
# Any other error stops the run. After some, such as a failed checksum, librdkafka would skip messages.
_RETRIABLE = re.compile(
    r"_?(ALL_BROKERS_DOWN|TRANSPORT|RESOLVE|WAIT_COORD|MAX_POLL_EXCEEDED|NETWORK_EXCEPTION|KAFKA_STORAGE_ERROR"
    r"|DESTROY_BROKER"  # the broker that was asked has left the cluster
    r"|UNKNOWN_(TOPIC\w*|PARTITION)|\w*TIMED_OUT\w*|\w*COORDINATOR\w*|\w*LEADER\w*|\w+_NOT_AVAILABLE)"
)
_MISSING_TOPIC = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.TOPIC_EXCEPTION)
_DENIED_TOPIC = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC, KafkaError._UNKNOWN_PARTITION)
_OWN_SETTINGS = {"bootstrap.timeout.ms", *oauth.SETTINGS}
_PROPERTY_NAMED = re.compile(r'[Pp]roperty:? "([\w.]+)"|`([a-z]+(?:\.\w+)+)`')

_Event: Any = confluent_kafka.Message

_client_log = logging.getLogger("confluent_kafka")  # without a logger, librdkafka writes to standard error
_client_log.addHandler(logging.NullHandler())
_client_log.setLevel(logging.INFO)  # a hang-up is no more than that


class Confluent:
    name = f"confluent-kafka {confluent_kafka.__version__}"

    def __init__(self, chosen: settings.KafkaSettings) -> None:
        self.servers, self._mechanism = chosen.servers, chosen.mechanism
        self._chosen = dict(chosen.values)
        self._tokens = oauth.Tokens(chosen.values) if self._mechanism == "OAUTHBEARER" else None

    def admin(self) -> "_Admin":
        connected = self._connect(AdminClient, settings.ADMIN_DEFAULTS, {"allow.auto.create.topics": False})
        return _Admin(connected, self._seconds("request.timeout.ms"))

    def consumer(self, group: str) -> "_Consumer":
        complaints: set[int] = set()
        own = _CONSUMER | {"group.id": group, "error_cb": lambda error: complaints.add(error.code())}
        return _Consumer(self._create(confluent_kafka.Consumer, settings.CONSUMER_DEFAULTS, own), complaints)

    def producer(self, topic: str) -> "_Producer":
        failures: list[Any] = []
        own = _PRODUCER | {"on_delivery": lambda _, message: failures.append(message)}
        connect = partial(self._connect, confluent_kafka.Producer, settings.PRODUCER_DEFAULTS, own)
        return _Producer(connect, topic, failures)

    def _connect(self, kind: Any, defaults: Mapping[str, str], own: dict[str, Any]) -> Any:
        """librdkafka would try for ever, and tells only its log why it fails."""
        handle = self._create(kind, defaults, own)
        deadline = time.monotonic() + self._seconds("bootstrap.timeout.ms")
        with overhearing(_client_log, logging.INFO) as told:
            while time.monotonic() < deadline:
                with suppress(KafkaException):
                    handle.list_topics("", timeout=0.5)
                    return handle
                handle.poll(0)
        raise connection_error(self.servers, told.text, _SIGNS, bool(self._mechanism))

    def _create(self, kind: Any, defaults: Mapping[str, str], own: dict[str, Any]) -> Any:
        own = own | {
            "bootstrap.servers": self.servers,
            "logger": _client_log,
            "socket.keepalive.enable": True,
        }
        if tokens := self._tokens:
            own["oauth_cb"] = lambda _: (*tokens.current(), "streamgmm", tokens.extensions)
        while True:
            try:
                return kind(_renamed(defaults) | own | _renamed(self._chosen))
            except KafkaException as error:
                self._drop_unknown_setting(error.args[0].str())

    def _drop_unknown_setting(self, complaint: str) -> None:
        """Or refuse a wrong one. The complaint itself is not shown, since it can quote the value."""
        named = _PROPERTY_NAMED.findall(complaint)
        name = "".join(named[-1]) if named else "for TLS or SASL"
        if not complaint.startswith("No such configuration property") or name not in self._chosen:
            raise InputError(f"confluent-kafka cannot use the value of the Kafka setting {name}") from None
        settings.warn_ignored(name, "confluent-kafka does not take")
        del self._chosen[name]

    def _seconds(self, name: str) -> float:
        return settings.whole_number(name, self._chosen.get(name, settings.ADMIN_DEFAULTS[name])) / 1000


class _Admin:
    def __init__(self, connected: Any, seconds: float) -> None:
        self._admin, self._seconds = connected, seconds

    def metadata(self, topics: Collection[str]) -> client.Metadata:
        counts = {}
        with _translated():
            self._admin.poll(0)  # serves the callbacks, such as the one that renews a token
            for topic in topics:
                answer = self._admin.list_topics(topic, timeout=self._seconds)
                if (error := answer.topics[topic].error) is None:
                    counts[topic] = len(answer.topics[topic].partitions)
                elif error.code() not in _MISSING_TOPIC:
                    raise _own_error(error, topic)
        return client.Metadata(answer.cluster_id, len(answer.brokers), counts)

    def committed(self, group: str, partitions: Collection[Partition]) -> dict[Partition, Commit]:
        """librdkafka drops a request that finds no coordinator, as in a new cluster. So it is repeated."""
        request = ConsumerGroupTopicPartitions(group, [TopicPartition(*at) for at in partitions])
        asked: list[Future[Any]] = []
        while not (answered := wait(asked, 2 ** len(asked) / 2, FIRST_COMPLETED).done):
            asked.append(
                self._admin.list_consumer_group_offsets([request], request_timeout=self._seconds)[group]
            )
        with _translated(group):
            found = _checked(answered.pop().result().topic_partitions)
        return {_partition(tp): Commit(tp.offset, _tag(tp)) for tp in found if tp.offset >= 0}

    def commit(self, group: str, commits: Mapping[Partition, Commit]) -> None:
        request = ConsumerGroupTopicPartitions(group, _own_commits(commits))
        with _translated(group):
            answer = self._admin.alter_consumer_group_offsets([request], request_timeout=self._seconds)[group]
            _checked(answer.result().topic_partitions)

    def create_topic(self, topic: str, n_partitions: int, n_replicas: int) -> None:
        created = self._admin.create_topics([NewTopic(topic, n_partitions, n_replicas)])[topic]
        if (failure := created.exception()) and failure.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
            raise _own_error(failure.args[0], topic)

    def close(self) -> None:
        del self._admin  # it has no other way


class _Consumer:
    def __init__(self, created: Any, complaints: set[int]) -> None:
        self._consumer, self._complaints = created, complaints
        self._lost: set[Partition] = set()

    def join(self, topics: Collection[str], on_assigned: Callable[[], None]) -> None:
        self._consumer.subscribe(list(topics), on_assign=lambda *_: on_assigned())

    def seek(self, offsets: Offsets) -> None:
        """By assigning, since librdkafka's own seek refuses a partition whose position was lost."""
        with _translated():
            self._consumer.assign([TopicPartition(*partition, at) for partition, at in offsets.items()])

    def poll(self, max_messages: int) -> list[Fetched]:
        if lost := self._lost:  # told only now, so that the messages which came with it were returned
            self._lost = set()
            raise client.PositionLostError(lost)
        with _translated():
            # With a timeout, `consume` waits for all of its messages.
            events = self._consumer.consume(max_messages, 0)
            if not events and (events := self._consumer.consume(1, client.POLL_SECONDS)) and max_messages > 1:
                events += self._consumer.consume(max_messages - 1, 0)
        if KafkaError._ALL_BROKERS_DOWN in self._complaints:  # it rides out a restart, which may lose data
            self._complaints.clear()
            raise client.PositionLostError(self.assignment())
        fetched = []
        for partition, error, messages in _runs(events):
            if error is None:
                fetched.append(_fetched(partition, messages))
            elif error.code() == KafkaError._PARTITION_EOF:
                fetched.append(Fetched(partition, messages[-1].offset()))
            elif error.code() == KafkaError._AUTO_OFFSET_RESET:
                self._lost.add(partition)
            elif not _RETRIABLE.fullmatch(error.name()):
                raise _own_error(error, partition.topic)
        return fetched

    def assignment(self) -> set[Partition]:
        return set(map(_partition, self._consumer.assignment()))

    def bounds(self, partitions: Collection[Partition]) -> dict[Partition, Bounds]:
        def offsets_at(where: int) -> Offsets:
            asked = [TopicPartition(*partition, where) for partition in partitions]
            found = _checked(self._consumer.offsets_for_times(asked, client.RETRY_SECONDS))
            return {_partition(tp): tp.offset for tp in found}

        with _translated():
            begins, ends = (
                offsets_at(confluent_kafka.OFFSET_BEGINNING),
                offsets_at(confluent_kafka.OFFSET_END),
            )
        if min(*begins.values(), *ends.values()) < 0:
            raise client.UnavailableError("a partition has no leader")
        return {partition: Bounds(begin, ends[partition]) for partition, begin in begins.items()}

    def highwater(self, partition: Partition) -> int | None:
        with suppress(KafkaException):
            _, high = self._consumer.get_watermark_offsets(TopicPartition(*partition), cached=True)
            return int(high) if high >= 0 else None
        return None

    def commit(self, commits: Mapping[Partition, Commit]) -> None:
        with suppress(KafkaException):
            self._consumer.commit(offsets=_own_commits(commits), asynchronous=True)

    def close(self) -> None:
        """If the broker has gone away, this would wait out the session for a last commit."""
        closing = Thread(target=self._consumer.close, name="kafka-close", daemon=True)
        closing.start()
        closing.join(client.RETRY_SECONDS)


class _Producer:
    """A broker that has just restarted may deny the topic, and librdkafka then gives up its messages.

    So they are kept until confirmed. Those that bounced, and all after them, are sent when it is back.
    """

    def __init__(self, connect: Callable[[], Any], topic: str, failures: list[Any]) -> None:
        self._connect, self._topic, self._failures = connect, topic, failures
        self._producer = connect()
        self._unconfirmed: list[Message] = []
        self._bounced: set[tuple[bytes, bytes]] = set()  # by content, since a failure comes without headers

    def n_partitions(self) -> int:
        with _translated():
            found = self._producer.list_topics(self._topic, timeout=client.RETRY_SECONDS).topics[self._topic]
        if found.error is None:
            return len(found.partitions)
        if found.error.code() in _MISSING_TOPIC:
            raise client.MissingTopicError(self._topic)
        raise _own_error(found.error, self._topic)

    def send(self, messages: Iterable[Message]) -> None:
        self._unconfirmed += (messages := list(messages))
        produce, topic, unsent = self._producer.produce, self._topic, iter(messages)
        try:
            for key, value, to, headers in () if self._bounced else unsent:
                if headers is None and to is not None:  # twice as fast as with keywords
                    produce(topic, value, key, to)
                else:
                    produce(topic, value, key, -1 if to is None else to, headers=headers)
        except KafkaException as error:
            self._bounce(error.args[0], key, value)
        self._bounced.update(_content(key, value) for key, value, *_ in unsent)

    def flush(self, seconds: float) -> bool:
        with _translated():
            left = self._producer.flush(seconds)
        for failed in self._failures:
            self._bounce(failed.error(), failed.key(), failed.value())
        self._failures.clear()
        if left:
            return False
        if self._bounced:
            self._send_again(seconds)
            return False
        self._unconfirmed = []
        return True

    def close(self) -> None:
        self._producer.purge()
        with suppress(KafkaException):
            self._producer.flush(0)

    def _bounce(self, error: KafkaError, key: bytes | None, value: bytes | None) -> None:
        if error.code() not in _DENIED_TOPIC:
            raise client.BrokerError(str(_own_error(error, self._topic)))
        self._bounced.add(_content(key, value))

    def _send_again(self, pause_seconds: float) -> None:
        try:
            count = self.n_partitions()
            self._producer = self._connect()  # the old one has a gap in its sequence numbers, which is fatal
        except (client.MissingTopicError, client.UnavailableError, client.ConnectError):
            time.sleep(pause_seconds)
            return
        again = [message for message in self._unconfirmed if _content(*message[:2]) in self._bounced]
        self._unconfirmed, self._bounced = [], set()
        self.send((key, value, to and to % count, headers) for key, value, to, headers in again)


def _content(key: bytes | None, value: bytes | None) -> tuple[bytes, bytes]:
    return key or b"", value or b""


def _renamed(values: Mapping[str, str]) -> dict[str, str]:
    names = settings.LIBRDKAFKA_NAMES
    return {names.get(name, name): text for name, text in values.items() if name not in _OWN_SETTINGS}


def _runs(events: list[Any]) -> Iterator[tuple[Partition, KafkaError | None, list[Any]]]:
    """Consecutive messages of one partition. Each error is an object of its own, and so a run of its own."""
    errors, start = list(map(_Event.error, events)), 0
    labels = zip(map(_Event.topic, events), map(_Event.partition, events), map(id, errors), strict=True)
    for (topic, number, _), run in groupby(labels):
        stop = start + len(list(run))
        yield Partition(topic, number), errors[start], events[start:stop]
        start = stop


def _fetched(partition: Partition, messages: list[Any]) -> Fetched:
    return Fetched(
        partition,
        messages[-1].offset() + 1,
        list(map(_Event.offset, messages)),
        [message.timestamp()[1] for message in messages],
        list(map(_Event.key, messages)),
        list(map(_Event.value, messages)),
        -1 if (epoch := messages[-1].leader_epoch()) is None else epoch,
    )


def _partition(tp: TopicPartition) -> Partition:
    return Partition(tp.topic, tp.partition)


def _tag(tp: TopicPartition) -> str:
    """The library ends its own tags with a zero byte, and reads on past the end of anyone else's."""
    try:
        return tp.metadata or ""
    except UnicodeDecodeError as error:
        return error.object[: error.start].decode()


def _own_commits(commits: Mapping[Partition, Commit]) -> list[TopicPartition]:
    return [TopicPartition(*partition, *commit) for partition, commit in commits.items()]


def _checked(partitions: list[Any]) -> list[Any]:
    for tp in partitions:
        if tp.error is not None:
            raise KafkaException(tp.error)
    return partitions


@contextmanager
def _translated(subject: str | None = None) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise _own_error(error.args[0], subject) from error


def _own_error(error: KafkaError, subject: str | None) -> client.BrokerError:
    told = f"{error.str()}: {subject}" if subject else error.str()
    if "authorization failed" in told.lower():  # by its text, which a fatal error takes over from its cause
        return client.UnauthorizedError(told)
    if error.code() == KafkaError.UNKNOWN_MEMBER_ID:
        return client.GroupInUseError(told)
    return (client.UnavailableError if _RETRIABLE.fullmatch(error.name()) else client.BrokerError)(told)
