"""What every store does, and the format of what it holds.

An account holds (due, received, updated). Readers fade it by the time since `updated`, and it
expires once it has faded to nothing. A draw holds the balances that its first page saw, so that
later pages get the same prices, and how many showings of it have been booked.
"""

from collections.abc import AsyncIterator, Sequence
from typing import Protocol

import msgspec

from indexer.errors import EvenrankError

FORMAT_VERSION = 1
DAY = 86_400.0
FORGOTTEN = 0.01  # an account whose due and received add up to less is closed
DRAW_SECONDS = 1800  # a draw is remembered for this long after its last page
CHUNK = 500  # accounts that a scan reads at a time

Balance = tuple[str, float, float]  # an account's name, due and received


class Booking(msgspec.Struct, gc=False):
    """A page that was served. It is ignored if it would take its draw past `most_showings`."""

    book: str
    draw: str
    showings: float  # this page's part of the attention of a whole ranking
    most_showings: float
    names: list[str]
    due: list[float]
    received: list[float]


class Lookup(msgspec.Struct, gc=False):
    """Asks for a draw's snapshot. If it has none, one is made from these accounts.

    A snapshot is `fingerprints`, 4 bytes for each account, and then each account's due and
    received as little-endian 32-bit floats.
    """

    book: str
    draw: str
    names: list[str]
    fingerprints: bytes


class Store(Protocol):
    def check(self) -> None:
        """Raise `EvenrankError` if the place will never work. Being down for now is no error."""

    async def exchange(
        self, bookings: Sequence[Booking], lookup: Lookup | None, now: float
    ) -> bytes:
        """In one atomic step, apply the bookings and then answer the lookup."""

    def scan(self, book: str, now: float) -> AsyncIterator[list[Balance]]:
        """Every account of a book, a chunk at a time."""

    async def maintain(self, now: float) -> None:
        """Called about once a second, to drop what has expired."""

    async def close(self) -> None:
        """Let go of the connections. The next call opens them again."""


def newer_format(place: object, version: object) -> EvenrankError:
    return EvenrankError(
        f"The ledger at {place} has format {version}, and this evenrank reads up to "
        f"{FORMAT_VERSION}. Upgrade evenrank, or give [ledger] another place."
    )
