"""Talk to the cluster's nodes, with the caller's credentials unless the settings ask to sign."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import cache
from typing import TypeVar
from urllib.parse import quote

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from indexer.credentials import AwsSigner
from indexer.errors import EvenrankError
from reranker.config import AwsSettings, ClusterSettings
from reranker.proxy.cluster.nodes import Frozen, Nodes, trust
from reranker.proxy.cluster.pool import CONNECT_SECONDS, Headers, Pool, Reply, Unreachable
from reranker.proxy.protocol.outcomes import Refused
from reranker.proxy.protocol.wire import parse_params

KEY_HEADER = "X-Evenrank-Key"
POLICY_HEADER = "X-Evenrank-Policy"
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
_aws_signer = cache(AwsSigner)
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


class Upstream:
    def __init__(self, cluster: ClusterSettings) -> None:
        tls = trust(cluster)
        self.aws = cluster.aws
        self._nodes = Nodes(cluster.urls, tls)
        self._pools = {url: Pool(url, tls, cluster.timeout) for url in cluster.urls}
        self._session = _session(aiohttp.TCPConnector(limit=0, ssl=tls))
        # For retries: when one idle connection has gone stale, its neighbours have too.
        self._unpooled = _session(aiohttp.TCPConnector(limit=0, ssl=tls, force_close=True))

    async def close(self) -> None:
        self._nodes.close()
        for pool in self._pools.values():
            pool.close()
        await self._session.close()
        await self._unpooled.close()

    async def search(self, path: str, headers: Headers, body: bytes, method: str = "POST") -> Reply:
        """Send a read-only request, and hold its whole answer."""

        async def send(node: str, is_retry: bool) -> Reply:
            pool = self._pools[node]
            if is_retry:
                pool.close()
            if self.aws:
                signed = await _signed(self.aws, method, node, path, headers, body)
                return await pool.send(method, *signed, body)
            return await pool.send(method, path, headers, body)

        return await self._on_any_node(send, read_only=True)

    async def open(
        self,
        method: str,
        path: str,
        headers: Headers,
        body: bytes | AsyncIterator[bytes] | None,
        *,
        read_only: bool,
    ) -> aiohttp.ClientResponse:
        """Send any request, and return once its answer begins. A stream cannot be signed."""

        async def send(node: str, is_retry: bool) -> aiohttp.ClientResponse:
            sent_path, sent_headers = path, headers
            if self.aws:
                assert not isinstance(body, AsyncIterator)
                sent_path, sent_headers = await _signed(self.aws, method, node, path, headers, body)
            session = self._unpooled if is_retry else self._session
            url = URL(node + sent_path, encoded=True)
            return await session.request(
                method, url, headers=sent_headers, data=body, allow_redirects=False
            )

        return await self._on_any_node(send, read_only=read_only)

    async def _on_any_node(
        self, send: Callable[[str, bool], Awaitable[Result]], *, read_only: bool
    ) -> Result:
        """A request that may write moves to the next node only if none of it was sent."""
        nodes = self._nodes.in_order()
        failure: Refused | None = None
        # The first node gets a second try, since a pooled connection may just have closed.
        for tries, node in enumerate([*nodes, nodes[0]] if read_only else nodes):
            try:
                return await self._nodes.wait(node, send(node, tries > 0), read_only)
            except asyncio.CancelledError:  # by the deadline, perhaps: the node may be slow
                self._nodes.failed(node)
                raise
            except (OSError, aiohttp.ClientError) as error:
                if isinstance(error.__cause__, Refused):  # the caller's body stalled
                    raise error.__cause__ from None
                self._nodes.failed(node)
                if isinstance(error, (Frozen, *_NEVER_SENT)):
                    failure = failure or _unreachable()
                    failure.__cause__ = error
                elif read_only and not isinstance(error, TimeoutError):
                    failure = _broken(error)
                    failure.__cause__ = error
                else:
                    raise _broken(error) from error
        raise failure or _unreachable()


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    session = aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),  # one caller's session must not serve another
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        max_field_size=2**16,
        # No limit on the answer: calls such as _reindex take as long as they take.
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
    )
    # aiohttp would resend a PUT or DELETE whose connection broke. It has no public switch.
    session._retry_connection = False
    return session


async def _signed(
    aws: AwsSettings, method: str, node: str, path: str, headers: Headers, body: bytes | None
) -> tuple[str, Headers]:
    """The path and headers to send, with our signature in place of the caller's credentials."""
    # AWS and the engine read `;` and `+` in a query differently, so leave them no room to.
    resource, _, query = path.partition("?")
    path = address(resource, parse_params(query))

    def sign() -> dict[str, str]:
        return _aws_signer(aws.region, aws.service)(method, node + path, body)

    try:
        signature = await asyncio.to_thread(sign)  # renewing credentials waits on the network
    except EvenrankError as error:
        raise Refused(503, "cannot_sign", "The proxy has no valid AWS credentials.") from error
    signed = CIMultiDict(
        (name, value) for name, value in headers.items() if not name.lower().startswith("x-amz-")
    )
    signed.update(signature)
    return path, signed


def _unreachable() -> Refused:
    return Refused(503, "cluster_unreachable", "No node of the cluster answers.")


def _broken(error: Exception) -> Refused:
    if isinstance(error, TimeoutError):
        return Refused(504, "cluster_timeout", "The cluster did not answer in time.")
    message = "The connection to the cluster broke. A write may or may not have been applied."
    return Refused(502, "cluster_disconnected", message)
