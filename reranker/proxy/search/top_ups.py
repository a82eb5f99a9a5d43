"""Bring in the best matches of each group that has too few hits in the window for its share."""

import asyncio
import math
from collections import Counter
from collections.abc import Mapping
from itertools import product
from typing import Any

from msgspec.structs import replace

from indexer.basics.groups import group_key
from reranker.core.candidates import Candidates
from reranker.core.groups import JOINER
from reranker.engine.groups import names_in
from reranker.proxy.protocol.outcomes import Degraded
from reranker.proxy.search.answers import Listed
from reranker.proxy.search.in_cluster import InCluster
from reranker.proxy.search.lineup import Lineup, can_grow, may_join, seen_ranks
from reranker.proxy.search.lister import Lister

MAX_TOP_UPS = 8  # groups in one search; each takes a request, and they go at once


async def topped_up(lister: Lister, lineup: Lineup, present: Candidates, shares: Any) -> Lineup:
    source, window = lister.source, lineup.window
    short = _short_groups(source, present, shares) if shares and can_grow(source, window) else []
    if not short:
        return lineup
    answers = await asyncio.gather(*(_best_of(lister, *group) for group in short))
    found = {hit.identity: hit for hits in answers for hit in hits}
    for hit in lineup.candidates:
        found.pop(hit.identity, None)
    joining = [hit for hit in found.values() if may_join(source, hit, window)]
    joining.sort(key=lambda hit: -(hit.score or 0.0))
    if (lowest := window[-1].score) is not None:  # a narrow rescore reaches them only now
        joining = [replace(hit, score=min(hit.score or 0.0, lowest)) for hit in joining]
    in_window, joined = {hit.identity for hit in window}, {hit.identity for hit in joining}
    return Lineup(
        window,
        lineup.from_below + [hit for hit in joining if hit.identity not in in_window],
        lineup.candidates + joining,
        [hit for hit in lineup.waiting if hit.identity not in joined],
    )


async def _best_of(
    lister: Lister, attributes: list[str], group: str, patterns: bool = True
) -> list[Listed]:
    parts = group.split(JOINER) if len(attributes) > 1 else [group]
    pairs = zip(attributes, parts, strict=False)
    members = [lister.source.reader.members_of(*pair, patterns) for pair in pairs]
    if len(parts) != len(attributes) or not all(members):
        return []
    # A filter adds nothing to the scores, so they compare with those in the window.
    query = {"bool": {"must": lister.body.get("query") or {"match_all": {}}, "filter": members}}
    try:
        return await lister.chosen({"query": query, "size": seen_ranks(lister.source)})
    except Degraded as refusal:
        if not (patterns and "search.allow_expensive_queries" in refusal.detail):
            raise
    return await _best_of(lister, attributes, group, patterns=False)


def _short_groups(
    source: InCluster, candidates: Candidates, shares: Mapping[Any, Any]
) -> list[tuple[list[str], str]]:
    """Each group with fewer candidates than its share of the seen ranks, and its attributes.

    With that many of every group, a fair ranking always exists.
    """
    settings, attributes = source.settings, list(candidates.groups)
    protected = set(map(group_key, settings.protected or ()))
    short = []
    for named, weights in _by_attributes(shares, attributes, settings.intersect):
        present = _count(candidates, named)
        total = max(1.0, sum(weights.values()))
        for group, weight in weights.items():
            needed = math.ceil(weight / total * seen_ranks(source) - 1e-9)
            if settings.shares == "matches":
                needed = min(needed, int(weight))
            key = group_key(group) or ""
            is_protected = not protected or not protected.isdisjoint([key, *key.split(JOINER)])
            if present[key] < needed and is_protected:
                short.append((weight / total, named, str(group)))
    short.sort(key=lambda entry: -entry[0])
    return [(named, group) for _, named, group in short[:MAX_TOP_UPS]]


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
