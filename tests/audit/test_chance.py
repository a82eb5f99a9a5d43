"""The verdict on tables whose truth is known: it sees real gaps, and takes no luck for one."""

import json

import numpy as np
import pandas as pd
import pytest

from benchmarks import bench_verdict
from reranker import write_table
from reranker.audit import compare
from tests.audit.data import biased, fair, lists, planted


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def verdict(table, **options):
    return compare(table, **options).verdicts["ranking"]


def figures(table, **options):
    return json.loads(compare(table, **options).to_json())


def hires(*jobs):
    """Each job is (women, women hired, men, men hired). Ranks say nothing."""
    rows = [
        (f"job {job}", group, int(number < hired))
        for job, counts in enumerate(jobs)
        for group, size, hired in (("women", *counts[:2]), ("men", *counts[2:]))
        for number in range(size)
    ]
    table = pd.DataFrame(rows, columns=["qid", "group", "hired"])
    return table.assign(docno=table.index, score=1.0)


def test_opposite_gaps_do_not_cancel_and_their_searches_are_named():
    table = lists(*["M" * 10 + "MW" * 15 + "W" * 10, "W" * 10 + "MW" * 15 + "M" * 10] * 100)
    finding = figures(table)["finding"]
    assert finding["verdict"] == "gap"
    women = next(gap for gap in finding["gaps"] if gap["group"] == "W")
    assert [int(qid[1:]) % 2 for qid in women["queries"]] == [0, 0, 0]
    assert finding["gaps"][0]["queries"][0] in finding["headline"]


def test_a_gap_in_order_alone_fails_the_gate(audit, tmp_path):
    write_table(lists(*["M" * 5 + "W" * 5 + "MW" * 20] * 30), tmp_path / "table.csv")
    done = audit("table.csv", "--fail-under", 0.8)
    assert (done.figures["overall"]["impact_ratio"], done.code) == (1, 3)


def test_a_gap_at_rank_1_alone_is_a_gap(rng):
    (gap,) = verdict(planted(rng, 1000, 0.03, depth=1, share=0.1)).gaps[:1]
    assert (gap.measure, gap.group) == ("rank_1", "women")


def test_a_page_2_that_was_emptied_to_even_page_1_is_a_gap():
    table = lists(*[page + "M" * 10 + "MWW" * 10 for page in ("MW" * 5, "WM" * 5)] * 20)
    assert [gap.measure for gap in verdict(table).gaps] == ["page_2"]


@pytest.mark.parametrize(
    "case",
    ["3 attributes, 200 queries", "300 documents in 500 queries", "50 queries in 500 searches"],
)
def test_fair_data_is_seldom_called_a_gap(rng, case):
    verdicts = [verdict(bench_verdict.FAIR[case](rng)).verdict for _ in range(20)]
    assert verdicts.count("gap") <= 1


def test_two_fair_groups_pass(rng):
    assert [verdict(fair(rng, 300)).verdict for _ in range(5)] == ["no_gap"] * 5


def test_sellers_that_scores_ignore_are_not_called_behind_or_priced(rng):
    audit = compare(fair(rng, 1500, np.ones(200), documents=3000))
    spread = audit.spread("group")
    assert (audit.finding.verdict != "gap", audit.cost_estimate) == (True, None)
    assert spread.short == pytest.approx(spread.short_by_chance, rel=0.25)


def test_those_who_are_short_are_named_worst_first(rng):
    table = fair(rng, 2000, np.ones(250))
    table["score"] -= (3 - table["group"].str[1:].astype(int) / 7).where(lambda x: x > 0.9, 0)
    audit = compare(table)
    short = audit.short("group")
    assert set(short.index[:15]) == {f"g{number}" for number in range(15)}
    assert (short["received"] / short["due"]).is_monotonic_increasing
    assert audit.spread("group").judged == 250
    assert f"worst first: “{short.index[0]}”, “{short.index[1]}”" in " ".join(audit.finding.details)


def test_too_little_data_is_undefined_and_the_amount_that_it_asks_for_settles_it(rng):
    assert verdict(lists("MW" * 10)).verdict == "undefined"
    assert verdict(hires((20, 1, 20, 2)), outcome="hired").verdict == "undefined"
    assert "no_gap" not in [verdict(planted(rng, 15, 0.74)).verdict for _ in range(20)]
    audit = compare(fair(rng, 15))
    needed = audit.verdicts["ranking"].queries_needed
    assert f"About {needed:,.0f} different queries" in " ".join(audit.finding.details)
    assert [verdict(fair(rng, int(needed))).verdict for _ in range(10)].count("no_gap") >= 7


@pytest.mark.parametrize("depth", [12, 20])
def test_a_cut_export_does_not_pass_and_shares_give_the_true_ratio(rng, depth):
    table = planted(rng, 1000, 0.54, depth=20, size=100).query(f"rank < {depth}")
    assert verdict(table).verdict == "undefined"
    found = figures(table, shares={"women": 0.5})
    assert found["finding"]["verdict"] == "gap"
    assert found["overall"]["impact_ratio"] == pytest.approx(0.54, abs=0.04)


