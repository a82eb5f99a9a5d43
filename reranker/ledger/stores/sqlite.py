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
import struct
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from indexer.errors import EvenrankError
from reranker.ledger.stores.contract import (
    CHUNK,
    DRAW_SECONDS,
    FORGOTTEN,
    FORMAT_VERSION,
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

_SET_UP = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
PRAGMA journal_size_limit = {64 << 20};
CREATE TABLE IF NOT EXISTS accounts (
    name TEXT PRIMARY KEY, due REAL NOT NULL, received REAL NOT NULL, updated REAL NOT NULL
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS draws (
    name TEXT UNIQUE NOT NULL, expires REAL NOT NULL, showings REAL NOT NULL, snapshot BLOB NOT NULL
);
"""
_FADE = "pow(0.5, max(?1 - updated, 0) / ?2)"  # ?1 is always the time, and ?2 the half-life
_ADD = f"""
INSERT INTO accounts VALUES (?3, ?4, ?5, ?1) ON CONFLICT DO UPDATE
SET due = due * {_FADE} + ?4, received = received * {_FADE} + ?5, updated = max(updated, ?1)
"""
_READ = f"""
SELECT coalesce(due * {_FADE}, 0), coalesce(received * {_FADE}, 0)
FROM json_each(?4) LEFT JOIN accounts ON name = ?3 || value
"""
_READ_DRAW = "SELECT showings, snapshot FROM draws WHERE name = ?"
_WRITE_DRAW = "REPLACE INTO draws VALUES (?, ?, ?, ?)"  # at the end, so the first expire first
_SCAN = f"""
SELECT name, due * {_FADE}, received * {_FADE} FROM accounts WHERE name > ?3 ORDER BY name LIMIT ?4
"""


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

    async def scan(self, book: str, now: float) -> AsyncIterator[list[Balance]]:
        after = book
        while rows := await self._accounts_after(after, CHUNK, now):
            ours = [row for row in rows if row[0].startswith(book)]
            yield [(name[len(book) :], due, received) for name, due, received in ours]
            if len(ours) < CHUNK:
                return
            after = rows[-1][0]
            await asyncio.sleep(0)

    async def maintain(self, now: float) -> None:
        if self._inode != self._inode_at_path():  # deleted, or set aside by another worker
            await self.close()
        while await self._run(lambda database: self._drop_draws(database, now)):
            await asyncio.sleep(0)
        rows = await self._accounts_after(self._swept_name, SWEPT_ACCOUNTS, now)
        self._swept_name = rows[-1][0] if len(rows) == SWEPT_ACCOUNTS else ""
        faded = [(now, name) for name, due, received in rows if due + received < FORGOTTEN]
        if faded:
            # A new account may be small too, so it is given time to grow.
            drop = f"DELETE FROM accounts WHERE updated < ? - {DRAW_SECONDS} AND name = ?"
            await self._run(lambda database: database.executemany(drop, faded))

    async def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _book(self, database: sqlite3.Connection, booking: Booking, now: float) -> None:
        draw = booking.book + booking.draw
        showings, snapshot = database.execute(_READ_DRAW, (draw,)).fetchone() or (0.0, b"")
        if showings + booking.showings <= booking.most_showings:
            showings += booking.showings
            rows = zip(booking.names, booking.due, booking.received, strict=True)
            database.executemany(
                _ADD, [(now, self._half_life, booking.book + name, *sums) for name, *sums in rows]
            )
        database.execute(_WRITE_DRAW, (draw, now + DRAW_SECONDS, showings, snapshot))

    def _snapshot(self, database: sqlite3.Connection, lookup: Lookup, now: float) -> bytes:
        draw = lookup.book + lookup.draw
        found = database.execute(_READ_DRAW, (draw,)).fetchone()
        if found:
            return bytes(found[1])
        names = msgspec.json.encode(lookup.names).decode()
        rows = database.execute(_READ, (now, self._half_life, lookup.book, names))
        sums = [value for row in rows for value in row]
        snapshot = lookup.fingerprints + struct.pack(f"<{len(sums)}f", *sums)
        database.execute(_WRITE_DRAW, (draw, now + DRAW_SECONDS, 0.0, snapshot))
        return snapshot

    def _drop_draws(self, database: sqlite3.Connection, now: float) -> bool:
        """Drop some expired draws. True if there may be more."""
        oldest = database.execute("SELECT rowid, expires FROM draws ORDER BY rowid LIMIT 100")
        expired = [(row, now) for row, expires in oldest if expires < now]
        database.executemany("DELETE FROM draws WHERE rowid = ? AND expires < ?", expired)
        return bool(expired)

    async def _accounts_after(self, name: str, most: int, now: float) -> list[Balance]:
        values = (now, self._half_life, name, most)
        return await self._run(lambda database: database.execute(_SCAN, values).fetchall())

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
            version = self._version(database)
            database.executescript(_SET_UP)
            if version < FORMAT_VERSION:
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            options = database.execute("PRAGMA compile_options").fetchall()
            if ("ENABLE_MATH_FUNCTIONS",) not in options:
                database.create_function("pow", 2, math.pow)
        except BaseException:
            database.close()
            raise
        self._connection = database
        return database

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
