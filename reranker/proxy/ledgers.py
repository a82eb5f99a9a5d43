"""The proxy's side of `scope = "traffic"`: which books a search uses, and what operators see."""

import asyncio
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from reranker.config import LedgerSettings
from reranker.core.distribution import Floats
from reranker.ledger.bookkeeper import Bookkeeper, open_store
from reranker.ledger.shared import SharedLedger, Ticket, book_name
from reranker.ledger.standing import Standing, read_standing
from reranker.ledger.stores.contract import Lookup, Store
from reranker.proxy.indices.catalog import Catalog
from reranker.proxy.indices.ranker import Gathered, Ranked, Ranker
from reranker.proxy.telemetry.metrics import Metrics

# Callers of the rerank endpoint show no credentials, so they cannot touch the books of searches.
SOURCES = ("search", "rerank")
SHARED_SHOWINGS = 1000  # booked for a draw that many visitors may share; a visitor's own has 1
STORE_PART_OF_DEADLINE = 0.05
REST = 20  # times as long as reading the books took, before they are read again
GAUGES = {
    "accounts": "Groups in the books",
    "behind": "Groups that are owed much, both in all and for their size",
    "due": "Exposure that groups are due",
    "owed": "Exposure that the constraint still requires",
}

LABELS = ("index", "policy", "source")
UNAVAILABLE = ("degraded", "ledger_unavailable")


class Showing(NamedTuple):
    """Which search an order is for, as the books tell searches apart."""

    source: str  # one of SOURCES
    identity: str  # the same for all of its pages
    is_one_visitors: bool


@dataclass(slots=True)
class Priced(Ranked):
    """An order from a ledger, which is booked once its page has been served."""

    ledger: SharedLedger
    ticket: Ticket
    most_showings: int


def check_ledgers(catalog: Catalog) -> None:
    """Refuse a store that will never work, if any policy needs one."""
    if _with_ledgers(catalog):
        _store(catalog.settings.ledger).check()


async def store_problem(catalog: Catalog) -> str | None:
    """Why the store does not answer now, if any policy needs one."""
    if not _with_ledgers(catalog):
        return None
    keeper = Bookkeeper(_store(catalog.settings.ledger))
    await keeper.probe()
    await keeper.close()
    return keeper.problem


