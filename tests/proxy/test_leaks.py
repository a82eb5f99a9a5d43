"""A caller sees what their own search finds: no more, no less, and nothing of ours."""

import gzip
import json
from base64 import b64encode

import pytest
from opensearchpy import helpers

from tests.proxy.conftest import MAPPING, generated_jobs
from tests.proxy.shapes import BY_CITY, INNER, NAMED, TOP_HITS, Q
from tests.proxy.support import ndjson, proxy_for, routing_apart_from, send

KEYWORDS = {"properties": {name: {"type": "keyword"} for name in ("twin", "tenant", "g")}}
NDJSON = {"Content-Type": "application/x-ndjson"}


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("by", ["alias", "query"])
def test_tenants_with_the_same_ids_stay_apart(side, by, engine_url, client, load, new_index_name):
    target = load([], KEYWORDS, shards=2)
    tenants = ["a", routing_apart_from("a", client, target)]
    documents = [
        {"_id": str(n), "_routing": owner, "twin": str(n), "tenant": owner, "g": "xy"[n > 30]}
        for owner in tenants
        for n in range(50)
    ]
    helpers.bulk(client, documents, index=target, refresh=True)
    tenant = tenants[side]
    own = {"term": {"tenant": tenant}}
    if by == "alias":
        index, target = target, new_index_name()
        client.indices.put_alias(index=index, name=target, body={"filter": own})
    with proxy_for(engine_url, {target: {"group": "g", "key": "twin"}}) as url:
        for draw in range(5):
            body = {
                "ext": {"evenrank": {"draw": draw}},
                **({"query": own} if by == "query" else {}),
            }
            for shown in ({}, {"version": True}):
                answer = send(url, f"/{target}/_search", body | shown)
                assert answer.is_ranked
                assert [hit["_source"]["tenant"] for hit in answer.hits] == [tenant] * 10


def test_a_key_that_names_another_tenants_document_does_not_fetch_it(engine_url, client, load):
    """The two documents have the same key and sequence number, on different shards."""
    index = load([], KEYWORDS, shards=2)

    def shard_of(docno):
        return client.search_shards(index=index, routing=docno)["shards"][0][0]["shard"]

    ids = [str(n) for n in range(20)]
    first, second = ([docno for docno in ids if shard_of(docno) == shard] for shard in (0, 1))
    for docno in (*first[:2], *second[:1]):
        document = {"twin": docno, "tenant": "theirs", "g": "x"}
        client.index(index=index, id=docno, body=document, refresh=True)
    with proxy_for(engine_url, {index: {"group": "g", "key": "twin"}}) as url:
        impostor = {"twin": first[1], "tenant": "mine", "g": "y"}
        client.index(index=index, id=second[1], body=impostor, refresh=True)
        for shown in ({}, {"version": True}):
            body = {"query": {"term": {"tenant": "mine"}}, **shown}
            assert send(url, f"/{index}/_search", body).ids == [second[1]]


def test_a_completion_suggester_shows_its_own_documents(engine_url, load):
    index = load(generated_jobs(40), {**MAPPING, "_source": {"excludes": ["gender"]}})
    body = {"query": Q, "suggest": {"s": {"prefix": "py", "completion": {"field": "typed"}}}}
    with proxy_for(engine_url, {index: {"group": "gender"}}) as url:
        answer = send(url, f"/{index}/_search", body)
    theirs = send(engine_url, f"/{index}/_search", body).json["suggest"]
    assert theirs["s"][0]["options"]
    assert (answer.status, answer.json["suggest"]) == ("fair", theirs)
    assert b"gender" not in answer.raw


def test_a_part_of_the_answer_that_we_do_not_know_comes_from_the_callers_search(
    engine_url, shim, jobs
):
    def with_a_plugins_part(request):
        if request.is_window:
            answer = send(engine_url, request.path, request.body).json
            return 200, json.dumps({**answer, "extra": answer["hits"]["hits"][:1]}).encode()
        return None

    with proxy_for(shim.url, {jobs: {"group": "gender"}}) as url:
        shim.before = with_a_plugins_part
        answer = send(url, f"/{jobs}/_search", {"query": Q, "_source": False})
    assert (answer.status, len(answer.hits)) == ("fair", 10)
    assert b"gender" not in answer.raw


