"""Under strain the proxy adds no load, waits for no frozen node, and lets nobody hog a worker."""

import gzip
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from email.utils import formatdate
from urllib.parse import urlsplit

import pytest
from multidict import CIMultiDict
from opensearchpy import helpers

from indexer.connection import connect
from indexer.errors import EvenrankError
from reranker.config import parse_settings
from reranker.proxy.cluster import breaker
from reranker.proxy.cluster.pool import Reply
from reranker.proxy.indices.ranker import PolicyRanker
from reranker.proxy.protocol import body as bodies
from reranker.proxy.protocol.outcomes import Degraded, Refused
from reranker.proxy.routes import multi
from reranker.proxy.telemetry.sinks import open_sink
from tests.engines.servers.opensearch import temporary_cluster
from tests.proxy.conftest import MAPPING, generated_jobs
from tests.proxy.shapes import Q
from tests.proxy.support import ndjson, proxy_for, send, shim_for
from tests.proxy.trouble import eventually, frozen_node, proxy_and_admin, total

BODY = {"query": Q, "_source": False}
BY_GENDER = {"group": "gender"}


def searches(shim):
    return [request for request in shim.seen if request.method == "POST"]


@pytest.mark.parametrize("delay", [0.6, 1.1], ids=["two miss the deadline", "one misses it"])
def test_a_slow_cluster_gets_about_one_request_for_each_search(delay, shim, jobs, one_shard_jobs):
    indices, deadline = {jobs: BY_GENDER, one_shard_jobs: BY_GENDER}, 0.5
    with proxy_for(shim.url, indices, server={"deadline": deadline}) as url:

        def search(_=None):
            return send(url, f"/{jobs}/_search", BODY)

        shim.seen.clear()
        shim.before = lambda request: jobs in request.path and time.sleep(delay * deadline)
        answers = [search(), search()]
        with ThreadPoolExecutor(6) as callers:
            answers += callers.map(search, range(24))
        assert len(searches(shim)) <= 1.2 * len(answers)
        assert {len(answer.hits) for answer in answers} == {10}
        assert answers[-1].status == "degraded; reason=backing_off"
        assert "backing_off" not in send(url, f"/{one_shard_jobs}/_search", BODY).status
        shim.before = None
        eventually(lambda: search().status == "fair", seconds=10)


@pytest.mark.parametrize("endpoint", ["_search", "_msearch"])
def test_a_429_is_passed_on_and_not_repeated(endpoint, shim, jobs, modelled):
    body = BODY if endpoint == "_search" else ndjson({}, BODY)
    with proxy_for(shim.url, {jobs: modelled}) as url:
        shim.seen.clear()
        shim.headers["Retry-After"] = "7"
        shim.before = lambda request: (429, json.dumps({"error": request.body.decode()}).encode())
        answers = [send(url, f"/{jobs}/{endpoint}", body) for _ in range(8)]
    assert {(answer.code, answer.headers["Retry-After"]) for answer in answers} == {(429, "7")}
    assert not any(b"secret" in answer.raw or b"gender" in answer.raw for answer in answers)
    assert len(searches(shim)) == 8
    assert sum(request.is_window for request in shim.seen) == breaker.FAILURES_TO_OPEN


@pytest.mark.parametrize("code", [400, 403, 500])
def test_wrong_searches_do_not_stop_anyone_elses(code, shim, jobs):
    with proxy_for(shim.url, {jobs: BY_GENDER}) as url:
        shim.before = lambda request: b"wrong" in request.body and (code, b"{}")
        for _ in range(5):
            assert send(url, f"/{jobs}/_search", {"query": {"term": {"a": "wrong"}}}).code == code
        assert send(url, f"/{jobs}/_search", BODY).status == "fair"


