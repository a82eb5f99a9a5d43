"""Whatever works against the cluster works through the proxy, and nothing of ours shows."""

import gzip
import json

import pytest

from tests.proxy import shapes
from tests.proxy.support import ndjson, proxy_for, send

RANKED = ("fair", "already_fair", "single_group")


def comparable(response):
    response = {name: value for name, value in response.items() if name != "took"}
    response.get("ext", {}).pop("evenrank", None)
    return {name: value for name, value in response.items() if (name, value) != ("ext", {})}


def place_of(hit):
    """A hit keeps its own values for the sort's other keys."""
    return hit["_score"], hit["_score"] in hit.get("sort", ())


def both(engine_url, proxy, index, params, body, **options):
    path = f"/{index}/_search?{params}"
    return send(engine_url, path, body, **options), send(proxy, path, body, **options)


@pytest.fixture(
    scope="module", params=["by id", "by key", "by sequence number", "indexed", "matches"]
)
def fair(request, engine_url, jobs, one_shard_jobs, indexed_jobs, modelled):
    """Each way in which the proxy finds the page's documents again."""
    index = {"by sequence number": one_shard_jobs, "indexed": indexed_jobs}.get(request.param, jobs)
    extra = {"by key": {"key": "sku"}, "matches": {"shares": "matches"}}.get(request.param, {})
    with proxy_for(engine_url, {index: modelled | extra}) as url:
        yield url, index


@pytest.fixture(scope="module", params=["passed through", "in two steps"])
def neutral(request, engine_url, jobs, tmp_path_factory):
    """With a log, even `constraint = "none"` takes the whole path."""
    log = {"path": str(tmp_path_factory.mktemp("log"))} if request.param == "in two steps" else {}
    settings = {"group": "gender", "constraint": "none", "window": 40}
    with proxy_for(engine_url, {jobs: settings}, log=log) as url:
        yield url


@pytest.mark.parametrize("name", [*shapes.RERANKED, *shapes.PASSED])
def test_with_no_constraint_responses_are_equal(name, engine_url, neutral, jobs):
    direct, proxied = both(engine_url, neutral, jobs, *(shapes.RERANKED | shapes.PASSED)[name])
    response = proxied.json
    response.get("ext", {}).pop("ubi", None)  # the log's query id
    assert (proxied.code, comparable(response)) == (direct.code, comparable(direct.json))
    assert proxied.status.startswith("skipped; reason=")


@pytest.mark.parametrize("name", shapes.RERANKED)
def test_with_fairness_only_order_page_and_scores_differ(name, engine_url, fair):
    (proxy, index), (params, body) = fair, shapes.RERANKED[name]
    direct, proxied = both(engine_url, proxy, index, params, body)
    assert proxied.status in (*RANKED, "closest"), proxied.status
    assert list(map(place_of, proxied.hits)) == list(map(place_of, direct.hits))

    everything = send(engine_url, f"/{index}/_search?{params}&from=0&size=240", body).hits
    known = [{**hit, "_score": 0, "sort": 0} for hit in everything]
    for hit in proxied.hits:
        known.remove({**hit, "_score": 0, "sort": 0})
    ours, theirs = comparable(proxied.json), comparable(direct.json)
    ours["hits"]["hits"] = theirs["hits"]["hits"] = None
    assert ours == theirs


@pytest.mark.parametrize("name", shapes.PASSED)
def test_what_has_no_fair_order_passes_unchanged(name, engine_url, proxy, jobs):
    direct, proxied = both(engine_url, proxy, jobs, *shapes.PASSED[name])
    assert (proxied.code, comparable(proxied.json)) == (direct.code, comparable(direct.json))
    assert proxied.status.startswith("skipped; reason=")


@pytest.mark.parametrize("path", shapes.FILTER_PATHS)
def test_filter_path_cuts_as_the_engine_does(path, engine_url, neutral, jobs):
    body = {"query": shapes.Q, "aggs": shapes.BY_CITY}
    direct, proxied = both(engine_url, neutral, jobs, f"filter_path={path}", body)
    assert {**proxied.json, "ext": 0} == {**direct.json, "ext": 0}


def test_a_profile_shows_the_callers_clauses_alone(proxy, jobs):
    answer = send(proxy, f"/{jobs}/_search", {"query": shapes.Q, "profile": True, "_source": False})
    assert answer.status in RANKED
    assert b"title:python" in answer.raw
    assert not any(word in answer.raw for word in (b"summary", b"secret", b"gender"))


@pytest.mark.parametrize("target", ["{}/", "{},{}", "{}*", "{}*,-absent*", "%3C{}%3E", "{}%2C{}"])
def test_other_spellings_of_the_target_are_reranked(target, proxy, jobs):
    target = target.replace("{}", jobs)
    path = f"/{target.rstrip('/')}/_search{'/' * target.endswith('/')}"
    body = {"query": shapes.Q, "ext": {"evenrank": {"draw": 1}}}
    answer = send(proxy, path, body, method="GET")
    assert answer.status in RANKED
    assert answer.ids == send(proxy, f"/{jobs}/_search", body).ids


def test_gzip_works_in_both_directions(proxy, jobs):
    body = {"query": shapes.Q, "ext": {"evenrank": {"draw": 1}}}
    zipped = {"Content-Encoding": "gzip", "Accept-Encoding": "gzip"}
    answer = send(
        proxy, f"/{jobs}/_search", gzip.compress(json.dumps(body).encode()), headers=zipped
    )
    assert answer.headers["Content-Encoding"] == "gzip"
    assert answer.hits == send(proxy, f"/{jobs}/_search", body).hits


