"""A flat map of the clusters and their rows.

A projection is a true picture, and is used wherever it keeps the clusters apart. Many clusters of
embeddings all overlap in any projection, so they get a diagram: similar clusters lie close together, and
each row lies as far from its cluster's centre as it is strange. Where there are themes, each is a circle
around its clusters.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.spatial import KDTree
from sklearn.manifold import TSNE
from sklearn.utils.extmath import randomized_svd

from streamgmm.online.block import Floats, Ints, Records, on_device, on_host
from streamgmm.report.sample import Sample, by_cluster, threshold
from streamgmm.report.survey import Survey
from streamgmm.report.themes import Themes

_DOTS = 6000
_MIN_DOTS_FOR_A_CLUSTER = 4
_ANOMALY_DOTS = 200
_KEPT_APART = 0.95  # the share of rows that a projection must leave nearest to their own cluster
_MAX_PROJECTED_CLUSTERS = 32
_MAX_PROJECTED_FEATURES = 4096  # an ellipse takes a dense factor of the covariance
_EXTENT = np.array([1.0, 0.48])  # of a diagram
_COVERED = 0.3  # of a diagram, by its themes or clusters
_CLEARANCE, _CLEARANCE_IN_A_THEME = 1.3, 1.12  # in radii
_ROOM_FOR_LABELS = 0.02  # around each circle
_PLACES_IN_A_THEME = 6000
_GROWTH_STEPS = 100


@dataclass(frozen=True, eq=False)
class Map:
    clusters: Ints  # (K,): the position of each ellipse's cluster
    centres: Floats  # (K, 2)
    radii: Floats  # (K, 2), of ellipses that hold all but the false alarm rate of a cluster's rows
    angles: Floats  # (K,), of the first radius, in degrees
    points: Floats  # (n, 2)
    facts: Records  # of the points
    is_projection: bool
    themes: Floats = field(default_factory=lambda: np.zeros((0, 3)))  # x, y and radius of each one's circle

    @property
    def reach(self) -> Floats:
        """(K, 2): how far each ellipse extends from its centre, along x and along y."""
        turn = np.radians(self.angles)
        cos, sin = np.cos(turn), np.sin(turn)
        long, short = self.radii.T
        return np.stack([np.hypot(long * cos, short * sin), np.hypot(long * sin, short * cos)], axis=1)


def themes_of(survey: Survey) -> Themes:
    return Themes.of(survey.clusters.means * on_host(survey.model.geometry.units), survey.clusters.weights)


def lay_out(survey: Survey, themes: Themes | None = None) -> Map:
    """With one or two dimensions, the map is in the data's own units."""
    model, rows, means = survey.model, _rows_to_draw(survey), survey.clusters.means
    if model.n_features <= 2:
        axes = np.eye(model.n_features, 2)
        return _projection(survey, rows, axes * model.frame.scale, on_host(model.frame.centre) @ axes)
    units = on_host(model.geometry.units)
    if model.n_clusters <= _MAX_PROJECTED_CLUSTERS and model.n_features <= _MAX_PROJECTED_FEATURES:
        ordinary = rows[~rows.facts["flagged"]]
        cluster = ordinary.facts["cluster"]
        # The rows' own spread counts only where the means leave an axis free.
        spread = (ordinary.x - means[cluster]) * 0.1 / np.sqrt(len(ordinary) + 1)
        axes = units[:, None] * _main_axes(np.vstack([means - means.mean(0), spread]) * units)
        nearest = KDTree(means @ axes).query(ordinary.x @ axes)[1]
        if len(ordinary) and (nearest == cluster).mean() >= _KEPT_APART:
            return _projection(survey, rows, axes, np.zeros(2))
    return _diagram(survey, rows, themes or themes_of(survey), units)


