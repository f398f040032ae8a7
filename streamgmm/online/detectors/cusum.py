"""Likelihood ratios of counts, and a CUSUM test that adds them up in steps."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import xlogy

from streamgmm.online.detectors.settings import DETECTION


def times_odds(share: Any, factors: tuple[float, float]) -> tuple[Any, Any]:
    """The normal and the raised rate, whose odds are so many times those of a share or array of shares."""
    normal, raised = (share * factor / (1 + share * (factor - 1)) for factor in factors)
    return normal, raised


def log_ratio(hits: Any, trials: Any, normal: Any, raised: Any) -> Any:
    """How much likelier these counts, or arrays of counts, are at the raised rate than at the normal one."""
    log = np.log if isinstance(normal, np.ndarray) else math.log
    return hits * log(raised / normal) + (trials - hits) * log((1 - raised) / (1 - normal))


def log_ratio_of_two(hits: Any, trials: Any, other_hits: Any, other_trials: Any) -> Any:
    """The evidence that the first counts have a higher rate than the others (a G-test), or 0."""
    apart = _log_likelihood(hits, trials) + _log_likelihood(other_hits, other_trials)
    together = _log_likelihood(hits + other_hits, trials + other_trials)
    return (apart - together) * (hits * other_trials > other_hits * trials)


def _log_likelihood(hits: Any, trials: Any) -> Any:
    """At the counts' own rate."""
    return xlogy(hits, hits) + xlogy(trials - hits, trials - hits) - xlogy(trials, trials)


@dataclass(eq=False)
class Cusum:
    """One test for each key. A quiet key takes no memory."""

    evidence: dict[str, float] = field(default_factory=dict)

    def add(self, key: str, ratio: float) -> float:
        """One step, given its `log_ratio`. At the threshold it returns the evidence and starts again."""
        evidence = self.evidence.pop(key, 0.0) + ratio
        if evidence >= DETECTION.threshold:
            return evidence
        if evidence > 0:
            self.evidence[key] = evidence
        return 0.0

    def reset(self, key: str) -> None:
        self.evidence.pop(key, None)
