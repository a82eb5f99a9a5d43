"""The reverse proxy that reranks searches."""

from reranker.proxy.server import running

__all__ = ["running"]
