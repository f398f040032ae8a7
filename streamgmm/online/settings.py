"""The constants that tune a stream, each with its unit and reason. Users' choices are in `options.py`.

"sd" is standard deviations, and "nats" a log-likelihood ratio.
"""

from dataclasses import dataclass

EMBEDDING_FEATURES = 32
"""From so many dimensions on, distinct rows are never close together, nor near zero, by chance."""


@dataclass(frozen=True)
class Learning:
    outlier_p_value: float = 0.01  # rows at or below it are not learned, whatever `false_alarm_rate` is
    newborn_rows: int = 8192  # rows of the stream; a new cluster's shape and share need so long to settle
    min_mean_rows: int = 32  # rows behind a mean, however short the half-life; a shape keeps D as well
    max_lost_per_row: int = 8  # rows' worth of decay; after a silence, one row must not replace the past
    min_weight: float = 1e-3  # of the mean weight; a sleeping cluster must still win its own rows
    max_dominance: float = (
        4.0  # times the rows of the largest tenth of clusters; the most that one counts for
    )
    min_coverage: float = 0.25  # of the clusters; rows of fewer say little about what all clusters share
    refine_share: float = 0.1  # of a cluster's rows; fewer new ones hardly turn its directions
    stale_variance: float = 0.05  # change of the log; a smaller one is not worth re-estimating all clusters
    stale_shrinkage: float = 0.2  # change of the log-odds; likewise
    drift_significance: float = 5.0  # sd; clusters agree on a shift this well hardly ever by chance
    min_drift: float = 0.004  # of the variance within clusters; less moves no p-value, and waits
    drift_clusters: int = 128  # the busiest are compared in pairs, so this bounds the cost
    drift_rows: int = 8  # rows counted for a cluster, so that no busy one speaks for all
    repeat_rows: int = 1 << 17  # distinct rows, or up to twice as many, for which a hash is kept: 2 MB
    rounding: float = 0.25  # sd within clusters; well above an embedder's noise on one text
    merge_distance: float = 4.0  # squared Mahalanobis; closer than this, two equal Gaussians have one peak
    merge_variance_ratio: float = 2.0  # a narrow cluster inside a wide one is another topic


@dataclass(frozen=True)
class Schedule:
    updates_per_half_life: int = 8  # at least; with fewer, the decay would come in visible jumps
    min_interval: int = 16  # rows; an update costs about as much however few it learns
    eventful_interval: int = 1024  # rows; bounds the delay while an incident develops
    young_interval: int = 4096  # rows; a young model still gains from every update
    settled_interval: int = 8192  # rows; by now scoring costs more than updating
    settled_interval_on_gpu: int = 32_768  # rows; likewise
    rows_per_cluster: int = 12  # between updates; each cluster that changes costs the same, however little
    checks_per_interval: int = 4  # for an early update; a GPU makes one, as it needs its batches whole
    early_update_excess: float = 8.0  # sd of one cluster's pending rows; a large surge is soon noticed
    merge_every: int = 4096  # rows, at least; clusters approach slowly
    merge_rows_per_cluster: int = 32  # between two searches for merges, which compare all pairs
    geometry_every: int = 65_536  # rows; it changes slowly, and costs a D x D factorisation


@dataclass(frozen=True)
class Calibration:
    max_window: int = 32_768  # rows in the baseline; enough to rank p-values down to 1/3,000
    min_window: int = 2048  # rows; twenty of them lie beyond the default threshold
    level_rows: int = 256  # a cluster's own rows behind its level, which is then within a sixteenth of an sd
    level_prior_rows: float = 0.5  # rows; levels differ widely, so a cluster's own soon counts
    variance_prior_rows: int = 32  # rows; variances are alike, and noisy when estimated from few
    width_weight: float = 0.7  # the share of a cluster's excess width that counts against its rows
    max_offset: float = 1.2  # sd; so that the widest cluster's ordinary rows still pass
    winsor: float = 3.0  # sd; the first rows of an incident must not widen a cluster
    min_rows_for_limit: int = 100  # rows; of fewer, the top decile says nothing about the tail
    min_rows_for_median: int = 20  # rows; a smaller cluster's outliers are judged by all clusters' median
    min_norm_ratio: float = 1.25  # of a row's length to the usual, either way; less is never flagged
    shoulder: float = 0.2  # p-value; drift adds rows all the way up to it, and junk hardly any but outliers
    spare_outliers: int = 3  # rows more than those predict that may calibrate; a short update has few
    odd_norm_score: float = 12.0  # -log10(p); flagged at any usable `false_alarm_rate`


@dataclass(frozen=True)
class Startup:
    rows: int = 4096  # rows; a fit on fewer is repeated as more come
    rows_per_cluster: int = 16  # rows; likewise, where the count is given
    min_rows_per_cluster: int = 4  # rows; with fewer, no cluster has a spread to estimate
    enough: float = 0.9  # of the rows wanted, so that a few repeats among them cost no further fit
    noise_within: float = 0.95  # of the variance; a fit that leaves more within clusters has found no topic
    noise_probes: int = 512  # rows, of then and of now, whose nearest neighbours are compared
    topic_nearness: float = 0.85  # of the squared distance to those; chance moves it by a few percent
    min_known_share: float = 0.25  # of a refit's rows; if the old model knows fewer, seeding starts afresh
    same_cluster: float = 1 / 3  # of a new cluster's rows, or twice that of an old one's, to pass on an ID


LEARNING, SCHEDULE, CALIBRATION, STARTUP = Learning(), Schedule(), Calibration(), Startup()
