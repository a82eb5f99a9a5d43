"""Books in a SQLite file, which the workers of one machine share.

Calls run on the event loop, since a thread would cost more than they do. They never wait for the
disk to sync, and wait for another worker's lock by yielding.
"""

import asyncio
import fcntl
import logging
import math
import os
import sqlite3
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing, suppress
from hashlib import blake2b
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from indexer.errors import EvenrankError
from reranker.ledger.learning import COLUMNS, HIGHEST_PRICE, PRICE
from reranker.ledger.stores.contract import (
    CHUNK,
    DRAW_SECONDS,
    FORGOTTEN,
    FORMAT_VERSION,
    ROUNDING,
    Balance,
    Booking,
    Lookup,
    newer_format,
)

log = logging.getLogger(__name__)
Result = TypeVar("Result")

FILE = "books.sqlite"
QUICK_RETRIES = 20  # a lock is usually held for less time than the loop's shortest sleep
SWEPT_ACCOUNTS = 2000  # looked at in each `maintain`

_SETTINGS = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
PRAGMA journal_size_limit = {64 << 20};
"""
# The statements that take the file to each format, from the one before.
_MIGRATIONS = {
    1: [
        """CREATE TABLE IF NOT EXISTS accounts (
            name TEXT PRIMARY KEY, due REAL NOT NULL, received REAL NOT NULL, updated REAL NOT NULL
        ) WITHOUT ROWID"""
    ],
    2: [
        "ALTER TABLE accounts ADD taught REAL NOT NULL DEFAULT 0",
        "ALTER TABLE accounts ADD price REAL NOT NULL DEFAULT 0",
        "ALTER TABLE accounts ADD label TEXT NOT NULL DEFAULT ''",
        "DROP TABLE IF EXISTS draws",
        "CREATE TABLE draws (name TEXT UNIQUE NOT NULL, expires, showings, unread, snapshot)",
    ],
}
_FADE = "pow(0.5, max(?1 - updated, 0) / ?2)"  # ?1 is always the time, and ?2 the half-life
# ?3 is 1 if the page moves prices; ?4 to ?6 are the book, name and label; the rest is an entry.
_ADD = f"""
INSERT INTO accounts
VALUES (?4 || ?5, ?7, ?8, ?1, ?3 * ?9, max(?11, min(?3 * ?10, {HIGHEST_PRICE})), ?6)
ON CONFLICT (name) DO UPDATE SET
    due = due * {_FADE} + ?7,
    received = received * {_FADE} + ?8,
    taught = taught * {_FADE} + ?3 * ?9,
    price = max(?11, min(price + ?3 * ?10, {HIGHEST_PRICE})),
    label = CASE label WHEN '' THEN ?6 ELSE label END,
    updated = ?1
