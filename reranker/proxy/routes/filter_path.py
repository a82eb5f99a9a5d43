"""Apply `filter_path` to a response that we assembled, as the engine would have."""

import re
from typing import Any

import msgspec

from reranker.proxy.protocol.wire import fits

MAX_FILTERS = 100

Paths = set[tuple[str, ...]]
_GONE = object()
_ONE_LEVEL = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw])


def filtered(response: Any, filter_path: str) -> Any:
    filters = [text.strip() for text in filter_path.split(",") if text.strip()]
    if excluded := _paths([text[1:] for text in filters if text.startswith("-")]):
        response = _apply(response, excluded, keep=False)
    if included := _paths([text for text in filters if not text.startswith("-")]):
        response = _apply(response, included, keep=True)
    return {} if response is _GONE else response


def _paths(filters: list[str]) -> Paths:
    return {
        tuple(part.replace("\\.", ".") for part in re.split(r"(?<!\\)\.", text)) for text in filters
    }


def _apply(node: Any, paths: Paths, keep: bool) -> Any:
    """What is left of a node, given the paths that have matched down to it."""
    if () in paths:
        return node if keep else _GONE
    if not paths:
        return _GONE if keep else node
    if isinstance(node, msgspec.Raw) and memoryview(node)[0] in b"{[":
        node = _ONE_LEVEL.decode(node)
    if isinstance(node, list):
        items = (_apply(item, paths, keep) for item in node)
        return [item for item in items if item is not _GONE] or _GONE
    if isinstance(node, dict):
        entries = ((key, _apply(value, _step(paths, key), keep)) for key, value in node.items())
        return {key: value for key, value in entries if value is not _GONE} or _GONE
    return _GONE if keep else node


def _step(paths: Paths, key: str) -> Paths:
    onward: Paths = set()
    for path in paths:
        if path[0] == "**":
            onward.add(path)
            path = path[1:] or path
        if fits(key, path[0]):
            onward.add(path[1:])
    return onward
