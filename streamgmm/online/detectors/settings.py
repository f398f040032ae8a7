"""The constants of the incident tests, each with its unit and reason.

"sd" is standard deviations, and "nats" a log-likelihood ratio.
"""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Detection:
    threshold: float = 18.0  # nats; chance takes a CUSUM e^18 rows or more to reach it
    max_step: float = 0.6 * threshold  # nats; one clump of related rows cannot fire a test alone
    warning: float = threshold / 3  # nats; chance seldom gives so much, so an incident is then suspected
    hint: float = warning / 2  # nats; calibration waits from here on, or it would hide a trickle of junk
    max_wait: float = 0.25  # half-lives that it waits on a mere suspicion; the clusters change meanwhile
    min_rows: int = 48  # rows of the stream that an incident must last; few documents have more chunks
    flood_rows: int = 768  # likewise for copies of a vector that fits; a viral post passes sooner
    run_rows: int = 16  # rows; where the traffic comes in runs, outliers within so many count once

    junk_rise: float = 0.85  # of `max_junk`; the test then fires above half of it, as half of junk is a hit
    junk_slack: float = 0.25  # of a `max_junk` beyond the false alarm rate; so that holds for a large one too
    junk_left: float = 0.15  # of `max_junk`; a burst is resolved well below the rate at which it fires
    baseline_slack: float = 4.0  # rows of the baseline; the fewer it has, the less exact is its threshold
    flurry_odds: tuple[float, float] = (2.5, 10)  # times the odds of the false alarm rate: normal, raised
    flurry_rows: int = 64  # rows that are kept from calibrating together, if they have the raised rate
    surge_odds: tuple[float, float] = (1.5, 4)  # times the odds of a cluster's share: normal, raised
    stuck_normal: tuple[float, float] = (0.02, 0.06)  # shares of any flagged vector, and of an old one
    stuck_odds: tuple[float, float] = (1, 4)  # times the odds of the former: normal, raised
    near_copy: float = 0.01  # of the variance within clusters; well above an embedder's noise on one text
    stuck_copies: int = 40  # in the whole stream; a log line or a retried request comes in smaller bursts
    flood_rates: tuple[float, float] = (0.3, 0.5)  # shares of one vector: normal, raised
    bad_input_rates: tuple[float, float] = (0.01, 0.1)  # shares of bad rows: normal, raised
    change_rates: tuple[float, float] = (0.55, 0.95)  # shares of outliers: normal, raised
    recovery_rates: tuple[float, float] = (0.2, 0.6)  # lower, so that a half-done rollout pages only once
    ongoing_rate: float = 0.1  # of hits; testing a recovery against more would end a burst at every lull
    topic_share: float = 0.15  # of the outliers; under 0.05 of junk ends up in new clusters
    min_topic_hits: int = 3  # and so many rows, which is the least that a cluster is born of
    neighbour_cosine: float = 0.55  # between outliers, seen from their mean; unrelated texts seldom reach it
    neighboured_share: float = 0.2  # of the outliers; a tenth of junk has a neighbour, and half of topics
    hits_per_birth: int = 20  # the most outliers that one new cluster accounts for
    slow_burst: float = 0.08  # of the rows; a faster one that has paged is not resolved by new topics
    max_drift: float = 0.6  # sd of the z-scores; a lag of the model that flags up to 4% of rows is no outage
    drift_significance: float = 3.0  # sd over the root of the rows; chance moves their median by 1.25

    max_normal: float = 0.95  # of hits; the most that an operator can accept
    max_popular: int = 128  # vectors; at 1% of the traffic or more each, there are no more
    popular_share: float = 0.01  # of a fit's rows; a vector that had so many copies there is no fault
    window_rows: int = 2048  # rows; a segment with 2% of the traffic has enough there to show a shift
    hit_rows: int = 512  # rows; in calm traffic they reach back 50,000 rows
    explained_rows: int = 32  # rows behind a cause and its keywords; a topic is born from fewer

    max_segments: int = 256  # bounds the state, and the labels of metrics
    segment_patience: int = 1 << 18  # rows of silence after which a segment gives way to a pooled one
    segment_rise: float = 0.3  # of a segment's rows; a dozen rows of an outage then suffice
    segment_ongoing_rate: float = 0.75  # as `ongoing_rate`; a segment's few rows must do for its recovery too
    max_segment_normal: float = 0.4  # of flagged rows; a segment that has more is not served by the model
    one_segment: float = 0.9  # of some rows; so many of one segment speak for it alone
    attribution_rows: int = 256  # rows that a page may wait to learn whether other segments are hit too

    # What a shift is: see `Shift`.
    shift_size: float = 0.05  # a change of the topics' mix adds up to 0.03
    shift_fit: float = 0.5  # of the usual; strays and new topics have about 0.2, and shifted rows 0.6 to 1
    chance_fit: float = 0.1  # what any clusters explain of any rows
    shift_carried: float = 0.4  # a new topic among the old ones leaves most rows where they were
    shift_clusters: float = 2.5  # two topics may move together by chance
    shift_spread: float = 0.3  # of the clusters that so many rows usually spread over
    shift_scale: float = 0.25  # shrunk further, any clusters fit any one topic
    narrow_shift: float = 0.85  # in place of `shift_fit` and `shift_scale`, for rows that are no embeddings
    min_shift_features: int = 8  # dimensions; in fewer, the mean residual jumps by chance
    shift_left: float = 0.3  # of the offset; so a half-done rollback resolves nothing
    usual_shift: float = 0.5  # of the offset; a new one has a quarter in the usual residual when it shows
    min_shift_rows: int = 32  # rows; fewer do not show how they spread over the clusters

    max_surging_share: float = 0.9  # of the traffic; a cluster that usually has more cannot gain much
    min_rows_for_share: int = 256  # rows; the share in a shorter update would overstate a cluster's peak
    change_delay: int = 256  # rows before an `embedding_change` fires that may already belong to it
    remote: float = 1.5  # times the usual squared distance from the centre; unit-length strays stay below
    max_widening: float = 2.0  # times the widest usual topic, for a remote one

    # The next four are variances along an axis, as shares of the mean over all directions.
    null_variance: float = 2e-3  # an axis below it is one that the embedder never uses
    off_null_variance: float = 0.1  # none of the embedder's own rows goes so far along such an axis
    max_minor_variance: float = 0.55  # if even the minor axes vary more, they tell embedders apart poorly
    foreign_excess: float = 0.42  # other subjects seldom add 0.3, and other embedders seldom less than 0.5
    min_structure: float = (
        2.0  # times the variance of the cosines of noise; an embedder's rows are correlated
    )


class Sequential(NamedTuple):
    """Those of the incident tests' compiled loop, which can read a tuple and not a dataclass."""

    threshold: float = Detection.threshold
    max_step: float = Detection.max_step
    warning: float = Detection.warning
    max_normal: float = Detection.max_normal
    recovery_rows: int = 128  # rows of the stream that a recovery must last
    usual_trials: int = 16_384  # trials behind a usual rate; one of 1% is then known within a tenth
    max_usual_hits: int = 12  # hits before the evidence is back at zero; chance seldom gives more
    step_rows: int = 64  # rows whose residuals are averaged; chance then adds 1/64 of their square
    first_step_rows: int = 16  # rows that tell where a new segment usually lies; a shift may follow soon
    usual_steps: int = 8  # steps behind the usual mean residual; so slow drift is no jump
    least_move: float = 0.03  # of a squared residual; below `shift_size`, as the usual mean follows a shift


DETECTION, SEQUENTIAL = Detection(), Sequential()
