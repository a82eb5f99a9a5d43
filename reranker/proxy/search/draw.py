"""Choose a draw with no shared state, so that workers, replicas and pages agree."""

import re
from hashlib import blake2b

from reranker.config import ServerSettings

_DRAW = re.compile(r"[0-9a-f]{16}")


def choose_draw(
    search: bytes, key: str | None, pinned: str | int | None, server: ServerSettings, now: float
) -> str:
    """64 bits in hexadecimal, since JavaScript would round them as a number."""
    if pinned is not None:
        return str(pinned) if _DRAW.fullmatch(str(pinned)) else _digest(str(pinned)).hex()
    identity = _digest(key or "", search)
    length = server.keyed_slice_seconds if key else server.slice_seconds
    # Staggered, so that searches do not all reshuffle at the same moment.
    time_slice = (int(now) + int.from_bytes(identity)) // length
    return _digest(str(time_slice), identity).hex()


def _digest(text: str, data: bytes = b"") -> bytes:
    return blake2b(text.encode(errors="replace") + b"\0" + data, digest_size=8).digest()
