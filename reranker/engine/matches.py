"""Count the groups among all documents that match a search, for `shares = "matches"`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from reranker.core.groups import JOINER
from reranker.engine.hits import WindowReader

NAME = "evenrank:matches"
MOST_GROUPS = 1000
ONE_LEVEL = msgspec.json.Decoder(dict[str, msgspec.Raw])


def counting(reader: WindowReader, post_filter: Any, intersect: bool) -> dict[str, Any]:
    """The aggregation to add. Aggregations ignore `post_filter`, so it is repeated here."""
    counts: dict[str, Any] = {}
    for position, location in reversed(list(enumerate(reader.groups.values()))):
        terms = {"terms": {"field": location.path, "size": MOST_GROUPS}}
        name = f"{NAME}:{position}"
        counts = {name: {**terms, "aggs": counts}} if intersect else {name: terms, **counts}
    return {NAME: {"filter": post_filter or {"match_all": {}}, "aggs": counts}}


def remove_from(response: dict[str, Any]) -> None:
    theirs = ONE_LEVEL.decode(response.pop("aggregations"))
    del theirs[_find(theirs, NAME)]
    if theirs:
        response["aggregations"] = theirs


def counts_in(response: bytes, reader: WindowReader, intersect: bool) -> dict[str, Any]:
    """Our aggregation's result, as the policy's shares."""
    aggregations = ONE_LEVEL.decode(ONE_LEVEL.decode(response)["aggregations"])
    ours = msgspec.json.decode(aggregations[_find(aggregations, NAME)])
    attributes = list(enumerate(reader.groups))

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
    for bucket in node[_find(node, f"{NAME}:{position}")]["buckets"]:
        (value,) = reader.spelled(attribute, [bucket.get("key_as_string", bucket["key"])])
        for name in (value,) if isinstance(value, str) else value or ():
            for names, count in _buckets(bucket, chain[1:], reader):
                yield (name, *names), count


def _find(aggregations: dict[str, Any], name: str) -> str:
    """`typed_keys` puts the aggregation's type before its name."""
    return next(key for key in aggregations if key.rpartition("#")[2] == name)
