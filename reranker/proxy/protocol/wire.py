"""Read a request's URL and body the way the engine does."""

import json
import re
from collections.abc import Container
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_plus

import msgspec
from msgspec import Raw

from reranker.proxy.protocol.outcomes import Refused, Skipped

MAX_NESTING = 256
# A search past these would stop the worker for too long, so it passes through unparsed.
MAX_PARSED_BYTES = 4 << 20
MAX_CONTAINERS = 10_000  # objects and arrays
MAX_VALUES = 100_000  # the engines allow 65,536 terms in a list
JSON_TYPE = re.compile(r"\s*application/(vnd\.\w+\+)?(json|x-ndjson)\s*(;|$)", re.IGNORECASE)
OTHER_FORMAT = re.compile(r"yaml|cbor|smile", re.IGNORECASE)
ENDPOINTS = ("_search", "_search/template", "_search/scroll", "_msearch", "_msearch/template")


class Route(NamedTuple):
    target: str  # indices, aliases and patterns, as sent; empty for all
    endpoint: str


def search_route(path: str) -> Route | None:
    """Match whole segments: `/jobs/_doc/_search` writes a document."""
    segments = path.rstrip("/").split("/")[1:]
    target = segments.pop(0) if segments and segments[0] not in ENDPOINTS else ""
    endpoint = "/".join(segments[:2] if segments[:2] == ["_search", "scroll"] else segments)
    is_api = target.startswith("_") and unquote(target).split(",")[0] != "_all"
    return Route(target, endpoint) if endpoint in ENDPOINTS and not is_api else None


def parse_params(query_string: str) -> dict[str, str]:
    """`;` separates too, and the last of a repeated name wins."""
    pairs = (pair.partition("=") for pair in query_string.replace(";", "&").split("&") if pair)
    return {unquote_plus(name): unquote_plus(value) for name, _, value in pairs}


def is_on(flag: object) -> bool:
    return flag in (True, "true", "")


def parse_object(text: bytes) -> dict[str, Any]:
    """Parse so that writing it again changes nothing: decimals stay as they were spelled."""
    if len(text) > MAX_PARSED_BYTES:
        raise Skipped("too_complex")
    containers = text.count(b"{") + text.count(b"[")
    is_complex = containers > MAX_CONTAINERS or text.count(b",") > MAX_VALUES
    if is_complex:  # its start is enough to tell one that nests too deeply, which is refused
        text = text[:MAX_CONTAINERS]
    try:
        value = _DECODER.decode(text.decode("utf-8-sig")) if text else {}
        too_deep = containers > MAX_NESTING and _is_too_deep(value)
    except RecursionError:
        too_deep = True
    except ValueError:
        raise Skipped("too_complex" if is_complex else "unreadable_body") from None
    if too_deep:
        raise Refused(400, "too_deep", f"The body nests more than {MAX_NESTING} levels deep.")
    if is_complex or not isinstance(value, dict):
        raise Skipped("unreadable_body")
    return value


def write_object(value: object, *, sort_keys: bool = False) -> bytes:
    try:
        return msgspec.json.encode(value, order="sorted" if sort_keys else None)
    except UnicodeError:  # half of a surrogate pair, which the engine accepts if it is escaped
        return json.dumps(value, default=as_float, sort_keys=sort_keys).encode()


def without(request: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in request.items() if name not in names}


def fits(name: str, pattern: str) -> bool:
    """Only `*` is special, as in the engine. Compiling a caller's many patterns would be slow."""
    first, *rest = pattern.split("*")
    if not (rest and name.startswith(first)):
        return name == pattern
    name = name.removeprefix(first)
    for piece in filter(None, rest[:-1]):
        _, is_found, name = name.partition(piece)
        if not is_found:
            return False
    return name.endswith(rest[-1])


def as_float(decimal: Raw) -> float:
    return float(bytes(decimal))


def whole_number(value: object) -> int | None:
    """The engine reads "2" and 2.7 as 2. None if it is not a count."""
    try:
        number = int(as_float(value) if isinstance(value, Raw) else str(value))
    except (ValueError, OverflowError):
        return None
    return number if number >= 0 else None


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for nodes in children for child in nodes if isinstance(child, (dict, list))]
        if not level:
            return False
    return True


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs):
        raise ValueError("the engine rejects a repeated key")
    return merged


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=Raw, parse_constant=Raw)
