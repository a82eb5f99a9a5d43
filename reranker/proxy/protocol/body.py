"""Take in a caller's body, within limits of size and time."""

import asyncio
import time
from collections.abc import AsyncIterator

from aiohttp import web

from reranker.proxy.protocol.outcomes import Refused

# A caller may keep us waiting this long. What it sends earns the time back, at this rate.
PATIENCE_SECONDS = 10.0
SLOWEST_BYTES_A_SECOND = 1024


async def chunks_of(request: web.BaseRequest) -> AsyncIterator[bytes]:
    """The body as it arrives. A caller who stalls, or only drips, is refused with 408."""
    patience = PATIENCE_SECONDS
    while not request.content.at_eof():
        started = time.monotonic()
        try:
            async with asyncio.timeout(patience):
                chunk = await request.content.readany()
        except TimeoutError:
            raise Refused(408, "request_timeout", "The body did not arrive in time.") from None
        earned = len(chunk) / SLOWEST_BYTES_A_SECOND
        patience = min(patience + earned - (time.monotonic() - started), PATIENCE_SECONDS)
        yield chunk


async def read_start(request: web.BaseRequest, limit: int) -> bytes:
    """The body as sent. If it is over `limit` bytes, so is the result, and the rest is unread."""
    if request.content.is_eof():  # the usual case, which needs no timer
        return request.content.read_nowait()
    chunks, size = [], 0
    async for chunk in chunks_of(request):
        chunks.append(chunk)
        size += len(chunk)
        if size > limit:
            break
    return b"".join(chunks)
