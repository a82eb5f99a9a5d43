"""Vector search, hybrid search and retrievers: the engine's own matches, in a fair order."""

import json
import math
import random
from statistics import mean

import pytest
from opensearchpy import helpers

from tests.proxy.conftest import MAPPING, generated_jobs
from tests.proxy.shapes import BY_CITY, Q
from tests.proxy.support import ndjson, proxy_for, send, shim_for

WINDOW, COUNT = 40, 240
VECTOR, NORTH = [0.5, 0.5], {"term": {"city": "north"}}
KNN = {"field": "v", "query_vector": VECTOR}
NEAREST = {"knn": {"v": {"vector": VECTOR, "k": 30}}}
NORTHERN = {"knn": {"v": {"vector": VECTOR, "k": 30, "filter": NORTH}}}
FUSIONS = {
    "normalised": {"normalization-processor": {}},
    "by rank": {"score-ranker-processor": {"combination": {"technique": "rrf"}}},
}
RESCORES = [{"window_size": size, "query": {"rescore_query": NORTH}} for size in (50, 30)]
DISPLAY = {"highlight": {"fields": {"title": {}}}, "_source": {"excludes": ["v"]}}
PARITY = {"group": "gender", "window": WINDOW, "constraint": "demographic_parity"}
DRAWN = {"ext": {"evenrank": {"draw": 1}}}


def standard(**options):
    return {"retriever": {"standard": options}}


def hybrids(fusion):
    def hybrid(*queries, **options):
        pipeline = {"phase_results_processors": [FUSIONS[fusion]]}
        return {"query": {"hybrid": {"queries": queries, **options}}, "search_pipeline": pipeline}

    deep = hybrid(Q, NEAREST, pagination_depth=50)
    return {
        f"hybrid {fusion}": hybrid(Q, NEAREST),
        f"deep hybrid {fusion}": deep,
        f"filtered hybrid {fusion}": hybrid({"bool": {"must": Q, "filter": NORTH}}, NORTHERN),
        f"hybrid {fusion}, then a filter": {**deep, "post_filter": NORTH},
    }


# By what they need: a plugin, or the least version of Elasticsearch.
NEEDS = {
    "opensearch-knn": {
        "k-NN": {"query": NEAREST},
        "filtered k-NN": {"query": NORTHERN},
        "k-NN beside text": {"query": {"bool": {"should": [NEAREST, Q]}}},
        "k-NN on display": {"query": {"bool": {"should": [NEAREST, Q]}}, **DISPLAY},
        "k-NN that ties": {"query": {"constant_score": {"filter": NEAREST}}},
        "k-NN by distance": {"query": {"knn": {"v": {"vector": VECTOR, "max_distance": 0.1}}}},
    },
    "opensearch-neural-search": hybrids("normalised") | hybrids("by rank"),
    (8, 14): {
        "knn with no k": {"knn": KNN},
        "filtered knn": {"knn": {**KNN, "k": 60, "num_candidates": 90, "filter": NORTH}},
        "knn beside a query": {"knn": [{**KNN, "num_candidates": 20}], "query": Q},
        "knn query": {"query": {"knn": KNN}},
        "knn query beside text": {"query": {"bool": {"should": [{"knn": KNN}, Q]}}},
        "knn query with candidates": {"query": {"knn": {**KNN, "num_candidates": 7}}},
        "knn retriever": {"retriever": {"knn": {**KNN, "k": 30, "num_candidates": 60}}},
        "standard retriever": standard(query=Q, filter=[NORTH], min_score=0.3),
        "standard retriever that only filters": standard(filter=NORTH),
        "standard retriever of a knn query": standard(query={"knn": KNN}),
    },
    (8, 15): {
        "knn query with k": {"query": {"knn": {**KNN, "k": 30, "filter": NORTH}}},
        "knn query on display": {
            "query": {"dis_max": {"queries": [{"knn": {**KNN, "k": 30}}, Q]}},
            **DISPLAY,
        },
    },
    (8, 18): {"rescorer": {"retriever": {"rescorer": {**standard(query=Q), "rescore": RESCORES}}}},
}
SEARCHES = {name: (need, body) for need, some in NEEDS.items() for name, body in some.items()}


def require(engine, need):
    if isinstance(need, str):
        engine.needs(need)
    elif engine.is_opensearch or engine.version < need:
        pytest.skip(f"only Elasticsearch {need[0]}.{need[1]} and later have this")


@pytest.fixture(scope="module")
def index(engine, client, new_index_name):
    name, rng, settings = new_index_name(), random.Random(1), {"number_of_shards": 2}
    field = {"type": "dense_vector", "dims": 2, "similarity": "l2_norm"}
    if engine.is_opensearch:
        engine.needs("opensearch-knn")
        method = {"name": "hnsw", "engine": "lucene"}  # the others need native libraries
        field = {"type": "knn_vector", "dimension": 2, "method": method}
        settings["knn"] = True
    mappings = {"properties": {**MAPPING["properties"], "v": field}}
    client.indices.create(index=name, body={"settings": settings, "mappings": mappings})
    jobs = [{**job, "v": [rng.random(), rng.random()]} for job in generated_jobs(COUNT)]
    helpers.bulk(client, jobs, index=name, refresh=True)
    client.indices.forcemerge(index=name, max_num_segments=1)  # a later merge could move hits
    client.indices.refresh(index=name)
    return name


