"""Check a configured index against the cluster, with the proxy's own credentials.

The result is a `Layout`: how to read the index's groups, and the quickest safe way to its pages.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
from opensearchpy import OpenSearch, RequestError, TransportError

from indexer.connection import explained
from indexer.errors import EvenrankError
from reranker.core.candidates import GroupValue
from reranker.core.groups import check_protected
from reranker.engine.counts import count_groups
from reranker.engine.groups import GroupCounts, names_in
from reranker.engine.hits import Hit, WindowReader, shard_failure
from reranker.engine.keys import find_copy_of_id
from reranker.engine.schema import Schema, engine_version, read_schema
from reranker.fairness import FairExposure
from reranker.fairness.solver.rates import MAX_GROUPS_IN_A_SEARCH
from reranker.proxy.indices.concrete import Concrete
from reranker.proxy.indices.fair_index import FairIndex
from reranker.proxy.indices.ranker import LISTED, RELEVANCE, PolicyRanker

SEQ_NO = "_seq_no"
MAX_TAGGED_SHARDS = 32  # finding a routing for each takes a few searches

# A hit without stored fields does not say which shard it is from. A random score is seeded by the
# shard and a field's value, so over a field that is the same in every document it tags the shard.
TAG_NAME = "evenrank-shard"
_TAG = {"function_score": {"_name": TAG_NAME, "random_score": {"seed": 1, "field": "_index"}}}


@dataclass(frozen=True)
class Key:
    """A doc-value field that finds a hit again, so that the window needs no stored fields."""

    field: str
    is_id: bool = False


@dataclass
class Layout:
    readers: dict[str, WindowReader]  # by policy
    indices: dict[str, Concrete] = field(default_factory=dict)  # empty if we may not ask
    engine: str | None = None  # as from `engine_version`
    has_sequence_numbers: bool = True  # without them, no second request can prove a page's hits
    key: Key | None = None
    is_one_shard: bool = False
    routing_by_tag: dict[Any, str] = field(default_factory=dict)  # a routing to each shard
    look_up_from: float = 0.0  # the time from which pages may be got by id
    # What the proxy itself sees, to tell it from what a caller's role does.
    blank_attributes: set[str] = field(default_factory=set)
    real_groups: defaultdict[str, set[GroupValue]] = field(default_factory=lambda: defaultdict(set))

    @property
    def has_pipeline(self) -> bool:
        return any(concrete.has_pipeline for concrete in self.indices.values())

    @property
    def chooses_copies(self) -> bool:
        return any(concrete.chooses_copies for concrete in self.indices.values())

    @cached_property
    def semantic_fields(self) -> dict[str, bool]:
        """Each `semantic_text` field, and whether it is dense in any of the indices."""
        each = (field for one in self.indices.values() for field in one.semantic_fields.items())
        return dict(sorted(each))

    def may_run_pipeline(self, named: object) -> bool:
        """Whether a search that names this pipeline, or none, may go through one."""
        return named != "_none" if named else self.has_pipeline or not self.indices


def tagged(params: dict[str, str], body: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """The same search, with a `shard_tag` on each hit."""
    kept = body.get("post_filter")
    post_filter = {"bool": {"filter": [kept], "should": [_TAG]}} if kept else _TAG
    return {**params, "include_named_queries_score": "true"}, {**body, "post_filter": post_filter}


def shard_tag(hit: Hit) -> Any:
    return hit.matched_queries.get(TAG_NAME) if isinstance(hit.matched_queries, dict) else None


def finding_a_group(
    reader: WindowReader, attribute: str, hits: Sequence[Hit]
) -> dict[str, Any] | None:
    """A query for a value that one of `hits` shows. If the value is a mask, it finds nothing.

    None where that proves nothing: only text is masked, and it has to be read from doc values.
    """
    path = reader.groups[attribute].path if attribute in reader.groups else ""
    value = next((hit.fields[path][0] for hit in hits if path in hit.fields), None)
    is_text = isinstance(value, str) and not reader.groups[attribute].is_date
    return {"term": {path: value}} if is_text else None


def assumed_layout(index: FairIndex) -> Layout:
    """For an index that the proxy may not look at."""
    return Layout(_readers(index, Schema(index.name)))


def inspect(client: OpenSearch, index: FairIndex, indices: dict[str, Concrete]) -> Layout:
    """Raises `EvenrankError` if the index does not fit its settings."""
    schema, engine = read_schema(client, index.name), engine_version(client)
    for ranker in index.rankers.values():
        if LISTED in ranker.features:
            _check_listed(schema, ranker.features[LISTED]["field"])
    layout = Layout(_readers(index, schema), indices, engine)
    for name, ranker in index.rankers.items():
        reader = layout.readers[name]
        _check_model(ranker, engine)
        if RELEVANCE in ranker.features:
            schema.locate_number(ranker.features[RELEVANCE]["field"], "the relevance")
        doing = f"fetch a window of {ranker.settings.window} hits with its groups and features"
        with explained(client, doing):
            search = {"size": ranker.settings.window, "track_total_hits": False}
            response = schema.search(client, reader.request(search, "test"), **reader.params)
        if failure := shard_failure(response):
            raise EvenrankError(f"Cannot {doing}: {failure}")
        counts = count_groups(client, reader)
        with explained(client, "search by the groups"):
            masked = {
                a for a in counts if _is_masked(client, reader, a, counts[a], _hits(response))
            }
        _check_groups(ranker, reader, counts, _hits(response), bool(masked))
        ranker.note_groups({name: len(count.documents) for name, count in counts.items()})
        layout.blank_attributes |= {name for name, c in counts.items() if not c.documents}
        for attribute in counts.keys() - masked:
            layout.real_groups[attribute].update(counts[attribute].documents)

    with explained(client, "read the key"):
        layout.has_sequence_numbers = _has_sequence_numbers(client, schema)
        layout.key = _key(client, schema, index.settings.key)
    # Within one shard, the sequence number names one version of one document.
    is_opensearch = bool(engine and engine.startswith("opensearch"))
    if layout.key is None and response["_shards"]["total"] == 1 and is_opensearch:
        layout.key = Key(SEQ_NO)
    if layout.key and layout.key.is_id and len(indices) == 1:
        with suppress(TransportError):  # pages are then searched for, which is only slower
            _find_shards(client, layout, schema.no_pipeline)
    return layout


def _readers(index: FairIndex, schema: Schema) -> dict[str, WindowReader]:
    return {
        name: WindowReader.for_index(schema, ranker.settings, ranker.features, index.outside)
        for name, ranker in index.rankers.items()
    }


def _hits(response: dict[str, Any]) -> list[Hit]:
    return msgspec.convert(response["hits"]["hits"], list[Hit])


def _check_listed(schema: Schema, name: str) -> None:
    if not schema.locate(name, "the newcomers' field").is_date:
        raise EvenrankError(f"`newcomers` needs the date of each listing, and {name!r} is no date.")


def _check_model(ranker: PolicyRanker, engine: str | None) -> None:
    trained_on = ranker.model and ranker.model.provenance.engine
    if trained_on and engine and _drops_bm25_factor(trained_on) != _drops_bm25_factor(engine):
        raise EvenrankError(
            f"{ranker.settings.model} was trained on {trained_on}, whose BM25 scores differ "
            f"2.2 times from those of {engine}. Run `evenrank features` and `train` again."
        )


def _drops_bm25_factor(engine: str) -> bool:
    name, _, version = engine.partition(" ")
    return name == "opensearch" and version.partition(".")[0] not in ("1", "2")


def _is_masked(
    client: OpenSearch, reader: WindowReader, attribute: str, counts: GroupCounts, sample: list[Hit]
) -> bool:
    query = finding_a_group(reader, attribute, sample)
    if query is None:
        return counts.look_masked
    return not _hits(reader.schema.search(client, {"query": query, "size": 1, "_source": False}))


def _check_groups(
    ranker: PolicyRanker,
    reader: WindowReader,
    counts: dict[str, GroupCounts],
    sample: list[Hit],
    is_masked: bool,
) -> None:
    settings = ranker.settings
    known = [name for count in counts.values() for name in count.documents]
    # A misspelt name would leave every search quietly unconstrained.
    if known and settings.protected and all(count.is_complete for count in counts.values()):
        if is_masked:
            raise EvenrankError(
                "The groups arrive masked, so `protected` matches none of them. "
                "Give the proxy, and its callers, a role that does not mask the group field."
            )
        check_protected(settings.protected, known)

    if isinstance(ranker.policy, FairExposure) and ranker.policy.needs_groups:
        sizes = [len(count.documents) for count in counts.values()]
        possible = sum(min(size, settings.window) for size in sizes)
        if settings.intersect:
            possible = min(math.prod(sizes), settings.window)
        # Documents that are in several groups each bring more than a window has hits.
        columns = reader.candidates(sample).groups.values()
        seen = sum(
            len({name for value in column for name in names_in(value)}) for column in columns
        )
        if max(possible, seen) > MAX_GROUPS_IN_A_SEARCH:
            raise EvenrankError(
                f"A window of {settings.window} hits can hold {max(possible, seen)} groups, and "
                f"one search can be fair to at most {MAX_GROUPS_IN_A_SEARCH}. Set scope = "
                '"traffic", which has no such limit, or use a smaller `window`.'
            )


def _has_sequence_numbers(client: OpenSearch, schema: Schema) -> bool:
    body = {"_source": False, "seq_no_primary_term": True}
    try:
        return not shard_failure(schema.search(client, body))
    except RequestError:
        return False


def _key(client: OpenSearch, schema: Schema, named: str | None) -> Key | None:
    """If it only seems to copy `_id`, the page's checks fail and `_id` is read."""
    if named:
        location = schema.locate(named, "the key")
        if location.in_source:
            raise EvenrankError(f"The key {named!r} has no doc values. Name a keyword or a number.")
        return Key(location.path, is_id=bool(find_copy_of_id(client, schema, [location.path])))
    if schema.id_field:
        return Key(schema.id_field, is_id=True)
    with suppress(TransportError):  # nobody asked for it
        if copy := find_copy_of_id(client, schema):
            # A window in which one hit lacks it would be asked for twice.
            lacking = {"query": {"bool": {"must_not": {"exists": {"field": copy}}}}, "size": 1}
            return None if _hits(schema.search(client, lacking)) else Key(copy, is_id=True)
    return None


def _find_shards(client: OpenSearch, layout: Layout, no_pipeline: dict[str, str]) -> None:
    """Learn a routing value that leads to each shard. An alias may hide some, so ask its index."""
    [index] = layout.indices
    params, body = tagged(no_pipeline, {"size": 1, "_source": False, "track_total_hits": False})
    shards = client.search(index=index, body=body, params={**params})["_shards"]["total"]
    layout.is_one_shard = shards == 1
    if not 1 < shards <= MAX_TAGGED_SHARDS:
        return
    for routing in map(str, range(8 * shards)):
        response = client.search(index=index, body=body, params={**params, "routing": routing})
        if response["_shards"]["total"] != 1:  # partitioned, so a routing names several shards
            return
        for tag in filter(None, map(shard_tag, _hits(response))):
            layout.routing_by_tag.setdefault(tag, routing)
        if len(layout.routing_by_tag) == shards:
            return
