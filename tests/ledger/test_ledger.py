"""`ExposureLedger`, judged by exposure that the tests count for themselves."""

import copy
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from indexer.errors import EvenrankError
from reranker.ledger import ExposureLedger, replay

ATTENTION = 1 / np.log2(np.arange(2, 12))


def searches(count, seed=0, n=30, names=("a", "b")):
    """The first group scores higher."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        groups = rng.choice(names, n)
        yield rng.beta(1, 3, n) * np.where(groups == names[0], 1, 0.7), groups


def exposure_of(order):
    exposure = np.zeros(len(order))
    exposure[order[:10]] = ATTENTION[: len(order)]
    return exposure


def received_over_due(ledger, traffic):
    due, received = Counter(), Counter()
    for utilities, groups in traffic:
        got = exposure_of(ledger.rank(utilities, groups))
        got *= utilities if ledger.constraint == "disparate_impact" else 1
        claims = np.ones(len(got)) if ledger.constraint == "demographic_parity" else utilities
        for group in set(groups):
            received[group] += got[groups == group].sum()
            due[group] += got.sum() * claims[groups == group].sum() / claims.sum()
    books = ledger.balances()
    assert books["due"].to_dict() == pytest.approx(due)
    assert books["received"].to_dict() == pytest.approx(received)
    return {group: received[group] / due[group] for group in due}


@pytest.mark.parametrize(
    "constraint", ["demographic_parity", "disparate_treatment", "disparate_impact"]
)
def test_each_group_receives_its_due(constraint):
    unfair = received_over_due(ExposureLedger(constraint, tolerance=1), searches(300))
    assert unfair["b"] < 0.9
    fair = received_over_due(ExposureLedger(constraint), searches(2000))
    assert fair == pytest.approx({"a": 1, "b": 1}, abs=0.02)


def test_the_cost_is_close_to_the_best_in_hindsight():
    """HiGHS finds the most useful way to give each group what the ledger gave it."""
    queries, n, attention = list(searches(12, n=6)), 6, ATTENTION[:3]
    scaled = [u / (np.sort(u)[::-1][:3] @ attention) for u, _ in queries]
    ledger = ExposureLedger(depth=3)
    served = [
        u[ledger.rank(*query)[:3]] @ attention
        for _ in range(200)
        for u, query in zip(scaled, queries, strict=True)
    ]
    due, received = ledger.balances().loc["b"] / 200
    gains = np.concatenate([np.outer(u, attention).ravel() for u in scaled])
    of_b = np.concatenate([np.outer(g == "b", attention).ravel() for _, g in queries])
    each_rank = np.kron(np.eye(12), np.kron(np.ones(n), np.eye(3)))
    each_document = np.kron(np.eye(12 * n), np.ones(3))
    equal = np.vstack([each_rank, of_b]), [*[1] * 36, received]
    best = -linprog(-gains, each_document, np.ones(12 * n), *equal).fun / 12
    assert received / due > 0.98 and best < 0.96
    assert np.mean(served) == pytest.approx(best, abs=0.001)


def test_a_tolerance_and_protection_only_raise():
    assert received_over_due(ExposureLedger(tolerance=0.2), searches(1000))["b"] == pytest.approx(
        0.8, abs=0.02
    )
    assert received_over_due(ExposureLedger(protected=["B"]), searches(1000))["b"] > 0.97
    ahead = ExposureLedger(protected=["a"])
    statuses = Counter(ahead.solve(*search).status for search in searches(200))
    assert statuses["already_fair"] > 195


def test_shares_are_met_whether_fixed_or_given_with_each_search():
    fixed, each = ExposureLedger(shares={"b": 0.7}), ExposureLedger()
    for utilities, groups in searches(1000):
        assert (fixed.rank(utilities, groups) == each.rank(utilities, groups, {"b": 0.7})).all()
    received = fixed.balances()["received"]
    assert received["b"] / received.sum() == pytest.approx(0.7, abs=0.02)
    plan = fixed.solve([3, 2, 1], ["a"] * 3)
    assert (plan.status, plan.missing_groups) == ("closest", ("b",))


def test_several_attributes_are_met_at_once_and_a_partly_unknown_document_is_not_slack():
    ledger, rng, served, when_sorted = ExposureLedger(), np.random.default_rng(1), 0, 0
    for utilities, gender in searches(2000):
        age = rng.choice(np.array(["old", "young", None]), len(gender))
        utilities = utilities * np.where(age == "old", 0.6, 1)
        unknown = np.equal(age, None)
        served += exposure_of(ledger.rank(utilities, {"gender": gender, "age": age})) @ unknown
        when_sorted += exposure_of(np.argsort(-utilities)) @ unknown
    books = ledger.balances()
    assert len(books) == 4 and books.loc[("age", "old"), "due"] > 2000
    assert (books["received"] / books["due"]).between(0.975, 1.025).all()
    assert served / when_sorted == pytest.approx(1, abs=0.01)


def test_spellings_lists_and_intersections_name_their_accounts():
    ledger = ExposureLedger(depth=2)
    ledger.rank([4, 3, 2, 1, 0], ["Ann", " ANN", ["Bo", "ann"], float("nan"), 7])
    assert ledger.balances()["due"].to_dict() == pytest.approx(
        {"Ann": ATTENTION[:2].sum() * 0.6, "Bo": ATTENTION[:2].sum() * 0.2, 7: 0.3262}, abs=1e-4
    )
    both = ExposureLedger(intersect=True)
    both.rank([3, 2, 1], {"gender": ["F", "m", "F"], "age": ["old", "old", None]})
    assert set(both.balances().index) == {"F & old", "m & old"}


def test_individual_gives_each_document_exposure_by_its_utility():
    ledger, utilities = ExposureLedger("individual", depth=2), np.array([0.9, 0.8, 0.7, 0.6])
    for _ in range(1000):
        ledger.rank(utilities, ids=["x", "X", "y|z", "w"])
    received = ledger.balances()["received"][["x", "X", "y|z", "w"]]
    assert received.to_numpy() / received.sum() == pytest.approx(utilities / 3, rel=0.04)
    with pytest.raises(EvenrankError, match="ids="):
        ledger.rank(utilities)


def test_tied_documents_give_mixed_pages():
    ledger, groups = ExposureLedger(), np.repeat(["a", "b"], 20)
    pages = [groups[ledger.rank(np.ones(40), groups)[:10]] for _ in range(30)]
    assert all(3 <= (page == "a").sum() <= 7 for page in pages[3:])


def test_max_cost_keeps_a_dominant_match_on_top_and_says_so():
    utilities, groups = [1.0, 0.1, 0.09, 0.08], ["a", "b", "b", "b"]
    free, bounded = ExposureLedger(depth=2), ExposureLedger(depth=2, max_cost=0.05)
    assert {free.rank(utilities, groups)[0] for _ in range(100)} == {0, 1}
    plans = [bounded.solve(utilities, groups) for _ in range(100)]
    assert {plan.order[0] for plan in plans} == {0}
    assert (plans[-1].status, plans[-1].reason) == ("closest", "max_cost")


def test_a_debt_that_cannot_be_paid_is_not_called_fair():
    ledger = ExposureLedger(depth=2)
    for _ in range(50):
        plan = ledger.solve([4, 3, 2, 1], ["a", "a", "b", "b"], tiers=[0, 0, 1, 1])
    assert (plan.status, plan.reason, plan.shortfall) == ("closest", "behind", 1)


def test_debts_fade_and_old_accounts_close(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("reranker.ledger.memory.time.time", lambda: now[0])
    ledger = ExposureLedger(half_life_days=2)
    ledger.fade(1)
    ledger.rank(np.arange(8), list("abcdefgh"))
    before = ledger.balances()
    now[0] += 2 * 86_400
    ledger.rank([], [])
    assert ledger.balances().to_numpy() == pytest.approx(before.to_numpy() / 2)
    ledger.fade(60)
    assert ledger.rank([1, 2], ["a", "new"]).tolist() == [1, 0]
    twin = copy.deepcopy(ledger)
    twin.rank([1, 2], ["A", "new"])
    assert sorted(twin.balances().index) == ["a", "new"]


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"constraint": "fa_ir"}, {}, "no traffic scope"),
        ({"max_cost": 2}, {}, "max_cost"),
        ({"half_life_days": 0}, {}, "half_life_days"),
        ({"constraint": "disparate_treatment"}, {"utilities": [-1, 1]}, "negative"),
        ({"constraint": "disparate_treatment"}, {"shares": {"a": 0.5}}, "Leave out shares"),
        ({}, {"utilities": [np.nan, 1]}, "finite"),
        ({}, {"groups": ["a", list(range(257))]}, "more than 256 groups"),
        ({}, {"pinned": [2]}, "pinned"),
        ({}, {"groups": ["a"]}, "2 utilities but 1 groups"),
    ],
)
def test_bad_input_is_refused(options, arguments, message):
    with pytest.raises(EvenrankError, match=message):
        ExposureLedger(**options).rank(**{"utilities": [2, 1], "groups": ["a", "b"], **arguments})


documents = st.tuples(
    st.sampled_from([0, 0.1, 0.5, 0.51, 1, 30, 1e38]),
    st.sampled_from(["a", "b", "c", None, ("a", "c")]),
    st.booleans(),
    st.integers(0, 1),
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.lists(documents, min_size=1, max_size=12), min_size=1, max_size=4),
    st.sampled_from(["demographic_parity", "disparate_treatment", "disparate_impact"]),
    st.sampled_from([None, 0, 0.05]),
)
def test_every_order_keeps_its_promises_and_can_be_replayed(windows, constraint, max_cost):
    ledger = ExposureLedger(constraint, depth=4, max_cost=max_cost)
    for window in windows * 5:
        utilities, groups, pins, tiers = map(list, zip(*window, strict=True))
        pinned = [at for at, pin in enumerate(pins) if pin and at % 2]
        plan = ledger.solve(utilities, groups, pinned=pinned, tiers=tiers)
        order = plan.order.tolist()
        free = [at for at in range(len(window)) if at not in pinned]
        by_utility = dict(
            zip(free, sorted(free, key=lambda at: (tiers[at], -utilities[at])), strict=True)
        )
        assert sorted(order) == list(range(len(window)))
        assert all(order[at] == at for at in pinned)
        assert all(tiers[order[rank]] == tiers[at] for rank, at in by_utility.items())
        assert all(order[rank] == at for rank, at in by_utility.items() if groups[at] is None)
        if max_cost is not None:
            seen = [rank for rank in free if rank < 4]
            best = sum(ATTENTION[rank] * utilities[by_utility[rank]] for rank in seen)
            served = sum(ATTENTION[rank] * utilities[order[rank]] for rank in seen)
            assert served >= (1 - max_cost - 1e-12) * best
        assert replay(utilities, plan.prices, 4, pinned=pinned, tiers=tiers).tolist() == order


def test_balances_fade_while_no_search_comes(monkeypatch):
    ledger = ExposureLedger(depth=1, half_life_days=1)
    ledger.rank([2, 1], ["a", "b"])
    tomorrow = time.time() + 86_400
    monkeypatch.setattr("reranker.ledger.memory.time", SimpleNamespace(time=lambda: tomorrow))
    assert ledger.balances().loc["a"].tolist() == pytest.approx([0.25, 0.5], rel=1e-3)