class Ledgers:
    """One worker's way to the books of every policy."""

    def __init__(self, catalog: Catalog, metrics: Metrics) -> None:
        self._catalog, self._metrics = catalog, metrics
        self._keeper = self._open(catalog.settings.ledger) if _with_ledgers(catalog) else None
        self._standings: list[tuple[dict[str, str], Standing]] = []
        self._reading: asyncio.Task[None] | None = None
        self._fresh_until = 0.0

    async def adopt(self, catalog: Catalog) -> None:
        before, self._catalog = self._catalog.settings.ledger, catalog
        old, settings = self._keeper, catalog.settings.ledger
        self._fresh_until = 0.0
        if old is None and _with_ledgers(catalog):
            self._keeper = self._open(settings)
        elif old and settings != before:
            self._keeper = self._open(settings)
            await old.close()

    async def close(self) -> None:
        if self._reading:
            self._reading.cancel()
        if self._keeper:
            await self._keeper.close()

    async def order(
        self, ranker: Ranker, gathered: Gathered, utilities: Floats, draw: str, showing: Showing
    ) -> Priced:
        """Order one search at the prices that its first page fixed."""
        ledger = ranker.ledger
        assert ledger and self._keeper, "a catalog with ledgers opens the store"
        ticket = await ledger.order(
            self._keeper,
            _name_of_books(ranker, showing.source),
            showing.identity,
            replace(gathered.candidates, scores=utilities),
            gathered.shares,
            self._catalog.settings.server.deadline * STORE_PART_OF_DEADLINE,
        )
        plan = ticket.plan
        most = 1 if showing.is_one_visitors else SHARED_SHOWINGS
        status, reason = (plan.status, plan.reason) if ticket.has_books else UNAVAILABLE
        return Priced(gathered, plan, plan.order, 1.0, draw, status, reason, ledger, ticket, most)

    async def first_told(self, name: str, data: bytes) -> bytes:
        """What a draw's first page stored under `name`. With no store that answers, `data`."""
        if self._keeper is None:
            return data
        wait = self._catalog.settings.server.deadline * STORE_PART_OF_DEADLINE
        return await self._keeper.snapshot(Lookup("told:", name, [], data), wait) or data

    def book(self, ranked: Ranked, offset: int, size: int) -> None:
        """Book a page that was served, if a ledger ordered it."""
        if isinstance(ranked, Priced):  # once the response is on its way
            asyncio.get_running_loop().call_soon(self._book, ranked, offset, offset + size)

    async def report(self) -> dict[str, Any]:
        """For an operator: each set of books, with the groups that are owed most."""
        await self._read_books(patience=60)
        books = [labels | msgspec.to_builtins(standing) for labels, standing in self._standings]
        return {"problem": self._keeper.problem if self._keeper else None, "books": books}

    async def gauges(self) -> list[Metric]:
        """Totals, which name no group."""
        if not self._keeper:
            return []
        await self._read_books(patience=1)
        is_up = float(not self._keeper.problem)
        families: list[Metric] = [
            GaugeMetricFamily("evenrank_ledger_up", "1 if the store answers", is_up)
        ]
        for name, summary in GAUGES.items():
            family = GaugeMetricFamily(f"evenrank_ledger_{name}", summary, labels=LABELS)
            for labels, standing in self._standings:
                family.add_metric([*labels.values()], getattr(standing, name))
            families.append(family)
        return families

    def _book(self, ranked: Priced, start: int, end: int) -> None:
        if self._keeper:
            self._keeper.book(
                ranked.ledger.booking(ranked.ticket, start, end, ranked.most_showings)
            )

    def _open(self, settings: LedgerSettings) -> Bookkeeper:
        def count(result: str, pages: int) -> None:
            self._metrics.ledger_pages(result).inc(pages)

        return Bookkeeper(_store(settings), count)

    async def _read_books(self, patience: float) -> None:
        """Large books are slow to read, so a caller who cannot wait gets the last reading."""
        keeper = self._keeper
        if not keeper or keeper.problem or time.monotonic() < self._fresh_until:
            return
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_all(keeper))
        await asyncio.wait([self._reading], timeout=patience)

    async def _read_all(self, keeper: Bookkeeper) -> None:
        await keeper.probe()  # a scan has no time limit, so a frozen store would hold it for ever
        await keeper.flush()
        if keeper.problem:
            return
        started, standings = time.monotonic(), []
        try:
            for ranker, ledger in _with_ledgers(self._catalog):
                for source in SOURCES:
                    book = _name_of_books(ranker, source)
                    groups = ranker.settings.groups
                    standing = await read_standing(keeper.store, book, ledger.pricing, groups)
                    labels = dict(zip(LABELS, (ranker.index, ranker.name, source), strict=True))
                    if standing.accounts or source == "search":
                        standings.append((labels, standing))
        except Exception as error:
            keeper.fail(error)
            return
        self._standings, now = standings, time.monotonic()
        self._fresh_until = now + REST * (now - started)


def _store(settings: LedgerSettings) -> Store:
    return open_store(settings.path, settings.url, settings.half_life_days)


def _with_ledgers(catalog: Catalog) -> list[tuple[Ranker, SharedLedger]]:
    rankers = [ranker for index in catalog.indices.values() for ranker in index.rankers.values()]
    return [(ranker, ranker.ledger) for ranker in rankers if ranker.ledger]


def _name_of_books(ranker: Ranker, source: str) -> str:
    """Debts mean nothing under another constraint, and nobody saw the pages of shadow mode."""
    settings = ranker.settings
    return book_name(ranker.index, ranker.name, settings.constraint, settings.shadow, source)
