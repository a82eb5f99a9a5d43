"""Fairness measures against the paper, worked values and direct computation."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import entropy

from reranker import EvenrankError, FairExposure, Reranker
from reranker.audit import compare
from tests.audit.data import biased, lists

LOG = 1 / np.log2(np.arange(2, 200))


def selections(**groups):
    """One query with (selected, total) for each group, and the k that selects them."""
    top = "".join(name * chosen for name, (chosen, _) in groups.items())
    rest = "".join(name * (total - chosen) for name, (chosen, total) in groups.items())
    return compare(lists(top + rest), k=len(top))


def test_the_job_seeker_example_of_singh_and_joachims():
    utilities = [0.82, 0.81, 0.80, 0.79, 0.78, 0.77]
    attention = list(1 / np.log(np.arange(2, 8)))
    stages = {
        name: Reranker(policy=FairExposure(name, depth=None, attention=attention))
        for name in ("demographic_parity", "disparate_treatment", "disparate_impact")
    }
    table = lists("MMMFFF").assign(score=utilities, label=utilities)
    overall = compare(table, None, stages, k=None, attention=attention).overall
    # The paper divides the other way round.
    assert 1 / overall.loc["retrieval", "disparate_treatment_ratio"] == pytest.approx(1.7483, 1e-4)
    assert 1 / overall.loc["retrieval", "disparate_impact_ratio"] == pytest.approx(1.8193, 1e-4)
    assert overall.loc["demographic_parity", "exposure_ratio"] == pytest.approx(1)
    assert overall.loc["disparate_treatment", "disparate_treatment_ratio"] == pytest.approx(1)
    assert overall.loc["disparate_impact", "disparate_impact_ratio"] == pytest.approx(1)
    assert_allclose(3.8193 - overall["cost_of_fairness"][1:], [3.8031, 3.8044, 3.8031], atol=1e-4)


@pytest.mark.parametrize(("chosen", "ratio", "flagged"), [(21, 0.7, True), (24, 0.8, False)])
def test_the_four_fifths_rule(chosen, ratio, flagged):
    audit = selections(A=(48, 80), B=(chosen, 50))
    groups = json.loads(audit.to_json())["groups"]
    assert (groups["A"]["selection_rate"], groups["A"]["impact_ratio"]) == (0.6, 1)
    assert (groups["B"]["impact_ratio"], groups["B"]["flagged"]) == (ratio, flagged)


def test_a_ratio_just_under_the_line_is_not_printed_as_the_line():
    assert "0.80" not in str(selections(A=(100, 100), B=(99, 124)))


def test_a_group_with_no_members_is_undefined():
    audit = compare(lists("ABBA", "BAAB"), k=2, expected_groups=["a", "C"])
    groups = json.loads(audit.to_json())["groups"]
    assert list(groups) == ["A", "B", "C"]
    assert groups["C"]["count"] == 0
    assert [groups["C"][key] for key in ("selection_rate", "impact_ratio", "flagged")] == [None] * 3
    assert audit.failures()[1].startswith("Never retrieved: “C”")
    assert audit.finding.verdict == "undefined"


@pytest.mark.parametrize("ranking", ["AA?A", "??AB"])
def test_a_lone_group_or_no_selection_is_not_a_pass(ranking):
    audit = compare(lists(ranking), k=2)
    assert audit.by_group["impact_ratio"].isna().all()
    assert audit.finding.verdict == "undefined"
    assert audit.failures()
    assert "neither show a gap nor rule one out" in audit.to_html()


def test_pooling_does_not_blame_the_order_for_the_length_of_lists():
    # Both orders of each list, so each is at parity; but B is mostly in the long ones.
    short, long = ["AAAB", "AABA", "ABAA", "BAAA"], "A" + "B" * 19
    audit = compare(lists(*short * 150, *[long[n:] + long[:n] for n in range(20)] * 20))
    assert audit.overall["exposure_ratio"].item() < 0.5
    assert audit.overall["within_query_ratio"].item() == pytest.approx(1)
    assert "arises before ranking" in str(audit).replace("\n ", "")


def test_pooling_does_not_hide_a_group_that_is_always_last():
    audit = compare(lists(*(["AB"] * 4 + ["A" * 9 + "B"]) * 10))
    assert audit.overall["exposure_ratio"].item() > 0.8
    own = 4 * LOG[1] / 2 + LOG[9] * 9 / 10
    rest = 4 * LOG[0] / 2 + LOG[:9].sum() / 10
    assert audit.overall["within_query_ratio"].item() == pytest.approx(own / rest)
    assert audit.finding.verdict == "gap"


def test_one_small_favoured_group_shows_within_queries_too():
    overall = compare(lists("A" + "BC" * 20, "A" + "CB" * 20)).overall
    assert overall["within_query_ratio"].item() == pytest.approx(overall["exposure_ratio"].item())


def direct_ndkl(groups, k):
    known = [group for group in groups if group != "?"]
    top = [group for group in groups[:k] if group != "?"]
    names = sorted(set(known))
    divergences = [
        entropy([top[:end].count(name) for name in names], [known.count(name) for name in names])
        for end in range(1, len(top) + 1)
    ]
    return np.average(divergences, weights=LOG[: len(top)]) if top else np.nan


@settings(max_examples=20, phases=[Phase.generate])
@given(st.lists(st.text("ABC?", min_size=1, max_size=9), max_size=5), st.integers(1, 6))
def test_measures_agree_with_direct_computation(rankings, k):
    rankings = [*rankings, "AB" * 9]
    table = lists(*rankings)
    table["label"] = np.random.default_rng(k).integers(3, size=len(table))
    audit = compare(table.sample(frac=1, random_state=0), k=k)
    assert "</html>" in audit.to_html()

    table["exposure"] = np.where(table["rank"] < k, LOG[table["rank"]], 0)
    expected = table.assign(selected=table["rank"] < k).groupby("group")[["exposure", "selected"]]
    assert_allclose(audit.groups()[["exposure", "selection_rate"]], expected.mean(), atol=1e-11)
    assert audit.unknown("group")["count"] == "".join(rankings).count("?")

    found = audit.by_query.set_index("qid").sort_index()
    assert_allclose(found["ndkl"], [direct_ndkl(groups, k) for groups in rankings], atol=1e-9)
    for qid, rows in table.groupby("qid"):
        ideal = rows.sort_values("label", ascending=False).assign(ideal=rows["exposure"].to_numpy())
        loss = ((ideal["exposure"] - ideal.groupby("label")["ideal"].transform("mean")) ** 2).sum()
        expected_loss = loss if rows["label"].any() else np.nan
        assert_allclose(found.loc[qid, "expected_exposure_loss"], expected_loss, atol=1e-9)


@pytest.mark.parametrize("tolerance", [0, 0.9])
def test_a_policy_is_measured_over_its_whole_distribution_with_ties(tolerance):
    table = biased(queries=1, size=14, groups="ABC")
    table["score"] = table["score"].round()
    reranker = Reranker(policy=FairExposure("demographic_parity", depth=5, tolerance=tolerance))
    audit = compare(table, None, {"fair": reranker}, k=5)
    ((rows, plan),) = reranker.plans(table)
    assert len(plan.rankings) > 1
    draws = pd.concat(
        table.iloc[rows[ranking]].assign(qid=f"{n:04}", rank=range(14))
        for n, ranking in enumerate(plan.rankings)
    )
    each = compare(draws, k=5).by_query
    for measure in ("ndcg", "precision"):
        assert audit.overall.loc["fair", measure] == pytest.approx(each[measure] @ plan.weights)
    by_rank = pd.DataFrame(plan.matrix()[:, :5]).groupby(table["group"].to_numpy()[rows]).sum()
    ranks = audit.by_rank.query("stage == 'fair'")
    shares = ranks.pivot(index="group", columns="rank", values="share")
    assert_allclose(shares, by_rank, atol=1e-12)
    assert_allclose(audit.groups()["selected"], by_rank.sum(axis=1), atol=1e-9)


def test_intervals_agree_with_resampling_the_queries_one_by_one():
    table = biased(queries=1500, size=12)
    overall = compare(table, k=4).overall.iloc[0]
    rank = table.groupby("qid")["score"].rank(ascending=False).astype(int) - 1
    table["exposure"] = np.where(rank < 4, LOG[rank], 0)
    totals = table.pivot_table("exposure", "qid", "group", ["sum", "count"], 0).to_numpy()
    drawn = totals[np.random.default_rng(1).integers(1500, size=(1000, 1500))].sum(axis=1)
    ratios = (drawn[:, 1] / drawn[:, 3]) / (drawn[:, 0] / drawn[:, 2])
    low, high = np.percentile(ratios, [2.5, 97.5])
    found = overall[["exposure_ratio_low", "exposure_ratio_high"]]
    assert_allclose(found, [low, high], atol=(high - low) / 8)


def test_few_queries_give_no_interval():
    audit = compare(biased(queries=3))
    assert audit.overall[["ndcg_low", "ndcg_high"]].isna().all(axis=None)
    assert np.isnan(compare(biased(queries=1)).figures()["exposure_ratio_low"])


def test_attributes_are_audited_alone_and_as_intersections():
    table = lists("????????").drop(columns="group")
    table["group.gender"] = list("FMFMFMFM")
    table["group.age"] = ["young", "old", "young", "old", "old", "young", "old", None]
    document = json.loads(compare(table, k=4).to_json())
    gender = document["attributes"]["gender"]["groups"]
    assert [gender[name]["impact_ratio"] for name in "FM"] == [1, 1]
    assert document["groups"]["F & old"]["impact_ratio"] == 0
    assert document["unknown"]["count"] == 1


def test_a_document_counts_in_each_of_its_groups_however_they_are_spelled():
    table = lists("????").assign(group=["Drama|comedy", "drama ", "COMEDY", "comedy"])
    groups = compare(table, k=2).groups()
    assert groups["count"].to_dict() == {"comedy": 3, "Drama": 2}
    assert_allclose(groups["selection_rate"], [1 / 3, 1])


def test_small_groups_can_be_set_aside():
    audit = compare(lists("CABBAABBA"), k=5, min_count=2)
    assert_allclose(audit.groups()["impact_ratio"], [1, 1, np.nan])


@pytest.mark.parametrize(
    ("ranks", "selected"),
    [
        ([0, 1, 2, 3], [2, 1]),
        ([1, 2, 3, 4], [2, 1]),
        ([3, 2, 1, 0], [1, 2]),
        ([0, 0, 0, 0], [1.5, 1.5]),
        ([0, 1, 40, 10**12], [2, 0]),
        ([0, None, 1, None], [1, 1]),
    ],
)
def test_ranks_may_start_at_one_tie_skip_or_be_blank(ranks, selected):
    audit = compare(lists("AABB").assign(rank=ranks), k=3)
    assert audit.groups()["selected"].tolist() == selected


def test_repeated_searches_are_separate_lists_and_repeated_rows_are_refused():
    table = pd.concat([lists("AB").assign(search_id=name, score=[2, 1]) for name in ("s1", "s2")])
    audit = compare(table, None, {"fair": Reranker(policy=FairExposure("demographic_parity"))}, k=1)
    assert audit.groups("retrieval")["selected"].tolist() == [2, 0]
    assert audit.searches == 2
    with pytest.raises(EvenrankError, match="'d0-0' more than once"):
        compare(table.drop(columns="search_id"))


def test_cutting_a_table_into_parts_changes_nothing(monkeypatch):
    table = biased(queries=12, size=9, groups=["A", "B", "A|C", None, "D"])
    table = table.sample(frac=0.8, random_state=0)
    whole = compare(table, table, k=3)
    monkeypatch.setattr("reranker.audit.inputs.table.BATCH_ROWS", 5)
    parts = compare(table, table, k=3)
    for name in ("overall", "by_group"):
        pd.testing.assert_frame_equal(getattr(parts, name), getattr(whole, name))
    assert parts.unknown("group") == pytest.approx(whole.unknown("group"), nan_ok=True)
    measures = ["qid", "ndcg", "ndkl", "exposure_lost"]
    pd.testing.assert_frame_equal(parts.by_query[measures], whole.by_query[measures])


def test_the_worst_queries_come_first():
    worst = compare(lists("ABBA", "AAAB", "AABB", "AAAA"), k=2).worst_queries()
    assert worst[["qid", "group"]].to_numpy().tolist() == [["q2", "B"], ["q1", "B"], ["q0", "B"]]
    assert worst[["share", "exposure_share"]].iloc[0].tolist() == [0.5, 0]


def test_a_column_of_ids_as_groups_does_not_pass():
    table = biased(queries=40, size=30)
    audit = compare(table.assign(group=table["docno"]))
    assert (len(audit.groups()), audit.finding.verdict) == (1200, "undefined")
    assert audit.failures()


def test_a_click_log_is_audited_as_it_was_shown_not_as_it_was_scored():
    table = lists("AB", "AB").assign(qid="q", search_id=list("1122"), score=[1, 2, 1, 2])
    log = table.assign(Position=table["rank"] + 1).drop(columns="rank")
    for shown in (log, log.drop(columns="score")):
        assert compare(shown, k=1).groups()["selected"].tolist() == [2, 0]


@pytest.mark.parametrize("position", [[1, 2], ["nurse", "cook"]])
def test_a_documents_own_position_does_not_override_the_score(position):
    table = lists("AB").drop(columns="rank").assign(position=position, score=[1, 2])
    assert compare(table, k=1).groups()["selected"].tolist() == [0, 1]


def test_a_position_spoilt_by_one_word_is_refused_and_not_replaced_by_the_score():
    log = biased(queries=1).assign(search_id="s", position=[*map(str, range(29)), "top"])
    with pytest.raises(EvenrankError, match="'position'"):
        compare(log)


def test_a_gap_that_only_combinations_show_is_named():
    table = lists(*["ABAB"] * 40).drop(columns="group")
    table = table.assign(**{"group.gender": list("fmfm" * 40), "group.age": list("yooy" * 40)})
    audit = compare(table, k=2, attention=[1, 1], measure="impact_ratio")
    assert {gap.group for gap in audit.verdicts["ranking"].gaps} == {"f & o", "m & y"}


def test_positions_that_restart_on_each_page_are_counted_on():
    log = lists("AABB", "AABB").assign(search_id="s", page=[1, 1, 2, 2] * 2, position=[1, 2] * 4)
    assert compare(log.drop(columns="rank"), k=2).groups()["selected"].tolist() == [4, 0]
