"""Count the groups among all documents that match a search, for `shares = "matches"`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from reranker.config import IndexSettings
from reranker.core.groups import JOINER
from reranker.engine.hits import WindowReader
from reranker.proxy.search.answers import ONE_LEVEL

NAME = "evenrank:matches"


def with_counts(
    body: dict[str, Any], reader: WindowReader, settings: IndexSettings
) -> dict[str, Any]:
    """Add the aggregation that counts each group's matches."""
    name = "aggregations" if "aggregations" in body else "aggs"
    ours = counting(reader, body.get("post_filter"), settings.intersect)
    return {**body, name: {**body.get(name, {}), **ours}}


def counting(reader: WindowReader, post_filter: Any, intersect: bool) -> dict[str, Any]:
    """The aggregation to add. Aggregations ignore `post_filter`, so it is repeated here."""
    counts: dict[str, Any] = {}
    for position, source in reversed(list(enumerate(reader.in_index.values()))):
        name, groups = f"{NAME}:{position}", source.aggregation()
        counts = {name: {**groups, "aggs": counts}} if intersect else {name: groups, **counts}
    return {NAME: {"filter": post_filter or {"match_all": {}}, "aggs": counts}}


def remove_from(response: dict[str, Any]) -> None:
    """Take our aggregation out of a response, and leave the caller's."""
    theirs = ONE_LEVEL.decode(response.pop("aggregations"))
    del theirs[_find(theirs, NAME)]
    if theirs:
        response["aggregations"] = theirs


def counts_in(response: bytes, reader: WindowReader, intersect: bool) -> dict[str, Any]:
    """Our aggregation's result, as the policy's shares."""
    aggregations = ONE_LEVEL.decode(ONE_LEVEL.decode(response)["aggregations"])
    ours = msgspec.json.decode(aggregations[_find(aggregations, NAME)])
    attributes = list(enumerate(reader.in_index))

    def counted(chain: list[tuple[int, str]]) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for names, count in _buckets(ours, chain, reader):
            totals[JOINER.join(names)] += count
        return dict(totals)

    if intersect or len(attributes) == 1:
        return counted(attributes)
    return {name: counted([(position, name)]) for position, name in attributes}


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
