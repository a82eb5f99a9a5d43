"""Books in Valkey or Redis, which replicas share. An exchange is one script, so one round trip."""

import math
import os
import struct
from collections.abc import AsyncIterator, Sequence
from typing import cast

import msgspec
from redis.asyncio import BlockingConnectionPool, Redis

from indexer.errors import EvenrankError
from reranker.ledger.learning import HIGHEST_PRICE
from reranker.ledger.stores.contract import (
    CHUNK,
    CONNECTIONS,
    DRAW_SECONDS,
    FORGOTTEN,
    FORMAT_VERSION,
    ROUNDING,
    Balance,
    Booking,
    Lookup,
    newer_format,
)

PASSWORD_VARIABLE = "EVENRANK_LEDGER_PASSWORD"
ACCOUNTS, DRAWS, FORMAT = "evenrank:account:", "evenrank:draw2:", "evenrank:format"
# Due, received and when they were updated; from format 2, also taught and price; then the label.
_FORMAT_1, _ACCOUNT = struct.Struct("<ddd"), struct.Struct("<dddff")

# A draw's value is two doubles, and then its snapshot. A value of any other shape reads as empty,
# and the next write repairs it.
_EXCHANGE = f"""
local now, half_life = tonumber(ARGV[1]), tonumber(ARGV[2])
local version = tonumber(redis.pcall('GET', '{FORMAT}') or '') or 0
if version > {FORMAT_VERSION} then return version end
if version < {FORMAT_VERSION} then redis.call('SET', '{FORMAT}', {FORMAT_VERSION}) end

local function read_account(key)
    local value = redis.pcall('GET', key)
    if type(value) ~= 'string' or #value < {_FORMAT_1.size} then return 0, 0, 0, 0, '' end
    local padded = value .. struct.pack('<ff', 0, 0)
    local due, received, updated, taught, price = struct.unpack('<dddff', padded)
    local fade = 0.5 ^ (math.max(now - updated, 0) / half_life)
    local is_sound = due >= 0 and received >= 0 and taught >= 0 and math.abs(price) < 1e30
    if not (is_sound and (due + received + taught) * fade < 1e30) then return 0, 0, 0, 0, '' end
    return due * fade, received * fade, taught * fade, price, string.sub(value, {_ACCOUNT.size + 1})
end

local function add(key, label, entry, teaches)
    local due, received, taught, price, written = read_account(key)
    due, received, taught = due + entry[1], received + entry[2], taught + teaches * entry[3]
    price = math.max(entry[5], math.min(price + teaches * entry[4], {HIGHEST_PRICE}))
    local life = half_life * math.log((due + received) / {FORGOTTEN}) / math.log(2)
    life = math.ceil(math.min(math.max(life, {DRAW_SECONDS}), 1e9))
    local value = struct.pack('<dddff', due, received, now, taught, price)
    redis.call('SET', key, value .. (written ~= '' and written or label), 'EX', life)
end

local function read_draw(key)
    local value = redis.pcall('GET', key)
    if type(value) ~= 'string' or #value < 16 then return 0, 0, '' end
    local showings, unread = struct.unpack('<dd', value)
    return showings, unread, string.sub(value, 17)
end

local function write_draw(key, showings, unread, snapshot)
    redis.call('SET', key, struct.pack('<dd', showings, unread) .. snapshot, 'EX', {DRAW_SECONDS})
end

for _, booking in ipairs(cjson.decode(ARGV[3])) do
    local draw, part = '{DRAWS}' .. booking.book .. booking.draw, booking.showings
    local showings, unread, snapshot = read_draw(draw)
    local is_in_turn = not booking.skips_top or part <= unread + {ROUNDING}
    if is_in_turn and showings + part <= booking.most_showings then
        local teaches = showings < 1 - {ROUNDING} and 1 or 0
        for at, name in ipairs(booking.names) do
            local key = '{ACCOUNTS}' .. booking.book .. name
            add(key, booking.labels[at], booking.entries[at], teaches)
        end
        showings, unread = showings + part, unread - part + (booking.skips_top and 0 or 1)
    end
    write_draw(draw, showings, unread, snapshot)
end

if #ARGV == 3 then return '' end
local book, draw = ARGV[4], '{DRAWS}' .. ARGV[4] .. ARGV[5]
local showings, unread, snapshot = read_draw(draw)
if snapshot == '' then
    local parts = {{ARGV[7]}}
    for at, name in ipairs(cjson.decode(ARGV[6])) do
        parts[at + 1] = struct.pack('<ffff', read_account('{ACCOUNTS}' .. book .. name))
    end
    snapshot = table.concat(parts)
    write_draw(draw, showings, unread, snapshot)
elseif ARGV[6] == '[]' then
    redis.call('EXPIRE', draw, {DRAW_SECONDS})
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
            values += [lookup.book, lookup.draw, names, lookup.header]
        answer: bytes | int = await self._script(args=values)
        if isinstance(answer, int):
            raise newer_format("[ledger] url", answer)
        return answer

    async def read(self, book: str, names: Sequence[str], now: float) -> list[Balance]:
        keys, balances = [ACCOUNTS + book + name for name in names], []
        for name, value in zip(names, await self._client.mget(keys) if keys else (), strict=True):
            if isinstance(value, bytes) and len(value) >= _FORMAT_1.size:
                due, received, updated, _, price = _ACCOUNT.unpack_from(value + bytes(8))
                fade = math.pow(0.5, max(now - updated, 0) / self._half_life)
                label = value[_ACCOUNT.size :].decode(errors="replace")
                balances.append(Balance(name, label, due * fade, received * fade, price))
        return balances

    async def scan(self, book: str, now: float) -> AsyncIterator[list[Balance]]:
        prefix, cursor = ACCOUNTS + book, 0
        while True:
            cursor, keys = await self._client.scan(cursor, match=f"{prefix}*", count=CHUNK)
            names = [cast(bytes, key).decode(errors="replace")[len(prefix) :] for key in keys]
            yield await self.read(book, names, now)
            if not cursor:
                return

    async def maintain(self, now: float) -> None:
        """The server drops expired keys by itself."""

    async def close(self) -> None:
        await self._pool.disconnect()
