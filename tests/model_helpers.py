"""Generated embeddings, an independent oracle, and shorthand for the tests of the mixture and the stream."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from streamgmm.online.model import Model
from streamgmm.options import FitOptions, StreamOptions

CLASSIC = ["full", "tied", "diag", "spherical"]
FAMILIES = [*CLASSIC, "lowrank"]


class Topics:
    """Gaussian topics, each with a few strong directions of its own. Every draw gives new rows."""

    def __init__(self, count=8, features=48, separation=1.5, seed=0, unit=False):
        self.rng, self.unit = np.random.default_rng(seed), unit
        self.centres = self.rng.normal(size=(count, features)) * separation
        self.factors = self.rng.normal(size=(count, 3, features)) * 0.35

    def draw(self, rows, among=None, chances=None):
        """Rows and their topics."""
        topic = self.rng.choice(len(self.centres) if among is None else among, rows, p=chances)
        x = self.centres[topic] + self.rng.normal(size=(rows, self.centres.shape[1]))
        x += np.einsum("nr,nrd->nd", self.rng.normal(size=(rows, 3)), self.factors[topic])
        return self.finish(x), topic

    def rows(self, rows, among=None, chances=None):
        return self.draw(rows, among, chances)[0]

    def strays(self, rows):
        return self.finish(
            self.rng.normal(size=(rows, self.centres.shape[1])) * (self.centres.std() + 1) * 1.5
        )

    def finish(self, x):
        return (x / np.linalg.norm(x, axis=1, keepdims=True) if self.unit else x).astype(np.float32)

    def mix(self, *parts):
        return self.rng.permutation(np.concatenate(parts))


def fit(x, k, covariance_type="auto", stream=None, **options):
    call = {
        name: options.pop(name) for name in ("sample_weight", "start", "keep_ids_from") if name in options
    }
    return Model.fit(x, FitOptions(k, covariance_type, **options), StreamOptions(**stream or {}), **call)


def copy_of(model, **stream):
    twin = Model.restore(model.snapshot())
    twin.stream = replace(twin.stream, **stream)
    return twin


def fired(result, kind=None, state="firing"):
    return [a for a in result.alerts if a.state == state and kind in (None, a.kind)]


def announced(notice):
    """The IDs that a `new_cluster` notice names."""
    others = notice.summary.partition("Also new: ")[2]
    return [notice.cluster_id, *map(int, others.split(", ") if others else [])]


def weights(model):
    return model.mixture.log_weights.double().exp().cpu().numpy()


def means(model):
    return model.frame.inverse_transform(model.mixture.gaussians.means).cpu().numpy()


def covariances(model):
    """In scikit-learn's shapes."""
    return model.mixture.gaussians.covariances().double().cpu().numpy() * model.frame.scale**2


def dense(covariance, covariance_type, k, features):
    """Any family's covariances as (K, D, D)."""
    if covariance_type in ("diag", "spherical"):
        return np.eye(features) * covariance.reshape(k, 1, -1)
    return np.broadcast_to(covariance, (k, features, features))


def naive_log_joint(x, weight, mean, covariance):
    x = x.astype(np.float64)
    columns = [multivariate_normal(m, c).logpdf(x).reshape(-1) for m, c in zip(mean, covariance, strict=True)]
    return np.stack(columns, axis=1) + np.log(weight)


def naive_scores(model, x):
    """Each row's best cluster, its posterior and the log-density, from SciPy and the dense covariances."""
    covariance = dense(covariances(model), model.covariance_type, model.n_clusters, model.n_features)
    log_joint = naive_log_joint(x, weights(model), means(model), covariance)
    log_density = logsumexp(log_joint, axis=1)
    return model.cluster_ids[log_joint.argmax(1)], np.exp(log_joint.max(1) - log_density), log_density


def is_finite(model, x):
    result = model.score(x)
    values = (result.log_density, result.anomaly_score, result.p_value, means(model), covariances(model))
    return all(np.isfinite(value).all() for value in values)


def id_of(model, topics, topic):
    """The one ID that nearly all rows of the topic get."""
    ids = model.score(topics.rows(300, among=[topic])).cluster_id
    assert np.bincount(ids).max() > 0.9 * len(ids)
    return int(np.bincount(ids).argmax())
