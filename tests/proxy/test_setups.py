"""Every kind of request, on every kind of index: the caller's own hits, and nothing of ours.

Groups and features hold marker values, which no answer may show unless the engine's own does.
"""

import json
import random
import re
from dataclasses import dataclass

import pytest
from opensearchpy import helpers

from tests.proxy import shapes
from tests.proxy.conftest import FEATURES, MAPPING, generated_jobs
from tests.proxy.support import proxy_for, routing_apart_from, send, shim_for

COUNT = 120
MARKERS = (b"group-f", b"group-m", b"secret_", b"777000", b"evenrank:", b"evenrank-shard")
PIPELINES = {
    "filter": {"request_processors": [{"filter_query": {"query": {"exists": {"field": "votes"}}}}]},
    "rename": {"response_processors": [{"rename_field": {"field": "sku", "target_field": "code"}}]},
    "collapse": {
        "request_processors": [{"oversample": {"sample_factor": 3}}],
        "response_processors": [{"collapse": {"field": "employer"}}, {"truncate_hits": {}}],
    },
}
KEYS = {None: None, "copy": "twin", "other": "sku", "repeated": "city", "partial": "employer"}
ALIASES = {
    "filtered": {"filter": {"term": {"tenant": "a"}}},
    "routed": {"filter": {"term": {"tenant": "a"}}, "routing": "a"},
}


@dataclass(frozen=True)
class Setup:
    shards: int = 2
    routing: str | None = None  # "custom", or "repeated": both tenants use the same ids
    alias: str | None = None
    key: str | None = None
    excludes: bool = True  # the group and a feature's field are left out of `_source`
    pipeline: str | None = None

    def __str__(self):
        return "-".join(f"{name}={value}" for name, value in vars(self).items() if value)


def generated_setup(seed):
    choose = random.Random(seed).choice
    return Setup(
        choose([1, 2, 3, 5]),
        choose([None, "custom", "repeated"]),
        choose([None, *ALIASES]),
        choose([*KEYS, "copy"]),
        choose([True, True, False]),
        choose([None, None, None, *PIPELINES]),
    )


NAMED_SETUPS = [
    Setup(shards=1, key="copy"),
    Setup(shards=1, alias="filtered"),
    Setup(shards=3, key="copy"),
    Setup(routing="repeated", key="copy"),
    Setup(routing="repeated", alias="filtered", key="copy"),
    Setup(routing="repeated", alias="routed"),
    Setup(shards=3, routing="custom", key="other"),
    *(Setup(pipeline=name, key="copy") for name in PIPELINES),
]


def documents(setup, other_tenant):
    for number, job in enumerate(generated_jobs(COUNT)):
        job["tenant"] = tenant = ("a", other_tenant)[number % 2]
        job["votes"] = job["votes"] and 777_000_000 + job["votes"]
        job["employer"] = job["employer"] or (setup.pipeline and "nobody")
        if setup.routing == "repeated" and setup.shards > 1:
            job["_id"] = f"job-{number // 2}"
        if setup.routing:
            job["_routing"] = tenant
        yield {**job, "twin": job["_id"]}


@pytest.fixture
def build(client, load, with_pipeline, new_index_name):
    def target_for(setup):
        keywords = {name: {"type": "keyword"} for name in ("twin", "tenant")}
        mapping = {"properties": MAPPING["properties"] | keywords}
        if setup.excludes:
            mapping["_source"] = {"excludes": ["gender", "votes"]}
        index = load([], mapping, setup.shards)
        loaded = documents(setup, routing_apart_from("a", client, index))
        helpers.bulk(client, loaded, index=index, refresh=True)
        if setup.pipeline:
            with_pipeline(index, PIPELINES[setup.pipeline])
        if not setup.alias:
            return index
        alias = new_index_name()
        client.indices.put_alias(index=index, name=alias, body=ALIASES[setup.alias])
        return alias

    return target_for


