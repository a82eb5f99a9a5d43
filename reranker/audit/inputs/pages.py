"""Turn a log's searches into a batch: what was served, and the orders beside it."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from indexer.errors import EvenrankError
from reranker.audit.inputs.plans import Planned, planned
from reranker.audit.inputs.searches import LoggedSearch, is_constrained
from reranker.audit.measures.batch import (
    BLOCKS,
    Attribute,
    Batch,
    Stage,
    memberships,
    ranks_needed,
    sums,
    without_groups,
)
from reranker.audit.measures.rules import Rules
from reranker.core.candidates import Candidates, GroupValue
from reranker.core.measures import Floats, Ints, rank_order, top_rows
from reranker.impressions import Window
from reranker.tables import group_frame, group_values

if TYPE_CHECKING:
    from reranker.core.distribution import RankingDistribution
    from reranker.pipeline import Reranker

# The orders that a record holds, under names that no what-if of the user's can have.
ENGINE, MODEL, DRAWN, SERVED = "retrieval", "logged model", "logged fair", "served"


class LoggedPages:
    """Some searches as flat arrays, with a row for each document of each window."""

    def __init__(
        self, searches: list[LoggedSearch], attributes: dict[str, Attribute], rules: Rules
    ) -> None:
        self.searches, self._k = searches, rules.k
        windows = [search.window for search in searches]
        self.sizes = np.array([len(window.ids) for window in windows])
        self.offsets = np.append(0, self.sizes.cumsum())
        self._attributes = list(windows[0].groups)
        groups, self._groups_of_row = _distinct_groups(windows)
        self._groups = without_groups(pd.DataFrame(group_frame(groups)), rules.unknown)
        distinct = memberships(self._groups, attributes, lone=self._attributes[0])
        self.members = {name: m.take(self._groups_of_row) for name, m in distinct.items()}
        self.is_first_page = np.array([search.is_first_page for search in searches])
        # These had the engine's own page, which no model or policy would have changed.
        self.is_passed_through = np.array([not search.served.ranking for search in searches])
        self.utilities = self._by_row(window.utilities for window in windows)
        self._planned = self._by_row(window.exposure for window in windows)

        page_sizes = [len(search.shown) for search in searches]
        _, lists, places = top_rows(np.cumsum([0, *page_sizes]), None)
        rows = _joined(search.shown for search in searches) + self.offsets[lists]
        ranks = places + np.array([search.served.offset for search in searches])[lists]
        self._page = rows, lists, ranks

    def batch(self) -> Batch:
        searches = self.searches
        firsts = self.offsets[:-1]
        starts = firsts.repeat(self.sizes)
        drawn = _joined(
            chain(search.served.ranking, range(len(search.served.ranking), size))
            for search, size in zip(searches, self.sizes.tolist(), strict=True)
        )
        by_utility = rank_order(self.utilities, self.offsets)
        stages = {
            ENGINE: self._stage(np.arange(len(starts))),
            MODEL: self._stage(by_utility),
            DRAWN: self._stage(drawn + starts),
            SERVED: Stage.of(*self._page, len(searches)).cut(ranks_needed(self._k)),
        }
        attention = np.concatenate([search.attention(len(search.documents)) for search in searches])
        best = np.add.reduceat(np.nan_to_num(self.utilities[by_utility]) * attention, firsts)
        kept = np.add.reduceat(np.nan_to_num(self.utilities * self._planned), firsts)
        has_plan = np.array([bool(search.window.exposure) for search in searches])
        has_plan &= self.is_first_page
        is_live = np.array([not search.served.shadow for search in searches])
        for name, counts in ((DRAWN, has_plan), (SERVED, has_plan & is_live)):
            stages[name] = replace(
                stages[name],
                best_utility=np.where(counts, best, np.nan),
                cost=np.where(counts, np.maximum(best - kept, 0), np.nan),
                signed=bool((self.utilities < 0).any()),
            )

        by_merit = np.array([search.follows_merit for search in searches])
        by_model = np.array([search.served.model is not None for search in searches])
        is_relevance = (by_merit | by_model).repeat(self.sizes)
        claims = np.where(by_merit.repeat(self.sizes), np.nan_to_num(self.utilities), 1)
        # Repeats of one draw are not independent, so they are resampled together.
        draws = (f"{s.served.draw or s.record.query_id} {s.record.user_query}" for s in searches)
        return Batch(
            self.offsets,
            blocks_of(draws),
            np.concatenate([search.documents for search in searches]),
            self.members,
            stages,
            merit=np.where(is_relevance, self.utilities, np.nan) if is_relevance.any() else None,
            claims=claims if by_merit.any() else None,
            is_first_page=self.is_first_page,
        )

    def promised(self) -> Floats:
        """Each row's promised exposure. Under traffic scope, no single search makes a promise."""
        promises = [
            is_constrained(search.served) and search.served.policy.get("scope") != "traffic"
            for search in self.searches
        ]
        has_promise = (promises & self.is_first_page).repeat(self.sizes)
        return np.where(has_promise, np.nan_to_num(self._planned), 0)

    def delivered(self) -> Floats:
        """Each row's exposure under its search's own policy, whatever the audit's attention is."""
        pages = [
            search.attention(search.served.offset + len(search.shown))[search.served.offset :]
            for search in self.searches
        ]
        return sums(self._page[0], np.concatenate(pages), int(self.offsets[-1]))

    def page_sizes(self) -> Ints:
        """For each search that a what-if could change, how many of its ranks were on the page."""
        sizes = [min(len(search.shown), len(search.served.ranking)) for search in self.searches]
        return np.where(self.is_first_page, sizes, 0)

    def what_if(self, reranker: "Reranker") -> Planned:
        """The searches as `reranker` would have ordered them."""
        what_if = planned(self._plans(reranker), self.members.values(), self._k)
        replanned = self.is_first_page & ~self.is_passed_through
        statuses = np.where(self.is_passed_through, "skipped", what_if.statuses)[self.is_first_page]
        utilities = np.where(replanned.repeat(self.sizes), what_if.utilities, np.nan)
        return Planned(what_if.stage, statuses.tolist(), utilities)

    def _plans(self, reranker: "Reranker") -> "Iterator[tuple[Ints, RankingDistribution]]":
        from reranker.core.distribution import sorted_plan

        groups = dict(zip(self._attributes, group_values(self._groups).values(), strict=True))
        for search, start in zip(self.searches, self.offsets.tolist(), strict=False):
            if search.is_first_page and search.served.ranking:
                rows = np.arange(start, start + len(search.served.ranking))
                its_groups = {
                    name: values[self._groups_of_row[rows]].tolist()
                    for name, values in groups.items()
                }
                try:
                    plan = reranker.plan(_candidates(search, its_groups, reranker))
                except EvenrankError as error:
                    raise EvenrankError(f"Search {search.record.query_id!r}: {error}") from error
            else:
                rows = start + np.array(search.shown if search.is_first_page else [], np.int64)
                plan = sorted_plan(np.zeros(len(rows)), np.zeros(len(rows)))
            yield rows, plan

    def _stage(self, order: Ints) -> Stage:
        """The top of `order` for each first page, or the served page if it was passed through."""
        top, lists, ranks = top_rows(self.offsets, ranks_needed(self._k))
        kept = (self.is_first_page & ~self.is_passed_through)[lists]
        served = self.is_passed_through[self._page[1]]
        rows, lists, ranks = (
            np.append(ours[kept], page[served])
            for ours, page in zip((order[top], lists, ranks), self._page, strict=True)
        )
        by_list = np.argsort(lists, kind="stable")
        stage = Stage.of(rows[by_list], lists[by_list], ranks[by_list], len(self.searches))
        return stage.cut(ranks_needed(self._k))

    def _by_row(self, by_search: Iterable[Sequence[float]]) -> Floats:
        """Logged numbers, with NaN for the rows that have none."""
        values = np.full(self.offsets[-1], np.nan)
        for start, logged in zip(self.offsets.tolist(), by_search, strict=False):
            values[start : start + len(logged)] = logged
        return values


