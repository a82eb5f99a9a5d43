"""Credentials, privacy, TLS and limits."""

import gzip
import http.client
import socket
import ssl
import subprocess
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from reranker.config import ServerSettings
from reranker.proxy.process.server import Listeners
from tests.proxy import shapes
from tests.proxy.support import ndjson, proxy_for, send, shim_for
from tests.proxy.trouble import eventually, proxy_and_admin, total

BODY = {"query": shapes.Q, "_source": False}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    name = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    try:
        subprocess.run(f"{make} {name}".split(), cwd=folder, check=True, capture_output=True)
    except FileNotFoundError:
        pytest.skip("openssl is needed to make a certificate")
    return str(folder / "cert.pem"), str(folder / "key.pem")


@pytest.mark.parametrize("name", [*shapes.RERANKED, *shapes.PASSED])
def test_no_group_or_feature_reaches_a_caller_who_did_not_ask(name, engine_url, proxy, jobs):
    params, body = (shapes.RERANKED | shapes.PASSED)[name]
    path = f"/{jobs}/_search?{params}&_source_includes=sku"
    direct, proxied = send(engine_url, f"{path}&size=240", body), send(proxy, path, body)
    for secret in (b"group-f", b"group-m", b"gender", b"secret_", b"votes"):
        assert secret not in proxied.raw + proxied.headers.as_bytes() or secret in direct.raw


def test_a_filtered_alias_stays_filtered(client, proxy, jobs, new_index_name):
    alias = new_index_name()
    client.indices.put_alias(index=jobs, name=alias, body={"filter": {"term": {"city": "north"}}})
    for path, body in (("_search", {"size": 200}), ("_msearch", ndjson({}, {"size": 200}))):
        answer = send(proxy, f"/{alias}/{path}", body)
        hits = answer.json.get("responses", [answer.json])[0]["hits"]["hits"]
        assert answer.is_ranked
        assert {hit["_source"]["city"] for hit in hits} == {"north"}


def test_only_the_callers_credentials_serve_the_caller(shim, jobs, modelled, monkeypatch):
    monkeypatch.setenv("EVENRANK_API_KEY", "operator")
    shim.headers["Set-Cookie"] = "session=first-caller"
    with proxy_for(shim.url, {jobs: modelled}) as url:
        assert {request.headers["authorization"] for request in shim.seen} == {"ApiKey operator"}
        for sent in ({"Authorization": "Basic Y2FsbGVyOng="}, {}):
            shim.seen.clear()
            send(url, f"/{jobs}/_search", BODY, headers=sent)
            send(url, f"/{jobs}/_msearch", ndjson({}, BODY, {}, {"size": 0}), headers=sent)
            send(url, f"/{jobs}/_count", headers=sent)
            served = [request for request in shim.seen if request.method == "POST"]
            assert len(served) == 6
            assert {r.headers.get("authorization") for r in served} == {sent.get("Authorization")}
            assert not any("cookie" in request.headers for request in served)


def test_a_proxy_with_no_credentials_of_its_own_still_reranks(shim, jobs):
    shim.before = lambda request: "authorization" not in request.headers and (401, b"{}")
    with proxy_for(shim.url, {jobs: {"group": "gender"}}) as url:
        assert send(url, f"/{jobs}/_search", BODY, headers={"Authorization": "x"}).status == "fair"
        assert send(url, f"/{jobs}/_search", BODY).code == 401


def test_no_request_chooses_another_host(engine_url, shim, jobs):
    with shim_for(engine_url) as bystander, proxy_for(shim.url, {jobs: {"group": "gender"}}) as url:
        other = urlsplit(bystander.url).netloc
        for target in (f"http://{other}/", f"//{other}/", f"/@{other}/", f"/\\{other}/"):
            send(url, target, method="GET", headers={"Host": other, "X-Forwarded-Host": other})
        assert send(url, other, method="CONNECT").code == 400
        shim.headers["Location"], shim.before = bystander.url, lambda _: (307, b"")
        assert send(url, f"/{jobs}/_search", BODY).code == 307
    assert not bystander.seen
    assert {request.headers["host"] for request in shim.seen} == {urlsplit(shim.url).netloc}


