"""Who takes part in the draw: the window, and hits from below it.

A hit from below trades places. It joins the draw, and its own place in the engine's list goes to
one of the hits that the draw puts last. So the list keeps every hit once, with nothing to remember
between pages.
"""

from dataclasses import dataclass

from reranker.proxy.search.answers import Listed
from reranker.proxy.search.in_cluster import InCluster


@dataclass(frozen=True, slots=True)
class Lineup:
    """`candidates` and `waiting` are the same hits as `window` and `from_below`."""

    window: list[Listed]  # the engine's first hits
    from_below: list[Listed]
    candidates: list[Listed]
    waiting: list[Listed]  # tied hits of the window whose turn it is not

    @classmethod
    def of(cls, window: list[Listed]) -> "Lineup":
        return cls(window, [], window, [])


def can_grow(source: InCluster, window: list[Listed]) -> bool:
    # Under `collapse`, a filter would change which hit stands for its group.
    has_more = len(window) == source.settings.window and "collapse" not in source.search.body
    return has_more and source.ranker.policy is not None


def may_join(source: InCluster, hit: Listed, window: list[Listed]) -> bool:
    """Pins keep their ranks, and no hit passes one that a leading sort key puts above it."""
    leading = source.sort.leading
    same_tier = (hit.sort or [])[:leading] == (window[-1].sort or [])[:leading]
    return same_tier and not source.is_pinned(hit)


def seen_ranks(source: InCluster) -> int:
    settings = source.settings
    return min(settings.seen_ranks or settings.window, settings.window)
