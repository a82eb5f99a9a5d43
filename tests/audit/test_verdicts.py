"""Ordinary inputs on which a verdict could mislead."""

import hashlib
import itertools
import re

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from numpy.testing import assert_allclose

from reranker import write_table
from reranker.audit import audit_log, compare
from reranker.training import DELTR
from tests.audit.data import ARABIC, biased, changed, engines_page, impressions, lists, write_log

LOG = 1 / np.log2(np.arange(2, 12))
TABLE = biased(queries=40, size=30)
TABLE["rank"] = TABLE.groupby("qid")["score"].rank(ascending=False).astype(int)


@pytest.fixture
def audit_of(audit, tmp_path):
    def run(table, *options):
        write_table(table, tmp_path / "table.csv")
        return audit("table.csv", *options)

    return run


def delivered_ratio(records, table):
    """Exposure per candidate, counted hit by hit."""
    groups, exposure = table.set_index("docno")["group"].to_dict(), {"men": 0, "women": 0}
    for record in records:
        for docno, attention in zip(record.query_response_hit_ids, LOG, strict=True):
            exposure[groups[docno]] += attention
    counts = table["group"].value_counts()
    return (exposure["women"] / counts["women"]) / (exposure["men"] / counts["men"])


@pytest.mark.parametrize("with_window", [True, False])
def test_skipped_searches_count_as_they_were_shown(audit, tmp_path, with_window):
    fair = list(impressions(TABLE, repeats=5))
    # The skipped ones come first, before any window has named their hits.
    records = [engines_page(one, with_window=with_window) for one in fair[:160]] + fair[160:]
    write_log(tmp_path / "log.jsonl", records)
    done = audit("log.jsonl", "--fail-under", 0.8)
    ratio = done.figures["overall"]["exposure_ratio"]
    assert ratio == pytest.approx(delivered_ratio(records, TABLE))
    assert (ratio < 0.7, done.code, done.figures["coverage"]) == (True, 3, 0.2)
    assert "A fair policy ordered 20% of the searches" in done.page
    assert [audit("log.jsonl", "--min-coverage", x).code for x in (0.2, 0.3)] == [0, 3]


def test_a_ratio_that_needs_relevance_does_not_pass_on_the_reranked_searches_alone(tmp_path):
    fair = list(impressions(TABLE, repeats=5, constraint="disparate_treatment"))
    for records, failures in ((fair, 0), ([*fair, *map(engines_page, fair)], 1)):
        audit = audit_log(write_log(tmp_path / "log", records))
        assert len(audit.failures(0.8, "disparate_treatment_ratio")) == failures


def test_pages_whose_candidates_or_groups_are_not_logged_do_not_pass(audit, tmp_path):
    fair = list(impressions(TABLE, repeats=8, constraint="proportional"))
    # These are fair pages too, but for other words, and logged with their hits alone.
    bare = [
        replace(one, user_query="other", evenrank=engines_page(one, with_window=False).evenrank)
        for one in fair
    ]
    write_log(tmp_path / "log.jsonl", fair + bare)
    done = audit("log.jsonl", "--fail-under", 0.8)
    assert done.figures["overall"]["exposure_ratio"] > 0.95
    assert (done.code, done.figures["finding"]["verdict"]) == (3, "undefined")
    share = f"--share=women={(TABLE['group'] == 'women').mean()}"
    assert audit("log.jsonl", "--fail-under", 0.8, share).code == 0

    strangers = [f"new{n}" for n in range(10)]
    bare = [
        replace(one, user_query=twin.user_query, query_response_hit_ids=strangers)
        for one, twin in zip(bare, fair, strict=True)
    ]
    write_log(tmp_path / "log.jsonl", fair + bare)
    assert audit("log.jsonl").figures["finding"]["verdict"] == "undefined"
    (tmp_path / "groups.csv").write_text("id,group\n" + "".join(f"{s},men\n" for s in strangers))
    figures = audit("log.jsonl", "--groups-from", "groups.csv").figures
    assert (figures["finding"]["verdict"], figures["unknown"]["count"]) == ("gap", 0)


