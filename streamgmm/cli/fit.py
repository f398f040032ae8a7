"""`streamgmm fit`."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamgmm.cli.fitting import check_output, output_model_option, progress_bar
from streamgmm.cli.inputs import field_options, input_arguments, skip_bad_rows_option
from streamgmm.cli.shared import LocalPath, hardware_options, model_options, scoring_options
from streamgmm.connectors.codecs.fields import FieldNames
from streamgmm.errors import InputError
from streamgmm.options import FitOptions, StreamOptions

if TYPE_CHECKING:
    from streamgmm.online.model import Model

log = logging.getLogger("streamgmm")


@click.command()
@input_arguments
@output_model_option
@click.option(
    "--keep-ids-from",
    type=LocalPath(),
    metavar="MODEL",
    help="Give clusters the IDs and names that they have in this model.",
)
@click.option(
    "--label-field",
    metavar="PATH",
    help="Field with a label, which some rows have. Each label gets a cluster of that name.",
)
@skip_bad_rows_option
@model_options
@field_options
@scoring_options
@hardware_options
def fit(
    inputs: tuple[str, ...],
    output: Path,
    keep_ids_from: Path | None,
    label_field: str | None,
    skip_bad_rows: bool,
    fit_options: FitOptions,
    fields: FieldNames,
    stream_changes: dict[str, Any],
    device: str,
) -> None:
    """Fit a model to the rows of some files.

    INPUT is a file, a folder, a glob, or - for standard input. It need not fit in memory.
    Under torchrun each rank reads a share. A long fit that is cut short resumes when it is run again.

    \b
    Example:
      streamgmm fit embeddings.parquet -k 64 -o model.safetensors
      torchrun --nproc-per-node 4 -m streamgmm fit shards/ -o model.safetensors
    """
    from streamgmm.connectors.files.dataset import load_dataset
    from streamgmm.connectors.files.listing import list_files

    started, stream, files = time.monotonic(), StreamOptions(**stream_changes), list_files(inputs)
    check_output(output, files)

    # A wrong path has been reported by now, without the wait for torch.
    from streamgmm.cli.torchrun import launched_ranks, require_same_files
    from streamgmm.online.model import Model
    from streamgmm.online.progress import ProgressFile
    from streamgmm.pipeline.stored_models import read_model, restore_to_go_on

    checkpointer = ProgressFile(output)
    fields = replace(fields, kept=(label_field,), kept_by="--label-field") if label_field else fields
    with launched_ranks(device) as (ranks, own_device), progress_bar(hidden=ranks.rank > 0) as progress:
        require_same_files(ranks, files)
        earlier = restore_to_go_on(read_model(keep_ids_from), own_device) if keep_ids_from else None
        share = ranks.rank, ranks.size
        data = load_dataset(files, fields, skip_bad_rows=skip_bad_rows, share=share, progress=progress)
        if not any(ranks.gather(len(data.vectors))):
            raise InputError(f"{', '.join(inputs[:3])}: no good rows")
        model = Model.fit(
            data.vectors,
            fit_options,
            stream,
            device=own_device,
            ids=data.ids,
            texts=data.texts,
            fields=replace(data.fields, kept={}),
            labels=data.fields.kept.get(label_field) if label_field else None,
            keep_ids_from=earlier,
            progress=progress,
            ranks=ranks,
            checkpointer=checkpointer,
        )
        if not ranks.rank:
            model.save(output)
            checkpointer.remove()
    _summarize(model, fit_options)
    if earlier:
        _summarize_ids(earlier, model)
    log.info("wrote %s after %.1f s", output, time.monotonic() - started)


def _summarize(model: "Model", asked: FitOptions) -> None:
    summary = model.summary
    clusters = f"{model.n_clusters} cluster" + "s" * (model.n_clusters > 1)
    clusters += " (chosen)" * (asked.n_components == "auto")
    clusters += f", {len(model.cluster_names)} of them named" * bool(model.cluster_names)
    shape = f"{model.covariance_type} covariance"
    shape += f" of rank {model.rank}" * (model.covariance_type == "lowrank")
    shape += " (chosen)" * (asked.covariance_type == "auto")
    log.info("%s rows of %d dimensions: %s, %s", f"{summary.n_rows:,}", model.n_features, clusters, shape)
    if set_aside := summary.n_isolated + summary.n_copies:
        counts = (f"{count:,}" for count in (set_aside, summary.n_isolated, summary.n_copies))
        log.info("rows set aside: %s (%s that resemble no others, %s surplus copies)", *counts)
    log.info(
        "%s after %d iterations in %.1f s; log-likelihood %.3f a row",
        "converged" if summary.converged else "not converged (see --max-iter)",
        summary.n_iter,
        summary.seconds,
        summary.log_likelihood,
    )


def _summarize_ids(old: "Model", new: "Model") -> None:
    from streamgmm.online.startup.from_model import IdChanges

    changes = IdChanges.between(old, new)
    kept = f"{len(changes.kept) + len(changes.asleep)} kept"
    kept += f" ({len(changes.asleep)} of them asleep, with no rows here)" * bool(changes.asleep)
    log.info("cluster IDs: %s, %d added, %d lost", kept, len(changes.added), len(changes.lost))
