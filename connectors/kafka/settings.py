"""Client settings, from a properties file and the environment. No value of theirs is ever shown."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from kafka import KafkaConsumer, KafkaProducer

from streamgmm.errors import InputError

log = logging.getLogger("streamgmm")

DEFAULT_SERVERS = "localhost:9092"
ENVIRONMENT_PREFIX = "STREAMGMM_KAFKA_"

_DEFAULTS = KafkaConsumer.DEFAULT_CONFIG | KafkaProducer.DEFAULT_CONFIG
# What Java's client and librdkafka call kafka-python's settings, where it is not just dots for underscores.
_ALIASES = {
    "sasl_mechanisms": "sasl_mechanism",
    "sasl_username": "sasl_plain_username",
    "sasl_password": "sasl_plain_password",
    "ssl_ca_location": "ssl_cafile",
    "ssl_truststore_location": "ssl_cafile",
    "ssl_certificate_location": "ssl_certfile",
    "ssl_keystore_location": "ssl_certfile",
    "ssl_key_location": "ssl_keyfile",
    "ssl_key_password": "ssl_password",
}
# Nothing is lost only while these stay as streamgmm sets them.
_FIXED = {"acks", "auto_offset_reset", "enable_auto_commit", "group_id", "retries", "transactional_id"}
_TAKES_AN_OBJECT = re.compile(r"(de)?serializer$|_provider$|_context$|^api_version$")
_SERVER = re.compile(r"([\w.-]+|\[[\w:.%]+\])(:\d+)?")
_PROPERTY = re.compile(r"([\w.-]+)\s*[=:]\s*(.*)")
_JAAS_OPTION = re.compile(r"""\b(username|password)\s*=\s*(["'])(.*?)(?<!\\)\2""")


@dataclass(frozen=True)
class KafkaSettings:
    """What the user chose, under kafka-python's names."""

    servers: str = DEFAULT_SERVERS
    values: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def load(cls, servers: str | None = None, properties: Path | None = None) -> Self:
        """`servers` wins over STREAMGMM_KAFKA_* variables, which win over the file."""
        values: dict[str, Any] = {}
        for name, text in [*(_read_properties(properties) if properties else ()), *_read_environment()]:
            values |= _translate(re.sub(r"[.-]", "_", name.lower()), text)
        named = values.pop("bootstrap_servers", DEFAULT_SERVERS)
        return cls(_check_servers(servers or named), values)

    def for_client(self, kind: Any, tuned: dict[str, Any]) -> dict[str, Any]:
        """The arguments for one of kafka-python's client classes. The user's win over the `tuned` ones."""
        chosen = {**tuned, **self.values, "bootstrap_servers": self.servers.split(",")}
        return {name: value for name, value in chosen.items() if name in kind.DEFAULT_CONFIG}


def _check_servers(text: str) -> str:
    servers = re.sub(r"\w+://|\s", "", text).strip(",")
    if not all(map(_SERVER.fullmatch, servers.split(","))):
        raise InputError("the bootstrap servers must be HOST:PORT,...; a login goes in --kafka-config")
    return servers


def _read_properties(path: Path) -> Iterator[tuple[str, str]]:
    text = re.sub(r"\\\n\s*", "", path.read_text(encoding="utf-8-sig", errors="replace"))
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if match := _PROPERTY.fullmatch(line):
            yield match[1], re.sub(r"\\([\\=: #!])", r"\1", match[2])
        elif line and line[0] not in "#!":
            raise InputError(f"line {number} of {path} is not of the form name=value")


def _read_environment() -> Iterator[tuple[str, str]]:
    for name, text in os.environ.items():
        if name.startswith(ENVIRONMENT_PREFIX) and name != f"{ENVIRONMENT_PREFIX}CONFIG":
            yield name.removeprefix(ENVIRONMENT_PREFIX), text


def _translate(name: str, text: str) -> dict[str, Any]:
    name = _ALIASES.get(name, name)
    if name == "sasl_jaas_config":
        return {
            f"sasl_plain_{key}": value.replace('\\"', '"') for key, _, value in _JAAS_OPTION.findall(text)
        }
    if name == "ssl_endpoint_identification_algorithm":
        return {"ssl_check_hostname": text.lower() == "https"}
    if name in ("security_protocol", "sasl_mechanism"):
        return {name: text.upper()}
    if name == "compression_type":
        return {name: None if text.lower() == "none" else text.lower()}
    if name in _FIXED:
        if (name, text) not in (("acks", "all"), ("acks", "-1")):
            log.warning("ignoring the Kafka setting %s, which streamgmm must control", name)
        return {}
    if isinstance(_DEFAULTS.get(name, ...), str | int | float | None) and not _TAKES_AN_OBJECT.search(name):
        return {name: _parse(name, text)}
    log.warning("ignoring the Kafka setting %s, which the client does not take", name)
    return {}


def _parse(name: str, text: str) -> str | int | bool:
    default = _DEFAULTS[name]
    if isinstance(default, bool):
        if text.lower() not in ("true", "false"):
            raise InputError(f"the Kafka setting {name} must be true or false")
        return text.lower() == "true"
    if isinstance(default, int | float) or name.endswith("_bytes"):
        if not text.isdecimal():
            raise InputError(f"the Kafka setting {name} must be a whole number")
        return int(text)
    return text
