"""Where an attribute's groups come from: a field, ranges of a field, or outside the index.

Each source turns what a hit holds into groups, finds one group's documents, and counts groups.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.basics.groups import SEVERAL, Spellings, group_key, holds_id, not_categories
from indexer.errors import EvenrankError
from reranker.core.candidates import GroupValue
from reranker.core.ranges import Derived
from reranker.engine.schema import Schema

MAX_GROUPS_COUNTED = 1000  # the largest come first
LONGEST_IN_A_PATTERN = 150  # characters of a name; the engine limits a pattern's length

Clause = dict[str, Any]
Values = Sequence[tuple[Any, ...] | None]  # a field's values, for each hit

_PRECISION = {"float": "float32", "half_float": "float16"}


@dataclass(frozen=True)
class GroupCounts:
    """How many documents each of an attribute's groups has, largest first.

    A derived attribute lists all of its ranges, even those that are empty now.
    """

    documents: dict[str, int]
    is_complete: bool  # otherwise there are, or may be, further groups

    @classmethod
    def of(cls, counts: Counter[str], is_complete: bool = True) -> "GroupCounts":
        return cls(
            dict(counts.most_common(MAX_GROUPS_COUNTED)),
            is_complete and len(counts) <= MAX_GROUPS_COUNTED,
        )

    @property
    def look_masked(self) -> bool:
        """Whether the field seems to be masked by a security plugin."""
        return bool(self.documents) and all(map(is_hash, self.documents))


class FieldGroups:
    """Each value of a field is a group."""

    def __init__(self, schema: Schema, name: str) -> None:
        self.location = schema.locate(name, "the group")
        self.names: Sequence[str] = ()  # of the groups that exist whether or not they have members
        self._is_keyword = schema.types(self.location.path) == {"keyword"}
        self._spelled = lru_cache(4096)(Spellings().__getitem__)
        if schema.is_date(name):
            raise not_categories(f"In index {schema.index!r}, the group {name!r}", "dates")

    def groups_of(self, values: Values) -> list[GroupValue]:
        return list(map(self._spelled, values))

    def members_of(self, group: str, patterns: bool) -> Clause | None:
        """It depends on the name alone, or two workers would bring different hits to one walk."""
        if self.location.in_source:
            return None
        path = self.location.path
        # Unlike `term`, this is no error where the field holds numbers and the name is a word.
        clauses: list[Clause] = [{"match": {path: {"query": group, "lenient": True}}}]
        if self._is_keyword and patterns and len(group) <= LONGEST_IN_A_PATTERN:
            clauses.append({"regexp": {path: _any_spelling(group)}})
        elif self._is_keyword and not holds_id(group):
            clauses.append({"term": {path: {"value": group, "case_insensitive": True}}})
        return {"bool": {"should": clauses, "minimum_should_match": 1}}

    def aggregation(self) -> Clause:
        return {"terms": {"field": self.location.path, "size": MAX_GROUPS_COUNTED}}

    def buckets(self, result: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each group with a bucket of its documents. A group spelled two ways has two."""
        for bucket in result["buckets"]:
            value = bucket.get("key_as_string", bucket["key"])
            for name in names_in(self._spelled((value,))):
                yield name, bucket


class RangeGroups:
    """Each named range of a field is a group."""

    def __init__(self, schema: Schema, name: str, derived: Derived) -> None:
        self._derived = derived
        self.names: Sequence[str] = list(derived.ranges)
        role = f"the field of the derived group {name!r}"
        location = schema.locate_number(derived.field, role)
        if schema.fields and location.is_date != derived.of_dates:
            holds = 'dates. Write its bounds like "2025-01-31" or "now-30d"'
            if derived.of_dates:
                holds = "no dates. Write its bounds as numbers, without quotes"
            raise EvenrankError(
                f"In index {schema.index!r}, {derived.field!r} ({role}) holds {holds}."
            )
        self.location = replace(location, is_date=derived.of_dates)
        kinds = set() if location.in_source else schema.types(location.path)
        self._is_scaled = "scaled_float" in kinds
        self.precision = _PRECISION.get(min(kinds), "float64") if len(kinds) == 1 else "float64"

    def numbers(self, values: Values) -> NDArray[np.float64]:
        """Each hit's smallest value, or NaN."""
        numbers = np.array([held[0] if held else None for held in values], np.float64)
        # A scaled float gives 0.35 back as 0.35000000000000003.
        return numbers.round(10) if self._is_scaled else numbers

    def groups_of(self, values: Values) -> list[GroupValue]:
        groups = self._derived.groups_of(self.numbers(values), self.precision)
        for place, held in enumerate(values):
            # As in the engine's own ranges, any one of several values is enough.
            if held and len(held) > 1:
                groups[place] = Spellings()[self.groups_of([(value,) for value in held])]
        return groups

    def members_of(self, group: str, patterns: bool) -> Clause | None:
        if self.location.in_source:
            return None
        filters = {group_key(name): clause for name, clause in self._filters().items()}
        return filters.get(group_key(group))

    def aggregation(self) -> Clause:
        return {"filters": {"filters": list(self._filters().values())}}

    def buckets(self, result: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, bucket in zip(self._derived.ranges, result["buckets"], strict=True):
            if bucket["doc_count"]:
                yield name, bucket

    def _filters(self) -> dict[str, Clause]:
        """Bounds are sent as we resolved them, so the engine's clock and rounding play no part."""
        filters = {}
        for name, (lowest, highest) in self._derived.limits(self.precision).items():
            bounds = self._derived.ranges[name].bounds
            limits = {s: at for s, at in (("gte", lowest), ("lte", highest)) if math.isfinite(at)}
            if self._derived.of_dates:
                bounds = {side: int(at) for side, at in limits.items()} | {"format": "epoch_millis"}
            elif self.precision != "float64":
                bounds = limits
            filters[name] = {"range": {self.location.path: bounds}}
        return filters


def _any_spelling(name: str) -> str:
    """A pattern for values that hold a name: in any letter case, with stray spaces, or joined."""

    def either_case(letter: str) -> str:
        forms = {letter} if holds_id(name) else {letter, letter.lower(), letter.upper()}
        each = sorted(form if form.isalnum() else f"\\{form}" for form in forms if len(form) == 1)
        return f"[{''.join(each)}]"

    space = "[ \t\r\n\xa0]"
    words = f"{space}+".join("".join(map(either_case, word)) for word in name.split())
    return rf"(.*\{SEVERAL})?{space}*{words}(\.0)?{space}*(\{SEVERAL}.*)?"


def is_hash(name: object) -> bool:
    """Whether a group's name is what a security plugin gives in place of a masked value."""
    return isinstance(name, str) and bool(re.fullmatch(r"[0-9a-f]{32,128}", name))


def names_in(value: GroupValue) -> tuple[str, ...]:
    """The groups that one document is in."""
    return (value,) if isinstance(value, str) else value or ()
