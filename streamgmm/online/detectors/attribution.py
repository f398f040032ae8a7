"""Whose incident it is when a test has enough evidence: one segment's, the whole stream's, or nobody's."""

import math
from dataclasses import dataclass, field

import numpy as np

from streamgmm.online.block import Floats, Ints, Mask, Records
from streamgmm.online.detectors.cusum import log_ratio, log_ratio_of_two
from streamgmm.online.detectors.rates import FLOOD, STRAYS, STUCK, WHOLE
from streamgmm.online.detectors.settings import DETECTION


@dataclass(frozen=True, eq=False)
class Verdict:
    faulty: list[int] = field(default_factory=list)  # whose incident opens
    usual: list[int] = field(default_factory=list)  # the segments that are only as they always were


WAIT = Verdict()
"""The test keeps its evidence, and asks again at its next hit."""

DISMISS = Verdict()
"""The test starts again."""


@dataclass(frozen=True, eq=False)
class Counts:
    """One test's hits and trials (S,) in each segment, since some time."""

    hits: Floats
    trials: Floats

    @classmethod
    def of(cls, meta: Records, kind: int, test: Records, segments: int, since: int) -> "Counts":
        trial = (meta["clock"] >= since) & (meta["trials"] & 1 << kind > 0)
        hit = trial & hits_of(meta, kind, test)
        hits, trials = (np.bincount(meta["segment"], rows, segments).astype(float) for rows in (hit, trial))
        return cls(hits, trials)

    def of_segment(self, segment: int) -> tuple[float, float]:
        which = slice(None) if segment == WHOLE else slice(segment, segment + 1)
        return float(self.hits[which].sum()), float(self.trials[which].sum())

    def rest(self, without: Mask) -> tuple[float, float]:
        return float(self.hits[~without].sum()), float(self.trials[~without].sum())


def hits_of(meta: Records, kind: int, test: Records) -> Mask:
    if kind in (STUCK, FLOOD):
        return np.asarray((meta["fingerprint"] == test["vector"]) & ~meta["bad"])
    return np.asarray(meta["hits"] & 1 << kind > 0)


def of_whole(tests: Records, rules: Records, counts: Counts, age: int) -> Verdict:
    """For the whole stream's test, whose evidence began `age` rows ago. `tests` (S,) are of one kind."""
    left_out = tests["open"] | tests["apart"]  # as they are from its evidence
    culprits = _standing_out(counts, left_out)
    if not culprits and (only := _only_source(counts, left_out)) != WHOLE:
        if counts.trials[only] == counts.trials[~left_out].sum():  # as at night, or from a bulk upload
            is_known = _has_several(tests) and tests["usual_trials"][only] >= DETECTION.min_rows
            culprits = [only] * bool(is_known)
        elif age < DETECTION.attribution_rows:
            return WAIT
    left_out[culprits] = True
    if not culprits or _is_raised(*counts.rest(left_out), rules[0]):
        return Verdict([WHOLE])
    usual = [s for s in culprits if is_usual(counts.hits[s], counts.trials[s], tests[s], rules[1])]
    faulty = [s for s in culprits if s not in usual]
    return Verdict(faulty if len(faulty) < 2 else [WHOLE], usual)


def of_segment(segment: int, tests: Records, rules: Records, counts: Counts) -> Verdict:
    """For a segment's own test, given the counts since its evidence began."""
    own, left_out = tests[segment], tests["apart"] | (tests["open"] & ~tests["open"][WHOLE])
    left_out[WHOLE], left_out[segment] = False, True
    if is_usual(own["hits"], own["trials"], own, rules[1]):
        return Verdict(usual=[segment])
    rest = counts.rest(left_out)
    contrast = log_ratio_of_two(own["hits"], own["trials"], *rest)
    if tests["open"][WHOLE]:
        return Verdict([segment]) if contrast >= DETECTION.threshold else DISMISS
    needed = DETECTION.threshold if _is_raised(*rest, rules[0]) else DETECTION.warning
    return Verdict([segment]) if contrast >= needed or (not rest[1] and _has_several(tests)) else WAIT


def is_widespread(segment: int, tests: Records, counts: Counts) -> bool:
    """Whether this segment and others whose incidents are open have most of these trials."""
    troubled = tests["open"].copy()
    troubled[segment] = True
    return bool(troubled.sum() > 1 and 2 * counts.trials[troubled].sum() > counts.trials.sum())


def is_one_segment(tests: Records, rows: Floats | Ints) -> bool:
    """Whether nearly all of these rows (S,) are of one segment among several, and so for its own tests.

    Here `tests` are (S, TESTS). During a burst of the whole stream, nothing is one segment's.
    """
    if not _has_several(tests[:, STRAYS]) or tests["open"][WHOLE, STRAYS]:
        return False
    return bool(rows[1:].max() >= DETECTION.one_segment * rows.sum())


def _has_several(tests: Records) -> bool:
    """Whether more than one segment has had a trial."""
    trials = tests["usual_trials"] + tests["incident_trials"] + tests["trials"]
    return bool(np.count_nonzero(trials[1:]) > 1)


def _standing_out(counts: Counts, left_out: Mask) -> list[int]:
    """The segments whose rate is above that of the rest, the clearest first."""
    left_out, found = left_out.copy(), list[int]()
    while True:
        hits, trials = (np.where(left_out, 0, column) for column in (counts.hits, counts.trials))
        contrast = log_ratio_of_two(hits, trials, hits.sum() - hits, trials.sum() - trials)
        contrast[WHOLE] = 0
        if contrast.max() < DETECTION.warning:
            return found
        found.append(int(contrast.argmax()))
        left_out[found[-1]] = True


def _only_source(counts: Counts, left_out: Mask) -> int:
    """The segment that has all hits, or else `WHOLE`."""
    sources = np.flatnonzero((counts.hits > 0) & ~left_out)
    return int(sources[0]) if len(sources) == 1 else WHOLE


def _is_raised(hits: float, trials: float, rule: Records) -> bool:
    normal = float(rule["most_normal"] + rule["p_value"] * (rule["p_value"] < 1))  # these count mild hits too
    return bool(log_ratio(hits, trials, normal, normal + rule["rise"] * (1 - normal)) > DETECTION.warning / 2)


def is_usual(hits: float, trials: float, test: Records, rule: Records) -> bool:
    """Whether a segment may have such a rate, and has not had a clearly lower one."""
    most = DETECTION.max_normal if test["accepted"] else rule["most_normal"]
    jump = log_ratio_of_two(hits, trials, test["usual_hits"], test["usual_trials"])
    return bool(hits - 2 * math.sqrt(hits) <= most * trials and jump < DETECTION.threshold / 2)