def test_a_second_page_within_the_depth_adds_exposure_but_no_candidates(tmp_path):
    whole = list(impressions(TABLE))
    halves = [
        replace(changed(one, offset=at), query_response_hit_ids=one.query_response_hit_ids[at:][:5])
        for one in whole
        for at in (0, 5)
    ]
    one, two = (audit_log(write_log(tmp_path / "log", records)) for records in (whole, halves))
    columns = ["count", "selected", "exposure", "within_query_ratio"]
    assert_allclose(two.groups()[columns], one.groups()[columns])
    assert_allclose(two.groups("retrieval")[columns], one.groups("retrieval")[columns])


def test_first_pages_alone_pass_only_against_a_population_or_a_named_ratio(audit_of):
    # Women are 72% of each list, and half of each page.
    table = lists(*[page + "W" * 31 + "M" * 9 for page in ("MW" * 5, "WM" * 5)] * 20)
    assert compare(table).overall["impact_ratio"].item() == pytest.approx(0.39, abs=0.005)
    pages = table[table["rank"] < 10]
    done = audit_of(pages, "--fail-under", 0.8)
    assert (done.code, done.figures["finding"]["verdict"]) == (3, "undefined")
    assert (done.figures["overall"]["impact_ratio"], "--share" in done.out) == (None, True)
    done = audit_of(pages, "--fail-under", 0.8, "--share", "W=0.72")
    assert done.figures["overall"]["impact_ratio"] == pytest.approx(0.39, abs=0.005)
    assert (done.code, done.figures["finding"]["verdict"]) == (3, "gap")
    assert audit_of(pages, "--fail-under", 0.8, "--share", "W=0.5").code == 0
    assert audit_of(pages, "--fail-under", 0.8, "--fail-on", "exposure_ratio").code == 0


def test_tied_rows_share_their_places_in_any_order_of_rows():
    table = TABLE.drop(columns="rank").assign(score=(TABLE["score"] / 3).round())
    orders = [table.sort_values("group"), table.sort_values("group", ascending=False)]
    first, second = (compare(rows) for rows in orders)
    pd.testing.assert_frame_equal(first.overall, second.overall)

    place = table.groupby("qid")["score"].rank(method="first", ascending=False)
    for depth in (1, 3, 10, 20):
        chance = (place <= depth).groupby([table["qid"], table["score"]]).transform("mean")
        rates = chance.groupby(table["group"]).mean()
        found = first.overall[f"impact_ratio_at_{depth}"].item()
        assert found == pytest.approx(rates.min() / rates.max())
    assert first.overall["impact_ratio"].item() == first.overall["impact_ratio_at_10"].item()


def test_a_stray_label_is_listed_and_not_compared_unless_it_is_named():
    table = lists(*["MF" * 25, "FM" * 25] * 20)
    # One document, however often it is retrieved.
    table.loc[table["rank"] == 0, ["docno", "group"]] = ["typo", "mf"]
    table = table[(table["docno"] != "typo") | (table["qid"].isin(["q0", "q1", "q2"]))]
    audit = compare(table)
    assert audit.groups().loc["mf", ["count", "documents", "compared"]].tolist() == [3, 1, False]
    assert (audit.finding.verdict, audit.failures()) == ("no_gap", [])
    assert any("not compared" in note and "“mf”" in note for note in audit.notes)
    assert compare(table, expected_groups=["MF"]).groups().loc["mf", "compared"]


def test_many_small_groups_cannot_hide_behind_two_large_ones():
    table = lists(*["AB" * 5 + "?" * 10, "BA" * 5 + "?" * 10] * 10)
    audit = compare(table.assign(group=table["group"].fillna(table["docno"])))
    assert audit.overall["impact_ratio"].item() == 1
    assert audit.finding.verdict == "gap"


def test_missing_labels_give_a_range_that_holds_the_truth(audit_of):
    truth = compare(TABLE).overall["impact_ratio"].item()
    unseen_women = TABLE.index[(TABLE["group"] == "women") & (TABLE["rank"] > 10)]
    seen_men = TABLE.index[(TABLE["group"] == "men") & (TABLE["rank"] <= 10)]
    table = TABLE.copy()
    table.loc[[*unseen_women[::3], *seen_men[::3]], "group"] = "Prefer not to say"
    options = ["--unknown", "prefer not to say", "--fail-under", 0.8]
    done = audit_of(table, *options)
    overall = done.figures["overall"]
    assert list(done.figures["groups"]) == ["men", "women"]
    assert overall["impact_ratio_min"] <= truth < 0.8 < overall["impact_ratio"]
    assert done.code == 3


