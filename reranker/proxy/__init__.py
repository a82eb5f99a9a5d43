"""The reverse proxy that reranks searches."""

from reranker.proxy.process.server import running

__all__ = ["running"]
