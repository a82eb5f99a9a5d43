"""The proxy's side of the ledger: which books a search uses, and what operators see."""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from reranker.core.candidates import Candidates
from reranker.core.distribution import Floats
from reranker.fairness import FairExposure
from reranker.ledger.bookkeeper import Bookkeeper, open_store
from reranker.ledger.pricing import Pricing
from reranker.ledger.shared import Numbering, Sheet, book_name
from reranker.ledger.small_groups import SmallGroups
from reranker.ledger.standing import Reading, Standing
from reranker.ledger.stores.contract import Lookup, Store
from reranker.ledger.stores.sqlite import writable_in_place_of
from reranker.proxy.indices.catalog import Catalog
from reranker.proxy.indices.ranker import SOURCES, Gathered, PolicyRanker, Ranked
from reranker.proxy.telemetry.metrics import Metrics

SHARED_SHOWINGS = 1000  # booked for a draw that many visitors may share; a visitor's own has 1
STORE_PART_OF_DEADLINE = 0.25
REST = 20  # times as long as reading the books took, before they are read again
QUICK_TO_NUMBER, NUMBERED_AT_ONCE = 1000, 8  # documents
GAUGES = {
    "accounts": "Groups in the books",
    "behind": "Groups that are owed much, both in all and for their size",
    "due": "Exposure that groups are due",
    "owed": "Exposure that the constraint still requires",
    "newcomers_waiting": "New listings that reached a window lately, and lack their start",
}
LABELS = ("index", "policy", "scope", "source")


class Showing(NamedTuple):
    """Which search an order is for, as the books tell searches apart."""

    source: str  # one of SOURCES
    identity: str  # the same for all of its pages
    is_one_visitors: bool


def check_ledgers(catalog: Catalog) -> None:
    """Refuse a store that will never work, unless only small groups would miss it."""
    settings = catalog.settings.ledger
    if settings.url or (settings.path and _has_traffic_scope(catalog)):
        _store(catalog, settings.path).check()


async def store_problem(catalog: Catalog) -> str | None:
    """Why the store does not answer now, if any policy needs one."""
    if not any(_books(catalog)):
        return None
    keeper = Bookkeeper(_store(catalog, catalog.settings.ledger.path))
    await keeper.probe()
    await keeper.close()
    return keeper.problem


