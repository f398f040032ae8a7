"""Quality on labelled embeddings, beside MiniBatchKMeans, scikit-learn, tgmm and DBSTREAM.

    python benchmarks/quality.py DATA [--seeds 3]        # DATA is a folder made by embed.py
    python benchmarks/quality.py DATA --only streamgmm

A fifth of the classes are kept back as new topics. Each method is told the number of the others, is fitted on
45% of their rows, and scores the rest while frozen. It then learns a stream in which the new topics appear.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from harness import isolated, restart_without_blas_pins
from inputs import labelled
from sklearn.cluster import MiniBatchKMeans
from sklearn.metrics import normalized_mutual_info_score as nmi
from sklearn.metrics import roc_auc_score
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import NearestNeighbors

from streamgmm import StreamingGMM

COLUMNS = ("NMI", "AUROC", "flagged", "late NMI", "found", "IDs kept", "seconds")


class Frozen:
    """A method that cannot learn from a stream."""

    def learn(self, x):
        return self.judge(x)[0]

    def threshold(self, fitted_on):
        """Its 1% threshold as people usually set it, from the training rows."""
        return np.quantile(self.judge(fitted_on)[1], 0.99)


class Ours:
    def __init__(self, x, k, seed):
        self.gmm = StreamingGMM(k, random_state=seed).fit(x)

    def judge(self, x):
        """Each row's cluster and anomaly score."""
        result = self.gmm.model_.score(x)
        return result.cluster_id, result.anomaly_score

    def learn(self, x):
        return self.gmm.process(x).cluster_id

    def threshold(self, fitted_on):
        return 2.0


class KMeans(Frozen):
    def __init__(self, x, k, seed):
        self.kmeans = MiniBatchKMeans(k, n_init=3, random_state=seed).fit(x)

    def judge(self, x):
        distances = self.kmeans.transform(x)
        return distances.argmin(1), distances.min(1)

    def learn(self, x):
        cluster = self.kmeans.predict(x)
        self.kmeans.partial_fit(x)
        return cluster


class ScikitLearn(Frozen):
    def __init__(self, x, k, seed):
        self.gmm = GaussianMixture(k, random_state=seed).fit(x)

    def judge(self, x):
        return self.gmm.predict(x), -self.gmm.score_samples(x)


class Tgmm(Frozen):
    """Diagonal, since its full covariances take minutes an iteration at these sizes."""

    def __init__(self, x, k, seed):
        import tgmm

        self.gmm = tgmm.GaussianMixture(
            k, covariance_type="diag", max_iter=20, random_state=seed, device="cpu"
        )
        self.gmm.fit(torch.from_numpy(x))

    def judge(self, x):
        parts = torch.from_numpy(x).split(1024)
        return torch.cat(list(map(self.gmm.predict, parts))).numpy(), -torch.cat(
            list(map(self.gmm.score_samples, parts))
        ).numpy()


class Dbstream(Frozen):
    """Its radius is the median distance to a k-means centre. Rows go to its nearest micro-cluster."""

    def __init__(self, x, k, seed):
        from river.cluster import DBSTREAM

        radius = float(np.median(KMeans(x, k, seed).judge(x)[1]))
        self.model = DBSTREAM(clustering_threshold=1.4 * radius, fading_factor=1e-4, cleanup_interval=500)
        self.absorb(x)

    def absorb(self, x):
        for row in x.tolist():
            self.model.learn_one(dict(enumerate(row)))

    def judge(self, x):
        ids, centres = zip(
            *((key, list(m.center.values())) for key, m in self.model.micro_clusters.items()), strict=True
        )
        distance, nearest = NearestNeighbors(n_neighbors=1).fit(centres).kneighbors(x)
        return np.array(ids)[nearest[:, 0]], distance[:, 0]

    def learn(self, x):
        cluster = self.judge(x)[0]
        self.absorb(x)
        return cluster


class Neighbours(Frozen):
    """The mean distance to the 5 nearest training rows. It has no clusters."""

    def __init__(self, x, k, seed):
        self.index = NearestNeighbors(n_neighbors=5).fit(x)

    def judge(self, x):
        return np.zeros(len(x), int), self.index.kneighbors(x)[0].mean(1)


