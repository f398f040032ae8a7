"""What `inspect` says of each cluster beyond the file's description. Needs no torch.

It is worked out from the remembered rows when somebody asks, so checkpoints pay nothing for it.
"""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamgmm.commands import FOREVER, iso_time
from streamgmm.keywords import keywords
from streamgmm.online.settings import LEARNING
from streamgmm.online.storage import Snapshot
from streamgmm.online.storage.migrations import present_values


def described(saved: Snapshot) -> dict[str, Any]:
    """The description, with each cluster's `name`, `muted`, `muted_until`, `keywords` and `coherence`."""
    values, clusters = present_values(saved), saved.description["clusters"]
    notes = {note["id"]: note for note in values["clusters.registry.annotations"]}
    position = {cluster["id"]: at for at, cluster in enumerate(clusters)}
    position |= {own: position[n["merged_into"]] for own, n in notes.items() if n["merged_into"] is not None}
    # An outlier carries the ID of the nearest cluster, and says nothing about it.
    is_member = (values["memory.slots.kind"] > 0) & (
        values["memory.slots.p_value"] > LEARNING.outlier_p_value
    )
    slots = np.flatnonzero(is_member & np.isin(values["memory.slots.cluster_id"], list(position)))
    cluster = np.array([position[own] for own in values["memory.slots.cluster_id"][slots].tolist()], np.int64)
    words = _keywords([values["memory.texts"][slot] for slot in slots], cluster, len(clusters))
    cosines = coherence(values["memory.x"][slots] - values["geometry.centre"], cluster, len(clusters))
    details = [
        entry | _annotation(notes.get(entry["id"], {})) | {"keywords": own, "coherence": cosine}
        for entry, own, cosine in zip(clusters, words, cosines, strict=True)
    ]
    return {"format_version": saved.format_version, **saved.description, "clusters": details}


def coherence(centred: NDArray[Any], cluster: NDArray[np.int64], count: int) -> list[float | None]:
    """For each cluster, the mean cosine between two of its rows (n, D). `None` with fewer than two."""
    lengths = np.linalg.norm(centred, axis=1)
    found: list[float | None] = []
    for position in range(count):
        own = np.flatnonzero((cluster == position) & (lengths > 0))
        total, n = (centred[own] / lengths[own, None]).sum(0, dtype=np.float64), len(own)
        found.append(round(float(total @ total - n) / (n * (n - 1)), 4) if n > 1 else None)
    return found


def _annotation(note: dict[str, Any]) -> dict[str, Any]:
    muted = (until := note.get("muted_until", 0)) > time.time()
    ends = iso_time(until) if muted and until < FOREVER else None
    return {"name": note.get("name"), "muted": muted, "muted_until": ends}


def _keywords(texts: list[str | None], cluster: NDArray[np.int64], count: int) -> list[list[str]]:
    if not any(texts):
        return [[] for _ in range(count)]
    return keywords([text for text in texts if text], cluster[[bool(text) for text in texts]], count)
