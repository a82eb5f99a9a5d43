"""One search as the caller sent it, with what was meant for us taken out."""

import json
import uuid
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

import msgspec
from multidict import CIMultiDict

from indexer.errors import did_you_mean
from reranker.config import MAX_WINDOW
from reranker.proxy.protocol.clauses import LONGEST_TEXT, asked_text, words_of
from reranker.proxy.protocol.outcomes import Refused
from reranker.proxy.protocol.wire import as_float, whole_number, without

# What chooses the hits, in the body and in the URL.
_SELECTING_KEYS = frozenset(
    {"query", "post_filter", "knn", "retriever", "rank", "min_score", "rescore", "indices_boost"}
    | {"runtime_mappings", "derived", "search_pipeline"}
)
_SELECTING_PARAMS = frozenset({"q", "df", "default_operator", "routing", "search_pipeline"})
_STANDARD_KEYS = frozenset(
    {"query", "filter", "sort", "search_after", "terminate_after", "min_score", "collapse", "_name"}
)
_NOT_BESIDE_A_RETRIEVER = (_STANDARD_KEYS - {"collapse"}) | {"knn", "rank", "rescore", "q"}
_OURS = ("evenrank", "ubi")
# A response's `ext.evenrank` may be sent back whole.
_ONLY_IN_RESPONSES = ("status", "reason", "model", "window")
ShortText = Annotated[str, msgspec.Meta(max_length=100)]  # the UBI schema's bound
Pins = Annotated[tuple[str | int, ...], msgspec.Meta(max_length=MAX_WINDOW)]


class Options(msgspec.Struct):
    """`ext.evenrank` in a request."""

    query: str | None = None
    draw: str | int | None = None
    explain: Any = False
    policy: str | None = None
    pin: Pins = ()


class Ubi(msgspec.Struct):
    """`ext.ubi` in a request."""

    query_id: ShortText | None = None
    user_query: str | None = None
    client_id: ShortText | None = None
    application: ShortText | None = None
    object_id_field: ShortText | None = None
    query_attributes: dict[str, Any] | None = None


@dataclass(frozen=True)
class Visit:
    target: str
    params: dict[str, str]
    body: dict[str, Any]
    headers: CIMultiDict[str]  # for the engine
    key: str | None = None  # `X-Evenrank-Key`
    policy: str | None = None  # the one that the application asked for
    options: Options = field(default_factory=Options)
    ubi: Ubi = field(default_factory=Ubi)
    query_id: str | None = None  # set if the caller or the log wants one
    has_extensions: bool = False
    brings_candidates: bool = False  # a call to the rerank endpoint

    @property
    def path(self) -> str:
        return f"/{self.target}/_search" if self.target else "/_search"

    @cached_property
    def plain_body(self) -> dict[str, Any]:
        """The body, with Elasticsearch's `standard` retriever spelled as the search that it is."""
        retriever = self.body.get("retriever")
        standard = retriever.get("standard") if isinstance(retriever, dict) else None
        if not (isinstance(standard, dict) and standard.keys() <= _STANDARD_KEYS):
            return self.body
        if _NOT_BESIDE_A_RETRIEVER & (self.body.keys() | self.params.keys()):
            return self.body  # for the engine to refuse
        body = self.body | standard
        if body.get("filter"):
            must = {"must": body["query"]} if "query" in body else {}
            body["query"] = {"bool": {**must, "filter": body["filter"]}}
        return without(body, ("retriever", "filter", "_name"))

    @cached_property
    def selection(self) -> dict[str, Any]:
        """What chooses the hits: the same for every page and display of one search."""
        body = self.plain_body
        chosen = {name: body[name] for name in _SELECTING_KEYS & body.keys()}
        chosen |= {name: self.params[name] for name in _SELECTING_PARAMS & self.params.keys()}
        if isinstance(body.get("collapse"), dict):
            chosen["collapse"] = body["collapse"].get("field")
        return chosen

    @cached_property
    def text(self) -> str:
        """What stands for `{{query}}`."""
        for text in (self.options.query, self.ubi.user_query):
            if text is not None:
                return text[:LONGEST_TEXT]
        if "q" in self.params:
            return words_of(self.params["q"])
        clauses = {key: self.body.get(key) for key in ("query", "knn", "retriever")}
        return asked_text(clauses)[:LONGEST_TEXT]

    @property
    def id_field(self) -> str | None:
        """The field by which the application's events name documents, if it is not `_id`."""
        return None if self.ubi.object_id_field == "_id" else self.ubi.object_id_field

    def count(self, name: str, default: int) -> int | None:
        """A number such as `size`, where the URL overrides the body. None if either is bad."""
        in_body = whole_number(self.plain_body[name]) if name in self.plain_body else default
        if name in self.params and in_body is not None:
            return whole_number(self.params[name])
        return in_body

    def with_extensions_read(self, logged: bool) -> "Visit":
        """With `ext.evenrank` and `ext.ubi` out of the body: the engine would reject them."""
        ext = self.body.get("ext")
        if not isinstance(ext, dict) or ext.keys().isdisjoint(_OURS):
            return replace(self, query_id=query_id_for(self.ubi)) if logged else self
        _check_options(ext.get("evenrank"))
        options, ubi = _convert(ext, "evenrank", Options), _convert(ext, "ubi", Ubi)
        body = without(self.body, ("ext",))
        if theirs := without(ext, _OURS):
            body["ext"] = theirs
        return replace(
            self,
            body=body,
            policy=options.policy or self.policy,
            options=options,
            ubi=ubi,
            query_id=query_id_for(ubi) if logged or "ubi" in ext else None,
            has_extensions=True,
        )


def query_id_for(ubi: Ubi) -> str:
    return ubi.query_id or str(uuid.uuid4())


def _check_options(options: object) -> None:
    known = Options.__struct_fields__
    for key in options if isinstance(options, dict) else ():
        if key not in known and key not in _ONLY_IN_RESPONSES:
            name = key[:100].encode(errors="replace").decode()
            raise Refused(
                400,
                "bad_request",
                f"ext.evenrank has the unknown key {name!r}.{did_you_mean(name, known)} "
                f"Keys: {', '.join(known)}.",
            )


def _convert(ext: dict[str, Any], name: str, kind: type) -> Any:
    """By way of JSON, so that the log gets nothing that it cannot write and read back."""
    text = json.dumps(ext.get(name) or {}, ensure_ascii=False, default=as_float)
    try:
        return msgspec.json.decode(text.encode(errors="replace"), type=kind)
    except msgspec.DecodeError as error:
        raise Refused(400, "bad_request", f"In ext.{name}: {error}") from error
