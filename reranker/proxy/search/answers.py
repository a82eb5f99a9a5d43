"""Parse the answer to one of our searches, only as deep as it must be."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import UNSET, Raw, Struct

from indexer.basics.fields import values_at
from reranker.engine.hits import Hit
from reranker.impressions import UNREADABLE
from reranker.proxy.cluster.breaker import failure, shard_failure
from reranker.proxy.cluster.pool import Reply
from reranker.proxy.protocol.outcomes import Degraded

AnyHit = TypeVar("AnyHit")
PageHit = dict[str, Any]  # values stay as the engine's bytes


class Listed(Hit, kw_only=True):
    """A hit in the engine's list, with what we read of it and nothing to display."""

    sort: list[Any] | None = None
    docno: str = ""  # its `_id`, if that was read although a key names it


class Shards(Struct, gc=False):
    total: int
    failed: int
    failures: list[dict[str, Any]] = []


class Hits(Struct, Generic[AnyHit], gc=False):
    hits: list[AnyHit]
    total: Raw = UNSET  # type: ignore[assignment]
    max_score: Raw = UNSET  # type: ignore[assignment]


class Parsed(Struct, Generic[AnyHit], gc=False):
    timed_out: bool
    shards: Shards = msgspec.field(name="_shards")
    hits: Hits[AnyHit]


ONE_LEVEL = msgspec.json.Decoder(dict[str, Raw])
LISTED_HITS = msgspec.json.Decoder(Parsed[Listed])
PAGE_HITS = msgspec.json.Decoder(Parsed[dict[str, Raw]])


@dataclass
class Answer(Generic[AnyHit]):
    reply: Reply
    parsed: Parsed[AnyHit]

    @property
    def hits(self) -> list[AnyHit]:
        return self.parsed.hits.hits

    @cached_property
    def parts(self) -> dict[str, Raw]:
        return ONE_LEVEL.decode(self.reply.body)

    @property
    def total(self) -> int | None:
        """How many documents match, at least. None if the caller had them go uncounted."""
        raw = self.parsed.hits.total
        total = msgspec.json.decode(raw) if isinstance(raw, Raw) else -1
        count: int = total["value"] if isinstance(total, dict) else total
        return count if count >= 0 else None

    def with_hits(self, hits: list[Any]) -> dict[str, Any]:
        """The response with other hits. All else stays as the engine's bytes."""
        found = self.parsed.hits
        summary = {"total": found.total, "max_score": found.max_score}
        kept = {name: value for name, value in summary.items() if isinstance(value, Raw)}
        return {**self.parts, "hits": {**kept, "hits": hits}}


def read_answer(reply: Reply, decoder: "msgspec.json.Decoder[Parsed[AnyHit]]") -> Answer[AnyHit]:
    """Anything but a whole answer raises."""
    if reply.code != 200:
        raise failure(reply)
    parsed = decoder.decode(reply.body)
    if parsed.shards.failed:
        raise shard_failure(parsed.shards.failures)
    if parsed.timed_out:
        raise Degraded("engine_timeout")
    return Answer(reply, parsed)


def object_id(hit_id: str, source: object, field: str | None) -> str:
    """The name that the application's events give a hit."""
    return str(next(iter(values_at(source, field)), hit_id)) if field else hit_id


class _Shown(Struct):
    _id: str
    _source: Raw = Raw(b"null")


def shown_ids(response: dict[str, Any], field: str | None) -> list[str] | None:
    """The ids in a response that the engine paged, or None if it does not hold them."""
    try:
        hits = ONE_LEVEL.decode(msgspec.json.encode(response["hits"]))["hits"]
        page = msgspec.json.decode(hits, type=list[_Shown])
        if not field:
            return [hit._id for hit in page]
        return [object_id(hit._id, msgspec.json.decode(hit._source), field) for hit in page]
    except (KeyError, *UNREADABLE):
        return None