def test_a_search_that_fails_on_another_index_stops_nobody_elses(engine_url, jobs, load):
    both, words = f"{jobs},{load([{'title': 1}])}", {"query": {"match": {"title": "data"}}}
    with proxy_for(engine_url, {jobs: BY_GENDER}) as url:
        for _ in range(5):
            assert send(url, f"/{both}/_search", words).status == "degraded; reason=shard_failure"
        assert send(url, f"/{jobs}/_search", BODY).status == "fair"


@pytest.mark.parametrize("kinds", [[], ["script_exception", "es_rejected_execution_exception"]])
def test_shards_that_are_busy_or_gone_give_the_cluster_a_rest(kinds, shim, jobs):
    shards = {"total": 3, "failed": 2, "failures": [{"reason": {"type": kind}} for kind in kinds]}
    partial = json.dumps({"timed_out": False, "_shards": shards, "hits": {"hits": []}}).encode()
    with proxy_for(shim.url, {jobs: BY_GENDER}) as url:
        shim.before = lambda request: request.is_window and (200, partial)
        reasons = [send(url, f"/{jobs}/_search", BODY).status.partition("=")[2] for _ in range(4)]
    assert reasons == ["shard_failure"] * 3 + ["backing_off"]


@pytest.mark.parametrize("fault", [(500, b"{}"), (503, b"{}"), "hang up"])
def test_our_requests_stop_when_only_they_keep_failing(fault, shim, jobs):
    with proxy_for(shim.url, {jobs: BY_GENDER}) as url:
        shim.before = lambda request: request.is_window and fault
        reasons = [send(url, f"/{jobs}/_search", BODY).status.partition("=")[2] for _ in range(4)]
    assert reasons == ["engine_error"] * 3 + ["backing_off"]


class TestBreaker:
    @pytest.fixture(autouse=True)
    def clock(self, monkeypatch):
        self.now, self.breaker = 1e9, breaker.Breaker()
        monkeypatch.setattr(breaker, "time", self)

    def monotonic(self):
        return self.now

    time = monotonic

    def attempts(self, seconds, error=None, plain=None):
        """Search ten times a second, and return when each attempt was let through."""
        start, allowed = self.now, []
        for tick in range(10 * seconds):
            self.now = start + tick / 10
            with suppress(Degraded, Refused), self.breaker:
                allowed.append(tick / 10)
                if error:
                    raise error
            if plain:
                self.breaker.saw(Degraded("deadline"), *plain, deadline=2)
        return allowed

    def test_probes_grow_rare_and_one_success_ends_them(self):
        probes = self.attempts(40, Degraded("deadline"))
        assert probes == pytest.approx([0, 0.1, 0.2, 1.2, 3.2, 7.2, 15.2, 23.2, 31.2, 39.2])
        recovered = self.attempts(20)
        assert recovered[0] < 10
        assert len(recovered) == round(10 * (20 - recovered[0]))

    def test_no_probe_is_sent_while_plain_searches_are_slow(self):
        answer = Reply(200, CIMultiDict(), b"")
        assert len(self.attempts(60, Degraded("deadline"), (answer, 1.2))) == 2
        assert self.attempts(1, plain=(answer, 0.01))[0] == 0.1

    @pytest.mark.parametrize("spelling", ["5", formatdate(1e9 + 5, usegmt=True)])
    def test_retry_after_is_waited_for(self, spelling):
        refusal = breaker.failure(Reply(429, CIMultiDict({"Retry-After": spelling}), b""))
        assert self.attempts(6, refusal)[3] == pytest.approx(5, abs=0.31)

    def test_one_probe_goes_at_a_time(self):
        self.attempts(1, Degraded("deadline"))
        self.now += 5
        with self.breaker:
            assert self.attempts(1) == []


