"""One attribute's groups under one stage: their totals, and their ratios allowing for chance."""

from functools import cached_property
from typing import Any

import numpy as np

from reranker.audit.arrays import part_of, sums
from reranker.audit.inputs.batch import Source
from reranker.audit.measures import chance
from reranker.audit.measures.chance import Ratios
from reranker.audit.measures.tally import Tally, split_keys
from reranker.core.measures import Floats, ratio

SMALL = 0.02  # a group with less of the results need not be judged by itself
STRAY_DOCUMENTS = 30  # a small group with fewer may be a typing error
# A reference is one of the largest groups, or has this share of the results and these documents.
REFERENCE_SHARE, REFERENCE_DOCUMENTS = 0.05, 100
MIN_DUE = 10  # first places: among many groups, one that is due less is not judged
MOSTLY = 0.9
CERTAIN = 1e9  # the count that a due stands for, which has no chance in it
# Each of these compares one sum over another, across all lists, and has the luck of a measure.
POOLED = {
    "exposure_ratio": ("exposure", "pool", "exposure"),
    "impact_ratio": ("got top_k", "pool", "top_k"),
    "disparate_treatment_ratio": ("merit exposure", "merit", "exposure"),
    "disparate_impact_ratio": ("merit clicks", "merit", "exposure"),
}


