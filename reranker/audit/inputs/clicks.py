"""Learn from a click log how often each rank is seen, and each document clicked when seen."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from indexer.basics.groups import group_key
from indexer.errors import EvenrankError
from reranker.audit.inputs.runs import RunTable
from reranker.audit.measures.batch import sums
from reranker.clicks import fit_position_bias
from reranker.core.measures import Floats, Ints, discounts, ratio
from reranker.core.policy import Attention
from reranker.impressions import Impression

MAX_POSITION = 1000  # deeper results are as good as never seen


@dataclass(frozen=True)
class ClickModel:
    """A *pair* is a query and a document. `ClickRates` explains the two rows of each array."""

    attention: Floats  # (2, ranks)
    rates: Floats  # (2, pairs + 1); the last, like any pair that was never shown, is NaN
    note: str

    @classmethod
    def fit(
        cls, pairs: Ints, ranks: Ints, shown: Floats, clicks: Floats, size: int, stated: Attention
    ) -> "ClickModel":
        """From the showings and clicks of each pair at each rank (from 0), of `size` pairs."""
        if not clicks.any():
            raise EvenrankError(
                "No result that was shown has a click. Check that the clicks have the ids of "
                "the searches and of their results."
            )
        bias = fit_position_bias(pairs, ranks + 1, shown, clicks)
        curve, error = bias.attention, bias.error
        note = "Clicks are corrected for position, with attention estimated from the log."
        if bias.reason and stated is not None:
            curve = fit_position_bias(pairs, ranks + 1, shown, clicks, stated).attention
            note = "Clicks are corrected for position, with the attention that was stated."
        elif bias.reason:
            # Halfway between the two usual curves, with each one standard error away.
            gentle, steep = discounts(len(curve)), 1 / np.arange(1, len(curve) + 1)
            curve, error = np.sqrt(gentle * steep), np.log(gentle / steep) / 2
            note = (
                f"The log cannot tell how attention falls with rank: {bias.reason}. Clicks are "
                "corrected with a usual curve, and their intervals widened. State your own "
                "with --attention."
            )
        attention = np.array([curve, curve * np.exp(-error)])
        rates = [
            ratio(sums(pairs, clicks, size + 1), sums(pairs, shown * seen[ranks], size + 1))
            for seen in attention
        ]
        return cls(attention, np.array(rates), note)


class TableClicks:
    """The click model of a flat log, with each row's pair and each list's page size."""

    def __init__(self, run: RunTable, clicked: Floats, stated: Attention) -> None:
        self.pairs = run.pairs()
        shown = run.own_order(run.whole, MAX_POSITION)
        cells, cell_of = np.unique(
            self.pairs[shown.rows] * MAX_POSITION + shown.ranks, return_inverse=True
        )
        pairs, ranks = np.divmod(cells, MAX_POSITION)
        showings, clicks = sums(cell_of, None, 0), sums(cell_of, clicked[shown.rows], 0)
        size = int(self.pairs.max()) + 1
        self.model = ClickModel.fit(pairs, ranks, showings, clicks, size, stated)
        last_ranks = np.append(-1, shown.ranks)[shown.offsets[1:]]
        self.page_sizes = np.where(np.diff(shown.offsets) > 0, last_ranks + 1, 0)


class LogClicks:
    """The click model of the proxy's log. `clicked` has the ids clicked under each query_id."""

    def __init__(
        self,
        records: Iterable[Impression],
        clicked: Mapping[str, Collection[str]],
        stated: Attention,
    ) -> None:
        self.clicked = clicked
        self._pairs: dict[tuple[str, str | None], dict[str, int]] = {}
        showings: Counter[tuple[int, int]] = Counter()
        clicks: Counter[tuple[int, int]] = Counter()
        size = 0
        for record in records:
            pairs = self._pairs.setdefault(_query(record), {})
            its_clicks = clicked.get(record.query_id, ())
            ranks = range(record.evenrank.offset, MAX_POSITION)
            for rank, docno in zip(ranks, record.query_response_hit_ids, strict=False):
                if docno not in pairs:
                    pairs[docno], size = size, size + 1
                showings[pairs[docno], rank] += 1
                if docno in its_clicks:
                    clicks[pairs[docno], rank] += 1
        cell_pairs, cell_ranks = np.array(list(showings), np.int64).reshape(-1, 2).T
        self.model = ClickModel.fit(
            cell_pairs,
            cell_ranks,
            np.array(list(showings.values()), np.float64),
            np.array([clicks[cell] for cell in showings], np.float64),
            size,
            stated,
        )

    def pairs(self, record: Impression, ids: Sequence[str]) -> list[int]:
        """The pair of each document of a search; -1 if it was never shown for that query."""
        pairs = self._pairs.get(_query(record), {})
        return [pairs.get(docno, -1) for docno in ids]

    def count(self, record: Impression) -> int:
        """How many of a page's hits were clicked."""
        clicked = self.clicked.get(record.query_id, ())
        return sum(docno in clicked for docno in record.query_response_hit_ids)


def _query(record: Impression) -> tuple[str, str | None]:
    """A page sorted by price draws other clicks than the same words sorted by relevance."""
    served = record.evenrank
    by_relevance = bool(served.ranking) or served.status != "skipped" or served.assigned
    return f"{served.index} {by_relevance}", group_key(record.user_query)
