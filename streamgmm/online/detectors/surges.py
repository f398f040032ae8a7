"""Noticing that one cluster's share of the traffic has jumped."""

import numpy as np

from streamgmm.online.alerts import make_alert, percent
from streamgmm.online.block import Block, Floats, Ints
from streamgmm.online.clusters.em import Clusters
from streamgmm.online.detectors.cusum import Cusum, log_ratio, times_odds
from streamgmm.online.detectors.settings import DETECTION
from streamgmm.online.settings import LEARNING
from streamgmm.results import Alert


def find_surges(
    test: Cusum, clusters: Clusters, rows: Block, counted: Ints, decay: float, silent: Ints, in_runs: bool
) -> list[Alert]:
    """One step of each cluster's test, on the `counted` rows. Clusters that surge together share one notice.

    For a while after a birth or a surge, a cluster's peak share becomes its normal one. It is tested again
    once a whole update has shown that.
    The IDs that are `silent` get no notice.
    """
    table, cluster, trials = clusters.table, rows.meta["cluster"][counted], len(counted)
    hits, total, now = np.bincount(cluster, minlength=len(table)), table["count"].sum() + 1, rows.meta[-1]
    # A share that rests on few rows may be well below the truth.
    plausible = (table["count"] + 2 * np.sqrt(table["count"]) + 2) / total
    usual = np.maximum(plausible, table["peak_share"] * decay).clip(max=0.99)
    ratio = log_ratio(hits, trials, *times_odds(usual, DETECTION.surge_odds))
    if in_runs:
        ratio = np.minimum(ratio, DETECTION.max_step)  # or one long document would be a surge
    quiet = now["clock"] < table["quiet_until"]
    just_began = table["quiet_until"] - LEARNING.newborn_rows >= rows.meta["clock"][0] - 1
    ratio[quiet & (just_began | (table["peak_share"] == 0)) | (usual > DETECTION.max_surging_share)] = 0
    evidence = _decide(test, clusters.registry.ids, ratio)
    surging, share = evidence > 0, hits / max(trials, DETECTION.min_rows_for_share)
    table["peak_share"] = np.maximum(table["peak_share"] * decay, np.where(quiet | surging, share, 0))
    table["quiet_until"][surging] = now["clock"] + LEARNING.newborn_rows
    told = np.flatnonzero(surging & ~np.isin(clusters.registry.ids, silent))
    if not len(told):
        return []
    told = told[np.argsort(-evidence[told], kind="stable")]
    top, ids = told[0], clusters.registry.ids[told].tolist()
    summary = f"cluster {clusters.registry.public_id(ids[0])} took {percent(hits[top] / trials)} "
    summary += f"of the last {trials} distinct rows (normal: {percent(table['count'][top] / total)})"
    summary += f", and {len(told) - 1} more surged with it" if len(told) > 1 else ""
    examples = rows.ids[counted[cluster == top]][::-1]
    return [make_alert("cluster_surge", int(now["row"]), summary, examples, ids[0], ids)]


def _decide(test: Cusum, ids: Ints, ratio: Floats) -> Floats:
    """The evidence of each cluster whose test fires, and 0 for the others. The keys are the IDs."""
    evidence = np.zeros(len(ids))
    for k in np.flatnonzero((ratio > 0) | np.isin(ids, list(map(int, test.evidence)))):
        evidence[k] = test.add(str(ids[k]), float(ratio[k]))
    return evidence
