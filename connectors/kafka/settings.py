"""Client settings, from a properties file and the environment. No value of theirs is ever shown."""

import logging
import os
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from streamgmm.errors import InputError

log = logging.getLogger("streamgmm")

DEFAULT_SERVERS = "localhost:9092"
ENVIRONMENT_PREFIX = "STREAMGMM_KAFKA_"

# Sizes and timeouts are within what Azure Event Hubs asks for, which is the strictest of the services.
_COMMON = {
    "client.id": "streamgmm",
    "bootstrap.timeout.ms": "4000",
    "reconnect.backoff.max.ms": "1000",
    "connections.max.idle.ms": "180000",
    "request.timeout.ms": "60000",
    "metadata.max.age.ms": "180000",
}
ADMIN_DEFAULTS = _COMMON | {"request.timeout.ms": "30000"}
CONSUMER_DEFAULTS = _COMMON | {
    "isolation.level": "read_committed",
    "check.crcs": "true",
    "fetch.max.wait.ms": "100",
    "fetch.max.bytes": str(16 << 20),
    # Partitions are returned one fetch at a time, so a small one keeps them mixed while catching up.
    "max.partition.fetch.bytes": str(1 << 20),
    "metadata.max.age.ms": "10000",
    "session.timeout.ms": "30000",
    "heartbeat.interval.ms": "1000",
}
PRODUCER_DEFAULTS = _COMMON | {
    "enable.idempotence": "true",
    "linger.ms": "2",
    "batch.size": str(256 << 10),
    "max.request.size": "1000000",
    "delivery.timeout.ms": str(2**31 - 1),  # the most allowed: a broker that has gone away is waited for
}

# A setting goes by Java's name, or by librdkafka's where Java has none. These are the clients' own names.
KAFKA_PYTHON_NAMES = {
    "sasl.username": "sasl.plain.username",
    "sasl.password": "sasl.plain.password",
    "ssl.ca.location": "ssl.cafile",
    "ssl.certificate.location": "ssl.certfile",
    "ssl.key.location": "ssl.keyfile",
    "ssl.key.password": "ssl.password",
    "ssl.crl.location": "ssl.crlfile",
    "ssl.cipher.suites": "ssl.ciphers",
}
LIBRDKAFKA_NAMES = {
    "fetch.max.wait.ms": "fetch.wait.max.ms",
    "max.request.size": "message.max.bytes",
    "metadata.max.age.ms": "topic.metadata.refresh.interval.ms",
    "send.buffer.bytes": "socket.send.buffer.bytes",
    "receive.buffer.bytes": "socket.receive.buffer.bytes",
}
_SYNONYMS = {own: name for name, own in (KAFKA_PYTHON_NAMES | LIBRDKAFKA_NAMES).items()} | {
    "metadata.broker.list": "bootstrap.servers",
    "sasl.mechanisms": "sasl.mechanism",
    "sasl.oauthbearer.client.credentials.client.id": "sasl.oauthbearer.client.id",
    "sasl.oauthbearer.client.credentials.client.secret": "sasl.oauthbearer.client.secret",
    "ssl.truststore.location": "ssl.ca.location",
    "ssl.keystore.location": "ssl.certificate.location",
    "compression.codec": "compression.type",
    "queue.buffering.max.ms": "linger.ms",
    "message.timeout.ms": "delivery.timeout.ms",
    "fetch.message.max.bytes": "max.partition.fetch.bytes",
    "request.required.acks": "acks",
    "message.send.max.retries": "retries",
}
_JAAS_NAMES = {
    "username": "sasl.username",
    "password": "sasl.password",
    "clientId": "sasl.oauthbearer.client.id",
    "clientSecret": "sasl.oauthbearer.client.secret",
    "scope": "sasl.oauthbearer.scope",
}
# Nothing is lost only while these stay as streamgmm sets them.
_FIXED = re.compile(
    r"acks|retries|transactional\.id|group\.(id|protocol)|partition\.assignment\.strategy|auto\.offset\.reset"
    r"|enable\.(auto\.commit|auto\.offset\.store|partition\.eof)|queue\.buffering\.max\.\w+|test\.mock\..*"
)
# Options of the command, and what Kubernetes sets for a service that is named streamgmm-kafka.
_NOT_A_SETTING = re.compile(r"CONFIG|CLIENT|PORT(_.*)?|SERVICE_.*")
_SERVER = re.compile(r"([\w.-]+|\[[\w:.%]+\])(?::(?P<port>\d+))?")
_PROPERTY = re.compile(r"([\w.-]+)\s*[=:]\s*(.*)")
_JAAS_OPTION = re.compile(r"""\b(\w+)\s*=\s*(["'])(.*?)(?<!\\)\2""")


