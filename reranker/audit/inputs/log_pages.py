"""Turn some of a log's pages into a batch: what was served, and the orders beside it."""

import zlib
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from reranker.audit.arrays import offsets_of
from reranker.audit.inputs.batch import Batch, Source, Stage, Tag, Targets
from reranker.audit.inputs.what_ifs import Plan, estimator, what_if
from reranker.core.groups import JOINER
from reranker.core.measures import Floats, Ints, rank_order, top_rows
from reranker.core.policy import position_weights
from reranker.impressions import Impression, Served, Window

if TYPE_CHECKING:
    from reranker.audit.inputs.replay import Replay

ENGINE, MODEL, DRAWN, SERVED = "retrieval", "model", "fair", "served"  # a record's orders
MERIT_BASED = ("disparate_treatment", "disparate_impact", "individual")

Ranking = tuple[Sequence[int], Sequence[int]]  # positions in a window, and their ranks


@dataclass(slots=True)
class LogPage:
    """One page that a visitor got."""

    record: Impression
    seconds: float
    clicked: list[int]  # ranks
    window: Window
    documents: Ints  # the window's, and then any hits from outside it
    shown: list[int]  # the page, as positions in `documents`
    query: int = 0

    @property
    def served(self) -> Served:
        return self.record.evenrank


def logged_name(stage: str, what_ifs: Container[str]) -> str:
    """One of a record's orders gives up its short name to a what-if."""
    return f"logged {stage}" if stage in what_ifs else stage


def is_constrained(served: Served) -> bool:
    """Whether a policy ordered this search, live or in shadow mode."""
    return (
        bool(served.ranking)
        and served.status not in ("skipped", "degraded")
        and served.policy.get("constraint") != "none"
    )


def is_passed_through(served: Served) -> bool:
    """Whether no policy would order this search, as when the visitor chose a sort."""
    policy_could = ("control", "shadow", "no_constraint")
    return served.status == "skipped" and served.reason not in policy_could and not served.ranking


