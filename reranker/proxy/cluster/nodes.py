"""Which of the cluster's nodes to ask, and how to tell a frozen node from a slow search.

Time alone cannot tell them apart, since a search may rightly take minutes. So when a request has
waited a while, every node is asked a question that takes no work. A node that stays silent while
another answers is passed over until it speaks again.
"""

import asyncio
import logging
import ssl
import time
from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import TypeVar
from urllib.parse import urlsplit

from indexer.errors import EvenrankError
from reranker.config import ClusterSettings

log = logging.getLogger(__name__)

# Together these leave half of the default deadline for another node.
SUSPECT_SECONDS = 0.2
ROLL_CALL_SECONDS = 0.5
BETWEEN_ROLL_CALLS = 1.0
REST_SECONDS = 5.0  # how long a node that failed is tried last
Result = TypeVar("Result")


def trust(cluster: ClusterSettings) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=cluster.trusted_certificates)
    except OSError as error:
        raise EvenrankError(
            f"Cannot read certificates from {cluster.trusted_certificates}: {error}. "
            "Give a PEM file."
        ) from error


def answering(urls: Sequence[str], tls: ssl.SSLContext) -> list[str]:
    """The nodes that answer at once. If none does, none is to be preferred, and all are given."""
    if len(urls) == 1:
        return list(urls)
    with ThreadPoolExecutor(len(urls)) as threads:
        answers = list(threads.map(lambda url: _answers(url, tls), urls))
    return [url for url, answered in zip(urls, answers, strict=True) if answered] or list(urls)


def _answers(url: str, tls: ssl.SSLContext) -> bool:
    parts = urlsplit(url)
    connect = partial(HTTPSConnection, context=tls) if parts.scheme == "https" else HTTPConnection
    try:
        with closing(connect(parts.netloc, timeout=ROLL_CALL_SECONDS)) as connection:
            # Neither engine wants credentials for OPTIONS, and any status shows life.
            connection.request("OPTIONS", f"{parts.path}/")
            connection.getresponse()
    except (OSError, HTTPException):
        return False
    return True


class Frozen(OSError):
    """The node fell silent while it held a read, which another node can answer."""


class Nodes:
    """Takes the nodes in turn, and keeps watch over the requests that wait for them."""

    def __init__(self, urls: Sequence[str], tls: ssl.SSLContext) -> None:
        self._urls, self._tls = list(urls), tls
        self._turn = 0
        self._is_in_use = False  # since the last roll call
        self._failed_at = dict.fromkeys(urls, -REST_SECONDS)
        self._silent: set[str] = set()
        # For each request under way: its node, whether it only reads, and when it began.
        self._waiting: dict[asyncio.Timeout, tuple[str, bool, float]] = {}
        self._watch = asyncio.create_task(self._keep_watch()) if len(urls) > 1 else None

    def close(self) -> None:
        if self._watch:
            self._watch.cancel()

    def in_order(self) -> list[str]:
        """Every node, with those that failed lately and those that are silent last."""
        if not self._watch:
            return self._urls
        self._turn, self._is_in_use = (self._turn + 1) % len(self._urls), True
        lately = time.monotonic() - REST_SECONDS
        in_turn = self._urls[self._turn :] + self._urls[: self._turn]
        return sorted(in_turn, key=lambda url: (url in self._silent, self._failed_at[url] > lately))

    def failed(self, url: str) -> None:
        self._failed_at[url] = time.monotonic()

    async def wait(self, url: str, answer: Awaitable[Result], read_only: bool) -> Result:
        """Raises `Frozen` for a read. A write waits on, since the node may yet apply it."""
        if not self._watch:
            return await answer
        patience = asyncio.timeout(None)
        try:
            async with patience:
                self._waiting[patience] = (url, read_only, time.monotonic())
                return await answer
        except TimeoutError:
            if patience.expired():
                raise Frozen(f"{url} does not answer") from None
            raise
        finally:
            del self._waiting[patience]

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(SUSPECT_SECONDS)
            long_ago = time.monotonic() - SUSPECT_SECONDS
            is_slow = any(since < long_ago for _, _, since in self._waiting.values())
            if is_slow or (self._silent and self._is_in_use):
                self._is_in_use = False
                await self._call_the_roll()
                await asyncio.sleep(BETWEEN_ROLL_CALLS)

    async def _call_the_roll(self) -> None:
        silent = set(self._urls) - set(await asyncio.to_thread(answering, self._urls, self._tls))
        for url in silent - self._silent:
            log.warning("Passing over %s until it answers.", url)
        self._silent = silent
        for patience, (url, read_only, _) in self._waiting.items():
            if url in silent and read_only and not patience.expired():
                patience.reschedule(0)