@dataclass(frozen=True)
class KafkaSettings:
    """What the user chose, as text, under names that belong to neither client."""

    servers: str = DEFAULT_SERVERS
    values: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def load(cls, servers: str | None = None, properties: Path | None = None) -> Self:
        """`servers` wins over STREAMGMM_KAFKA_* variables, which win over the file."""
        values: dict[str, str] = {}
        for name, text in [*(_read_properties(properties) if properties else ()), *_read_environment()]:
            values |= _translate(re.sub(r"[_-]", ".", name.lower()), text)
        named = values.pop("bootstrap.servers", DEFAULT_SERVERS)
        _check_login(values)
        _check_certificates(values)
        return cls(_check_servers(servers or named), values)

    @property
    def mechanism(self) -> str | None:
        """SASL's, if it is in use."""
        return self.values["sasl.mechanism"] if "SASL" in self.values.get("security.protocol", "") else None


def warn_ignored(name: str, why: str) -> None:
    log.warning("ignoring the Kafka setting %s, which %s", name, why)


def whole_number(name: str, text: str) -> int:
    if not text.isdecimal():
        raise InputError(f"the Kafka setting {name} must be a whole number")
    return int(text)


def truth_value(name: str, text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise InputError(f"the Kafka setting {name} must be true or false")
    return text.lower() == "true"


def _read_properties(path: Path) -> Iterator[tuple[str, str]]:
    text = re.sub(r"\\\n\s*", "", path.read_text(encoding="utf-8-sig", errors="replace"))
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if match := _PROPERTY.fullmatch(line):
            yield match[1], re.sub(r"\\([\\=: #!])", r"\1", match[2])
        elif line and line[0] not in "#!":
            raise InputError(f"line {number} of {path} is not of the form name=value")


def _read_environment() -> Iterator[tuple[str, str]]:
    for variable, text in os.environ.items():
        name = variable.removeprefix(ENVIRONMENT_PREFIX)
        if name != variable and not _NOT_A_SETTING.fullmatch(name):
            yield name, text


def _translate(name: str, text: str) -> dict[str, str]:
    name = _SYNONYMS.get(name, name)
    if name == "sasl.jaas.config":
        return _from_jaas(text)
    if name in ("ssl.check.hostname", "ssl.endpoint.identification.algorithm"):
        checks = truth_value(name, text) if name == "ssl.check.hostname" else text.lower() == "https"
        return {"ssl.endpoint.identification.algorithm": "https" if checks else "none"}
    if name in ("security.protocol", "sasl.mechanism"):
        return {name: text.upper()}
    if _FIXED.fullmatch(name):
        if (name, text) not in (("acks", "all"), ("acks", "-1")):
            warn_ignored(name, "streamgmm must control")
        return {}
    return {name: text.lower() if name == "compression.type" else text}


def _from_jaas(text: str) -> dict[str, str]:
    options = {key: value.replace('\\"', '"') for key, _, value in _JAAS_OPTION.findall(text)}
    values = {_JAAS_NAMES[key]: value for key, value in options.items() if key in _JAAS_NAMES}
    extensions = [
        f"{key.partition('_')[2]}={options[key]}" for key in options if key.startswith("extension_")
    ]
    return values | ({"sasl.oauthbearer.extensions": ",".join(extensions)} if extensions else {})


def _check_servers(text: str) -> str:
    servers = re.sub(r"\w+://|\s", "", text).strip(",")
    for server in servers.split(","):
        if not (parts := _SERVER.fullmatch(server)):
            raise InputError("the bootstrap servers must be HOST:PORT,...; a login goes in --kafka-config")
        if parts["port"] and not 0 < int(parts["port"]) < 2**16:  # a resolver may wrap it round to another
            raise InputError("a bootstrap server's port must be from 1 to 65535")
    return servers


def _check_login(values: dict[str, str]) -> None:
    """A client may find these faults only while it connects, where they look like an unreachable broker."""
    protocol, mechanism = values.get("security.protocol", "PLAINTEXT"), values.get("sasl.mechanism", "")
    if protocol not in ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"):
        raise InputError("security.protocol must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL")
    has_login = {"sasl.username", "sasl.password"} <= values.keys()
    if "SASL" in protocol and (not mechanism or (mechanism.startswith(("PLAIN", "SCRAM")) and not has_login)):
        raise InputError(f"{protocol} needs sasl.mechanism, sasl.username and sasl.password")


def _check_certificates(values: dict[str, str]) -> None:
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if authority := values.get("ssl.ca.location"):
            context.load_verify_locations(authority)
        if own := values.get("ssl.certificate.location"):
            key = values.setdefault("ssl.key.location", own)  # Java's PEM key store holds both
            context.load_cert_chain(own, key, values.get("ssl.key.password", ""))
    except OSError as error:
        raise InputError(f"cannot load the TLS certificates, which must be PEM files: {error}") from error
