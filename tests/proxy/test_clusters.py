"""Clusters that cannot be run here: a stand-in for each known quirk, before a real engine."""

import gzip
import hashlib
import re
from urllib.parse import parse_qsl, urlsplit

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from indexer.errors import EvenrankError
from reranker.proxy.cluster import upstream
from tests.proxy.conftest import MAPPING, generated_jobs
from tests.proxy.shapes import Q
from tests.proxy.support import ndjson, proxy_for, send
from tests.proxy.trouble import proxy_and_admin, total

BODY = {"query": Q, "ext": {"evenrank": {"draw": 1}}}
BY_GENDER = {"group": "gender"}
MADE_UP = Credentials("MADEUPKEY", "made-up-secret", "made-up-token")


def rewriting(engine_url, change):
    """For `shim.before`: the engine's answer, after `change(request, text)`."""

    def answer(request):
        real = send(engine_url, request.path, request.body or None, request.method)
        return real.code, change(request, real.raw)

    return answer


@pytest.fixture
def aws_keys(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", MADE_UP.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", MADE_UP.secret_key)
    monkeypatch.setenv("AWS_SESSION_TOKEN", MADE_UP.token)


def is_signed(request, service):
    """Have botocore sign the request again, as it arrived."""
    sent = re.search(
        r"SignedHeaders=(.*), Signature=(.*)", request.headers.get("authorization", "")
    )
    if not sent:
        return False
    names, url = sent[1].split(";"), urlsplit(request.path)
    again = AWSRequest(
        request.method,
        f"http://{request.headers['host']}{url.path}",
        {name: request.headers[name] for name in names},
        params=parse_qsl(url.query, keep_blank_values=True),
    )
    again.context["timestamp"] = request.headers["x-amz-date"]
    auth = SigV4Auth(MADE_UP, service, "eu-west-1")
    return (
        sent[2] == auth.signature(auth.string_to_sign(again, auth.canonical_request(again)), again)
        and request.headers["x-amz-content-sha256"] == hashlib.sha256(request.body).hexdigest()
        and {"host", *(name for name in request.headers if name.startswith("x-amz-"))} == {*names}
    )


@pytest.mark.parametrize("service", ["es", "aoss"])
def test_every_request_is_signed_for_aws(service, aws_keys, shim, indexed_jobs, new_index_name):
    jobs, written, log = indexed_jobs, new_index_name(), new_index_name()
    cluster = {"aws": {"region": "eu-west-1", "service": service}}
    theirs = {"Authorization": "AWS4-HMAC-SHA256 stale", "X-Amz-Date": "1", "X-Amz-Other": "1"}
    bulk = ndjson({"index": {}}, {"text": "é" * 200_000})
    with proxy_for(shim.url, {jobs: BY_GENDER}, cluster=cluster, log={"index": log}) as url:
        answers = [
            send(url, f"/{jobs}/_search", BODY, headers=theirs),
            send(url, f"/{jobs},{jobs}*/_search?q=title:python+data;size=3", method="GET"),
            send(url, f"/{jobs}/_search?sort=sku&pretty", {}),
            send(url, "/_msearch", ndjson({"index": jobs}, BODY, {"index": jobs}, {"size": 0})),
            send(url, f"/{written}/_bulk", iter([bulk[:9], bulk[9:]]), headers=theirs),
            send(url, f"/{written}/_doc/a%20b%2F%C3%A9?routing=a/b*", {}, "PUT"),
            send(url, f"/{written}", method="DELETE"),
        ]
        send(url, "/x/_count", gzip.compress(b"{}"), headers={"Content-Encoding": "gzip"})
    assert [answer.code for answer in answers] == [200] * 5 + [201, 200]
    assert (answers[0].status, len(answers[1].hits)) == ("fair", 3)
    assert any(request.path.startswith(f"/{log}/_bulk") for request in shim.seen)
    assert [request.path for request in shim.seen if not is_signed(request, service)] == []


