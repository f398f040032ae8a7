"""The options that say which Kafka to use, and what to read from it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from streamgmm.cli.shared import bundle
from streamgmm.connectors.codecs.fields import VALUE_FORMATS, FieldNames

if TYPE_CHECKING:
    from streamgmm.connectors.kafka.client import Client
    from streamgmm.pipeline.protocols import Source

_TOPIC = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]+")

Cluster = Callable[[], "Client"]
"""Loads the settings on first use, so that a run on files needs neither them nor the client."""


def check_topic_names(names: Iterable[str]) -> None:
    if wrong := [name for name in names if not _TOPIC.fullmatch(name)]:
        raise click.UsageError(f"{wrong[0]!r} is no topic's name: Kafka allows letters, digits and . _ -")


def _cluster(bootstrap_servers: str | None, kafka_config: Path | None, kafka_client: str) -> Cluster:
    @cache
    def load() -> "Client":
        from streamgmm.connectors.kafka.choice import choose_client
        from streamgmm.connectors.kafka.settings import KafkaSettings

        return choose_client(KafkaSettings.load(bootstrap_servers, kafka_config), kafka_client)

    return load


cluster_options = bundle(
    "cluster",
    _cluster,
    click.option(
        "--bootstrap-servers", metavar="HOST:PORT,...", show_default="localhost:9092", help="Brokers."
    ),
    click.option(
        "--kafka-config",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="Properties file with TLS, SASL and other client settings. Each can also be set in the "
        "environment: sasl.password is STREAMGMM_KAFKA_SASL_PASSWORD.",
    ),
    click.option(
        "--kafka-client",
        type=click.Choice(["auto", "kafka-python", "confluent"], case_sensitive=False),
        default="auto",
        help="Client library. auto takes confluent-kafka, the faster one, if it is installed.",
    ),
)
"""Passes `cluster: Cluster`."""


@dataclass(frozen=True)
class Reading:
    topic: tuple[str, ...]
    group: str | None
    start: Literal["earliest", "latest"]
    stop_at_end: bool
    force_resume: bool
    value_format: str
    schema_registry: str | None

    def __post_init__(self) -> None:
        check_topic_names(self.topics)

    @property
    def topics(self) -> list[str]:
        return sorted({name.strip() for names in self.topic for name in names.split(",")} - {""})

    @property
    def name(self) -> str:
        """For the default state folder and group."""
        return "+".join(self.topics)

    def source(self, cluster: Cluster, fields: FieldNames, *, learn: bool, has_state: bool) -> "Source":
        from streamgmm.connectors.codecs.messages import MessageDecoder
        from streamgmm.connectors.kafka.exclusive import ExclusiveSource
        from streamgmm.connectors.kafka.shared import SharedSource
        from streamgmm.connectors.kafka.source import Subscription

        role = "learner" if learn else "watcher" if has_state else "scorers"
        group = self.group or f"streamgmm.{role}.{self.name}"
        subscription = Subscription(self.topics, group, self.start, self.stop_at_end, self.force_resume)
        decoder = partial(MessageDecoder, self.value_format, fields, schema_registry=self.schema_registry)
        return (ExclusiveSource if has_state else SharedSource)(cluster(), subscription, decoder)


reading_options = bundle(
    "reading",
    Reading,
    click.option("--topic", metavar="TOPIC", multiple=True, help="Topic to read; may be repeated."),
    click.option("--group", metavar="GROUP", show_default="streamgmm.ROLE.TOPIC", help="Consumer group."),
    click.option(
        "--start",
        type=click.Choice(["earliest", "latest"], case_sensitive=False),
        default="earliest",
        help="Where to read from when there is no position yet.",
    ),
    click.option("--stop-at-end", is_flag=True, help="Exit after the messages that the topics hold now."),
    click.option(
        "--force-resume",
        is_flag=True,
        help="Go on with a warning when offsets expired, a topic was recreated, or the state was lost.",
    ),
    click.option(
        "--value-format",
        type=click.Choice(VALUE_FORMATS, case_sensitive=False),
        default="auto",
        help="Format of the messages.",
    ),
    click.option(
        "--schema-registry", metavar="URL", help="Registry that holds the schemas of Avro messages."
    ),
)
"""Passes `reading: Reading`."""
