"""Logs in which a split gave visitors different policies."""

import numpy as np
import pytest
from msgspec.structs import replace

from reranker import FairExposure, Reranker
from reranker.audit import audit_log
from tests.audit.data import biased, changed, engines_page, impressions, write_events, write_log

TABLE = biased(queries=100, size=50)
PAGES = list(impressions(TABLE, repeats=8, constraint="proportional"))


def split(is_fair, share=0.5, pages=PAGES):
    """The pages, each in the arm that `is_fair` gives its number."""
    arms = {"assigned": True, "split": {"lift": share, "none": 1 - share}}
    return [
        changed(page, policy_name="lift", **arms)
        if is_fair(number)
        else engines_page(page, "control", policy_name="none", policy=page.evenrank.policy, **arms)
        for number, page in enumerate(pages)
    ]


def first_hits(records, action="click"):
    return [(action, one.query_id, one.query_response_hit_ids[0]) for one in records]


@pytest.fixture
def audited(tmp_path):
    def run(records, events=(), *what_ifs, **options):
        events = write_events(tmp_path / "events.jsonl", events) if events else ()
        return audit_log(write_log(tmp_path / "log", records), *what_ifs, events=events, **options)

    return run


def test_the_report_opens_with_the_arms_and_a_what_if_covers_every_search(audited):
    records = split(lambda number: number % 9 == 0, 0.1)
    audit = audited(records, (), {"all": Reranker(policy=FairExposure())})
    assert audit.finding.headline.startswith("The arm “lift” closed the gap")
    assert audit.finding.verdict == "gap"  # as most visitors still meet it
    assert audit.figures("all")["within_query_ratio"] == pytest.approx(1, abs=0.02)
    assert (audit.timeline["promised"] - audit.timeline["delivered"]).abs().mean() < 0.05


def test_an_a_a_test_of_returning_visitors_seldom_has_a_winner(audited):
    rng, winners = np.random.default_rng(0), 0
    pages = [changed(page, visitor=str(number % 40)) for number, page in enumerate(PAGES[:400])]
    records = split(lambda number: number % 2, pages=pages)
    for _ in range(20):
        is_keen = np.resize(rng.random(40), 400) > rng.random(400)
        events = first_hits(one for one, keen in zip(records, is_keen, strict=True) if keen)
        lift = audited(records, events).arms.loc["lift"]
        winners += not lift["clicks_change_low"] < 0 < lift["clicks_change_high"]
    assert winners <= 3  # one is expected


def test_clicks_count_on_any_page_but_not_under_a_visitors_own_sort(audited):
    records = split(lambda number: number % 2)
    later = [
        replace(changed(one, offset=10), query_response_hit_ids=one.evenrank.window.ids[-10:])
        for one in records[1::2]
    ]
    arm = {"assigned": True, "split": records[0].evenrank.split, "policy_name": "lift"}
    by_price = [replace(engines_page(one, **arm), query_id=f"p{one.query_id}") for one in PAGES]
    audit = audited([*records, *later, *by_price], first_hits([*records[::2], *later, *by_price]))
    assert audit.arms.loc["lift", ["searches", "clicks_change"]].tolist() == [400, 0]
    assert "do not match the split" not in audit.to_html()


def test_lopsided_arms_and_unmatched_events_are_pointed_out(audited):
    records = split(lambda number: number < 573)
    strays = [("click", f"stray {number}", "1") for number in range(400)]
    audit = audited(records, [*first_hits(records[::8]), *strays])
    details = " ".join(audit.finding.details)
    assert "Only 20% of the events matched" in details
    assert "“lift” has 573 and should have 50%" in details


def test_purchases_and_regrouped_sellers_are_compared_by_arm(audit, tmp_path):
    records = split(lambda number: number % 3, 2 / 3)
    write_log(tmp_path / "log.jsonl", records)
    bought = first_hits([*records[::6], *records[1::3], *records[2::3]], "Purchase")
    write_events(tmp_path / "events.jsonl", bought)
    (tmp_path / "tiers.csv").write_text("gender,size\nMen,large\nwomen,small\n")
    options = ["log.jsonl", "events.jsonl", "--groups-from", "tiers.csv", "--group", "size"]
    done = audit(*options, "--action", "purchase")
    none, lift = done.figures["arms"].values()
    assert (none["purchase"], lift["purchase_change"]) == (134, pytest.approx(1, abs=0.01))
    assert none["groups"]["small"]["exposure_ratio"] < 0.5
    assert lift["groups"]["small"]["exposure_ratio"] > 0.9
    assert "“purchase” events per search differ by +" in done.page
    assert "“click”" not in done.page
    assert "Did you mean 'purchase'" in audit(*options, "--action", "purchases").err
