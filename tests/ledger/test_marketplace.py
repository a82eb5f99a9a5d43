"""What sellers would notice: copies, ties, new listings, and attempts to game the books."""

from collections import Counter

import numpy as np
import pytest

from reranker import ExposureLedger
from reranker.ledger import replay

ATTENTION = 1 / np.log2(np.arange(2, 12))
WITH_SCORES = {"tolerance": 0.5, "max_cost": 0.02, "due": "best_hit"}
FALLING = np.linspace(1, 0.8, 100)
SELLERS = [f"seller {at}" for at in range(100)]


def test_a_stated_share_is_due_whole_beside_sellers_who_go_by_their_best_hit():
    ledger = ExposureLedger(due="best_hit", shares={"own": 0.3})
    ledger.rank(FALLING[:20], ["own"] * 10 + ["copier"] * 9 + ["lone"])
    parts = ledger.balances()["due"] / ATTENTION.sum()
    assert parts.to_dict() == pytest.approx({"own": 0.3, "copier": 0.07, "lone": 0.07})


def test_a_hit_behind_ten_tied_ones_is_shown_where_it_is_affordable():
    ledger = ExposureLedger(max_cost=0.02, tolerance=0.5)
    plans = [ledger.solve([10] * 10 + [8], ["a"] * 10 + ["b"]) for _ in range(200)]
    due, received = ledger.balances().loc["b"]
    assert received / due == pytest.approx(0.5, abs=0.03)
    assert max(plan.cost_of_fairness for plan in plans) <= 0.02 * 10 * ATTENTION.sum()


def test_a_hit_that_no_rank_can_afford_does_not_block_the_others():
    ledger, utilities = ExposureLedger(max_cost=0.02, tolerance=0.5), [*np.linspace(10, 9, 10), 8]
    for _ in range(100):
        ledger.rank(utilities, ["a"] * 10 + ["far"], shares={"far": 0.9})
    for _ in range(200):
        ledger.rank([*utilities, 1], ["a"] * 10 + ["near", "far"])
    due, received = ledger.balances().loc["near"]
    assert received / due > 0.47


@pytest.mark.parametrize("bar", [{"tiers": [0] * 10 + [1]}, {}])
def test_pages_that_cannot_show_a_seller_do_not_lift_it_elsewhere(bar):
    ledger = ExposureLedger(**WITH_SCORES)
    for _ in range(300):
        ledger.rank([*FALLING[:10], 0.9 if bar else 0.1], [*SELLERS[:10], "seller 60"], **bar)
    shown = [60 in ledger.rank(FALLING, SELLERS)[:10] for _ in range(200)]
    assert not shown[0] and np.mean(shown) < 0.2


def test_ranks_of_equal_attention_go_by_utility():
    ledger = ExposureLedger(attention=[1] * 10)
    for _ in range(50):
        plan = ledger.solve(FALLING[:30], SELLERS[:30])
        assert plan.order[:10].tolist() == sorted(plan.order[:10])
        assert replay(FALLING[:30], plan.prices).tolist() == plan.order.tolist()
    assert ledger.balances()["received"].min() > 10


def pages_with_newcomers(ledger, searches, sellers=SELLERS, new=range(20, 29), ids=range(100)):
    return [ledger.solve(FALLING, sellers, ids=ids, new=new) for _ in range(searches)]


@pytest.mark.parametrize("sellers", [SELLERS, SELLERS[:20] + ["one"] * 9 + SELLERS[29:]])
def test_each_new_listing_gets_its_start_nearest_first_and_one_a_page(sellers):
    plans = pages_with_newcomers(ExposureLedger(tolerance=1, newcomers=5), 50, sellers)
    assert all(plan.order[:9].tolist() == list(range(9)) for plan in plans)
    assert [plan.order[9] for plan in plans] == [*np.repeat(range(20, 29), 5), *[9] * 5]


def test_a_start_comes_before_debts_and_both_stay_within_max_cost():
    ledger = ExposureLedger(**WITH_SCORES | {"max_cost": 0.005}, max_per_page=2, newcomers=3)
    plans = pages_with_newcomers(ledger, 200, new=[5, 30, 99])
    assert Counter(plan.newcomer for plan in plans) == {30: 3, None: 197}
    assert max(plan.cost_of_fairness for plan in plans) <= 0.005 * FALLING[:10] @ ATTENTION
    assert all(replay(FALLING, plan.prices).tolist() == plan.order.tolist() for plan in plans)


def test_a_seller_who_relists_waits_for_the_others():
    ledger, lifted = ExposureLedger(tolerance=1, newcomers=5), []
    for search in range(20):
        ids = [*range(10), f"relisted {search}", *range(11, 100)]
        lifted.append(ledger.solve(FALLING, SELLERS, ids=ids, new=[10, 40, 50, 60]).newcomer)
    assert Counter(lifted) == {10: 5, 40: 5, 50: 5, 60: 5}


def test_a_relister_waits_where_traffic_is_so_light_that_its_count_fades():
    ledger, lifted = ExposureLedger(tolerance=1, newcomers=100), Counter()
    for search in range(50):
        ids = [*range(10), f"relisted {search}", *range(11, 100)]
        lifted[ledger.solve(FALLING, SELLERS, ids=ids, new=[10, 60]).newcomer] += 1
        ledger.fade(0.7)
    assert lifted[60] > 4 * lifted[10]