def test_a_frozen_node_is_passed_over(engine_url, jobs, new_index_name):
    reads = [
        ("POST", f"/{jobs}/_search", BODY),
        ("POST", f"/{jobs}/_search", {"sort": ["sku"]}),
        ("POST", f"/{jobs}/_count", {"query": Q}),
        ("POST", f"/{jobs}/_msearch", ndjson({}, {"size": 0})),
        ("GET", f"/{jobs}/_doc/job-1", None),
    ]
    with (
        frozen_node() as frozen,
        proxy_and_admin([frozen, engine_url], {jobs: BY_GENDER}) as (url, admin),
        ThreadPoolExecutor(20) as callers,
    ):
        assert send(admin, "/ready", method="GET").code == 200
        # Each kind of read is sent often enough to meet the frozen node before it is found out.
        answers = callers.map(
            lambda read: send(url, read[1], read[2], read[0]), [r for r in reads for _ in range(4)]
        )
        answers = list(answers)
        assert {answer.code for answer in answers} == {200}
        assert {answer.status for answer in answers[:4]} == {"fair"}
        written = new_index_name()
        assert {send(url, f"/{written}/_doc", {}).code for _ in range(4)} == {201}


def test_a_slow_search_is_not_taken_for_a_frozen_node(engine_url, shim, jobs):
    with shim_for(engine_url) as other, proxy_for([shim.url, other.url], {jobs: BY_GENDER}) as url:
        shim.before = other.before = lambda request: "_count" in request.path and time.sleep(1.2)
        assert send(url, f"/{jobs}/_count", {"query": Q}).code == 200
    assert sum("_count" in request.path for request in shim.seen + other.seen) == 1


def test_a_real_cluster_loses_a_node_and_then_has_one_freeze():
    with temporary_cluster() as (first, second):
        client = connect(first.url)
        settings = {"number_of_shards": 2, "number_of_replicas": 1}
        client.indices.create(index="jobs", body={"settings": settings, "mappings": MAPPING})
        helpers.bulk(client, generated_jobs(60), index="jobs", refresh=True)

        def wait_for_both_copies():
            health = {"wait_for_status": "green", "wait_for_nodes": "2", "request_timeout": 90}
            client.cluster.health(params=health)

        def search(number):
            body = {**BODY, "size": 60, "ext": {"evenrank": {"draw": number}}}
            return send(url, "/jobs/_search", body)

        def assert_served():
            with ThreadPoolExecutor(4) as callers:
                answers = list(callers.map(search, range(12)))
            assert [sorted(answer.ids) for answer in answers] == [matches] * 12
            eventually(lambda: search(0).status == "fair", seconds=20)
            assert {send(url, "/jobs/_count", {}).json["count"] for _ in range(4)} == {60}
            eventually(lambda: send(admin, "/ready", method="GET").code == 200, seconds=20)

        wait_for_both_copies()
        with proxy_and_admin([first.url, second.url], {"jobs": BY_GENDER}) as (url, admin):
            matches = sorted(search(0).ids)
            second.kill()
            assert_served()
            second.restart()
            wait_for_both_copies()
            second.freeze()
            assert_served()


def test_a_large_solve_holds_up_nobody_and_keeps_the_deadline(engine_url, jobs, monkeypatch):
    rng, release, order = random.Random(1), threading.Event(), PolicyRanker.order
    candidates = [{"id": n, "score": -n, "group": rng.sample(range(250), 5)} for n in range(100)]

    def stuck(ranker, gathered, *rest):
        if len(set(gathered.candidates.groups["gender"])) > 50:
            release.wait(10)
        return order(ranker, gathered, *rest)

    parity = BY_GENDER | {"constraint": "demographic_parity"}
    with proxy_for(engine_url, {jobs: parity}, server={"deadline": 0.3}) as url:
        monkeypatch.setattr(PolicyRanker, "order", stuck)
        costly = send(url, f"/_evenrank/rerank/{jobs}", {"candidates": candidates})
        cheap = send(url, f"/_evenrank/rerank/{jobs}", {"candidates": candidates[:3]})
        release.set()
    assert (costly.status, cheap.code) == ("degraded; reason=deadline", 200)


