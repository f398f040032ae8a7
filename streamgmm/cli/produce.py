"""`streamgmm produce`."""

import logging
import math
from contextlib import closing
from dataclasses import replace

import click

from streamgmm.cli.inputs import basic_field_options, input_arguments
from streamgmm.cli.kafka_options import Cluster, check_topic_names, cluster_options
from streamgmm.cli.signals import stop_on_signal
from streamgmm.connectors.codecs.fields import FieldNames

log = logging.getLogger("streamgmm")


@click.command()
@input_arguments
@click.option("--topic", metavar="TOPIC", required=True, help="Topic to write.")
@click.option(
    "--partitions", type=click.IntRange(min=1), help="Create the topic, if it is missing, with so many."
)
@click.option(
    "--value-format",
    type=click.Choice(["json", "base64", "float32", "float16"], case_sensitive=False),
    default="json",
    help="Format of the messages. Only json carries a row's other fields.",
)
@click.option("--rate", type=click.FloatRange(min=0, min_open=True), help="Most rows a second.")
@cluster_options
@basic_field_options
def produce(
    inputs: tuple[str, ...],
    topic: str,
    partitions: int | None,
    value_format: str,
    rate: float | None,
    cluster: Cluster,
    fields: FieldNames,
) -> None:
    """Replay files onto a Kafka topic.

    Each row becomes one message, keyed by its id.

    \b
    Example:
      streamgmm produce embeddings.parquet --topic embeddings --partitions 3
    """
    check_topic_names([topic])
    if rate and not math.isfinite(rate):
        raise click.UsageError("--rate must be a finite number; leave it out for no limit")

    from streamgmm.connectors.files.listing import list_files
    from streamgmm.connectors.files.source import FileSource
    from streamgmm.connectors.kafka.replay import replay
    from streamgmm.connectors.kafka.sinks import TopicWriter
    from streamgmm.connectors.kafka.topics import create_topic

    files = list_files(inputs)  # a wrong path must not leave a topic behind
    source = FileSource(files, replace(fields, keep_all=value_format == "json"))
    if partitions:
        create_topic(cluster(), topic, partitions)
    with stop_on_signal() as stop, closing(TopicWriter(cluster(), topic, stop)) as writer:
        sent = replay(source, writer, value_format, rate, stop)
    log.info("sent %s messages to %s, with %s", f"{sent:,}", topic, cluster().name)
