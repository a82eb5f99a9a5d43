"""Fair exposure for search results. Names load on first use, so that commands start quickly."""

from importlib import import_module
from typing import Any

_HOMES = {
    "Candidates": "reranker.core.candidates",
    "EvenrankError": "indexer.errors",
    "ExposureLedger": "reranker.ledger",
    "FairExposure": "reranker.fairness",
    "FairStar": "reranker.fairness",
    "RankingDistribution": "reranker.core.distribution",
    "Reranker": "reranker.stage",
    "Retriever": "reranker.engine.retrieval",
    "load_model": "reranker.models",
    "read_table": "reranker.tables",
    "write_table": "reranker.tables",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reranker' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]