def test_a_collapsing_pipeline_gives_its_hits(engine_url, load, with_pipeline):
    documents = [{**job, "employer": f"e{n % 6}"} for n, job in enumerate(generated_jobs(120))]
    index = load(documents, MAPPING, shards=2)
    collapse = [{"collapse": {"field": "employer"}}, {"truncate_hits": {}}]
    oversample = [{"oversample": {"sample_factor": 5}}]
    with_pipeline(index, {"request_processors": oversample, "response_processors": collapse})
    with proxy_for(engine_url, {index: {"group": "gender"}}) as url:
        answer = send(url, f"/{index}/_search", {"query": Q})
    direct = send(engine_url, f"/{index}/_search", {"query": Q})
    assert (len(direct.ids), sorted(answer.ids)) == (6, sorted(direct.ids))
    assert answer.is_ranked
    assert answer.json["ext"]["evenrank"]["window"] == 6


@pytest.mark.parametrize("most", [10, 15, 25])
def test_a_pipeline_that_cuts_each_answer_loses_no_later_hit(most, engine_url, load, with_pipeline):
    index = load(generated_jobs(80), MAPPING)
    with_pipeline(index, {"response_processors": [{"truncate_hits": {"target_size": most}}]})

    def walk(url):
        pages = [{"query": Q, "from": start} for start in range(0, 80, 10)]
        return [
            docno
            for page in pages
            for docno in send(url, f"/{index}/_search?preference=visitor", page).ids
        ]

    with proxy_for(engine_url, {index: {"group": "gender"}}) as url:
        assert sorted(walk(url)) == sorted(walk(engine_url))


def test_a_pipeline_that_is_set_while_we_serve_loses_no_hit(engine_url, load, with_pipeline):
    index = load(generated_jobs(80), MAPPING)
    with proxy_for(engine_url, {index: {"group": "gender"}}) as url:
        with_pipeline(index, {"response_processors": [{"collapse": {"field": "city"}}]})
        answer = send(url, f"/{index}/_search", {"query": Q})
    assert sorted(answer.ids) == sorted(send(engine_url, f"/{index}/_search", {"query": Q}).ids)


def test_a_pipeline_that_needs_the_source_does_not_stop_the_start(engine_url, load, with_pipeline):
    index = load(generated_jobs(40), MAPPING)
    rename = {"rename_field": {"field": "city", "target_field": "town"}}
    with_pipeline(index, {"response_processors": [rename]})
    with proxy_for(engine_url, {index: {"group": "gender", "key": "sku"}}) as url:
        answer = send(url, f"/{index}/_search", {"query": Q})
    assert (answer.status, ["town" in hit["_source"] for hit in answer.hits]) == (
        "fair",
        [True] * 10,
    )


@pytest.mark.parametrize("path", ["/allowed/_msearch", "/_msearch"])
def test_an_index_in_the_body_is_refused_as_it_is_without_us(path, shim, jobs):
    """The gateway checks the URL, and the cluster refuses any index in the body."""
    refusal = b'{"error": "explicit index in multi search is not allowed", "status": 400}'
    with proxy_for(shim.url, {jobs: {"group": "gender"}}) as url:
        shim.before = lambda request: b'"index"' in request.body and (400, refusal)
        shim.seen.clear()
        answer = send(url, path, ndjson({"index": jobs}, {"query": Q}), headers=NDJSON)
    assert (answer.code, answer.raw) == (400, refusal)
    assert not any(jobs in request.path for request in shim.seen if request.method == "POST")


def test_a_batch_that_passes_through_loses_our_keys(engine_url, shim, jobs):
    lines = ndjson({"index": jobs}, {"query": Q, "ext": {"evenrank": {"draw": 1}, "ubi": {}}})
    zipped = NDJSON | {"Content-Encoding": "gzip"}
    with proxy_for(shim.url, {jobs: {"group": "gender"}}) as url:
        shim.before = lambda request: b"match_none" in request.body and (403, b"{}")
        [answer] = send(url, "/_msearch", gzip.compress(lines), headers=zipped).json["responses"]
    assert answer["hits"] == send(engine_url, f"/{jobs}/_search", {"query": Q}).json["hits"]


