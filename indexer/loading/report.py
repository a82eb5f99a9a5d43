"""What a run did: how many documents of each group went in, and which rows did not."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from indexer.basics.groups import Spellings, group_names

log = logging.getLogger(__name__)

MAX_REJECTIONS_KEPT = 1000
MAX_GROUPS_TALLIED = 10_000
MAX_GROUPS_SHOWN = 20


class Rejection(NamedTuple):
    source: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}: {self.reason}"


class DocumentCounts:
    """Documents per group of one attribute. A document in several groups counts in each."""

    def __init__(self) -> None:
        self.counts: Counter[str | None] = Counter()  # by first spelling; None is unknown
        self.uncounted = 0
        self._spellings = Spellings()

    def add(self, values: Iterable[Any]) -> None:
        cells = Counter(v if type(v) is str else tuple(group_names(v)) for v in values)
        for cell, count in cells.items():
            names: Sequence[str | None] = group_names(self._spellings[cell])
            for name in names or [None]:
                if name in self.counts or name is None or len(self.counts) < MAX_GROUPS_TALLIED:
                    self.counts[name] += count
                else:
                    self.uncounted += count

    def lines(self) -> list[str]:
        known = [(name, count) for name, count in self.counts.most_common() if name is not None]
        shown = known[:MAX_GROUPS_SHOWN]
        rows = [(name if name.isprintable() else repr(name), count) for name, count in shown]
        rest = sum(count for _, count in known[MAX_GROUPS_SHOWN:]) + self.uncounted
        if rest:
            rows.append(("(other groups)", rest))
        rows.append(("(unknown)", self.counts[None]))
        width = max(len(name) for name, _ in rows)
        merges = [f"  {self._spellings.merges()}"] if self._spellings.merged else []
        return [f"  {name:<{width}}  {count:>9,}" for name, count in rows] + merges


@dataclass
class IndexReport:
    """What a run did. `groups` maps each group field to its counts; printing it shows them."""

    index: str
    groups: dict[str, DocumentCounts]
    indexed: int = 0
    rejected: int = 0
    rejections: list[Rejection] = field(default_factory=list)  # the first thousand

    def accept(self, groups: Sequence[Sequence[Any]]) -> None:
        """Count documents, each given as its value of every attribute."""
        self.indexed += len(groups)
        for position, counts in enumerate(self.groups.values()):
            counts.add([values[position] for values in groups])

    def reject(self, source: str, line: int, reason: str) -> None:
        self.rejected += 1
        if self.rejected <= MAX_REJECTIONS_KEPT:
            self.rejections.append(Rejection(source, line, reason))
            log.warning("%s", self.rejections[-1])
        elif self.rejected == MAX_REJECTIONS_KEPT + 1:
            log.warning("Further rejected rows are only counted.")

    def __str__(self) -> str:
        rejected = f"; rejected {self.rejected:,}" if self.rejected else ""
        noun = "document" if self.indexed == 1 else "documents"
        lines = [f"Indexed {self.indexed:,} {noun} into {self.index}{rejected}."]
        for attribute, counts in self.groups.items():
            lines += [attribute, *counts.lines()]
        return "\n".join(lines)
