"""UBI records as they are found in the wild, with only the fields that the join needs."""

from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Raw, Struct

Id = str | int
Time = str | float | None


class LoggedWindow(Struct, gc=False):
    """`impressions.Window`, with its long lists left undecoded until a document is new."""

    ids: Raw
    groups: dict[str, Raw]
    engine_scores: Raw
    features: dict[str, Raw] = {}


class LoggedSearch(Struct, gc=False):
    """The part of `impressions.Served` that the join needs."""

    format: int
    index: str
    status: str
    offset: int
    window: LoggedWindow | None = None


class _Object(Struct, gc=False):
    object_id: Id | None = None
    object_id_field: str | None = None


class _Attributes(Struct, gc=False):
    object: _Object | None = None
    position: Any = None


class _Request(Struct, gc=False):
    offset: int = msgspec.field(name="from", default=0)


class UbiRecord(Struct, gc=False):
    """A query or an event."""

    query_id: Id | None = None
    user_query: Id | None = None
    timestamp: Time = None
    action_name: str | None = None
    event_attributes: _Attributes | None = None
    query_response_hit_ids: list[Id] | None = None
    query_response_object_ids: list[Id] | None = None  # older plugins
    query_response_objects_ids: list[Id] | None = None  # OpenSearch's documentation
    object_id_field: str | None = None
    query: Any = None  # the search request, which the plugin adds
    evenrank: LoggedSearch | None = None
    source: "UbiRecord | None" = msgspec.field(name="_source", default=None)  # an exported hit
    index: Any = None  # with `create`: the action lines of a _bulk file
    create: Any = None

    @property
    def hit_ids(self) -> list[str]:
        ids = (
            self.query_response_hit_ids
            or self.query_response_object_ids
            or self.query_response_objects_ids
        )
        return list(map(str, ids or ()))

    @property
    def offset(self) -> int | None:
        """The search's `from`, if the record tells it."""
        if self.evenrank:
            return self.evenrank.offset
        try:
            if isinstance(self.query, str):
                return max(0, msgspec.json.decode(self.query, type=_Request, strict=False).offset)
            return max(0, msgspec.convert(self.query, _Request, strict=False).offset)
        except (msgspec.DecodeError, RecursionError):
            return None

    @property
    def target(self) -> _Object:
        return (self.event_attributes and self.event_attributes.object) or _Object()

    @property
    def ordinal(self) -> int | None:
        position = self.event_attributes and self.event_attributes.position
        ordinal = position.get("ordinal") if isinstance(position, dict) else None
        if isinstance(ordinal, dict):  # schemas before 1.3
            ordinal = ordinal.get("index")
        try:
            return msgspec.convert(ordinal, int, strict=False)
        except msgspec.ValidationError:
            return None


def seconds(time: Time) -> float:
    """Since 1970; 0 if unknown. Numbers are milliseconds, and text without a zone is UTC."""
    if not isinstance(time, str):
        return (time or 0) / 1000
    try:
        moment = datetime.fromisoformat(time)
    except ValueError:
        return 0.0
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
