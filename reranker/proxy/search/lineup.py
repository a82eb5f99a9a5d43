"""Who takes part in the draw: the window, and hits from below it.

A hit from below trades places. It joins the draw, and its own place in the engine's list goes to
one of the hits that the draw puts last. So the list keeps every hit once, and every position keeps
its score and its cursor, with nothing to remember between pages.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from indexer.basics.groups import group_key
from reranker.core.candidates import Candidates
from reranker.core.groups import JOINER
from reranker.engine.groups import names_in
from reranker.proxy.protocol.sorts import SCORE
from reranker.proxy.search.answers import Listed
from reranker.proxy.search.in_cluster import InCluster
from reranker.proxy.search.window import Lister

MOST_TOP_UPS = 8  # groups in one search; each takes a request, and they go at once


class Lineup:
    def __init__(self, source: InCluster, lister: Lister, window: list[Listed]) -> None:
        self._source, self._lister, self._window = source, lister, window
        self.candidates = list(window)
        self._benched: list[Listed] = []  # tied hits of the window whose turn it is not
        self._traded: dict[tuple[Any, ...], int] = {}  # by identity: the hit's place in the draw
        settings, body = source.ranker.settings, source.search.body
        self._seen_ranks = min(settings.seen_ranks or settings.window, settings.window)
        # Under `collapse`, a filter would change which hit stands for its group.
        has_more = len(window) == settings.window and "collapse" not in body
        self._can_grow = has_more and source.ranker.policy is not None

    @property
    def has_trades(self) -> bool:
        return bool(self._traded)

    def occupant(self, position: int, place: Listed, order: Sequence[int]) -> Listed:
        """The hit to show at `position`, which in the engine's list holds `place`."""
        if position >= len(self._window):
            position = self._traded.get(self._lister.identity(place), -1)
            if position < 0:
                return place
        if position < len(order):
            return self.candidates[order[position]]
        return self._benched[position - len(order)]

    async def take_turns(self) -> None:
        """If a tie runs past the window's end, draw its members from the whole of it."""
        first = self._start_of_overflowing_tie()
        if first is None:
            return
        source, identity, last = self._source, self._lister.identity, self._window[-1]
        above = set(map(identity, self._window[:first]))
        tie = range(first, len(self._window))
        places = [at for at in tie if not source.is_pinned(self._window[at])]
        sample = await self._lister.further(self._at_random())
        sample = [hit for hit in sample if identity(hit) not in above and self._may_join(hit)]
        if len(sample) < len(places):  # the index has changed
            return
        staying = set(map(identity, sample[: len(places)]))
        in_window = set(map(identity, self._window))
        for at, hit in zip(places, sample, strict=False):
            hit.score, hit.sort = last.score, last.sort
            self.candidates[at] = hit
            if identity(self._window[at]) not in staying:
                self._benched.append(self._window[at])
            if identity(hit) not in in_window:
                self._trade(hit)

    async def top_up(self, candidates: Candidates, shares: Any) -> bool:
        """Add the best matches of each group that is too few for its share. True if any came."""
        if not (self._can_grow and shares):
            return False
        query = self._lister.body.get("query") or {"match_all": {}}
        requests = [
            # A filter adds nothing to the scores, so they compare with those in the window.
            self._lister.further(
                {"query": {"bool": {"must": query, "filter": members}}, "size": self._seen_ranks}
            )
            for members in self._short_groups(candidates, shares)
        ]
        if not requests:
            return False
        identity, count = self._lister.identity, len(self.candidates)
        found = {identity(hit): hit for hits in await asyncio.gather(*requests) for hit in hits}
        taking_part = set(map(identity, self.candidates))
        benched = {identity(hit): hit for hit in self._benched}
        lowest = self._window[-1].score
        for who, hit in sorted(found.items(), key=lambda item: -(item[1].score or 0.0)):
            if who in taking_part or not self._may_join(hit):
                continue
            if benched.pop(who, None) is None:
                self._trade(hit)
            if hit.score is not None and lowest is not None:
                hit.score = min(hit.score, lowest)  # a narrow rescore reaches it only now
            self.candidates.append(hit)
        self._benched = list(benched.values())
        return len(self.candidates) > count

    def _trade(self, hit: Listed) -> None:
        self._traded[self._lister.identity(hit)] = len(self._window) + len(self._traded)

    def _may_join(self, hit: Listed) -> bool:
        """Pins keep their ranks, and no hit passes one that a leading sort key puts above it."""
        leading = self._source.sort.leading
        same_tier = (hit.sort or [])[:leading] == (self._window[-1].sort or [])[:leading]
        return same_tier and not self._source.is_pinned(hit)

    def _start_of_overflowing_tie(self) -> int | None:
        """Nearly every window ends in some tie, and sampling one visits every match.

        So a tie takes turns if it is seen; or, on a page with no text, if it is half the window.
        """
        window, sort, body = self._window, self._source.sort, self._lister.body
        if not self._can_grow or "rescore" in body or "indices_boost" in body:
            return None
        last = window[-1]
        deciding = self._source.deciding_keys(window)
        # The sample is shuffled by a score of its own, which has to be the last key that decides.
        tie_breakers = sort.keys[sort.leading + 1 : deciding]
        if tie_breakers and any(SCORE in key for key in sort.keys[:deciding]):
            return None

        def is_tied(hit: Listed) -> bool:
            if hit.sort and last.sort:
                return hit.sort[:deciding] == last.sort[:deciding]
            return hit.score == last.score

        is_seen, is_long = is_tied(window[self._seen_ranks - 1]), is_tied(window[len(window) // 2])
        if not (is_seen or (is_long and not self._source.visit.text)):
            return None
        first = next(at for at, hit in enumerate(window) if is_tied(hit))
        return first if first < len(window) - 1 else None

    def _at_random(self) -> dict[str, Any]:
        """The changes that list the hits down to the tie in an order that the draw seeds."""
        sort, last = self._source.sort, self._window[-1]
        query = self._lister.body.get("query") or {"match_all": {}}
        floor = last.score if sort.is_by_score else self._lister.body.get("min_score")
        if floor is not None:
            query = {"function_score": {"query": query, "min_score": floor}}
        kept = sort.leading if sort.is_by_score else self._source.deciding_keys(self._window)
        shuffled = {
            "query": {"bool": {"filter": [query]}},
            "random_score": {"seed": int(self._source.run.draw[:7], 16), "field": "_seq_no"},
            "boost_mode": "replace",
        }
        return {
            "query": {"function_score": shuffled},
            "sort": [*sort.keys[:kept], "_score"],
            "min_score": None,
            "size": len(self._window) + len(self._source.pins),
        }

    def _short_groups(self, candidates: Candidates, shares: Mapping[Any, Any]) -> list[Any]:
        """A filter for each group with fewer candidates than its share of the seen ranks.

        With that many of every group, a fair ranking always exists.
        """
        settings, attributes = self._source.ranker.settings, list(candidates.groups)
        protected = set(map(group_key, settings.protected or ()))
        short = []
        for named, weights in _by_attributes(shares, attributes, settings.intersect):
            present = _count(candidates, named)
            total = max(1.0, sum(weights.values()))
            for group, weight in weights.items():
                needed = math.ceil(weight / total * self._seen_ranks - 1e-9)
                if settings.shares == "matches":
                    needed = min(needed, int(weight))
                key = group_key(group)
                if present[key] < needed and (key in protected or not protected):
                    short.append((weight / total, named, str(group)))
        short.sort(key=lambda entry: -entry[0])
        filters = (self._members(named, group) for _, named, group in short[:MOST_TOP_UPS])
        return [members for members in filters if members]

    def _members(self, attributes: list[str], group: str) -> dict[str, Any] | None:
        parts = group.split(JOINER) if len(attributes) > 1 else [group]
        each = list(map(self._source.reader.members_of, attributes, parts))
        return {"bool": {"filter": each}} if len(parts) == len(attributes) and all(each) else None


def _by_attributes(
    shares: Mapping[Any, Any], attributes: list[str], intersect: bool
) -> list[tuple[list[str], Mapping[Any, float]]]:
    """Each table of shares, with the attribute that it is for; or all, for intersections."""
    if not all(isinstance(weights, Mapping) for weights in shares.values()):
        return [(attributes, shares)]
    if len(attributes) == 1 or intersect:
        return [(attributes, weights) for weights in shares.values()]
    return [([attribute], weights) for attribute, weights in shares.items()]


def _count(candidates: Candidates, attributes: list[str]) -> Counter[str | None]:
    """How many candidates each group, or each intersection, has."""
    counts: Counter[str | None] = Counter()
    columns = [candidates.groups[attribute] for attribute in attributes]
    for values, count in Counter(zip(*columns, strict=True)).items():
        for parts in product(*map(names_in, values)):
            counts[group_key(JOINER.join(parts))] += count
    return counts