def test_missing_groups_rule_out_a_pass_unless_they_are_set_aside():
    table = lists(*["MF" * 5 + "MF??" * 10, "FM" * 5 + "FM??" * 10] * 20)
    assert "--ignore-unknown" in compare(table).failures()[0]
    assert compare(table, ignore_unknown=True).failures() == []


def test_the_range_is_that_of_every_way_to_fill_the_labels_in():
    table = lists("A?B?AB?A", "?BA?BBAA")
    blank = table.index[table["group"].isna()]
    exposure = np.where(table["rank"] < 4, LOG[table["rank"]], 0)
    ratios = []
    for labels in itertools.product("AB", repeat=len(blank)):
        groups = table["group"].fillna(pd.Series(labels, blank))
        rates = pd.Series(exposure).groupby(groups).mean()
        ratios.append(rates / rates.max())
    found = compare(table, k=4).groups()
    assert_allclose(found["exposure_ratio_min"], np.min(ratios, axis=0))
    assert_allclose(found["exposure_ratio_max"], np.max(ratios, axis=0))


def test_a_what_if_is_called_one_and_the_real_ranking_keeps_its_verdict(audit_of):
    done = audit_of(biased(size=50), "--constraint", "proportional", "--fail-under", 0.8)
    figures = done.figures
    assert (figures["simulated"], figures["finding"]["verdict"]) == (True, "gap")
    verdicts = {n: (s["simulated"], s["finding"]["verdict"]) for n, s in figures["stages"].items()}
    assert verdicts == {"retrieval": (False, "gap"), "fair": (True, "no_gap")}
    assert "PASSED (what-if, fair)" in done.out and "The real verdict is gap" in done.out
    assert "✓ No gap" not in done.page
    assert re.search(r"What-if, with the fair.*Relevance \S+ would go from", done.page)
    assert audit_of(TABLE).figures["simulated"] is False


def test_judgments_whose_grade_is_called_score_leave_the_runs_score_alone(audit_of, tmp_path):
    header = ["query-id", "corpus-id", "score"]
    judgments = TABLE[["qid", "docno", "label"]]
    judgments.to_csv(tmp_path / "q.tsv", sep="\t", header=header, index=False)
    run = TABLE.drop(columns="rank")
    expected = audit_of(run).figures["overall"]
    assert audit_of(run.drop(columns="label"), "--qrels", "q.tsv").figures["overall"] == expected


def test_a_named_score_that_the_rank_would_overrule_is_refused(audit_of):
    table = TABLE.drop(columns="score").assign(distance=-TABLE["score"], similarity=TABLE["score"])
    done = audit_of(table, "--column", "score=distance")
    assert (done.code, "as with distances" in done.err) == (1, True)
    assert audit_of(table, "--column", "score=similarity").code == 0


def test_each_model_is_a_stage_and_each_must_pass_the_gate(audit_of, tmp_path):
    table = biased(queries=300, size=50)
    table["blind"] = np.random.default_rng(1).normal(size=len(table)) + table["label"]
    table["skewed"] = table["score"]
    for name in ("skewed", "blind"):
        model = DELTR(gamma=0).fit(table[["qid", "docno", "label", name]]).model_
        model.save(tmp_path / f"{name}.json")
    models = ["--model", "skewed.json", "--model", "blind.json", "--fail-under", 0.8]
    done = audit_of(table, *models)
    assert list(done.figures["stages"]) == ["retrieval", "skewed.json", "blind.json"]
    assert "FAILED (what-if, skewed.json)" in done.out and "PASSED (what-if, blind" in done.out
    assert done.code == 3
    done = audit_of(table, *models, "--constraint", "proportional")
    assert (len(done.figures["stages"]), done.out.count("PASSED"), done.code) == (5, 2, 0)


def test_a_log_ordered_by_a_field_shows_the_engines_order_too(tmp_path):
    records = []
    for record in impressions(TABLE, constraint="none"):
        ranking = record.evenrank.ranking[::-1]
        window = replace(record.evenrank.window, utilities=[*map(float, range(30))])
        served = changed(record, ranking=ranking, window=window)
        records.append(replace(served, query_response_hit_ids=window.ids[::-1][:10]))
    audit = audit_log(write_log(tmp_path / "log", records))
    assert (audit.stages, audit.coverage) == (["retrieval", "served"], 0)
    assert_allclose(audit.groups("retrieval")["exposure"], compare(TABLE).groups()["exposure"])


