"""kafka-python as a `Client`. Every private call to it, and every workaround for it, is here."""

import logging
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import kafka
from kafka import OffsetAndMetadata, TopicPartition, errors
from kafka.consumer.fetcher import Fetcher
from kafka.net.sasl.oauth import AbstractTokenProvider

from streamgmm.connectors.kafka import client, oauth, settings
from streamgmm.connectors.kafka.client import Bounds, Commit, Fetched, Message, Offsets, Partition
from streamgmm.connectors.kafka.connecting import Cause, connection_error, overhearing
from streamgmm.errors import InputError

_DEFAULTS = kafka.KafkaConsumer.DEFAULT_CONFIG | kafka.KafkaProducer.DEFAULT_CONFIG
_TAKES_AN_OBJECT = re.compile(r"(de)?serializer$|_provider$|_context$|^api_version$")
_LIBRARIES = {"AWS_MSK_IAM": "botocore", "GSSAPI": "gssapi"}
_SIGNS = {
    "CERTIFICATE_VERIFY_FAILED": Cause.UNTRUSTED,
    "SaslAuthenticationFailed": Cause.LOGIN,
    "UnsupportedSaslMechanism": Cause.MECHANISM,
    "IllegalSaslState": Cause.NO_SASL,
    "Handshake failed": Cause.HANDSHAKE,
    "DNS": Cause.UNRESOLVED,
    "Invalid frame length": Cause.NOT_KAFKA,
    "socket disconnected": Cause.HUNG_UP,
    "reset by peer": Cause.HUNG_UP,
}
_SHORT_WAIT_MS = 1000


class KafkaPython:
    name = f"kafka-python {kafka.__version__}"

    def __init__(self, chosen: settings.KafkaSettings) -> None:
        self.servers, self._mechanism = chosen.servers, chosen.mechanism
        self._chosen = _arguments(chosen.values) | {"bootstrap_servers": chosen.servers.split(",")}
        if self._mechanism == "OAUTHBEARER":
            self._chosen["sasl_oauth_token_provider"] = _TokenProvider(oauth.Tokens(chosen.values))
        _require_library(self._mechanism)

    def admin(self) -> "_Admin":
        return _Admin(self._connect(kafka.KafkaAdminClient, settings.ADMIN_DEFAULTS))

    def consumer(self, group: str) -> "_Consumer":
        own = {"enable_auto_commit": False, "auto_offset_reset": "none", "allow_auto_create_topics": False}
        return _Consumer(
            self._connect(kafka.KafkaConsumer, settings.CONSUMER_DEFAULTS, group_id=group, **own)
        )

    def producer(self, topic: str) -> "_Producer":
        connected = self._connect(kafka.KafkaProducer, settings.PRODUCER_DEFAULTS, max_block_ms=2000)
        return _Producer(connected, topic)

    def _connect(self, kind: Any, defaults: Mapping[str, str], **own: Any) -> Any:
        arguments = _arguments(defaults) | {"metrics_enabled": False} | own | self._chosen
        with overhearing(logging.getLogger("kafka"), logging.WARNING) as told:
            try:
                return kind(
                    **{name: value for name, value in arguments.items() if name in kind.DEFAULT_CONFIG}
                )
            except (errors.KafkaConfigurationError, ValueError) as error:
                raise client.BrokerError(f"the Kafka settings cannot be used: {error}") from error
            except errors.KafkaError as error:
                text = f"{told.text} {error}"
                raise connection_error(self.servers, text, _SIGNS, bool(self._mechanism)) from error


class _Admin:
    def __init__(self, connected: kafka.KafkaAdminClient) -> None:
        self._admin = connected

    def metadata(self, topics: Collection[str]) -> client.Metadata:
        with _translated():
            # The public `describe_cluster` raises KeyError on Kafka 2.8 to 3.6.
            answer = self._admin._manager.run(self._admin._get_cluster_metadata, list(topics))
            counts = {}
            for topic in answer["topics"]:
                error = errors.for_code(topic["error_code"])
                if error is errors.NoError:
                    counts[topic["name"]] = len(topic["partitions"])
                elif error not in (errors.UnknownTopicOrPartitionError, errors.InvalidTopicError):
                    raise error(topic["name"])
        return client.Metadata(answer.get("cluster_id"), len(answer["brokers"]), counts)

    def committed(self, group: str, partitions: Collection[Partition]) -> dict[Partition, Commit]:
        with _translated():
            found = self._admin.list_group_offsets(group)[group]
        commits = {
            Partition(*tp): Commit(commit.offset, commit.metadata or "") for tp, commit in found.items()
        }
        return {at: commit for at, commit in commits.items() if at in partitions and commit.offset >= 0}

    def commit(self, group: str, commits: Mapping[Partition, Commit]) -> None:
        with _translated():
            for error in self._admin.alter_group_offsets(group, _own_commits(commits)).values():
                if error is not errors.NoError:
                    raise error(group)

    def create_topic(self, topic: str, n_partitions: int, n_replicas: int) -> None:
        layout = {"num_partitions": n_partitions, "replication_factor": n_replicas}
        with _translated(), suppress(errors.TopicAlreadyExistsError):
            self._admin.create_topics({topic: layout}, wait_for_metadata=True)

    def close(self) -> None:
        self._admin.close()


