"""What every store does, and the format of what it holds.

An account holds the columns of `ledger.learning`, when it was updated, and its group's name as
written. Readers fade all but its price by the time since then, and it expires once it has faded
to nothing. Format 1 had only due, received and the time; the other columns then start at 0.

A draw holds the balances that its first page saw, so that later pages get the same prices; how
many showings of it have been booked; and the part of them whose later pages may still be.
"""

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple, Protocol

import msgspec

from indexer.errors import EvenrankError

FORMAT_VERSION = 2
DAY = 86_400.0
FORGOTTEN = 0.01  # an account whose due and received add up to less is closed
DRAW_SECONDS = 1800  # a draw is remembered for this long after its last page
CHUNK = 500  # accounts that a scan reads at a time
CONNECTIONS = 16  # the most exchanges that a worker has under way
ROUNDING = 1e-6  # the parts of a showing may add up to slightly over 1


class Balance(NamedTuple):
    name: str
    label: str  # empty if the name already ends with it
    due: float
    received: float
    price: float


class Booking(msgspec.Struct, gc=False):
    """A page that was served.

    It is ignored if it would take its draw past `most_showings`, or if it skips the top of a
    ranking whose top nobody was shown: the groups up there would be due, and could not be paid.
    Only a draw's first showing moves prices, since its repeats cannot respond to them.
    """

    book: str
    draw: str
    showings: float  # this page's part of the attention of a whole ranking
    skips_top: bool
    most_showings: float
    names: list[str]
    labels: list[str]
    entries: list[list[float]]  # as in `ledger.learning`


class Lookup(msgspec.Struct, gc=False):
    """Asks for a draw's snapshot. If it has none, one is made from these accounts.

    A snapshot is `header`, and then each account's columns as little-endian 32-bit floats.
    One with no accounts has no bookings to keep it from expiring, so each lookup does.
    """

    book: str
    draw: str
    names: list[str]
    header: bytes


class Store(Protocol):
    def check(self) -> None:
        """Raise `EvenrankError` if the place will never work. Being down for now is no error."""

    async def exchange(
        self, bookings: Sequence[Booking], lookup: Lookup | None, now: float
    ) -> bytes:
        """In one atomic step, apply the bookings and then answer the lookup."""

    async def read(self, book: str, names: Sequence[str], now: float) -> list[Balance]:
        """Those of these accounts that exist."""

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
