"""Ask the cluster how an index's fields can be read."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from opensearchpy import (
    AuthorizationException,
    NotFoundError,
    OpenSearch,
    RequestError,
    TransportError,
)

from indexer.connection import explained
from indexer.errors import EvenrankError, did_you_mean

NUMBER_TYPES = frozenset(
    {"long", "integer", "short", "byte", "unsigned_long"}
    | {"double", "float", "half_float", "scaled_float", "rank_feature"}
)
DATE_TYPES = frozenset({"date", "date_nanos"})
CATEGORY_TYPES = frozenset({"keyword", "constant_keyword"})
CONTAINER_TYPES = frozenset({"object", "nested", "flat_object", "flattened"})


@dataclass(frozen=True)
class Location:
    """Where a field's values are read: doc values where they exist, since those are cheap."""

    path: str
    in_source: bool = False
    is_date: bool = False

    @property
    def doc_value(self) -> str | dict[str, str]:
        """Its entry in a search's `docvalue_fields`."""
        return {"field": self.path, "format": "epoch_millis"} if self.is_date else self.path


@dataclass(frozen=True)
class Schema:
    """An index's fields. With none, the mapping could not be read and doc values are assumed."""

    index: str
    fields: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # as in _field_caps
    id_field: str | None = None  # a copy of `_id` with doc values, written by the indexer
    absent_from: Mapping[str, list[str]] = field(default_factory=dict)  # some of an alias's indices
    has_pipeline: bool = False  # or may have: a default one can drop, add or change hits

    @property
    def names(self) -> list[str]:
        """The documents' own fields, in order, without the engine's such as `_id`."""
        return sorted(name for name in self.fields if not name.startswith("_"))

    @property
    def no_pipeline(self) -> dict[str, str]:
        """The parameters of a search that has to see the documents as they are."""
        return {"search_pipeline": "_none"} if self.has_pipeline else {}

    def search(self, client: OpenSearch, body: Mapping[str, Any], **params: str) -> dict[str, Any]:
        """Search this index, past any default pipeline."""
        return dict(client.search(index=self.index, body=body, params=params | self.no_pipeline))

    def types(self, name: str) -> set[str]:
        return set(self.fields.get(name, ()))

    def has_doc_values(self, name: str) -> bool:
        kinds = self.fields.get(name, {})
        return (
            bool(kinds)
            and "text" not in kinds  # its fielddata holds words, not values
            and all(kind["aggregatable"] for kind in kinds.values())
            and not self.is_nested(name)
        )

    def is_date(self, name: str) -> bool:
        return bool(self.types(name) & DATE_TYPES)

    def is_category(self, location: Location) -> bool:
        kinds = self.types(location.path)
        return bool(kinds) and kinds <= CATEGORY_TYPES

    def is_nested(self, name: str) -> bool:
        return any("nested" in self.types(parent) for parent in _parents(name))

    def is_subfield(self, name: str) -> bool:
        """Whether it indexes another field's value a second way, like `title.keyword`."""
        return bool(self.types(name.rpartition(".")[0]) - CONTAINER_TYPES)

    def locate(self, name: str, role: str) -> Location:
        """Find a field, or say why it cannot serve as `role`, such as "the group"."""
        if not self.fields:
            return Location(name)
        if any(self.types(parent) & {"flat_object", "flattened"} for parent in _parents(name)):
            return Location(name, in_source=True)
        self.require(name, role)
        if "derived" in self.types(name):  # it claims to have doc values, and returns none
            raise EvenrankError(
                f"In index {self.index!r}, {name!r} ({role}) is computed by a script at each "
                "search, and cannot be read with the hits. Index it as a field of its own, or "
                "see `derived` and `groups_from` in the settings."
            )
        if self.types(name) & CONTAINER_TYPES:
            inside = [other for other in self.fields if other.startswith(f"{name}.")]
            raise EvenrankError(
                f"In index {self.index!r}, {name!r} ({role}) is an object. "
                f"Name a field inside it: {', '.join(inside)}."
            )
        for path in (name, f"{name}.keyword"):
            is_everywhere = self.absent_from.get(path) == self.absent_from.get(name)
            if is_everywhere and self.has_doc_values(path):
                return Location(path, is_date=self.types(path) <= DATE_TYPES)
        return Location(name.rpartition(".")[0] if self.is_subfield(name) else name, in_source=True)

    def locate_number(self, name: str, role: str) -> Location:
        """As `locate`, for a field that has to be a number, a date or a boolean."""
        location = self.locate(name, role)
        if self.is_date(name) and location.in_source:
            raise EvenrankError(
                f"In index {self.index!r}, the date {name!r} ({role}) has no doc values. "
                "Map it with them, outside any nested field."
            )
        if self.types(name) - NUMBER_TYPES - {"boolean"} and not location.is_date:
            raise EvenrankError(
                f"In index {self.index!r}, {name!r} ({role}) is mapped as "
                f"{' and '.join(sorted(self.types(name)))}. Name a number, a date or a boolean."
            )
        return location

    def require(self, name: str, role: str) -> None:
        if self.fields and name not in self.fields:
            known = self.names
            raise EvenrankError(
                f"Index {self.index!r} has no field {name!r} ({role}).{did_you_mean(name, known)} "
                f"Fields: {', '.join(known[:40])}{', ...' if len(known) > 40 else '.'}"
            )


