"""Estimate from logged clicks how many more, or fewer, another order would earn.

A *look* is a showing times the attention of its rank. Each document keeps the clicks per look
that the log gives it, and earns them on the looks that the other order would give it.
(Oosterhuis and de Rijke, Policy-Aware Unbiased Learning to Rank for Top-k Rankings, SIGIR 2020,
with the attention that a document really got in place of the planned one.)

Arrays of looks and of attention have two rows. Row 0 is the best guess. Row 1 is what follows if
attention falls faster with rank, by one standard error.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from indexer.errors import EvenrankError
from reranker.clicks.position_bias import fit_position_bias
from reranker.core.measures import Floats, Ints, rank_order, ratio, top_rows
from reranker.core.policy import Attention
from reranker.features import LoggedAttention

MAX_UNSUPPORTED = 0.2  # of an order's looks, for its clicks to be estimated


@dataclass(frozen=True)
class ClickChange:
    """A relative change in clicks, such as 0.1 for a tenth more. NaN if the log cannot say."""

    change: float
    low: float  # the ends of a 95% interval
    high: float
    unsupported: float  # the share of looks that go to documents that the log never showed


@dataclass(frozen=True)
class ClickModel:
    """What a log says of each *pair*, that is a query and a document. Pairs count from 0."""

    attention: Floats  # (2, ranks)
    queries: Ints  # by pair
    clicks: Floats  # by pair
    looks: Floats  # (2, pairs), as logged
    note: str = ""  # where the attention comes from, for a report

    @classmethod
    def fit(
        cls, queries: Ints, pairs: Ints, ranks: Ints, clicks: Floats, stated: Attention = None
    ) -> "ClickModel":
        """Learn attention and click rates from shown results.

        Args:
            queries: for each pair, a number from 0 for its query.
            pairs: for each shown result, its pair.
            ranks: for each shown result, its rank from 0.
            clicks: for each shown result, 1 or 0.
            stated: the curve to use if the log cannot tell how attention falls.
        """
        if not clicks.any():
            raise EvenrankError(
                "No result that was shown has a click. Check that the clicks have the ids of "
                "the searches and of their results."
            )
        depth = int(ranks.max()) + 1
        cells, cell_of = np.unique(pairs * depth + ranks, return_inverse=True)
        pairs, ranks = np.divmod(cells, depth)
        shown, clicks = _sums(cell_of, np.ones(len(clicks))), _sums(cell_of, clicks)
        bias = fit_position_bias(pairs, ranks + 1, shown, clicks)
        note = "Clicks are corrected for position, with attention estimated from the log."
        if bias.reason and stated is not None:
            bias = fit_position_bias(pairs, ranks + 1, shown, clicks, stated)
            note = "Clicks are corrected for position, with the attention that was stated."
        elif bias.reason:
            note = (
                f"The log cannot tell how attention falls with rank: {bias.reason}. Clicks are "
                "corrected with a usual curve, and their intervals widened. State your own "
                "with --attention."
            )
        curve, error = bias.with_doubt()
        attention = np.array([curve, curve * np.exp(-error)])
        looks = np.array([_sums(pairs, shown * row[ranks], len(queries)) for row in attention])
        return cls(attention, queries, _sums(pairs, clicks, len(queries)), looks, note)

    @property
    def rates(self) -> Floats:
        """Each pair's clicks per look; NaN if it was never shown."""
        return ratio(self.clicks, self.looks[0])

    def looks_in(self, pairs: Ints, ranks: Ints, chances: Floats | float = 1.0) -> Floats:
        """The looks, shape (2, pairs + 1), of showing each pair at its rank with that chance.

        Pair -1 stands for any document that has no number. Give only the ranks that the visitor
        could see. The results for parts of a log add up.
        """
        size = len(self.queries) + 1
        seen = chances * self.attention[:, np.minimum(ranks, self.attention.shape[1] - 1)]
        return np.array([_sums(pairs % size, row, size) for row in seen])

    def change(self, looks: Floats, baseline: Floats | None = None) -> ClickChange:
        """The change in clicks from `baseline`, by default the log itself, to `looks`.

        Both come from `looks_in`. The interval allows for the choice of queries, the luck of
        clicks, and doubt about attention.
        """
        shown = np.flatnonzero(self.looks[0] > 0)
        unsupported = max(0.0, 1 - looks[0, shown].sum() / (looks[0].sum() or np.inf))
        logged, clicks = self.looks[:, shown], self.clicks[shown]
        # What one logged click counts for, in each order.
        new = looks[:, shown] / logged
        old = (self.looks if baseline is None else baseline)[:, shown] / logged
        total = old[0] @ clicks
        if unsupported > MAX_UNSUPPORTED or not total:
            return ClickChange(np.nan, np.nan, np.nan, unsupported)
        factor, steeper = (new @ clicks) / (old @ clicks)

        sway = (new[0] - factor * old[0]) / total  # of one click, on the factor
        by_query = _sums(self.queries[shown], clicks * sway)
        count = len(np.unique(self.queries[shown][clicks * (new[0] + old[0]) > 0]))
        freedom = max(count - 1, 1)
        variance = max(by_query @ by_query * count / freedom, clicks @ sway**2)
        # A click far down the page counts for much and is rare. A log that happens to lack such
        # clicks shows neither their gain nor their variance, so the upper end expects them.
        usual_clicks = logged[0] * clicks.sum() / logged[0].sum()
        variances = np.array([variance, max(variance, usual_clicks @ sway**2)])
        down, up = np.sqrt(
            stdtrit(freedom, 0.975) ** 2 * variances + (1.96 * (steeper - factor)) ** 2
        )
        # Documents that were never shown get no clicks. The upper end allows them twice the
        # clicks per look of the others.
        up += 2 * factor * unsupported / (1 - unsupported)
        # Rounding keeps arithmetic's last digit from making an order differ from itself.
        change, low, high = (
            np.round([factor, max(factor - down, 0), factor + up], 12) - 1
        ).tolist()
        return ClickChange(change, low, high, round(float(unsupported), 12))


def change_if_sorted(
    scores: Floats,
    offsets: Ints,
    logged_clicks: Floats,
    logged_looks: Floats,
    logged_rank: Floats,
    attention: LoggedAttention,
) -> ClickChange:
    """The change in clicks if each query of a click table were sorted by `scores`.

    Query i owns the rows `offsets[i]:offsets[i + 1]`, which must be all of its rows. The next
    three arrays are the table's columns, and `attention` is from its `Provenance`.
    """
    by_rank, steeper = np.array(attention.looks), np.exp(-np.array(attention.error))
    _, queries, _ = top_rows(offsets, None)
    at_mean_rank = np.interp(logged_rank - 1, np.arange(len(steeper)), steeper)
    logged = np.array([logged_looks, logged_looks * at_mean_rank])
    model = ClickModel(np.array([by_rank, by_rank * steeper]), queries, logged_clicks, logged)
    places, _, ranks = top_rows(offsets, len(by_rank))
    looks = model.looks_in(rank_order(scores, offsets)[places], ranks)[:, :-1]
    for new, old in zip(looks, logged, strict=True):  # a query keeps the looks that it had
        new *= np.nan_to_num(ratio(_sums(queries, old), _sums(queries, new)))[queries]
    return model.change(looks)


def _sums(classes: Ints, values: Floats, size: int = 0) -> Floats:
    return np.bincount(classes, values, size).astype(np.float64, copy=False)
