"""Accounts whose books are in a store, so that workers and replicas share them."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from zlib import crc32

import numpy as np

from indexer.errors import EvenrankError
from reranker.core.candidates import Candidates
from reranker.core.distribution import Floats, Indices
from reranker.fairness.shares import GivenShares
from reranker.ledger.accounts import Name
from reranker.ledger.claims import Claims, Terms
from reranker.ledger.learning import COLUMNS
from reranker.ledger.pricing import Pricing
from reranker.ledger.small_groups import SmallGroups
from reranker.ledger.stores.contract import ROUNDING, Booking, Lookup

# A worker keeps the numbers of this many accounts, or of names this long, and then starts again.
REMEMBERED, REMEMBERED_CHARACTERS = 250_000, 20_000_000
LONGEST_NAME = 200
MAX_ACCOUNTS = 2000  # in a window, unless it has more documents than that
SEPARATOR = "\t"  # between an account's attribute and its group


class Sheet:
    """The accounts that one draw reads from a book, and then adds to."""

    def __init__(self, book: str, draw: str, accounts: Sequence[Name], most_showings: int) -> None:
        self._accounts, self._most_showings = accounts, most_showings + ROUNDING
        names = stored_names(accounts)
        fingerprints = struct.pack(f"<{len(names)}I", *(crc32(name.encode()) for name in names))
        self.lookup = Lookup(book, draw, names, fingerprints)

    def balances(self, snapshot: bytes | None) -> Floats:
        """A row for each account. One that the snapshot lacks starts level."""
        snapshot, wanted = snapshot or b"", self.lookup.header
        count = len(snapshot) // (4 + 4 * COLUMNS)
        stored = np.frombuffer(snapshot, "<f4", count * COLUMNS, 4 * count).reshape(-1, COLUMNS)
        if snapshot[: 4 * count] == wanted:
            return stored.astype(np.float64)
        # The window has changed since the draw's first page.
        marks = np.frombuffer(snapshot, "<u4", count).tolist()
        rows = {mark: row for row, mark in enumerate(marks)}
        found = [rows.get(mark, count) for mark in np.frombuffer(wanted, "<u4").tolist()]
        return np.vstack([stored, np.zeros(COLUMNS)])[found]

    def page_booking(self, pricing: Pricing, first: int, end: int) -> Booking:
        """For having served the positions from `first` to `end`, in traffic scope."""
        attention = pricing.plan.attention
        first, end = min(first, len(attention)), min(end, len(attention))
        showings = float(attention[first:end].sum() / (attention.sum() or 1.0))
        return self._booking(pricing.entries(first, end) if showings else None, showings, first > 0)

    def order_booking(self, groups: SmallGroups, order: Indices, first: int, end: int) -> Booking:
        """The same for small groups, whose first page books the whole order."""
        if first == 0 < end:
            return self._booking(groups.entries(order), 1.0, skips_top=False)
        return self._booking(None, 0.0, skips_top=True)

    def _booking(self, entries: Floats | None, showings: float, skips_top: bool) -> Booking:
        """A page with no entries still keeps its draw from expiring."""
        entries = np.zeros((0, COLUMNS)) if entries is None else entries
        lookup, rows = self.lookup, np.flatnonzero(entries[:, :COLUMNS].any(axis=1)).tolist()
        names, accounts = [lookup.names[row] for row in rows], map(self._accounts.__getitem__, rows)
        labels = ["" if label is key else _plain(str(label)) for _, key, label in accounts]
        terms = showings, skips_top, self._most_showings
        return Booking(lookup.book, lookup.draw, *terms, names, labels, entries[rows].tolist())


class Numbering:
    """One worker's numbers for the accounts of one set of books."""

    def __init__(self, terms: Terms) -> None:
        self._terms, self.accounts = terms, terms.new_accounts()

    def claims(self, window: Candidates, shares: GivenShares | None) -> tuple[Claims, list[Name]]:
        if len(self.accounts) > REMEMBERED or self.accounts.characters > REMEMBERED_CHARACTERS:
            counts, self.accounts = self.accounts.counts, self._terms.new_accounts()
            self.accounts.counts = counts
        claims = self._terms.claims(self.accounts, window, shares)
        most = max(MAX_ACCOUNTS, (len(window) + 1) * len(window.groups))
        if len(claims.attributes) > most:  # or one search could keep the store from all others
            raise EvenrankError(f"The documents of one window are in more than {most:,} groups.")
        return claims, self.accounts.names(claims.numbers.tolist())


@lru_cache(maxsize=1024)
def book_name(*parts: str | bool) -> str:
    """A short prefix for the keys of the books that `parts` identify."""
    return blake2b(repr(parts).encode(), digest_size=6).hexdigest() + ":"


def stored_names(accounts: Sequence[Name]) -> list[str]:
    names = [attribute + SEPARATOR + key for attribute, key, _ in accounts]
    is_text = "".join(names).replace(SEPARATOR, "").isprintable()
    if is_text and max(map(len, names), default=0) <= LONGEST_NAME:
        return names
    return [_storable(name) for name in names]


def _storable(name: str) -> str:
    """The name, or its start and a hash if it is too long or is not plain text."""
    if (plain := _plain(name)) == name:
        return name
    return f"{plain}~{blake2b(name.encode(errors='surrogatepass'), digest_size=8).hexdigest()}"


def _plain(text: str) -> str:
    return text[:LONGEST_NAME].encode(errors="replace").decode().replace("\0", "?")
