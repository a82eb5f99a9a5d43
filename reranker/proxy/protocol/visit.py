"""One search as the caller sent it, with what was meant for us taken out."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Annotated, Any

import msgspec
from multidict import CIMultiDict

from reranker.features import CLAUSES_WITH_FIELD_LIST, MATCH_CLAUSES
from reranker.proxy.protocol.outcomes import Refused
from reranker.proxy.protocol.wire import as_float, whole_number, write_object

_FULL_TEXT = (*MATCH_CLAUSES, *CLAUSES_WITH_FIELD_LIST)
_NOT_WHAT_WAS_ASKED = ("must_not", "negative", "functions", "inner_hits")
_SELECTING = ("query", "post_filter", "knn", "min_score", "rescore", "indices_boost", "collapse")
ShortText = Annotated[str, msgspec.Meta(max_length=100)]  # the UBI schema's bound


class Options(msgspec.Struct, frozen=True):
    """`ext.evenrank` in a request. Other keys are ignored, so a response's can be sent back."""

    query: str | None = None
    draw: str | int | None = None
    explain: Any = False


class Ubi(msgspec.Struct, frozen=True):
    """`ext.ubi` in a request."""

    query_id: ShortText | None = None
    user_query: str | None = None
    client_id: ShortText | None = None
    application: ShortText | None = None
    object_id_field: ShortText | None = None
    query_attributes: dict[str, Any] | None = None


@dataclass(slots=True)
class Visit:
    target: str
    params: dict[str, str]
    body: dict[str, Any]
    headers: CIMultiDict[str]  # for the engine
    key: str | None = None  # who is searching
    options: Options = Options()  # noqa: RUF009 (frozen)
    ubi: Ubi = Ubi()  # noqa: RUF009 (frozen)
    query_id: str | None = None  # set if the caller or the log wants one
    has_extensions: bool = False

    @property
    def path(self) -> str:
        return f"/{self.target}/_search" if self.target else "/_search"

    @property
    def selection(self) -> bytes:
        """What is the same for every page and display of one search."""
        parts = [self.params.get("q"), self.params.get("routing"), *map(self.body.get, _SELECTING)]
        return write_object(parts, sort_keys=True)

    @property
    def text(self) -> str:
        """What stands for `{{query}}`."""
        for text in (self.options.query, self.ubi.user_query, self.params.get("q")):
            if text is not None:
                return text
        clauses = _full_text(self.body.get("query"), only_filters=False)
        return min(clauses, key=itemgetter(0), default=(False, ""))[1]

    @property
    def id_field(self) -> str | None:
        """The field by which the application's events name documents, if it is not `_id`."""
        return None if self.ubi.object_id_field == "_id" else self.ubi.object_id_field

    def count(self, name: str, default: int) -> int | None:
        """A number such as `size`, where the URL overrides the body. None if either is bad."""
        in_body = whole_number(self.body.get(name, default))
        return (
            whole_number(self.params[name])
            if name in self.params and in_body is not None
            else in_body
        )

    def take_extensions(self, logged: bool) -> None:
        """Remove `ext.evenrank` and `ext.ubi` from the body: the engine would reject them."""
        ext = self.body.get("ext")
        ours = {}
        if isinstance(ext, dict):
            ours = {name: ext.pop(name) for name in ("evenrank", "ubi") if name in ext}
        if ours:
            self.has_extensions = True
            self.options = _convert(ours, "evenrank", Options)
            self.ubi = _convert(ours, "ubi", Ubi)
            if not ext:
                del self.body["ext"]
        if logged or "ubi" in ours:
            self.query_id = self.ubi.query_id or str(uuid.uuid4())
        preference = self.params.get("preference", "_")
        self.key = self.key or (None if preference.startswith("_") else preference)


def _convert(ext: dict[str, Any], name: str, kind: type) -> Any:
    """By way of JSON, so that the log gets nothing that it cannot write and read back."""
    text = json.dumps(ext.get(name) or {}, ensure_ascii=False, default=as_float)
    try:
        return msgspec.json.decode(text.encode(errors="replace"), type=kind)
    except msgspec.DecodeError as error:
        raise Refused(400, "bad_request", f"In ext.{name}: {error}") from error


def _full_text(node: object, only_filters: bool) -> Iterator[tuple[bool, str]]:
    """For each full-text clause: whether it only filters, and its text."""
    if isinstance(node, list):
        for child in node:
            yield from _full_text(child, only_filters)
    elif isinstance(node, dict):
        for kind, clause in node.items():
            if kind in _FULL_TEXT and isinstance(clause, dict):
                # A `match` names its field first, except as a rule of `intervals`.
                value = clause.get("query", next(iter(clause.values()), None))
                text = value.get("query") if isinstance(value, dict) else value
                if isinstance(text, str):
                    yield only_filters, text
                elif isinstance(text, int | msgspec.Raw):
                    yield only_filters, msgspec.json.encode(text).decode()
            elif kind not in _NOT_WHAT_WAS_ASKED:
                yield from _full_text(clause, only_filters or kind == "filter")
