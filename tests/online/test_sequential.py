"""The parts of the compiled loop, each against a plain formula."""

import numba
import numpy as np
import pytest
from scipy.special import comb
from scipy.stats import binom, multivariate_normal

from streamgmm.online.discovery import candidates, codes, neighbours, spheres
from streamgmm.online.discovery.emerging import Groups
from streamgmm.online.discovery.memory import SLOT, Memory, blank_codes
from streamgmm.online.discovery.sequential import Scratch
from streamgmm.online.discovery.settings import ARRIVAL

FEATURES, WITHIN, STEP = 6, 0.4, 0.125
encode, learn, compete = map(numba.njit, (codes.encode, spheres.learn, spheres.compete))
newer_neighbours = numba.njit(neighbours.newer_neighbours)


def space(centre):
    weights, resolution = np.full(FEATURES, 1 / FEATURES), np.full(FEATURES, 1 / STEP)
    return spheres.Space(
        centre, weights, resolution, STEP**2 / FEATURES, WITHIN, float(FEATURES), 0.1, 10.0, 0
    )


def row_of(x, clock=1):
    row = spheres.Row(x, blank_codes(1, FEATURES)[0], clock)
    encode(x, space(x).resolution, row.code)
    return row


def remembering(x, cluster_id):
    memory, entries = Memory.empty(x), np.zeros(len(x), SLOT)
    entries["clock"], entries["cluster_id"] = np.arange(len(x)) + 1, cluster_id
    memory.add(x, entries, *np.full((2, len(x)), None))
    return memory


@pytest.mark.parametrize("count", [1, 2, 30])
def test_a_sphere_predicts_as_the_joint_gaussian_of_its_rows_does(count):
    rng = np.random.default_rng(count)
    centre, x = rng.normal(size=FEATURES), rng.normal(size=(count + 1, FEATURES))
    group = Groups.blank(1, x)
    group.means[0], sphere = centre, spheres.of(group.means, group.table, np.zeros(1, np.int64))
    for row in x[:-1]:
        learn(row_of(row), sphere, 0, space(centre), 0)

    def log_density(rows):
        covariance = 1 - WITHIN + WITHIN * np.eye(len(rows))
        return multivariate_normal(cov=covariance).logpdf((rows - centre).T).sum()

    wanted = log_density(x) - log_density(x[:-1]) - log_density(x[-1:])
    assert spheres.log_odds(x[-1], sphere, 0, space(centre)) == pytest.approx(wanted)


@pytest.mark.parametrize(
    "spread", [0.3, 1, 100], ids=["overlapping", "apart", "so far that codes wrap around"]
)
def test_codes_never_rule_out_the_best_sphere(spread):
    rng, group = np.random.default_rng(0), Groups.blank(40, np.zeros((0, FEATURES)))
    group.means[:], table = spread * rng.normal(size=group.means.shape), group.table
    table["mean_rows"], table["recent"], table["last_seen"] = rng.integers(1, [[30], [20], [900]], (3, 40))
    table["active_until"][::2], rivals = 1000, spheres.of(group.means, table, np.arange(40))
    given = 1e-3, space(np.zeros(FEATURES)), ARRIVAL
    rivals.codes[:] = [row_of(mean).code for mean in group.means]
    for x in group.means.repeat(5, 0) + WITHIN**0.5 * rng.normal(size=(200, FEATURES)):
        row = row_of(x, 900)
        scores = [spheres.score(row, rivals, k, *given) for k in range(0, 40, 2)]
        best, score = compete(row, rivals, given[0], -np.inf, *given[1:])
        assert (best, score) == (2 * np.argmax(scores), pytest.approx(max(scores)))


@pytest.mark.parametrize(("hits", "misses", "chance"), [(2, 0, 0.001), (5, 40, 0.02), (300, 3, 0.99)])
def test_the_binomial_tail(hits, misses, chance):
    wanted = -binom.logsf(hits - 1, hits + misses, chance)
    assert candidates.binomial_surprise(hits, misses, chance) == pytest.approx(wanted)


def naive_neighbours(x):
    """Of the last row among the others, by a full sort."""
    x = np.rint(x / STEP) * STEP
    distances = np.square(x[-2::-1] - x[-1]).mean(1)
    ages = np.flatnonzero(distances > ARRIVAL.near_copy * WITHIN)[: ARRIVAL.compared_rows]
    ranks, best = distances[ages].argsort(kind="stable"), ([], 0.0)
    for count in range(ARRIVAL.min_neighbours, len(ranks)):
        depth = ranks[:count].max() + 1
        if (
            depth <= ARRIVAL.newest_rows
            and (odds := np.log(comb(len(ranks), count) / comb(depth, count))) > best[1]
        ):
            best = [len(x) - 1, *(len(x) - 2 - ages[ranks[:count]])], odds
    return best


def test_the_search_that_stops_early_finds_the_neighbours_of_a_full_sort():
    rng, hits = np.random.default_rng(0), 0
    for _ in range(100):
        x = rng.normal(size=(rng.integers(40, 1200), FEATURES))
        cluster_id = np.r_[rng.integers(2, size=len(x) - 1), 0]
        x[-30:] += 3 * (rng.random((30, 1)) < rng.random())
        memory, own = remembering(x, cluster_id), np.flatnonzero(cluster_id == 0)
        where, search = space(x[0]), Scratch.of(FEATURES, 2, ARRIVAL).search
        links, coded = memory.links(np.arange(2), len(x)), memory.codes(where.resolution)
        remembered = neighbours.Remembered(memory.x, memory.slots, *links, *coded)
        remembered.codes[len(x) - 1] = row_of(x[-1]).code
        size, surprise = newer_neighbours(len(x) - 1, 0, remembered, where, ARRIVAL, search)
        wanted, odds = naive_neighbours(x[own])
        assert surprise == pytest.approx(odds, abs=1e-9)
        assert odds < 1e-9 or search.group[:size].tolist() == own[wanted].tolist()
        hits += odds > 10
    assert 10 < hits < 90


def test_the_gap_is_the_mean_product_of_two_different_rows_deviations():
    x, mean = np.random.default_rng(0).normal(size=(5, FEATURES)), np.ones(FEATURES)
    products = (x - mean) @ (x - mean).T / FEATURES
    gap = neighbours.group_gap(np.arange(5), x, mean, space(mean).weights)
    assert gap == pytest.approx(products[~np.eye(5, dtype=bool)].mean())
