import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from indexer.errors import EvenrankError
from reranker.clicks import click_table, simulate_clicks
from tests.clicks.logs import judged

RANKS = np.arange(1, 11)
LOG_CURVE = 1 / np.log2(1 + RANKS)
CURVES = {
    "1/rank": 1 / RANKS,
    "geometric": 0.8 ** (RANKS - 1),
    "a fold after rank 4": np.where(RANKS <= 4, 1, 0.4) / np.sqrt(RANKS),
    "none": np.ones(10),
}


def simulated(queries=100, searches=20_000, **options):
    table = judged(queries)[["qid", "docno", "label", "score", "quality"]]
    return simulate_clicks(table, searches=searches, random_state=1, **options)


@pytest.mark.parametrize("curve", CURVES.values(), ids=list(CURVES))
def test_attention_is_recovered_within_a_tenth(curve):
    bias = click_table(simulated(attention=curve)).bias
    assert_allclose(bias.attention, curve, rtol=0.1)
    assert bias.attention[0] == 1
    assert (np.diff(bias.attention) <= 0).all()
    assert bias.estimated[1:].all()


def test_a_ranker_that_favours_relevant_documents_and_three_searches_a_query():
    table = judged(6000, 10).assign(score=lambda table: table["quality"])
    log = simulate_clicks(table, searches=18_000, shuffle=1, random_state=0)
    assert_allclose(click_table(log).attention, 1 / RANKS, rtol=0.1)
    click_rate = log.groupby("position")["click"].mean()
    assert click_rate[10] / click_rate[1] < 0.03


def test_plenty_of_data_gives_what_a_general_optimiser_gives():
    log = simulated(queries=3, shown=4, shuffle=2, searches=30_000)
    cells = log.groupby(["qid", "docno", "position"])["click"].agg(["size", "sum"]).unstack()
    shown, clicks = (cells[name].fillna(0).to_numpy() for name in ("size", "sum"))

    def poisson_loss(logs):
        log_rate = np.r_[0, logs[:3]] + logs[3:, None]
        return (shown * np.exp(log_rate) - clicks * log_rate).sum()

    best = minimize(poisson_loss, np.zeros(3 + len(shown))).x
    assert_allclose(click_table(log).attention[1:], np.exp(best[:3]), rtol=0.03)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"shuffle": 0}, "no clicked document was shown at two"), ({"searches": 25}, "only")],
)
def test_a_log_that_cannot_identify_the_bias_says_so(options, reason):
    result = click_table(simulated(**{"queries": 5, "searches": 2000} | options))
    assert_allclose(result.attention, LOG_CURVE)
    assert f"cannot identify position bias: {reason}" in result.summary()


def test_ranks_that_never_vary_follow_the_stated_curve():
    rng = np.random.default_rng(0)
    searches = 3000
    documents = np.tile(np.arange(10), (searches, 1))
    documents[::2, :2] = [1, 0]
    log = pd.DataFrame(
        {
            "search_id": np.repeat(np.arange(searches), 10),
            "qid": "q",
            "docno": documents.ravel(),
            "position": np.tile(RANKS, searches),
            "click": (rng.random((searches, 10)) < 0.8 / RANKS**2).ravel(),
        }
    )
    result = click_table(log)
    assert result.bias.estimated.tolist() == [False, True] + [False] * 8
    assert_allclose(result.attention[1:], 0.25 * LOG_CURVE[1:] / LOG_CURVE[1], rtol=0.1)
    assert "8 of 10 ranks, the first being rank 3" in result.summary()


def test_deep_pages_with_few_clicks_get_positive_falling_attention():
    log = simulate_clicks(judged(3, 260), searches=150, shown=250, random_state=0)
    attention = np.array(click_table(log).attention)
    assert len(attention) == 250
    assert attention[-1] > 0
    assert (np.diff(attention) <= 0).all()


def test_the_fair_stage_gets_no_attention_for_a_page_that_few_open():
    log = simulated(searches=2000)
    search = pd.factorize(log["search_id"])[0]
    opens_page_2, has_few_results = search % 5 == 0, search % 7 == 0
    last = np.where(has_few_results, 3, np.where(opens_page_2, 10, 5))
    result = click_table(log[log["position"] <= last])
    assert len(result.bias.attention) == 10
    assert result.attention == result.bias.attention[:5].tolist()
    assert len(click_table(log[log["position"] != 7]).attention) == 10
    assert len(click_table(log[(log["position"] == 1) | opens_page_2]).attention) == 10


def test_a_second_pages_top_does_not_lift_the_first_pages_foot():
    curve = np.tile(1 / RANKS[:5], 2)
    log = simulated(attention=np.ones(10))
    log["click"] *= np.random.default_rng(0).random(len(log)) < curve[log["position"] - 1]
    opens_page_2 = pd.factorize(log["search_id"])[0] % 3 == 0
    bias = click_table(log[(log["position"] <= 5) | opens_page_2]).bias
    assert_allclose(bias.attention, curve, rtol=0.15)


def test_simulated_clicks_follow_attention_and_labels():
    table = judged(5)
    log = simulate_clicks(table, searches=20_000, shown=3, noise=0.2, random_state=0)
    assert "label" not in log
    assert log.groupby("search_id")["docno"].nunique().eq(3).all()
    rates = log.merge(table[["qid", "docno", "label"]]).groupby(["label", "position"])["click"]
    assert_allclose(rates.mean().unstack(), np.outer([0.2, 1], [1, 1 / 2, 1 / 3]), atol=0.02)
    assert log.equals(simulate_clicks(table, searches=20_000, shown=3, noise=0.2, random_state=0))


@pytest.mark.parametrize("wrong", [{"searches": 0}, {"noise": 1}, {"shuffle": -1}, {"shown": 0}])
def test_the_simulator_names_a_bad_argument(wrong):
    with pytest.raises(EvenrankError, match=next(iter(wrong))):
        simulate_clicks(judged(2), **{"searches": 5} | wrong)
