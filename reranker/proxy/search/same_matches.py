"""Ask for more hits without changing which documents match, or their order.

Vector searches take some of their options from `size`. Each is written out where that is possible,
and otherwise the search is not widened past the size at which it would change.
"""

from functools import partial
from typing import Any

from reranker.proxy.indices.inspection import Layout
from reranker.proxy.protocol.clauses import clauses_in, rewritten, semantic_fields_in
from reranker.proxy.protocol.search import Search, listed
from reranker.proxy.protocol.wire import whole_number

MIN_SEMANTIC_NEIGHBOURS = 10
MAX_CANDIDATES = 10_000
# A compound retriever is not among these: it gives its parts a size of its own.
_SIZED_BY_THE_SEARCH = ("query", "post_filter", "sub_searches", "rescore")


def with_sizes_stated(search: Search, layout: Layout) -> dict[str, Any]:
    """The search's body, with the options that default to `size` written out."""
    body, size = dict(search.body), search.size
    for key in body.keys() & _SIZED_BY_THE_SEARCH:
        body[key] = rewritten(body[key], partial(_with_defaults, _knn_defaults(size, layout)))
    if "knn" in body:
        sections = [{"k": size} | s if isinstance(s, dict) else s for s in listed(body["knn"])]
        body["knn"] = sections if isinstance(body["knn"], list) else sections[0]
    hybrid = body.get("query", {}).get("hybrid")
    if isinstance(hybrid, dict):
        body["query"] = {"hybrid": {"pagination_depth": size, **hybrid}}
    ext = body.get("ext")
    if isinstance(ext, dict) and isinstance(ext.get("mmr"), dict):
        body["ext"] = ext | {"mmr": {"candidates": 3 * size} | ext["mmr"]}
    return body


def widest_unchanged(search: Search, layout: Layout) -> int | None:
    """The largest `size` that finds the same matches, if no option can hold them steady."""
    parts = {key: search.body.get(key) for key in _SIZED_BY_THE_SEARCH}
    if not _knn_defaults(search.size, layout) and any(map(_lacks_k, clauses_in(parts))):
        return search.size
    if any(semantic_fields_in(parts, layout.semantic_fields).values()):
        return max(search.size, MIN_SEMANTIC_NEIGHBOURS)
    return None


def _knn_defaults(size: int, layout: Layout) -> dict[str, int]:
    """What Elasticsearch's `knn` query takes from `size`. Empty if its version is not known."""
    name, _, number = (layout.engine or "").partition(" ")
    version = tuple(map(int, number.split("."))) if name == "elasticsearch" else ()
    if version >= (8, 18):
        return {"k": size}
    if version >= (8, 12):  # the serverless service calls itself 8.11
        return {"num_candidates": min((3 * size + 1) // 2, MAX_CANDIDATES)}
    return {}


def _lacks_k(entry: tuple[str, Any]) -> bool:
    """OpenSearch's `knn` query is keyed by its field, and takes nothing from `size`."""
    kind, clause = entry
    is_knn = kind == "knn" and isinstance(clause, dict)
    return is_knn and isinstance(clause.get("field"), str) and "k" not in clause


def _with_defaults(defaults: dict[str, int], key: str, node: dict[str, Any]) -> dict[str, Any]:
    if not _lacks_k((key, node)):
        return node
    stated = defaults | node
    if "k" in stated:
        stated["k"] = min(stated["k"], whole_number(node.get("num_candidates")) or stated["k"])
    return stated
