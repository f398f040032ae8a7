"""The constants that tune discovery. Their units are explained in `online/settings.py`."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Discovery:
    recent_rows: int = 4096  # rows; the memory keeps all of the latest, and a cluster with none is silent
    past_rows: int = 16_384  # rows to compare with; bounds the memory and the cost of a search
    thinned_together: int = 2048  # rows, at least; thinning costs as much however few have aged
    min_past_rows: int = 16  # rows for each cluster, however many there are; fewer could not refit it
    independent_features: int = 30  # dimensions; an embedding's are correlated, and 20 to 45 do alike
    min_within: float = 0.2  # of the variance; after near-copies of a few texts, a topic may be wider
    max_within: float = 0.8  # of the variance; even a fit that found no topics must expect some
    chance_births: float = 0.1  # of the recent births, those that a test may owe to chance
    prior_births: float = 0.025  # added to the recent births; a calm stream then needs 14 nats for one
    suspect_fit: float = 0.1  # p-value; a row below it fits poorly, and is searched from even in calm traffic
    compare_every: int = 3  # rows; of the others, only so many pay for the search for a hidden topic
    whole_rows: int = 32_768  # rows; for so long a new cluster's episodes are not taken for topics
    growth_significance: float = 10.0  # nats; only clusters with extra traffic are tested, once an update
    extra_traffic: float = 1.5  # times a cluster's usual rate, from which it is tested for growth
    min_growth: float = 2.5  # times its share of a cluster's earlier rows, which a split holds of the later
    candidates: int = 64  # groups followed at a time; each costs a distance for every row that is searched
    retry_rows: int = 512  # rows; at `max_clusters`, room is made only by an update
    run_rows: int = 16  # rows; where the traffic comes in runs, few documents are longer
    flood_copies: int = 64  # of one such row within the next; stuck producers pass 6% of the traffic
    flood_rows: int = 1024  # rows
    lasting_flood: int = 256  # rows of a flood that end a young cluster; a log's bursts are shorter
    recurring_repeats: int = 12  # of one such row among the recent rows; retweets seldom reach it
    recurring_vectors: int = 4  # with so many; a flood is one or two, and popular queries give up to three
    notice_rows: int = 32  # a young cluster's rows; from here on it is news, and has enough for a shape
    together_rows: int = 2048  # rows between births that share a notice; two of the shortest checks
    bisection_peaks: float = 5.0  # sd; the best cut of 16 rows of one wide class often gives 4
    merge_gap: float = 0.25  # of the variance within or between topics, whichever is less
    two_peaks: float = 3.0  # sd between two clusters' means; the halves of one Gaussian are 2.7 apart
    young_patience: int = 4096  # rows of silence, for each of its own, that an unproved cluster outlasts
    max_unproved: int = 128  # young clusters; each costs a distance for every row


class Arrival(NamedTuple):
    """Those of the compiled loop, which can read a tuple and not a dataclass."""

    recent_rows: int = 50  # rows; the time constant of a cluster's recent share
    recency: float = 0.9  # the recent share's part in a prior; the rest is even, so rare clusters keep theirs
    poor_fit: float = 0.5  # p-value; a topic that fits no cluster has few rows above it
    episode_fit: float = 0.1  # p-value; the same in a new cluster, whose episodes lie in its tail
    opening_odds: float = -6.0  # nats against the traffic as a whole; a row with less opens a candidate
    candidate_share: float = 1e-5  # the prior of a candidate that has had no row lately
    candidate_patience: int = 300  # rows of silence that each of a candidate's own rows makes up for
    min_rows: int = 3  # rows; the fewest that have a spread to be judged by
    least_evidence: float = -5.0  # nats; in calm traffic a loose group will do, if it is bunched in time
    stray_nats: float = 2.0  # nats more, for each of the recent rows that other candidates have taken
    far_p_value: float = 1e-3  # below it, too few normal rows lie together to fill a candidate
    far_rows: int = 16  # rows; so many of those are a topic at any pace
    repeat_pause: int = 32  # rows between repeats that count toward a notice; a flood is known before that
    far_width: float = 1.5  # times the variance within a topic, at most; clumps of strays are wider
    bisection_rows: tuple[int, int] = (16, 256)  # a young cluster's; two topics show, and the test is cheap
    compared_rows: int = 400  # a cluster's latest rows, among which a row's neighbours are sought
    newest_rows: int = 64  # the newest of those; a hidden topic is found before it has filled them
    min_neighbours: int = 4  # rows; fewer could not be significant
    code_steps: float = 8.0  # of a code, to one sd within a topic; bytes then span 16 sd either way
    near_copy: float = 0.2  # of the variance within a topic; such rows are one text, and no evidence
    split_gap: float = 0.2  # of the variance between topics; a closer group may be chance or drift
    episode_gap: float = 1.3  # of a new cluster's distance from the centre; its episodes are closer
    level_prior_rows: float = 2.0  # rows; a young cluster's first rows say little about its level
    variance_prior_rows: float = 16.0  # rows; and less about its variance
    least_fit: float = -2.0  # nats against the traffic as a whole; or a vague cluster would draw all strays
    forever: int = 1 << 62  # a clock that no stream reaches


DISCOVERY, ARRIVAL = Discovery(), Arrival()
