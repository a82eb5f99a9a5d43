"""What an audit is asked to measure, and what each stage is held to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from functools import cached_property
from math import inf

import numpy as np
import pandas as pd

from indexer.errors import EvenrankError
from reranker.core.dues import Due, Dues, is_by_best_hit
from reranker.core.measures import Floats
from reranker.core.policy import Attention, Depth, default_depth, position_weights

FOUR_FIFTHS = 0.8
MAX_DEPTH = 1_000_000  # a wild rank must not size an array
RANKS_KEPT = 20  # these ranks are reported one by one, whatever the audit's depth
HOUR, DAY, WEEK = 3600, 86_400, 604_800
# The ratios that can narrow the verdict, each with the measures that it leaves.
NARROWED = {
    "impact_ratio": ("top_k", "outcome"),
    "exposure_ratio": ("exposure",),
    "within_query_ratio": ("exposure",),
    "disparate_treatment_ratio": ("disparate_treatment_ratio",),
    "disparate_impact_ratio": ("disparate_impact_ratio",),
}


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The options that `compare` and `audit_log` share.

    Attributes:
        k: how many ranks count as seen; None for all. By default a log's own depth, or else 10.
        attention: the weight of each rank, as for `FairExposure`. By default a log's own.
        line: a ratio under this is a gap.
        measure: narrows the verdict to one ratio, such as "exposure_ratio".
        tolerance: the part of its due that a group may miss. By default a log's own, or else 0.
        due: "best_hit" or "all_hits". By default a log's own, or else "all_hits".
        protected: the only groups that the verdict is about, however small they are.
        expected_groups: groups to compare however small they are. One with no result is undefined.
        reference: the group that the others of its attribute are compared with.
        min_count: groups with fewer results are listed and not compared. At 0, that holds for
            groups with under 2% of the documents and fewer than 30.
        shares: each group's share of all candidates, in place of its share of each list.
        catalogue: how many documents each group has in all, retrieved or not.
        unknown: labels that mean "unknown", such as "Prefer not to say".
        ignore_unknown: let a ranking pass even if its missing labels could hide a gap.
        by: a column, or a field of a log's records. Each of its values gets a verdict.
        since, until: the first and last day, or time, to audit. Without a zone they are UTC.
        about: a group, such as a seller, to write a statement for.
    """

    k: Depth = "auto"
    attention: Attention = None
    line: float = FOUR_FIFTHS
    measure: str | None = None
    tolerance: float | None = None
    due: Due | None = None
    protected: Sequence[str] = ()
    expected_groups: Sequence[str] = ()
    reference: str | None = None
    min_count: int = 0
    shares: Mapping[str, float] = field(default_factory=dict)
    catalogue: Mapping[str, int] = field(default_factory=dict)
    unknown: Sequence[str] = ()
    ignore_unknown: bool = False
    by: str | None = None
    since: str | date | None = None
    until: str | date | None = None
    about: str | None = None

    def __post_init__(self) -> None:
        is_whole = isinstance(self.k, int | np.integer) and 1 <= self.k <= MAX_DEPTH
        if not (is_whole or self.k in (None, "auto")):
            raise EvenrankError(f"-k must be a whole number from 1 to {MAX_DEPTH:,}, not {self.k}.")
        if not 0 < self.line <= 1:
            raise EvenrankError("--fail-under takes a ratio above 0 and at most 1, such as 0.8.")
        if self.measure and self.measure not in NARROWED:
            raise EvenrankError(f"Cannot gate on {self.measure!r}. Ratios: {', '.join(NARROWED)}.")
        if not 0 <= (self.tolerance or 0) < 1:
            raise EvenrankError("--tolerance takes a share from 0 to under 1, such as 0.2.")
        if not all(0 < share <= 1 for share in self.shares.values()):
            raise EvenrankError("Each --share must be above 0 and at most 1, as in female=0.5.")
        if self.start >= self.end:
            raise EvenrankError(f"--since {self.since} is not before --until {self.until}.")

    @property
    def given(self) -> dict[str, object]:
        """The options that are not at their defaults."""
        stated = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: x for name, x in stated.items() if str(x) != str(getattr(Rules, name, {}))}

    @cached_property
    def depth(self) -> int | None:
        """`k`, with its default filled in."""
        return default_depth(self.attention) if self.k == "auto" else self.k

    @property
    def ranks_needed(self) -> int:
        """How deep a stage's rankings must go: to the end of page 2."""
        return MAX_DEPTH if self.depth is None else max(2 * self.depth, RANKS_KEPT)

    def weights(self, ranks: int) -> Floats:
        """The attention of the first ranks, counted in first places."""
        weights = position_weights(self.attention, ranks, self.depth)
        return weights / float(weights[0])

    @cached_property
    def start(self) -> float:
        """The period's start, in seconds since 1970."""
        return -inf if self.since is None else _seconds(self.since, "--since")

    @cached_property
    def end(self) -> float:
        """The first second after the period. A day with no time counts whole."""
        if self.until is None:
            return inf
        is_day = not isinstance(self.until, datetime) and len(str(self.until).strip()) <= 10
        return _seconds(self.until, "--until") + (DAY if is_day else 1)

    def covers(self, seconds: Floats) -> np.typing.NDArray[np.bool_]:
        return (self.start <= seconds) & (seconds < self.end)

    @property
    def earlier_start(self) -> float:
        """Where the period before starts, which is as long as this one, or else a week."""
        return self.start - (self.end - self.start if self.end < inf else WEEK)


@dataclass(frozen=True)
class Standard:
    """What a stage is held to: the policy that a log records, or that a what-if ran."""

    tolerance: float = 0.0
    protected: Sequence[str] = ()
    over_traffic: bool = False  # only each group's total is promised
    by_merit: bool = False  # groups are due exposure for their relevance, not for their number
    intersect: bool = False
    due: Dues = "all_hits"  # None leaves it to the number of groups

    def due_of(self, attribute: str, is_crowded: bool, rules: Rules) -> Due:
        """The user's choice, or the policy's, or else the one that a ledger would make."""
        dues = rules.due or self.due
        is_best_hit = is_crowded if dues is None else is_by_best_hit(dues, attribute)
        return "best_hit" if is_best_hit else "all_hits"


def _seconds(time: str | date, option: str) -> float:
    try:
        return float(pd.to_datetime(str(time), utc=True, format="ISO8601").timestamp())
    except ValueError:
        raise EvenrankError(
            f"{option} takes a date such as 2026-03-01, or a time such as 2026-03-01T09:30; "
            f"got {time!r}."
        ) from None