def test_decisions_are_compared_job_by_job():
    found = figures(hires((400, 80, 100, 40), (100, 2, 400, 24)), outcome="hired")
    assert found["outcome"]["impact_ratio"] > 0.75
    # Mantel and Haenszel's risk ratio.
    expected = (80 * 100 + 2 * 400) / (40 * 400 + 24 * 100)
    assert found["outcome"]["within_query_ratio"] == pytest.approx(expected)
    assert found["finding"]["verdict"] == "gap"


def test_undecided_rows_that_could_hide_a_gap_rule_out_a_pass():
    table = hires(*[(25, 1, 25, 4)] * 60)
    table["hired"] = table["hired"].map({1: "yes", 0: ""})
    assert figures(table, outcome="hired")["outcome"]["impact_ratio"] == 0.25
    table.loc[1, "hired"] = "no"
    assert "undecided" in " ".join(compare(table, outcome="hired").failures())


def test_the_worst_finding_leads(rng):
    table = planted(rng, 100, 0.7)
    table["hired"] = rng.random(len(table)) < table["group"].map({"women": 0.007, "men": 0.13})
    assert "to have the outcome “hired”" in compare(table, outcome="hired").finding.headline


def test_a_new_qid_for_each_repeat_of_a_query_narrows_nothing(rng):
    table = fair(rng, 30, repeats=25)
    renamed = table.assign(query=table["qid"], qid=table["search_id"]).drop(columns="search_id")
    one, other = (compare(rows).figures() for rows in (table, renamed))
    assert other["exposure_ratio_low"] == pytest.approx(one["exposure_ratio_low"])


def test_a_small_lucky_group_is_not_the_reference_unless_it_is_named(rng):
    table = fair(rng, 300)
    table.loc[table.nlargest(560, "score").index[::10], "group"] = "other"
    assert {check.reference for check in verdict(table).checks} <= {"g0", "g1", None}
    assert verdict(table).verdict == "no_gap"
    assert verdict(table, reference="Other").gaps[0].reference == "other"


def test_each_segment_gets_a_verdict(audit, tmp_path, rng):
    table = planted(rng, 1200, [1.25, 1, 1, 0.6])
    write_table(table.assign(land=np.where(table["qid"] % 4 == 3, "DE", "FR")), tmp_path / "t.csv")
    finding = audit("t.csv", "--by", "land").figures["finding"]
    assert {name: one["verdict"] for name, one in finding["by"].items()} == {
        "DE": "gap",
        "FR": "no_gap",
    }
    assert finding["headline"].startswith("Where “land” is “DE”, “women” results")


def test_probabilities_give_the_ratio_that_a_threshold_hides(audit, tmp_path, rng):
    table = planted(rng, 2000, 0.67)
    signal = rng.normal(size=len(table)) + np.where(table["group"] == "women", 0.7, -0.7)
    table["p"] = 1 / (1 + np.exp(-1.4 * signal))
    assert compare(table.assign(group=table["p"] > 0.5)).figures()["impact_ratio"] > 0.78
    write_table(table.drop(columns="group"), tmp_path / "table.csv")
    found = audit("table.csv", "--probability", "women=p").figures
    women = found["groups"]["women"]
    assert women["impact_ratio_low"] < 0.67 < women["impact_ratio_high"] < 0.8
    assert found["finding"]["verdict"] == "gap"


def test_the_selection_form_counts_as_new_york_citys_rule_says(rng):
    table = biased(queries=50, size=50).rename(columns={"group": "group.sex"})
    table["group.race"] = rng.choice(["a", "b", "rare", None], len(table), p=[0.5, 0.39, 0.01, 0.1])
    table["top"] = table.groupby("qid")["score"].rank(ascending=False) <= 10
    table["high"] = table["score"] > table["score"].median()
    forms = figures(table)["selection"]
    assert list(forms) == ["sex", "race", "sex & race"]
    assert forms["sex & race"]["unknown"] == table["group.race"].isna().sum()
    rates = table.groupby("group.race")[["top", "high"]].mean()
    for race, row in forms["race"]["categories"].items():
        assert [row["selection_rate"], row["scoring_rate"]] == pytest.approx(list(rates.loc[race]))
        expected = rates["top"][race] / rates["top"][["a", "b"]].max()
        assert row["impact_ratio"] == (None if race == "rare" else pytest.approx(expected))


def test_intersections_are_due_what_the_stated_shares_imply(rng):
    table = fair(rng, 400, {"group.sex": [1, 1], "group.age": [1, 1]})
    table["group.sex"] = table["group.sex"].map({"g0": "f", "g1": "m"})
    # The export lacks most of the women who did not reach page 2.
    is_low = table.groupby("qid")["score"].rank(ascending=False) > 20
    table = table[~is_low | (table["group.sex"] == "m")]
    assert verdict(table).verdict == "gap"
    found = compare(table, shares={"f": 0.5, "g0": 0.5}).groups()
    assert found["within_query_ratio"].min() > 0.85


def test_many_groups_do_not_pass_while_many_results_have_none(rng):
    table = fair(rng, 2000, np.ones(60))
    table["group"] = table["group"].mask(table.index % 5 == 0)
    assert "--ignore-unknown" in compare(table).failures()[0]
    assert compare(table, ignore_unknown=True).failures() == []
