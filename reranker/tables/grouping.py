"""How a table holds groups.

A lone attribute is the column `group`. Several are `group.gender`, `group.age` and so on, with
their intersection in `group`. A cell is blank for unknown, and joins several groups by "|".
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from indexer.basics.groups import SAMPLED_GROUPS, SEVERAL, Spellings, check_categories
from indexer.errors import EvenrankError
from reranker.core.candidates import GroupValue
from reranker.core.groups import JOINER
from reranker.core.ranges import Derived
from reranker.tables.names import ATTRIBUTE


def group_cells(column: pd.Series, spellings: Spellings, where: str | None = None) -> Any:
    """A text array, with one spelling for each group.

    With `where`, which names the column, objects, fractions and dates are refused.
    """
    try:
        codes, cells = _factorize(column)
    except TypeError:
        raise EvenrankError(f"{where or 'A group'} is an object. Name a field inside it.") from None
    is_early = len(spellings.names) < SAMPLED_GROUPS
    text = _spread(spellings.cell, codes, cells)
    if where and is_early:
        check_categories(spellings.names, where)
    return text


def group_columns(frame: pd.DataFrame) -> dict[str, str]:
    """Map each attribute to its column. A lone attribute is called "group"."""
    names = [name for name in map(str, frame.columns) if name.startswith(ATTRIBUTE)]
    if names:
        return {name.removeprefix(ATTRIBUTE): name for name in names}
    return {"group": "group"} if "group" in frame else {}


def group_values(frame: pd.DataFrame) -> dict[str, NDArray[np.object_]]:
    """For each attribute, an array holding a name, a tuple of names or None per row."""
    values = {}
    for attribute, column in group_columns(frame).items():
        codes, cells = _factorize(frame[column])
        distinct = np.fromiter(map(Spellings(limit=None).__getitem__, [*cells, None]), dtype=object)
        values[attribute] = distinct[codes]
    return values


def group_frame(groups: Mapping[str, Sequence[GroupValue]]) -> dict[str, Any]:
    """The table columns that hold `groups`, which maps each attribute to one value per row."""
    columns = {
        ATTRIBUTE + attribute: group_cells(pd.Series(list(values), dtype=object), Spellings(None))
        for attribute, values in groups.items()
    }
    if not columns:
        return {}
    combined = {"group": intersection(list(columns.values()))}
    return combined if len(columns) == 1 else combined | columns


def range_names(column: pd.Series, attribute: Derived) -> pd.Series:
    """For each number or date, the name of the range that it is in."""
    codes, cells = _factorize(column)
    names = attribute.groups_of(attribute.numbers(cells))
    return pd.Series(np.array([*names, None], object)[codes], index=column.index, dtype="str")


def intersection(attributes: Sequence[Any]) -> Any:
    """Combine text arrays into cells such as "female & 30-39", missing where any is."""
    combined = attributes[0]
    for attribute in attributes[1:]:
        combined = _spread(_cross, *_factorize(pd.Series(combined + "\n" + attribute)))
    return combined


def _cross(pair: str) -> str:
    sides = (side.split(SEVERAL) for side in pair.split("\n"))
    return SEVERAL.join(map(JOINER.join, product(*sides)))


def _spread(text: Callable[[Any], str | None], codes: NDArray[np.intp], cells: list[Any]) -> Any:
    return pd.array([*map(text, cells), None], dtype="str").take(codes)


def _factorize(column: pd.Series) -> tuple[NDArray[np.intp], list[Any]]:
    """Codes into the distinct cells, with -1 for a missing one."""
    if column.dtype == object or isinstance(column.dtype, pd.ArrowDtype):
        lists = (list, np.ndarray, set)
        column = pd.Series([tuple(c) if isinstance(c, lists) else c for c in column], dtype=object)
    codes, cells = pd.factorize(column)
    return codes, cells.tolist()
