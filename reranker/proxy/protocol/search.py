"""A search in one normal form, or the reason why it has no fair order.

Each list here names what we know. Whatever is on none of them takes the safe way: the caller's own
request, with nothing of ours in it.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from reranker.proxy.protocol.clauses import is_plain
from reranker.proxy.protocol.outcomes import Skipped
from reranker.proxy.protocol.sorts import Sort, SortKey, relevance_order, sort_keys
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.protocol.wire import is_on, whole_number, without, write_object

DEFAULT_RESCORE_WINDOW = DEFAULT_RANK_WINDOW = 10
# What each hit shows, as opposed to which hits there are.
DISPLAY = frozenset(
    {"_source", "_source_includes", "_source_excludes", "_source_exclude_vectors", "stored_fields"}
    | {"docvalue_fields", "fields", "script_fields", "highlight", "explain", "version"}
    | {"seq_no_primary_term", "include_named_queries_score"}
)
# What describes all the hits.
SUMMARIES = frozenset(
    {"aggs", "aggregations", "profile", "suggest"}
    | {"suggest_field", "suggest_text", "suggest_mode", "suggest_size"}
)
_PLAIN_KEYS = (
    DISPLAY
    | SUMMARIES
    | {"query", "post_filter", "sort", "collapse", "rescore", "min_score", "indices_boost", "pit"}
    | {"track_total_hits", "track_scores", "timeout", "stats", "terminate_after"}
    | {"routing", "preference", "search_type", "typed_keys", "rest_total_hits_as_int"}
    | {"request_cache", "allow_partial_search_results", "cancel_after_time_interval"}
    | {"ignore_unavailable", "allow_no_indices", "expand_wildcards", "ignore_throttled"}
    | {"batched_reduce_size", "max_concurrent_shard_requests", "pre_filter_shard_size"}
    | {"ccs_minimize_roundtrips", "error_trace", "human", "search_pipeline"}
)
_DEFINE_FIELDS = ("derived", "runtime_mappings")  # which could stand in for one that we read
_SHOW_NOTHING = _PLAIN_KEYS | {"knn", *_DEFINE_FIELDS}
# These hold numbers and values that the caller named, and never a hit.
_PLAIN_AGGREGATIONS = frozenset(
    {"terms", "multi_terms", "rare_terms", "significant_terms", "composite", "missing"}
    | {"range", "date_range", "ip_range", "histogram", "date_histogram", "auto_date_histogram"}
    | {"filter", "filters", "global", "nested", "reverse_nested", "sampler"}
    | {"min", "max", "avg", "sum", "stats", "extended_stats", "value_count", "cardinality"}
    | {"percentiles", "percentile_ranks", "bucket_sort", "bucket_selector", "bucket_script"}
    | {"geo_distance", "geo_bounds", "geo_centroid", "geohash_grid", "geotile_grid", "meta"}
)
_PLAIN_SUGGESTERS = frozenset({"text", "term", "phrase"})
_Q_OPTIONS = {
    "df": "default_field",
    "analyzer": "analyzer",
    "analyze_wildcard": "analyze_wildcard",
    "default_operator": "default_operator",
    "lenient": "lenient",
}
_REVEALING = re.compile(rb'"(_name|inner_hits)":')


@dataclass(slots=True)
class Search:
    visit: Visit
    params: dict[str, str]  # less paging, `q`, `sort`, and how the response is laid out
    body: dict[str, Any]  # less paging, and sorted forwards
    start: int
    size: int
    cursor: list[Any] | None  # `search_after`
    sort: Sort | None  # None if the visitor chose the order
    sort_as_sent: list[SortKey]
    # The keys that make a hit show something of the query. A false alarm only costs time.
    reveals: frozenset[bytes]

    def paging(self, cursor: list[Any] | None) -> dict[str, Any]:
        """The keys that ask for this page of the engine's list. `cursor` replaces the caller's."""
        where = {"search_after": cursor} if cursor else {"from": self.start}
        order = {"sort": self.sort_as_sent} if self.sort_as_sent else {}
        return {**order, **where, "size": self.size}

    @property
    def has_aggregations(self) -> bool:
        return bool(self.body.get("aggs") or self.body.get("aggregations"))

    @property
    def collapse_field(self) -> str | None:
        return self.body["collapse"]["field"] if "collapse" in self.body else None

    def asks_for(self, flag: str) -> bool:
        return is_on(self.params.get(flag, self.body.get(flag)))

    def pipeline(self) -> object:
        """The search pipeline that it names or defines, if it does."""
        return self.params.get("search_pipeline", self.body.get("search_pipeline"))

    def narrow_rescore(self) -> int | None:
        """The `window_size` of a rescore that may lower scores, if there is one.

        In a longer list, the hits that it lowers would sink below those that it never reached.
        """
        sizes = [
            whole_number(rescore.get("window_size")) or DEFAULT_RESCORE_WINDOW
            for rescore in listed(self.body.get("rescore", []))
            if isinstance(rescore, dict) and _may_lower(rescore.get("query"))
        ]
        return min(sizes, default=None)

    def can_be_split(self) -> bool:
        """Whether a window with nothing to display, and then the page, give the same hits."""
        body = self.body
        if not (body.keys() <= _PLAIN_KEYS and self.params.keys() <= _PLAIN_KEYS):
            return False
        if "rescore" in body:
            # The page is fetched without it, so its hits must show nothing of it.
            if self.reveals or self.asks_for("explain"):
                return False
            if not all(map(_is_plain_rescore, listed(body["rescore"]))):
                return False
        return is_plain(body.get("query")) and is_plain(body.get("post_filter"))

    def can_leave_out_display(self, our_fields: Collection[str]) -> bool:
        """Whether, but for its clauses, we know that nothing in it changes what a hit shows."""
        if not (self.body.keys() <= _SHOW_NOTHING and self.params.keys() <= _PLAIN_KEYS):
            return False
        defined = [self.body.get(key, {}) for key in _DEFINE_FIELDS]
        ours = {field.partition(".")[0] for field in our_fields}
        return self.has_plain_summaries() and all(
            isinstance(fields, dict) and ours.isdisjoint(name.partition(".")[0] for name in fields)
            for fields in defined
        )

    def has_plain_summaries(self) -> bool:
        """Whether what describes all the hits can ride on the window, and show nothing of ours."""
        suggest = self.body.get("suggest", {})
        return (
            not self.asks_for("profile")
            and _are_plain_aggregations(self.body)
            and isinstance(suggest, dict)
            and all(
                isinstance(suggester, str) or _keys_within(suggester, _PLAIN_SUGGESTERS)
                for suggester in suggest.values()
            )
        )


def normalise(visit: Visit, fair_sorts: Collection[str]) -> Search:
    """Read a search as the engine would. Raises `Skipped` if it is not one page of top hits."""
    sent = visit.plain_body
    params = without(visit.params, ("from", "size", "sort", "filter_path", "pretty"))
    body = without(sent, ("from", "size", "sort", "search_after"))
    for name in ("scroll", "slice"):
        if name in params or name in body:
            raise Skipped(name)
    if visit.count("terminate_after", 0) != 0:
        raise Skipped("terminate_after")
    if isinstance(body.get("ext"), dict) and "generative_qa_parameters" in body["ext"]:
        raise Skipped("generative")  # a language model answers from the hits that it is given
    if isinstance(body.get("retriever"), dict) and "standard" in body["retriever"]:
        raise Skipped("unreadable_body")
    if "q" in params:
        options = {
            ours: params.pop(theirs) for theirs, ours in _Q_OPTIONS.items() if theirs in params
        }
        body["query"] = {"query_string": {"query": params.pop("q"), **options}}
    if body.get("ext") == {}:
        del body["ext"]
    keys = sort_keys(sent.get("sort", []), visit.params.get("sort"))
    sort = relevance_order(keys, fair_sorts)
    if keys:
        body["sort"] = sort.keys if sort else keys

    query, collapse = body.get("query", {}), body.get("collapse", {"field": None})
    if not (isinstance(query, dict) and isinstance(collapse, dict) and "field" in collapse):
        raise Skipped("unreadable_body")
    start = visit.count("from", 0)
    size = visit.count("size", rank_window(body.get("retriever")) or 10)
    if start is None or size is None:
        raise Skipped("unreadable_body")
    if not size or _only_suggests(params, body):
        raise Skipped("size_zero")
    cursor = sent.get("search_after")
    is_usable = isinstance(cursor, list) and cursor and not start and "collapse" not in body
    if "search_after" in sent and not is_usable:
        raise Skipped("search_after")
    reveals = frozenset(_REVEALING.findall(write_object(visit.selection)))
    return Search(visit, params, body, start, size, cursor, sort, keys, reveals)


def rank_window(fusion: object) -> int | None:
    """The most hits that a compound retriever, or `rank`, gives. More would change their order."""
    for kind, options in fusion.items() if isinstance(fusion, dict) else ():
        if kind != "knn" and isinstance(options, dict):
            steps = [s for s in listed(options.get("rescore", options)) if isinstance(s, dict)]
            sizes = [step.get("rank_window_size", step.get("window_size")) for step in steps]
            return min((whole_number(size) or DEFAULT_RANK_WINDOW for size in sizes), default=None)
    return None


def both(first: Any, second: Any) -> Any:
    """A filter for hits that pass `second`, and `first` if there is one."""
    return {"bool": {"filter": [first, second]}} if first else second


def _only_suggests(params: dict[str, str], body: dict[str, Any]) -> bool:
    """The engine then looks for no hits."""
    looks = body.keys() & {"query", "knn", "retriever", "aggs", "aggregations"}
    return ("suggest" in body or "suggest_field" in params) and not looks


def _is_plain_rescore(rescore: Any) -> bool:
    return (
        _keys_within(rescore, frozenset({"window_size", "query"}))
        and isinstance(rescore.get("query"), dict)
        and is_plain(rescore["query"].get("rescore_query"))
    )


def _may_lower(rescorer: Any) -> bool:
    if not isinstance(rescorer, dict):
        return True
    is_subtracted = write_object(rescorer.get("rescore_query_weight")).strip(b'"').startswith(b"-")
    return is_subtracted or rescorer.get("score_mode", "total") not in ("total", "max")


def _are_plain_aggregations(holder: dict[str, Any]) -> bool:
    for key in holder.keys() & {"aggs", "aggregations"}:
        if not isinstance(holder[key], dict):
            return False
        for aggregation in holder[key].values():
            if not _keys_within(aggregation, _PLAIN_AGGREGATIONS | {"aggs", "aggregations"}):
                return False
            if not _are_plain_aggregations(aggregation):
                return False
    return True


def _keys_within(node: object, known: frozenset[str]) -> bool:
    return isinstance(node, dict) and node.keys() <= known


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