class Ledgers:
    """One worker's way to the books of every policy. The store is opened on first use."""

    def __init__(self, catalog: Catalog, metrics: Metrics) -> None:
        self._catalog, self._metrics = catalog, metrics
        self._opened: Bookkeeper | None = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._standings: list[tuple[dict[str, str], Standing]] = []
        self._reading: asyncio.Task[None] | None = None
        self._fresh_until = 0.0

    async def adopt(self, catalog: Catalog) -> None:
        before, self._catalog = self._catalog.settings.ledger, catalog
        self._fresh_until = 0.0
        if self._opened and catalog.settings.ledger != before:
            old, self._opened = self._opened, None
            await old.close()

    async def close(self) -> None:
        if self._reading:
            self._reading.cancel()
        if self._opened:
            await self._opened.close()
        if self._scratch:
            self._scratch.cleanup()

    async def rank(
        self,
        ranker: PolicyRanker,
        gathered: Gathered,
        utilities: Floats,
        draw: str,
        showing: Showing,
    ) -> Ranked:
        """Order one search. Where the books take part, they do as they stood for its first page."""
        book = _name_of_books(ranker, showing.source)
        most = 1 if showing.is_one_visitors else SHARED_SHOWINGS
        if terms := ranker.terms:
            window = ranker.window(gathered, utilities)
            numbering = ranker.numberings[showing.source]
            if gathered.is_large or len(window) > QUICK_TO_NUMBER:
                await _number_in_steps(numbering, window)
            claims, names = numbering.claims(window, gathered.shares)
            sheet = Sheet(book, showing.identity, names, most)
            snapshot = await self._snapshot(sheet.lookup)
            pricing = await ranker.compute(
                gathered, Pricing, terms, claims, sheet.balances(snapshot)
            )
            ranked = ranker.order(gathered, pricing.plan, draw)
            ranked.from_books = {"due": terms.dues(numbering.accounts) or "all_hits"}
            ranked.booking = partial(sheet.page_booking, pricing)
        else:
            plan = await ranker.compute(gathered, ranker.plan, gathered, utilities)
            if not (plan.left_to_traffic and isinstance(ranker.policy, FairExposure)):
                return await ranker.compute(gathered, ranker.order, gathered, plan, draw)
            groups = SmallGroups(ranker.policy, plan)
            sheet = Sheet(book, showing.identity, groups.names, most)
            snapshot = await self._snapshot(sheet.lookup)
            groups.set_balances(sheet.balances(snapshot))
            ranked = await ranker.compute(gathered, ranker.order, gathered, plan, draw)
            ranked.from_books["prices"] = groups.prices()
            ranked.booking = partial(sheet.order_booking, groups, ranked.order)
        if snapshot is None:
            ranked.status, ranked.reason = "degraded", "ledger_unavailable"
        return ranked

    async def first_told(self, name: str, value: Any = None) -> Any:
        """What a draw's first page stored under `name`. If none has, `value` is stored, if given.

        With no store that answers, it is always `value`.
        """
        text = b"" if value is None else msgspec.json.encode(value)
        told = await self._snapshot(Lookup("told:", name, [], text))
        return msgspec.json.decode(told) if told else value

    def book(self, ranked: Ranked, offset: int, size: int) -> None:
        """Book a page that was served, if the books took part, once the response is on its way."""
        if booking := ranked.booking:
            loop = asyncio.get_running_loop()
            loop.call_soon(lambda: self._keeper.book(booking(offset, offset + size)))

    async def report(self, group: str | None = None) -> dict[str, Any]:
        """For an operator: each set of books, with the groups that are owed most, or with one."""
        if not any(_books(self._catalog)):
            return {"problem": None, "books": []}
        if group is None:
            await self._read_books(patience=60)
        standings = self._standings if group is None else await self._read(group) or []
        books = [labels | msgspec.to_builtins(standing) for labels, standing in standings]
        return {"problem": self._keeper.problem, "books": books}

    async def gauges(self) -> list[Metric]:
        """Totals, which name no group."""
        if not any(_books(self._catalog)):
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

    @property
    def _keeper(self) -> Bookkeeper:
        if self._opened is None:
            settings = self._catalog.settings.ledger
            path = settings.path
            if not (path or settings.url):  # settings made in Python, which have no folder
                self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="evenrank-")
                path = Path(self._scratch.name)
            self._opened = Bookkeeper(
                _store(self._catalog, path),
                lambda result, pages: self._metrics.ledger_pages(result).inc(pages),
            )
        return self._opened

    async def _snapshot(self, lookup: Lookup) -> bytes | None:
        wait = self._catalog.settings.server.deadline * STORE_PART_OF_DEADLINE
        return await self._keeper.snapshot(lookup, wait)

    async def _read_books(self, patience: float) -> None:
        """Large books are slow to read, so a caller who cannot wait gets the last reading."""

        async def read() -> None:
            started = time.monotonic()
            if (standings := await self._read(None)) is not None:
                self._standings, now = standings, time.monotonic()
                self._fresh_until = now + REST * (now - started)

        if self._keeper.problem or time.monotonic() < self._fresh_until:
            return
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(read())
        await asyncio.wait([self._reading], timeout=patience)

    async def _read(self, group: str | None) -> list[tuple[dict[str, str], Standing]] | None:
        """Every set of books, whole or for one group. None if the store fails."""
        keeper, standings = self._keeper, []
        await keeper.probe()  # a scan has no time limit, so a frozen store would hold it for ever
        await keeper.flush()
        if keeper.problem:
            return None
        try:
            for ranker, reading, source in _books(self._catalog):
                book, standing = _name_of_books(ranker, source), Standing()
                if group is None:
                    async for chunk in keeper.store.scan(book, time.time()):
                        reading.add(standing, chunk)
                else:
                    found = await keeper.store.read(book, reading.names_of(group), time.time())
                    reading.add(standing, found, lists_all=True)
                if standing.accounts or (source == "search" and ranker.terms and group is None):
                    values = (ranker.index, ranker.name, ranker.settings.scope, source)
                    standings.append((dict(zip(LABELS, values, strict=True)), standing))
        except Exception as error:
            keeper.fail(error)
            return None
        return standings


async def _number_in_steps(numbering: Numbering, window: Candidates) -> None:
    """New names are slow to number, and no thread may do it, so other searches get turns."""
    for start in range(0, len(window), NUMBERED_AT_ONCE):
        some = slice(start, start + NUMBERED_AT_ONCE)
        numbering.accounts.number({name: values[some] for name, values in window.groups.items()})
        await asyncio.sleep(0)


def _store(catalog: Catalog, path: Path | None) -> Store:
    """Small groups' books go elsewhere if `path` is read-only, so the default needs no set-up."""
    settings = catalog.settings.ledger
    if path and not _has_traffic_scope(catalog):
        path = writable_in_place_of(path)
    return open_store(path, settings.url, settings.half_life_days)


def _has_traffic_scope(catalog: Catalog) -> bool:
    return any(ranker.terms for ranker, _, _ in _books(catalog))


def _books(catalog: Catalog) -> Iterator[tuple[PolicyRanker, Reading, str]]:
    for index in catalog.indices.values():
        for ranker in index.rankers.values():
            if ranker.reading:
                yield from ((ranker, ranker.reading, source) for source in SOURCES)


def _name_of_books(ranker: PolicyRanker, source: str) -> str:
    """Debts mean nothing under another constraint, and nobody saw the pages of shadow mode."""
    settings = ranker.settings
    return book_name(ranker.index, ranker.name, settings.constraint, settings.shadow, source)
