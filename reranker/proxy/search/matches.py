"""Count the groups among all documents that match a search: for `shares`, and for the log."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from reranker.core.groups import JOINER
from reranker.engine.hits import WindowReader
from reranker.impressions import Matches
from reranker.proxy.search.answers import ONE_LEVEL

NAME = "evenrank:matches"


def with_counts(body: dict[str, Any], reader: WindowReader, intersect: bool) -> dict[str, Any]:
    """Add the aggregation that counts each group's matches."""
    counts: dict[str, Any] = {}
    within: dict[str, Any] = {}  # for intersections, the next attribute is counted in each group
    for position, attribute in reversed(countable(reader)):
        name, groups = f"{NAME}:{position}", reader.in_index[attribute].aggregation()
        counts[name] = groups | {"aggs": within} if within else groups
        within = {name: counts[name]} if intersect else {}
    # Aggregations ignore `post_filter`, so it is repeated.
    ours = {"filter": body.get("post_filter") or {"match_all": {}}, "aggs": counts}
    key = "aggregations" if "aggregations" in body else "aggs"
    return {**body, key: {**body.get(key, {}), NAME: ours}}


def without_counts(response: dict[str, Any]) -> dict[str, Any]:
    """Take our aggregation out of a response, and leave the caller's."""
    theirs = ONE_LEVEL.decode(response["aggregations"])
    del theirs[_find(theirs, NAME)]
    rest = {name: part for name, part in response.items() if name != "aggregations"}
    return response | {"aggregations": theirs} if theirs else rest


def counts_in(response: bytes, reader: WindowReader, intersect: bool) -> dict[str, Any]:
    """Our aggregation's result, as the policy's shares."""
    ours, attributes = _ours(response), countable(reader)
    if intersect or len(attributes) == 1:
        return _counted(ours, attributes, reader)
    return {name: _counted(ours, [(position, name)], reader) for position, name in attributes}


def matches_in(response: bytes, reader: WindowReader) -> Matches:
    """Our aggregation's result, for the log."""
    ours = _ours(response)
    groups = {name: _counted(ours, [(at, name)], reader) for at, name in countable(reader)}
    return Matches(ours["doc_count"], groups)


def countable(reader: WindowReader) -> list[tuple[int, str]]:
    """The attributes that an aggregation can read, each with a number to name it by."""
    return list(enumerate(name for name, at in reader.groups.items() if not at.in_source))


def _ours(response: bytes) -> Any:
    aggregations = ONE_LEVEL.decode(ONE_LEVEL.decode(response)["aggregations"])
    return msgspec.json.decode(aggregations[_find(aggregations, NAME)])


def _counted(ours: Any, chain: list[tuple[int, str]], reader: WindowReader) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for names, count in _buckets(ours, chain, reader):
        totals[JOINER.join(names)] += count
    return dict(totals)


def _buckets(
    node: dict[str, Any], chain: list[tuple[int, str]], reader: WindowReader
) -> Iterator[tuple[tuple[str, ...], int]]:
    if not chain:
        yield (), node["doc_count"]
        return
    position, attribute = chain[0]
    result = node[_find(node, f"{NAME}:{position}")]
    for name, bucket in reader.in_index[attribute].buckets(result):
        for names, count in _buckets(bucket, chain[1:], reader):
            yield (name, *names), count


def _find(aggregations: dict[str, Any], name: str) -> str:
    """`typed_keys` puts the aggregation's type before its name."""
    return next(key for key in aggregations if key.rpartition("#")[2] == name)
