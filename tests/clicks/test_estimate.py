"""Estimates of another order's clicks, against the truth that generated the log."""

import numpy as np
import pandas as pd
import pytest

from reranker.clicks import click_table, simulate_clicks
from reranker.clicks.estimate import ClickModel, change_if_sorted
from reranker.features import Provenance
from tests.clicks.logs import judged

SEEN = 1 / np.arange(1, 11)


def planted(seed, shuffle, clicks=1245, queries=300, noise=None):
    """A log with about that many clicks, new scores, and their true change in clicks.

    Without `noise`, the new scores earn about 10% more.
    """
    rng = np.random.default_rng(seed)
    table = judged(queries, 10, seed)
    table["score"] = table["quality"] + 1.2 * table["hype"]
    chance = 0.05 + 0.95 * table["label"]
    log = simulate_clicks(
        table.assign(pair=table.index),
        searches=int(clicks / 1.3),
        shuffle=shuffle,
        random_state=rng,
    )
    luck = rng.normal(size=len(table))

    def with_noise(noise):
        scores = table["quality"] + noise * luck
        ranks = scores.groupby(table["qid"]).rank(ascending=False).astype(int).to_numpy() - 1
        new, old = SEEN[ranks[log["pair"]]], SEEN[log["position"] - 1]
        return scores, ranks, (chance[log["pair"]] @ new) / (chance[log["pair"]] @ old) - 1

    tried = map(with_noise, np.linspace(0.4, 1.4, 11) if noise is None else [noise])
    scores, ranks, truth = min(tried, key=lambda one: abs(one[2] - 0.1))
    return log, table.assign(new=scores, new_rank=ranks), truth


def from_the_log(log, table):
    pairs, queries = log["pair"].to_numpy(), pd.factorize(table["qid"])[0]
    model = ClickModel.fit(queries, pairs, log["position"].to_numpy() - 1, log["click"].to_numpy())
    return model.change(model.looks_in(pairs, table["new_rank"].to_numpy()[pairs]))


def from_the_click_table(log, table):
    made = click_table(log[["search_id", "qid", "docno", "position", "click"]]).table
    rows = made.merge(table[["qid", "docno", "new"]])
    offsets = np.append(0, rows.groupby("qid").size().cumsum())
    columns = (rows[f"logged_{name}"].to_numpy() for name in ("clicks", "looks", "rank"))
    return change_if_sorted(
        rows["new"].to_numpy(), offsets, *columns, Provenance.of(made).attention
    )


@pytest.mark.parametrize("estimate", [from_the_log, from_the_click_table])
def test_a_model_that_earns_a_tenth_more_is_never_called_worse(estimate):
    held = 0
    for seed in range(12):
        log, table, truth = planted(seed, shuffle=seed % 3 / 4)  # 0 never moves a document
        found = estimate(log, table)
        assert truth == pytest.approx(0.1, abs=0.02)
        assert found.high > 0
        held += found.low < truth < found.high
    assert held >= 11


@pytest.mark.parametrize("estimate", [from_the_log, from_the_click_table])
@pytest.mark.parametrize("noise", [0.1, 30])
def test_a_large_log_tells_better_from_worse(estimate, noise):
    log, table, truth = planted(0, shuffle=0.5, clicks=10_000, noise=noise)
    found = estimate(log, table)
    assert found.low < truth < found.high
    assert np.sign(found.low) == np.sign(found.high) == np.sign(truth)


def test_an_order_is_no_change_from_itself_and_unseen_documents_widen_or_void_the_estimate():
    log, table, _ = planted(0, shuffle=0.5)
    pairs, ranks = log["pair"].to_numpy(), log["position"].to_numpy() - 1
    model = ClickModel.fit(pd.factorize(table["qid"])[0], pairs, ranks, log["click"].to_numpy())
    same = model.change(model.looks_in(pairs, ranks))
    assert (same.change, same.low, same.high, same.unsupported) == (0, 0, 0, 0)
    last = model.change(model.looks_in(np.where(ranks == 9, -1, pairs), ranks))
    assert last.change < 0 < last.high
    first = model.change(model.looks_in(np.where(ranks == 0, -1, pairs), ranks))
    assert first.unsupported > 0.2
    assert np.isnan([first.change, first.low, first.high]).all()
