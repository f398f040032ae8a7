"""`streamgmm select`."""

import json
import logging
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamgmm.cli.fitting import check_output, progress_bar
from streamgmm.cli.inputs import field_options, input_arguments, skip_bad_rows_option
from streamgmm.cli.shared import LocalPath, fitting_options, hardware_options
from streamgmm.connectors.codecs.fields import FieldNames
from streamgmm.options import COVARIANCE_TYPES, CRITERIA, MAX_CANDIDATES, FitOptions

if TYPE_CHECKING:
    from streamgmm.mixture.comparison import Candidate, Comparison

log = logging.getLogger("streamgmm")


def _parse_counts(value: str) -> list[int]:
    counts: list[int] = []
    for part in value.split(","):
        match = re.fullmatch(r"\s*([1-9]\d*)(?:\s*(?:\.\.|-)\s*([1-9]\d*))?\s*", part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError(f"{part!r} is neither a count from 1 up nor a rising range, such as 2..8")
        counts += span[: MAX_CANDIDATES + 1]  # enough to be refused
    return counts


def _parse_families(value: str) -> list[str]:
    families = [part.strip().lower() for part in value.split(",")]
    if unknown := [family for family in families if family not in COVARIANCE_TYPES]:
        raise ValueError(f"{unknown[0]!r} is not one of {', '.join(COVARIANCE_TYPES)}")
    return families


@click.command()
@input_arguments
@click.option(
    "-k",
    "--n-components",
    "counts",
    type=_parse_counts,
    default="2..8",
    metavar="COUNTS",
    help="Numbers of clusters to try, such as 2..8 or 16,32,64.",
)
@click.option(
    "--covariance-type",
    "families",
    type=_parse_families,
    default=FitOptions.covariance_type,
    metavar="TYPES",
    help="Shapes to try, such as full,tied,diag,spherical,lowrank.",
)
@click.option(
    "--criterion",
    type=click.Choice(CRITERIA, case_sensitive=False),
    default=CRITERIA[0],
    help="What decides. held-out takes the smallest model within noise of the best.",
)
@click.option(
    "-o",
    "--output",
    type=LocalPath(dir_okay=False),
    metavar="MODEL",
    help="Save the winner to this model file.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a table.")
@skip_bad_rows_option
@fitting_options
@field_options
@hardware_options
def select(
    inputs: tuple[str, ...],
    counts: list[int],
    families: list[str],
    criterion: str,
    output: Path | None,
    as_json: bool,
    skip_bad_rows: bool,
    fit_options: FitOptions,
    fields: FieldNames,
    device: str,
) -> None:
    """Compare numbers and shapes of clusters.

    Each candidate is fitted twice, for BIC and AIC and for the likelihood of held-out rows. For a quick
    choice of the number alone, use `fit -k auto`.

    \b
    Example:
      streamgmm select points.csv -k 2..8 --covariance-type full,diag -o model.safetensors
    """
    from streamgmm.connectors.files.dataset import load_dataset
    from streamgmm.connectors.files.listing import list_files

    files = list_files(inputs)
    if output:
        check_output(output, files)

    from streamgmm.mixture.comparison import compare, plan
    from streamgmm.mixture.rows import resolve_device
    from streamgmm.online.model import Model

    plans = plan(fit_options, counts, families)
    with progress_bar() as progress:
        data = load_dataset(files, fields, skip_bad_rows=skip_bad_rows, progress=progress)
        comparison = compare(data.vectors, plans, resolve_device(device), progress)
    best = comparison.winners[criterion]
    click.echo(_as_json(comparison, criterion) if as_json else _as_table(comparison, criterion))
    if len(set(counts)) > 1 and best.n_components == max(counts):
        log.info("the winner has the most clusters tried, so more may be better still")
    if output:
        options = comparison.plans[best]
        with progress_bar() as progress:
            model = Model.fit(
                data.vectors,
                options,
                device=device,
                ids=data.ids,
                texts=data.texts,
                fields=data.fields,
                progress=progress,
            )
        model.save(output)
        log.info("wrote %s", output)


def _as_json(comparison: "Comparison", criterion: str) -> str:
    candidates = [asdict(candidate) for candidate in comparison.candidates]
    best = asdict(comparison.winners[criterion])
    return json.dumps({"criterion": criterion, "best": best, "candidates": candidates})


def _as_table(comparison: "Comparison", criterion: str) -> str:
    def line(c: "Candidate") -> str:
        won = ", ".join(name for name, winner in comparison.winners.items() if winner is c)
        notes = [f"best by {won}"] * bool(won) + ["not converged"] * (not c.converged)
        figures = f"{c.n_parameters:>12,}{c.bic:>18,.1f}{c.aic:>18,.1f}{c.held_out:>12.3f}"
        return f"{c.n_components:>5}  {c.covariance_type:<10}{figures}  {'; '.join(notes)}".rstrip()

    best = comparison.winners[criterion]
    header = f"{'K':>5}  {'covariance':<10}{'parameters':>12}{'BIC':>18}{'AIC':>18}{'held-out':>12}"
    verdict = f"winner by {criterion}: -k {best.n_components} --covariance-type {best.covariance_type}"
    return "\n".join([header, *map(line, comparison.candidates), "", verdict])
