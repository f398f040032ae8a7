"""Telling the detectors what a fit's rows show to be usual, so that it is no incident in the stream."""

import numpy as np

from streamgmm.fields import Fields
from streamgmm.mixture.fit import Fit
from streamgmm.mixture.rows import to_tensor
from streamgmm.online.block import Floats, on_device, on_host
from streamgmm.online.detectors.settings import DETECTION
from streamgmm.online.state import State

_PROBED_ROWS, _MIN_COPIES = 2048, 8


def note_usual(state: State, fit: Fit, unseen_scores: Floats, fields: Fields) -> None:
    """The rate of outliers, overall and in each segment, and the vectors that are popular."""
    positions = on_host(fit.sample.position)[: len(unseen_scores)].tolist()
    names = fit.rows.shard.pick(fields.segments, positions)
    state.detectors.learn_usual(names, 10**-unseen_scores, state.stream.false_alarm_rate)
    if len(x := fit.rows.x[:: len(fit.rows.x) // _PROBED_ROWS + 1]):
        x = state.frame.transform(to_tensor(x, state.frame.centre.device))
        has_usual_norm = ~state.norms.excludes(on_host(state.frame.log_norms(x)))  # a zero vector is a fault
        x = x[on_device(has_usual_norm, x)]
        prints, copies = np.unique(state.repeats.fingerprints(x), return_counts=True)
        state.detectors.add_popular(prints[copies >= max(DETECTION.popular_share * len(x), _MIN_COPIES)])
