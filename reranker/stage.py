"""The `Reranker` that users import. Where PyTerrier is installed, it is also a stage for its `>>`.

The proxy and the commands take the one in `pipeline`, since PyTerrier is slow to import.
"""

from reranker import pipeline

try:
    from pyterrier import Transformer
except ImportError:
    Transformer = object


class Reranker(pipeline.Reranker, Transformer):  # type: ignore[misc]
    __doc__ = pipeline.Reranker.__doc__
