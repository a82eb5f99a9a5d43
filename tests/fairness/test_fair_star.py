from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import binom

from reranker import FairStar
from reranker.fairness import failure_rate, make_policy, minimum_counts
from tests.fairness.oracle import log_attention


@pytest.mark.parametrize("p", [0.02, 0.1, 0.37, 0.5, 0.7, 0.95])
@pytest.mark.parametrize("alpha", [0.001, 0.1, 0.15])
def test_tables_are_binomial_quantiles(p, alpha):
    expected = binom.ppf(alpha, np.arange(1, 3001), p)
    assert_array_equal(minimum_counts(3000, p, alpha, adjust=False), expected)


@pytest.mark.parametrize(("k", "p"), [(10, 0.5), (40, 0.3), (100, 0.5), (200, 0.7)])
def test_the_adjusted_failure_rate_matches_simulation(k, p):
    counts = (np.random.default_rng(k).random((20_000, k)) < p).cumsum(axis=1)
    table = minimum_counts(k, p, 0.1)
    simulated = (counts < table).any(axis=1).mean()
    assert failure_rate(table, p) == pytest.approx(simulated, abs=0.007)
    assert failure_rate(table, p) <= 0.1 < failure_rate(minimum_counts(k, p, 0.1, False), p)

    # No table of quantiles is stricter and still passes.
    alpha = binom.cdf(table, np.arange(1, k + 1), p).min() * (1 + 1e-9)
    assert failure_rate(minimum_counts(k, p, alpha, False), p) > 0.1


def test_the_ranking_is_the_best_that_passes():
    utilities, protected = np.array([9, 8, 7, 6, 3, 2, 1]), np.arange(7) > 3
    table = minimum_counts(7, 0.6, 0.1, False)
    every = np.array(list(permutations(range(7))))
    passing = every[(protected[every].cumsum(axis=1) >= table).all(axis=1)]
    plan = FairStar([True], 0.6, adjust=False).solve(utilities, protected)
    assert plan.status == "fair"
    assert_array_equal(plan.rankings, [passing[(utilities[passing] @ log_attention(7)).argmax()]])


def test_statuses():
    utilities, policy = (
        np.arange(10)[::-1],
        make_policy("fa_ir", protected=["f"], shares={"f": 0.7}),
    )
    assert policy.solve(utilities, list("fmfffmffff")).status == "already_fair"
    assert policy.solve(utilities, ["f"] * 10).status == "single_group"
    absent = policy.solve(utilities, ["m"] * 10)
    assert (absent.status, absent.missing_groups, absent.shortfall) == ("closest", ("f",), 1)
    short = policy.solve(utilities, list("mmmmmmmmmf"))
    assert short.status == "closest"
    assert short.shortfall == pytest.approx(1 - 1 / minimum_counts(10, 0.7)[-1])


def test_the_default_share_is_the_windows():
    utilities, groups = np.arange(40)[::-1], ["m"] * 16 + ["f", "x"] * 12
    plan = FairStar(["f", "x"], depth=None).solve(utilities, groups)
    assert_array_equal(np.cumsum(plan.rankings[0] >= 16)[:20], minimum_counts(40, 0.6)[:20])
