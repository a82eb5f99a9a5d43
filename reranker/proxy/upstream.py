"""Talk to the cluster's nodes, with the caller's credentials and nobody else's."""

import ssl
import time
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlencode

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from indexer.errors import EvenrankError
from reranker.config import ClusterSettings
from reranker.proxy.outcomes import Refused

CONNECT_SECONDS = 3.0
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
Headers = CIMultiDict[str]


class Reply(NamedTuple):
    code: int
    headers: Headers
    body: bytes


def end_to_end(headers: Mapping[str, str], *also_drop: str) -> Headers:
    """A copy without the headers that belong to one connection."""
    kept = CIMultiDict(headers)
    for name in (*kept.get("Connection", "").split(","), *HOP_BY_HOP, *also_drop):
        kept.popall(name.strip(), None)
    return kept


def caller_headers(request: web.BaseRequest, *also_drop: str) -> Headers:
    headers = end_to_end(request.headers, "X-Evenrank-Key", *also_drop)
    # Without the true address last, a cluster that trusts this proxy would trust any caller.
    chain = [*headers.popall("X-Forwarded-For", ()), request.remote or "unknown"]
    headers["X-Forwarded-For"] = ", ".join(chain)
    return headers


def address(path: str, params: Mapping[str, str]) -> str:
    return f"{path}?{urlencode(params)}" if params else path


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
        self._failed_at = dict.fromkeys(cluster.urls, -REST_SECONDS)
        self._turn = 0
        self._search_timeout = aiohttp.ClientTimeout(
            sock_connect=CONNECT_SECONDS, sock_read=cluster.timeout
        )
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=trust(cluster)),
            cookie_jar=aiohttp.DummyCookieJar(),  # one caller's session must not serve another
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            max_field_size=2**16,
        )
        # aiohttp would resend a PUT or DELETE whose connection broke. It has no public switch.
        self._session._retry_connection = False

    async def close(self) -> None:
        await self._session.close()

    async def search(self, path: str, headers: Headers, body: bytes) -> Reply:
        """Send a read-only request, and hold its whole answer."""
        response = await self.open("POST", path, headers, body, read_only=True)
        async with response:
            try:
                content = await response.read()
            except aiohttp.ClientError as error:
                raise _broken(error) from error
        return Reply(response.status, end_to_end(response.headers, "Content-Length"), content)

    async def open(
        self,
        method: str,
        path: str,
        headers: Headers,
        body: bytes | aiohttp.StreamReader | None,
        *,
        read_only: bool,
    ) -> aiohttp.ClientResponse:
        """Try each node. A request that may write moves on only if none of it was sent."""
        # Writes such as _reindex take as long as they take.
        timeout = (
            self._search_timeout
            if read_only
            else aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
        )
        nodes = self._nodes()
        failure = Refused(503, "cluster_unreachable", "No node of the cluster answers.")
        # The first node gets a second try, since a pooled connection may just have closed.
        for node in [*nodes, nodes[0]] if read_only else nodes:
            try:
                return await self._session.request(
                    method,
                    URL(node + path, encoded=True),
                    headers=headers,
                    data=body,
                    allow_redirects=False,
                    timeout=timeout,
                )
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                self._failed_at[node] = time.monotonic()
                failure.__cause__ = error
            except aiohttp.ClientError as error:
                self._failed_at[node] = time.monotonic()
                failure = _broken(error)
                if not read_only or isinstance(error, TimeoutError):
                    break
        raise failure

    def _nodes(self) -> list[str]:
        nodes = list(self._failed_at)
        self._turn = (self._turn + 1) % len(nodes)
        recently = time.monotonic() - REST_SECONDS
        in_turn = nodes[self._turn :] + nodes[: self._turn]
        return sorted(in_turn, key=lambda node: self._failed_at[node] > recently)


def _broken(error: Exception) -> Refused:
    if isinstance(error, TimeoutError):
        failure = Refused(504, "cluster_timeout", "The cluster did not answer in time.")
    else:
        message = "The connection to the cluster broke. A write may or may not have been applied."
        failure = Refused(502, "cluster_disconnected", message)
    failure.__cause__ = error
    return failure
