"""Fold batches into sums, whose size depends on the documents and queries but not on traffic.

A *measure* is something that a list hands out to its rows, such as exposure or first place. For
each measure, a group's sums are:

    got      what its rows got
    due      its share of what its lists handed out
    own      `got`, with each list weighted by the other groups' share of it
    fair     `due`, weighted alike: own / fair is Mantel and Haenszel's ratio, with lists as strata
    noise    the variance that `got` would have, were ranks dealt by lot
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from reranker.audit.arrays import Sums, part_of, sums
from reranker.audit.inputs.batch import Batch, Source, Stage, Targets
from reranker.audit.inputs.roster import GROUP_BITS, Roster
from reranker.audit.measures import per_query
from reranker.audit.measures.cells import Cells
from reranker.audit.rules import DAY, HOUR, RANKS_KEPT
from reranker.core.measures import Floats, Ints

BLOCKS = 512  # queries are dealt into this many blocks, whose spread gives the intervals
RAKINGS = 3  # rounds of iterative proportional fitting


class Measure(NamedTuple):
    got: Floats  # by row
    claims: Floats | None = None  # by row: what a row's due follows, if not the same for all


class Tally:
    """Some `Sums` for each stage and attribute. Where a key has two parts, the group comes last.

    | Kind        | Key                  |
    | "lists"     | query                |
    | "documents" | document             |
    | "groups"    | block and group      |
    | "queries"   | query and group      |
    | "ranks"     | rank and group       |
    | "hours"     | hour and group       |
    """

    def __init__(self) -> None:
        self._sums: defaultdict[tuple[str, str, str], Sums] = defaultdict(Sums)

    def get(self, kind: str, stage: str, attribute: str = "") -> Sums:
        return self._sums[kind, stage, attribute]

    def merge(self, other: "Tally", kind: str | None = None) -> None:
        for key, its_sums in other._sums.items():
            if kind in (None, key[0]):
                self._sums[key].merge(its_sums)

    def copy_stage(self, stage: str, name: str) -> None:
        for (kind, its_stage, attribute), its_sums in list(self._sums.items()):
            if its_stage == stage:
                self._sums[kind, name, attribute] = its_sums


def split_keys(keys: Ints) -> tuple[Ints, Ints]:
    """The two parts of each key, of which the second is a group."""
    return keys >> GROUP_BITS, keys & (2**GROUP_BITS - 1)


class BatchTally(Tally):
    """The sums of one batch."""

    def __init__(self, batch: Batch, source: Source) -> None:
        super().__init__()
        self._batch, self._source, self._rules = batch, source, source.rules
        self._size, self._k = len(batch.documents), source.rules.depth
        self._unpinned = np.ones(self._size) if batch.unpinned is None else batch.unpinned
        last_rank = max(int(stage.ranks.max(initial=0)) for stage in batch.stages.values())
        self._attention = self._rules.weights(max(int(batch.sizes.max()), last_rank + 1))
        self._stated = dict(self._stated_by_user())
        self._cells = {}
        given = [self._stated, batch.matches, *(stage.shares for stage in batch.stages.values())]
        for name, members in source.members.items():
            self._cells[name] = Cells(batch, members, [one[name] for one in given if name in one])

        self._real_top: Floats | None = None
        first_names: dict[int, str] = {}
        for name, stage in sorted(batch.stages.items(), key=lambda item: item[0] != source.real):
            if first_names.setdefault(id(stage), name) == name:
                self._add_stage(name, stage)
            else:
                self.copy_stage(first_names[id(stage)], name)

    def _add_stage(self, name: str, stage: Stage) -> None:
        batch, is_real = self._batch, name == self._source.real
        exposure = self._expected(stage, self._attention[stage.ranks])
        measures = self._measures(stage, exposure, is_real)
        top = measures["top_k"].got
        self._real_top = top if is_real else self._real_top
        by_list = self._of_lists(stage, exposure, top)
        by_document = {"count": batch.counted[batch.lists] * self._unpinned}
        by_document |= {"exposure": exposure, "top_k": top}
        if "outcome" in measures:
            by_document["chosen"], by_document["decided"] = measures["outcome"]  # type: ignore[assignment]

        # Against stated shares, who is in the list at all is a matter of chance too.
        has_shares = np.zeros(len(batch.sizes), bool)
        for shares in (*self._stated.values(), *stage.shares.values()):
            has_shares[shares.lists] = True
        by_list["stated"] = batch.counted * has_shares
        noises = {}
        for key, (got, claims) in measures.items():
            claims, total = self._unpinned if claims is None else claims, batch.per_list(got)
            is_uncentred = (has_shares & (key != "outcome")) | (key == "window")
            usual = part_of(total, batch.per_list(claims)) * ~is_uncentred
            luck = got - claims * usual.repeat(batch.sizes)
            by_document |= {f"luck {key}": luck} if self._source.has_repeats else {}
            squares = by_list[f"squares {key}"] = batch.per_list(luck * luck)
            noises[key] = part_of(squares * batch.sizes, total * (batch.sizes - ~is_uncentred))
        self.get("documents", name).add(batch.documents, by_document)
        self.get("lists", name).add(batch.queries, by_list)
        for members in self._source.members.values():
            self._add_groups(name, stage, members, measures, noises, exposure)
            self._add_ranks(name, stage, members)

    def _expected(self, stage: Stage, by_entry: Any) -> Floats:
        values = stage.expected(by_entry, self._size)
        return values if self._batch.unpinned is None else values * self._unpinned

    def _measures(self, stage: Stage, exposure: Floats, is_real: bool) -> dict[str, Measure]:
        batch, k = self._batch, self._k

        def between(first: int, last: float) -> Floats:
            return self._expected(stage, 1.0 * ((first <= stage.ranks) & (stage.ranks < last)))

        earned = exposure if stage.worth is None else exposure * stage.worth
        top = between(0, k or np.inf)
        measures = {"exposure": Measure(earned, stage.claims), "top_k": Measure(top)}
        if not all(members.is_crowded for members in self._source.members.values()):
            for key, depth in (("rank_1", 1), ("top_3", 3)):
                if depth < (k or np.inf):
                    measures[key] = Measure(between(0, depth))
            if k:  # of those who are not on page 1, so that being there is never a loss
                measures["page_2"] = Measure(between(k, 2 * k), self._unpinned - top)
        if is_real and batch.decisions is not None:
            is_decided = 1.0 * ~np.isnan(batch.decisions)
            measures["outcome"] = Measure(np.nan_to_num(batch.decisions), is_decided)
        if is_real and batch.retrieved is not None:
            measures["window"] = Measure(batch.retrieved * self._unpinned)
        return measures

    def _of_lists(self, stage: Stage, exposure: Floats, top: Floats) -> dict[str, Floats]:
        """Each measure of whole lists, with how many lists have it."""
        batch, (*_, members) = self._batch, self._source.members.values()
        values = per_query.relevance(batch, stage, top, self._k)
        if members.weights is None:
            values["ndkl"] = per_query.ndkl(batch, stage, members.kinds[batch.documents], self._k)
        if batch.labels is not None:
            target = per_query.target_exposure(batch, batch.labels, self._attention)
            values["expected_exposure_loss"] = batch.per_list((exposure - target) ** 2)
        if stage.cost is not None and stage.best_utility is not None:
            values |= {"cost_of_fairness": stage.cost, "best_utility": stage.best_utility}
        if self._real_top is not None and top is not self._real_top:
            new = batch.per_list(np.maximum(top - self._real_top, 0))
            values["places_changed"] = np.where(batch.counted > 0, new, np.nan)
        columns = {"searches": batch.counted, "promised": batch.counted * stage.is_promised}
        for key, by_list in values.items():
            columns |= {key: np.nan_to_num(by_list), f"with {key}": 1.0 * ~np.isnan(by_list)}
        return columns

    def _add_groups(
        self,
        name: str,
        stage: Stage,
        members: Roster,
        measures: dict[str, Measure],
        noises: dict[str, Floats],
        exposure: Floats,
    ) -> None:
        batch, attribute, cells = self._batch, members.attribute, self._cells[members.attribute]
        stated = self._stated.get(attribute, stage.shares.get(attribute))
        counted = batch.counted[cells.lists]
        columns = {"count": cells.counts * counted, "exposure": cells.total(exposure)}
        columns["pool"] = columns["count"]  # how many results its share would make
        raked = self._raked(stage) if members.is_intersection and stated is None else None
        if stated is not None or raked is not None:
            columns["pool"] = cells.share(raked, stated) * cells.of_list(columns["count"])
        for key, (got, claims) in measures.items():
            if key == "window" and attribute not in batch.matches:
                continue
            if members.is_crowded and key not in ("exposure", "top_k", "outcome"):
                continue
            its_shares = {"outcome": None, "window": batch.matches.get(attribute)}.get(key, stated)
            if raked is not None and key != "outcome":
                claims = raked if claims is None else raked * claims
            share = cells.share(claims, its_shares)
            total = columns["exposure"] if got is exposure else cells.total(got)
            due = share * cells.of_list(total)
            others = 1 - share if members.weights is None else 1.0
            columns |= {f"got {key}": total, f"due {key}": due, f"own {key}": total * others}
            columns |= {f"fair {key}": due * others, f"noise {key}": due * noises[key][cells.lists]}

        # Both kinds of due are kept, since the choice may turn on how many groups there will be.
        best_hits = cells.share(stage.claims, stated, "best_hit")
        columns["best_hit"] = best_hits * cells.of_list(columns["got exposure"])
        columns["all_hits"], columns["received"] = columns["due exposure"], columns["got exposure"]
        if batch.merit is not None:
            merit = np.nan_to_num(batch.merit)
            columns["merit"] = cells.total(merit) * counted
            columns["merit exposure"] = cells.total(exposure * ~np.isnan(batch.merit))
            columns["merit clicks"] = cells.total(exposure * merit)
        if self._source.median is not None and batch.scores is not None and not members.is_crowded:
            columns["above median"] = cells.total(
                (batch.scores > self._source.median).astype(float)
            )

        # A policy's promise is about these very queries, so only its draws are a matter of chance.
        lots = np.where(stage.is_promised, batch.draw_lots, batch.query_lots)
        self._add_details(name, members, columns, noises["top_k"])
        keys = cells.keys_by(lots % BLOCKS)
        if members.is_crowded:  # they have no blocks, and are summed at once to spare memory
            keys = np.arange(len(members.names))
            columns = {key: sums(cells.groups, x, len(keys)) for key, x in columns.items()}
        self.get("groups", name, attribute).add(keys, columns)

    def _raked(self, stage: Stage) -> Floats | None:
        """Each row's claim, such that intersections agree with the attributes' stated shares."""
        stated, claims = {**stage.shares, **self._stated}, np.ones(self._size)
        for attribute, shares in [*stated.items()] * RAKINGS:
            claims = self._cells[attribute].raked(claims, shares)
        return claims if stated else None

    def _add_details(
        self, name: str, members: Roster, columns: dict[str, Floats], noise: Floats
    ) -> None:
        """What groups were due and received in each query, and over time."""
        batch, cells = self._batch, self._cells[members.attribute]
        books = {key: columns[key] for key in ("count", "best_hit", "all_hits", "received")}
        by_query = books | {key: columns[key] for key in ("got top_k", "due top_k", "fair top_k")}
        by_query["variance"] = columns["fair top_k"] * noise[cells.lists]
        by_query["searches"] = batch.counted[cells.lists]
        # Of many groups, only the one whose statement is wanted is followed query by query.
        is_followed = members.mask([self._rules.about]) | (not members.is_crowded)
        kept = np.flatnonzero(is_followed[cells.groups])
        by_query = {key: values[kept] for key, values in by_query.items()}
        keys = cells.keys_by(batch.queries)[kept]
        self.get("queries", name, members.attribute).add(keys, by_query)
        if batch.seconds is not None and name == self._source.real:
            has_policy = np.broadcast_to(batch.has_policy, len(batch.sizes))[cells.lists]
            books["promised"] = books["all_hits"] * has_policy
            books["delivered"] = books["received"] * has_policy
            step = DAY if members.is_crowded else HOUR
            hours = (np.maximum(batch.seconds, 0) // step * step // HOUR).astype(np.int64)
            self.get("hours", name, members.attribute).add(cells.keys_by(hours), books)
            if members is next(iter(self._source.members.values())):
                keys = (np.maximum(batch.seconds, 0) // HOUR).astype(np.int64)
                self.get("hours", name).add(keys, {"searches": batch.counted})

    def _add_ranks(self, name: str, stage: Stage, members: Roster) -> None:
        rows, ranks, chances = stage.places(stage.ranks < RANKS_KEPT)
        positions, groups, weights = members.of(self._batch.documents[rows])
        held = (chances * self._unpinned[rows])[positions] * weights
        width = len(members.names)
        totals = sums(ranks[positions] * width + groups, held)
        ranks, groups = np.divmod(np.flatnonzero(totals), max(width, 1))
        keys = ranks << GROUP_BITS | groups
        self.get("ranks", name, members.attribute).add(keys, {"held": totals[totals != 0]})

    def _stated_by_user(self) -> Iterator[tuple[str, Targets]]:
        """The same in every list. Groups with no share divide the rest by their documents."""
        lists = np.arange(len(self._batch.sizes))
        for attribute, members in self._source.members.items():
            values = np.zeros(len(members.names))
            for name, share in self._rules.shares.items():
                values += share * members.mask([name])
            if values.any():
                _, groups, weights = members.of(np.arange(len(members.kinds)))
                sizes = sums(groups, weights, len(values)) * (values == 0)
                values += part_of(max(1 - values.sum(), 0) * sizes, sizes.sum())
                groups = np.flatnonzero(values)
                entries = lists.repeat(len(groups)), np.tile(groups, len(lists))
                shares = np.tile(values[groups] / values.sum(), len(lists))
                yield attribute, Targets(*entries, shares, True)
