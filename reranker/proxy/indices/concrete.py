"""The indices behind a configured name, and what in each of them changes how it is searched."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from opensearchpy import NotFoundError, OpenSearch

from indexer.connection import explained
from reranker.engine.schema import has_default_pipeline

LOOKUP_SECONDS = 5
_WANTED = (
    "*.aliases",
    "*.settings.index.uuid",
    "*.settings.index.search.default_pipeline",
    "*.settings.index.number_of_search*replicas",
    "*.settings.index.store.type",
    "*.settings.index.warm",
    "*.mappings.**.inference_id",
    "*.mappings.**.task_type",
)


@dataclass(frozen=True)
class Concrete:
    uuid: str | None  # serverless clusters give none
    has_pipeline: bool  # a default search pipeline, which may drop, add or change hits
    # Search replicas and snapshots: the engine sends a search there only if it has no `preference`.
    chooses_copies: bool
    # Elasticsearch's `semantic_text` fields, and whether each is searched by nearest neighbours.
    semantic_fields: Mapping[str, bool]


def resolve(client: OpenSearch, name: str) -> tuple[dict[str, Concrete], set[str]]:
    """The concrete indices behind `name`, and every name by which they go."""
    found = {}
    with explained(client, f"look up {name!r}"), suppress(NotFoundError):
        params = {"filter_path": ",".join(_WANTED), "request_timeout": LOOKUP_SECONDS}
        found = client.indices.get(index=name, params=params)
    indices, names = {}, {name}
    for index, description in found.items():
        settings = description.get("settings", {}).get("index", {})
        indices[index] = Concrete(
            settings.get("uuid"),
            has_default_pipeline(description),
            _chooses_copies(settings),
            dict(_semantic_fields(description.get("mappings", {}))),
        )
        names |= {index, *description.get("aliases", ())}
    return indices, names


def _chooses_copies(settings: dict[str, Any]) -> bool:
    replicas = [count for name, count in settings.items() if name.startswith("number_of_search")]
    is_snapshot = settings.get("store", {}).get("type") == "remote_snapshot"
    return any(map(int, replicas)) or is_snapshot or settings.get("warm") == "true"


def _semantic_fields(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, bool]]:
    for name, field in (mapping.get("properties", {}) | mapping.get("fields", {})).items():
        if "inference_id" in field:
            # The mapping names the kind of model only once a document has been indexed.
            task = field.get("model_settings", {}).get("task_type")
            yield prefix + name, task != "sparse_embedding"
        yield from _semantic_fields(field, f"{prefix}{name}.")
