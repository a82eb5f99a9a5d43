"""Fairness never takes search down, and never gives a wrong page."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

import pytest

from benchmarks.load import free_port
from indexer.errors import EvenrankError
from reranker.proxy.indices.ranker import PolicyRanker
from tests.proxy.conftest import MAPPING, generated_jobs
from tests.proxy.shapes import Q
from tests.proxy.support import ndjson, proxy_for, send, shim_for

BODY = {"query": Q, "_source": False}
PARTIAL = b'{"timed_out":%s,"_shards":{"total":3,"failed":%d},"hits":{"hits":[]}}'
FAULTS = {
    "engine_error": lambda: (500, b'{"error": "secret_title"}'),
    "shard_failure": lambda: (200, PARTIAL % (b"false", 1)),
    "engine_timeout": lambda: (200, PARTIAL % (b"true", 0)),
    "unreadable_json": lambda: (200, b"<html>"),
    "deadline": lambda: time.sleep(1),
}


@pytest.mark.parametrize("step", ["is_window", "is_page"])
@pytest.mark.parametrize("reason", FAULTS)
def test_a_failed_step_gives_the_engines_own_answer(step, reason, engine_url, shim, jobs, modelled):
    server = {"deadline": 0.2} if reason == "deadline" else {}
    with proxy_for(shim.url, {jobs: modelled}, server=server) as url:
        shim.before = lambda request: getattr(request, step) and FAULTS[reason]()
        answer = send(url, f"/{jobs}/_search", {**BODY, "ext": {"evenrank": {"draw": 1}}})
    assert answer.status == f"degraded; reason={reason}"
    assert answer.hits == send(engine_url, f"/{jobs}/_search", BODY).hits
    assert b"secret" not in answer.raw


@pytest.mark.parametrize("on_error", ["degrade", "fail"])
def test_a_fault_in_our_code(on_error, engine_url, jobs, monkeypatch):
    with proxy_for(engine_url, {jobs: {"group": "gender"}}, server={"on_error": on_error}) as url:
        monkeypatch.setattr(PolicyRanker, "order", lambda *_: 1 / 0)
        answer = send(url, f"/{jobs}/_search", BODY)
        batch = send(url, f"/{jobs}/_msearch", ndjson({}, BODY))
        assert (
            send(url, f"/{jobs}/_search", {"qeury": {}}).json["error"]["type"]
            == "parsing_exception"
        )
    assert answer.status == batch.status == "degraded; reason=internal_error"
    assert answer.code == batch.code == (200 if on_error == "degrade" else 503)


@pytest.mark.parametrize("shards_and_key", [(1, {}), (2, {}), (2, {"key": "sku"})])
@pytest.mark.parametrize("change", ["delete", "update", "keep updating"])
def test_a_change_between_the_steps(change, shards_and_key, engine_url, client, load, shim):
    shards, key = shards_and_key
    index, changed = load(generated_jobs(60), MAPPING, shards), []
    body = {"query": Q, "size": 60}
    victims = send(engine_url, f"/{index}/_search", body).ids

    def interfere(request):
        if request.is_page and (change == "keep updating" or not changed):
            changed.append(victims.pop(0))
            if change == "delete":
                client.delete(index=index, id=changed[-1], refresh=True)
            else:
                client.update(
                    index=index, id=changed[-1], body={"doc": {"title": "x"}}, refresh=True
                )

    with proxy_for(shim.url, {index: {"group": "gender", **key}}) as url:
        shim.before = interfere
        answer = send(url, f"/{index}/_search", body)
    assert changed
    assert sorted(answer.ids) == sorted(victims)
    assert ("index_changing" in answer.status) == (change == "keep updating")


def test_a_caller_who_may_only_search_still_gets_a_fair_page(shim, indexed_jobs):
    body = {"query": Q, "ext": {"evenrank": {"draw": 3}}}
    with proxy_for(shim.url, {indexed_jobs: {"group": "gender"}}) as url:
        allowed = send(url, f"/{indexed_jobs}/_search", body)
        shim.before = lambda request: "/_mget" in request.path and (403, b"{}")
        refused = [send(url, f"/{indexed_jobs}/_search", body) for _ in range(3)]
    assert all((a.status, a.hits) == ("fair", allowed.hits) for a in refused)
    assert sum("/_mget" in request.path for request in shim.seen) == 2


def test_a_default_search_pipeline_shapes_the_page(engine_url, load, new_index_name):
    index, pipeline = load(generated_jobs(40), MAPPING, 2), f"/_search/pipeline/{new_index_name()}"
    rename = {"rename_field": {"field": "city", "target_field": "town", "ignore_missing": True}}
    if send(engine_url, pipeline, {"response_processors": [rename]}, "PUT").code != 200:
        pytest.skip("this engine has no search pipelines")
    setting = {"index.search.default_pipeline": pipeline.rpartition("/")[2]}
    send(engine_url, f"/{index}/_settings", setting, "PUT")
    with proxy_for(engine_url, {index: {"group": "gender"}}) as url:
        answer = send(url, f"/{index}/_search", {"query": Q})
    send(engine_url, pipeline, method="DELETE")
    assert answer.status == "fair"
    assert all("town" in hit["_source"] for hit in answer.hits)


def test_a_key_that_is_missing_or_repeats_costs_only_time(engine_url, jobs):
    body = {**BODY, "ext": {"evenrank": {"draw": 3}}}
    pages = []
    for key in ("sku", "employer", "city"):
        with proxy_for(engine_url, {jobs: {"group": "gender", "key": key}}) as url:
            pages.append(send(url, f"/{jobs}/_search", body))
    assert pages[0].hits == pages[1].hits == pages[2].hits
    assert {page.status for page in pages} == {"fair"}


def test_an_unreachable_cluster_gives_an_error_in_the_engines_shape(dead_url):
    with proxy_for(dead_url, {"jobs": {"group": "gender"}}) as url:
        for answer in (send(url, "/jobs/_search", BODY), send(url, "/jobs/_doc", {})):
            assert answer.code == answer.json["status"] == 503
            assert answer.json["error"]["root_cause"][0]["type"] == answer.json["error"]["type"]
            assert dead_url.removeprefix("http://").encode() not in answer.raw


def test_searches_and_writes_fail_over(dead_url, engine_url, jobs, new_index_name):
    index = new_index_name()
    with proxy_for([dead_url, engine_url], {jobs: {"group": "gender"}}) as url:
        assert {send(url, f"/{index}/_doc?refresh", {"n": n}).code for n in range(4)} == {201}
        assert {send(url, f"/{jobs}/_search", BODY).status for _ in range(4)} == {"fair"}
    assert send(engine_url, f"/{index}/_count").json["count"] == 4


@pytest.mark.parametrize(
    ("method", "body"), [("PUT", {}), ("POST", {}), ("DELETE", None), ("POST", None)]
)
def test_a_write_is_never_sent_twice(method, body, engine_url, shim, jobs):
    with (
        shim_for(engine_url) as other,
        proxy_for([shim.url, other.url], {jobs: {"group": "gender"}}) as url,
    ):
        for _ in range(2):  # so that the write goes down a pooled connection
            send(url, "/", method="GET")
        shim.before = other.before = lambda request: "/_doc/" in request.path and "hang up"
        assert send(url, "/anywhere/_doc/1", body, method).code == 502
    assert sum("/_doc/" in request.path for request in shim.seen + other.seen) == 1


def test_a_search_survives_a_broken_connection(shim, jobs):
    faults = ["hang up"]
    with proxy_for(shim.url, {jobs: {"group": "gender"}}) as url:
        shim.before = lambda request: request.is_page and faults and faults.pop()
        assert send(url, f"/{jobs}/_search", BODY).status == "fair"
    assert not faults


@pytest.mark.parametrize("refusal", [(403, b"{}"), "hang up"])
def test_a_gateway_that_allows_only_get_degrades_the_search(refusal, shim, jobs):
    with proxy_for(shim.url, {jobs: {"group": "gender"}}) as url:
        shim.before = lambda request: request.method == "POST" and refusal
        answer = send(url, f"/{jobs}/_search", BODY, "GET")
    assert (answer.status, len(answer.hits)) == ("degraded; reason=engine_error", 10)


def test_a_fault_after_ranking_has_the_engines_shape(proxy, jobs, monkeypatch):
    monkeypatch.setattr("reranker.proxy.routes.responses.filtered", lambda *_: 1 / 0)
    answer = send(proxy, f"/{jobs}/_search?filter_path=hits", BODY)
    assert (answer.json["status"], answer.status) == (500, "degraded; reason=internal_error")


def test_a_swapped_alias_is_followed(engine_url, client, jobs, one_shard_jobs, new_index_name):
    alias = new_index_name()
    client.indices.put_alias(index=one_shard_jobs, name=alias)
    try:
        with proxy_for(engine_url, {alias: {"group": "gender"}}) as url:
            swap = [
                {"remove": {"index": one_shard_jobs, "alias": alias}},
                {"add": {"index": jobs, "alias": alias}},
            ]
            client.indices.update_aliases(body={"actions": swap})
            answer = send(url, f"/{alias}/_search", BODY)
    finally:
        client.indices.delete_alias(index="_all", name=alias)
    assert (answer.status, {hit["_index"] for hit in answer.hits}) == ("fair", {jobs})


def test_too_many_requests_are_refused_at_once(shim, jobs):
    arrived, release = Event(), Event()
    limited = proxy_for(shim.url, {jobs: {"group": "gender"}}, server={"max_concurrent": 1})
    with limited as url, ThreadPoolExecutor() as pool:
        shim.before = lambda request: request.is_window and (arrived.set() or not release.wait(10))
        slow = pool.submit(send, url, f"/{jobs}/_search", BODY)
        assert arrived.wait(10)
        assert send(url, f"/{jobs}/_search", BODY).code == 429
        release.set()
        assert slow.result().status == "fair"


def test_a_key_that_stops_copying_the_id_gives_no_wrong_page(engine_url, client, load):
    jobs = [{**job, "sku": job["_id"]} for job in generated_jobs(40)]
    index, body = load(jobs, MAPPING, 2), {"query": Q, "size": 50}
    with proxy_for(engine_url, {index: {"group": "gender", "key": "sku"}}) as url:
        impostor = {"sku": "job-1", "title": "python data", "gender": "group-f"}
        client.index(index=index, id="late", body=impostor, refresh=True)
        answer = send(url, f"/{index}/_search", body)
    assert answer.status == "fair"
    assert sorted(answer.ids) == sorted(send(engine_url, f"/{index}/_search", body).ids)


def test_only_a_port_that_was_asked_for_must_be_free(engine_url, jobs):
    port, indices = free_port(), {jobs: {"group": "gender"}}
    with socket.socket() as neighbour:
        with suppress(OSError):  # taken already, which serves as well
            neighbour.bind(("127.0.0.1", port + 1))
            neighbour.listen()
        with proxy_for(engine_url, indices, server={"port": port}) as url:
            assert send(url, f"/{jobs}/_search", BODY).status == "fair"
            taken = proxy_for(engine_url, indices, server={"admin_port": port})
            with pytest.raises(EvenrankError, match="change `admin_port`"), taken:
                pass
