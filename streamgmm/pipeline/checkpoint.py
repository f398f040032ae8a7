"""What a checkpoint holds beside the model, and its form as JSON."""

import dataclasses
import secrets
from collections.abc import Sequence
from typing import Any, Self

import msgspec
import numpy as np

from streamgmm.fields import Fields
from streamgmm.pipeline.batch import Batch
from streamgmm.pipeline.job import ROLLBACK_MB
from streamgmm.pipeline.protocols import Position
from streamgmm.results import Alert, Result, RowId

MAX_LOG_ENTRIES = 1000

_COLUMNS = {
    "cluster_id": "<i8",
    "posterior": "<f8",
    "log_density": "<f8",
    "anomaly_score": "<f8",
    "p_value": "<f8",
    "is_anomaly": "?",
    "model_version": "<i8",
}
_AS_THEY_ARE = ("model_id", "errors", "alerts", "cluster_names")


class Unsent(msgspec.Struct, frozen=True):
    """Records or alerts that wait for a checkpoint, with what sinks need of their rows and no more."""

    ids: Sequence[RowId] = ()
    sources: Sequence[str] | None = None
    keys: Sequence[bytes | None] | None = None
    columns: dict[str, bytes] = msgspec.field(default_factory=lambda: dict.fromkeys(_COLUMNS, b""))
    model_id: str = ""
    errors: dict[int, str] = {}
    alerts: list[Alert] = []
    cluster_names: dict[int, str] = {}
    kept: dict[str, Sequence[Any]] = {}

    @classmethod
    def pack(cls, batch: Batch, result: Result) -> Self:
        columns = {name: getattr(result, name).astype(kind).tobytes() for name, kind in _COLUMNS.items()}
        rest = {name: getattr(result, name) for name in _AS_THEY_ARE}
        return cls(list(batch.ids), batch.sources, batch.keys, columns, **rest, kept=dict(batch.fields.kept))

    def unpack(self) -> tuple[Batch, Result]:
        no_vectors, fields = np.empty((len(self.ids), 0), np.float32), Fields(kept=self.kept)
        batch = Batch(no_vectors, self.ids, self.errors, sources=self.sources, keys=self.keys, fields=fields)
        columns: Any = {name: np.frombuffer(self.columns[name], kind) for name, kind in _COLUMNS.items()}
        return batch, Result(**columns, **{name: getattr(self, name) for name in _AS_THEY_ARE})

    def only(self, rows: list[int]) -> Self:
        """With the records at these positions alone, and all alerts."""

        def some(values: Any) -> Any:
            return None if values is None else [values[at] for at in rows]

        return msgspec.structs.replace(
            self,
            ids=some(self.ids),
            sources=some(self.sources),
            keys=some(self.keys),
            columns={n: np.frombuffer(self.columns[n], kind)[rows].tobytes() for n, kind in _COLUMNS.items()},
            errors={new: self.errors[old] for new, old in enumerate(rows) if old in self.errors},
            kept={name: some(values) for name, values in self.kept.items()},
        )


class LogEntry(msgspec.Struct, frozen=True):
    """An operator's command that was carried out."""

    token: str  # of its request
    command: str
    summary: str
    time: str
    version: int  # the model's, with the change
    row: int
    undo_version: int | None  # of the checkpoint that was kept from just before

    def __str__(self) -> str:
        undo = "" if self.undo_version is None else f"; to undo, roll back to {self.undo_version}"
        return f"{self.summary} (version {self.version}{undo})"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The model has taken every row before `source`. Their results are in the `sinks`, or `unsent`.

    `learner` names the state folder's line of checkpoints for good, and `sequence` counts them.
    Cluster IDs below `reserved_ids` may have gone out for good since, so a restart must not give them out.
    """

    learner: str = dataclasses.field(default_factory=lambda: secrets.token_hex(4))
    sequence: int = 0
    source: Position | None = None
    sinks: dict[str, Position] = dataclasses.field(default_factory=dict)
    unsent: list[Unsent] = dataclasses.field(default_factory=list)
    seen_good_row: bool = False
    former_models: list[str] = dataclasses.field(default_factory=list)
    reserved_ids: int = 0
    log: list[LogEntry] = dataclasses.field(default_factory=list)
    rollback_mb: int = ROLLBACK_MB  # the learner's choice, for the commands that come while it is stopped

    def with_entry(self, entry: LogEntry) -> Self:
        return dataclasses.replace(self, log=[*self.log, entry][-MAX_LOG_ENTRIES:])

    def to_json(self) -> dict[str, Any]:
        return {"checkpoint": msgspec.to_builtins(self, str_keys=True)}

    @classmethod
    def from_json(cls, extra: dict[str, Any]) -> Self:
        """A plain model file has no such part, and stands at the start."""
        return msgspec.convert(extra.get("checkpoint", {}), cls, str_keys=True)