class LogRows:
    """Some pages as flat arrays, with a row for each document of each window."""

    def __init__(self, pages: list[LogPage], log: Source) -> None:
        self._pages, self._log, self._is_regrouped = pages, log, log.is_regrouped
        self._served = [page.served for page in pages]
        self._sizes = np.array([len(page.documents) for page in pages])
        self._offsets = offsets_of(self._sizes)
        self._documents = np.concatenate([page.documents for page in pages])
        self._is_first = np.array([not served.offset for served in self._served])
        self._utilities = self._by_row(page.window.utilities for page in pages)
        self._as_served = [self._served_ranking(page) for page in pages]

    def batch(self, tag: Tag, replays: "Mapping[str, Replay]") -> Batch:
        pages, served, starts = self._pages, self._served, self._offsets.tolist()
        stages = {logged_name(name, replays): one for name, one in self._logged_stages().items()}
        is_relevance = [s.model or s.policy.get("constraint") in MERIT_BASED for s in served]
        merit = self._where(is_relevance, self._utilities, np.nan)
        what_ifs = {name: replay.reranker for name, replay in replays.items()}
        for name, replay in replays.items():
            stages[name], utilities = self._what_if(name, replay, tag)
            merit = utilities if name == estimator(what_ifs) else merit

        unpinned, clicks = np.ones(len(self._documents)), np.zeros(len(self._documents))
        for start, page in zip(starts, pages, strict=False):
            for at in page.window.pinned:
                unpinned[start + at] = 0
            for rank in page.clicked:
                clicks[start + page.shown[rank - page.served.offset]] = 1
        matches = [s.matches.groups if s.matches else {} for s in served]
        retrieved = np.array([page.window.retrieved or len(page.window.ids) for page in pages])
        in_window = top_rows(self._offsets, None)[2] < retrieved.repeat(self._sizes)
        has_clicks = self._is_first & [not is_passed_through(one) for one in served]
        return Batch(
            tag=tag,
            offsets=self._offsets,
            stages=stages,
            queries=np.array([page.query for page in pages]),
            query_lots=_lots(query_key(page) for page in pages),
            draw_lots=_lots(f"{p.served.draw or p.record.query_id} {query_key(p)}" for p in pages),
            counted=self._is_first.astype(np.float64),
            seconds=np.array([page.seconds for page in pages]),
            page_sizes=has_clicks * [len(page.shown) for page in pages],
            has_policy=np.array([is_constrained(s) or s.status == "degraded" for s in served]),
            matches=self._shares(matches, even_if_absent=True),
            documents=self._documents,
            unpinned=None if unpinned.all() else unpinned,
            retrieved=self._where(matches, in_window, 0.0),
            scores=self._utilities,
            merit=merit,
            clicks=clicks if self._log.actions else None,
        )

    def _logged_stages(self) -> dict[str, Stage]:
        """Where a stage is another one in every search, it is the same object."""
        served = self._served
        constraints = [None if self._is_regrouped else s.policy.get("constraint") for s in served]
        has_merit = [name in MERIT_BASED for name in constraints]
        merit = np.nan_to_num(self._utilities, nan=1)
        owed: dict[str, Any] = {
            "claims": self._where(has_merit, merit, 1.0),
            "worth": self._where([name == "disparate_impact" for name in constraints], merit, 1.0),
            "shares": self._shares(list(map(_stated_shares, self._pages)), even_if_absent=False),
        }
        by_utility = rank_order(self._utilities, self._offsets)
        best, cost = self._costs(by_utility)

        def planned(stage: Stage, counts: Any) -> Stage:
            counts = counts & np.array(list(map(is_constrained, served)))
            return replace(
                stage,
                is_promised=counts & (not self._is_regrouped),
                best_utility=np.where(counts, best, np.nan),
                cost=np.where(counts, cost, np.nan),
            )

        is_live = np.array([not one.shadow for one in served])
        stages = {SERVED: planned(self._stage(self._as_served, owed), is_live)}
        stages[ENGINE] = self._reordered(map(range, self._sizes.tolist()), owed)
        stages[MODEL], stages[DRAWN] = stages[ENGINE], stages[SERVED]
        if any(one.model for one in served):
            within_lists = by_utility - self._offsets[:-1].repeat(self._sizes)
            stages[MODEL] = self._reordered(np.split(within_lists, self._offsets[1:-1]), owed)
        if not is_live.all():
            stages[DRAWN] = planned(self._reordered((s.ranking for s in served), owed), True)
        return stages

    def _costs(self, by_utility: Ints) -> tuple[Floats, Floats]:
        """For each first page: the utility of sorting, and how much of it the policy gave up."""
        utilities, firsts = np.nan_to_num(self._utilities), self._offsets[:-1]
        exposure = self._by_row(page.window.exposure for page in self._pages)
        policy = self._log.policy or {}
        curve = position_weights(
            policy.get("attention"), self._sizes.max(), policy.get("depth", 10)
        )
        attention = curve[top_rows(self._offsets, None)[2]]
        best = np.add.reduceat(utilities[by_utility] * attention, firsts)
        kept = np.add.reduceat(utilities * np.nan_to_num(exposure), firsts)
        has_plan = self._is_first & ~np.isnan(exposure[firsts])
        cost = np.where(has_plan, np.maximum(best - kept, 0), np.nan)
        return np.where(has_plan & (utilities.min() >= 0), best, np.nan), cost

    def _served_ranking(self, page: LogPage) -> Ranking:
        """The hits and, past the depth, those that the next page would show."""
        served, rules = page.served, self._log.rules
        if served.offset:
            shown = page.shown[: (rules.depth or rules.ranks_needed) - served.offset]
            return shown, range(served.offset, served.offset + len(shown))
        shown, start = page.shown[: rules.ranks_needed], rules.depth or rules.ranks_needed
        start, order = max(start, len(shown)), served_order(served, page.window)
        later = [at for at in order[start : rules.ranks_needed] if at not in shown]
        return [*shown, *later], [*range(len(shown)), *range(start, start + len(later))]

    def _reordered(self, orders: Iterable[Any], owed: Mapping[str, Any]) -> Stage:
        """Each first page in another order. A page that the engine ordered stays as it was."""
        rankings: list[Ranking] = []
        for served, as_served, order in zip(self._served, self._as_served, orders, strict=True):
            top = [] if served.offset else order[: self._log.rules.ranks_needed]
            rankings.append((top, range(len(top))) if served.ranking else as_served)
        return self._stage(rankings, owed)

    def _stage(self, rankings: list[Ranking], owed: Mapping[str, Any]) -> Stage:
        sizes = [len(ranks) for _, ranks in rankings]
        positions, ranks = (
            np.fromiter(chain.from_iterable(lists), np.int64)
            for lists in zip(*rankings, strict=True)
        )
        return Stage(positions + self._offsets[:-1].repeat(sizes), ranks, offsets_of(sizes), **owed)

    def _what_if(self, name: str, replay: "Replay", tag: Tag) -> tuple[Stage, Floats]:
        singles = {key: one for key, one in self._log.members.items() if not one.is_intersection}
        groups = {key: one.values(self._documents) for key, one in singles.items()}
        counts = {key: len(one.names) for key, one in singles.items()}
        reranker, starts, plans = replay.reranker, self._offsets[:-1], []
        for page, start, (shown, _) in zip(self._pages, starts, self._as_served, strict=True):
            size = len(page.window.ids)
            lacks_features = reranker.model and not page.served.ranking
            if page.served.offset or is_passed_through(page.served) or lacks_features or not size:
                rows = start + np.array([] if page.served.offset else shown, np.int64)
                top, unknown = np.arange(len(rows))[None], np.full(len(rows), np.nan)
                plan = Plan(top, np.ones(1), None, unknown, "skipped")
            else:
                rows = np.arange(start, start + size)
                its_groups = {key: values[start : start + size] for key, values in groups.items()}
                planned = replay.plan(page.record, page.window, its_groups, counts)
                plan = Plan.of(planned, self._log.rules.ranks_needed)
            plans.append((rows, plan))
            if reranker.policy is not None and not (page.served.offset or tag.is_earlier):
                self._log.statuses[name][plan.status] += 1
        return what_if(reranker, plans, len(self._documents))

    def _shares(
        self, stated: Sequence[Mapping[str, Any]], even_if_absent: bool
    ) -> dict[str, Targets]:
        """From each list's weights, by attribute and group. Those over 1 in all are relative."""
        shares = {}
        for attribute, members in self._log.members.items():
            if self._is_regrouped or (even_if_absent and members.is_crowded):
                continue
            entries = []
            for number, by_attribute in enumerate(stated):
                given = by_attribute.get(attribute, {})
                known = [(at, x) for name, x in given.items() if (at := members.number(name)) >= 0]
                total = max(1, sum(weight for _, weight in known))
                entries += [(number, group, weight / total) for group, weight in known]
            if entries:
                lists, groups, values = map(np.array, zip(*entries, strict=True))
                shares[attribute] = Targets(lists, groups, values, even_if_absent)
        return shares

    def _where(self, by_list: Sequence[Any], by_row: Any, otherwise: float) -> Floats | None:
        """`by_row` in the lists that are marked; None if none is."""
        marked = np.array(list(map(bool, by_list)))
        return np.where(marked.repeat(self._sizes), by_row, otherwise) if marked.any() else None

    def _by_row(self, by_page: Iterable[Sequence[float]]) -> Floats:
        """Logged numbers, with NaN for the rows that have none."""
        values = np.full(len(self._documents), np.nan)
        for start, logged in zip(self._offsets.tolist(), by_page, strict=False):
            values[start : start + len(logged)] = logged
        return values


def served_order(served: Served, window: Window) -> Sequence[int]:
    return served.ranking if served.ranking and not served.shadow else range(len(window.ids))


def query_key(page: LogPage) -> str:
    """Searches with no words, such as category pages, are told apart by their first hits."""
    words = " ".join(page.record.user_query.casefold().split())
    return f"{page.served.index} {words or page.window.ids[:3]}"


def _stated_shares(page: LogPage) -> Mapping[str, Any]:
    """A policy's shares by attribute. Those that name none are for the intersection of all."""
    shares = page.served.policy.get("shares") or {}
    if all(isinstance(value, dict) for value in shares.values()):
        return shares
    return {JOINER.join(page.window.groups): shares}


def _lots(names: Iterable[str]) -> Ints:
    return np.array([zlib.crc32(name.encode()) for name in names])