@pytest.mark.parametrize(
    ("params", "headers"), [("format=yaml", {}), ("", {"Accept": "application/yaml"})]
)
def test_other_formats_pass(params, headers, proxy, jobs):
    answer = send(proxy, f"/{jobs}/_search?{params}", {"query": shapes.Q}, headers=headers)
    assert answer.raw.startswith(b"---")
    assert answer.status == "skipped; reason=media_type"


def test_a_scroll_runs_to_its_end(proxy, jobs):
    answer, seen = send(proxy, f"/{jobs}/_search?scroll=20s", {"size": 100}), []
    while answer.ids:
        assert answer.status == "skipped; reason=scroll"
        seen += answer.ids
        cursor = {"scroll_id": answer.json["_scroll_id"]}
        answer = send(proxy, "/_search/scroll", {"scroll": "20s", **cursor})
    assert send(proxy, "/_search/scroll", cursor, method="DELETE").code == 200
    assert len(set(seen)) == 240


def test_a_template_is_rendered_and_reranked(proxy, jobs):
    source = {"query": {"match": {"title": "{{words}}"}}}
    template = {"source": source, "params": {"words": "python data"}}
    key = {"X-Evenrank-Key": "visitor"}
    answer = send(proxy, f"/{jobs}/_search/template", template, headers=key)
    assert answer.status in RANKED
    assert answer.ids == send(proxy, f"/{jobs}/_search", {"query": shapes.Q}, headers=key).ids
    broken = send(proxy, f"/{jobs}/_search/template", {"id": "absent"})
    assert (broken.code, broken.status) == (404, "skipped; reason=template")


def test_source_comes_back_byte_for_byte(engine_url, load):
    source = (
        b'{ "g":"a",  "n": 1.10, "big":123456789012345678901234567890,"e":"\\u00e9","x":1E400 }'
    )
    index = load([{"g": "b"}], {"dynamic": False, "properties": {"g": {"type": "keyword"}}})
    send(engine_url, f"/{index}/_doc/1?refresh", source, method="PUT")
    with proxy_for(engine_url, {index: {"group": "g"}}) as proxy:
        answer = send(proxy, f"/{index}/_search")
        assert answer.status in RANKED
        assert source in answer.raw
        # The engine returns comments too, which makes its response invalid JSON.
        commented = b'{"g": "a" /* why */}'
        send(engine_url, f"/{index}/_doc/2?refresh", commented, method="PUT")
        answer = send(proxy, f"/{index}/_search")
        assert answer.status == "degraded; reason=unreadable_json"
        assert commented in answer.raw
        assert commented in send(proxy, f"/{index}/_msearch", ndjson({}, {})).raw


def test_msearch_items_equal_single_searches(engine_url, proxy, jobs, one_shard_jobs):
    pinned = {"query": shapes.NAMED, "ext": {"evenrank": {"draw": 5}}}
    untouched = [
        ({"index": one_shard_jobs}, {"query": shapes.Q}),
        ({}, {"sort": ["sku"]}),
        ({"index": "absent"}, {}),
        ({}, {"aggs": {"a": {"terms": {"field": "title"}}}}),
    ]
    flat = [line for item in untouched for line in item]
    lines = [{}, pinned, *flat, {"index": [jobs], "routing": "a", "request_cache": False}, pinned]
    headers = {"Content-Type": "application/x-ndjson"}
    answer = send(proxy, f"/{jobs}/_msearch?typed_keys", b"\n" + ndjson(*lines), headers=headers)
    first, *rest, last = answer.json["responses"]
    assert first["status"] == 200
    assert first["hits"] == send(proxy, f"/{jobs}/_search", pinned).json["hits"]
    assert last["hits"] == send(proxy, f"/{jobs}/_search?routing=a", pinned).json["hits"]
    direct = send(engine_url, f"/{jobs}/_msearch", ndjson(*flat)).json["responses"]
    assert list(map(comparable, rest)) == list(map(comparable, direct))
    assert answer.status.startswith("skipped")


@pytest.mark.parametrize(
    "body",
    [
        ndjson({}, {"query": shapes.Q}, {}, {"qeury": {}}),
        ndjson({}, {"query": shapes.Q}, {"nonsense": 1}, {}),
        ndjson({}, {"query": shapes.Q})[:-1],
        b"",
    ],
)
def test_a_bad_msearch_fails_as_a_whole(body, engine_url, proxy, jobs):
    direct, proxied = (send(url, f"/{jobs}/_msearch", body) for url in (engine_url, proxy))
    assert direct.code == 400
    assert (proxied.code, proxied.json) == (direct.code, direct.json)


def test_other_traffic_passes(engine_url, proxy, new_index_name):
    index = new_index_name()
    lines = (ndjson({"index": {"_id": n}}, {"n": n}) for n in range(300))
    assert not send(proxy, f"/{index}/_bulk?refresh", lines).json["errors"]  # chunked
    written = send(proxy, f"/{index}/_doc/_search", {"n": -1})
    assert (written.json["_id"], written.status) == ("_search", None)
    for method, path in [
        ("HEAD", f"/{index}"),
        ("HEAD", "/absent"),
        ("GET", f"/{index}/_doc/a%2Fb"),
    ]:
        direct, proxied = (send(url, path, method=method) for url in (engine_url, proxy))
        assert (proxied.code, proxied.raw) == (direct.code, direct.raw)
        assert proxied.headers["Content-Length"] == direct.headers["Content-Length"]
    assert send(proxy, f"/{index}/_search").status == "skipped; reason=not_configured"
