"""Talk to the cluster's nodes, with the caller's credentials and nobody else's."""

import asyncio
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar
from urllib.parse import quote

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from indexer.errors import EvenrankError
from reranker.config import ClusterSettings
from reranker.proxy.cluster.pool import CONNECT_SECONDS, Headers, Pool, Reply, Unreachable
from reranker.proxy.protocol.outcomes import Refused

KEY_HEADER = "X-Evenrank-Key"
POLICY_HEADER = "X-Evenrank-Policy"
REST_SECONDS = 5.0  # how long a node that failed is tried last
HOP_BY_HOP = (
    "Connection",
    "Expect",
    "Host",
    "Keep-Alive",
    "Proxy-Authenticate",
    "Proxy-Authorization",
    "Proxy-Connection",
    "TE",
    "Trailer",
    "Transfer-Encoding",
    "Upgrade",
)
_PLAIN = re.compile(r"\w*", re.ASCII)
_NEVER_SENT = (Unreachable, aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
Result = TypeVar("Result")


def end_to_end(headers: Mapping[str, str], *also_drop: str) -> Headers:
    """A copy without the headers that belong to one connection."""
    kept = CIMultiDict(headers)
    for name in (*kept.get("Connection", "").replace(",", " ").split(), *HOP_BY_HOP, *also_drop):
        kept.popall(name, None)
    return kept


def caller_headers(request: web.BaseRequest, *also_drop: str) -> Headers:
    headers = end_to_end(request.headers, KEY_HEADER, POLICY_HEADER, *also_drop)
    # Without the true address last, a cluster that trusts this proxy would trust any caller.
    chain = [*headers.popall("X-Forwarded-For", ()), request.remote or "unknown"]
    headers["X-Forwarded-For"] = ", ".join(chain)
    return headers


def address(path: str, params: Mapping[str, str]) -> str:
    pairs = [f"{_quoted(name)}={_quoted(value)}" for name, value in params.items()]
    return f"{path}?{'&'.join(pairs)}" if pairs else path


def _quoted(text: str) -> str:
    return text if _PLAIN.fullmatch(text) else quote(text, safe="")  # quoting is slow


def trust(cluster: ClusterSettings) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=cluster.trusted_certificates)
    except OSError as error:
        raise EvenrankError(
            f"Cannot read certificates from {cluster.trusted_certificates}: {error}. "
            "Give a PEM file."
        ) from error


class Upstream:
    def __init__(self, cluster: ClusterSettings) -> None:
        tls = trust(cluster)
        self._pools = {url: Pool(url, tls, cluster.timeout) for url in cluster.urls}
        self._failed_at = dict.fromkeys(cluster.urls, -REST_SECONDS)
        self._turn = 0
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls),
            cookie_jar=aiohttp.DummyCookieJar(),  # one caller's session must not serve another
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            max_field_size=2**16,
            # No limit on the answer: calls such as _reindex take as long as they take.
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        )
        # aiohttp would resend a PUT or DELETE whose connection broke. It has no public switch.
        self._session._retry_connection = False

    async def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
        await self._session.close()

    async def search(self, path: str, headers: Headers, body: bytes, method: str = "POST") -> Reply:
        """Send a read-only request, and hold its whole answer."""
        return await self._on_any_node(
            lambda node: self._pools[node].send(method, path, headers, body), read_only=True
        )

    async def open(
        self,
        method: str,
        path: str,
        headers: Headers,
        body: bytes | aiohttp.StreamReader | None,
        *,
        read_only: bool,
    ) -> aiohttp.ClientResponse:
        """Send any request, and return once its answer begins."""

        def send(node: str) -> Awaitable[aiohttp.ClientResponse]:
            url = URL(node + path, encoded=True)
            return self._session.request(
                method, url, headers=headers, data=body, allow_redirects=False
            )

        return await self._on_any_node(send, read_only=read_only)

    async def _on_any_node(
        self, send: Callable[[str], Awaitable[Result]], *, read_only: bool
    ) -> Result:
        """A request that may write moves to the next node only if none of it was sent."""
        nodes = self._nodes()
        failure = Refused(503, "cluster_unreachable", "No node of the cluster answers.")
        # The first node gets a second try, since a pooled connection may just have closed.
        for node in [*nodes, nodes[0]] if read_only else nodes:
            try:
                return await send(node)
            except asyncio.CancelledError:  # by the deadline, perhaps: the node may be frozen
                self._failed_at[node] = time.monotonic()
                raise
            except (OSError, aiohttp.ClientError) as error:
                self._failed_at[node] = time.monotonic()
                was_sent = not isinstance(error, _NEVER_SENT)
                failure = _broken(error) if was_sent else failure
                failure.__cause__ = error
                if was_sent and (not read_only or isinstance(error, TimeoutError)):
                    break
        raise failure

    def _nodes(self) -> list[str]:
        nodes = list(self._failed_at)
        if len(nodes) == 1:
            return nodes
        self._turn = (self._turn + 1) % len(nodes)
        recently = time.monotonic() - REST_SECONDS
        in_turn = nodes[self._turn :] + nodes[: self._turn]
        return sorted(in_turn, key=lambda node: self._failed_at[node] > recently)


def _broken(error: Exception) -> Refused:
    if isinstance(error, TimeoutError):
        return Refused(504, "cluster_timeout", "The cluster did not answer in time.")
    message = "The connection to the cluster broke. A write may or may not have been applied."
    return Refused(502, "cluster_disconnected", message)