class _Consumer:
    def __init__(self, connected: kafka.KafkaConsumer) -> None:
        self._consumer = connected
        connected._fetcher.PartitionRecords = _PartitionRecords

    def join(self, topics: Collection[str], on_assigned: Callable[[], None]) -> None:
        self._consumer.subscribe(list(topics), listener=_Listener(self._consumer, on_assigned))
        # The client would take the partitions that it already knows for new ones just after joining. It would
        # then join again, and the first messages would be read twice.
        with _translated():
            self._consumer._coordinator._handle_metadata_update(self._consumer._cluster)

    def seek(self, offsets: Offsets) -> None:
        if not self._consumer.subscription():
            self._consumer.assign([TopicPartition(*partition) for partition in offsets])
        for partition, offset in offsets.items():
            with suppress(ValueError):  # it has just been revoked
                self._consumer.seek(TopicPartition(*partition), offset)

    def poll(self, max_messages: int) -> list[Fetched]:
        with _translated():
            polled = self._consumer.poll(round(1000 * client.POLL_SECONDS), max_messages)
        return [_fetched(tp, messages) for tp, messages in polled.items() if messages] or self._positions()

    def assignment(self) -> set[Partition]:
        return {Partition(*tp) for tp in self._consumer.assignment()}

    def bounds(self, partitions: Collection[Partition]) -> dict[Partition, Bounds]:
        asked = [TopicPartition(*partition) for partition in partitions], round(1000 * client.RETRY_SECONDS)
        with _translated():
            try:
                begins, ends = self._consumer.beginning_offsets(*asked), self._consumer.end_offsets(*asked)
            except KeyError as error:  # a partition so new that this client has yet to hear of it
                raise errors.StaleMetadata(str(error)) from error
        return {Partition(*tp): Bounds(begin, ends[tp]) for tp, begin in begins.items()}

    def highwater(self, partition: Partition) -> int | None:
        with suppress(errors.IllegalStateError, KeyError):  # a rebalance is taking it away
            highwater: int | None = self._consumer.highwater(TopicPartition(*partition))
            return highwater
        return None

    def commit(self, commits: Mapping[Partition, Commit]) -> None:
        with suppress(errors.KafkaError):
            self._consumer.commit(_own_commits(commits), timeout_ms=_SHORT_WAIT_MS)

    def close(self) -> None:
        self._consumer.close(autocommit=False, timeout_ms=_SHORT_WAIT_MS)

    def _positions(self) -> list[Fetched]:
        """Transaction markers move the client on without a message."""
        passed = []
        for tp in self._consumer.assignment():
            with suppress(errors.KafkaError, KeyError):  # as in `highwater`
                if (offset := self._consumer.position(tp, timeout_ms=0)) is not None:
                    passed.append(Fetched(Partition(*tp), offset))
        return passed


class _Producer:
    """Keeps each message's future, because the client's own `flush` hides failures."""

    def __init__(self, connected: kafka.KafkaProducer, topic: str) -> None:
        self._producer, self._topic = connected, topic
        self._futures: deque[Any] = deque()

    def n_partitions(self) -> int:
        with _translated():
            try:
                return len(self._producer.partitions_for(self._topic))
            except (errors.KafkaTimeoutError, errors.InvalidTopicError) as error:
                raise client.MissingTopicError(self._topic) from error

    def send(self, messages: Iterable[Message]) -> None:
        send, topic = self._producer.send, self._topic
        with _translated():
            self._producer.partitions_for(topic)  # if this times out, nothing has been queued
        try:
            self._futures.extend(send(topic, value, key, headers, to) for key, value, to, headers in messages)
        except (errors.KafkaError, ValueError) as error:  # the latter when the topic has just been deleted
            raise client.BrokerError(str(error)) from error

    def flush(self, seconds: float) -> bool:
        futures, deadline = self._futures, time.monotonic() + seconds
        while futures:
            if not futures[0].is_done and (left := deadline - time.monotonic()) > 0:
                with suppress(errors.KafkaError):
                    futures[0].get(timeout=left)
            if not futures[0].is_done:
                return False
            if (error := futures[0].exception) is not None:
                raise _own_error(error)
            futures.popleft()
        return True

    def close(self) -> None:
        # Its `close` flushes first. In an outage that raises, and then again at exit, with a traceback.
        self._producer.flush = lambda timeout=None: None
        self._producer.close(timeout=_SHORT_WAIT_MS / 1000)


