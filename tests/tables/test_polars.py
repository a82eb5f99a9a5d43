"""Every public function that takes a pandas DataFrame gives the same for a polars one."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal

from indexer import index_documents
from reranker import FairExposure, FairStar, Reranker, Retriever
from reranker.audit import compare
from reranker.clicks import click_table, simulate_clicks
from reranker.config import parse_settings
from reranker.training import fair_labels

rng = np.random.default_rng(0)
JUDGED = pd.DataFrame(
    {
        "qid": np.arange(200) // 20,
        "docno": np.arange(200),
        "group": rng.choice(["f", "m"], 200),
        "label": rng.integers(0, 3, 200),
        "score": rng.random(200),
        "skill": rng.random(200),
    }
)
FAIR = Reranker(policy=FairExposure())
CALLS = {
    "transform": lambda of: FAIR.transform(of(JUDGED), random_state=0),
    "compare": lambda of: compare(of(JUDGED), of(JUDGED[["qid", "docno", "label"]])).overall,
    "fair_labels": lambda of: fair_labels(of(JUDGED), FairStar(["f"], depth=None)),
    "simulate_clicks": lambda of: simulate_clicks(of(JUDGED), searches=50, random_state=0),
    "click_table": lambda of: click_table(of(CALLS["simulate_clicks"](pd.DataFrame))).table,
}


@pytest.mark.parametrize("name", CALLS)
def test_offline_calls(name):
    assert_frame_equal(CALLS[name](pl.from_pandas), CALLS[name](pd.DataFrame))


def test_retrieval(client, engine_url, new_index_name):
    name = new_index_name()
    index_documents(client, [{"id": 1, "job": "chef", "sex": "f"}], index=name, group="sex")
    settings = parse_settings({"cluster": {"url": engine_url}, "indices": {name: {"group": "sex"}}})
    retriever = Retriever.from_settings(settings)
    for call in (retriever.transform, retriever.describe):
        found = call(pl.DataFrame({"query": ["chef"], "docno": [1]}))
        assert found[["docno", "group"]].to_numpy().tolist() == [["1", "f"]]