def blocks_of(units: Iterable[str]) -> Ints:
    return np.array([zlib.crc32(unit.encode()) % BLOCKS for unit in units])


def _distinct_groups(windows: list[Window]) -> tuple[dict[str, list[GroupValue]], Ints]:
    """Each attribute's value in the few distinct sets of values, and the set that each row has."""
    by_row = {
        name: np.fromiter(chain.from_iterable(window.groups[name] for window in windows), object)
        for name in windows[0].groups
    }
    sets = np.zeros(sum(len(window.ids) for window in windows), np.int64)
    for values in by_row.values():
        codes, _ = pd.factorize(values)
        sets, _ = pd.factorize(sets * (len(values) + 1) + codes + 1)
    one_row = np.empty(sets.max() + 1, np.int64)
    one_row[sets[::-1]] = np.arange(len(sets))[::-1]
    return {name: values[one_row].tolist() for name, values in by_row.items()}, sets


def _candidates(
    search: LoggedSearch, groups: Mapping[str, Any], reranker: "Reranker"
) -> Candidates:
    """A constraint by itself is tried on the utilities that were served."""
    window = search.window
    features = {
        name: np.array(values, object if any(isinstance(v, str) for v in values) else np.float64)
        for name, values in window.features.items()
    }
    return Candidates(
        np.array(window.engine_scores if reranker.model else window.utilities, np.float64),
        groups,
        features,
        ids=window.ids[: len(window.utilities)],
        pinned=window.pinned,
        tiers=window.tiers or None,
    )


def _joined(lists: Iterable[Iterable[int]]) -> Ints:
    return np.fromiter(chain.from_iterable(lists), np.int64)