METHODS = {
    "streamgmm": Ours,
    "MiniBatchKMeans": KMeans,
    "GaussianMixture": ScikitLearn,
    "tgmm": Tgmm,
    "DBSTREAM": Dbstream,
    "5 nearest neighbours": Neighbours,
}


def split(labels, seed):
    """Rows to fit on, to probe IDs with, to stream, and of new topics; and the number of known classes."""
    classes = np.random.default_rng(seed).permutation(np.unique(labels[labels >= 0]))
    new, known = np.split(classes, [len(classes) // 5])
    rows = np.flatnonzero(np.isin(labels, known))
    return (
        *np.split(rows, [len(rows) * 45 // 100, len(rows) * 55 // 100]),
        np.flatnonzero(np.isin(labels, new)),
        len(known),
    )


def share_found(truth, cluster, old_ids, topics):
    """Of the topics, those with 40% of their rows under new IDs in which they are the majority."""
    owner = {c: np.bincount(truth[cluster == c]).argmax() for c in np.setdiff1d(cluster, old_ids)}
    own = np.array([owner.get(c, -1) for c in cluster]) == truth
    return np.mean([own[truth == topic].mean() >= 0.4 for topic in np.intersect1d(topics, truth)])


def trial(method, folder, seed):
    x, labels = labelled(folder, seed)
    warm, probe, live, new, k = split(labels, seed)
    started, model = time.perf_counter(), METHODS[method](x[warm], k, seed)
    odd = np.flatnonzero(labels < 0) if (labels < 0).any() else new
    (cluster, score), odd_score = model.judge(x[live]), model.judge(x[odd])[1]
    auroc = roc_auc_score(np.arange(len(live) + len(odd)) >= len(live), np.r_[score, odd_score])
    frozen = nmi(labels[live], cluster), auroc, np.mean(score >= model.threshold(x[warm]))

    old_ids, before = model.judge(x[warm])[0], model.judge(x[probe])[0]
    stream = np.r_[
        live[: len(live) // 4], np.random.default_rng(seed).permutation(np.r_[live[len(live) // 4 :], new])
    ]
    cluster = np.concatenate([model.learn(rows) for rows in np.array_split(x[stream], len(stream) // 256)])
    truth, cluster = labels[stream][-len(stream) // 4 :], cluster[-len(stream) // 4 :]
    kept = np.mean(model.judge(x[probe])[0] == before)
    return (
        *frozen,
        nmi(truth, cluster),
        share_found(truth, cluster, old_ids, labels[new]),
        kept,
        time.perf_counter() - started,
    )


def lone_topics(folder):
    """How often one new topic at 2% of the traffic raises a notice whose examples are mostly its rows."""
    x, labels = labelled(folder)
    warm, probe, live, new, k = split(labels, 0)
    live, fitted, noticed = np.r_[probe, live], Ours(x[warm], k, 0).gmm.model_, []
    for topic in np.unique(labels[new])[:10]:
        own = new[labels[new] == topic][: len(live) // 49]
        stream = np.random.default_rng(topic).permutation(np.r_[live[: 49 * len(own)], own])
        alerts = (
            type(fitted).restore(fitted.snapshot()).process(x[stream], ids=labels[stream].tolist()).alerts
        )
        notices = [alert for alert in alerts if alert.kind in ("new_cluster", "cluster_surge")]
        noticed.append(any(np.mean(np.array(notice.examples) == topic) > 0.5 for notice in notices))
    print(f"A lone new topic at 2% of the traffic was noticed in {sum(noticed)} of {len(noticed)} trials.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--limit", type=float, default=600, help="seconds for each trial")
    options = parser.parse_args()
    restart_without_blas_pins()
    warnings.simplefilter("ignore")
    print(f"{options.data.name:22}" + "".join(f"{name:>10}" for name in COLUMNS))
    for method in options.only:
        outcomes = [
            isolated(trial, method, options.data, seed, limit=options.limit) for seed in range(options.seeds)
        ]
        failure = next((outcome.failure for outcome in outcomes if outcome.failure), "")
        figures = failure or "".join(
            f"{value:10.3f}" for value in np.mean([o.value for o in outcomes], axis=0)
        )
        print(f"{method:22}{figures}", flush=True)
    if "streamgmm" in options.only:
        lone_topics(options.data)


if __name__ == "__main__":
    main()
