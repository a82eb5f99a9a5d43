"""A ledger whose books are in a store, so that workers and replicas share them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from zlib import crc32

import numpy as np

from indexer.errors import EvenrankError
from reranker.core.candidates import Candidates
from reranker.core.distribution import Floats
from reranker.fairness.shares import GivenShares
from reranker.ledger.accounts import Accounts
from reranker.ledger.bookkeeper import Bookkeeper
from reranker.ledger.pricing import Claims, PricedOrder, Pricing
from reranker.ledger.stores.contract import Booking, Lookup

REMEMBERED = 250_000  # accounts whose numbers a worker keeps; then it starts again
LONGEST_NAME = 200
MOST_ACCOUNTS = 2000  # in a window, unless it has more documents than that
SEPARATOR = "\t"  # between an account's attribute and its group
ROUNDING = 1e-6  # the parts of a showing may add up to slightly over 1


@dataclass(slots=True)
class Ticket:
    """An order, and what is needed to book the pages of it that are served."""

    plan: PricedOrder
    book: str
    draw: str
    names: list[str]  # of the window's accounts
    has_books: bool  # False if the store failed, and the order has no prices


class SharedLedger:
    """One policy's terms, applied to books that a `Bookkeeper` reaches."""

    def __init__(self, pricing: Pricing) -> None:
        self.pricing = pricing
        self._accounts = pricing.new_accounts()

    async def order(
        self,
        keeper: Bookkeeper,
        book: str,
        draw: str,
        candidates: Candidates,
        shares: GivenShares | None,
        wait: float,
    ) -> Ticket:
        """Order candidates, whose scores are their utilities, at the prices of this draw."""
        claims, names = self._claims(candidates, shares)
        fingerprints = struct.pack(f"<{len(names)}I", *(crc32(name.encode()) for name in names))
        snapshot = await keeper.snapshot(Lookup(book, draw, names, fingerprints), wait)
        plan = self.pricing.order(claims, _balances(snapshot or b"", fingerprints))
        return Ticket(plan, book, draw, names, snapshot is not None)

    def booking(self, ticket: Ticket, start: int, end: int, most_showings: int) -> Booking:
        """The entries for having served the positions from `start` to `end`."""
        attention = ticket.plan.attention
        start, end = min(start, len(attention)), min(end, len(attention))
        seen = attention[start:end].sum()
        showings, names, due, received = 0.0, [], [], []
        if seen:
            showings, names = float(seen / attention.sum()), ticket.names
            due, received = self.pricing.entries(ticket.plan, start, end).T.tolist()
        most = most_showings + ROUNDING
        return Booking(ticket.book, ticket.draw, showings, most, names, due, received)

    def _claims(
        self, candidates: Candidates, shares: GivenShares | None
    ) -> tuple[Claims, list[str]]:
        if len(self._accounts) > REMEMBERED:
            self._accounts = self.pricing.new_accounts()
        claims = self.pricing.claims(
            self._accounts,
            candidates.scores,
            candidates.groups,
            shares,
            candidates.pinned,
            candidates.tiers,
            candidates.ids,
        )
        most = max(MOST_ACCOUNTS, (len(candidates) + 1) * len(candidates.groups))
        if len(claims.numbers) > most:  # or one search could keep the store from all others
            raise EvenrankError(f"The documents of one window are in more than {most:,} groups.")
        return claims, _names(self._accounts, claims.numbers.tolist())


@lru_cache(maxsize=1024)
def book_name(*parts: str | bool) -> str:
    """A short prefix for the keys of the books that `parts` identify."""
    return blake2b(repr(parts).encode(), digest_size=6).hexdigest() + ":"


def _names(accounts: Accounts, numbers: Sequence[int]) -> list[str]:
    attributes, keys = accounts.attributes, accounts.keys
    names = [attributes[number] + SEPARATOR + keys[number] for number in numbers]
    is_text = "".join(names).replace(SEPARATOR, "").isprintable()
    if is_text and max(map(len, names), default=0) <= LONGEST_NAME:
        return names
    return [_storable(name) for name in names]


def _storable(name: str) -> str:
    """The name, or its start and a hash if it is too long or is not plain text."""
    plain = name[:LONGEST_NAME].encode(errors="replace").decode().replace("\0", "?")
    if plain == name:
        return name
    return f"{plain}~{blake2b(name.encode(errors='surrogatepass'), digest_size=8).hexdigest()}"


def _balances(snapshot: bytes, fingerprints: bytes) -> Floats:
    """The balances of the window's accounts. One that the snapshot lacks starts level."""
    count = len(snapshot) // 12  # see `Lookup` for the layout
    stored_prints, sums = snapshot[: 4 * count], snapshot[4 * count : 12 * count]
    stored = np.frombuffer(sums, "<f4").reshape(count, 2)
    if stored_prints == fingerprints:
        return stored.astype(np.float64)
    # The window has changed since the draw's first page.
    rows = {mark: row for row, mark in enumerate(np.frombuffer(stored_prints, "<u4").tolist())}
    wanted = [rows.get(mark, count) for mark in np.frombuffer(fingerprints, "<u4").tolist()]
    return np.vstack([stored, np.zeros(2)])[wanted]
