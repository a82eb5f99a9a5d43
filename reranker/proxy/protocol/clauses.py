"""What a query's clauses say: the visitor's words, and whether we know every clause."""

import re
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import msgspec

from reranker.features import CLAUSES_WITH_FIELD_LIST, MATCH_CLAUSES
from reranker.proxy.protocol.wire import fits

LONGEST_TEXT = 10_000  # characters of a query that features and the log get

# Clauses that hold other clauses, and the keys under which they hold them.
_COMPOUNDS = {
    "bool": ("must", "should", "filter", "must_not"),
    "boosting": ("positive", "negative"),
    "constant_score": ("filter",),
    "dis_max": ("queries",),
    "function_score": ("query",),
    "has_child": ("query",),
    "has_parent": ("query",),
    "nested": ("query",),
    "pinned": ("organic",),
    "script_score": ("query",),
}
_FULL_TEXT = frozenset({*MATCH_CLAUSES, *CLAUSES_WITH_FIELD_LIST})
_PLAIN_LEAVES = (
    _FULL_TEXT
    | {"match_all", "match_none", "term", "terms", "terms_set", "ids", "range", "exists"}
    | {"prefix", "wildcard", "regexp", "fuzzy", "intervals", "more_like_this", "script"}
    | {"rank_feature", "distance_feature", "parent_id"}
    | {"geo_distance", "geo_bounding_box", "geo_polygon", "geo_shape"}
    | {"span_term", "span_near", "span_or", "span_first", "span_not", "span_multi"}
)
_KNN_OPTIONS = frozenset(
    {"k", "filter", "boost", "_name"}
    | {"vector", "max_distance", "min_score", "method_parameters", "rescore"}  # OpenSearch's
    | {"field", "query_vector", "num_candidates", "similarity"}  # Elasticsearch's
)
_HAVE_A_QUERY = _FULL_TEXT | {"semantic", "sparse_vector", "rrf", "linear"}
_TEXT_FOR_A_MODEL = ("query_text", "model_text", "inference_text")
_NOT_WHAT_WAS_ASKED = ("must_not", "negative", "functions", "inner_hits")

_QUERY_STRING = re.compile(
    r"""
      (?P<sign>     (?<![^\s(]) [-!] | \bNOT\b )
    | (?P<bracket>  [()] )
    | (?P<ignored>  (?:AND|OR)(?![^\s("]) | && | \|\| | [~^][\d.]* )
    | (?P<pattern>  [\[{] [^\]}]* | / [^/]* /? | [<>] [^\s()]* | _exists_: [^\s()]* )
    | " (?P<phrase> (?:\\.|[^"\\])* ) "?
    | (?P<word>     (?:\\.|[^\s"():~^\\\]}+]) (?:\\.|[^\s"():~^\\\]}])* ) (?P<colon> :)?
    """,
    re.VERBOSE,
)
_SIMPLE_QUERY_STRING = re.compile(
    r"""
      (?P<sign>     (?<![^\s(+|]) - )
    | (?P<bracket>  [()] )
    | (?P<ignored>  ~\d* )
    | " (?P<phrase> (?:\\.|[^"\\])* ) "?
    | (?P<word>     (?:\\.|[^\s"()~+|\\])+ )
    """,
    re.VERBOSE,
)
_SYNTAXES = {"query_string": _QUERY_STRING, "simple_query_string": _SIMPLE_QUERY_STRING}


def is_plain(query: object) -> bool:
    """Whether we know every clause, and so that it runs no model and ignores `size`."""
    if isinstance(query, list):
        return all(map(is_plain, query))
    if not isinstance(query, dict):
        return query is None
    for kind, clause in query.items():
        if kind in _PLAIN_LEAVES or (kind == "knn" and _is_plain_knn(clause)):
            continue
        if kind not in _COMPOUNDS or not isinstance(clause, dict):
            return False
        children = [clause[key] for key in _COMPOUNDS[kind] if key in clause]
        if isinstance(clause.get("functions"), list):
            children += [f.get("filter") for f in clause["functions"] if isinstance(f, dict)]
        if not is_plain(children):
            return False
    return True


