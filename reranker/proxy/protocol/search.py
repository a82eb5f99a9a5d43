"""A search in one normal form, or the reason why it has no fair order."""

import re
from dataclasses import dataclass
from typing import Any

from reranker.proxy.protocol.outcomes import Skipped
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.protocol.wire import is_on, whole_number

# Cursors follow the engine's order, and the others change what the top hits are.
_NO_FAIR_ORDER = ("scroll", "search_after", "pit", "slice", "search_pipeline", "retriever", "rank")
_OURS_TO_APPLY = ("from", "size", "filter_path", "pretty")
_Q_OPTIONS = {
    "df": "default_field",
    "analyzer": "analyzer",
    "analyze_wildcard": "analyze_wildcard",
    "default_operator": "default_operator",
    "lenient": "lenient",
}
_BY_SCORE: tuple[list[Any], ...] = (
    [],
    ["_score"],
    [{"_score": "desc"}],
    [{"_score": {"order": "desc"}}],
    [{"_score": {}}],
)
# What each hit shows, as opposed to which hits there are.
DISPLAY = frozenset(
    {"_source", "_source_includes", "_source_excludes", "stored_fields", "docvalue_fields"}
    | {"fields", "script_fields", "highlight", "explain", "version", "seq_no_primary_term"}
    | {"include_named_queries_score"}
)
# What describes all the hits.
SUMMARIES = frozenset(
    {"aggs", "aggregations", "profile", "suggest"}
    | {"suggest_field", "suggest_text", "suggest_mode", "suggest_size"}
)
_REVEALING = re.compile(rb'"(_name|inner_hits|percolate|wrapper)":')


@dataclass(slots=True)
class Search:
    visit: Visit
    params: dict[str, str]  # less paging, `q`, and how the response is laid out
    body: dict[str, Any]  # less paging
    start: int
    size: int
    # The keys that make a hit show something of the query. A false alarm only costs time.
    reveals: frozenset[bytes]

    def asks_for(self, flag: str) -> bool:
        return is_on(self.params.get(flag, self.body.get(flag)))

    @property
    def collapse_field(self) -> str | None:
        return self.body["collapse"]["field"] if "collapse" in self.body else None


def normalise(visit: Visit, window: int) -> Search:
    params = {name: value for name, value in visit.params.items() if name not in _OURS_TO_APPLY}
    body = {name: value for name, value in visit.body.items() if name not in ("from", "size")}
    for name in _NO_FAIR_ORDER:
        if name in params or name in body:
            raise Skipped(name)
    if visit.count("terminate_after", 0) != 0:
        raise Skipped("terminate_after")
    if (
        _listed(body.get("sort", [])) not in _BY_SCORE
        or params.get("sort", "_score")
        not in (
            "_score",
            "_score:desc",
        )
        or ("sort" in params and "sort" in body)
    ):
        raise Skipped("sort")
    for rescore in _listed(body.get("rescore", [])):
        # A wider request would move hits in or out of a narrower rescore.
        if (
            not isinstance(rescore, dict)
            or (whole_number(rescore.get("window_size")) or 0) < window
        ):
            raise Skipped("rescore_window")
    if "q" in params:
        options = {
            ours: params.pop(theirs) for theirs, ours in _Q_OPTIONS.items() if theirs in params
        }
        body["query"] = {"query_string": {"query": params.pop("q"), **options}}
    query, collapse = body.get("query", {}), body.get("collapse", {"field": None})
    if not (isinstance(query, dict) and isinstance(collapse, dict) and "field" in collapse):
        raise Skipped("unreadable_body")
    if "hybrid" in query:
        raise Skipped("hybrid")
    start, size = visit.count("from", 0), visit.count("size", 10)
    if start is None or size is None:
        raise Skipped("unreadable_body")
    if not size:
        raise Skipped("size_zero")
    reveals = frozenset(_REVEALING.findall(visit.selection))
    return Search(visit, params, body, start, size, reveals)


def both(first: Any, second: Any) -> Any:
    """A filter for hits that pass `second`, and `first` if there is one."""
    return {"bool": {"filter": [first, second]}} if first else second


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
