"""Carrying out an operator's commands, between two batches. One that is refused changes nothing."""

from dataclasses import dataclass, fields, replace

import numpy as np

from streamgmm.commands import (
    FOREVER,
    Accept,
    Forget,
    MergeIds,
    ModelCommand,
    Mute,
    Name,
    Outcome,
    Unmute,
    iso_time,
)
from streamgmm.errors import InputError
from streamgmm.online import explanation, incidents, lifecycle, review
from streamgmm.online.block import Block, Mask, Objects, on_device, plain_id
from streamgmm.online.clusters.registry import Merge
from streamgmm.online.state import State

_KEPT_BY_A_ROLLBACK = ("stream", "history", "alerts", "rows_seen", "version")


@dataclass(frozen=True, eq=False)
class Restore:
    """Become this older state of the same model, which is used up."""

    older: State


def carry_out(state: State, command: ModelCommand | Restore | Merge) -> Outcome:
    match command:
        case Name():
            return _name(state, command)
        case Mute() | Unmute():
            return _mute(state, command.cluster_id, command.until if isinstance(command, Mute) else 0.0)
        case MergeIds():
            return _merge(state, command)
        case Accept():
            return _accept(state)
        case Forget():
            return _forget(state, command.ids)
        case Restore():
            return _restore(state, command.older)
        case Merge():
            lifecycle.shape(state)
            lifecycle.merge(state, command)
            return Outcome(f"cluster {command.kept} has absorbed {command.absorbed}")


def _pin(state: State, ids: list[int]) -> None:
    """Check these public IDs, and shape those that are young, as young clusters come and go."""
    registry = state.clusters.registry
    if unknown := [cluster_id for cluster_id in ids if cluster_id not in state.cluster_ids.tolist()]:
        gone = next((gone for gone in registry.retired if gone.id == unknown[0]), None)
        if gone is None:
            raise InputError(f"there is no cluster {unknown[0]}; `streamgmm inspect --all` lists them")
        raise InputError(f"cluster {gone.id} was {gone.fate} at row {gone.retired_at:,}")
    lifecycle.shape(state, np.isin(registry.young_ids, ids))


def _name(state: State, command: Name) -> Outcome:
    _pin(state, [command.cluster_id])
    state.clusters.registry = state.clusters.registry.with_names({command.cluster_id: command.text or None})
    what = f'is named "{command.text}"' if command.text else "has no name"
    return Outcome(f"cluster {command.cluster_id} {what}")


def _mute(state: State, cluster_id: int, until: float) -> Outcome:
    _pin(state, [cluster_id])
    state.clusters.registry = state.clusters.registry.with_mute(cluster_id, until)
    if not until:
        return Outcome(f"cluster {cluster_id} is not muted")
    return Outcome(f"cluster {cluster_id} is muted" + f" until {iso_time(until)}" * (until < FOREVER))


def _merge(state: State, command: MergeIds) -> Outcome:
    ids, clusters = [command.kept, *command.absorbed], state.clusters
    if len(set(ids)) < max(len(ids), 2):
        raise InputError(f"a merge takes two or more different clusters, not {', '.join(map(str, ids))}")
    _pin(state, ids)
    for absorbed in command.absorbed:
        clusters.registry = clusters.registry.with_public_id(command.kept, absorbed, state.rows_seen)
    which = "clusters {} are" if len(ids) > 2 else "cluster {} is"
    return Outcome(f"{which.format(', '.join(map(str, command.absorbed)))} merged into {command.kept}")


def _accept(state: State) -> Outcome:
    if not (resolved := incidents.accept(state)):
        raise InputError("no incident is open, so there is nothing to accept")
    return Outcome(f"accepted as the new normal: {', '.join(alert.key for alert in resolved)}", resolved)


def _forget(state: State, ids: frozenset[str]) -> Outcome:
    memory, candidates = state.memory, state.emerging.candidates
    slots = np.flatnonzero(_among(memory.ids, ids))
    found = {str(plain_id(row_id)) for row_id in memory.ids[slots]}
    memory.forget(slots)
    for at, rows in enumerate(state.pending):
        if (gone := _among(rows.ids, ids)).any():
            found |= {str(plain_id(row_id)) for row_id in rows.ids[gone]}
            state.pending[at] = _blanked(rows, gone)
    incidents.forget_rows(state, ids)
    review.forget_discarded(state)
    memory.erase_free_slots()
    candidates.means[:], candidates.table[:] = 0, 0  # they have no ids, and one may rest on a single row
    return Outcome(f"forgot the given rows, of which the present model held {len(found):,}")


def _among(row_ids: Objects, ids: frozenset[str]) -> Mask:
    return np.array([each is not None and str(plain_id(each)) in ids for each in row_ids], np.bool_)


def _blanked(rows: Block, gone: Mask) -> Block:
    """With bad rows in the place of these, since the schedule counts on every row being there."""
    meta, ids, texts = rows.meta.copy(), rows.ids.copy(), rows.texts.copy()
    meta["bad"][gone], meta["fresh"][gone], meta["slot"][gone] = True, False, -1
    ids[gone] = texts[gone] = None
    x = rows.x.masked_fill(on_device(gone, rows.x)[:, None], 0)
    return replace(rows, x=x, meta=meta, ids=ids, texts=texts)


def _restore(state: State, older: State) -> Outcome:
    """The detectors start afresh, so that traffic which is still wrong raises its incident again."""
    if (older.model_id, older.embedder_id) != (state.model_id, state.embedder_id):
        raise InputError("that checkpoint is of another model")
    resolved = [
        explanation.resolution(state, alert, "the model was rolled back") for alert in state.open_incidents
    ]
    dropped = len(np.setdiff1d(state.cluster_ids, older.cluster_ids))
    older.clusters.registry = older.clusters.registry.restored_over(state.clusters.registry, state.rows_seen)
    older.detectors = older.detectors.without_incidents()
    for field in fields(State):
        if field.name not in _KEPT_BY_A_ROLLBACK:
            setattr(state, field.name, getattr(older, field.name))
    summary = f"rolled back to version {older.version}, as it was at row {older.rows_seen:,}"
    summary += f", and retired {dropped:,} cluster{'s' * (dropped > 1)} that it lacks" * (dropped > 0)
    return Outcome(summary, state.recorded(resolved))