def expected_ways(setup, params, body):
    """Written from the manual's rules, and not from the proxy's lists."""
    text = f"{params} {json.dumps(body)}"
    if setup.pipeline and "search_pipeline=_none" not in params:
        return {"widened"}
    if ("rescore" in text and "explain" in text) or "wrapper" in text:  # a model needs features
        return {"widened"}
    shows_more = r'highlight"|_fields|"fields": \[|explain|version|seq_no|_name|inner_hits|collapse'
    if re.search(shows_more + r'|_source\w*=|"_source": (false|"true")', text):
        return {"by search"}
    if setup.key == "copy" and setup.alias != "routed":
        return {"by id"}
    return {"by search", "by id"}  # a key that fails gives way to `_id`


def unplaced(hit):
    return {name: value for name, value in hit.items() if name not in ("_score", "sort")}


def summary(response):
    kept = {name: value for name, value in response.items() if name not in ("took", "ext")}
    return {**kept, "hits": {**response["hits"], "hits": None}}


def check(setup, name, engine_url, shim, proxy, target):
    params, body = shapes.RERANKED[name]
    path = f"/{target}/_search?{params}"
    direct = send(engine_url, path, body)
    shim.seen.clear()
    ours = send(proxy, path, body)
    way = shim.way()
    assert ours.code == direct.code
    if direct.code != 200:  # as where a pipeline needs the `_source` that the search leaves out
        assert not any(marker in ours.raw for marker in MARKERS if marker not in direct.raw)
        return None
    everything = send(engine_url, f"{path}&from=0&size={COUNT}", body)
    for marker in MARKERS:
        is_shown = marker in ours.raw + ours.headers.as_bytes()
        assert not is_shown or marker in direct.raw + everything.raw, marker

    assert summary(ours.json) == summary(direct.json)
    theirs = [unplaced(hit) for hit in everything.hits]
    if setup.pipeline == "collapse":  # given more hits, it finds more employers
        theirs += [unplaced(hit) for hit in direct.hits]
        assert len(ours.hits) >= len(direct.hits) or "from" in f"{params}{body}"
    else:
        places = [[(hit["_score"], "sort" in hit) for hit in one.hits] for one in (ours, direct)]
        assert places[0] == places[1]
    for hit in ours.hits:
        theirs.remove(unplaced(hit))

    start = int((body or {}).get("from", 0))
    if not ours.hits or start >= 40:
        assert ours.status == "skipped; reason=beyond_window" or ours.is_ranked
    elif way == "the engine's":
        assert ours.status == "skipped; reason=stored_fields"
    else:
        assert ours.is_ranked
        assert way in expected_ways(setup, params, body)
    return way


def sweep(setup, names, engine_url, target, model_file):
    settings = {"group": "gender", "window": 40, "model": str(model_file), "features": FEATURES}
    if setup.key:
        settings["key"] = KEYS[setup.key]
    ways = set()
    with shim_for(engine_url) as shim, proxy_for(shim.url, {target: settings}) as proxy:
        for name in names:
            try:
                ways.add(check(setup, name, engine_url, shim, proxy, target))
            except Exception as error:
                error.add_note(f"The request was {name!r}.")
                raise
    return ways


@pytest.mark.parametrize("setup", NAMED_SETUPS, ids=str)
def test_every_request_on_each_kind_of_index(setup, engine_url, build, model_file):
    names = list(shapes.RERANKED)
    if setup.pipeline:  # which all take one way, so they share the requests between them
        names = ["plain", *names[[*PIPELINES].index(setup.pipeline) :: len(PIPELINES)]]
    ways = sweep(setup, names, engine_url, build(setup), model_file)
    assert "widened" in ways
    if setup.key == "copy" and not setup.pipeline:
        assert {"by id", "by search"} <= ways


@pytest.mark.parametrize("seed", range(6))
def test_generated_combinations(seed, engine_url, build, model_file):
    setup, names = generated_setup(seed), random.Random(seed).sample([*shapes.RERANKED], 15)
    assert sweep(setup, ["plain", *names], engine_url, build(setup), model_file) - {None}
