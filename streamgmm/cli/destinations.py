"""The options that say where `consume` sends records, alerts and dead letters."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

import click

from streamgmm.cli.kafka_options import Cluster, check_topic_names
from streamgmm.cli.shared import URL, LocalPath, bundle

if TYPE_CHECKING:
    from streamgmm.pipeline.committer import Outputs
    from streamgmm.pipeline.protocols import Sink

_URL_WITHOUT_SCHEME = re.compile(r"([\w-]+(?:[.:][\w-]+)+)/")


@dataclass(frozen=True)
class Destinations:
    output: Path | None
    output_topic: str | None
    no_records: bool
    alerts: tuple[str, ...]
    webhook_file: Path | None
    alerts_topic: str | None
    alert_text: bool
    dead_letters: Path | None
    dead_letters_topic: str | None
    overwrite: bool

    def __post_init__(self) -> None:
        if self.no_records and (self.output or self.output_topic):
            raise click.UsageError("--no-records cannot go with --output or --output-topic")
        check_topic_names(self.topics)
        for place in self.alerts:
            if (host := _URL_WITHOUT_SCHEME.match(place)) and not Path(host[1]).is_dir():
                raise click.UsageError("start --alerts with https:// for a webhook, or with ./ for a file")
        regular = [path.resolve() for path in self.files if path.is_file() or not path.exists()]
        if len(set(regular)) < len(regular):
            raise click.UsageError("records, alerts and dead letters each need a file of their own")

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.output, *self._alert_files, self.dead_letters) if path]

    @property
    def topics(self) -> list[str]:
        return [topic for topic in (self.output_topic, self.alerts_topic, self.dead_letters_topic) if topic]

    @property
    def wants_alerts(self) -> bool:
        return bool(self.alerts or self.webhook_file or self.alerts_topic)

    @property
    def _alert_files(self) -> list[Path]:
        return [Path(place) for place in self.alerts if place and not URL.match(place)]

    def _services(self, stream: str) -> list[tuple[str, "Sink"]]:
        urls = [place for place in self.alerts if URL.match(place)]
        if self.webhook_file:
            text = self.webhook_file.read_text(encoding="utf-8-sig", errors="replace")
            urls[:0] = [line for line in text.splitlines() if line.strip()] or [""]
        if not urls:
            return []
        from streamgmm.connectors.destinations.choice import alert_sender

        return [alert_sender(url, stream, with_text=self.alert_text) for url in urls]

    def outputs(
        self,
        cluster: Cluster,
        stop: Event,
        protected: Collection[Path],
        state: Path | None,
        kept: Sequence[str],
        stream: str,
    ) -> "Outputs":
        """Sinks that are not open yet. None may write to a `protected` file.

        `kept` names the records' kept fields, and `stream` tells a pager where an incident is.
        """
        from streamgmm.connectors.alerts import alert_lines
        from streamgmm.connectors.dead_letters import dead_letter_lines
        from streamgmm.connectors.files.output import refuse_protected
        from streamgmm.connectors.files.sinks import LineSink, record_sink
        from streamgmm.pipeline.committer import Outputs

        for path in self.files:
            refuse_protected(path, protected)
        results, dead_letters = self._topic_sinks(cluster, stop) if self.topics else ({}, {})
        if self.output or not (self.output_topic or self.no_records):
            name = "records file" if self.output else "standard output"
            results[name] = record_sink(
                self.output, kept=kept, protected=protected, overwrite=self.overwrite, state=state
            )
        files = [
            LineSink(path, alert_lines, overwrite=self.overwrite, state=state) for path in self._alert_files
        ]
        results |= _numbered([*(("alerts file", sink) for sink in files), *self._services(stream)])
        if self.dead_letters:
            dead_letters["dead file"] = LineSink(
                self.dead_letters, dead_letter_lines, overwrite=self.overwrite, state=state
            )
        return Outputs(results, dead_letters)

    def _topic_sinks(self, cluster: Cluster, stop: Event) -> tuple[dict[str, "Sink"], dict[str, "Sink"]]:
        from streamgmm.connectors.kafka import sinks

        results: dict[str, Sink] = {}
        dead_letters: dict[str, Sink] = {}
        for group, name, topic, to_messages in (
            (results, "records topic", self.output_topic, sinks.record_messages),
            (results, "alerts topic", self.alerts_topic, sinks.alert_messages),
            (dead_letters, "dead topic", self.dead_letters_topic, sinks.dead_letter_messages),
        ):
            if topic:
                group[name] = sinks.TopicSink(cluster(), topic, to_messages, stop)
        return results, dead_letters


def _numbered(sinks: Iterable[tuple[str, "Sink"]]) -> dict[str, "Sink"]:
    """By their kind, with a number from the second of a kind on."""
    named, counts = {}, Counter[str]()
    for kind, sink in sinks:
        counts[kind] += 1
        named[kind if counts[kind] == 1 else f"{kind} {counts[kind]}"] = sink
    return named


class _Place(click.types.StringParamType):
    envvar_list_splitter = "\n"  # a path may hold spaces, and a URL commas


output_option = click.option(
    "-o",
    "--output",
    type=LocalPath(dir_okay=False),
    show_default="standard output",
    help="File for the records: .jsonl, .csv, .tsv or .parquet.",
)

destination_options = bundle(
    "destinations",
    Destinations,
    output_option,
    click.option("--output-topic", metavar="TOPIC", help="Topic for the records."),
    click.option("--no-records", is_flag=True, help="Write no records, as when scorers do that."),
    click.option(
        "--alerts",
        type=_Place(),
        multiple=True,
        metavar="FILE|URL",
        help="Where alerts go; may be repeated. A JSON Lines file, a webhook, pagerduty://KEY, "
        "alertmanager+http://HOST:PORT, or an Apprise URL such as slack://...",
    ),
    click.option(
        "--webhook-file",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="File with URLs for --alerts, one a line, to keep them off the command line.",
    ),
    click.option("--alert-text", is_flag=True, help="Send keywords and sample rows to those URLs too."),
    click.option("--alerts-topic", metavar="TOPIC", help="Topic for the alerts."),
    click.option("--dead-letters", type=LocalPath(dir_okay=False), help="JSON Lines file for the bad rows."),
    click.option("--dead-letters-topic", metavar="TOPIC", help="Topic for the bad rows."),
    click.option("--overwrite", is_flag=True, help="Replace output files that are not this state's own."),
)
"""Passes `destinations: Destinations`."""