@pytest.mark.parametrize("value", [b"{}", b"[]", b"1"])
def test_a_body_of_millions_of_values_is_never_parsed(value, shim, jobs):
    text = b'{"query":{"terms":{"sku":[%s]}}}' % b",".join([value] * 4_000_000)
    sent = gzip.compress(text, compresslevel=1)
    with proxy_for(shim.url, {jobs: BY_GENDER}) as url:
        shim.before = lambda request: (400, b"{}")
        answer = send(url, f"/{jobs}/_search", sent, headers={"Content-Encoding": "gzip"})
    assert answer.status == "skipped; reason=too_complex"
    assert searches(shim)[-1].body == sent


def test_the_longest_list_of_terms_is_reranked(proxy, jobs):
    terms = {"terms": {"sku": [f"sku-{number}" for number in range(65_536)]}}
    body = {"query": {"bool": {"must": Q, "filter": terms}}}
    assert send(proxy, f"/{jobs}/_search", body).status == "fair"


def test_too_many_groups_for_a_window_are_caught_at_the_start(engine_url, load):
    documents = [{"seller": f"seller-{number}"} for number in range(300)]
    index = load(documents, {"properties": {"seller": {"type": "keyword"}}})
    starting = proxy_for(engine_url, {index: {"group": "seller", "window": 300}})
    with pytest.raises(EvenrankError, match=r"256.*traffic"), starting:
        pass


@pytest.mark.parametrize("layout", ["", "pretty", "filter_path=responses.hits.hits._id"])
@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_a_long_msearch_is_streamed_and_reads_the_same(layout, encoding, proxy, jobs, monkeypatch):
    drawn = {"query": Q, "size": 3, "ext": {"evenrank": {"draw": 1}}}
    batch = ndjson(*[{}, drawn, {}, {"sort": ["sku"], "size": 2}, {"index": "absent"}, {}] * 3)
    monkeypatch.setattr(multi, "PART_ITEMS", 2)
    ask = (proxy, f"/{jobs}/_msearch?{layout}", batch, "POST", {"Accept-Encoding": encoding})
    whole = send(*ask)
    monkeypatch.setattr(multi, "HELD_BYTES", 1)
    streamed = send(*ask)

    def timeless(answer):
        return [{**item, "took": 0} for item in answer.json["responses"]], answer.json.keys()

    assert (whole.headers["Transfer-Encoding"], streamed.headers["Transfer-Encoding"]) == (
        None,
        "chunked",
    )
    assert timeless(streamed) == timeless(whole)


def test_a_fault_in_a_streamed_msearch_is_reported_for_its_items(proxy, jobs, monkeypatch):
    monkeypatch.setattr(multi, "PART_ITEMS", 1)
    batch = ndjson({}, BODY, {}, {"qeury": {}}, {}, {"ext": {"ubi": {"query_id": []}}}, {}, BODY)
    assert send(proxy, f"/{jobs}/_msearch", batch).code == 400
    monkeypatch.setattr(multi, "HELD_BYTES", 1)
    responses = send(proxy, f"/{jobs}/_msearch", batch).json["responses"]
    assert [response["status"] for response in responses] == [200, 400, 400, 200]


@pytest.mark.parametrize("excess", ["bytes", "gzipped bytes", "searches"])
def test_a_huge_msearch_on_other_indices_passes_through(excess, shim, jobs):
    batch = b"{}\n{}\n" * 10_001 if excess == "searches" else b"{}\n{%s}\n" % (b" " * 9999) * 250
    headers = {"Content-Encoding": "gzip"} if "gzip" in excess else {}
    sent = gzip.compress(batch) if headers else batch
    with proxy_for(shim.url, {jobs: BY_GENDER}, server={"max_search_mb": 1}) as url:
        shim.before = lambda request: "_msearch" in request.path and (200, b'{"responses":[]}')
        answer = send(url, "/elsewhere/_msearch", sent, headers=headers)
        assert (answer.code, answer.status) == (200, "skipped; reason=not_configured")
        assert searches(shim)[-1].body == sent
        with suppress(ConnectionError):  # the refusal may come while we still send
            assert send(url, f"/{jobs}/_msearch", sent, headers=headers).code == 413


