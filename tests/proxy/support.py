"""A plain HTTP caller, and a shim that stands before the real engine to inject faults."""

import gzip
import http.client
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from reranker.config import parse_settings
from reranker.proxy import running
from tests.engines.modules import Engine


@dataclass
class Answer:
    code: int
    headers: http.client.HTTPMessage
    raw: bytes

    @property
    def json(self):
        zipped = self.headers["Content-Encoding"] == "gzip"
        return json.loads(gzip.decompress(self.raw) if zipped else self.raw)

    @property
    def status(self):
        return self.headers["X-Evenrank-Status"]

    @property
    def is_ranked(self):
        return not self.status.startswith(("skipped", "degraded"))

    @property
    def hits(self):
        return self.json["hits"]["hits"]

    @property
    def ids(self):
        return [hit["_id"] for hit in self.hits]


def send(url, path, body=None, method="POST", headers=None, tls=None):
    address = urlsplit(url).netloc
    connection = (
        http.client.HTTPSConnection(address, timeout=30, context=tls)
        if tls
        else http.client.HTTPConnection(address, timeout=30)
    )
    if isinstance(body, dict):
        body = json.dumps(body).encode()
    kind = {"Content-Type": "application/json"} if body is not None else {}
    try:
        connection.request(method, path, body, {**kind, **(headers or {})})
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())
    finally:
        connection.close()


def routing_apart_from(routing, client, index):
    """A routing that leads to another shard, if the index has one."""

    def shard_of(value):
        return client.search_shards(index=index, routing=value)["shards"][0][0]["shard"]

    return next((other for other in "bcdefghijk" if shard_of(other) != shard_of(routing)), "b")


def point_in_time(client, index):
    """The `pit` of a search's body."""
    is_opensearch = Engine.of(client).is_opensearch
    path = f"/{index}/{'_search/point_in_time' if is_opensearch else '_pit'}"
    opened = client.transport.perform_request("POST", path, params={"keep_alive": "10s"})
    return {"id": opened.get("pit_id") or opened["id"], "keep_alive": "10s"}


def ndjson(*lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


@contextmanager
def proxy_for(url, indices, **tables):
    tables["server"] = {"port": 0, "deadline": 20, **tables.get("server", {})}
    tables["cluster"] = {"url": url, **tables.get("cluster", {})}
    with running(parse_settings({"indices": indices, **tables})) as proxy:
        yield proxy


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def is_window(self):
        if b'"docvalue_fields"' not in self.body or b'"seq_no_primary_term"' not in self.body:
            return False
        return b'"_index":"' not in self.body  # a page that shows doc values names its index

    @property
    def is_page(self):
        is_ours = b'"seq_no_primary_term"' in self.body or "/_mget" in self.path
        return is_ours and not self.is_window


@dataclass
class Shim:
    """`before` may change a request, answer it with (code, body), or return "hang up"."""

    url: str = ""
    seen: list = field(default_factory=list)
    before: object = None
    headers: dict = field(default_factory=dict)

    def way(self):
        """How the proxy got its last page, going by the requests since `seen` was cleared."""
        sent = [request for request in self.seen if request.method == "POST"]
        if not any(request.is_window for request in sent):
            is_described = any(b'"_routing"' in request.body for request in sent)
            return "widened" if is_described else "the engine's"
        last_window = max(at for at, request in enumerate(sent) if request.is_window)
        pages = [
            request
            for request in sent[last_window + 1 :]
            if "/_mget" in request.path or re.search(rb'"track_total_hits":\w+}$', request.body)
        ]
        if not pages:
            return "the engine's"
        return "by id" if "/_mget" in pages[-1].path else "by search"


@contextmanager
def shim_for(engine_url, tls=None):
    shim = Shim()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = Seen(self.command, self.path, headers, body)
            shim.seen.append(request)
            injected = shim.before and shim.before(request)
            if injected == "hang up":
                self.close_connection = True
                return
            if not injected:
                kept = {"Content-Type": request.headers.get("content-type", "application/json")}
                answer = send(engine_url, request.path, request.body or None, self.command, kept)
                injected = answer.code, answer.raw
            self.send_response(injected[0])
            for name, value in {"Content-Type": "application/json", **shim.headers}.items():
                self.send_header(name, value)
            self.send_header("Content-Length", len(injected[1]))
            self.end_headers()
            self.wfile.write(injected[1])

        do_GET = do_POST = do_PUT = do_DELETE = do_HEAD = forward

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: None  # the proxy hangs up when its deadline passes
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    shim.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield shim
    finally:
        server.shutdown()
        server.server_close()
