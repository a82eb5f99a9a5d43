"""Reach into a document by a dotted path, as the engine does."""

from typing import Any


def value_at(document: Any, path: str) -> Any:
    """The value at `profile.gender`; a list if the path crosses one; None if it is absent."""
    if isinstance(document, list):
        return [value for item in document if (value := value_at(item, path)) is not None] or None
    if not isinstance(document, dict):
        return None
    if path in document:
        return document[path]
    for end, character in enumerate(path):
        if character == "." and path[:end] in document:
            return value_at(document[path[:end]], path[end + 1 :])
    return None
