"""Tuned clients, and the real cause when one cannot connect."""

import logging
import ssl
import time
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition, errors

from streamgmm.connectors.kafka.settings import KafkaSettings
from streamgmm.errors import StreamGMMError

T = TypeVar("T")
Offsets = dict[TopicPartition, int]

CONNECT_SECONDS = 4
_A_MONTH_MS = 30 * 24 * 3600 * 1000

_COMMON = {
    "client_id": "streamgmm",
    "bootstrap_timeout_ms": CONNECT_SECONDS * 1000,
    "reconnect_backoff_max_ms": 1000,
    "metrics_enabled": False,
}
_CONSUMER = {
    "enable_auto_commit": False,
    "auto_offset_reset": "none",
    "isolation_level": "read_committed",
    "allow_auto_create_topics": False,
    "fetch_max_wait_ms": 100,
    "fetch_max_bytes": 16 << 20,
    # Partitions are returned one fetch at a time, so a small one keeps them mixed while catching up.
    "max_partition_fetch_bytes": 1 << 20,
    "metadata_max_age_ms": 10_000,
    "session_timeout_ms": 10_000,
    "heartbeat_interval_ms": 1000,
}
_PRODUCER = {
    "linger_ms": 5,
    "batch_size": 256 << 10,
    "max_block_ms": CONNECT_SECONDS * 500,
    "delivery_timeout_ms": _A_MONTH_MS,  # a broker that has gone away is waited for
}
_ADMIN = {"request_timeout_ms": CONNECT_SECONDS * 1000}

# The client raises one timeout for all of these, and tells only its log which it was.
_CAUSES = (
    ("CERTIFICATE_VERIFY_FAILED", "its TLS certificate is not trusted; name its CA in ssl.ca.location"),
    ("SaslAuthenticationFailed", "it refused the user name or password"),
    ("UnsupportedSaslMechanism", "it does not offer this sasl.mechanism"),
    ("IllegalSaslState", "it does not use SASL on this port; check security.protocol"),
    ("Handshake failed", "the TLS handshake failed; check security.protocol and the port"),
    ("DNS", "its name cannot be resolved; check --bootstrap-servers"),
    ("Invalid frame length", "its answer is not plain Kafka; if it needs TLS, set security.protocol"),
)


class BrokerError(StreamGMMError):
    """Kafka cannot be reached, or refuses what is asked of it."""


class MissingTopicError(BrokerError):
    def __init__(self, topic: str) -> None:
        super().__init__(f"the topic {topic!r} does not exist; create it, or check its name")


def consumer(settings: KafkaSettings, group: str | None = None) -> KafkaConsumer:
    return _connect(KafkaConsumer, settings, _CONSUMER | {"group_id": group})


def producer(settings: KafkaSettings) -> KafkaProducer:
    return _connect(KafkaProducer, settings, _PRODUCER)


def admin(settings: KafkaSettings) -> KafkaAdminClient:
    return _connect(KafkaAdminClient, settings, _ADMIN)


def partitions_of(client: KafkaAdminClient, topics: Collection[str]) -> set[TopicPartition]:
    found = set()
    for topic in client.describe_topics(list(topics)):
        error = errors.for_code(topic["error_code"])
        if error in (errors.UnknownTopicOrPartitionError, errors.InvalidTopicError):
            raise MissingTopicError(topic["name"])
        if error is not errors.NoError:
            raise error(topic["name"])
        found |= {TopicPartition(topic["name"], part["partition_index"]) for part in topic["partitions"]}
    return found


def bounds_of(client: KafkaConsumer, partitions: Collection[TopicPartition]) -> tuple[Offsets, Offsets]:
    """Where each partition begins and ends."""

    def ask() -> tuple[Offsets, Offsets]:
        asked = list(partitions), CONNECT_SECONDS * 1000
        try:
            return client.beginning_offsets(*asked), client.end_offsets(*asked)
        except KeyError as error:  # a partition so new that this client has yet to hear of it
            raise errors.StaleMetadata(str(error)) from error

    return retrying(ask)


def create_topic(settings: KafkaSettings, topic: str, partitions: int) -> None:
    """Leaves a topic that exists as it is."""
    with admin(settings) as client:
        try:
            if topic not in retrying(client.list_topics):
                copies = min(3, len(client.describe_cluster()["brokers"]))
                layout = {"num_partitions": partitions, "replication_factor": copies}
                client.create_topics({topic: layout}, wait_for_metadata=True)
        except errors.KafkaError as error:
            raise BrokerError(f"cannot create the topic {topic!r}: {type(error).__name__}") from error


def retrying(call: Callable[[], T], seconds: float = CONNECT_SECONDS) -> T:
    """Ride out what Kafka calls retriable, such as a coordinator that is still loading."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return call()
        except errors.RetriableError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


class _Complaints(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.text += record.getMessage()


def _connect(kind: Any, settings: KafkaSettings, tuned: dict[str, Any]) -> Any:
    arguments = settings.for_client(kind, _COMMON | tuned)
    _check_security(arguments)
    complaints, client_log = _Complaints(), logging.getLogger("kafka")
    client_log.addHandler(complaints)
    try:
        return kind(**arguments)
    except (errors.KafkaConfigurationError, ValueError) as error:
        raise BrokerError(f"the Kafka settings cannot be used: {error}") from error
    except errors.KafkaError as error:
        cause = _cause(f"{complaints.text} {error}", arguments.get("security_protocol", ""))
        raise BrokerError(f"cannot connect to Kafka at {settings.servers}: {cause}") from error
    finally:
        client_log.removeHandler(complaints)


def _cause(told: str, protocol: str) -> str:
    for sign, cause in _CAUSES:
        if sign in told:
            return cause
    if "socket disconnected" not in told and "reset by peer" not in told:
        return "it is unreachable; check that it is running, and --bootstrap-servers"
    if "SASL" in protocol:  # the client drops a refusal that arrives together with the hang-up
        return "it hung up at the login; check the user name or password, and security.protocol"
    return "it hung up; if it needs TLS or SASL, set security.protocol in --kafka-config"


def _check_security(arguments: dict[str, Any]) -> None:
    """The client finds these faults only while it connects, where they look like an unreachable broker."""
    protocol = arguments.get("security_protocol", "PLAINTEXT")
    if protocol not in ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"):
        raise BrokerError("security.protocol must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL")
    mechanism = arguments.get("sasl_mechanism", "")
    has_login = {"sasl_plain_username", "sasl_plain_password"} <= arguments.keys()
    if "SASL" in protocol and (not mechanism or (mechanism.startswith(("PLAIN", "SCRAM")) and not has_login)):
        raise BrokerError(f"{protocol} needs sasl.mechanism, sasl.username and sasl.password")
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if authority := arguments.get("ssl_cafile"):
            context.load_verify_locations(authority)
        if own := arguments.get("ssl_certfile"):
            context.load_cert_chain(own, arguments.get("ssl_keyfile"), arguments.get("ssl_password", ""))
    except OSError as error:
        raise BrokerError(f"cannot load the TLS certificates, which must be PEM files: {error}") from error