def test_bodies_that_never_finish_time_out(shim, jobs, monkeypatch):
    monkeypatch.setattr(bodies, "PATIENCE_SECONDS", 0.5)
    paths = [f"/{jobs}/_search", "/_msearch", f"/_evenrank/rerank/{jobs}", "/_count", "/_bulk"]
    limited = proxy_for(shim.url, {jobs: BY_GENDER}, server={"max_concurrent": len(paths)})
    with limited as url, ExitStack() as stack:
        address = urlsplit(url).hostname, urlsplit(url).port
        callers = [stack.enter_context(socket.create_connection(address, 10)) for _ in paths]
        for caller, path in zip(callers, paths, strict=True):
            caller.sendall(
                f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: 999\r\n\r\n".encode()
            )
        for _ in range(10):  # the first one drips, and the others stall
            callers[0].sendall(b" ")
            time.sleep(0.1)
        callers[0].settimeout(0.3)
        assert {caller.recv(12) for caller in callers} == {b"HTTP/1.1 408"}
        assert send(url, f"/{jobs}/_search", BODY).status == "fair"


def test_a_slow_but_steady_upload_goes_through(proxy, new_index_name, monkeypatch):
    monkeypatch.setattr(bodies, "PATIENCE_SECONDS", 0.5)

    def upload():
        for _ in range(8):
            time.sleep(0.1)
            yield ndjson({"index": {}}, {"text": "x" * 1000})

    assert len(send(proxy, f"/{new_index_name()}/_bulk", upload()).json["items"]) == 8


def test_the_log_keeps_within_its_total_size(tmp_path):
    log = {"path": str(tmp_path), "max_total_mb": 1}
    settings = parse_settings({"log": log, "server": {"workers": 2}})
    (tmp_path / "notes.txt").write_text("not ours")
    sinks, sizes = [open_sink(settings), open_sink(settings)], []
    for number in range(30):
        sinks[number % 2].write([b"%999d" % number] * 200)
        sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    kept = {int(line) for path in tmp_path.glob("*.jsonl") for line in path.read_text().split()}
    assert 2**19 < sizes[-1] <= max(sizes) <= 2**20
    assert {28, 29} <= kept <= set(range(20, 30))
    assert (tmp_path / "notes.txt").exists()


def test_a_log_index_is_written_through_a_frozen_node(
    engine_url, client, jobs, new_index_name, monkeypatch
):
    monkeypatch.setattr("reranker.proxy.telemetry.sinks.WRITE_SECONDS", 1)
    log = new_index_name()
    with frozen_node() as frozen:
        settings = parse_settings({"cluster": {"url": [frozen, engine_url]}, "log": {"index": log}})
        sink = open_sink(settings)
        assert [sink.write([b"{}"]) for _ in range(3)] == [1] * 3


def test_one_index_with_many_groups_takes_no_others_metrics(engine_url, jobs, one_shard_jobs):
    def rerank(index, groups):
        candidates = [{"id": group, "score": 1, "group": group} for group in groups]
        assert send(url, f"/_evenrank/rerank/{index}", {"candidates": candidates}).code == 200

    indices = {jobs: BY_GENDER, one_shard_jobs: BY_GENDER}
    with proxy_and_admin(engine_url, indices) as (url, admin):
        for start in range(0, 300, 20):
            rerank(jobs, range(start, start + 20))
        rerank(one_shard_jobs, ["f", "aB3", "Ab3"])
        eventually(lambda: total(admin, "searches_total") == 16)
        assert total(admin, "window_documents_total", group="(other)") == 100
        for group in ("f", "aB3", "Ab3"):
            assert total(admin, "window_documents_total", index=one_shard_jobs, group=group) == 1
