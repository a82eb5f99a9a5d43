"""One worker's dealings with the store: batching, waiting, and carrying on when it fails."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from reranker.ledger.stores.contract import CONNECTIONS, DAY, Booking, Lookup, Store
from reranker.ledger.stores.sqlite import SqliteStore

log = logging.getLogger(__name__)

# A booking travels with the next search's lookup, or else by itself after this long.
FLUSH_SECONDS = 0.05
MAINTAIN_SECONDS = 1.0  # also the time between tries of a store that has failed
PATIENT_SECONDS = 1.0  # for work that no search is waiting for
TICKS = 50  # turns of the event loop that the store is given, at least, before it is too slow
BATCH_ENTRIES = 500  # accounts booked in one exchange, unless one page has more
MAX_WAITING_ENTRIES = 200_000  # about 50 MB; past that, new bookings are dropped
# A write that changes no account. A store that is full, or is a replica, still answers reads.
_PROBE = Booking("", "probe", 0.0, False, 0.0, [], [], [])


def open_store(path: Path | None, url: str | None, half_life_days: float) -> Store:
    """The store that `[ledger]` describes. It connects on first use."""
    half_life = min(half_life_days * DAY, 1e12)
    if url:
        from reranker.ledger.stores.valkey import ValkeyStore

        return ValkeyStore(url, half_life)
    return SqliteStore(path or Path("ledger"), half_life)


class Bookkeeper:
    """After a fault, no search waits for the store until it answers again in the background.

    `count(result, pages)` is told of pages that were "booked" or "dropped".
    """

    def __init__(self, store: Store, count: Callable[[str, int], object] = lambda *_: None) -> None:
        self.store, self._count = store, count
        self.problem: str | None = None  # while the store is out of use
        self._waiting: deque[Booking] = deque()
        self._waiting_entries = 0
        self._looked_up_at = 0.0
        self._is_closing = False
        self._connections = asyncio.Semaphore(CONNECTIONS - 2)  # the rest serve the background
        self._background = asyncio.create_task(self._keep_up())

    async def snapshot(self, lookup: Lookup, wait: float) -> bytes | None:
        """A draw's balances, or None if the store does not give them within `wait` seconds."""
        self._looked_up_at = time.monotonic()
        async with self._connections:  # waiting for one of ours is not the store's time
            return None if self.problem else await self._exchange(lookup, wait)

    def book(self, booking: Booking) -> None:
        if self._waiting_entries > MAX_WAITING_ENTRIES:
            self._count("dropped", 1)
            return
        self._waiting.append(booking)
        self._waiting_entries += len(booking.names) + 1

    async def flush(self) -> None:
        while self._waiting and not self.problem:
            await self._exchange(None, PATIENT_SECONDS)
            await asyncio.sleep(0)

    async def probe(self) -> None:
        """Find out whether the store works, and set `problem` to match."""
        try:
            async with _patience(PATIENT_SECONDS):
                if self.problem:
                    await self.store.close()
                await self.store.exchange([_PROBE], None, time.time())
        except Exception as error:
            self.fail(error)
            return
        if self.problem:
            self.problem = None
            log.info("The ledger's store answers again.")

    async def close(self) -> None:
        self._is_closing = True
        await self._background
        await self.flush()
        self._count("dropped", len(self._waiting))
        await self.store.close()

    async def _exchange(self, lookup: Lookup | None, wait: float) -> bytes | None:
        batch, entries = [], 0
        while self._waiting and entries < BATCH_ENTRIES:
            batch.append(self._waiting.popleft())
            entries += len(batch[-1].names) + 1
        self._waiting_entries -= entries
        # A batch that failed may have been applied all the same, so it is never sent twice.
        result = "dropped"
        try:
            async with _patience(wait):
                snapshot = await self.store.exchange(batch, lookup, time.time())
            result = "booked"
            return snapshot
        except Exception as error:  # no fault of the store may stop a search
            self.fail(error)
            return None
        finally:
            self._count(result, len(batch))

    async def _keep_up(self) -> None:
        maintained_at = time.monotonic()
        while not self._is_closing:
            await asyncio.sleep(FLUSH_SECONDS)
            now = time.monotonic()
            if now - maintained_at >= MAINTAIN_SECONDS:
                if self.problem:
                    await self.probe()
                await self._maintain()
                maintained_at = time.monotonic()
            if now - self._looked_up_at >= FLUSH_SECONDS or self._waiting_entries > BATCH_ENTRIES:
                await self.flush()

    async def _maintain(self) -> None:
        """Also while the store has a problem, since dropping what has expired may make room."""
        try:
            async with _patience(PATIENT_SECONDS):
                await self.store.maintain(time.time())
        except TimeoutError:
            pass  # the rest can be dropped next time
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        problem = "It is too slow." if isinstance(error, TimeoutError) else str(error)
        if not self.problem:
            log.error("The ledger's store failed, so searches go without its prices: %s", problem)
        self.problem = problem or type(error).__name__


@asynccontextmanager
async def _patience(seconds: float) -> AsyncIterator[None]:
    """A timeout that does not count the time for which the event loop was busy with other work.

    It is counted in ticks, and a tick that comes late is still only one.
    """
    timers: list[asyncio.TimerHandle] = []
    async with asyncio.timeout(None) as limit:
        _tick(limit, timers, seconds / TICKS, TICKS)
        try:
            yield
        finally:
            timers[-1].cancel()
            timers.clear()  # a cycle would keep the whole request until a collection


def _tick(
    limit: asyncio.Timeout, timers: list[asyncio.TimerHandle], seconds: float, left: int
) -> None:
    if left:
        loop = asyncio.get_running_loop()
        timers.append(loop.call_later(seconds, _tick, limit, timers, seconds, left - 1))
    else:
        limit.reschedule(0)
