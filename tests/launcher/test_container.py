"""The SDK's requests, as an Engine API on a socket of our own receives them.

It runs no container: the port that it reports is the test suite's real engine.
"""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from reranker.launcher import TemporaryEngine, container
from reranker.launcher.places import docker_node


class EngineApi(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        url = urlsplit(self.path)
        call = f"{self.command} {re.sub(r'^/v[0-9.]+', '', url.path)}"
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.calls.append(call)
        status, reply = self.server.reply(call, dict(parse_qsl(url.query)), body)
        self.send_response(status)
        if status == 204:
            self.end_headers()
            return
        text = json.dumps(reply).encode()
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(text), text))

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class Docker(ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path, port):
        super().__init__(str(path), EngineApi)
        self.port, self.calls, self.created = port, [], []
        self.image = self.container = self.start_error = None
        self.pull_event = {"status": "Downloading", "id": "a", "progressDetail": {"current": 1}}

    def reply(self, call, query, body):
        if call == "GET /version":
            return 200, {"ApiVersion": "1.47"}
        if call.startswith("GET /images/"):
            return (200, {"Id": "i"}) if self.image else (404, {"message": "No such image: x"})
        if call == "POST /images/create":
            self.image = f"{query['fromImage']}:{query['tag']}"
            return 200, self.pull_event
        if call == "POST /containers/create":
            self.created.append(body)
            self.container = {"Id": "c", "Config": body, "State": {"Status": "created"}}
            return 201, {"Id": "c"}
        if call.startswith("GET /containers/"):
            return (200, self.container) if self.container else (404, {"message": "No such"})
        if call == "POST /containers/c/start":
            if self.start_error:
                return 500, {"message": self.start_error}
            ports = {"9200/tcp": [{"HostIp": "127.0.0.1", "HostPort": str(self.port)}]}
            self.container |= {"State": {"Status": "running"}, "NetworkSettings": {"Ports": ports}}
        if call == "DELETE /containers/c":
            self.container = None
        return 204, None


@pytest.fixture
def docker(engine_url, home, monkeypatch):
    address = urlsplit(engine_url)
    if (address.scheme, address.hostname) != ("http", "127.0.0.1"):
        pytest.skip("the test cluster is not on this machine's loopback")
    monkeypatch.delenv("EVENRANK_ENGINE")
    monkeypatch.setattr(container, "inside_container", lambda: False)
    monkeypatch.setattr("reranker.launcher.cluster._require_free", lambda port: None)
    with Docker(home / "docker.sock", address.port) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_official_image_is_published_on_loopback_and_its_volume_is_kept(docker, evenrank):
    up = evenrank("cluster", "up", "--port", docker.port, "--version", "2.19.1")
    assert (up.code, "Docker container" in up.out) == (0, True)
    (created,) = docker.created
    assert created["Image"] == docker.image == "opensearchproject/opensearch:2.19.1"
    assert created["HostConfig"]["PortBindings"] == {
        "9200/tcp": [{"HostIp": "127.0.0.1", "HostPort": str(docker.port)}]
    }
    assert {"discovery.type=single-node", "DISABLE_SECURITY_PLUGIN=true"} <= set(created["Env"])
    assert created["HostConfig"]["Binds"][0].endswith("-data-2.19.1:/usr/share/opensearch/data:rw")

    assert evenrank("cluster", "down").code == 0
    assert docker.calls[-2:] == ["POST /containers/c/stop", "DELETE /containers/c"]
    assert evenrank("cluster", "status").code == 1


def test_a_temporary_container_restarts_on_its_port_and_volume_then_removes_both(docker):
    with TemporaryEngine() as engine:
        engine.kill()
        assert docker.container is None
        engine.restart()
    first, second = (created["HostConfig"] for created in docker.created)
    assert first["PortBindings"]["9200/tcp"] == [{"HostIp": "127.0.0.1", "HostPort": ""}]
    assert second["PortBindings"]["9200/tcp"][0]["HostPort"] == str(docker.port)
    assert first["Binds"] == second["Binds"]
    assert f"DELETE /volumes/{first['Binds'][0].split(':')[0]}" in docker.calls
    assert docker.container is None


def test_a_failed_pull_is_reported_although_its_status_is_200(docker, evenrank):
    docker.pull_event = {"errorDetail": {"message": "no space left on device"}}
    result = evenrank("cluster", "up")
    assert "no space left" in result.err and "EVENRANK_ENGINE=native" in result.err
    assert not docker.created


def test_a_container_that_cannot_start_is_removed(docker, evenrank):
    docker.start_error = "port is already allocated"
    assert "port is already allocated" in evenrank("cluster", "up").err
    assert docker.container is None


def test_a_stranger_with_our_name_is_left_alone(docker, evenrank):
    docker.container = {"Id": "c", "Config": {"Labels": {}}, "State": {"Status": "running"}}
    assert "not running" in evenrank("cluster", "down").out
    assert docker.container


def test_native_never_contacts_docker(docker, evenrank, monkeypatch):
    monkeypatch.setenv("EVENRANK_ENGINE", "native")
    assert evenrank("cluster", "status").code == 1
    assert docker.calls == []


def test_a_silent_docker_is_an_error_only_when_it_was_chosen(home, evenrank, monkeypatch):
    monkeypatch.setenv("EVENRANK_ENGINE", "docker")
    assert "Docker failed" in evenrank("cluster", "up").err
    monkeypatch.delenv("EVENRANK_ENGINE")
    assert docker_node("any") is None
