"""`max_per_page`, under every policy and in both scopes."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reranker import EvenrankError, ExposureLedger, FairExposure
from reranker.core.policy import PolicyDescription
from reranker.fairness import make_policy
from reranker.ledger import replay
from reranker.pipeline import build_policy

PAGE, MOST = 4, 2
documents = st.tuples(
    st.sampled_from([0.1, 0.5, 0.51, 0.6, 1]),
    st.sampled_from(["a", "a", "a", "b", "b", "c", None]),
    st.sampled_from([False] * 7 + [True]),
    st.integers(0, 1),
)
POLICIES = [
    {},
    {"constraint": "none"},
    {"constraint": "demographic_parity"},
    {"constraint": "fa_ir", "protected": ["b"]},
    {"scope": "traffic"},
    {"scope": "traffic", "due": "best_hit", "max_cost": 0.05},
    {"scope": "traffic", "constraint": "disparate_treatment", "attention": [1, 1, 0.5, 0.5]},
]


@settings(max_examples=150)
@given(st.lists(documents, min_size=1, max_size=15), st.sampled_from(POLICIES))
def test_no_group_fills_a_page_while_its_tier_has_others(rows, terms):
    utilities, groups, pins, tiers = map(list, zip(*rows, strict=True))
    pinned = np.flatnonzero(pins).tolist()
    policy = build_policy(PolicyDescription(depth=PAGE, max_per_page=MOST, **terms))
    for seed in range(6):
        plan = policy.solve(utilities, groups, pinned=pinned, tiers=tiers)
        order = plan.draw(seed)[0].tolist()
        free = [at for at in order if at not in pinned]
        assert sorted(order) == list(range(len(rows)))
        assert all(order[at] == at for at in pinned)
        assert [tiers[at] for at in free] == sorted(tiers[at] for at in free)
        for top in range(0, len(order), PAGE):
            page = order[top : top + PAGE]
            counts = Counter(groups[at] for at in page if groups[at])
            with_room = {
                tiers[at] for at in order[top + PAGE :] if at in free and counts[groups[at]] < MOST
            }
            for group in [group for group, count in counts.items() if count > MOST]:
                movable = [at for at in page if groups[at] == group and at in free]
                assert not movable or tiers[movable[-1]] not in with_room
        if "scope" in terms:
            limits = {"pinned": pinned, "tiers": tiers, "groups": groups, "max_per_page": MOST}
            assert replay(utilities, plan.prices, PAGE, **limits).tolist() == order


def test_a_logged_page_limit_replays_without_a_constraint():
    logged = PolicyDescription(constraint="none", depth=2, max_per_page=1).options
    assert make_policy(**logged).solve([3, 2, 1], list("aab")).draw(0)[0].tolist() == [0, 2, 1]


def test_a_page_keeps_its_order_and_what_does_not_fit_opens_the_next():
    order = ExposureLedger(depth=3, max_per_page=2, tolerance=1).rank(
        range(9, 1, -1), list("aaaabaca")
    )
    assert order.tolist() == [0, 1, 4, 2, 3, 6, 5, 7]


def test_a_plan_that_the_limit_changes_is_not_called_fair():
    utilities, groups = np.linspace(2, 1, 20), ["a"] * 15 + ["b"] * 5
    limited = FairExposure(max_per_page=6).solve(utilities, groups)
    assert (limited.status, limited.reason) == ("closest", "max_per_page")
    assert limited.at(0.5)[2:4] == ("closest", "max_per_page")
    assert FairExposure(max_per_page=8).solve(utilities, groups).status == "fair"
    with pytest.raises(EvenrankError, match="max_per_page must be a whole number"):
        FairExposure(max_per_page=0)
