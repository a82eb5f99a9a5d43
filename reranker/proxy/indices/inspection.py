"""Check a configured index against the cluster, and learn how to read it.

This is the only use of the proxy's own credentials besides the impression log.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field

from opensearchpy import NotFoundError, OpenSearch

from indexer.basics.groups import group_key, group_names
from indexer.connection import explained
from indexer.errors import EvenrankError, did_you_mean
from reranker.core.groups import JOINER
from reranker.engine.hits import WindowReader, shard_failure
from reranker.engine.matches import MOST_GROUPS
from reranker.engine.schema import Schema, engine_version, read_schema
from reranker.proxy.indices.fair_index import FairIndex

SEQ_NO = "_seq_no"
LOOKUP_SECONDS = 5


@dataclass(frozen=True)
class Key:
    """A doc-value field that finds a hit again, so that the window needs no stored fields."""

    field: str
    is_id: bool = False


@dataclass(frozen=True)
class Concrete:
    """One of the indices that a configured name stands for."""

    uuid: str
    has_pipeline: bool  # a default search pipeline, which may change what a hit shows


@dataclass
class Layout:
    reader: WindowReader
    key: Key | None = None
    indices: dict[str, Concrete] = field(default_factory=dict)  # empty if we may not ask
    look_up_from: float = math.inf  # the time from which pages may be got by id


def resolve(client: OpenSearch, name: str) -> tuple[dict[str, Concrete], set[str]]:
    """The concrete indices behind `name`, and every name by which they go."""
    wanted = "*.aliases,*.settings.index.uuid,*.settings.index.search.default_pipeline"
    found = {}
    with explained(client, f"look up {name!r}"), suppress(NotFoundError):
        params = {"filter_path": wanted, "request_timeout": LOOKUP_SECONDS}
        found = client.indices.get(index=name, params=params)
    indices, names = {}, {name}
    for index, entry in found.items():
        settings = entry["settings"]["index"]
        indices[index] = Concrete(settings["uuid"], "search" in settings)
        names |= {index, *entry.get("aliases", ())}
    return indices, names


def assumed_layout(index: FairIndex) -> Layout:
    return Layout(WindowReader(Schema(index.name), index.settings.groups, index.ranker.features))


def inspect(client: OpenSearch, index: FairIndex, indices: dict[str, Concrete]) -> Layout:
    schema, engine = read_schema(client, index.name), engine_version(client)
    reader = WindowReader(schema, index.settings.groups, index.ranker.features)
    if index.settings.shares == "matches" and any(at.in_source for at in reader.groups.values()):
        raise EvenrankError(
            'shares = "matches" counts groups with an aggregation. '
            "Map the group as a keyword with doc values, outside any nested field."
        )
    trained_on = index.model and index.model.provenance.engine
    if trained_on and _drops_bm25_factor(trained_on) != _drops_bm25_factor(engine):
        raise EvenrankError(
            f"{index.settings.model} was trained on {trained_on}, whose BM25 scores differ "
            f"2.2 times from those of {engine}. Run `evenrank features` and `train` again."
        )
    doing = f"fetch a window of {index.settings.window} hits with its groups and features"
    with explained(client, doing):
        body = reader.request({"size": index.settings.window, "track_total_hits": False}, "test")
        response = client.search(index=index.name, body=body, params={**reader.params})
    if failure := shard_failure(response):
        raise EvenrankError(f"Cannot {doing}: {failure}")
    _check_in_source(client, index.name, reader)
    if index.settings.protected and not any(at.in_source for at in reader.groups.values()):
        _check_protected(client, index, reader)
    one_shard = response["_shards"]["total"] == 1 and engine.startswith("opensearch")
    layout = Layout(reader, _key(client, index, schema, one_shard), indices)
    if [concrete.has_pipeline for concrete in indices.values()] == [False]:
        layout.look_up_from = 0.0
    return layout


def _check_in_source(client: OpenSearch, name: str, reader: WindowReader) -> None:
    """A field can be searchable and yet not in `_source`: excluded, copied to, or an alias."""
    for group, location in reader.groups.items():
        if location.in_source:
            body = {"query": {"exists": {"field": location.path}}, "_source": [location.path]}
            with explained(client, f"read the group {group!r}"):
                hits = client.search(index=name, body=body)["hits"]["hits"]
            if hits and not any(hit.get("_source") for hit in hits):
                raise EvenrankError(
                    f"The group {group!r} has no doc values and is not in `_source`, so it "
                    "cannot be read. Map it as a keyword."
                )


def _check_protected(client: OpenSearch, index: FairIndex, reader: WindowReader) -> None:
    """A misspelt name would leave every search quietly unconstrained."""
    groups = {
        str(position): {"terms": {"field": location.path, "size": MOST_GROUPS}}
        for position, location in enumerate(reader.groups.values())
    }
    with explained(client, "list the groups"):
        found = client.search(index=index.name, body={"size": 0, "aggs": groups})["aggregations"]
    values = [
        b.get("key_as_string", b["key"]) for terms in found.values() for b in terms["buckets"]
    ]
    known = {group_key(name): name for name in group_names(values)}
    if not known or any(terms["sum_other_doc_count"] for terms in found.values()):
        return
    for name in map(str, index.settings.protected or ()):
        if (
            not all(group_key(part) in known for part in name.split(JOINER))
            and group_key(name) not in known
        ):
            raise EvenrankError(
                f"No document is in the protected group {name!r}."
                f"{did_you_mean(name, known.values())} Groups: {', '.join([*known.values()][:20])}."
            )


def _key(client: OpenSearch, index: FairIndex, schema: Schema, one_shard: bool) -> Key | None:
    named = index.settings.key
    if named:
        location = schema.locate(named, "the key")
        if location.in_source:
            raise EvenrankError(f"The key {named!r} has no doc values. Name a keyword or a number.")
        body = {"size": 100, "_source": False, "docvalue_fields": [location.path]}
        with explained(client, f"read the key {named!r}"):
            sample = client.search(index=index.name, body=body)["hits"]["hits"]
        # If it only seems to copy `_id`, the page's version check fails and `_id` is read.
        copies = [hit.get("fields", {}).get(location.path) == [hit["_id"]] for hit in sample]
        return Key(location.path, is_id=bool(copies) and all(copies))
    if schema.id_field:
        return Key(schema.id_field, is_id=True)
    # Within one shard, the sequence number names one version of one document.
    return Key(SEQ_NO) if one_shard else None


def _drops_bm25_factor(engine: str) -> bool:
    name, _, version = engine.partition(" ")
    return name == "opensearch" and version.partition(".")[0] not in ("1", "2")
