"""`streamgmm migrate`."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamgmm.cli.fitting import check_output, output_model_option, progress_bar
from streamgmm.cli.inputs import skip_bad_rows_option
from streamgmm.cli.shared import LocalPath, hardware_options
from streamgmm.connectors.codecs.fields import FieldNames

if TYPE_CHECKING:
    from streamgmm.online.startup.agreement import Agreement

log = logging.getLogger("streamgmm")

_WORST_SHOWN = 5
_IDS_SHOWN = 20
_GOOD_AGREEMENT = 0.9
_VECTOR = "embedding, or the only vector"


@click.command()
@click.argument("model", type=LocalPath())
@click.option("--old", metavar="INPUT", multiple=True, required=True, help="Rows from the model's embedder.")
@click.option("--new", metavar="INPUT", multiple=True, required=True, help="The same, from the new embedder.")
@output_model_option
@click.option("--old-field", metavar="PATH", show_default=_VECTOR, help="Field of --old with the vector.")
@click.option("--new-field", metavar="PATH", show_default=_VECTOR, help="Field of --new with the vector.")
@click.option("--id-field", metavar="PATH", show_default="id", help="Field that joins the two inputs.")
@click.option("--text-field", metavar="PATH", help="Field of --new with the text, for keywords.")
@skip_bad_rows_option
@hardware_options
def migrate(
    model: Path,
    old: tuple[str, ...],
    new: tuple[str, ...],
    output: Path,
    old_field: str | None,
    new_field: str | None,
    id_field: str | None,
    text_field: str | None,
    skip_bad_rows: bool,
    device: str,
) -> None:
    """Carry a model over to another embedder.

    It keeps its IDs, names and history. MODEL is a model file, a state folder or a folder of snapshots, and
    is not changed. Give about 5,000 usual rows, embedded both ways. They are joined by id, or by position if
    they have none.

    \b
    Example:
      streamgmm migrate state/ --old minilm.parquet --new e5.parquet -o e5.safetensors
    """
    from streamgmm.connectors.files.dataset import load_dataset
    from streamgmm.connectors.files.listing import list_files

    old_files, new_files = list_files(old), list_files(new)
    check_output(output, [*old_files, *new_files])

    # A wrong path has been reported by now, without the wait for torch.
    from streamgmm.online.startup.pairing import Pairing
    from streamgmm.pipeline.stored_models import read_model, restore_to_go_on

    source = restore_to_go_on(read_model(model), device)
    with progress_bar() as progress:
        load = partial(load_dataset, skip_bad_rows=skip_bad_rows, progress=progress)
        before = load(old_files, FieldNames(old_field, id_field))
        after = load(new_files, FieldNames(new_field, id_field, text_field))
    pairing = Pairing.by_id(before.vectors, before.ids, after.vectors, after.ids)
    log.info("%s", pairing)
    migrated, agreement = source.migrate(before.vectors, after.vectors, pairing, after.ids, after.texts)
    migrated.save(output)
    click.echo(_describe(agreement, source.cluster_names))
    if agreement.share < _GOOD_AGREEMENT:
        log.warning("more than one row in ten will change its ID; more pairs may help")
    widths = source.n_features, migrated.n_features
    log.info("wrote %s: model %s, from %d to %d dimensions", output, migrated.model_id, *widths)


def _describe(agreement: "Agreement", names: dict[int, str]) -> str:
    def shown(cluster_id: int) -> str:
        return f"{cluster_id} ({names[cluster_id]})" if cluster_id in names else str(cluster_id)

    lines = [f"agreement: {agreement.share:.1%} of {agreement.rows:,} held-out rows keep their ID"]
    for cluster_id, rows, kept, lost_to in agreement.clusters[:_WORST_SHOWN]:
        if lost_to is not None:
            others = f"most others go to {shown(lost_to)}"
            lines.append(f"  cluster {shown(cluster_id)}: {kept / rows:.0%} of {rows:,}; {others}")
    if absent := agreement.without_rows:
        more = f" and {len(absent) - _IDS_SHOWN} more" * (len(absent) > _IDS_SHOWN)
        listed = ", ".join(map(shown, absent[:_IDS_SHOWN]))
        lines.append(f"clusters with no rows among these, carried over unchecked: {listed}{more}")
    return "\n".join(lines)
