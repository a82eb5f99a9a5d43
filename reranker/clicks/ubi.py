"""UBI records as they are found in the wild, with only the fields that the join needs."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from indexer.basics.fields import values_at
from reranker.clicks.tally import MAX_POSITION

Id = str | int

NO_ID = ""


class LoggedWindow(Struct, gc=False):
    """`impressions.Window`, with its long lists left undecoded until a document is new."""

    ids: Raw
    groups: dict[str, Raw]
    engine_scores: Raw = msgspec.field(default_factory=Raw)  # none in `engines_window`
    features: dict[str, Raw] = {}


class ServedSearch(Struct, gc=False):
    """The part of `impressions.Served` that the join needs."""

    format: int
    index: str
    status: str
    offset: int
    reason: str | None = None
    window: LoggedWindow | None = None
    engines_window: LoggedWindow | None = None

    @property
    def is_by_relevance(self) -> bool:
        """Whether the page was in an order of relevance, be it ours or the engine's."""
        return self.window is not None or self.reason in ("control", "beyond_window")


class _EventObject(Struct, gc=False):
    object_id: Id | None = None
    object_id_field: str | None = None


class _EventAttributes(Struct, gc=False):
    object: _EventObject | None = None
    position: Any = None


class _PluginRequest(Struct, gc=False):
    """The search request, as the UBI plugin adds it to a record."""

    offset: int = msgspec.field(name="from", default=0)
    ext: Any = None

    @property
    def object_id_field(self) -> str | None:
        """Some versions of the plugin leave out the `ubi` level."""
        named = [
            *values_at(self.ext, "object_id_field"),
            *values_at(self.ext, "ubi.object_id_field"),
        ]
        return str(named[0]) if named else None


class UbiRecord(Struct, gc=False):
    """A query or an event."""

    query_id: Id | None = None
    user_query: Id | None = None
    timestamp: str | float | None = None
    action_name: str | None = None
    event_attributes: _EventAttributes | None = None
    query_response_hit_ids: list[Id | None] | None = None
    query_response_object_ids: list[Id | None] | None = None  # older plugins
    query_response_objects_ids: list[Id | None] | None = None  # OpenSearch's documentation
    object_id_field: str | None = None
    query: Any = None  # the search request, which the plugin adds
    evenrank: ServedSearch | None = None
    source: "UbiRecord | None" = msgspec.field(name="_source", default=None)  # an exported hit
    index: Any = None  # with `create`: the action lines of a _bulk file
    create: Any = None

    @property
    def action(self) -> str | None:
        """An event's action in lower case; None for a query."""
        return self.action_name and self.action_name.strip().casefold()

    @property
    def time(self) -> str | None:
        return None if self.timestamp is None else str(self.timestamp)

    @property
    def hit_ids(self) -> list[str]:
        """A hit that lacks the id field is logged as null. It keeps its place, as NO_ID."""
        ids = (
            self.query_response_hit_ids
            or self.query_response_object_ids
            or self.query_response_objects_ids
        )
        return [NO_ID if docno is None else str(docno) for docno in ids or ()]

    @property
    def request(self) -> _PluginRequest | None:
        """Only the plugin's records have one."""
        if self.query is None:
            return None
        try:
            if isinstance(self.query, str):
                return msgspec.json.decode(self.query, type=_PluginRequest, strict=False)
            return msgspec.convert(self.query, _PluginRequest, strict=False)
        except (msgspec.DecodeError, RecursionError):
            return None

    @property
    def target(self) -> _EventObject:
        return (self.event_attributes and self.event_attributes.object) or _EventObject()

    @property
    def ordinal(self) -> int | None:
        position = self.event_attributes and self.event_attributes.position
        ordinal = position.get("ordinal") if isinstance(position, dict) else None
        if isinstance(ordinal, dict):  # schemas before 1.3
            ordinal = ordinal.get("index")
        try:
            whole = msgspec.convert(ordinal, int, strict=False)
        except msgspec.ValidationError:
            return None
        return whole if 0 <= whole < MAX_POSITION else None


_DECODER = msgspec.json.Decoder(UbiRecord, strict=False)


def decode_record(line: bytes) -> UbiRecord:
    """One record, or the record inside an exported hit. Raises if it is neither."""
    record = _DECODER.decode(line)
    return record.source or record
