"""The impression log's record: a UBI query record, plus what training and audits need."""

from typing import Any

import msgspec

from reranker.candidates import GroupValue

FORMAT_VERSION = 1


class Window(msgspec.Struct, omit_defaults=True, gc=False):
    """The documents considered. Every list has one entry each, in the engine's order."""

    ids: list[str]
    groups: dict[str, list[GroupValue]]  # by attribute
    engine_scores: list[float]
    utilities: list[float]  # what the policy was given
    exposure: list[float]  # what the policy promised
    features: dict[str, list[float | None]] = {}


class Served(msgspec.Struct, omit_defaults=True, gc=False):
    """What evenrank did. A skipped or degraded search has no window."""

    format: int
    index: str  # the name under [indices] in the settings
    status: str
    offset: int  # hit j of the response was shown at position offset + j + 1
    reason: str | None = None
    shadow: bool = False  # the caller got the engine's order, not `ranking`
    draw: str | None = None
    probability: float | None = None  # of `ranking`, under the policy
    model: str | None = None  # its version
    policy: dict[str, Any] = {}  # the arguments of `make_policy`
    window: Window | None = None
    ranking: list[int] = []  # the drawn order, as indices into the window


class Impression(msgspec.Struct, omit_defaults=True, gc=False):
    """One line of the log."""

    user_query: str
    query_id: str
    timestamp: str  # ISO 8601, UTC
    query_response_hit_ids: list[str]  # what the caller got, in order
    evenrank: Served
    client_id: str | None = None
    application: str | None = None
    object_id_field: str | None = None
    query_attributes: dict[str, Any] = {}