class _PartitionRecords(Fetcher.PartitionRecords):  # type: ignore[misc]
    def _contains_abort_marker(self, batch: Any) -> bool:
        """Compaction can leave a control batch with no record in it, on which the client's own fails."""
        marker = next(batch, None) if batch.is_control_batch else None
        return marker is not None and marker.abort


class _Listener(kafka.ConsumerRebalanceListener):  # type: ignore[misc]
    """The client calls this on its own thread, where it allows no request."""

    def __init__(self, consumer: kafka.KafkaConsumer, on_assigned: Callable[[], None]) -> None:
        self._consumer, self._on_assigned = consumer, on_assigned

    def on_partitions_revoked(self, revoked: Any) -> None:
        # The client forgets a rejoin that new partitions caused, if `poll` times out in the middle of it.
        self._consumer._coordinator.request_rejoin()

    def on_partitions_assigned(self, assigned: Any) -> None:
        self._on_assigned()


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, tokens: oauth.Tokens) -> None:
        self._tokens = tokens

    def token(self) -> str:
        return self._tokens.current()[0]

    def extensions(self) -> dict[str, str]:
        return self._tokens.extensions


def _arguments(values: Mapping[str, str]) -> dict[str, Any]:
    """The settings under the client's names, with its types."""
    arguments: dict[str, Any] = {}
    for name, text in values.items():
        own = settings.KAFKA_PYTHON_NAMES.get(name, name).replace(".", "_")
        default = _DEFAULTS.get(own, ...)
        if name == "ssl.endpoint.identification.algorithm":
            arguments["ssl_check_hostname"] = text == "https"
        elif isinstance(default, bool):
            arguments[own] = settings.truth_value(name, text)
        elif isinstance(default, int | float) or (default is None and own.endswith("_bytes")):
            arguments[own] = settings.whole_number(name, text)
        elif isinstance(default, str | None) and not _TAKES_AN_OBJECT.search(own):
            arguments[own] = None if (own, text) == ("compression_type", "none") else text
        elif name not in oauth.SETTINGS:
            settings.warn_ignored(name, "kafka-python does not take")
    return arguments


def _require_library(mechanism: str | None) -> None:
    """The client finds out only while it connects, where this looks like an unreachable broker."""
    if (library := _LIBRARIES.get(mechanism or "")) and not find_spec(library):
        raise InputError(f"sasl.mechanism {mechanism} needs a library: pip install {library}")
    if mechanism == "AWS_MSK_IAM":
        from botocore.session import Session

        if not Session().get_config_variable("region"):
            raise InputError("AWS_MSK_IAM needs the cluster's region; set AWS_DEFAULT_REGION")
        if Session().get_credentials() is None:
            raise InputError("AWS_MSK_IAM needs AWS credentials, and botocore finds none")


def _fetched(tp: TopicPartition, messages: list[Any]) -> Fetched:
    return Fetched(
        Partition(*tp),
        messages[-1].offset + 1,
        [message.offset for message in messages],
        [message.timestamp for message in messages],
        [message.key for message in messages],
        [message.value for message in messages],
        messages[-1].leader_epoch,
    )


def _own_commits(commits: Mapping[Partition, Commit]) -> dict[TopicPartition, OffsetAndMetadata]:
    return {TopicPartition(*at): OffsetAndMetadata(*commit, -1) for at, commit in commits.items()}


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except errors.KafkaError as error:
        raise _own_error(error) from error


def _own_error(error: Exception) -> client.BrokerError:
    if isinstance(error, errors.OffsetOutOfRangeError | errors.NoOffsetForPartitionError):
        return client.PositionLostError(Partition(*tp) for tp in error.args[0])
    if isinstance(error, errors.LogTruncationError):
        return client.PositionLostError(Partition(*tp) for tp in error.divergent_offsets)
    if isinstance(error, errors.AuthorizationError):
        return client.UnauthorizedError(error)
    if isinstance(error, errors.UnknownMemberIdError):
        return client.GroupInUseError(str(error))
    retriable = isinstance(error, errors.RetriableError)
    return (client.UnavailableError if retriable else client.BrokerError)(str(error))
