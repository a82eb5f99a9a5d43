"""Load documents with group attributes into OpenSearch or Elasticsearch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from indexer.loading.run import index_documents, index_files

__all__ = ["index_documents", "index_files"]


def __getattr__(name: str) -> Any:
    # Loaded on first use: every command imports this package, and few need the engine's client.
    if name not in __all__:
        raise AttributeError(f"module 'indexer' has no attribute {name!r}")
    return getattr(import_module("indexer.loading.run"), name)
