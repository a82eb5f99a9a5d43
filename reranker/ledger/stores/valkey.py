"""Books in Valkey or Redis, which replicas share. An exchange is one script, so one round trip."""

import math
import os
import struct
from collections.abc import AsyncIterator, Sequence
from typing import cast

import msgspec
from redis.asyncio import BlockingConnectionPool, Redis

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

PASSWORD_VARIABLE = "EVENRANK_LEDGER_PASSWORD"
CONNECTIONS = 16  # for each worker
ACCOUNTS, DRAWS, FORMAT = "evenrank:account:", "evenrank:draw:", "evenrank:format"
_ACCOUNT = struct.Struct("<ddd")  # due, received, updated

# A draw's value is its showings, as a double, and then its snapshot. A value of any other shape
# reads as empty, and the next write repairs it.
_EXCHANGE = f"""
local now, half_life = tonumber(ARGV[1]), tonumber(ARGV[2])
local version = tonumber(redis.pcall('GET', '{FORMAT}') or '')
if not version then redis.call('SET', '{FORMAT}', {FORMAT_VERSION})
elseif version > {FORMAT_VERSION} then return version end

local function read_account(key)
    local value = redis.pcall('GET', key)
    if type(value) ~= 'string' or #value ~= {_ACCOUNT.size} then return 0, 0 end
    local due, received, updated = struct.unpack('<ddd', value)
    local fade = 0.5 ^ (math.max(now - updated, 0) / half_life)
    if not (due >= 0 and received >= 0 and (due + received) * fade < 1e30) then return 0, 0 end
    return due * fade, received * fade
end

local function read_draw(key)
    local value = redis.pcall('GET', key)
    if type(value) ~= 'string' or #value % 12 ~= 8 then return 0, nil end
    return struct.unpack('<d', value), string.sub(value, 9)
end

local function write_draw(key, showings, snapshot)
    redis.call('SET', key, struct.pack('<d', showings) .. snapshot, 'EX', {DRAW_SECONDS})
end

for _, booking in ipairs(cjson.decode(ARGV[3])) do
    local draw = '{DRAWS}' .. booking.book .. booking.draw
    local showings, snapshot = read_draw(draw)
    if showings + booking.showings <= booking.most_showings then
        showings = showings + booking.showings
        for at, name in ipairs(booking.names) do
            local key = '{ACCOUNTS}' .. booking.book .. name
            local due, received = read_account(key)
            due, received = due + booking.due[at], received + booking.received[at]
            local life = half_life * math.log((due + received) / {FORGOTTEN}) / math.log(2)
            life = math.ceil(math.min(math.max(life, {DRAW_SECONDS}), 1e9))
            redis.call('SET', key, struct.pack('<ddd', due, received, now), 'EX', life)
        end
    end
    write_draw(draw, showings, snapshot or '')
end

if #ARGV == 3 then return '' end
local book, draw = ARGV[4], '{DRAWS}' .. ARGV[4] .. ARGV[5]
local _, snapshot = read_draw(draw)
if not snapshot then
    local parts = {{ARGV[7]}}
    for at, name in ipairs(cjson.decode(ARGV[6])) do
        parts[at + 1] = struct.pack('<ff', read_account('{ACCOUNTS}' .. book .. name))
    end
    snapshot = table.concat(parts)
    write_draw(draw, 0, snapshot)
end
return snapshot
"""


class ValkeyStore:
    def __init__(self, url: str, half_life: float) -> None:
        self._half_life = half_life
        try:
            self._pool = BlockingConnectionPool.from_url(
                url.replace("valkey", "redis", 1) if url.startswith("valkey") else url,
                password=os.environ.get(PASSWORD_VARIABLE),
                max_connections=CONNECTIONS,
                socket_timeout=None,  # the caller has its own
            )
        except ValueError:  # whose text may hold the password
            raise EvenrankError(
                "[ledger] url must look like redis://HOST:6379, or rediss:// for TLS."
            ) from None
        self._client = Redis(connection_pool=self._pool)
        self._script = self._client.register_script(_EXCHANGE)

    def check(self) -> None:
        """The URL has been read, and the server may start later than the proxy."""

    async def exchange(
        self, bookings: Sequence[Booking], lookup: Lookup | None, now: float
    ) -> bytes:
        values: list[float | str | bytes] = [now, self._half_life, msgspec.json.encode(bookings)]
        if lookup:
            names = msgspec.json.encode(lookup.names)
            values += [lookup.book, lookup.draw, names, lookup.fingerprints]
        answer: bytes | int = await self._script(args=values)
        if isinstance(answer, int):
            raise newer_format("[ledger] url", answer)
        return answer

    async def scan(self, book: str, now: float) -> AsyncIterator[list[Balance]]:
        prefix, cursor = ACCOUNTS + book, 0
        while True:
            cursor, keys = await self._client.scan(cursor, match=f"{prefix}*", count=CHUNK)
            balances = []
            for key, value in zip(keys, await self._client.mget(keys) if keys else (), strict=True):
                if isinstance(value, bytes) and len(value) == _ACCOUNT.size:
                    due, received, updated = _ACCOUNT.unpack(value)
                    fade = math.pow(0.5, max(now - updated, 0) / self._half_life)
                    name = cast(bytes, key).decode(errors="replace").removeprefix(prefix)
                    balances.append((name, due * fade, received * fade))
            yield balances
            if not cursor:
                return

    async def maintain(self, now: float) -> None:
        """The server drops expired keys by itself."""

    async def close(self) -> None:
        await self._pool.disconnect()
