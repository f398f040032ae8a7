"""`streamgmm inspect`."""

import json
import logging
from pathlib import Path
from typing import Any

import click

from streamgmm.cli.shared import LocalPath

log = logging.getLogger("streamgmm")

CLUSTERS_SHOWN = 20
_HISTORY_COLUMNS = ["start", "cluster_id", "rows", "anomalies"]


@click.command()
@click.argument("model", type=LocalPath())
@click.option("--json", "as_json", is_flag=True, help="Print everything, as one JSON object.")
@click.option(
    "--all", "everything", is_flag=True, help=f"List every cluster, not only the top {CLUSTERS_SHOWN}."
)
@click.option(
    "--history",
    type=LocalPath(dir_okay=False),
    help="Write each cluster's rows and anomalies over time to this .csv or .parquet file instead.",
)
@click.option("--overwrite", is_flag=True, help="Let --history replace a file that is no such table.")
def inspect(model: Path, as_json: bool, everything: bool, history: Path | None, overwrite: bool) -> None:
    """Describe a model.

    MODEL is a model file, a folder of snapshots, or a state folder, even one that is in use.

    \b
    Examples:
      streamgmm inspect streamgmm-state/embeddings
      streamgmm inspect model.safetensors --json | jq '.clusters | length'
      streamgmm inspect streamgmm-state/embeddings --history counts.csv
    """
    from streamgmm.online import storage
    from streamgmm.online.summaries import described
    from streamgmm.pipeline.state import model_file

    if history:
        _write_history(model_file(model), history, overwrite)
        if not as_json:
            return
    facts = described(storage.read(model_file(model)))
    if as_json:
        click.echo(json.dumps(facts))
        return
    limit = None if everything else CLUSTERS_SHOWN
    click.echo("\n".join([*_overview(facts), *_clusters(facts, limit), *_retired(facts, limit)]))


def _write_history(model: Path, output: Path, overwrite: bool) -> None:
    from streamgmm.connectors.files.output import not_ours, refuse_protected

    refuse_protected(output, [model])
    if output.is_file() and output.stat().st_size and not (overwrite or _is_history(output)):
        raise not_ours(output)

    from streamgmm.online.history import history_table
    from streamgmm.online.model import Model

    output.parent.mkdir(parents=True, exist_ok=True)
    table = history_table(Model.load(model, "cpu"), output)
    log.info("wrote %s rows to %s", f"{len(table):,}", output)


def _is_history(path: Path) -> bool:
    from pyarrow import ArrowInvalid, csv, parquet

    try:
        schema = csv.open_csv(path).schema if path.suffix.lower() == ".csv" else parquet.read_schema(path)
        return bool(schema.names == _HISTORY_COLUMNS)
    except (ArrowInvalid, UnicodeDecodeError):
        return False


def _overview(facts: dict[str, Any]) -> list[str]:
    asleep = sum(cluster["asleep"] for cluster in facts["clusters"])
    rank = f", rank {facts['rank']}" if facts["covariance_type"] == "lowrank" else ""
    stream = facts["stream"]
    lines = {
        "model": f"{facts['model_id']}, version {facts['model_version']}"
        + ", provisional" * facts["provisional"],
        "dimensions": facts["n_features"],
        "covariance": facts["covariance_type"] + rank,
        "clusters": f"{len(facts['clusters'])} ({asleep} asleep, {len(facts['retired'])} retired)",
        "rows fitted": f"{facts['fit']['n_rows']:,}",
        "rows seen": f"{facts['rows_seen']:,}",
        "half-life": f"{stream['half_life']:,.0f} rows",
        "false alarms": f"{stream['false_alarm_rate']:g}",
        "incidents": "; ".join(f"{a['key']}: {a['summary']}" for a in facts["open_incidents"]) or "none open",
    }
    return [f"{name:<14}{value}" for name, value in lines.items()]


def _clusters(facts: dict[str, Any], limit: int | None) -> list[str]:
    clusters = sorted(facts["clusters"], key=lambda cluster: -cluster["weight"])
    notes = [_origin(c) + ", asleep" * c["asleep"] + _mute(c) for c in clusters]
    width = max(map(len, notes[:limit]))
    lines = [f"{'cluster':>8}{'weight':>9}  {'origin':<{width}}{'coherence':>11}  name and keywords"]
    for cluster, note in zip(clusters, notes, strict=True):
        coherence = "" if cluster["coherence"] is None else f"{cluster['coherence']:.2f}"
        words = f'"{cluster["name"]}" ' * bool(cluster["name"]) + ", ".join(cluster["keywords"])
        line = f"{cluster['id']:>8}{cluster['weight']:>9.2%}  {note:<{width}}{coherence:>11}  {words}"
        lines.append(line.rstrip())
    return ["", lines[0], *_first(lines[1:], limit)]


def _mute(cluster: dict[str, Any]) -> str:
    until = f" until {cluster['muted_until']}" if cluster["muted_until"] else ""
    return f", muted{until}" if cluster["muted"] else ""


def _retired(facts: dict[str, Any], limit: int | None) -> list[str]:
    lines = []
    for cluster in reversed(facts["retired"]):
        fate = "dropped" if cluster["merged_into"] is None else f"merged into {cluster['merged_into']}"
        lines.append(f"{cluster['id']:>8}  {_origin(cluster)}, {fate} at row {cluster['retired_at']:,}")
    return ["", f"{'retired':>8}  history", *_first(lines, limit)] if lines else []


def _origin(cluster: dict[str, Any]) -> str:
    if cluster["split_from"] is not None:
        return f"split from {cluster['split_from']} at row {cluster['born_at']:,}"
    return f"born at row {cluster['born_at']:,}" if cluster["born_at"] else "fitted"


def _first(lines: list[str], limit: int | None) -> list[str]:
    shown = lines[:limit]
    return shown if shown == lines else [*shown, f"and {len(lines) - len(shown):,} more, which --all lists"]
