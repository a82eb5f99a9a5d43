"""Keep-alive connections to one node, for the searches that we send ourselves.

A fair search makes two requests, and aiohttp's client spends seven times the processor time on
each that llhttp's parser does. Streamed traffic, where that does not matter, stays on aiohttp.
"""

import asyncio
import ssl
import time
from collections import deque
from typing import NamedTuple, cast
from urllib.parse import urlsplit

import httptools
from multidict import CIMultiDict
from yarl import URL

CONNECT_SECONDS = 1.5  # within the default deadline, so that another node still gets its turn
IDLE_SECONDS = 15.0  # firewalls drop quiet connections without a word

Headers = CIMultiDict[str]


class Reply(NamedTuple):
    code: int
    headers: Headers
    body: bytes


class Unreachable(OSError):
    """No connection was made, so nothing was sent."""


class Pool:
    def __init__(self, url: str, tls: ssl.SSLContext, timeout: float) -> None:
        self._url = urlsplit(url)
        self._host = URL(url).host_port_subcomponent  # with no default port, as AWS signs it
        self._tls = tls if self._url.scheme == "https" else None
        self._timeout = timeout
        self._idle: deque[_Connection] = deque()  # the most recently used is last

    async def send(self, method: str, path: str, headers: Headers, body: bytes) -> Reply:
        """`path` and `headers` hold no line break, since they passed a parser or were quoted."""
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        head = (
            f"{method} {self._url.path}{path} HTTP/1.1\r\nHost: {self._host}\r\n"
            f"{lines}Content-Length: {len(body)}\r\n\r\n"
        )
        request = head.encode(errors="surrogateescape") + body
        connection = self._reusable() or await self._connect()
        try:
            reply = await connection.ask(request, self._timeout)
        except BaseException:  # cancelled too: a late answer must not reach the next caller
            connection.transport.abort()
            raise
        self._idle.append(connection)
        return reply

    def close(self) -> None:
        """Close the idle connections. The next request opens a fresh one."""
        while self._idle:
            self._idle.pop().transport.close()

    def _reusable(self) -> "_Connection | None":
        while self._idle and self._idle[0].good_until < time.monotonic():
            self._idle.popleft().transport.close()
        while self._idle:
            connection = self._idle.pop()
            if not connection.transport.is_closing():
                return connection
        return None

    async def _connect(self) -> "_Connection":
        host, port = self._url.hostname or "", self._url.port or (443 if self._tls else 80)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                loop = asyncio.get_running_loop()
                return (await loop.create_connection(_Connection, host, port, ssl=self._tls))[1]
        except OSError as error:
            raise Unreachable(f"Cannot connect to {self._url.netloc}: {error!r}") from error


class _Connection(asyncio.Protocol):
    """One request at a time. The `on_` methods are the parser's callbacks."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._unasked: asyncio.Future[Reply] = self._loop.create_future()
        self._unasked.cancel()
        self._reply = self._unasked
        self.on_message_begin()
        self.good_until = 0.0

    async def ask(self, request: bytes, timeout: float) -> Reply:
        self._reply = self._loop.create_future()
        self.transport.write(request)
        timer = self._loop.call_later(timeout, self._fail, TimeoutError("no answer in time"))
        try:
            return await self._reply
        finally:
            timer.cancel()
            self._reply = self._unasked  # or an idle connection would hold its last answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(ConnectionError(f"the answer is not HTTP: {error}"))

    def connection_lost(self, error: Exception | None) -> None:
        has_length = "Content-Length" in self._headers or "Transfer-Encoding" in self._headers
        if self._chunks and not (has_length or error):  # such a body ends with its connection
            self.on_message_complete()
        self._fail(ConnectionError(f"the connection closed: {error or 'by the other side'}"))

    def on_message_begin(self) -> None:
        self._headers: Headers = CIMultiDict()
        self._chunks: list[bytes] = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.add(name.decode(), value.decode(errors="surrogateescape"))

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        code = self._parser.get_status_code()
        if code < 200:  # an interim answer; the real one follows
            return
        is_awaited = not self._reply.done()
        if not (is_awaited and self._parser.should_keep_alive()):
            self.transport.close()
        if is_awaited:
            self._reply.set_result(Reply(code, self._headers, b"".join(self._chunks)))
        self.good_until = time.monotonic() + IDLE_SECONDS
        self.on_message_begin()

    def _fail(self, error: Exception) -> None:
        self.transport.abort()
        if not self._reply.done():
            self._reply.set_exception(error)
