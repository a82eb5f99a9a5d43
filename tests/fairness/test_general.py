import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from reranker import EvenrankError, FairExposure
from reranker.fairness import Constraint, decompose, solve_general
from tests.fairness.oracle import assert_consistent, log_attention

UTILITIES = np.array([0.82, 0.81, 0.80, 0.79, 0.78, 0.77])
FIRST, LAST = np.eye(6)[[0, 5]]


@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(1, 20), st.sampled_from([16, 9, 3]))
def test_decomposition_rebuilds_the_matrix(seed, n, terms, digits):
    rng = np.random.default_rng(seed)
    matrix = sum(w * np.eye(n)[rng.permutation(n)] for w in rng.dirichlet(np.ones(terms)))
    plan = decompose(matrix.round(digits))
    assert_consistent(plan, log_attention(n, 10))
    assert_allclose(plan.matrix(), matrix, atol=max(n * 10.0**-digits, 1e-12))
    assert len(plan.weights) <= (n - 1) ** 2 + 1


@pytest.mark.parametrize("error", [1e-9, -1e-9])
def test_decomposition_ends_when_a_cell_is_off(error):
    plan = decompose([[0.5 + error, 0.5], [0.5, 0.5]])
    assert plan.weights.sum() == pytest.approx(1, abs=1e-15)
    assert_allclose(plan.matrix(), 0.5, atol=1e-8)


@pytest.mark.parametrize(
    "matrix", [[[1, 0], [1, 0]], [[2, -1], [-1, 2]], [[np.nan]], [[1, 0]], [[1], [0, 1]]]
)
def test_decomposition_refuses_other_matrices(matrix):
    with pytest.raises(EvenrankError, match="matrix must"):
        decompose(matrix)


@pytest.mark.parametrize("depth", [None, 5])
def test_parity_in_general_form_equals_the_built_in(depth):
    utilities = np.random.default_rng(0).random(20)
    low = utilities < 0.4
    parity = Constraint(low / low.sum() - ~low / (~low).sum())
    plan = solve_general(utilities, [parity], depth=depth)
    assert_consistent(plan, log_attention(20, depth))
    assert_allclose(
        plan.exposure,
        FairExposure("demographic_parity", depth=depth).solve(utilities, low).exposure,
        atol=1e-8,
    )
    assert (np.diff(utilities[plan.rankings[:, depth or 20 :]]) < 0).all()


def test_inequalities_with_their_own_rank_weights():
    in_top_three = Constraint(LAST, [1, 1, 1], 0.5, ">=")
    rarely_first = Constraint(FIRST, [1], 0.25, "<=")
    plan = solve_general(UTILITIES, [in_top_three, rarely_first], depth=2)
    assert plan.status == "fair"
    assert_allclose([plan.matrix()[5, 2], plan.matrix()[0, 0]], [0.5, 0.25])
    assert solve_general(UTILITIES, [Constraint(LAST, [1], 0.5, "<=")]).status == "already_fair"


def test_contradictory_constraints_give_the_closest_plan():
    plan = solve_general(UTILITIES, [Constraint(f, [1], 0.8, ">=") for f in (FIRST, LAST)])
    assert (plan.status, plan.shortfall) == ("closest", pytest.approx(0.6))
    assert_allclose(plan.matrix()[[0, 5], 0], [0.8, 0.2])


@pytest.mark.parametrize("constraint", [Constraint([1]), Constraint(LAST, sense="<"), (LAST,)])
def test_a_malformed_constraint_is_named(constraint):
    with pytest.raises(EvenrankError, match=r"constraints\[0\]"):
        solve_general(UTILITIES, [constraint])