"""
_SNAPSHOT = f"""
SELECT CASE WHEN updated IS NULL THEN 0 ELSE {_FADE} END, due, received, taught, price
FROM json_each(?4) LEFT JOIN accounts ON name = ?3 || value
"""
_EMPTY = (0.0,) * (1 + COLUMNS)
_READ_DRAW = "SELECT showings, unread, snapshot FROM draws WHERE name = ?"
_NO_DRAW = 0, 0, None
_WRITE_DRAW = "REPLACE INTO draws VALUES (?, ?, ?, ?, ?)"  # at the end, so the first expire first
_BALANCE = f"SELECT name, label, due * {_FADE}, received * {_FADE}, price FROM accounts"
_SCAN = f"{_BALANCE} WHERE name > ?3 ORDER BY name LIMIT ?4"


def writable_in_place_of(folder: Path) -> Path:
    """`folder`, or if it is read-only, a private one among the temporary files.

    Its name comes from `folder`, so that every worker finds the same.
    """
    nearest = next(path for path in (folder / FILE, *(folder / FILE).parents) if path.exists())
    if os.access(nearest, os.W_OK) and (nearest.is_dir() or nearest == folder / FILE):
        return folder
    name = blake2b(os.fsencode(folder.absolute()), digest_size=6).hexdigest()
    with suppress(OSError):
        spare = Path(tempfile.gettempdir(), f"evenrank-ledger-{os.getuid()}-{name}")
        spare.mkdir(mode=0o700, exist_ok=True)
        if spare.lstat().st_uid == os.getuid() and not spare.is_symlink():
            log.info("%s is read-only, so small groups' books are kept in %s.", folder, spare)
            return spare
    return folder


class SqliteStore:
    def __init__(self, folder: Path, half_life: float) -> None:
        self._path, self._half_life = folder / FILE, half_life
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None  # of the file that was opened
        self._swept_name = ""

    def check(self) -> None:
        with suppress(OSError):
            self._create()
        if not (os.access(self._path, os.W_OK) and os.access(self._path.parent, os.W_OK)):
            raise EvenrankError(
                f"Cannot write the ledger's books to {self._path}. Set [ledger] path to a folder "
                "on a local disk, which this user may write to."
            )
        with suppress(sqlite3.Error), closing(sqlite3.connect(self._path, timeout=0)) as database:
            self._version(database)

    async def exchange(
        self, bookings: Sequence[Booking], lookup: Lookup | None, now: float
    ) -> bytes:
        def transaction(database: sqlite3.Connection) -> bytes:
            database.execute("BEGIN IMMEDIATE")
            for booking in bookings:
                self._book(database, booking, now)
            return self._snapshot(database, lookup, now) if lookup else b""

        return await self._run(transaction)

    async def read(self, book: str, names: Sequence[str], now: float) -> list[Balance]:
        one = f"{_BALANCE} WHERE name = ?3"
        found = [await self._select(one, now, book + name) for name in names]
        return [row._replace(name=row.name[len(book) :]) for rows in found for row in rows]

    async def scan(self, book: str, now: float) -> AsyncIterator[list[Balance]]:
        after = book
        while rows := await self._select(_SCAN, now, after, CHUNK):
            ours = [row for row in rows if row.name.startswith(book)]
            yield [row._replace(name=row.name[len(book) :]) for row in ours]
            if len(ours) < CHUNK:
                return
            after = rows[-1].name
            await asyncio.sleep(0)

    async def maintain(self, now: float) -> None:
        if self._inode != self._inode_at_path():  # deleted, or set aside by another worker
            await self.close()
        while await self._run(lambda database: self._drop_draws(database, now)):
            await asyncio.sleep(0)
        rows = await self._select(_SCAN, now, self._swept_name, SWEPT_ACCOUNTS)
        self._swept_name = rows[-1][0] if len(rows) == SWEPT_ACCOUNTS else ""
        faded = [(now, row.name) for row in rows if row.due + row.received < FORGOTTEN]
        if faded:
            # A new account may be small too, so it is given time to grow.
            drop = f"DELETE FROM accounts WHERE abs(? - updated) > {DRAW_SECONDS} AND name = ?"
            await self._run(lambda database: database.executemany(drop, faded))

    async def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _book(self, database: sqlite3.Connection, booking: Booking, now: float) -> None:
        draw, part = booking.book + booking.draw, booking.showings
        showings, unread, snapshot = database.execute(_READ_DRAW, (draw,)).fetchone() or _NO_DRAW
        is_in_turn = not booking.skips_top or part <= unread + ROUNDING
        if is_in_turn and showings + part <= booking.most_showings:
            shared = now, self._half_life, showings < 1 - ROUNDING, booking.book
            rows = zip(booking.names, booking.labels, booking.entries, strict=True)
            database.executemany(_ADD, [(*shared, name, label, *row) for name, label, row in rows])
            showings, unread = showings + part, unread - part + (not booking.skips_top)
        database.execute(_WRITE_DRAW, (draw, now + DRAW_SECONDS, showings, unread, snapshot))

    def _snapshot(self, database: sqlite3.Connection, lookup: Lookup, now: float) -> bytes:
        draw = lookup.book + lookup.draw
        showings, unread, stored = database.execute(_READ_DRAW, (draw,)).fetchone() or _NO_DRAW
        snapshot: bytes = stored or lookup.header + self._columns(database, lookup, now)
        is_kept_by_bookings = stored and lookup.names
        if snapshot and not is_kept_by_bookings:
            database.execute(_WRITE_DRAW, (draw, now + DRAW_SECONDS, showings, unread, snapshot))
        return snapshot

    def _columns(self, database: sqlite3.Connection, lookup: Lookup, now: float) -> bytes:
        if not lookup.names:
            return b""
        names = msgspec.json.encode(lookup.names).decode()
        rows = database.execute(_SNAPSHOT, (now, self._half_life, lookup.book, names))
        table = np.array([row if row[0] else _EMPTY for row in rows]).reshape(-1, 1 + COLUMNS)
        table[:, 1 : 1 + PRICE] *= table[:, :1]
        return table[:, 1:].astype("<f4").tobytes()

    def _drop_draws(self, database: sqlite3.Connection, now: float) -> bool:
        """Drop some draws that expired, or whose clock was ahead. True if there may be more."""
        oldest = database.execute("SELECT rowid, expires FROM draws ORDER BY rowid LIMIT 100")
        expired = [row for row in oldest if not now <= row[1] <= now + 2 * DRAW_SECONDS]
        database.executemany("DELETE FROM draws WHERE rowid = ? AND expires = ?", expired)
        return bool(expired)

    async def _select(self, query: str, now: float, *values: object) -> list[Balance]:
        values = (now, self._half_life, *values)
        rows = await self._run(lambda database: database.execute(query, values).fetchall())
        return [*map(Balance._make, rows)]

    async def _run(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        """Do `work` and commit it, trying again for as long as the caller waits for a lock."""
        attempts = 0
        while True:
            try:
                with self._connection or self._open() as database:
                    return work(database)
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    self._set_aside()
                if code != sqlite3.SQLITE_BUSY:
                    raise
            attempts += 1
            await asyncio.sleep(0 if attempts < QUICK_RETRIES else 0.001)

    def _create(self) -> None:
        """The books name groups, so they are for their owner alone."""
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Opening and closing a file that is in use would release this process's locks on it.
        with suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)

    def _open(self) -> sqlite3.Connection:
        self._create()
        database = sqlite3.connect(self._path, timeout=0, isolation_level="IMMEDIATE")
        self._inode = self._inode_at_path()
        try:
            is_current = self._version(database) == FORMAT_VERSION
            database.executescript(_SETTINGS)
            if not is_current:
                self._migrate(database)
            options = database.execute("PRAGMA compile_options").fetchall()
            if ("ENABLE_MATH_FUNCTIONS",) not in options:
                database.create_function("pow", 2, math.pow)
        except BaseException:
            database.close()
            raise
        self._connection = database
        return database

    def _migrate(self, database: sqlite3.Connection) -> None:
        """In one transaction, so that one worker does it, and a crash leaves the old format."""
        with database:
            database.execute("BEGIN IMMEDIATE")
            for version in range(self._version(database) + 1, FORMAT_VERSION + 1):
                for statement in _MIGRATIONS[version]:
                    database.execute(statement)
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _version(self, database: sqlite3.Connection) -> int:
        version: int = database.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise newer_format(self._path, version)
        return version

    def _set_aside(self) -> None:
        """Keep a damaged file for whoever wants to look, so that new books can start."""
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._inode == self._inode_at_path():  # or another worker has done it
                for suffix in ("-wal", "-shm"):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
                kept = self._path.replace(self._path.with_suffix(".damaged"))
                log.error("The ledger's file was damaged, so new books start. It is now %s.", kept)
        finally:
            os.close(folder)

    def _inode_at_path(self) -> int | None:
        try:
            return self._path.stat().st_ino
        except FileNotFoundError:
            return None