@pytest.fixture(scope="module", params=["version known", "version withheld, and top-ups"])
def proxy(request, engine, engine_url, index):
    """Elastic's minimal server has no `GET /`, so the shim gives its version as a full one does."""
    version = {"number": ".".join(map(str, engine.version))}
    version |= {"distribution": "opensearch"} if engine.is_opensearch else {}
    answer, settings = (200, json.dumps({"version": version}).encode()), PARITY
    if request.param != "version known":
        answer, settings = (403, b"{}"), PARITY | {"key": "sku", "shares": "matches"}
    with shim_for(engine_url) as shim:
        shim.before = lambda request: request.path == "/" and answer
        with proxy_for(shim.url, {index: settings}) as url:
            yield url


def engines_list(url, path, body):
    """The hits of the engine's own pages of ten, as far as it gives them."""
    hits = []
    while (page := send(url, path, {**body, "from": len(hits)})).code == 200 and page.hits:
        hits += page.hits
    return hits


def unplaced(hits):
    return sorted(json.dumps({**hit, "_score": None, "_rank": None}) for hit in hits)


@pytest.mark.parametrize("name", SEARCHES)
def test_only_the_order_differs_from_the_engines(name, engine, engine_url, proxy, index):
    need, body = SEARCHES[name]
    require(engine, need)
    path, body = f"/{index}/_search", {**body, "aggs": BY_CITY}
    direct, ours = send(engine_url, path, body), send(proxy, path, body | DRAWN)
    assert (direct.code, "reason" in ours.status) == (200, False), ours.status
    assert [hit["_score"] for hit in ours.hits] == [hit["_score"] for hit in direct.hits]
    assert ours.json["hits"]["total"] == direct.json["hits"]["total"]
    assert ours.json["aggregations"] == direct.json["aggregations"]
    batch = send(proxy, "/_msearch", ndjson({"index": index}, body | DRAWN))
    assert batch.json["responses"][0]["hits"] == ours.json["hits"]


@pytest.mark.parametrize("name", SEARCHES)
def test_a_walk_shows_the_engines_hits_once_each(name, engine, engine_url, proxy, index):
    need, body = SEARCHES[name]
    require(engine, need)
    path = f"/{index}/_search"
    walked = engines_list(proxy, path, body | DRAWN)
    if hybrid := body.get("query", {}).get("hybrid"):  # the engine pages only with a stated depth
        body = {**body, "query": {"hybrid": {"pagination_depth": 10, **hybrid}}}
    assert unplaced(walked) == unplaced(engines_list(engine_url, path, body))


@pytest.mark.parametrize("name", ["k-NN", "deep hybrid by rank", "filtered knn"])
def test_groups_get_even_exposure(name, engine, engine_url, index):
    need, body = SEARCHES[name]
    require(engine, need)
    seen = {"group-f": [], "group-m": [], None: []}
    with proxy_for(engine_url, {index: PARITY}) as url:
        for draw in range(100):
            drawn = {**body, "size": WINDOW, "ext": {"evenrank": {"draw": draw}}}
            for rank, hit in enumerate(send(url, f"/{index}/_search", drawn).hits, 1):
                seen[hit["_source"]["gender"]].append(1 / math.log2(1 + rank) if rank <= 10 else 0)
    assert mean(seen["group-f"]) == pytest.approx(mean(seen["group-m"]), rel=0.1)


def test_a_rescorer_gives_its_whole_window(engine, proxy, index):
    need, body = SEARCHES["rescorer"]
    require(engine, need)
    assert send(proxy, f"/{index}/_search", body).json["ext"]["evenrank"]["window"] == 30


def test_a_sort_and_a_cursor_inside_a_retriever_are_as_at_the_top(engine, engine_url, proxy, index):
    require(engine, (8, 14))
    path, by_salary = f"/{index}/_search", standard(query=Q, sort=["salary", "sku"])
    answer = send(proxy, path, by_salary)
    assert answer.status == "skipped; reason=sort"
    assert answer.hits == send(engine_url, path, by_salary).hits

    options, walked = {"query": Q, "sort": ["_score", "sku"]}, []
    whole = send(proxy, path, {**options, "size": COUNT} | DRAWN)
    for _ in range(len(whole.hits) // 10 + 1):
        page = send(proxy, path, standard(**options) | DRAWN)
        walked += page.ids
        options["search_after"] = page.hits[-1]["sort"]
    assert walked == whole.ids != send(engine_url, path, {"query": Q, "size": COUNT}).ids


def test_diversified_hits_are_chosen_from_the_callers_own_candidates(
    engine, engine_url, client, proxy, index
):
    if not engine.is_opensearch or engine.version < (3, 3):
        pytest.skip("only OpenSearch 3.3 and later have this")
    factories = {"cluster.search.enabled_system_generated_factories": ["*"]}
    client.cluster.put_settings(body={"transient": factories})
    try:
        path, body = f"/{index}/_search", {"query": NEAREST, "ext": {"mmr": {"diversity": 0.5}}}
        direct, ours = send(engine_url, path, body), send(proxy, path, body)
    finally:
        client.cluster.put_settings(body={"transient": dict.fromkeys(factories)})
    assert ours.json["hits"]["total"] == direct.json["hits"]["total"]
    assert (ours.json["ext"]["evenrank"]["window"], len(ours.hits)) == (30, 10)
