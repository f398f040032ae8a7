"""From rows to the state that a stream continues from. Every start and every refit goes through here."""

import hashlib
import math
import time
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamgmm.fields import NO_FIELDS, Fields
from streamgmm.mixture.crossfit import out_of_fold_scores
from streamgmm.mixture.em import Progress
from streamgmm.mixture.estep import Scores
from streamgmm.mixture.fit import Fit, fit_mixture
from streamgmm.mixture.linalg import spans
from streamgmm.mixture.rows import Array, Frame
from streamgmm.mixture.runs import contiguous_folds
from streamgmm.mixture.sample import Sample
from streamgmm.mixture.shard import Shard
from streamgmm.online.block import Floats, Indexed, Ints, clipped, objects, on_device, on_host
from streamgmm.online.calibration import Baseline, NormRange, learn_levels, outer_limit
from streamgmm.online.clusters.em import CLUSTER, Clusters
from streamgmm.online.clusters.registry import Registry
from streamgmm.online.detectors.geometry import Geometry
from streamgmm.online.discovery.emerging import Emerging
from streamgmm.online.discovery.memory import PAST, SLOT, Memory, past_quota, top_of_each_group
from streamgmm.online.repeats import Repeats
from streamgmm.online.scoring import score
from streamgmm.online.settings import CALIBRATION
from streamgmm.online.startup.from_labels import Labels, follow_labels
from streamgmm.online.startup.usual import note_usual
from streamgmm.online.state import FitSummary, Fitted, State
from streamgmm.options import FitOptions, StreamOptions

_COUNTED_TOGETHER = 65_536  # rows
_LEVEL_FOLDS = 7  # no factor in common with the folds that scored the rows


@dataclass(frozen=True, eq=False)
class NewFit:
    state: State
    sample: Sample
    cluster: Ints  # of each row in the sample
    unseen_scores: Floats  # the out-of-fold anomaly scores of the sample's first rows


def fit_state(
    x: Array,
    options: FitOptions,
    stream: StreamOptions,
    device: torch.device,
    ids: Indexed | None = None,
    texts: Indexed | None = None,
    progress: Progress | None = None,
    fields: Fields = NO_FIELDS,
    labels: Labels | None = None,
    times: Indexed | None = None,
    **for_the_mixture: Any,
) -> NewFit:
    """Fit and calibrate. The clusters' IDs are their positions, and those of `labels` come first.

    `times` date the remembered rows of a stream, which has counted them in its history already.
    """
    started, first_options = time.perf_counter(), labels.checked(options) if labels else options
    fit = fit_mixture(x, first_options, device, progress=progress, **for_the_mixture)
    fit = follow_labels(fit, labels, options) if labels else fit
    if progress:
        progress("calibrating", 0, 1)
    em, sample, frame, clusters = fit.em, fit.sample, fit.rows.frame, _first_clusters(fit)
    clusters.registry = clusters.registry.with_names(dict(enumerate(labels.names if labels else ())))
    unseen, cluster = out_of_fold_scores(fit.mstep, fit.rows, sample, em)
    baseline, scores = calibrate(clusters, sample, len(fit.rows), unseen)
    times = fields.times if times is None else times
    memory = remember(
        clusters, sample, fit.rows.shard, on_host(cluster), scores, ids, texts, options.seed, times
    )
    counts, seconds = (len(fit.rows), len(sample.x)), time.perf_counter() - started
    summary = FitSummary(*counts, em.converged, list(em.lower_bounds), seconds, *astuple(fit.set_aside))
    fitted = assemble(summary, frame, clusters, baseline, memory, sample, cluster)
    state = State(**vars(fitted), options=options, stream=stream, model_id=digest_of(fitted))
    _start_history(state, fit.rows.shard, fields)
    note_usual(state, fit, scores, fields)
    return NewFit(state, sample, on_host(cluster), scores)


def assemble(
    summary: FitSummary,
    frame: Frame,
    clusters: Clusters,
    baseline: Baseline,
    memory: Memory,
    sample: Sample,
    cluster: Tensor,
) -> Fitted:
    """Adds the parts that are measured on the sample, whose rows are in these clusters (n,)."""
    variance, features = clusters.prior.variance, sample.x.shape[1]
    geometry = Geometry.of(sample.x, cluster, clusters.gaussians.means, variance)
    norms = NormRange.of(on_host(frame.log_norms(sample.x[:4096])), features)
    repeats = Repeats.for_rows(float(variance.mean()), features)
    repeats.first_sightings(repeats.fingerprints(sample.x))
    emerging = Emerging.none(memory.x, sample.in_runs or sample.in_groups)  # until the stream itself can tell
    standardiser = clusters.standardiser()
    return Fitted(
        summary, frame, clusters, standardiser, baseline, norms, geometry, memory, emerging, repeats
    )


