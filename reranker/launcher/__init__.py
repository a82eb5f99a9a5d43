"""Run a real OpenSearch on this machine, in Docker or straight from a download."""

from reranker.launcher.temporary import TemporaryEngine, temporary_engine

__all__ = ["TemporaryEngine", "temporary_engine"]
