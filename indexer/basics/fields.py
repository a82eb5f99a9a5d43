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
