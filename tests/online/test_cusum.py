"""The evidence of the sequential tests, against formulas."""

import numpy as np
import pytest
from scipy.stats import binom, chi2_contingency

from streamgmm.online.block import META
from streamgmm.online.detectors import sequential
from streamgmm.online.detectors.cusum import Cusum, log_ratio, log_ratio_of_two
from streamgmm.online.detectors.rates import BAD, WHOLE, rules
from streamgmm.online.detectors.segments import Segments
from streamgmm.online.detectors.settings import DETECTION, SEQUENTIAL


def test_a_step_is_the_ratio_of_two_binomial_likelihoods():
    hits, normal = np.arange(65), np.full(65, 0.02)
    wanted = binom.logpmf(hits, 64, 0.1) - binom.logpmf(hits, 64, 0.02)
    np.testing.assert_allclose(log_ratio(hits, 64, normal, 5 * normal), wanted)
    assert log_ratio(7, 64, 0.02, 0.1) == pytest.approx(wanted[7])


def test_two_rates_are_compared_by_a_one_sided_g_test():
    wanted = chi2_contingency([[9, 11], [5, 95]], correction=False, lambda_="log-likelihood").statistic / 2
    assert log_ratio_of_two(9, 20, 5, 100) == pytest.approx(wanted)
    assert log_ratio_of_two(5, 100, 9, 20) == log_ratio_of_two(3, 3, 0, 0) == 0


def test_each_keys_evidence_is_its_largest_sum_of_latest_steps():
    test, rng, steps = Cusum(), np.random.default_rng(0), {"a": [], "b": [], "c": []}
    for key, ratio in zip(rng.choice(list(steps), 300).tolist(), rng.normal(-0.6, 2, 300), strict=True):
        assert not test.add(key, ratio)
        steps[key].append(ratio)
        assert test.evidence.get(key, 0) == pytest.approx(np.cumsum([0, *reversed(steps[key])]).max())
    assert test.add("d", 20) == 20
    assert "d" not in test.evidence


def run_on(bad):
    """The row at which the compiled loop stops, and its test for bad rows."""
    meta, segments, nothing = np.zeros(len(bad), META), Segments(), np.zeros(0, np.int64)
    meta["bad"], meta["clock"], x = bad, np.arange(len(bad)) + 1, np.zeros((len(bad), 2), np.float32)
    segments.make_room(2)
    model = sequential.Model(x, x[0], rules(0.01, 0.01, 4096, False), nothing, nothing)
    context = sequential.Context(0.0, 0.01, 0.01, False, False, 0, 0.0)
    ring = sequential.Ring(x.copy(), meta.copy(), 0)
    tables = sequential.Tables(segments.tests, segments.table, segments.vectors)
    stop, _, is_due = sequential.run(x, meta, 0, ring, ring, tables, model, context, SEQUENTIAL)
    return stop - is_due, segments.tests[WHOLE, BAD]


@pytest.mark.parametrize("seed", range(5))
def test_the_loops_evidence_is_the_largest_log_ratio_of_the_latest_rows(seed):
    bad = np.r_[np.random.default_rng(seed).random(300) < 0.03, True]
    sums = log_ratio(bad[::-1].cumsum(), np.arange(1, 302), *DETECTION.bad_input_rates)
    last, test = run_on(bad)
    assert (last, test["trials"]) == (301, sums.argmax() + 1)
    assert test["evidence"] == pytest.approx(sums.max())


def test_no_clump_of_hits_fires_a_test_unless_it_lasts():
    assert run_on(np.arange(500) < DETECTION.min_rows - 1)[0] == 500
    assert DETECTION.min_rows <= run_on(np.ones(500, bool))[0] < DETECTION.min_rows + 8
