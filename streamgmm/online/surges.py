"""Noticing that one cluster's share of the traffic has jumped."""

import numpy as np

from streamgmm.mixture.runs import comes_in_runs
from streamgmm.online.alerts import MOST_FROM_A_STEP, THRESHOLD, make_alert, percent, times_odds
from streamgmm.online.block import Block, Records
from streamgmm.results import Alert

SETTLING_ROWS = 8192
"""After a birth or a surge, the cluster's share is only observed for this long."""

_NORMAL_RISE, _SURGE = 1.5, 4.0  # in odds


def find_surges(roster: Records, rows: Block, clock: int, decay: float, row: int) -> list[Alert]:
    """Weigh the ordinary rows since the last call. Clusters that surge together share one notice."""
    counts, trials = np.bincount(rows.notes["cluster"], minlength=len(roster)), len(rows)
    share, total = roster["share"], roster["share"].sum() + 1
    # A share that rests on few rows may be well below the truth.
    plausible = (share + 2 * np.sqrt(share) + 2) / total
    usual = np.maximum(plausible, roster["usual_share"] * decay).clip(max=0.99)
    normal, raised = times_odds(usual, _NORMAL_RISE), times_odds(usual, _SURGE)
    step = counts * np.log(raised / normal) + (trials - counts) * np.log((1 - raised) / (1 - normal))
    if step.max() > MOST_FROM_A_STEP and comes_in_runs(len(rows), lambda at: rows.x[at]):
        step = np.minimum(step, MOST_FROM_A_STEP)  # or one long document would be a surge
    settling = clock < roster["settled_at"]
    evidence = np.where(settling, 0, np.maximum(roster["surge_evidence"] + step, 0))
    surging = evidence >= THRESHOLD
    seen = counts / max(trials, 256)
    roster["usual_share"] = np.maximum(roster["usual_share"] * decay, np.where(settling | surging, seen, 0))
    roster["surge_evidence"] = np.where(surging, 0, evidence)
    roster["settled_at"][surging] = clock + SETTLING_ROWS
    if not surging.any():
        return []
    top = int(evidence.argmax())
    cluster_id, others = int(roster["id"][top]), int(surging.sum()) - 1
    summary = (
        f"cluster {cluster_id} took {percent(counts[top] / trials)} of the last {trials} distinct rows "
        f"(normal: {percent(share[top] / total)})" + (f", and {others} more surged with it" if others else "")
    )
    examples = rows.ids[rows.notes["cluster"] == top][::-1]
    return [make_alert("cluster_surge", row, summary, examples, cluster_id=cluster_id)]
