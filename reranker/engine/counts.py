"""Count an index's groups, and refuse or warn of those that cannot serve."""

import logging
from collections import Counter

import msgspec
from opensearchpy import OpenSearch

from indexer.basics.groups import check_categories, share_matched
from indexer.connection import explained
from indexer.errors import EvenrankError
from reranker.engine.groups import FieldGroups, GroupCounts, RangeGroups, names_in
from reranker.engine.hits import Hit, WindowReader, read_field, shard_failure
from reranker.engine.outside import OutsideGroups
from reranker.engine.schema import Schema

log = logging.getLogger(__name__)

SAMPLE_SIZE = 500  # documents read, to count groups that only `_source` holds


def count_groups(client: OpenSearch, reader: WindowReader) -> dict[str, GroupCounts]:
    """Each attribute's groups in the whole index. Raises if they cannot serve as groups."""
    schema, counts = reader.schema, {}
    for name in reader.attributes:
        source = reader.in_index.get(name)
        with explained(client, f"list the groups of {name!r}"):
            if source and source.location.in_source:
                counts[name] = _count_in_sample(client, schema, source, name)
            elif source:
                counts[name] = _count_in_engine(client, schema, source)
            elif reader.outside:
                counts[name] = reader.outside.counts[name]
                _log_share_matched(client, schema, reader.outside, name)
        if isinstance(source, FieldGroups):
            where = f"In index {schema.index!r}, the group {name!r}"
            check_categories(counts[name].documents, where)
            _warn_if_withheld(counts[name], where)
    return counts


def _log_share_matched(
    client: OpenSearch, schema: Schema, outside: OutsideGroups, attribute: str
) -> None:
    # At random, since the ids that a table has spoilt or lacks tend to lie together.
    query: dict[str, object] = {"function_score": {"random_score": {}}}
    found = schema.search(client, {"query": query, "size": SAMPLE_SIZE, "_source": False})
    ids = [hit["_id"] for hit in found["hits"]["hits"]]
    groups = outside.look_up(ids)[attribute]
    unmatched = [docno for docno, group in zip(ids, groups, strict=True) if not group]
    sample = "a sample of " if len(ids) == SAMPLE_SIZE else ""
    source = f"In {sample}index {schema.index!r}, for {attribute!r}, `groups_from`"
    level = logging.WARNING if unmatched else logging.INFO
    log.log(level, "%s", share_matched(source, len(ids) - len(unmatched), unmatched))


def _count_in_engine(
    client: OpenSearch, schema: Schema, source: FieldGroups | RangeGroups
) -> GroupCounts:
    body = {"size": 0, "aggs": {"groups": source.aggregation()}}
    response = schema.search(client, body)
    result = response.get("aggregations", {}).get("groups", {})
    counts = Counter(dict.fromkeys(source.names, 0))
    for name, bucket in source.buckets(result) if result else ():
        counts[name] += bucket["doc_count"]
    is_complete = not (result.get("sum_other_doc_count") or shard_failure(response))
    return GroupCounts.of(counts, is_complete)


def _count_in_sample(
    client: OpenSearch, schema: Schema, source: FieldGroups | RangeGroups, attribute: str
) -> GroupCounts:
    path = source.location.path
    having = {"exists": {"field": path}}
    query = {"bool": {"should": [having, {"match_all": {}}]}}  # `exists` misses nested fields
    body = {"query": query, "_source": [path], "size": SAMPLE_SIZE}
    found = schema.search(client, body)["hits"]["hits"]
    values = read_field(msgspec.convert(found, list[Hit]), source.location)
    # A field can be searchable and yet not in `_source`: excluded, copied to, or an alias.
    if not any(values) and client.count(index=schema.index, body={"query": having})["count"]:
        raise EvenrankError(
            f"The group {attribute!r} has no doc values and is not in `_source`, so it "
            "cannot be read. Map it as a keyword."
        )
    counts = Counter(dict.fromkeys(source.names, 0))
    counts.update(name for value in source.groups_of(values) for name in names_in(value))
    return GroupCounts.of(counts, is_complete=len(found) < SAMPLE_SIZE)


def _warn_if_withheld(counts: GroupCounts, where: str) -> None:
    """A security plugin gives no error for a field that it masks or hides."""
    if counts.look_masked:
        log.warning(
            "%s holds only hashes. If the field is masked for these credentials, `protected` and "
            "`shares` cannot name its groups: lift the mask, or use `groups_from`.",
            where,
        )
    elif not counts.documents:
        log.warning("%s has no value in any document, or is hidden from these credentials.", where)