def test_a_misspelt_option_is_named(proxy, jobs):
    answer = send(proxy, f"/{jobs}/_search", {"ext": {"evenrank": {"darw": 1}}})
    assert answer.code == 400
    assert "'darw'. Did you mean 'draw'?" in answer.json["error"]["reason"]
    report = send(proxy, f"/{jobs}/_search", {"query": Q}).json["ext"]["evenrank"]
    again = send(proxy, f"/{jobs}/_search", {"query": Q, "ext": {"evenrank": report}})
    assert again.json["ext"]["evenrank"] == report


@pytest.mark.parametrize("ext", [{"ubi": {"query_id": "q-1"}}, {"evenrank": {"draw": 1}}])
def test_our_extensions_do_no_harm_on_other_indices(ext, engine_url, proxy, one_shard_jobs):
    path, body = f"/{one_shard_jobs}", {"query": Q, "ext": ext}
    expected = send(engine_url, f"{path}/_search", {"query": Q}).hits
    answer = send(proxy, f"{path}/_search", body)
    assert (answer.status, answer.hits) == ("skipped; reason=not_configured", expected)
    assert answer.json.get("ext", {}).get("ubi") == ext.get("ubi")
    batch = send(proxy, f"{path}/_msearch", ndjson({}, body), headers=NDJSON)
    assert batch.json["responses"][0]["hits"]["hits"] == expected


def test_a_ubi_plugin_still_gets_the_searches_that_are_not_ours(shim, jobs, one_shard_jobs):
    with proxy_for(shim.url, {jobs: {"group": "gender"}}) as url:
        shim.before = lambda request: b'"ubi"' in request.body and (200, b'{"plugin": true}')
        answer = send(url, f"/{one_shard_jobs}/_search", {"ext": {"ubi": {}}})
    assert answer.json == {"plugin": True}


def wrapped(query):
    return {"query": {"wrapper": {"query": b64encode(json.dumps(query).encode()).decode()}}}


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize(
    ("body", "is_by_id"),
    [
        (wrapped(Q), True),
        (wrapped(Q) | {"_source": ["title"], "aggs": BY_CITY, "from": 5}, True),
        (wrapped(NAMED), False),
        (wrapped(INNER), False),
        (wrapped(Q) | {"aggs": TOP_HITS}, False),
    ],
)
def test_a_clause_that_we_do_not_know_shows_what_it_shows_without_us(
    body, is_by_id, indexed, engine_url, shim, jobs, indexed_jobs
):
    index = indexed_jobs if indexed else jobs
    path, drawn = f"/{index}/_search", body | {"ext": {"evenrank": {"draw": 1}}}
    with proxy_for(shim.url, {index: {"group": "gender"}}) as url:
        shim.seen.clear()
        answer = send(url, path, drawn)
        sent = [request for request in shim.seen if request.method == "POST"]
        assert answer.ids == send(url, path, drawn | {"version": True}).ids
    assert ("/_mget" in sent[-1].path, answer.is_ranked) == (is_by_id, True)
    assert not is_by_id or len(sent) == 2
    direct = send(engine_url, path, body | {"from": 0, "size": 100})
    theirs = [{**hit, "_score": 0} for hit in direct.hits]
    assert all({**hit, "_score": 0} in theirs for hit in answer.hits)
    assert answer.json.get("aggregations") == direct.json.get("aggregations")


def test_a_field_that_the_search_defines_does_not_stand_in_for_the_group(shim, indexed_jobs):
    with proxy_for(shim.url, {indexed_jobs: {"group": "gender"}}) as url:
        shim.seen.clear()
        for name in ("derived", "runtime_mappings"):
            defined = {"gender": {"type": "keyword", "script": {"source": "emit('same')"}}}
            send(url, f"/{indexed_jobs}/_search", {"query": Q, name: defined})
    reading = [request.body for request in shim.seen if b"docvalue_fields" in request.body]
    assert reading
    assert not any(b"emit" in body for body in reading)
