"""Managed and secured clusters: stand-ins for each known quirk, and the real plugin if it is on."""

import gzip
import hashlib
import json
import re
import secrets
from base64 import b64encode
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
from tests.proxy.trouble import proxy_and_admin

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


@pytest.mark.parametrize("code", [404, 403], ids=["AWS Serverless", "no monitor privilege"])
def test_the_engines_version_is_not_needed(code, shim, one_shard_jobs, modelled):
    shim.before = lambda request: request.path == "/" and (code, b"{}")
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


def masked(_, text):
    return re.sub(rb"group-[fm]", lambda found: hashlib.sha256(found[0]).hexdigest().encode(), text)


def hidden(_, text):
    return text.replace(b'"gender":', b'"other":')


@pytest.mark.parametrize(
    ("change", "policy", "status"),
    [
        (masked, {"protected": ["group-f"]}, "degraded; reason=group_masked"),
        (masked, {"shares": {"group-f": 0.5}}, "degraded; reason=group_masked"),
        (masked, {}, "fair"),
        (hidden, {}, "degraded; reason=group_hidden"),
    ],
)
def test_a_masked_or_hidden_group_is_called_that(change, policy, status, engine_url, shim, jobs):
    with proxy_for(shim.url, {jobs: BY_GENDER | policy}) as url:
        shim.before = rewriting(engine_url, change)
        assert send(url, f"/{jobs}/_search", BODY).status == status


def test_a_group_that_is_masked_for_the_proxy_too_is_caught_at_the_start(engine_url, shim, jobs):
    shim.before = rewriting(engine_url, masked)
    starting = proxy_for(shim.url, {jobs: BY_GENDER | {"protected": ["group-f"]}})
    with pytest.raises(EvenrankError, match="mask"), starting:
        pass


def test_a_caller_who_may_not_render_templates_gets_the_engines_answer(shim, jobs):
    with proxy_for(shim.url, {jobs: BY_GENDER}) as url:
        shim.before = lambda request: "/_render/" in request.path and (403, b"{}")
        answer = send(url, f"/{jobs}/_search/template", {"source": {"query": Q}})
    assert (answer.status, len(answer.hits)) == ("skipped; reason=template", 10)


def test_document_level_rules_change_no_page(engine_url, shim, indexed_jobs):
    def without_versions(request, text):
        is_by_id = "/_mget" in request.path
        return re.sub(rb'"_(seq_no|primary_term)":\d+,', b"", text) if is_by_id else text

    def with_rules(request, text):
        text = without_versions(request, text)
        return re.sub(rb'(?<="_score":)[\d.]+', lambda score: b"%r" % (float(score[0]) + 1), text)

    path = f"/{indexed_jobs}/_search"
    with proxy_for(shim.url, {indexed_jobs: BY_GENDER}) as url:
        plain = send(url, path, BODY)
        shim.before = rewriting(engine_url, without_versions)
        unversioned = send(url, path, BODY)
        shim.before = rewriting(engine_url, with_rules)
        ruled = send(url, path, BODY)
    assert any("/_mget" in request.path for request in shim.seen)
    assert (unversioned.status, unversioned.ids) == ("fair", plain.ids)
    # Raising every score may choose another of several equally good plans, so ids may differ.
    assert ruled.status == "fair"
    scores = [hit["_score"] for hit in ruled.hits]
    assert scores == pytest.approx([hit["_score"] + 1 for hit in plain.hits])
    assert ruled.hits[0]["_score"] == pytest.approx(plain.hits[0]["_score"] + 1)


@pytest.fixture
def new_user(engine_url, new_index_name):
    """Make a user of OpenSearch's security plugin, and return its name and password."""
    if send(engine_url, "/_plugins/_security/health", method="GET").code != 200:
        pytest.skip("runs under `make test-docker ENGINE=opensearch-secured`")
    made = []

    def make(index, actions, cluster=(), **rules):
        name, password = new_index_name(), f"aA1-{secrets.token_urlsafe()}"
        on_index = {"index_patterns": [f"{index}*"], "allowed_actions": actions, **rules}
        for kind, body in {
            "roles": {"cluster_permissions": list(cluster), "index_permissions": [on_index]},
            "internalusers": {"password": password, "opendistro_security_roles": [name]},
        }.items():
            made.append(f"/_plugins/_security/api/{kind}/{name}")
            assert send(engine_url, made[-1], body, "PUT").code == 201
        return name, password

    yield make
    for path in made:
        send(engine_url, path, method="DELETE")


def test_the_permissions_in_the_manual_are_enough(new_user, engine_url, indexed_jobs, monkeypatch):
    own = ["read", "indices:admin/get", "indices:admin/mappings/get"]
    name, password = new_user(indexed_jobs, own, cluster=["cluster:monitor/main"])
    monkeypatch.setenv("EVENRANK_USER", name)
    monkeypatch.setenv("EVENRANK_PASSWORD", password)

    def search(**rules):
        user = ":".join(new_user(indexed_jobs, ["read"], ["cluster_composite_ops_ro"], **rules))
        headers = {"Authorization": f"Basic {b64encode(user.encode()).decode()}"}
        return send(url, f"/{indexed_jobs}/_search", BODY, headers=headers)

    indices = {indexed_jobs: BY_GENDER | {"protected": ["group-f"]}}
    with proxy_and_admin(engine_url, indices) as (url, admin):
        assert send(admin, "/ready", method="GET").json["problems"] == []
        assert search().status == "fair"
        assert search(masked_fields=["gender"]).status == "degraded; reason=group_masked"
        assert search(fls=["~gender"]).status == "degraded; reason=group_hidden"
        northern = search(dls=json.dumps({"term": {"city": "north"}}))
        assert {hit["_source"]["city"] for hit in northern.hits} == {"north"}
        assert "reason" not in northern.status
