"""What makes two requests the same visitor and the same search: for the draw, split and books.

All three are hashes, so pages, workers and replicas agree without sharing anything.

A visitor is known only by `X-Evenrank-Key` or `ext.ubi.client_id`. A `preference` varies the draw,
but some clients send one for everybody, so it never proves one visitor.

A search is what chooses its hits, whichever page it asks for and whatever it displays. The draw
overlooks values that applications fill in afresh for each page. Two different searches may then
share a draw, which is harmless, but the books tell them apart by their first hits.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from msgspec import Raw

from reranker.config import DEFAULT_POLICY, ServerSettings
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.protocol.wire import write_object

FIRST_HITS = 10
_DRAW = re.compile(r"[0-9a-f]{16}")
_TIME_OF_DAY = re.compile(r"(?<=\d{4}-\d\d-\d\d)[T ]\d\d:[\d:.]+")
_EPOCH = re.compile(r"([12]\d{9})(\d{3})?(\.\d+)?")  # in seconds or milliseconds
_LONGEST_WITH_A_TIME = 1000  # characters
_POSITIONS = ("origin", "lat", "lon")
_ASK_FOR_A_VALUE = frozenset({"term", "terms", "ids", "match", "match_phrase", "multi_match"})


@dataclass(frozen=True, slots=True)
class SearchIdentity:
    draw: str  # 64 bits in hexadecimal, since JavaScript would round them as a number
    visitor: str | None  # a hash
    is_one_visitors: bool  # nobody else has this draw
    search: str  # a hash of the target and of what chooses the hits
    is_exact: bool  # `search` overlooks nothing

    def in_books(self, sorted_by: Iterable[str], ids: Iterable[str]) -> str:
        """Names this search under this draw. `ids` are its hits, in the engine's order."""
        parts = [self.draw, self.search, *sorted_by]
        if not self.is_exact:
            # The least hash stays the same when a moving value merely reorders the first hits.
            hashes = (_digest(docno) for docno, _ in zip(ids, range(FIRST_HITS), strict=False))
            parts.append(min(hashes, default=""))
        return _digest(*parts)

    def arm(self, index: str, shares: dict[str, float]) -> str:
        """The policy that a split gives. With no visitor, it is steady for one search's pages."""
        return assign_policy(shares, f"{index} {self.visitor or self.draw}")


def identify(visit: Visit, server: ServerSettings, now: float) -> SearchIdentity:
    visitor = visit.key or visit.ubi.client_id
    steady = _without_moving_values(visit.selection)
    search = _digest(write_object(steady, sort_keys=True))
    seed = _digest(visitor or visit.params.get("preference", ""), search)
    length = server.keyed_slice_seconds if visitor else server.slice_seconds
    # Staggered, so that searches do not all reshuffle at the same moment.
    draw = own = _digest(str((int(now) + int(seed, 16)) // length), seed)
    if (given := visit.options.draw) is not None:  # one that was sent back, or any other seed
        draw = str(given) if _DRAW.fullmatch(str(given)) else _digest(str(given), "")
    return SearchIdentity(
        draw,
        _digest(visitor) if visitor else None,
        is_one_visitors=bool(visitor) and draw == own,
        search=_digest(visit.target, search),
        is_exact=steady == visit.selection and not visit.brings_candidates,
    )


def whole_split(split: dict[str, float]) -> dict[str, float]:
    """Each arm's share of the visitors. What `split` leaves over is the default's."""
    rest = split.get(DEFAULT_POLICY, 0.0) + 1 - sum(split.values())
    shares = {**split, DEFAULT_POLICY: round(rest, 9)}
    return {name: share for name, share in shares.items() if share > 0}


def assign_policy(shares: dict[str, float], visitor: str) -> str:
    """Each policy runs a race in a time of its own, drawn from the visitor and divided by its share
    (weighted rendezvous hashing). A larger share only makes it faster, so it keeps its visitors.
    """

    def time_of(name: str) -> float:
        return -math.log((int(_digest(visitor, name), 16) + 1) / 2**64) / shares[name]

    return min(shares, key=time_of)


def _without_moving_values(node: Any, key: str = "") -> Any:
    """Less positions, and with each time cut to its day."""
    if isinstance(node, dict):
        if key in _ASK_FOR_A_VALUE:
            return node
        if key == "geo_distance":
            return {name: value if name == "distance" else None for name, value in node.items()}
        return {name: _without_moving_values(value, name) for name, value in node.items()}
    if key in _POSITIONS:
        return None
    if isinstance(node, list):  # a list of values can be very long, and is never filled in afresh
        holds_clauses = node and isinstance(node[0], dict)
        return [_without_moving_values(child) for child in node] if holds_clauses else node
    text = bytes(node).decode() if isinstance(node, Raw) else str(node)
    if epoch := _EPOCH.fullmatch(text):
        return int(epoch[1]) // 86_400
    if isinstance(node, str) and len(node) <= _LONGEST_WITH_A_TIME:
        return _TIME_OF_DAY.sub("", node)
    return node


def _digest(*parts: str | bytes) -> str:
    encoded = (part if isinstance(part, bytes) else part.encode(errors="replace") for part in parts)
    return blake2b(b"\0".join(encoded), digest_size=8).hexdigest()
