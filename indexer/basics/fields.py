"""The names of fields and columns, and the values that they lead to."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

# Beside a document's own `id`, a `doc_id` tends to name its parent.
ID_NAMES = ("id", "docno", "doc_id", "document_id")


@lru_cache(2**14)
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


def find_name(spellings: Iterable[str], names: Collection[str]) -> str | None:
    """The one of `names` that has the earliest of these spellings."""
    for spelling in spellings:
        if spelling in names:
            return spelling
        for name in names:
            if name_key(name) == name_key(spelling):
                return name
    return None


def id_column(names: Collection[str]) -> str | None:
    """Where a file of documents holds their ids, if the column has one of the usual names."""
    return "_id" if "_id" in names else find_name(ID_NAMES, names)


def other_ids(chosen: str, names: Collection[str], source: object) -> str:
    """What to tell of a file in which another column could have been meant; else nothing."""
    other = id_column([name for name in names if name != chosen])
    return (
        f"{source} has both {chosen!r} and {other!r}; ids are read from {chosen!r}."
        if other
        else ""
    )


def id_text(value: object) -> str | None:
    """A value as an id, in which 7.0 is "7"; None if it cannot be one."""
    if type(value) is str:
        return value.strip() or None
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    return str(value) if type(value) is float else None
