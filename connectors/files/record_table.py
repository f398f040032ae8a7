"""Records as an Arrow table, for CSV and Parquet. A bad row has an `error` and no scores."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgmm.connectors.codecs.fields import RECORD_FIELDS, SCORE_FIELDS, list_names
from streamgmm.connectors.codecs.records import cluster_names
from streamgmm.pipeline.batch import Batch
from streamgmm.pipeline.protocols import Position
from streamgmm.plain import to_text
from streamgmm.results import Result

log = logging.getLogger("streamgmm")

_TYPES = {
    **dict.fromkeys(["cluster_id", "model_version"], pa.int64()),
    **dict.fromkeys(["posterior", "log_density", "anomaly_score", "p_value"], pa.float64()),
    "is_anomaly": pa.bool_(),
}
_COLUMNS_OF_RELEASE_0_1 = [name for name in RECORD_FIELDS if name != "cluster_name"]


def record_schema(columns: Sequence[str]) -> pa.Schema:
    """Ids and kept fields are text here, since a later row may hold anything."""
    return pa.schema({name: _TYPES.get(name, pa.string()) for name in columns})


def output_columns(path: Path, kept: Sequence[str], resumed: Position | None) -> list[str]:
    """The columns of a new output, or those that one has which is `resumed`."""
    if resumed is None:
        return [*RECORD_FIELDS, *kept]
    columns: list[str] = resumed.get("columns", _COLUMNS_OF_RELEASE_0_1)
    if lacking := [name for name in kept if name not in columns]:
        log.warning("%s keeps the columns that it has; for %s, write a new file", path, list_names(lacking))
    return columns


def record_table(batch: Batch, result: Result, schema: pa.Schema) -> pa.RecordBatch:
    bad, errors = np.zeros(len(batch), bool), list[str | None]([None] * len(batch))
    for row, cause in result.errors.items():
        bad[row], errors[row] = True, cause
    columns: dict[str, Any] = {name: list(map(to_text, column)) for name, column in batch.fields.kept.items()}
    columns |= {name: pa.array(getattr(result, name), mask=bad) for name in (*SCORE_FIELDS, "model_version")}
    columns["model_id"] = pc.if_else(bad, None, result.model_id)
    columns["id"] = list(map(str, batch.ids))
    columns |= {"source": batch.sources, "error": errors, "cluster_name": cluster_names(result)}
    nulls = pa.nulls(len(batch), pa.string())
    return pa.record_batch([columns.get(name) or nulls for name in schema.names], schema=schema)
