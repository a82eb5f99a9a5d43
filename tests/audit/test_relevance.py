"""Relevance measures against trec_eval's published output and ir_measures."""

import ir_measures
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from reranker import read_table
from reranker.audit import compare
from reranker.core.measures import ndcg, rank_order
from tests.audit.data import biased, lists


@pytest.mark.parametrize("k", [5, 10, 100, 1000])
def test_trec_evals_own_output_is_reproduced(public_data, k):
    folder = public_data / "trec-eval"
    published = pd.read_csv(folder / "out.test.aq", sep=r"\s+", names=["measure", "qid", "value"])
    run = read_table(folder / "results.test")
    audit = compare(run.assign(group=run["docno"].str[:2]), read_table(folder / "qrels.test"), k=k)
    for ours, theirs in (("ndcg", f"ndcg_cut_{k}"), ("precision", f"P_{k}")):
        expected = published[published["measure"] == theirs].set_index("qid")["value"].astype(float)
        found = audit.by_query.set_index("qid")[ours]
        assert_allclose(found, expected[found.index], atol=5e-5)
        assert audit.overall[ours].item() == pytest.approx(expected["all"], abs=5e-5)


@pytest.mark.parametrize("k", [1, 10, 50])
def test_ir_measures_agrees_with_unjudged_unretrieved_and_negative_labels(k):
    table = biased(queries=20, size=40)
    table.loc[table.index % 7 == 0, "label"] = -1
    qrels = table.sample(frac=0.8, random_state=0)[["qid", "docno", "label"]]
    run = table.sample(frac=0.7, random_state=1).drop(columns="label")
    ours = compare(run, qrels, k=k).by_query.set_index("qid")
    names = {"qid": "query_id", "docno": "doc_id", "label": "relevance"}
    measures = {ir_measures.nDCG @ k: "ndcg", ir_measures.P @ k: "precision"}
    theirs = list(
        ir_measures.iter_calc(measures, qrels.rename(columns=names), run.rename(columns=names))
    )
    assert len(theirs) == 40
    for metric in theirs:
        assert ours.loc[metric.query_id, measures[metric.measure]] == pytest.approx(metric.value)


def test_a_query_with_nothing_relevant_is_left_out_and_one_that_missed_it_scores_zero():
    qrels = pd.DataFrame(
        {"qid": ["q0", "q1", "q2"], "docno": ["d0-0", "d1-0", "elsewhere"], "label": [1, 0, 1]}
    )
    audit = compare(lists("AB", "AB", "AB"), qrels)
    assert_allclose(audit.by_query["ndcg"], [1, np.nan, 0])
    assert audit.overall["ndcg"].item() == 0.5
    assert any("1 search with nothing relevant" in note for note in audit.notes)


@given(st.lists(st.lists(st.sampled_from([0.0, 1.0, 2.5, -3.0, np.nan]), max_size=6), max_size=6))
def test_flat_functions_agree_with_one_query_at_a_time(queries):
    values = np.array([value for query in queries for value in query])
    offsets = np.cumsum([0, *map(len, queries)])
    order, scores = rank_order(values, offsets), ndcg(values, offsets, 3)
    for query, start, score in zip(queries, offsets, scores, strict=False):
        expected = sorted(range(len(query)), key=lambda i: np.nan_to_num(-query[i], nan=99))
        assert (order[start : start + len(query)] - start).tolist() == expected
        worth = [value if value > 0 else 0 for value in query]
        got, best = (
            sum(gain / np.log2(2 + rank) for rank, gain in enumerate(gains[:3]))
            for gains in (worth, sorted(worth, reverse=True))
        )
        assert_allclose(score, got / best if best else np.nan)