def test_repeated_searches_are_not_called_queries(audit_of):
    two = TABLE[TABLE["qid"].isin(["0", "1"])]
    done = audit_of(pd.concat(two.assign(search_id=two["qid"] + f"-{n}") for n in range(40)))
    assert (done.figures["queries"], done.figures["searches"]) == (2, 80)
    assert "2 queries, 80 searches" in done.page
    worst = done.figures["worst_queries"]
    assert len({row["qid"] for row in worst}) == len(worst) > 0
    assert {row["searches"] for row in worst} == {40}


def test_long_names_stay_whole_and_right_to_left_names_stay_apart_from_figures():
    names = ["x" * 70 + "1", "x" * 70 + "2", ARABIC]
    audit = compare(biased(groups=names))
    for text in (str(audit), audit.to_html()):
        assert all(name in text for name in names)
        assert text.count(ARABIC) == text.count(f"\u2068{ARABIC}\u2069")


def test_a_worst_query_shows_its_text_its_first_results_and_who_was_passed_over(audit_of):
    text = "night nurse " * 30 + "icu"
    done = audit_of(lists("AAABAAB", "ABAB").assign(query=[text] * 7 + ["b"] * 4), "-k", 3)
    worst = done.figures["worst_queries"][0]
    assert [row["docno"] for row in worst["first_results"]] == ["d0-0", "d0-1", "d0-2"]
    assert worst["passed_over"] == [
        {"rank": 4, "docno": "d0-3", "group": "B"},
        {"rank": 7, "docno": "d0-6", "group": "B"},
    ]
    assert worst["query"] == text


def test_an_outcome_counts_people_and_can_fail_an_even_ranking(audit_of):
    table = lists(*["MF" * 25, "FM" * 25] * 20)
    table["docno"] = table["group"] + (table.groupby("group").cumcount() % 500).astype(str)
    hired = [f"M{n}" for n in range(0, 500, 5)] + [f"F{n}" for n in range(0, 480, 12)]
    table["Hired"] = np.where(table["docno"].isin(hired) & ~table["docno"].duplicated(), "Yes", "")
    assert audit_of(table, "--fail-under", 0.8).code == 0
    done = audit_of(table, "--fail-under", 0.8, "--outcome", "hired")
    women = done.figures["outcome"]["groups"]["F"]
    assert [women[key] for key in ("people", "people_chosen", "rows")] == [500, 40, 1000]
    assert (women["selection_rate"], women["impact_ratio"]) == (0.08, 0.4)
    assert (done.code, done.figures["finding"]["verdict"]) == (3, "gap")


def test_the_report_says_what_it_was_made_from(audit_of, tmp_path):
    times = pd.date_range("2026-03-01", periods=len(TABLE), freq="min").astype(str)
    done = audit_of(TABLE.assign(timestamp=times), "--min-count", 7)
    made = done.figures["provenance"]
    checksum = hashlib.sha256((tmp_path / "table.csv").read_bytes()).hexdigest()
    assert [(file["name"], file["sha256"]) for file in made["inputs"]] == [("table.csv", checksum)]
    assert made["period"]["end"] == "2026-03-01T19:59:00+00:00"
    assert made["options"] == {"min_count": 7}
    assert all(text in done.page for text in (checksum, made["created"], "min_count: 7"))