def digest_of(fitted: Fitted) -> str:
    """Eight hexadecimal digits, the same for the same means."""
    means = on_host(fitted.frame.inverse_transform(fitted.clusters.gaussians.means))
    return hashlib.blake2b(means.tobytes(), digest_size=4).hexdigest()


def _first_clusters(fit: Fit) -> Clusters:
    mixture, statistics, table = fit.em.mixture, fit.em.statistics, np.zeros(len(fit.em.mixture), CLUSTER)
    count = np.exp(on_host(mixture.log_weights)) * fit.rows.total_weight
    table["count"] = table["mean_rows"] = count
    prior, registry = fit.mstep.prior(statistics), Registry.numbered(len(table))
    clusters = Clusters(fit.mstep, statistics, prior, mixture, table, registry)
    clusters.measure_gaps()
    return clusters


def calibrate(clusters: Clusters, sample: Sample, rows: int, unseen: Scores) -> tuple[Baseline, Floats]:
    """Sets the levels from the scores of the first rows of a sample, which was drawn from so many `rows`.

    Returns the baseline and the anomaly scores, each by levels without its row.
    """
    cluster, distance, fold = on_host(unseen.cluster), on_host(unseen.distance), np.arange(len(unseen))
    if sample.in_runs:
        fold = on_host(contiguous_folds(sample.position, rows, _LEVEL_FOLDS))[: len(unseen)]
    fold, root, counts = fold % _LEVEL_FOLDS, np.cbrt(distance), np.bincount(cluster)
    medians = root[np.lexsort((root, cluster))][counts.cumsum() - counts // 2 - 1]
    medians = np.where(counts >= CALIBRATION.min_rows_for_median, medians, np.median(root))
    relative = root / (medians[cluster] + 1e-30)
    usual, z_scores = relative <= outer_limit(relative), np.empty(len(root))
    learned = usual & on_host(sample.weight[: len(root)] > 0)
    for held in [*range(_LEVEL_FOLDS), None]:
        clusters.table["level_rows"], out = 0, fold == held
        learn_levels(clusters.table, cluster[learned & ~out], distance[learned & ~out])
        z_scores[out] = clusters.standardiser().z_scores(cluster[out], distance[out])
    baseline = Baseline(z_scores[usual][: CALIBRATION.max_window])
    return baseline, baseline.score(z_scores)


def remember(
    clusters: Clusters,
    sample: Sample,
    shard: Shard,
    cluster: Ints,
    unseen_scores: Floats,
    ids: Indexed | None,
    texts: Indexed | None,
    seed: int,
    times: Indexed | None = None,
) -> Memory:
    """A memory of some rows of each cluster. `cluster` has a position for each row of the sample."""
    key = np.random.default_rng(seed).gumbel(size=len(cluster))
    key += 0 if sample.complete else math.log(shard.total / len(cluster))
    drawn = top_of_each_group(cluster, key, past_quota(len(clusters)))
    kept = shard.ranks.broadcast(np.flatnonzero(drawn))
    entries = np.zeros(len(kept), SLOT)
    entries["kind"], entries["sampling_key"] = PAST, key[kept]
    entries["learned"] = on_host(sample.weight > 0)[kept]
    p_values = np.r_[10**-unseen_scores, np.full(len(cluster) - len(unseen_scores), np.nan)]
    entries["cluster_id"], entries["p_value"] = clusters.registry.ids[cluster[kept]], p_values[kept]
    positions = on_host(sample.position)[kept].tolist()
    entries["time"] = np.array(shard.pick(times, positions) or np.nan, np.float64)  # None becomes NaN
    labels = objects(shard.pick(ids, positions), len(kept)), clipped(shard.pick(texts, positions), len(kept))
    return Memory(sample.x[on_device(kept, sample.x)].cpu().numpy(), entries, *labels)


def _start_history(state: State, shard: Shard, fields: Fields) -> None:
    """Count the rows of all ranks, in their order, if they have times."""
    ranks, parts = shard.ranks, list(spans(len(shard.x), _COUNTED_TOGETHER))
    if not any(ranks.gather(fields.times is not None)):
        return
    dated = Fields(fields.times, fields.segments)
    scored = (
        (score(state, shard.x[part]), dated.take(part), shard.place.start + part.start) for part in parts
    )
    own = iter(list(scored)) if ranks.size > 1 else scored  # so that the ranks do not score in turn
    for sender, count in enumerate(ranks.gather(len(parts))):
        for _ in range(count):
            part: Any = ranks.gather(next(own) if sender == ranks.rank else None)[sender]
            result, part_fields, rows_before = part
            state.history.count(result, part_fields, rows_before, state.clusters.registry)
