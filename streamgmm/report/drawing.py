"""A map in the page's pixels. The browser draws it, so that every cluster and anomaly can be pointed at."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streamgmm.report.layout import Floats, Map
from streamgmm.report.profiles import Example, Profile

WIDTH, HEIGHT = 1160, 640
_MARGIN = 16
_CHARACTER_WIDTH, _LINE_HEIGHT = 7.0, 22
_LONGEST_LABEL = 26
_MOST_LABELS = 40
_FARTHEST_POINT = 0.5  # beyond the clusters, as a share of their extent; points past it are drawn at it


@dataclass(frozen=True)
class Shape:
    cluster: Profile
    centre: list[float]
    radii: list[float]
    angle: float
    dots: list[list[int]]


@dataclass(frozen=True)
class Label:
    cluster: Profile
    centre: list[float]
    width: float
    text: str

    def touches(self, other: "Label") -> bool:
        across, down = (abs(a - b) for a, b in zip(self.centre, other.centre, strict=True))
        return across < (self.width + other.width) / 2 and down < _LINE_HEIGHT


@dataclass(frozen=True)
class Drawing:
    shapes: list[Shape]
    labels: list[Label]
    anomalies: list[tuple[list[float], Example]]
    is_projection: bool


def draw(chart: Map, clusters: list[Profile], *, keep_proportions: bool) -> Drawing:
    low, high = (chart.centres - chart.reach).min(0), (chart.centres + chart.reach).max(0)
    points = chart.points.clip(low - _FARTHEST_POINT * (high - low), high + _FARTHEST_POINT * (high - low))
    low, high = np.vstack([low, points]).min(0), np.vstack([high, points]).max(0)
    size = np.array([WIDTH, HEIGHT])
    scale = (size - 2 * _MARGIN) / np.maximum(high - low, 1e-12 * (high - low).max() + 1e-300)
    scale = np.array([1, -1]) * (scale.min() if keep_proportions else scale)  # the page's y runs down
    centres, points = ((places - (low + high) / 2) * scale + size / 2 for places in (chart.centres, points))
    radii, angles = _stretched(chart, scale)
    flagged, dots = chart.facts["flagged"], points.round().astype(int)
    owner = np.where(flagged, -1, chart.facts["cluster"])
    shapes = [
        Shape(cluster, _rounded(centres[k]), _rounded(radii[k]), angle, dots[owner == k].tolist())
        for k, (cluster, angle) in enumerate(zip(clusters, _rounded(angles), strict=True))
    ]
    anomalies = [(_rounded(points[at]), Example.of(chart.facts[at])) for at in np.flatnonzero(flagged)]
    return Drawing(shapes, _labels(shapes), anomalies, chart.is_projection)


def _rounded(values: Floats) -> list[float]:
    return [round(value, 1) for value in values.tolist()]


def _stretched(chart: Map, scale: Floats) -> tuple[Floats, Floats]:
    """The ellipses' radii and angles once x and y have been scaled."""
    cos, sin = np.cos(np.radians(chart.angles)), np.sin(np.radians(chart.angles))
    turn = np.stack([np.c_[cos, -sin], np.c_[sin, cos]], axis=1)
    directions, radii, _ = np.linalg.svd(scale[:, None] * turn * chart.radii[:, None, :])
    return radii.clip(2), np.degrees(np.arctan2(directions[:, 1, 0], directions[:, 0, 0]))


def _labels(shapes: list[Shape]) -> list[Label]:
    """As many as fit without touching: first for the clusters that changed, then for the largest."""
    labels: list[Label] = []
    ranked = sorted(shapes, key=lambda s: (not s.cluster.is_new, s.cluster.trend is None, -s.cluster.share))
    for shape in ranked:
        free = (label for label in _possible_labels(shape) if not any(map(label.touches, labels)))
        labels += itertools.islice(free, 1)
        if len(labels) == _MOST_LABELS:
            break
    return labels


def _possible_labels(shape: Shape) -> Iterator[Label]:
    cluster, (x, y), leeway = shape.cluster, shape.centre, round(0.7 * shape.radii[1])
    for words, shift in itertools.product((2, 1), (0, -leeway, leeway)):
        name = ", ".join(cluster.keywords[:words])[:_LONGEST_LABEL] or str(cluster.id)
        text = f"new: {name}" if cluster.is_new else name
        width = round(_CHARACTER_WIDTH * len(text) + 12)
        yield Label(cluster, [min(max(x, width / 2), WIDTH - width / 2), y + shift], width, text)