def test_nothing_is_sent_unsigned_when_the_credentials_lapse(aws_keys, shim, jobs, monkeypatch):
    def lapsed(*_):
        raise EvenrankError("Cannot renew the AWS credentials.")

    with proxy_for(shim.url, {jobs: BY_GENDER}, cluster={"aws": {"region": "eu-west-1"}}) as url:
        shim.seen.clear()
        monkeypatch.setattr(upstream, "_aws_signer", lambda *_: lapsed)
        answers = [send(url, f"/{jobs}/{path}", {}) for path in ("_search", "_doc")]
    assert {(a.code, a.status) for a in answers} == {(503, "degraded; reason=cannot_sign")}
    assert not any(request.method == "POST" for request in shim.seen)


def test_aws_serverless_need_not_give_its_version(shim, one_shard_jobs, modelled):
    shim.before = lambda request: request.path == "/" and (404, b"{}")
    with proxy_and_admin(shim.url, {one_shard_jobs: modelled}) as (url, admin):
        assert send(admin, "/ready", method="GET").json["problems"] == []
        assert send(url, f"/{one_shard_jobs}/_search", BODY).status == "fair"


@pytest.mark.parametrize("has_alias", [False, True])
def test_nor_is_an_index_uuid(has_alias, engine_url, client, shim, load):
    index = load(generated_jobs(60), MAPPING)
    name = f"{index}-alias" if has_alias else index
    if has_alias:
        client.indices.put_alias(index=index, name=name)

    def without_uuid(request, text):
        # The engine's own `filter_path` then drops whatever is left empty.
        text = re.sub(rb',?"settings":\{"index":\{"uuid":"[^"]*"\}\}', b"", text)
        return re.sub(rb'"uuid":"[^"]*",?', b"", text.replace(b'"%s":{}' % index.encode(), b""))

    shim.before = rewriting(engine_url, without_uuid)
    with proxy_and_admin(shim.url, {name: BY_GENDER}) as (url, admin):
        assert send(admin, "/ready", method="GET").json["problems"] == []
        assert send(url, f"/{name}/_search", BODY).status == "fair"


def test_search_replicas_keep_the_engines_choice_of_copies(engine_url, shim, indexed_jobs):
    def with_replicas(request, text):
        return text.replace(b'"uuid"', b'"number_of_search_replicas":"1","uuid"')

    shim.before = rewriting(engine_url, with_replicas)
    with proxy_for(shim.url, {indexed_jobs: BY_GENDER}) as url:
        shim.seen.clear()
        assert send(url, f"/{indexed_jobs}/_search", BODY).status == "fair"
    assert not any("preference" in request.path for request in shim.seen)


def test_an_index_without_sequence_numbers_is_reranked(shim, proxy, jobs, modelled):
    shim.before = lambda request: b"seq_no_primary_term" in request.body and (400, b"{}")
    with proxy_for(shim.url, {jobs: modelled}) as url:
        answer = send(url, f"/{jobs}/_search", BODY)
    assert (answer.status, answer.ids) == ("fair", send(proxy, f"/{jobs}/_search", BODY).ids)


def test_groups_from_a_cluster_with_no_scroll_are_refused_with_the_cause(shim, jobs):
    shim.before = lambda request: "scroll" in request.path and (404, b"")
    starting = proxy_for(shim.url, {jobs: BY_GENDER | {"groups_from": {"index": jobs}}})
    with pytest.raises(EvenrankError, match="no scroll"), starting:
        pass


@pytest.mark.parametrize(
    "path", ["/{}/_async_search", "/_query", "/_application/search_application/shop/_search"]
)
def test_other_ways_to_search_are_counted_as_skipped(path, shim, jobs):
    with proxy_and_admin(shim.url, {jobs: BY_GENDER}) as (url, admin):
        shim.before = lambda request: request.method == "POST" and (200, b'{"id": 1}')
        answer = send(url, path.format(jobs), {"query": Q})
        assert (answer.status, answer.json) == ("skipped; reason=other_api", {"id": 1})
        assert total(admin, "searches_total", reason="other_api") == 1