def _rows_to_draw(survey: Survey) -> Sample:
    """Of each cluster as many as its share deserves, and some anomalies with the strangest among them."""
    rows, weights = survey.sample, survey.clusters.weights
    order = np.argsort(-rows.facts["sampling_key"])
    ordinary, anomalies = order[~rows.facts["flagged"][order]], order[rows.facts["flagged"][order]]
    quotas = (_DOTS * weights).astype(np.int64) + _MIN_DOTS_FOR_A_CLUSTER
    members = by_cluster(rows.facts[ordinary], len(weights))
    chosen = [ordinary[own[:quota]] for own, quota in zip(members, quotas, strict=True)]
    drawn = np.arange(len(anomalies)) < _ANOMALY_DOTS
    drawn[np.argsort(-rows.facts["score"][anomalies])[: _ANOMALY_DOTS // 10]] = True
    return rows[np.concatenate([*chosen, anomalies[drawn]])]


def _main_axes(deviations: Floats) -> Floats:
    """(D, 2). The second is zero if there is only one row."""
    axes: Floats = randomized_svd(deviations, 2, n_iter=2, random_state=0)[2].T
    return np.pad(axes, ((0, 0), (0, 2 - axes.shape[1])))


def _projection(survey: Survey, rows: Sample, axes: Floats, offset: Floats) -> Map:
    model, gaussians = survey.model, survey.model.mixture.gaussians
    identity = torch.eye(model.n_features).to(gaussians.means)
    onto = on_device(axes / np.abs(axes).max(), identity)
    factors = np.stack([on_host(gaussians.colour(k, identity) @ onto) for k in range(len(gaussians))])
    variances, directions = np.linalg.eigh(factors.mT @ factors)
    reach = -2 * np.log(model.stream.false_alarm_rate)  # the chi-squared quantile in two dimensions
    radii = np.sqrt(reach * variances[:, ::-1].clip(0)) * np.abs(axes).max()
    angles = np.degrees(np.arctan2(directions[:, 1, 1], directions[:, 0, 1]))
    centres, points = on_host(gaussians.means) @ axes + offset, rows.x @ axes + offset
    return Map(survey.clusters.of_gaussian, centres, radii, angles, points, rows.facts, is_projection=True)


def _diagram(survey: Survey, rows: Sample, themes: Themes, units: Floats) -> Map:
    weights, means, theme = survey.clusters.weights, survey.clusters.means, themes.of_cluster
    radii = np.sqrt(np.maximum(weights, 0.1 / len(weights)))
    offsets, outer = np.zeros((len(means), 2)), radii
    if not themes.are_clusters:
        outer = np.empty(themes.count)
        for number in range(themes.count):
            offsets[theme == number], outer[number] = _packed(_CLEARANCE_IN_A_THEME * radii[theme == number])
    scale = np.sqrt(_COVERED * _EXTENT.prod() / (np.pi * np.square(outer).sum()))
    theme_means = np.stack([means[theme == number].mean(0) for number in range(themes.count)])
    room = (_CLEARANCE if themes.are_clusters else 1) * scale * outer + _ROOM_FOR_LABELS
    places = _push_apart(_by_similarity(theme_means * units), room)
    centres, radii, own = places[theme] + scale * offsets, scale * radii, rows.facts["cluster"]
    distances = np.empty(len(rows))
    for members in by_cluster(rows.facts, len(means)):
        distances[members] = _distances(rows.facts[members], threshold(survey.model))
    points = centres[own] + (radii[own] * distances)[:, None] * _directions((rows.x - means[own]) * units)
    circles = np.c_[places, scale * outer][: 0 if themes.are_clusters else None]
    shapes = np.arange(len(means)), centres, np.c_[radii, radii], np.zeros(len(means))
    return Map(*shapes, points, rows.facts, is_projection=False, themes=circles)


def _packed(radii: Floats) -> tuple[Floats, float]:
    """Centres for circles that do not overlap, and the radius of a circle about the origin that holds them.

    Each, from the largest down, takes the innermost free place on a spiral.
    """
    turn = np.arange(_PLACES_IN_A_THEME)
    extent = 1.5 * np.linalg.norm(radii) + radii.max()
    places = extent * np.sqrt(turn / len(turn)) * np.exp(1j * np.pi * (3 - 5**0.5) * turn)
    room, centres = np.full(len(places), np.inf), np.empty(len(radii), complex)
    for k in np.argsort(-radii, kind="stable"):
        centres[k] = places[np.minimum(room, radii[k]).argmax()]
        room = np.minimum(room, np.abs(places - centres[k]) - radii[k])
    flat = np.c_[centres.real, centres.imag]
    flat -= ((flat - radii[:, None]).min(0) + (flat + radii[:, None]).max(0)) / 2
    return flat, float((np.linalg.norm(flat, axis=1) + radii).max())


def _by_similarity(means: Floats) -> Floats:
    """Places (K, 2) that fill the extent, with similar means close together."""
    places = means - means.mean(0)
    if len(means) > 5 and places.any():
        perplexity = min(len(means) / 3, 15)
        tsne = TSNE(
            perplexity=perplexity,
            early_exaggeration=2,
            learning_rate=len(means) / 8,
            max_iter=300,
            random_state=0,
        )
        places = tsne.fit_transform(places / np.abs(places).max()).astype(np.float64)
        places -= places.mean(0)
    places = places @ _main_axes(places)
    # Half way to their ranks, so that one far cluster does not squeeze the others into a corner.
    ranks = places.argsort(0).argsort(0) / len(places)
    evened: Floats = _EXTENT * (ranks + (places - places.min(0)) / (np.ptp(places, axis=0) + 1e-30)) / 2
    return evened


def _push_apart(centres: Floats, full_radii: Floats) -> Floats:
    """Move circles until none overlap. They grow slowly, or the first pushes would shuffle the neighbours."""
    for step in range(1, 500):
        radii = full_radii * min(step / _GROWTH_STEPS, 1)
        a, b = KDTree(centres).query_pairs(2 * radii.max(), output_type="ndarray").T
        gap = centres[a] - centres[b]
        distance, wanted = np.linalg.norm(gap, axis=1), radii[a] + radii[b]
        if step >= _GROWTH_STEPS and (distance >= 0.97 * wanted).all():
            break
        push = gap * ((wanted - distance).clip(0) / (wanted * distance + 1e-30))[:, None]
        np.add.at(centres, a, push * radii[b, None])  # the smaller of the two gives way more
        np.add.at(centres, b, -push * radii[a, None])
    return centres


def _directions(deviations: Floats) -> Floats:
    """Unit vectors (n, 2), alike for rows that differ from their cluster's mean in the same way."""
    if not len(deviations):
        return np.zeros((0, 2))
    deviations = deviations / (np.linalg.norm(deviations, axis=1, keepdims=True) + 1e-30)
    flat = deviations @ _main_axes(deviations)
    angles = np.arctan2(flat[:, 1], flat[:, 0])
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def _distances(facts: Records, threshold: float) -> Floats:
    """In radii: ordinary rows fill the circle in order of their scores, and anomalies lie just outside."""
    ranks = (facts["score"].argsort().argsort() + 0.5) / max((~facts["flagged"]).sum(), 1)
    excess = np.maximum(facts["score"] - threshold, 0)
    return np.where(facts["flagged"], 1.07 + 0.2 * excess / (excess + 3), 0.94 * ranks**0.62)
