"""Ask the engine for the members of a tie, wherever they stand in its list."""

from typing import Any

import numpy as np

from reranker.config import MAX_WINDOW
from reranker.proxy.protocol.sorts import SCORE
from reranker.proxy.search.answers import Listed
from reranker.proxy.search.lineup import may_join
from reranker.proxy.search.lister import Lister


class Tie:
    """The hits that tie with the window's last one. In the window they start at `first`."""

    def __init__(self, lister: Lister, window: list[Listed], first: int) -> None:
        self.lister, self.window, self.first = lister, window, first
        sort = lister.source.sort
        self._deciding = lister.source.deciding_keys(window)
        # The sort's keys before the one that a random score replaces.
        self._kept = sort.leading if sort.is_by_score else self._deciding

    async def shuffled(self, among: list[str] | None = None) -> list[Listed]:
        """A window's worth of members, in an order that the draw seeds.

        They have the score and the sort values that they have in the engine's own list. Unless
        they are `among` some ids, this visits every match.
        """
        source, last, kept = self.lister.source, self.window[-1], self._kept
        floor = last.score if source.sort.is_by_score else self.lister.body.get("min_score")
        found = await self._ask(floor, among)
        if source.sort.is_by_score and last.score and self._may_have_rule(found):
            rounding = float(np.spacing(np.float32(last.score))) / 2
            lower = await self._ask(last.score - 1 - rounding, among)
            found = lower if self._may_have_rule(lower) else found

        above = {hit.identity for hit in self.window[: self.first]}
        tied = [h for h in found if h.identity not in above and may_join(source, h, self.window)]
        for hit in tied:
            hit.score, values, hit.sort = last.score, hit.sort, None
            if values and last.sort:
                hit.sort = [*values[:kept], *last.sort[kept : self._deciding], *values[kept + 1 :]]
        return tied

    def _may_have_rule(self, hits: list[Listed]) -> bool:
        """OpenSearch's document-level rules add 1 to each score, and a random one is below 1."""
        return all((hit.sort[self._kept] if hit.sort else hit.score or 0) >= 1 for hit in hits)

    async def _ask(self, floor: Any, among: list[str] | None) -> list[Listed]:
        """Matches that score `floor` or more, with random scores in place of their own."""
        lister, source = self.lister, self.lister.source
        query: dict[str, Any] = lister.body.get("query") or {"match_all": {}}
        if floor is not None:
            query = {"function_score": {"query": query, "min_score": floor}}
        shuffled = {
            "query": {"bool": {"filter": [query, {"ids": {"values": among}}] if among else query}},
            "random_score": {"seed": int(source.run.identity.draw[:7], 16), "field": "_seq_no"},
            "boost_mode": "replace",
        }
        keys = source.sort.keys
        tie_breakers = keys[max(self._deciding, source.sort.leading + 1) :]
        changes = {
            "query": {"function_score": shuffled},
            "sort": [*keys[: self._kept], SCORE, *tie_breakers],
            "min_score": None,
            "size": min(source.settings.window + len(source.pins), MAX_WINDOW),
        }
        # Visitors who share a draw send the very same request, so the engine may keep its answer.
        reads_ids = bool(lister.key and not lister.key.is_id)
        return await lister.chosen(changes, reads_ids, request_cache="true")
