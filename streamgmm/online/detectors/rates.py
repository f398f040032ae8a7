"""The incident tests: what each one counts, and between which rates it decides.

Each test but `SHIFT` is a CUSUM. Some rows are its *trials*, and some of those its *hits*. It adds up the
evidence for a raised rate of hits against the normal one, and while its incident is open, the other way.
There is one of each for the whole stream, and one for each segment.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from streamgmm.online.block import Records
from streamgmm.online.detectors.cusum import times_odds
from streamgmm.online.detectors.settings import DETECTION
from streamgmm.online.settings import LEARNING

CHANGE = 0  # distinct rows that are outliers, where that is nearly all; only for the whole stream
STRAYS = 1  # distinct rows that are flagged
OUTLIERS = 2  # as `STRAYS`, whatever `false_alarm_rate` is; it pages nobody, and decides what is learned
STUCK = 3  # copies of one flagged vector
FLOOD = 4  # copies of one vector that fits
BAD = 5  # unreadable rows
SHIFT = 6  # see shift.py; its evidence counts steps, and its trials are the rows of the present step
TESTS = 7

REMEMBERED = 0xFF & ~(1 << FLOOD)
"""The bits of the tests whose hits are kept to look back on. Any popular text would be a hit of `FLOOD`."""

WHOLE = 0
"""The position of the whole stream among the segments. A row that has no segment counts there alone."""

TEST = np.dtype(
    [
        ("evidence", np.float64),
        ("ceiling", np.float64),  # of the evidence; it rises slowly, so that a clump of rows decides nothing
        ("last_trial", np.int64),  # by the model's clock, as are the next two
        ("last_hit", np.int64),
        ("onset", np.int64),  # when the evidence last left zero
        ("hits", np.float64),  # this and the next: since then
        ("trials", np.float64),
        ("usual_hits", np.float64),  # this and the next: before then, outside of incidents
        ("usual_trials", np.float64),
        ("incident_hits", np.float64),  # this and the next: before then, in the open incident
        ("incident_trials", np.float64),
        ("affected", np.int64),  # the rows that it has counted, mild ones too, since the evidence began
        ("vector", np.int64),  # the fingerprint that `STUCK` or `FLOOD` follows
        ("open", np.bool_),
        ("accepted", np.bool_),  # an operator has said that its usual rate is normal, however high
        ("apart", np.bool_),  # a segment whose usual rate is high does not count for the whole stream
    ],
    align=True,
)


class Rule(NamedTuple):
    """The first five are shares of the trials."""

    least_normal: float  # the normal rate is the usual one, within this and the next
    most_normal: float
    rise: float  # the raised rate turns this share of the other trials into hits
    recovered: float  # the rate that ends an incident, unless the usual one is higher
    ongoing: float  # the highest rate against which that is tested
    rows: float = DETECTION.min_rows  # of the stream; the fewest in which the test can fire
    p_value: float = 1.0  # a hit above it counts as none
    run_rows: float = 0.0  # hits closer together than this are one, as the chunks of a document are


@lru_cache(maxsize=16)
def rules(false_alarm_rate: float, max_junk: float, baseline_rows: int, in_runs: bool) -> Records:
    """`Rule`s as records (2, TESTS): for the whole stream, and for a segment."""
    table = np.zeros((2, TESTS), [(name, np.float64) for name in Rule._fields])
    table[:, STRAYS] = _strays(false_alarm_rate, max_junk, baseline_rows)
    table[:, OUTLIERS] = _strays(LEARNING.outlier_p_value, max_junk, baseline_rows)
    table["run_rows"][:, [STRAYS, OUTLIERS]] = DETECTION.run_rows * in_runs
    table[:, STUCK] = _stuck(max_junk)
    table[:, BAD] = [(bad := _between(*DETECTION.bad_input_rates)), _for_a_segment(bad)]
    recovered, ongoing = DETECTION.recovery_rates
    table[:, CHANGE] = _between(*DETECTION.change_rates)._replace(recovered=recovered, ongoing=ongoing)
    flood = _between(*DETECTION.flood_rates)._replace(rows=DETECTION.flood_rows)
    table[:, FLOOD] = [flood, flood._replace(most_normal=DETECTION.max_normal)]
    return table


def _between(normal: float, raised: float) -> Rule:
    return Rule(normal, normal, (raised - normal) / (1 - normal), normal, max(raised, DETECTION.ongoing_rate))


def _for_a_segment(whole: Rule) -> Rule:
    """A segment has few rows, so it is tested for a larger rise, which takes fewer to show."""
    rise = max(whole.rise, DETECTION.segment_rise)
    return whole._replace(rise=rise, ongoing=DETECTION.segment_ongoing_rate)


def _stuck(max_junk: float) -> list[Rule]:
    least, most = DETECTION.stuck_normal
    whole = _between(*times_odds(max(max_junk, least), DETECTION.stuck_odds))
    whole = whole._replace(most_normal=max(whole.least_normal, most))
    return [whole, _for_a_segment(whole)]


def _strays(rate: float, max_junk: float, baseline_rows: int) -> list[Rule]:
    """For the whole stream, only hits with half the p-value are evidence.

    Real traffic often has a few more rows just beyond the threshold, and half of all junk is further out.
    """
    junk = min(max(max_junk, rate), DETECTION.max_normal / 2) * (1 - rate)
    slack = DETECTION.baseline_slack / (baseline_rows + 1) + DETECTION.junk_slack * max(junk - rate, 0)
    least = rate / 2 + min(slack, junk)
    whole = _between(least, least + DETECTION.junk_rise * junk)
    whole = whole._replace(most_normal=rate / 2 + junk, recovered=least + DETECTION.junk_left * junk)
    floor = max(rate + junk, times_odds(rate, DETECTION.flurry_odds)[0])
    segment = _between(floor, floor)._replace(most_normal=max(floor, DETECTION.max_segment_normal))
    segment = segment._replace(recovered=whole.recovered + rate / 2)
    return [whole._replace(p_value=rate / 2), _for_a_segment(segment)]
