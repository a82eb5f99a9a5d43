"""Take in a caller's body, within limits of size and time, and without holding up others."""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from aiohttp import web

from reranker.proxy.protocol.outcomes import Refused, Skipped

# A caller may keep us waiting this long. What it sends earns the time back, at this rate.
PATIENCE_SECONDS = 10.0
SLOWEST_BYTES_A_SECOND = 1024
SMALL_BYTES = 32 << 10  # work on less than this is quicker than handing it to a thread

# One thread, so that the event loop has just one rival for the interpreter.
_LARGE_WORK = ThreadPoolExecutor(1, thread_name_prefix="large-bodies")
Result = TypeVar("Result")


async def off_loop(size: int, work: Callable[..., Result], *arguments: object) -> Result:
    """Do `work` on `size` bytes: at once if they are few, or else on a thread."""
    if size <= SMALL_BYTES:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_LARGE_WORK, work, *arguments)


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


async def read_body(request: web.BaseRequest, limit: int) -> bytes:
    """The whole body as sent, still compressed if it was."""
    check_size(request.content_length or 0, limit)
    sent = await read_start(request, limit)
    check_size(len(sent), limit)
    return sent


async def text_start(request: web.BaseRequest, sent: bytes, limit: int) -> bytes:
    """What was sent, decompressed. If that is over `limit` bytes, only so much is returned."""
    if not sent or request.headers.get("Content-Encoding", "identity") == "identity":
        return sent
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or zlib, by its header
    try:
        # A few kilobytes can hold megabytes, so only the start shows how much work this is.
        text = inflater.decompress(sent, SMALL_BYTES)
        if not inflater.eof:
            rest = inflater.unconsumed_tail
            text += await off_loop(limit, inflater.decompress, rest, limit + 1 - len(text))
    except zlib.error:
        raise Skipped("unreadable_body") from None
    is_cut = len(text) > limit or len(sent) > limit
    if not is_cut and (not inflater.eof or inflater.unused_data):
        raise Skipped("unreadable_body")
    return text


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Refused(
            413,
            "too_large",
            f"The search is over {limit >> 20} MB. Split it, or raise `max_search_mb`.",
        )
