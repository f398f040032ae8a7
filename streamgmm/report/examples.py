"""Single rows as the page quotes them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from streamgmm.online.block import Floats, Mask, Records, plain_id

_MAX_CHARS = 400
_FOR_A_CLUSTER = 2  # of each kind


@dataclass(frozen=True)
class Example:
    id: str | None
    text: str | None
    score: float | None = None
    time: float | None = None

    @classmethod
    def of(cls, facts: np.void) -> Self:
        """From one row of a `Sample`."""
        time = None if math.isnan(facts["time"]) else float(facts["time"])
        return cls(_id_as_text(facts["id"]), facts["text"], float(facts["score"]), time)

    @classmethod
    def of_alert(cls, sample: Mapping[str, Any]) -> Self:
        return cls(_id_as_text(sample.get("id")), excerpt(sample.get("text")))


def excerpt(text: object) -> str | None:
    """The start of a row's text, if it has any."""
    return (text.strip()[:_MAX_CHARS] or None) if isinstance(text, str) else None


def has_text(facts: Records) -> Mask:
    return facts["text"].astype(np.bool_)


def typical_and_borderline(facts: Records, distances: Floats) -> tuple[list[Example], list[Example]]:
    """A cluster's rows nearest to its mean, and those nearest to being anomalies. None comes twice."""
    if (readable := has_text(facts)).any():
        facts, distances = facts[readable], distances[readable]
    shown: set[str] = set()

    def first(keys: Floats) -> list[Example]:
        chosen: list[Example] = []
        for example in map(Example.of, facts[keys.argsort()]):
            if (label := example.text or example.id) and label not in shown:
                shown.add(label)
                chosen.append(example)
            if len(chosen) == _FOR_A_CLUSTER:
                break
        return chosen

    return first(distances), first(-facts["score"])


def _id_as_text(row_id: object) -> str | None:
    return None if row_id is None else str(plain_id(row_id))[:_MAX_CHARS]
