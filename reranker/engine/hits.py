"""Get groups and features from one search, with no engine plugin.

Training and serving both go through `WindowReader`, so their features agree.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from opensearchpy import NotFoundError, OpenSearch, helpers

from indexer.basics.fields import values_at
from indexer.connection import explained
from indexer.errors import EvenrankError
from reranker.config import IndexSettings
from reranker.core.candidates import Candidates
from reranker.core.ranges import Derived
from reranker.engine.groups import Clause, FieldGroups, RangeGroups
from reranker.engine.outside import OutsideGroups
from reranker.engine.schema import Location, Schema
from reranker.features import (
    ENGINE_SCORE,
    Definition,
    FieldFeature,
    QueryFeature,
    fill,
    parse_feature,
    searched_fields,
)

_NOTHING: Any = {}


Identity = tuple[str, str, str | None, int, int]


class Document(msgspec.Struct, kw_only=True, gc=False):
    """One version of one document. What a search did not ask for has its default."""

    index: str = msgspec.field(name="_index")
    id: str = msgspec.field(name="_id", default="")
    routing: str | None = msgspec.field(name="_routing", default=None)
    seq_no: int = msgspec.field(name="_seq_no", default=-1)
    primary_term: int = msgspec.field(name="_primary_term", default=-1)

    @property
    def identity(self) -> Identity:
        """An id can repeat across indices and routings, and a sequence number across shards."""
        return self.index, self.id, self.routing, self.seq_no, self.primary_term


class Hit(Document, kw_only=True):
    score: float | None = msgspec.field(name="_score", default=None)  # a sort may leave it out
    fields: dict[str, tuple[Any, ...]] = msgspec.field(default_factory=lambda: _NOTHING)
    source: dict[str, Any] | None = msgspec.field(name="_source", default=None)
    matched_queries: dict[str, Any] | list[str] | None = None


class WindowReader:
    """Adds to a search what the groups and features need, and reads them from its hits.

    `groups` names the attributes. Each comes from `outside` if that has it, else from its ranges
    in `derived`, else from the field of its name. `features` holds definitions, by name.
    """

    def __init__(
        self,
        schema: Schema,
        groups: Sequence[str],
        features: Mapping[str, Definition],
        derived: Mapping[str, Derived] | None = None,
        outside: OutsideGroups | None = None,
    ) -> None:
        self.attributes = list(groups)
        self.schema = schema
        self.in_index: dict[str, FieldGroups | RangeGroups] = {}  # by attribute
        for name in groups:
            if outside and name in outside.attributes:
                continue
            if derived and name in derived:
                self.in_index[name] = RangeGroups(schema, name, derived[name])
            else:
                self.in_index[name] = FieldGroups(schema, name)
        self.groups = {name: source.location for name, source in self.in_index.items()}
        self.outside = outside if len(self.in_index) < len(self.attributes) else None

        self.categories: list[str] = []  # the features whose values are names
        self._values: dict[str, tuple[Location, str]] = {}
        self._clauses: dict[str, Definition] = {}
        self._order = [ENGINE_SCORE, *features]
        for name, definition in features.items():
            self._add_feature(name, parse_feature(name, definition))

        locations = dict.fromkeys([*self.groups.values(), *(at for at, _ in self._values.values())])
        self.fields = [at.path for at in locations]
        self.source_paths = [at.path for at in locations if at.in_source]
        self.doc_values: list[Any] = [at.doc_value for at in locations if not at.in_source]
        self.params = {"include_named_queries_score": "true"} if self._clauses else {}

    @classmethod
    def for_index(
        cls,
        schema: Schema,
        settings: IndexSettings,
        features: Mapping[str, Definition],
        outside: OutsideGroups | None = None,
    ) -> "WindowReader":
        """The reader for one policy. `outside` is from `load_outside_groups`."""
        reader = cls(schema, settings.groups, features, settings.derived, outside)
        if settings.shares != "matches":
            return reader
        if reader.needs_ids:
            raise EvenrankError(
                'shares = "matches" has the engine count the groups, and with `groups_from` it '
                'does not know them. Use shares = "window", or state them: { small = 0.3 }.'
            )
        if any(location.in_source for location in reader.groups.values()):
            raise EvenrankError(
                'shares = "matches" counts groups with an aggregation. '
                "Map the group as a keyword with doc values, outside any nested field."
            )
        return reader

    @property
    def needs_ids(self) -> bool:
        """Whether groups come by document id, so that each hit's `id` has to be its `_id`."""
        return self.outside is not None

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
        """The scores, groups and features of hits that `request` found. A null score is NaN."""
        scores = np.array([hit.score for hit in hits], dtype=np.float64)
        features: dict[str, NDArray[Any]] = {ENGINE_SCORE: scores}
        for name, (location, transform) in self._values.items():
            # Doc values come sorted, so a field with several values gives its smallest.
            smallest = [values[0] if values else None for values in read_field(hits, location)]
            features[name] = self._feature(name, smallest, transform)
        if self._clauses:
            matches: list[Any] = [hit.matched_queries or _NOTHING for hit in hits]
            for name in self._clauses:
                key = _query_name(name)
                features[name] = np.array([m.get(key, 0.0) for m in matches], dtype=np.float64)
        groups = self.outside.look_up([hit.id for hit in hits]) if self.outside else {}
        for name, source in self.in_index.items():
            groups[name] = source.groups_of(read_field(hits, source.location))
        return Candidates(
            scores,
            {name: groups[name] for name in self.attributes},
            {name: features[name] for name in self._order},
        )

    def members_of(self, attribute: str, group: str, patterns: bool = True) -> Clause | None:
        """A filter for one group's documents, or None if the engine cannot pick them out.

        Without `patterns`, which a cluster may forbid, it finds only values that are the name.
        """
        source = self.in_index.get(attribute)
        return source.members_of(group, patterns) if source else None

    def _add_feature(self, name: str, feature: FieldFeature | QueryFeature) -> None:
        schema, role = self.schema, f"used by the feature {name!r}"
        if isinstance(feature, QueryFeature):
            # The engine scores a field that it lacks as 0, without a word.
            for searched in searched_fields(feature.clause):
                schema.require(searched, role)
            self._clauses[name] = feature.clause
            return
        location = schema.locate(feature.field, role)
        if not schema.is_category(location) or feature.transform != "none":
            location = schema.locate_number(feature.field, role)
        elif location in self.groups.values():
            raise EvenrankError(
                f"The feature {name!r} is the group itself, so a model could learn to mark a "
                "group down. Remove it: training reads the groups only to lift those that trail."
            )
        else:
            self.categories.append(name)
        self._values[name] = location, feature.transform

    def _feature(self, name: str, values: list[Any], transform: str) -> NDArray[Any]:
        # Where the mapping could not be read, the values have to show what they are.
        is_text = not self.schema.fields and any(isinstance(value, str) for value in values)
        if is_text or name in self.categories:
            return np.array([None if value is None else str(value) for value in values], object)
        return transformed(np.array(values, dtype=np.float64), transform)


