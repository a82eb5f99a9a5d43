"""Flat logs, and the command."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from msgspec.structs import replace
from pandas.testing import assert_frame_equal

from indexer.errors import EvenrankError
from reranker import FairExposure
from reranker.clicks import click_table, simulate_clicks, sources, tally
from reranker.features import Provenance
from reranker.tables import feature_names, read_table, write_table
from tests.clicks.logs import judged, labels


@pytest.fixture(scope="module")
def log():
    return simulate_clicks(judged(10), searches=1500, random_state=0)


def small(**changes):
    rows = {"search_id": "s", "qid": "q", "docno": ["a", "b"], "position": [1, 2], "click": [1, 0]}
    return pd.DataFrame(rows | changes)


def test_labels_keep_the_ratio_of_relevance():
    log = pd.DataFrame(
        [(s, "q", "A", 1, s < 4) for s in range(10)] + [(s, "q", "B", 2, s < 2) for s in range(10)],
        columns=["search_id", "qid", "docno", "position", "click"],
    )
    corrected = labels(click_table(log, attention=[1, 0.25]))
    assert corrected["B"] / corrected["A"] == pytest.approx(2)
    clipped = labels(click_table(log, attention=[1, 0.25], clip=0.5))
    assert clipped["B"] / clipped["A"] == pytest.approx(1)
    raw = labels(click_table(log, clip=1))
    assert raw["B"] / raw["A"] == pytest.approx(0.5)


def test_counts_agree_with_pandas_in_any_order_and_batch_size(log, monkeypatch):
    monkeypatch.setattr(sources, "_ROWS_AT_ONCE", 2000)
    monkeypatch.setattr(tally, "_ROWS_BEFORE_MERGING", 100)
    doubled = pd.concat([log, log.head(700).assign(click=0)]).sample(frac=1, random_state=0)
    result = click_table(doubled, attention=1 / np.arange(1, 11))
    sums = log.assign(seen=1 / log["position"]).groupby(["qid", "docno"])[["click", "seen"]].sum()
    expected = (sums["click"] / sums["seen"]).to_numpy()
    found = result.table["label"].to_numpy()
    uncapped = sums["seen"].to_numpy() > 2
    assert found[uncapped] / found[uncapped].sum() == pytest.approx(
        expected[uncapped] / expected[uncapped].sum()
    )
    assert (result.searches, result.shown) == (1500, len(log))
    assert result.skipped == {"repeated rows": 700}


def test_outcomes_never_become_features(log):
    leaky = log.assign(timestamp=1, user_id=2, label=3, rank=4, saved=log["click"], purchase=0)
    result = click_table(leaky, actions={"saved": 1})
    assert feature_names(result.table) == ["quality", "hype"]
    assert set(result.left_out) == {"timestamp", "user_id", "label", "rank", "click", "purchase"}
    assert {*result.left_out, "position", "saved"} & set(result.table.columns) == {"label"}


@pytest.mark.parametrize("repeats", [True, False])
def test_outcomes_are_known_by_their_values_whatever_their_names(log, repeats):
    rng = np.random.default_rng(0)
    clicked, luck = log["click"] > 0, rng.random(len(log))
    outcomes = {
        "hoverMs": luck,
        "a": 1 / log["position"],
        "b": np.where(clicked, 100 * luck, np.nan),
        "c": np.where(clicked & (luck < 0.1), 20.0, 0.0),
        "d": np.where(clicked, "yes", "no"),
        "e": luck + (0.6 if repeats else 2) * clicked,
    }
    features = {
        "avg_dwell": log["quality"] * 2,
        "noisy_score": luck - log["position"],
        "brand": np.where(log["quality"] > 0.5, "good", "poor"),
        "rare": (log["quality"] > 1.5).astype(int),
    }
    leaky = log.assign(**outcomes, **features)
    if not repeats:
        leaky["qid"] = leaky["search_id"]
    result = click_table(leaky)
    assert set(result.left_out) == set(outcomes)
    assert set(result.table.columns) >= set(features)
    assert all(f"Left out the column {name!r}" in result.summary() for name in outcomes)
    assert {"hoverMs", "e"} <= set(click_table(leaky, keep=["hoverMs", "e"]).table.columns)


def test_facts_about_the_search_are_known_by_their_values(log):
    search = pd.factorize(log["search_id"])[0]
    facts = {"ts": search, "device": np.where(search % 2, "phone", "desk")}
    words = pd.factorize(log["qid"])[0] % 3
    assert set(click_table(log.assign(**facts, words=words)).left_out) == set(facts)


def test_logs_that_are_not_a_row_for_each_showing_are_refused(log):
    totals = log.groupby(["qid", "docno", "position"], as_index=False)["click"].sum()
    with pytest.raises(EvenrankError, match="a row for each time that a result was shown"):
        click_table(totals)
    with pytest.raises(EvenrankError, match="shown and not clicked"):
        click_table(log[log["click"] > 0])


def test_positions_that_start_again_need_their_page(log):
    paged = log.assign(seite=(log["position"] - 1) // 5, position=(log["position"] - 1) % 5 + 1)
    with pytest.raises(EvenrankError, match=r"within 1,500 searches.*--column page="):
        click_table(paged)
    assert click_table(paged, columns={"page": "seite"}).attention == click_table(log).attention
    shown_again = pd.concat([log, log.assign(position=11 - log["position"])])
    assert click_table(shown_again).shown == 2 * len(log)


def test_the_summary_lists_every_column_that_may_become_a_feature(log):
    branded = log.assign(brand=np.where(log["hype"] > 0, "acme", "other"))
    assert "Features: quality, hype, brand." in click_table(branded).summary()


def test_the_logged_order_is_kept_and_is_no_feature(log):
    table = click_table(log).table.set_index(["qid", "docno"])
    expected = log.groupby(["qid", "docno"])["position"].mean()
    assert table["logged_rank"].to_dict() == pytest.approx(expected.to_dict())
    assert "logged_rank" not in feature_names(table)


def test_a_polars_log_gives_the_same_table(log):
    assert_frame_equal(click_table([pl.from_pandas(log)]).table, click_table(log).table)
    generated = simulate_clicks(pl.from_pandas(judged(10)), searches=1500, random_state=0)
    assert_frame_equal(click_table(pl.from_pandas(generated)).table, click_table(log).table)


def test_groups_come_from_the_settings_ranges_or_table(evenrank, tmp_path):
    small(listings=[3, 30]).to_csv("log.csv", index=False)
    (tmp_path / "owners.csv").write_text("id,owner\na,women\nb,men\n")
    (tmp_path / "evenrank.toml").write_text(
        '[indices.shop]\ngroup = "owner"\ngroups_from = "owners.csv"\n'
        '[indices.shop.derived.size]\nfield = "listings"\n'
        "ranges = { small = { lt = 10 }, large = { gte = 10 } }\n"
    )
    for options, groups in [([], ["women", "men"]), (["--group", "size"], ["small", "large"])]:
        assert evenrank("clicks", "log.csv", "--out", "table.csv", *options).code == 0
        assert read_table("table.csv")["group"].tolist() == groups


def test_a_rating_is_a_feature_not_a_judgment():
    assert click_table(small(rating=[4.5, 3.0])).table["rating"].tolist() == [4.5, 3.0]


def test_rare_clicks_reach_a_learnable_scale_with_their_ratios():
    clicks = {"a": 1, "b": 2, "c": 30}
    rows = [(s, "q", d, 1, s < count) for d, count in clicks.items() for s in range(1000)]
    log = pd.DataFrame(rows, columns=["search_id", "qid", "docno", "position", "click"])
    found = labels(click_table(log))
    assert 0.3 < found["c"] < 3
    assert {docno: label / found["a"] for docno, label in found.items()} == pytest.approx(clicks)


def test_one_lucky_click_far_down_is_capped():
    found = labels(click_table(small(position=[1, 40], click=1), attention=1 / np.arange(1, 41)))
    assert found["b"] / found["a"] == pytest.approx(2)


def test_a_lucky_click_is_capped_against_the_logs_own_click_rate():
    rows = [(s, "q", "known", 1, s < 200) for s in range(4000)] + [(0, "q", "lucky", 2, True)]
    log = pd.DataFrame(rows, columns=["search_id", "qid", "docno", "position", "click"])
    assert labels(click_table(log)) == pytest.approx({"known": 1, "lucky": 2}, rel=0.1)


def test_each_feature_keeps_its_first_known_value():
    days = [
        small(search_id=day, votes=votes, group=group)
        for day, votes, group in [("1", [0.1, None], None), ("2", [9, 0.3], "x"), ("3", 7, "x")]
    ]
    table = click_table(pd.concat(days)).table
    assert table[["votes", "group"]].to_numpy().tolist() == [[0.1, "x"], [0.3, "x"]]


def test_a_text_that_serves_as_qid_is_one_query_in_any_case():
    typed = pd.concat([small(query="Red lamp"), small(query="red  LAMP", search_id="t")])
    table = click_table(typed.drop(columns="qid")).table
    assert table[["qid", "query"]].to_numpy().tolist() == [["red lamp", "Red lamp"]] * 2
    assert set(click_table(typed.assign(qid=["Q", "Q", "q", "q"])).table["qid"]) == {"Q", "q"}


def test_search_ids_may_restart_in_each_file():
    assert click_table([small(), small()]).searches == 2


@pytest.mark.parametrize(
    "click", [[True, False], ["Yes", "no"], ["Y", "N"], [2, None], ["TRUE", ""]]
)
def test_ways_to_write_a_click(click):
    assert_frame_equal(click_table(small(click=click)).table, click_table(small()).table)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position": [0, 1]}, "row 1: the position is 0.*--position-base 0"),
        ({"position": [1, 2.5]}, "row 2: the position is 2.5"),
        ({"position": [1, 10**9]}, "from 1 to 10,000"),
        ({"position": ["1", "top"]}, "column 'position': 'top' is not a number"),
        ({"click": [1, -1]}, "row 2: 'click' is -1"),
        ({"click": 0}, "None of the 2 results shown has a click"),
    ],
)
def test_bad_cells_are_named(changes, message):
    with pytest.raises(EvenrankError, match=message):
        click_table(small(**changes))


def test_positions_from_zero(log):
    shifted = click_table(log.assign(position=log["position"] - 1), position_base=0)
    assert shifted.attention == click_table(log).attention


@pytest.mark.parametrize("column", ["group", "day"])
def test_partitioned_parquet(log, tmp_path, column):
    log.assign(day=log["search_id"].str.len()).to_parquet(tmp_path, partition_cols=[column])
    columns = ["qid", "docno", "label", "group", "quality"]
    assert_frame_equal(click_table(tmp_path).table[columns], click_table(log).table[columns])


def test_the_commands_go_from_judgments_to_a_table_and_attention(evenrank, tmp_path):
    write_table(judged(10), tmp_path / "judged.csv")
    provenance = Provenance({"quality": {"field": "quality"}}, "opensearch 3.5.0")
    provenance.save_beside(tmp_path / "judged.csv")
    assert evenrank("simulate", "judged.csv", "--out", "log.tsv", "--searches", 2000).code == 0
    done = evenrank("clicks", "log.tsv", "--out", "table.csv", "--propensities", "p.json")
    assert "2,000 searches" in done.out
    assert "estimated from the log" in done.out
    assert feature_names(read_table("table.csv")) == ["quality", "hype"]
    written = Provenance.beside("table.csv")
    assert written == replace(provenance, shown_only=True, attention=written.attention)
    attention = json.loads((tmp_path / "p.json").read_text())["attention"]
    assert attention[0] == 1.0
    plan = FairExposure("demographic_parity", attention=attention).solve([3, 2, 1], list("aab"))
    assert plan.exposure.sum() == pytest.approx(sum(attention[:3]))

    stated = evenrank("clicks", "log.tsv", "--out", "again.csv", "--attention", "p.json")
    assert "as stated" in stated.out
    assert read_table("again.csv")["label"].tolist() == pytest.approx(
        read_table("table.csv")["label"].tolist()
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [("log.jsonl", ""), ("log.csv", ""), ("log.csv", "search_id,qid,docno,position,click\n")],
)
def test_an_empty_log_fails_and_leaves_the_old_table(evenrank, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (tmp_path / "table.csv").write_text("old")
    done = evenrank("clicks", name, "--out", "table.csv")
    assert done.code == 1
    assert "empty" in done.err
    assert (tmp_path / "table.csv").read_text() == "old"


def test_the_log_is_never_overwritten(evenrank, tmp_path):
    small().to_csv(tmp_path / "log.csv", index=False)
    assert (
        "would overwrite or change log.csv" in evenrank("clicks", "log.csv", "--out", "log.csv").err
    )
