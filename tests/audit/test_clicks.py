"""Estimates from click logs, against the truth that generated them."""

import json

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

from reranker import Reranker, write_table
from reranker.audit import audit_log, compare
from reranker.clicks import simulate_clicks
from reranker.training import DELTR
from tests.audit.data import biased, changed, engines_page, impressions, write_log

SEEN = 1 / np.arange(1, 11)  # steeper than the audit's own curve


def judged(seed, noise, queries=40, size=10):
    """`signal` is the label with `noise`; the engine's score has about 1."""
    table = biased(queries, size, seed=seed)
    table["label"] = np.maximum(table["label"], table.index % size == 0)
    rng = np.random.default_rng(seed + 100)
    table["score"] = 10 + table["label"] + rng.normal(size=len(table))
    return table.assign(signal=table["label"] + noise * rng.normal(size=len(table)))


@pytest.fixture(scope="module")
def model():
    return DELTR(gamma=0).fit(judged(0, 0.3)[["qid", "docno", "label", "signal"]]).model_


def true_change(log, table):
    """In expected clicks, if each search's results were sorted by `signal`."""
    chance = 0.05 + 0.95 * log["docno"].map(table.set_index("docno")["label"]) / 2
    places = log.groupby("search_id")["signal"].rank(ascending=False).astype(int)
    return (chance @ SEEN[places - 1]) / (chance @ SEEN[log["position"] - 1]) - 1


def test_over_twenty_logs_the_sign_is_right_and_the_interval_holds_the_truth(model):
    held, decided = 0, set()
    for seed, noise in enumerate(np.geomspace(0.2, 6, 20)):
        table = judged(seed, noise)
        log = simulate_clicks(table, searches=1200, shuffle=seed % 4 / 3, random_state=seed)
        found = compare(log, None, {"new": Reranker(model)}).overall.loc["new"]
        low, high = found["clicks_change_low"], found["clicks_change_high"]
        truth = true_change(log, table)
        held += low <= truth <= high
        if not low <= 0 <= high:
            assert np.sign(low) == np.sign(truth)
            decided.add(np.sign(truth))
    assert held >= 17
    assert decided == {-1, 1}


@pytest.mark.parametrize("name", ["click", "label"])
def test_clicks_given_as_labels_do_not_favour_the_logged_order(audit, tmp_path, model, name):
    table = judged(1, 0.5)
    log = simulate_clicks(table, searches=1500, shuffle=0.7, random_state=0)
    write_table(log.rename(columns={"click": name}), tmp_path / "log.csv")
    model.save(tmp_path / "better.json")
    done = audit("log.csv", "--column", f"label={name}", "--model", "better.json")
    found = done.figures["stages"]["model"]["overall"]
    assert 0 < found["clicks_change_low"] < true_change(log, table) < found["clicks_change_high"]
    assert (found["ndcg_change"], found["unsupported_share"]) == (None, 0)
    assert "Clicks would change by +" in done.page


def test_a_log_that_never_showed_what_a_model_prefers_gives_no_estimate(model):
    table = judged(2, 0.1, size=30)
    position = table.groupby("qid")["score"].rank(ascending=False)
    log = table.assign(search_id=table["qid"], position=position.where(position <= 10))
    log["click"] = (log.pop("label") > 0) & (position <= 3)
    audit = compare(log, None, {"new": Reranker(model)})
    found = audit.overall.loc["new"]
    assert found["unsupported_share"] > 0.2
    assert found.filter(like="clicks_change").isna().all()
    assert "cannot say how clicks would change" in audit.findings["new"].details[2]


def write_clicks(path, records, table):
    """Click on the pages; return each page's expected number of clicks."""
    rng, labels = np.random.default_rng(0), table.set_index("docno")["label"].to_dict()
    events, expected = [], []
    for record in records:
        hits = np.array(record.query_response_hit_ids)
        chances = SEEN * [0.05 + 0.95 * labels[docno] / 2 for docno in hits]
        expected.append(chances.sum())
        events += [
            {
                "action_name": "click",
                "query_id": record.query_id,
                "event_attributes": {"object": {"object_id": docno}},
            }
            for docno in hits[rng.random(10) < chances].tolist()
        ]
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    return np.array(expected)


def test_a_model_is_tried_on_the_proxys_log_and_its_events(audit, tmp_path, model):
    table = judged(3, 0.3, size=12)
    table["score"] -= table["group"] == "women"  # so that the fair stage varies the order
    signal, records = table.set_index("docno")["signal"].to_dict(), []
    for record in impressions(table, repeats=50):
        window = record.evenrank.window
        features = {"signal": [signal[docno] for docno in window.ids]}
        records.append(changed(record, window=replace(window, features=features)))
    (tmp_path / "logs").mkdir()
    write_log(tmp_path / "logs/impressions-1.jsonl", records)
    logged = write_clicks(tmp_path / "logs/events.jsonl", records, table).mean()
    best = table.sort_values("signal", ascending=False).groupby("qid").head(10)
    new = (0.05 + 0.95 * best["label"] / 2) @ SEEN[best.groupby("qid").cumcount()] / 40
    model.save(tmp_path / "new.json")
    figures = audit("logs", "--model", "new.json", "--constraint", "demographic_parity").figures
    assert list(figures["stages"]) == ["retrieval", "served", "model", "fair"]
    found = figures["stages"]["model"]["overall"]
    assert found["clicks_change_low"] < new / logged - 1 < found["clicks_change_high"]
    assert min(found["clicks_change"], new / logged - 1) > 0.1
    assert figures["stages"]["fair"]["overall"]["within_query_ratio"] == pytest.approx(1, abs=0.01)
    assert (figures["simulated"], figures["real"]) == (True, "served")


def test_arms_are_compared_on_exposure_and_clicks(tmp_path):
    table = biased(queries=20, size=30)
    table["score"] += 4 * table["label"] - 2 * (table["group"] == "women")
    table.loc[table["group"] == "women", "label"] = 0  # so that parity costs clicks
    records = [
        changed(one, policy_name="lift", assigned=True)
        if number % 3
        else engines_page(one, "control", policy_name="none", assigned=True)
        for number, one in enumerate(impressions(table, repeats=90))
    ]
    opted_out = engines_page(records[1], "opted_out", with_window=False, policy_name="none")
    expected = write_clicks(tmp_path / "events.jsonl", records, table)
    path = write_log(tmp_path / "log", [*records, opted_out])
    audit = audit_log(path, events=tmp_path / "events.jsonl")
    arms = pd.DataFrame(json.loads(audit.to_json())["arms"]).T
    assert arms[["baseline", "searches", "coverage"]].to_numpy().tolist() == [
        [True, 600, 0],
        [False, 1200, 1],
    ]
    lift, engines = arms.loc["lift"], compare(table).overall["exposure_ratio"].item()
    assert arms.loc["none", "exposure_ratio"] == pytest.approx(engines)
    assert 0 < lift["exposure_ratio_change_low"] < 1 - engines
    truth = np.delete(expected, np.s_[::3]).mean() / expected[::3].mean() - 1
    assert lift["clicks_change_low"] < truth < lift["clicks_change_high"] < 0
    assert 'id="arms"' in audit.to_html()
