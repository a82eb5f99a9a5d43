"""One draw orders the whole window; pages only cut it."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reranker import FairExposure, Reranker, Retriever, load_model
from reranker.config import ServerSettings
from reranker.core.distribution import seed_point
from reranker.proxy.protocol.identity import identify
from reranker.proxy.protocol.visit import Visit
from tests.proxy.conftest import FEATURES, QUERY, WORDS
from tests.proxy.support import proxy_for, send


def search(url, index, text, draw=None, key=None, **body):
    body["query"] = {"multi_match": {**QUERY["multi_match"], "query": text}}
    if draw is not None:
        body["ext"] = {"evenrank": {"draw": draw}}
    return send(url, f"/{index}/_search", body, headers={"X-Evenrank-Key": key} if key else None)


@settings(max_examples=10)
@given(
    text=st.sampled_from(WORDS),
    draw=st.integers(0, 1000),
    sizes=st.lists(st.integers(1, 45), min_size=2, max_size=6),
)
def test_any_paging_gives_one_order(engine_url, proxy, jobs, text, draw, sizes):
    whole = search(proxy, jobs, text, draw, size=240).hits
    starts = np.cumsum([0, *sizes]).tolist()
    pages = [
        search(proxy, jobs, text, draw, size=size, **{"from": start}).hits
        for start, size in zip(starts, sizes, strict=False)
    ]
    assert [hit for page in pages for hit in page] == whole[: sum(sizes)]
    engine = search(engine_url, jobs, text, size=240).hits
    assert whole[40:] == engine[40:]
    assert sorted(hit["_id"] for hit in whole) == sorted(hit["_id"] for hit in engine)
    assert [hit["_score"] for hit in whole] == [hit["_score"] for hit in engine]


def test_display_options_do_not_change_the_draw(proxy, jobs):
    first = search(proxy, jobs, "python", key="visitor")
    shown = {"_source": False, "aggs": {"n": {"max": {"field": "votes"}}}, "from": 10, "size": 3}
    draw = first.json["ext"]["evenrank"]["draw"]
    assert search(proxy, jobs, "python", key="visitor", **shown).json["ext"] == first.json["ext"]
    assert search(proxy, jobs, "python", draw).hits == first.hits
    assert search(proxy, jobs, "python", key="other").json["ext"]["evenrank"]["draw"] != draw


@pytest.mark.parametrize(("key", "length"), [(None, 600), ("constant", 86_400)])
def test_draws_change_once_a_slice_at_staggered_times(key, length):
    def changes(search):
        moments = range(0, 3 * length + 1, length // 100)
        visit = Visit("jobs", {"q": search}, {}, {}, key)
        draws = [identify(visit, ServerSettings(), now).draw for now in moments]
        return [at for at in range(1, len(draws)) if draws[at] != draws[at - 1]]

    schedules = [changes(str(number)) for number in range(20)]
    assert all(np.diff(schedule).tolist() == [100, 100] for schedule in schedules)
    assert len({schedule[0] for schedule in schedules}) > 10


def test_served_scores_and_plans_match_offline_ones(engine_url, client, jobs, modelled, model_file):
    retriever = Retriever(client, jobs, "gender", 40, QUERY, FEATURES)
    table = retriever.transform(pd.DataFrame({"query": ["python data"]}))
    assert table["secret_votes"].isna().any()
    model = load_model(model_file)
    [(rows, plan)] = Reranker(model, FairExposure()).plans(table)
    with proxy_for(engine_url, {jobs: modelled | {"explain": True}}) as url:
        assert "explain" not in search(url, jobs, "python data").json["ext"]["evenrank"]
        answer = search(url, jobs, "python data", ext={"evenrank": {"explain": True}})
    report = answer.json["ext"]["evenrank"]
    served = (
        pd.DataFrame(report["explain"]["window"]).set_index("id").loc[table["docno"].iloc[rows]]
    )
    np.testing.assert_allclose(served["utility"], plan.utilities, rtol=1e-12)
    np.testing.assert_allclose(served["exposure"], plan.exposure, atol=1e-9)
    assert report["model"] == model.version


def test_exposure_across_visitors_is_equal(engine_url, jobs):
    window = search(engine_url, jobs, "python", size=40).hits
    members = Counter(hit["_source"]["gender"] for hit in window)

    def ratio(pages):
        seen = Counter()
        for page in pages:
            for rank, hit in enumerate(page):
                seen[hit["_source"]["gender"]] += 1 / np.log2(rank + 2)
        return seen["group-f"] / members["group-f"] / (seen["group-m"] / members["group-m"])

    assert ratio([window[:10]]) < 0.5
    # Evenly spaced draws, since 60 random ones would miss by 0.05 on many a window.
    seeds = sorted(range(60_000), key=seed_point)[500::1000]
    parity = {"group": "gender", "window": 40, "constraint": "demographic_parity"}
    with proxy_for(engine_url, {jobs: parity}) as proxy:
        served = [search(proxy, jobs, "python", f"{seed:016x}").hits for seed in seeds]
    assert ratio(served) == pytest.approx(1, abs=0.05)