def _is_plain_knn(clause: Any) -> bool:
    """Whether it brings its own vector, and says how many neighbours it wants."""
    if isinstance(clause, dict) and len(clause) == 1:  # OpenSearch names the field first
        [clause] = clause.values()
    return (
        isinstance(clause, dict)
        and clause.keys() <= _KNN_OPTIONS
        and not clause.keys().isdisjoint(("k", "max_distance", "min_score"))
        and is_plain(clause.get("filter"))
    )


def clauses_in(node: object) -> Iterator[tuple[str, Any]]:
    """Every key and its value, at any depth."""
    if isinstance(node, dict):
        yield from node.items()
        node = list(node.values())
    elif not (isinstance(node, list) and node and isinstance(node[0], dict)):
        return  # a list of terms can be very long
    for child in node:
        yield from clauses_in(child)


def rewritten(node: Any, change: Callable[[str, dict[str, Any]], Any], key: str = "") -> Any:
    """A copy, with `change(key, object)` in place of each object at any depth."""
    if isinstance(node, list) and node and isinstance(node[0], dict):
        return [rewritten(child, change) for child in node]
    if not isinstance(node, dict):
        return node
    return change(key, {name: rewritten(child, change, name) for name, child in node.items()})


def semantic_fields_in(query: object, mapped: Mapping[str, bool]) -> dict[str, bool]:
    """The `semantic_text` fields that a query has a model search, and which of them are dense."""
    patterns: list[str] = []
    found = {}
    for kind, clause in clauses_in(query):
        if not isinstance(clause, dict):
            continue
        if kind == "semantic":
            found[str(clause.get("field"))] = mapped.get(str(clause.get("field")), True)
        elif kind == "match":
            patterns += clause
        elif kind == "multi_match" and isinstance(fields := clause.get("fields"), list | str):
            patterns += [fields] if isinstance(fields, str) else map(str, fields)
    for name, is_dense in mapped.items():
        if any(fits(name, pattern.partition("^")[0]) for pattern in patterns):
            found[name] = is_dense
    return found


def asked_text(clauses: object) -> str:
    """The words of the first clause that scores text, or else of the first that filters by it."""
    unread = LONGEST_TEXT  # for all the query strings together, since reading them is slow
    for _, kind, text in sorted(_texts(clauses, only_filters=False), key=itemgetter(0)):
        if kind not in _SYNTAXES:
            return text
        if words := words_of(text[:unread], kind):
            return words
        unread = max(0, unread - len(text))
    return ""


def words_of(text: str, kind: str = "query_string") -> str:
    """What is left of a query string without field names, operators and excluded terms."""
    words = []
    depth, excluded_from, is_negated = 0, None, False
    for token in _SYNTAXES[kind].finditer(text[:LONGEST_TEXT]):
        part = token.lastgroup
        if part == "sign":
            is_negated = True
        elif token[0] == "(":
            depth += 1
            if is_negated and excluded_from is None:
                excluded_from = depth
            is_negated = False
        elif token[0] == ")":
            if excluded_from == depth:
                excluded_from = None
            depth -= 1
        elif part in ("word", "phrase", "pattern"):
            if part != "pattern" and not is_negated and excluded_from is None:
                words.append(re.sub(r"\\(.)|[*?]", r"\1", token[part]))
            is_negated = False
    return " ".join(filter(None, words))


def _texts(node: object, only_filters: bool) -> Iterator[tuple[bool, str, str]]:
    """For each clause with text: whether it only filters, its kind, and the text."""
    if isinstance(node, list):
        if node and isinstance(node[0], dict | list):  # a list of terms can be very long
            for child in node:
                yield from _texts(child, only_filters)
    elif isinstance(node, dict):
        for kind, clause in node.items():
            if kind in _TEXT_FOR_A_MODEL and isinstance(clause, str):
                yield only_filters, kind, clause
            elif kind in _HAVE_A_QUERY and (text := _text_in(kind, clause)):
                yield only_filters, kind, text
            elif kind not in _NOT_WHAT_WAS_ASKED:
                yield from _texts(clause, only_filters or kind == "filter")


def _text_in(kind: str, clause: Any) -> str | None:
    if not isinstance(clause, dict):
        return None
    text = clause.get("query")
    if text is None and kind in MATCH_CLAUSES:  # which name their field first
        text = next(iter(clause.values()), None)
    if isinstance(text, dict):
        text = text.get("query")
    if isinstance(text, int | msgspec.Raw):
        return msgspec.json.encode(text).decode()
    return text if isinstance(text, str) else None