class GroupRates:
    """Arrays have an entry for each group and, after those, for each pool of small groups."""

    def __init__(self, tally: Tally, stage: str, attribute: str, source: Source) -> None:
        self.tally, self.stage, self.source = tally, stage, source
        self.members, self.standard = source.members[attribute], source.standards[stage]
        self.due = self.standard.due_of(attribute, self.members.is_crowded, source.rules)
        self.size = len(self.members.names)
        self._sums = tally.get("groups", stage, attribute)
        self.by_document, self.by_list = tally.get("documents", stage), tally.get("lists", stage)
        self._blocks: dict[str, Floats] = {}
        positions, groups, weights = self.memberships = self.members.of(self.by_document.keys)
        results = self.by_document["count"][positions]
        counts, documents = (sums(groups, weights * x, self.size) for x in (results, results > 0))
        self._pools = _pools(counts, documents, self.members.is_crowded)
        self.names = [*self.members.names, *self._pools]
        self.counts, self.documents = self.with_pools(counts), self.with_pools(documents).round()
        self.shares = np.nan_to_num(self.shares_of("pool"))

        # Weights from probabilities add variance, and pull two groups in opposite directions.
        noisy = results if self.members.weights is None else results * weights * (2 * weights - 1)
        noise = self.with_pools(sums(groups, noisy, self.size))
        repeated = self.with_pools(sums(groups, noisy * results, self.size))
        self._inflation = np.maximum(part_of(noise, self.counts), 1)
        self._repeats = np.maximum(part_of(repeated, noise), 1)
        self._repetition: dict[str, tuple[float, float]] = {}

    def has(self, column: str) -> bool:
        return column in self._sums

    def by_block(self, column: str) -> Floats:
        if column not in self._blocks:
            blocks, groups = split_keys(self._sums.keys)
            blocks = blocks * (not self.members.is_crowded)
            width = int(blocks.max(initial=0)) + 1
            totals = sums(groups * width + blocks, self._sums[column], self.size * width)
            self._blocks[column] = self.with_pools(totals.reshape(self.size, width))
        return self._blocks[column]

    def total(self, column: str) -> Floats:
        return np.asarray(self.by_block(column).sum(axis=1))

    def shares_of(self, column: str) -> Floats:
        return ratio(self.total(column), self.total(column)[: self.size].sum())

    def of_documents(self, values: Floats) -> Floats:
        """Each group's total of a value that has an entry for each of `by_document`."""
        positions, groups, weights = self.memberships
        return self.with_pools(sums(groups, values[positions] * weights, self.size))

    def share_of_searches(self, column: str) -> float:
        return float(self.by_list[column].sum() / max(self.by_list["searches"].sum(), 1))

    @cached_property
    def is_promised(self) -> bool:
        """Whether a policy evened these groups in nearly all searches."""
        is_evened = self.standard.intersect or not self.members.is_intersection
        return is_evened and self.share_of_searches("promised") >= MOSTLY

    @property
    def is_pages_only(self) -> bool:
        """Whether only the selected are in the data, so that nothing is a rate of selection."""
        selected, count = (self.by_document[name].sum() for name in ("top_k", "count"))
        return bool(self.source.cut and selected >= MOSTLY * count)

    @cached_property
    def named(self) -> Any:
        """The groups that the user named, or that are sizeable in the catalogue."""
        rules = self.source.rules
        total = sum(rules.catalogue.values())
        sizeable = [name for name, size in rules.catalogue.items() if not _is_stray(size, total)]
        names = [*rules.expected_groups, *rules.protected, *rules.shares, *sizeable]
        return self.mask([*names, rules.reference])

    def mask(self, names: Any) -> Any:
        return np.pad(self.members.mask(names), (0, len(self._pools)))

    @cached_property
    def compared(self) -> Any:
        """The groups that take part in the ratios."""
        if min_count := self.source.rules.min_count:
            return (self.counts >= min_count) | (self.named & (self.counts == 0))
        is_stray = _is_stray(self.documents, self.documents[: self.size].sum())
        if self.members.is_crowded:
            is_stray &= self.total(self.due) < MIN_DUE
        is_matched = self.shares_of("due window") > SMALL
        return self.named | is_matched | ((self.counts > 0) & ~is_stray)

    @cached_property
    def references(self) -> Any:
        """The groups that are large enough for their rate to be a steady yardstick."""
        if (stated := self.mask([self.source.rules.reference])).any():
            return stated
        documents = self.documents * self.compared * (np.arange(len(self.names)) < self.size)
        second, largest = np.sort(np.append(documents, [0, 0]))[-2:]
        is_sizeable = (self.shares >= REFERENCE_SHARE) & (documents >= REFERENCE_DOCUMENTS)
        return (documents > 0) & (is_sizeable | (documents >= min(second, largest / 2)))

    def reference(self, rates: Floats, avoided: Any = False) -> int | None:
        """The possible reference with the highest rate."""
        candidates = self.references & (rates > 0)
        if (candidates & ~np.asarray(avoided)).any():
            candidates = candidates & ~np.asarray(avoided)
        are_several = np.count_nonzero((self.compared & ~np.isnan(rates))[: self.size]) > 1
        if not (are_several and candidates.any()):
            candidates = are_several & self.compared & (rates > 0)
        return int(np.where(candidates, rates, -1).argmax()) if candidates.any() else None

    def over_reference(self, rates: Floats) -> Floats:
        at = self.reference(rates)
        ratios = np.where(self.compared, rates / (np.nan if at is None else rates[at]), np.nan)
        return ratios.round(12)  # or arithmetic's last digit could push an exact 0.8 under the line

    def pooled(self, name: str, promise: float = 1.0, avoided: Any = False) -> Ratios:
        """One of the `POOLED` ratios."""
        top, bottom, measure = POOLED[name]
        got, base = self.by_block(top), self.by_block(bottom)
        scale = part_of(self.total("got " + measure)[: self.size].sum(), got[: self.size].sum())
        base = base * scale * part_of(got[: self.size].sum(), base[: self.size].sum())
        return self._ratios(measure, got * scale, base, base.sum(axis=1), promise, avoided)

    def within(self, measure: str, promise: float = 1.0, avoided: Any = False) -> Ratios:
        """Groups compared only inside each list, so the lengths of their lists do not matter."""
        own, fair = self.by_block(f"own {measure}"), self.by_block(f"fair {measure}")
        due = self.total(f"due {measure}")
        if self.standard.over_traffic and measure == "exposure":  # a ledger evens plain totals
            own, fair = self.by_block("received"), self.by_block("all_hits")
        elif self.members.weights is None:  # a list that holds one group tells nothing
            others = 1 - part_of(due, due[: self.size].sum())
            others[self.size :] = 1
            due = part_of(fair.sum(axis=1), others)
        return self._ratios(measure, own, fair, due, promise, avoided)

    def of_due(self, promise: float = 1.0) -> Ratios:
        """What each group received, over what it was due."""
        got, due = self.by_block("received"), self.by_block(self.due)
        return self._ratios("exposure", got, due, due.sum(axis=1), promise, None)

    def repetition(self, measure: str) -> tuple[float, float]:
        """How much of a document's luck comes again in its next result, and its usual results."""
        if measure not in self._repetition:
            results, luck = self.by_document["count"], self.by_document[f"luck {measure}"]
            repeats = float(results @ results / max(results.sum(), 1))
            squares = self.by_list[f"squares {measure}"].sum()
            lasting = part_of(luck @ luck - squares, squares * (repeats - 1))
            self._repetition[measure] = float(np.clip(lasting, 0, 1)), repeats
        return self._repetition[measure]

    def _ratios(
        self, measure: str, got: Floats, base: Floats, size: Floats, promise: float, avoided: Any
    ) -> Ratios:
        """Compare the rates got / base, which are by block. `size` is the total that a rate of 1
        stands for. With `avoided` None, rates are compared with 1 and not with a reference."""
        rates = np.maximum(ratio(got.sum(axis=1), base.sum(axis=1) * (size > 1e-9)), 0)
        at = None if avoided is None else self.reference(rates, avoided)
        if at is None and avoided is not None:
            blank = np.full(len(rates), np.nan)
            return Ratios(blank, blank, blank, blank, None, False, False)
        totals = np.nan_to_num(rates) * size
        other_size, other = (CERTAIN, CERTAIN) if at is None else (size[at], totals[at])

        def with_reference(lumps: Floats) -> Floats:
            its = 0.0 if at is None else lumps[at]
            return np.maximum((lumps * other_size + its * size) / (other_size + size), 1e-6)

        # The lumps if ranks were dealt by lot: to each result afresh, or to documents for good.
        noise = part_of(self.total(f"noise {measure}"), self.total(f"due {measure}"))
        noise *= self._inflation
        afresh = with_reference(noise)
        lasting = with_reference(noise * (1 + self.repetition(measure)[0] * (self._repeats - 1)))

        # The lump that the blocks show, with one block's worth of doubt for where they are few.
        blocks = np.maximum(part_of(base.sum(axis=1) ** 2, (base**2).sum(axis=1)), 1)
        swings = part_of(got - np.nan_to_num(rates)[:, None] * base, got.sum(axis=1)[:, None])
        squares = ((swings - (0 if at is None else swings[at])) ** 2).sum(axis=1)
        seen = squares * totals * other / (totals + other) * (1 + 3 / blocks)
        usual = afresh if self.is_promised else lasting
        lump = np.where(totals > 0, seen + usual / blocks, usual)
        by_queries = lump
        if not self.is_promised:  # the luck of documents counts as far as pages let it through
            lump = np.maximum(lump, np.minimum(lump / afresh, 1) * lasting)
        # For an alarm, what chance could do counts even where these blocks show less of it.
        least = afresh if self.is_promised and measure == "exposure" else lasting
        alarm_lump = np.maximum(seen + lasting / blocks, least)
        if self.members.is_crowded:  # there are no blocks
            lump, alarm_lump = usual, least

        odds = size / other_size
        low, high = (ratio(end, odds) for end in chance.interval(totals / lump, other / lump))
        surprise = chance.surprise(totals / alarm_lump, other / alarm_lump, promise * odds)
        value = rates / (1 if at is None else rates[at])
        if at is not None:
            low[at] = high[at] = 1
        value, low, high, surprise = np.where(self.compared, [value, low, high, surprise], np.nan)
        has_interval = self.members.is_crowded or np.count_nonzero(base.any(axis=0)) > 1
        is_repetitive = bool((lump > 2 * by_queries)[self.compared].any())
        value, low, high = np.round([value, low, high], 12)
        return Ratios(value, low, high, surprise, at, bool(has_interval), is_repetitive)

    def with_pools(self, by_group: Floats) -> Floats:
        pooled = [by_group[None, pool].sum(axis=1) for pool in self._pools.values()]
        return np.concatenate([by_group, *pooled])


def _pools(counts: Floats, documents: Floats, is_crowded: bool) -> dict[str, Any]:
    """Each small group proves nothing, but together they can.

    Many groups are pooled by their number of documents, into about thirds of the results.
    """
    if not is_crowded:
        is_small = (counts > 0) & (counts < SMALL * counts.sum())
        return {"the small groups": is_small} if is_small.sum() > 1 else {}
    order = np.argsort(documents)
    thirds = np.searchsorted(counts[order].cumsum(), counts.sum() * np.array([1, 2]) / 3)
    tiers = np.where(counts > 0, np.searchsorted(documents[order[thirds]], documents), -1)
    pools = {}
    for tier in np.unique(tiers[tiers >= 0]):
        least, most = (f"{end(documents[tiers == tier]):,.0f}" for end in (np.min, np.max))
        size = least if least == most else f"{least} to {most}"
        pools[f"groups with {size} document{'s' * (size != '1')}"] = tiers == tier
    return pools


def _is_stray(documents: Any, total: float) -> Any:
    return (documents < STRAY_DOCUMENTS) & (documents < SMALL * total)
