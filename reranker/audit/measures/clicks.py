"""What logged clicks say of relevance, and of the clicks that each stage would get."""

from collections import defaultdict
from dataclasses import astuple

import numpy as np

from reranker.audit.arrays import Sums
from reranker.audit.inputs.batch import Batch, Source
from reranker.audit.inputs.roster import GROUP_BITS
from reranker.audit.measures.tally import BLOCKS, Tally
from reranker.core.measures import Floats, Ints

PAIR_BITS = 32  # a *pair* is a query and a document, as one number
CLICK_FIGURES = ("clicks_change", "clicks_change_low", "clicks_change_high", "unsupported_share")


class ClickLog:
    """Clicks can be corrected for position only once the whole log is read."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._shown: list[tuple[Ints, Ints, Floats]] = []  # pairs, ranks and clicks
        self._pairs = Sums()  # each one's results, and its exposure in each stage
        self._places: defaultdict[tuple[str, int], Sums] = defaultdict(Sums)  # by stage and rank

    def add(self, batch: Batch) -> None:
        if batch.clicks is None or batch.page_sizes is None:
            return
        pairs = batch.queries[batch.lists] << PAIR_BITS | batch.documents
        columns = {"": batch.counted[batch.lists]}
        for name, stage in batch.stages.items():
            attention = self._source.rules.weights(int(stage.ranks.max(initial=0)) + 1)
            columns[name] = stage.expected(attention[stage.ranks], len(pairs))
            on_page = stage.ranks < batch.page_sizes[batch.lists[stage.rows]]
            rows, ranks, chances = stage.places(on_page)
            for rank in np.unique(ranks).tolist():
                here = ranks == rank
                self._places[name, rank].add(pairs[rows[here]], {"chance": chances[here]})
            if name == self._source.real:
                rows = stage.rows[on_page]
                self._shown.append((pairs[rows], stage.ranks[on_page], batch.clicks[rows]))
        self._pairs.add(pairs, columns)

    def finish(self, tally: Tally, as_merit: bool) -> dict[str, dict[str, float]]:
        """Each stage's change in clicks. `as_merit` also gives `tally` the sums of relevance."""
        if not any(clicks.any() for *_, clicks in self._shown):
            return {}
        from reranker.clicks.estimate import ClickModel  # slow to import

        source, known = self._source, self._pairs.keys
        pairs, ranks, clicks = map(np.concatenate, zip(*self._shown, strict=True))
        queries, documents = np.divmod(known, 2**PAIR_BITS)
        pairs = np.searchsorted(known, pairs)
        model = ClickModel.fit(queries, pairs, ranks, clicks, source.rules.attention)
        source.notes.append(model.note)
        looks = {stage: np.zeros((2, len(known) + 1)) for stage in source.standards}
        for (stage, rank), places in self._places.items():
            if stage in looks:
                pairs = np.searchsorted(known, places.keys)
                looks[stage] += model.looks_in(pairs, np.full(len(pairs), rank), places["chance"])

        changes, merit = {}, np.nan_to_num(model.rates)
        for stage in looks:
            found = model.change(looks[stage], looks[str(source.real)])
            changes[stage] = dict(zip(CLICK_FIGURES, astuple(found), strict=True))
            columns = {
                "merit": self._pairs[""] * merit,
                "merit exposure": self._pairs[stage] * ~np.isnan(model.rates),
                "merit clicks": self._pairs[stage] * merit,
            }
            for attribute, members in source.members.items() if as_merit else ():
                at, groups, weights = members.of(documents)
                keys = queries[at] % BLOCKS << GROUP_BITS | groups
                by_member = {name: values[at] * weights for name, values in columns.items()}
                tally.get("groups", stage, attribute).add(keys, by_member)
                source.merit = "the clicks"
        return changes
