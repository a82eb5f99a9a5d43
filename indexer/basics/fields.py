"""The names of fields and columns, and the values that they lead to."""

import re
from typing import Any

ID_NAMES = ("docno", "doc_id", "document_id", "id")


def name_key(name: str) -> str:
    """What "Doc ID", "docId" and "doc_id" share."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def is_row_number(name: str) -> bool:
    """Whether a column is a dataframe's index, saved along with its data."""
    return bool(re.fullmatch(r"|Unnamed: \d+|__index_level_\d+__|__null_dask_index__", name))


def values_at(node: object, path: str) -> list[Any]:
    """Every value under a path such as `profile.gender`, as an engine would index it.

    The path leads through objects, lists and keys that hold dots. Nulls are left out.
    """
    if isinstance(node, dict):
        return [
            value
            for key, child in node.items()
            if path == key or path.startswith(f"{key}.")
            for value in values_at(child, path[len(key) + 1 :])
        ]
    if isinstance(node, list):
        return [value for item in node for value in values_at(item, path)]
    return [] if path or node is None else [node]


def value_at(document: dict[str, Any], path: str) -> Any:
    """`values_at` as one cell: None, the only value, or a list of several."""
    if "." not in path:
        return document.get(path)
    values = values_at(document, path)
    return values[0] if len(values) == 1 else values or None


def usual_id_field(document: dict[str, Any]) -> str | None:
    """The field that holds a document's id, if it has one of the usual names."""
    names = {name_key(name): name for name in document}
    # Beside a document's own `id`, a `doc_id` tends to name its parent.
    return next((names[key] for key in map(name_key, ("id", *ID_NAMES)) if key in names), None)


def id_text(value: object) -> str | None:
    """A value as an id, in which 7.0 is "7"; None if it cannot be one."""
    if type(value) is str:
        return value.strip() or None
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    return str(value) if type(value) is float else None
