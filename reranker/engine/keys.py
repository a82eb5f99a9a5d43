"""Find a `key`: a field with doc values that names each document.

With one, the proxy reads no stored document for its window, which makes a search much quicker.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec
from opensearchpy import OpenSearch, TransportError

from indexer.basics.groups import folded
from reranker.core.candidates import GroupValue
from reranker.engine.groups import names_in
from reranker.engine.hits import Hit, WindowReader, shard_failure
from reranker.engine.schema import Schema

log = logging.getLogger(__name__)

KEY_TYPES = frozenset({"keyword", "long", "integer"})
IDENTIFIER = re.compile(r"(^|[._])(id|uuid|key|url|docno)$|[a-z]Id$")
MAX_FIELDS = 80  # a search may ask for 100 doc values
MAX_TRIED = 8
SAMPLE_SIZE = 500
ENOUGH_DOCUMENTS = 1000  # among fewer, any count or price may be unique by chance
KEYS_AT_ONCE = 100_000
MAX_CHECKED = 2_000_000  # in a larger index, only the sample is checked for repeats


@dataclass(frozen=True)
class FoundKey:
    field: str
    is_proven: bool  # unique in the whole index, not just in the sample


def find_key(client: OpenSearch, reader: WindowReader) -> FoundKey | None:
    """The best field that has one value of its own in every document, if there is any.

    A copy of `_id` comes first, since it also serves the log and `groups_from`. No other field is
    chosen if it tells anything of the groups that `reader` reads.
    """
    try:
        return _find_key(client, reader)
    except TransportError as error:  # the settings work without a key
        log.warning("The search for a `key` failed (%s), so the settings have none.", error.error)
        return None


def find_copy_of_id(
    client: OpenSearch, schema: Schema, fields: Sequence[str] | None = None
) -> str | None:
    """One of `fields`, or any field, that seems to copy `_id`. Quick enough for each start-up."""
    fields = fields or _possible_fields(schema, ())
    body = {"size": 100, "_source": False, "docvalue_fields": fields}
    hits = msgspec.convert(schema.search(client, body)["hits"]["hits"], list[Hit])
    for field in fields if hits else ():
        if all(tuple(map(str, hit.fields.get(field, ()))) == (hit.id,) for hit in hits):
            return field
    return None


def _find_key(client: OpenSearch, reader: WindowReader) -> FoundKey | None:
    schema = reader.schema
    fields = _possible_fields(schema, reader.attributes)
    if not fields:
        return None
    drawn = {"function_score": {"random_score": {"seed": 1, "field": "_seq_no"}}}
    body = reader.request({"query": drawn, "size": SAMPLE_SIZE, "track_total_hits": True}, "")
    body["docvalue_fields"] = [*reader.doc_values, *fields]
    found = schema.search(client, body)["hits"]
    hits, total = msgspec.convert(found["hits"], list[Hit]), found["total"]["value"]
    attributes = reader.candidates(hits).groups.values()

    copies, others = {}, {}
    for field in fields:
        held = [hit.fields.get(field, ()) for hit in hits]
        if set(map(len, held)) != {1} or len(set(held)) < len(held):
            continue
        values = [value for (value,) in held]
        if list(map(str, values)) == [hit.id for hit in hits]:
            copies[field] = values
        elif not reader.needs_ids and (total >= ENOUGH_DOCUMENTS or _is_named_as_id(field)):
            others[field] = values
    others = {
        field: values for field, values in others.items() if _hides_groups(values, attributes)
    }
    for field, values in [*copies.items(), *others.items()][:MAX_TRIED]:
        if _is_unique(client, schema, field, values, total):
            return FoundKey(field, total <= MAX_CHECKED)
    return None


def _possible_fields(schema: Schema, attributes: Sequence[str]) -> list[str]:
    """Keywords and whole numbers that are no form of a group. Those named like ids come first."""
    groups = {name.removesuffix(".keyword") for name in attributes}
    fields = [
        name
        for name in schema.names
        if schema.types(name) <= KEY_TYPES
        and schema.has_doc_values(name)
        and not any(f"{name}.".startswith(f"{group}.") for group in groups)
    ]
    return sorted(fields, key=lambda name: not _is_named_as_id(name))[:MAX_FIELDS]


def _is_named_as_id(field: str) -> bool:
    name = field.removesuffix(".keyword")
    return bool(IDENTIFIER.search(name) or re.search(r"sku|isbn|asin|serial", name.lower()))


def _hides_groups(values: Sequence[Any], attributes: Iterable[Sequence[GroupValue]]) -> bool:
    """Whether the values say nothing of the documents' groups, as far as a sample shows."""
    if any(re.search(r"[\s@]", str(value)) for value in values):  # people's names and addresses
        return False
    for groups in attributes:
        pairs = sorted(pair for pair in zip(values, map(names_in, groups), strict=True) if pair[1])
        if len(pairs) < 2:
            continue
        spelled_out = sum(_holds_word(str(value), names[0]) for value, names in pairs)
        # Where each group has its own prefix or block of numbers, neighbours share their group.
        sizes = Counter(names for _, names in pairs).values()
        by_chance = sum(size * (size - 1) for size in sizes) / (len(pairs) * (len(pairs) - 1))
        alike = sum(a[1] == b[1] for a, b in pairwise(pairs)) / (len(pairs) - 1)
        if spelled_out > len(pairs) / 2 or alike > by_chance + 0.2 * (1 - by_chance):
            return False
    return True


def _holds_word(text: str, word: str) -> bool:
    pattern = rf"(?<![^\W_]){re.escape(folded(word))}(?![^\W_])"
    return bool(re.search(pattern, folded(text)))


def _is_unique(
    client: OpenSearch, schema: Schema, field: str, sampled: Sequence[Any], total: int
) -> bool:
    def aggregated(**aggregations: Any) -> dict[str, Any] | None:
        response = schema.search(client, {"size": 0, "aggs": aggregations})
        return None if shard_failure(response) else dict(response["aggregations"])

    counts = aggregated(
        every={"filter": {"match_all": {}}},
        having={"filter": {"exists": {"field": field}}},
        values={"value_count": {"field": field}},
        sampled={"filter": {"terms": {field: sampled}}},
    )
    if not counts or counts["sampled"]["doc_count"] > len(sampled):
        return False
    documents = counts["every"]["doc_count"]
    if not documents == counts["having"]["doc_count"] == counts["values"]["value"]:
        return False
    # The engine looks for a repeat itself, in one share of the values at a time. Each shard has to
    # give all of its values, since the two documents may be on different shards.
    shares = math.ceil(total / KEYS_AT_ONCE) if total <= MAX_CHECKED else 0
    for share in range(shares):
        repeats = {"field": field, "min_doc_count": 2, "size": 1, "shard_size": 2 * KEYS_AT_ONCE}
        repeats["include"] = {"partition": share, "num_partitions": shares}
        found = aggregated(repeats={"terms": repeats})
        if not found or found["repeats"]["buckets"]:
            return False
    return True
