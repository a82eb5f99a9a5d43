"""The logs of a ledger."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from reranker.audit import audit_log
from reranker.ledger import ExposureLedger
from tests.audit.data import changed, fair, ledgers_log, lists, write_log

MARKET = fair(np.random.default_rng(0), 672, np.ones(60), size=30)
MARKET["score"] -= MARKET["group"].isin(["g1", "g2", "g3"]) * 2


@pytest.fixture(scope="module")
def two_weeks(tmp_path_factory):
    """The ledger may change nothing in the first week, which starts on 1 March."""
    weeks = [
        list(ledgers_log(MARKET, ExposureLedger(max_cost=cost), minutes=30, due="all_hits"))
        for cost in (0, None)
    ]
    return write_log(tmp_path_factory.mktemp("log") / "log", weeks[0][:336] + weeks[1][336:])


@pytest.mark.parametrize("due", ["best_hit", "all_hits"])
def test_the_audit_keeps_the_ledgers_books_pins_and_all(tmp_path, due):
    ledger = ExposureLedger(due=due, half_life_days=1e6)
    records = ledgers_log(MARKET[:3000], ledger, pinned=[0], due=due)
    found = audit_log(write_log(tmp_path / "log", records)).groups()[["due", "received"]]
    assert_allclose(found, ledger.balances().loc[found.index], atol=1e-6)


def test_a_ledger_that_could_not_act_is_not_said_to_have(tmp_path):
    table = lists(*["A" * 25 + "B" * 25] * 200)
    table["score"] = np.where(table["group"] == "A", 100, 1) - table["rank"] / 100
    records = list(ledgers_log(table, ExposureLedger(max_cost=0.001), max_cost=0.001))
    assert sum(one.evenrank.status == "closest" for one in records) > 150
    for one in records:  # as format 2 recorded it
        one.evenrank.policy, one.evenrank.window.prices = {"constraint": "demographic_parity"}, [0]
    audit = audit_log(write_log(tmp_path / "log", (changed(one, format=2) for one in records)))
    assert audit.finding.headline.startswith("“B” results never reach the top 10.")
    assert "could not meet its aim" in " ".join(audit.finding.details)
    assert audit.policy["scope"] == "traffic"


def test_this_period_stands_beside_the_last(audit, two_weeks):
    week = audit(two_weeks, "--since", "2026-03-08", "--until", "2026-03-14").figures
    first = audit(two_weeks, "--until", "2026-03-07").figures
    assert (week["searches"], first["searches"], first["periods"]) == (336, 336, {})
    parts = [x["groups"]["g1"]["received"] / x["groups"]["g1"]["due"] for x in (week, first)]
    assert parts[1] < 0.2 < 0.8 < parts[0]
    for figures in (week, audit(two_weeks).figures):
        assert list(figures["periods"]["seller"]["g1"].values()) == pytest.approx(parts)


def test_one_seller_gets_a_statement_by_week_and_by_query(audit, two_weeks):
    done = audit(two_weeks, "--about", "G1")
    statement, rows = done.figures["statement"], MARKET[MARKET["group"] == "g1"]
    assert done.out.startswith("“g1” was due") and "g2" not in done.out + done.page
    assert statement["due"] == pytest.approx(len(rows) / 30 * (1 / np.log2(np.arange(2, 12))).sum())
    assert statement["searches"] == statement["queries"] == rows["qid"].nunique()
    weeks = pd.DataFrame(statement["by_week"]).set_index("week")
    assert list(weeks.index) == ["2026-02-23", "2026-03-02", "2026-03-09"]
    assert weeks["received"].sum() == pytest.approx(done.figures["groups"]["g1"]["received"])
    most_owed = statement["by_query"][0]
    assert most_owed["due"] > most_owed["received"] and most_owed["query"] in done.page


@pytest.mark.parametrize("key", ["seller", "id"])
def test_sellers_are_regrouped_by_their_name_or_their_listings(audit, two_weeks, tmp_path, key):
    tiers = MARKET.assign(seller=MARKET["group"], id=MARKET["docno"])
    tiers["size"] = np.where(tiers["seller"].isin(["g1", "g2", "g3"]), "small", "large")
    tiers[[key, "size"]].drop_duplicates().to_csv(tmp_path / "tiers.csv", index=False)
    figures = audit(two_weeks, "--groups-from", "tiers.csv", "--group", "size").figures
    counts = {name: row["count"] for name, row in figures["groups"].items()}
    assert counts == tiers["size"].value_counts().to_dict()
    assert figures["periods"]["size"]["small"]["before"] < 0.2
    assert "--groups-from" in audit(two_weeks, "--group", "size").err


def test_a_log_is_divided_by_a_field_of_its_records(audit, two_weeks):
    assert list(audit(two_weeks, "--by", "index").figures["finding"]["by"]) == ["shop"]
    assert "query_attributes" in audit(two_weeks, "--by", "country").err
