"""One model on many ranks: each takes the batches of all, as if they had come one after the other."""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamgmm.fields import Fields
from streamgmm.mixture.ranks import ALONE
from streamgmm.mixture.rows import Array, to_tensor
from streamgmm.mixture.shard import Shard
from streamgmm.online.block import on_host
from streamgmm.online.state import State
from streamgmm.results import Result


def all_rows(shard: Shard) -> Array:
    x = shard.x
    if shard.ranks is ALONE:
        return x
    return shard.join(to_tensor(x, x.device if isinstance(x, Tensor) else torch.device("cpu")))


def all_labels(shard: Shard, own: list[Any] | None) -> list[Any] | None:
    """The ids or texts of all ranks, or `None` if no rank gives any."""
    if not any(shard.ranks.gather(own is not None)):
        return None
    return [label for part in shard.ranks.gather(own or [None] * len(shard.x)) for label in part]


def all_fields(shard: Shard, own: Fields) -> Fields:
    """A rank that gives no such column has no values in it."""
    if shard.ranks is ALONE:
        return own
    return Fields.join(*zip(*shard.ranks.gather((own, len(shard.x))), strict=True))


def own_result(shard: Shard, result: Result) -> Result:
    """This rank's part of rank 0's result for all rows. Alerts concern the whole stream, so all get them."""
    if shard.ranks is ALONE:
        return result
    result, place = shard.ranks.broadcast(result), shard.place
    columns: dict[str, Any] = {k: v[place] for k, v in vars(result).items() if isinstance(v, np.ndarray)}
    errors = {
        at - place.start: cause for at, cause in result.errors.items() if place.start <= at < place.stop
    }
    return replace(result, **columns, errors=errors)


def digest(model: State) -> object:
    """Small, and equal for two copies of a model unless rounding or the time of day has set them apart."""
    mixture, table, checksum = model.clusters.mixture, model.clusters.table, 0
    parameters = map(on_host, (mixture.gaussians.means, mixture.normaliser))
    columns = (table[name] for name in table.dtype.names or ())
    for values in (*parameters, model.cluster_ids, model.emerging.young.means, *columns):
        checksum = zlib.crc32(values.tobytes(), checksum)
    progress = model.version, model.rows_seen, model.next_check, model.provisional
    return checksum, progress, model.options, model.summary, model.alerts
