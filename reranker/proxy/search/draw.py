"""Choose a draw and a policy by hashing, so that workers, replicas and pages agree."""

import math
import re
from hashlib import blake2b

from reranker.config import DEFAULT_POLICY, ServerSettings

MOST_SCANNED_BYTES = 32_000  # a longer scan would hold up other requests
_DRAW = re.compile(r"[0-9a-f]{16}")
# What an application fills in afresh for each page: a time of day, an epoch, or a position.
_MOVING = re.compile(
    rb"""
      \d{4}-\d\d-\d\d[T\ ]\d\d:[\d:.]+
    | \b[12]\d{9}(?:\d{3})?\b(?:\.\d+)?
    | "(?:origin|lat|lon)": (?: "[^"]*" | \[[-\d.,eE]*\] | [-\d.eE]+ )
    | "geo_distance":\{ [^{}]*
    """,
    re.VERBOSE,
)


def choose_draw(
    search: bytes, visitor: str | None, given: str | int | None, server: ServerSettings, now: float
) -> str:
    """64 bits in hexadecimal, since JavaScript would round them as a number.

    `given` is a draw that the caller sent back, or any other seed of theirs.
    """
    if given is not None:
        return str(given) if _DRAW.fullmatch(str(given)) else _digest(str(given)).hex()
    identity = _digest(visitor or "", _steady(search))
    length = server.keyed_slice_seconds if visitor else server.slice_seconds
    # Staggered, so that searches do not all reshuffle at the same moment.
    time_slice = (int(now) + int.from_bytes(identity)) // length
    return _digest(str(time_slice), identity).hex()


def drawn_search(draw: str, target: str, search: bytes) -> str:
    """Names one search under one draw. A draw that the caller gave may serve many searches."""
    return _digest(f"{draw} {target}", _steady(search)).hex()


def assign_policy(split: dict[str, float], visitor: str) -> str:
    """The policy that `split` gives a visitor. What its shares leave over is the default's.

    Each policy runs a race in a time of its own, drawn from the visitor and divided by its share
    (weighted rendezvous hashing). A larger share only makes it faster, so it keeps its visitors.
    """
    shares = dict(split)
    shares[DEFAULT_POLICY] = split.get(DEFAULT_POLICY, 0.0) + 1 - sum(split.values())
    times = {}
    for name, share in shares.items():
        if share > 1e-9:
            uniform = (int.from_bytes(_digest(visitor, name.encode())) + 1) / 2**64
            times[name] = -math.log(uniform) / share
    return min(times, key=times.__getitem__)


def _steady(search: bytes) -> bytes:
    return _MOVING.sub(b"", search[:MOST_SCANNED_BYTES]) + search[MOST_SCANNED_BYTES:]


def _digest(text: str, data: bytes = b"") -> bytes:
    return blake2b(text.encode(errors="replace") + b"\0" + data, digest_size=8).digest()
