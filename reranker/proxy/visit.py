"""One search as the caller sent it, with what was meant for us taken out."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from reranker.features import MATCH_CLAUSES
from reranker.proxy.outcomes import Refused
from reranker.proxy.pool import Headers
from reranker.proxy.wire import whole_number

_CLAUSES_WITH_QUERY = ("multi_match", "combined_fields", "query_string", "simple_query_string")
_NOT_WHAT_WAS_ASKED = ("must_not", "negative", "functions", "inner_hits")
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
    headers: Headers  # for the engine
    key: str | None = None  # who is searching
    options: Options = Options()  # noqa: RUF009 (frozen)
    ubi: Ubi = Ubi()  # noqa: RUF009 (frozen)
    query_id: str | None = None  # set if the caller or the log wants one
    has_extensions: bool = False

    @property
    def path(self) -> str:
        return f"/{self.target}/_search" if self.target else "/_search"

    @property
    def text(self) -> str:
        """What stands for `{{query}}`."""
        for text in (self.options.query, self.ubi.user_query, self.params.get("q")):
            if text is not None:
                return text
        return next(_full_text(self.body.get("query")), "")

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
    try:
        return msgspec.convert(ext.get(name) or {}, kind)
    except msgspec.ValidationError as error:
        raise Refused(400, "bad_request", f"In ext.{name}: {error}") from error


def _full_text(node: object) -> Iterator[str]:
    """The text of each full-text clause, with those that only filter last."""
    if isinstance(node, list):
        for child in node:
            yield from _full_text(child)
    elif isinstance(node, dict):
        for kind in sorted(node, key="filter".__eq__):
            clause = node[kind]
            if kind in MATCH_CLAUSES and isinstance(clause, dict):
                for value in clause.values():
                    yield from _scalar(value.get("query") if isinstance(value, dict) else value)
            elif kind in _CLAUSES_WITH_QUERY and isinstance(clause, dict):
                yield from _scalar(clause.get("query"))
            elif kind not in _NOT_WHAT_WAS_ASKED:
                yield from _full_text(clause)


def _scalar(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, int | msgspec.Raw):
        yield msgspec.json.encode(value).decode()