def read_schema(client: OpenSearch, index: str) -> Schema:
    """The fields of an index, an alias or a pattern. Only privileges on `index` are needed."""
    with explained(client, f"read the mapping of {index!r}"):
        try:
            found = list(client.indices.get_mapping(index=index).values())
        except NotFoundError:
            found = []
        if not found:
            names = {}
            with suppress(TransportError):  # not everyone may list the indices
                names = client.indices.get_alias()
            known = [*names, *(alias for entry in names.values() for alias in entry["aliases"])]
            raise EvenrankError(
                f"The cluster has no index {index!r}.{did_you_mean(index, known)} "
                "Load one with `evenrank index`."
            )
        fields = client.field_caps(index=index, fields="*", include_unmapped=True)["fields"]
        has_pipeline = _may_have_pipeline(client, index)
    absent_from = {
        name: sorted(kinds.pop("unmapped")["indices"])
        for name, kinds in fields.items()
        if "unmapped" in kinds
    }
    keys = {one["mappings"].get("_meta", {}).get("evenrank", {}).get("key") for one in found}
    id_field = keys.pop() if len(keys) == 1 else None
    return Schema(index, fields, id_field, absent_from, has_pipeline)


def _may_have_pipeline(client: OpenSearch, index: str) -> bool:
    with suppress(AuthorizationException, NotFoundError):
        # Unlike `_settings`, this needs no privilege to monitor the index.
        found = client.indices.get(index=index, filter_path="*.settings.index.search")
        return any(map(has_default_pipeline, found.values()))
    # A narrow role may not ask, so there may be one wherever the engine knows of pipelines.
    with suppress(RequestError):
        client.search(index=index, params={"size": "0", "search_pipeline": "_none"})
        return True
    return False


def has_default_pipeline(description: Mapping[str, Any]) -> bool:
    """Whether an index, as `GET /index` describes it, sends its searches through a pipeline."""
    search = description.get("settings", {}).get("index", {}).get("search", {})
    return bool(search.get("default_pipeline", "_none") != "_none")


def engine_version(client: OpenSearch) -> str | None:
    """Such as "opensearch 3.5.0". None where `GET /` is absent or needs a further privilege."""
    with explained(client, "read the engine's version"):
        try:
            version = client.info()["version"]
        except TransportError as error:
            if error.status_code not in (400, 403, 404, 405):
                raise
            return None
    return f"{version.get('distribution', 'elasticsearch')} {version['number'].split('-')[0]}"


def _parents(name: str) -> Iterable[str]:
    return (name[:position] for position, letter in enumerate(name) if letter == ".")