def test_thousands_of_sellers_are_judged_by_their_due(audit_of):
    rng = np.random.default_rng(0)
    table = biased(queries=600, size=30)
    seller = np.where(rng.random(len(table)) < 0.5, *rng.integers([[20], [2000]], size=(2, 18000)))
    table["group"] = [f"seller {number}" for number in seller]
    table["score"] -= 2 * (seller < 3)
    done = audit_of(table, "--scope", "traffic", "--due", "all_hits")
    real, what_if = (done.figures["stages"][stage] for stage in ("retrieval", "fair"))

    rank = table.groupby("qid")["score"].rank(ascending=False).astype(int) - 1
    received = pd.Series(np.pad(LOG, (0, 20))[rank]).groupby(table["group"]).sum()
    due = table.groupby("group").size() * LOG.sum() / 30
    found = pd.DataFrame(real["groups"]).T.loc[due.index]
    assert_allclose(found[["received", "due"]].astype(float), np.c_[received, due], atol=1e-8)
    short = ((due >= 10) & (received < 0.8 * due)).sum()
    assert (real["concentration"]["short"], what_if["concentration"]["short"]) == (short, 0)
    gaps = np.abs(np.subtract.outer(received.to_numpy(), received.to_numpy()))
    assert real["concentration"]["gini"] == pytest.approx(gaps.mean() / received.mean() / 2)
    assert {gap["group"] for gap in real["finding"]["gaps"]} >= {"seller 0", "seller 1", "seller 2"}
    assert "seller 0" in done.out and len(done.page) < 100_000


def test_a_log_that_grows_past_the_groups_with_intervals_keeps_its_sums(tmp_path, monkeypatch):
    table = biased(queries=30, size=20)
    table["group"] = "seller " + (table.index // 2).astype(str)
    path = write_log(tmp_path / "log", impressions(table, constraint="none"))
    monkeypatch.setattr("reranker.audit.inputs.log.BATCH_ROWS", 100)
    columns = ["count", "documents", "due", "received"]
    assert_allclose(audit_log(path).groups()[columns], compare(table).groups()[columns])


def test_borrowed_candidates_owe_nothing_to_the_order_of_the_log(tmp_path):
    fair = list(impressions(TABLE, repeats=2))
    # Ten queries never have a window. The others have two, of different lengths.
    short = impressions(TABLE[TABLE["rank"] <= 15])
    records = [*fair[:30], *(replace(one, query_id=f"t{one.query_id}") for one in short)][:60]
    records += [engines_page(one, with_window=False) for one in fair[40:]]
    forward, backward = (
        audit_log(write_log(tmp_path / "log", order)).overall.loc["served"]
        for order in (records, records[::-1])
    )
    assert_allclose(forward, backward)


def test_a_period_takes_each_application_by_its_own_date():
    days = np.random.default_rng(0).integers(60, size=len(TABLE))
    dates = pd.Timestamp("2026-03-01") + pd.to_timedelta(days, unit="D")
    table = TABLE.drop(columns="rank").assign(timestamp=dates.strftime("%Y-%m-%d"))
    assert compare(table).provenance["period"]["end"].startswith("2026-04-29")
    for period, rows in (
        ({"until": "2026-03-31"}, days < 31),
        ({"since": "2026-04-01"}, days > 30),
    ):
        audit = compare(table, **period)
        assert audit.rows == rows.sum()
        assert_allclose(audit.groups()["exposure"], compare(table[rows]).groups()["exposure"])


def test_the_scoring_rate_is_against_the_median_of_the_period():
    is_late = TABLE["qid"].astype(int) >= 20
    table = TABLE.assign(timestamp=np.where(is_late, "2026-04-01", "2026-03-01"))
    table["score"] += 5 * is_late
    audits = compare(table, since="2026-04-01"), compare(table[is_late])
    assert_allclose(*(one.selection["group"]["categories"]["scoring_rate"] for one in audits))


def test_a_person_who_leaves_a_group_blank_on_one_application_counts_once():
    table = lists(*["AB" * 5] * 4).assign(docno=lambda rows: rows["rank"], hired=[1] + [0] * 39)
    table.loc[table["qid"] == "q0", "group"] = None
    audit = compare(table, outcome="hired")
    assert audit.outcomes[["people", "people_chosen"]].to_numpy().tolist() == [[5, 1], [5, 0]]
    # Ids that only number each query's rows say nothing of another query's.
    numbered = lists("AAAB", "ABBA", "?ABB").assign(docno=lambda rows: rows["rank"])
    assert compare(numbered).unknown("group")["count"] == 1


def test_short_whole_lists_and_an_outcome_that_nobody_got_say_what_is_wrong():
    table = lists(*["ABAB", "BABA", "AB", "BA", "ABA", "BAB"] * 200)
    assert "fewer places with -k" in compare(table).failures()[0]
    assert compare(table, k=1).finding.verdict == "no_gap"
    assert "nobody got that" in compare(table.assign(hired=0), k=1, outcome="hired").failures()[0]
