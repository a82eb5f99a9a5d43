"""Get groups and features from one search, with no engine plugin.

Training and serving both go through `WindowReader`, so their features agree.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from reranker.core.candidates import Candidates, GroupValue
from reranker.core.groups import Spellings
from reranker.engine.schema import Location, Schema
from reranker.features import (
    ENGINE_SCORE,
    Definition,
    FieldFeature,
    fill,
    parse_feature,
    searched_fields,
)

_NOTHING: Any = {}


class Identity(msgspec.Struct, kw_only=True, gc=False):
    """One version of one document."""

    index: str = msgspec.field(name="_index")
    id: str = msgspec.field(name="_id", default="")
    routing: str | None = msgspec.field(name="_routing", default=None)
    seq_no: int = msgspec.field(name="_seq_no", default=-1)
    primary_term: int = msgspec.field(name="_primary_term", default=-1)


class Hit(Identity, kw_only=True):
    score: float = msgspec.field(name="_score")
    fields: dict[str, tuple[Any, ...]] = msgspec.field(default_factory=lambda: _NOTHING)
    source: dict[str, Any] | None = msgspec.field(name="_source", default=None)
    matched_queries: dict[str, Any] | list[str] | None = None


class WindowReader:
    """Adds to a search what the groups and features need, and reads them from its hits."""

    def __init__(
        self, schema: Schema, groups: Sequence[str], features: Mapping[str, Definition]
    ) -> None:
        self.groups = {name: schema.locate(name, "the group") for name in groups}
        self._spellings = {name: lru_cache(4096)(Spellings().__getitem__) for name in groups}
        self._values: dict[str, tuple[Location, str]] = {}
        self._clauses: dict[str, Definition] = {}
        self._order = [ENGINE_SCORE, *features]
        for name, definition in features.items():
            feature, role = parse_feature(name, definition), f"used by the feature {name!r}"
            if isinstance(feature, FieldFeature):
                self._values[name] = schema.locate_number(feature.field, role), feature.transform
            else:
                # The engine scores a field that it lacks as 0, without a word.
                for searched in searched_fields(feature.clause):
                    schema.require(searched, role)
                self._clauses[name] = feature.clause
        locations = dict.fromkeys([*self.groups.values(), *(at for at, _ in self._values.values())])
        self.source_paths = [at.path for at in locations if at.in_source]
        self.doc_values: list[Any] = [
            {"field": at.path, "format": "epoch_millis"} if at.is_date else at.path
            for at in locations
            if not at.in_source
        ]
        self.params = {"include_named_queries_score": "true"} if self._clauses else {}

    def request(self, search: Mapping[str, Any], text: str) -> dict[str, Any]:
        """The body to send, along with `self.params`. It finds the same hits as `search`."""
        body = {**search, "_source": self.source_paths or False, "docvalue_fields": self.doc_values}
        if self._clauses:
            # In post_filter, named clauses are scored for the fetched hits alone, and change
            # neither the order nor the totals.
            named = [
                {"bool": {"_name": _query_name(name), "must": [fill(clause, text)]}}
                for name, clause in self._clauses.items()
            ]
            keep = search.get("post_filter") or {"match_all": {}}
            body["post_filter"] = {
                "bool": {"filter": [keep], "should": named, "minimum_should_match": 0}
            }
        return body

    def candidates(self, hits: Sequence[Hit]) -> Candidates:
        scores = np.array([hit.score for hit in hits], dtype=np.float64)
        features = {ENGINE_SCORE: scores}
        for name, (location, transform) in self._values.items():
            # Doc values come sorted, so a field with several values gives its smallest.
            smallest = [values[0] if values else None for values in _read(hits, location)]
            features[name] = transformed(np.array(smallest, dtype=np.float64), transform)
        if self._clauses:
            matches: list[Any] = [hit.matched_queries or _NOTHING for hit in hits]
            for name in self._clauses:
                key = _query_name(name)
                features[name] = np.array([m.get(key, 0.0) for m in matches], dtype=np.float64)
        groups = {
            name: self.spelled(name, _read(hits, location))
            for name, location in self.groups.items()
        }
        return Candidates(scores, groups, {name: features[name] for name in self._order})

    def spelled(self, attribute: str, values: Sequence[Hashable]) -> list[GroupValue]:
        return list(map(self._spellings[attribute], values))


def transformed(values: NDArray[np.float64], transform: str) -> NDArray[np.float64]:
    """Negative values count as 0 under a transform, so that no document scores NaN."""
    return values if transform == "none" else getattr(np, transform)(np.maximum(values, 0))


def shard_failure(response: Mapping[str, Any]) -> str | None:
    """Why a search that answered 200 lacks hits, if it does."""
    if response["_shards"]["failed"]:
        return str(response["_shards"].get("failures", [{}])[0].get("reason", "a shard failed"))
    return "the engine timed out" if response["timed_out"] else None


def values_at(node: object, path: str) -> Iterator[Any]:
    """The values under a dotted path in `_source`, through objects, lists and dotted keys."""
    if isinstance(node, list):
        for item in node:
            yield from values_at(item, path)
    elif isinstance(node, dict):
        for key, value in node.items():
            if path == key or path.startswith(f"{key}."):
                yield from values_at(value, path[len(key) + 1 :])
    elif not path and node is not None:
        yield node


def _read(hits: Sequence[Hit], location: Location) -> list[tuple[Any, ...] | None]:
    path = location.path
    if location.in_source:
        return [tuple(sorted(values_at(hit.source, path), key=_by_kind)) or None for hit in hits]
    return [hit.fields.get(path) for hit in hits]


def _by_kind(value: Any) -> tuple[bool, Any]:
    return isinstance(value, str), value


def _query_name(feature: str) -> str:
    return f"evenrank:{feature}"