def test_tls_is_verified_in_both_directions(engine_url, jobs, certificate):
    cert, key = certificate
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(cert, key)
    indices, server = {jobs: {"group": "gender"}}, {"cert_file": cert, "key_file": key}
    with shim_for(engine_url, context) as shim:
        with proxy_for(shim.url, indices, server=server, cluster={"ca_file": cert}) as url:
            trusting = ssl.create_default_context(cafile=cert)
            assert send(url, f"/{jobs}/_search", BODY, tls=trusting).status == "fair"
            assert send(url, f"/{jobs}/_count", tls=trusting).json["count"] == 240
        shim.seen.clear()
        with proxy_for(shim.url, indices) as url:
            assert send(url, f"/{jobs}/_search", BODY).code == 503
            assert send(url, f"/{jobs}/_count").code == 503
        assert not shim.seen


def test_limits_refuse_without_asking_the_cluster(shim, jobs):
    path, big = f"/{jobs}/_search", b" " * (2 << 20)
    with proxy_for(shim.url, {jobs: {"group": "gender"}}, server={"max_search_mb": 1}) as url:
        shim.seen.clear()
        assert send(url, path, b"", headers={"Content-Length": str(1 << 40)}).code == 413
        assert send(url, path, gzip.compress(big), headers={"Content-Encoding": "gzip"}).code == 413
        for depth in (300, 100_000):
            assert send(url, path, b'{"a":' * depth + b"1" + b"}" * depth).code == 400
        assert send(url, f"/{jobs}/_msearch", b"\n{}\n" * 10_002).code == 413
        assert send(url, path, {"ext": {"ubi": {"query_id": []}}}).code == 400
    assert not any("search" in request.path for request in shim.seen)


def test_an_upload_streams_through(jobs):
    """The upstream sees the first chunk while the caller still holds the rest."""
    with socket.create_server(("127.0.0.1", 0)) as upstream:
        address = upstream.getsockname()
    with proxy_for(f"http://127.0.0.1:{address[1]}", {jobs: {"group": "gender"}}) as url:
        with socket.create_server(address) as upstream:
            caller = http.client.HTTPConnection(urlsplit(url).netloc, timeout=10)
            caller.request("POST", "/_bulk", b"first", {"Content-Length": str(1 << 30)})
            upstream.settimeout(10)
            received = b""
            while not received.startswith(b"POST /_bulk"):  # the proxy's own look-ups come too
                with upstream.accept()[0] as connection:
                    received = connection.recv(4096)
                    if received.startswith(b"POST") and not received.endswith(b"first"):
                        received += connection.recv(4096)
            caller.close()
        assert received.endswith(b"\r\n\r\nfirst")


def test_a_stranger_can_probe_and_scrape_but_not_reload_or_read_groups(
    engine_url, jobs, monkeypatch
):
    def ask(method, path, source="127.0.0.2", **headers):
        connection = http.client.HTTPConnection(urlsplit(admin).netloc, source_address=(source, 0))
        with closing(connection):
            connection.request(method, path, headers=headers)
            answer = connection.getresponse()
            return answer.status, answer.read()

    index = {"group": "gender", "shares": {"group-f": 0.4, "group-x": 0.1}}
    with proxy_and_admin(engine_url, {jobs: index}) as (url, admin):
        send(url, f"/{jobs}/_search", BODY)
        eventually(lambda: total(admin, "missing_groups_total", group="group-x"))
        monkeypatch.setenv("EVENRANK_ADMIN_TOKEN", "")
        assert ask("POST", "/reload", Authorization="Bearer ")[0] == 403
        monkeypatch.setenv("EVENRANK_ADMIN_TOKEN", "right")
        gateway = {"source": "127.0.0.1", "X-Forwarded-For": "192.0.2.1"}
        for stranger in ({}, {"Authorization": "Bearer wrong"}, gateway):
            assert ask("GET", "/health", **stranger)[0] == 200
            assert ask("GET", "/ready", **stranger) == (200, b'{"ready": true}')
            assert ask("POST", "/reload", **stranger)[0] == 403
            assert ask("GET", "/ledger", **stranger)[0] == 403
            scraped = ask("GET", "/metrics", **stranger)[1]
            assert b"missing_groups_total{" in scraped and b"searches_total{" in scraped
            assert b"group-" not in scraped and b"gender" not in scraped
        assert b'group="group-f"' in ask("GET", "/metrics", Authorization="Bearer right")[1]
        assert b"Only `evenrank serve`" in ask("POST", "/reload", Authorization="Bearer right")[1]


@pytest.mark.parametrize("server", [{}, {"admin_host": "127.0.0.2"}])
def test_the_operators_port_listens_only_where_it_is_told(server):
    settings = ServerSettings(port=0, **server)
    with closing(Listeners.open(settings)) as listeners:
        assert listeners.admin.getsockname()[0] == server.get("admin_host", "127.0.0.1")
