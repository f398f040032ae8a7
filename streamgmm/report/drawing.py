"""A map in the page's pixels. The browser draws it, so that every cluster and anomaly can be pointed at.

The browser also places the labels, since only it knows how wide they are.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from streamgmm.online.block import Floats
from streamgmm.report.examples import Example
from streamgmm.report.layout import Map
from streamgmm.report.profiles import Profile

WIDTH, HEIGHT = 1160, 640
_MARGIN = 34  # room for a label
_FARTHEST_POINT = 0.5  # beyond the clusters, as a share of their extent; points past it are drawn at it


@dataclass(frozen=True)
class Shape:
    cluster: Profile
    centre: list[float]
    radii: list[float]
    angle: float
    dots: list[list[int]]


@dataclass(frozen=True)
class Drawing:
    shapes: list[Shape]
    themes: list[list[float]]  # x, y and radius
    anomalies: list[tuple[list[float], Example]]
    is_projection: bool


def draw(chart: Map, clusters: list[Profile], *, keep_proportions: bool) -> Drawing:
    middles = np.vstack([chart.centres, chart.themes[:, :2]])
    reach = np.vstack([chart.reach, chart.themes[:, [2, 2]]])
    low, high = (middles - reach).min(0), (middles + reach).max(0)
    points = chart.points.clip(low - _FARTHEST_POINT * (high - low), high + _FARTHEST_POINT * (high - low))
    low, high = np.vstack([low, points]).min(0), np.vstack([high, points]).max(0)
    size = np.array([WIDTH, HEIGHT])
    scale = (size - 2 * _MARGIN) / np.maximum(high - low, 1e-12 * (high - low).max() + 1e-300)
    scale = np.array([1, -1]) * (scale.min() if keep_proportions else scale)  # the page's y runs down
    middles, points = ((places - (low + high) / 2) * scale + size / 2 for places in (middles, points))
    (radii, angles), flagged = _stretched(chart, scale), chart.facts["flagged"]
    dots: dict[int, list[list[int]]] = defaultdict(list)
    pixels = points[~flagged].round().astype(int).tolist()
    for k, dot in zip(chart.facts["cluster"][~flagged].tolist(), pixels, strict=True):
        dots[k].append(dot)
    shapes = [
        Shape(clusters[k], _rounded(middles[at]), _rounded(radii[at]), angle, dots.pop(k, []))
        for at, (k, angle) in enumerate(zip(chart.clusters.tolist(), _rounded(angles), strict=True))
    ]
    themes = [_rounded(circle) for circle in np.c_[middles[len(shapes) :], chart.themes[:, 2] * scale[0]]]
    anomalies = [(_rounded(points[at]), Example.of(chart.facts[at])) for at in np.flatnonzero(flagged)]
    shapes.sort(key=lambda shape: -shape.radii[0] * shape.radii[1])  # so that none buries a smaller one
    return Drawing(shapes, themes, anomalies, chart.is_projection)


def _rounded(values: Floats) -> list[float]:
    return [round(value, 1) for value in values.tolist()]


def _stretched(chart: Map, scale: Floats) -> tuple[Floats, Floats]:
    """The ellipses' radii and angles once x and y have been scaled."""
    cos, sin = np.cos(np.radians(chart.angles)), np.sin(np.radians(chart.angles))
    turn = np.stack([np.c_[cos, -sin], np.c_[sin, cos]], axis=1)
    directions, radii, _ = np.linalg.svd(scale[:, None] * turn * chart.radii[:, None, :])
    return radii.clip(1), np.degrees(np.arctan2(directions[:, 1, 0], directions[:, 0, 0]))