def transformed(values: NDArray[np.float64], transform: str) -> NDArray[np.float64]:
    """Negative values count as 0 under a transform, so that no document scores NaN."""
    return values if transform == "none" else getattr(np, transform)(np.maximum(values, 0))


def shard_failure(response: Mapping[str, Any]) -> str | None:
    """Why a search that answered 200 lacks hits, if it does."""
    if response["_shards"]["failed"]:
        return str(response["_shards"].get("failures", [{}])[0].get("reason", "a shard failed"))
    return "the engine timed out" if response["timed_out"] else None


def every_hit(
    client: OpenSearch, index: str, body: Mapping[str, Any], at_once: int, **params: str
) -> Iterator[dict[str, Any]]:
    """All of an index's hits for `body`, in no order. Raises if any shard's are missing."""
    with explained(client, f"read the index {index!r}"):
        try:
            yield from helpers.scan(client, dict(body), index=index, size=at_once, params=params)
        except NotFoundError as error:
            if error.error != "index_not_found_exception":
                raise EvenrankError(
                    f"Cannot scroll through the index {index!r}: the cluster answered 404. If it "
                    "has no scroll, as AWS Serverless has none, export the index to a file."
                ) from error
            raise EvenrankError(
                f"The cluster has no index {index!r}. Check the name, and that records reach it."
            ) from error
        except helpers.ScanError as error:
            raise EvenrankError(
                f"Cannot read all of the index {index!r}: {error} Check the cluster's health."
            ) from error


def read_field(hits: Sequence[Hit], location: Location) -> list[tuple[Any, ...] | None]:
    """Each hit's values of one field, sorted; None where it has none."""
    path = location.path
    if location.in_source:
        return [tuple(sorted(values_at(hit.source, path), key=_by_kind)) or None for hit in hits]
    return [hit.fields.get(path) for hit in hits]


def _by_kind(value: Any) -> tuple[bool, Any]:
    return isinstance(value, str), value


def _query_name(feature: str) -> str:
    return f"evenrank:{feature}"
