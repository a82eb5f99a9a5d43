"""An optional model followed by an optional policy, on one window or on a whole table."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from indexer.basics.groups import groups_in
from indexer.errors import EvenrankError
from reranker.core.candidates import Candidates
from reranker.core.distribution import Drawn, Floats, Indices, RankingDistribution, seed_point
from reranker.core.dues import settle_dues
from reranker.core.groups import check_protected
from reranker.core.kernels import load_cached
from reranker.core.measures import rank_order, top_rows
from reranker.core.order import check_table_order
from reranker.core.policy import PolicyDescription, position_weights
from reranker.fairness import FairExposure, make_policy
from reranker.fairness.policies.base import QueryPolicy
from reranker.features import ENGINE_SCORE
from reranker.ledger import ExposureLedger
from reranker.ledger.small_groups import SmallGroupBooks
from reranker.models import Model

if TYPE_CHECKING:
    import pandas as pd

    from reranker.tables import AnyFrame

Policy = QueryPolicy | ExposureLedger
RandomState = int | np.random.Generator | None

_SORT = QueryPolicy()
LONG_JOB = 30_000  # rows, which take plain Python about as long as numba takes to load


def build_policy(description: PolicyDescription) -> Policy | None:
    """The policy that settings or a command describe: None, one for each search, or a ledger."""
    options = description.options
    if description.scope == "query" or description.constraint == "none":
        return make_policy(**options)
    del options["scope"], options["alpha"]
    options["newcomers"] = description.newcomers and description.newcomers.impressions
    return ExposureLedger(**options)


@dataclass(frozen=True)
class Windows:
    """A scored table. Entries `offsets[i]:offsets[i + 1]` are search i, best first."""

    table: "pd.DataFrame"
    rows: Indices  # positions in the table
    offsets: Indices
    names: NDArray[np.object_]  # of the searches
    utilities: Floats
    groups: Mapping[str, Sequence[Any]]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[tuple[Floats, dict[str, Sequence[Any]]]]:
        """The arguments of a policy's `solve` for each search."""
        return (self[slice(*ends)] for ends in pairwise(self.offsets))

    def __getitem__(self, span: slice) -> tuple[Floats, dict[str, Sequence[Any]]]:
        return self.utilities[span], {name: values[span] for name, values in self.groups.items()}

    @property
    def group_counts(self) -> dict[str, int]:
        return {name: len(groups_in(list(set(values)))) for name, values in self.groups.items()}

    def seeds(self, random_state: RandomState) -> NDArray[np.uint64]:
        """One for each search, from its name and not from its place in the table."""
        from pandas.util import hash_array

        seed = np.random.default_rng(random_state).integers(2**64, dtype=np.uint64)
        return np.asarray(hash_array(self.names, categorize=False) ^ seed)


@dataclass
class Draws:
    """One ranking for each search, and how many searches had each outcome."""

    orders: Indices  # one after another, each counting from 0
    attention: Floats  # by rank
    statuses: Counter[str]
    over_max_cost: int = 0  # "closest" for that reason
    left_to_traffic: int = 0  # searches with a small group
    missing_groups: Counter[str] = field(default_factory=Counter)  # have a share, but no document


@dataclass(frozen=True)
class Reranked:
    """A table in its new order, and how that went."""

    table: "pd.DataFrame"
    draws: Draws
    utility: float  # of the rankings drawn, summed over searches
    sorted_utility: float


class Reranker:
    """Score documents, then order them fairly: one window at a time, or a whole table.

    A table has one row per search and document, as a pandas or polars frame. A search is the rows
    with one `qid` and, if there is that column, one `search_id`.

    Args:
        model: scores documents from their features. Without one, their own scores stand.
        policy: a `FairExposure`, `FairStar` or `ExposureLedger`. Without one, documents are
            sorted. A ledger books every search that it orders, in the table's order. Under
            `proportional`, each table gets a ledger of its own for the small groups.
    """

    def __init__(self, model: Model | None = None, policy: Policy | None = None) -> None:
        if not isinstance(model, Model | None):
            raise EvenrankError(
                f"model must be a Model, not a {type(model).__name__}. Give an estimator's "
                "`model_`, or `load_model(path)`. For a policy alone, write Reranker(policy=...)."
            )
        if isinstance(policy, str):
            raise EvenrankError(f"policy must be an object, such as FairExposure({policy!r}).")
        self.model = model
        self.policy = policy
        self._protected_found: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return f"Reranker({self.model!r}, {self.policy!r})"

    def utilities(self, candidates: Candidates) -> tuple[Floats, Floats]:
        """The scores, and what the policy is given: a model's expected relevance, or the scores."""
        if self.model is None:
            return candidates.scores, candidates.scores
        features = {ENGINE_SCORE: candidates.scores, **candidates.features}
        scores = self.model.predict(features, candidates.groups)
        return scores, self.model.relevance(scores)

    def plan(
        self,
        candidates: Candidates,
        shares: Mapping[Any, Any] | None = None,
        utilities: Floats | None = None,
    ) -> RankingDistribution:
        """The distribution of rankings for one window, with its pins and tiers.

        `shares` replace the policy's own, for this window. `utilities` replace the model's.
        """
        if utilities is None:
            _, utilities = self.utilities(candidates)
        options: dict[str, Any] = {"pinned": candidates.pinned, "tiers": candidates.tiers}
        if self._needs_ids:
            options |= {"ids": candidates.ids, "new": candidates.new}
        return (self.policy or _SORT).solve(utilities, candidates.groups, shares, **options)

    def is_quick(self, candidates: Candidates) -> bool:
        """Whether `plan` should take a few milliseconds at most. If not, give it a thread."""
        policy = self.policy if isinstance(self.policy, QueryPolicy) else _SORT
        return policy.is_quick(candidates.groups, len(candidates))

    def plans(self, frame: "AnyFrame") -> Iterator[tuple[Indices, RankingDistribution]]:
        """For each search, (rows, plan): the plan's document i is `frame.iloc[rows[i]]`."""
        windows = self.windows(frame)
        planned = self.planned(windows, windows.seeds(0))
        if _is_proportional(self.policy):
            planned = iter(sorted(planned, key=lambda one: one[0].start))
        for span, plan, _ in planned:
            yield windows.rows[span], plan

    def transform(self, frame: "AnyFrame", random_state: RandomState = None) -> "pd.DataFrame":
        """Draw one ranking for each search of a table.

        Args:
            frame: has `qid`, `docno`, the groups, and the model's features or a `score`.
            random_state: a search's draw depends on this and on its `qid`, not on the order of
                rows. Other searches matter only through a ledger.

        Returns:
            The rows in their new order, with a new `rank` from 0 and a `score` that falls with
            it. The old `score` is kept as `engine_score`, unless that column exists.
        """
        return self.rerank(self.windows(frame), random_state).table

    def rerank(self, windows: Windows, random_state: RandomState = None) -> Reranked:
        """What `transform` does, with its statuses and its cost."""
        draws = self._draw(windows, windows.seeds(random_state))
        _, searches, ranks = top_rows(windows.offsets, None)
        drawn = windows.offsets[searches] + draws.orders

        table = windows.table.take(windows.rows[drawn]).reset_index(drop=True)
        if "score" in table and ENGINE_SCORE not in table:
            table[ENGINE_SCORE] = table["score"]
        # Whole steps, because evaluators sort by score and read it in single precision.
        table["score"] = (np.diff(windows.offsets)[searches] - ranks).astype(np.float64)
        table["rank"] = ranks
        attention = draws.attention[ranks]
        utility = float((windows.utilities[drawn] * attention).sum())
        return Reranked(table, draws, utility, float((windows.utilities * attention).sum()))

    def windows(self, frame: "AnyFrame") -> Windows:
        """Score a table and split it into searches. Ties go by `rank`, then by `docno`."""
        from reranker import tables

        frame = tables.as_pandas(frame)
        table = tables.standardize(frame, features=self.model.feature_names if self.model else ())
        searches = table[["qid", "docno"]]
        if "search_id" in table:
            suffix = (", search " + table["search_id"]).fillna("")
            searches = searches.assign(qid=table["qid"] + suffix)
        tables.check_unique(searches)
        rows, offsets = tables.by_query(searches)
        groups: Mapping[str, Any] = tables.group_values(table)
        self._check_groups(table)
        if self.model is None:
            scores = utilities = self._given_scores(table, rows, offsets)
        else:
            scores = self.model.predict(self.model.features_of(table), groups)
            utilities = self.model.relevance(scores)
        rows = _best_first(table, scores, rows, offsets)
        names = searches["qid"].take(rows[offsets[:-1]]).to_numpy(dtype=object)
        by_row = {name: values[rows].tolist() for name, values in groups.items()}
        if "features" in frame and "features" not in table:
            # PyTerrier's vectors were spread over columns, but its next stage expects them whole.
            spread = table.filter(regex=r"^f\d+$").columns.difference(frame.columns)
            table = table.drop(columns=spread).assign(features=frame["features"].to_numpy())
        return Windows(table, rows, offsets, names, utilities[rows], by_row)

    @property
    def _needs_ids(self) -> bool:
        return isinstance(self.policy, ExposureLedger) and self.policy.needs_ids

    def _draw(self, windows: Windows, seeds: NDArray[np.uint64]) -> Draws:
        if self.policy is None:  # the windows are sorted already
            ranks = top_rows(windows.offsets, None)[2]
            attention = position_weights(None, ranks.max(initial=0) + 1)
            return Draws(ranks, attention, Counter(already_fair=len(windows)))
        draws = Draws(np.zeros(len(windows.rows), np.int64), np.zeros(0), Counter())
        for span, plan, drawn in self.planned(windows, seeds):
            draws.orders[span] = drawn.order
            if len(plan.attention) > len(draws.attention):
                draws.attention = plan.attention
            draws.statuses[drawn.status] += 1
            draws.over_max_cost += drawn.reason == "max_cost"
            for group in plan.missing_groups:
                draws.missing_groups[group] += 1
            draws.left_to_traffic += bool(plan.left_to_traffic)
        return draws

    def planned(
        self, windows: Windows, seeds: NDArray[np.uint64]
    ) -> Iterator[tuple[slice, RankingDistribution, Drawn]]:
        """Where each search lies in `windows.rows`, its plan, and the draw of its seed."""
        policy, searches = self.policy or _SORT, np.arange(len(windows))
        if len(windows.rows) > LONG_JOB:
            load_cached()
        if isinstance(policy, ExposureLedger):
            policy.terms.group_counts = windows.group_counts
        elif _is_proportional(policy):
            policy = policy.with_books(due=settle_dues(policy.due, windows.group_counts))
            # Shuffled, so that the small groups' prices owe nothing to how the table is sorted.
            searches = seeds.argsort(kind="stable")
        ids = windows.table["docno"].take(windows.rows).tolist() if self._needs_ids else None
        books, offsets = SmallGroupBooks(), windows.offsets.tolist()
        for search, seed in zip(searches.tolist(), seeds[searches].tolist(), strict=True):
            span, point = slice(offsets[search], offsets[search + 1]), seed_point(seed)
            options: dict[str, Any] = {} if ids is None else {"ids": ids[span]}
            try:
                plan = policy.solve(*windows[span], **options)
            except EvenrankError as error:
                raise EvenrankError(f"Query {windows.names[search]!r}: {error}") from error
            if plan.left_to_traffic and isinstance(policy, FairExposure):
                yield span, plan, books.draw(policy, plan, point)
            else:
                yield span, plan, plan.at(point)

    def _check_groups(self, table: "pd.DataFrame") -> None:
        """Refuse a table on which the constraint would quietly do nothing."""
        if self.policy is None or not self.policy.needs_groups or table.empty:
            return
        if "group" not in table:
            raise EvenrankError(
                "The table has no column 'group', which the constraint needs. "
                f"Columns: {', '.join(table.columns)}."
            )
        protected = self.policy.protected_names
        # Once found, the names are spelt right. A later table, perhaps one search, may lack them.
        if protected and protected != self._protected_found:
            check_protected(protected, distinct_groups(table), "row of the table")
            self._protected_found = protected

    def _given_scores(self, table: "pd.DataFrame", rows: Indices, offsets: Indices) -> Floats:
        """The table's own scores, or failing those, points for its ranks."""
        merit = self.policy is not None and self.policy.needs_relevance
        usable = ["score", ENGINE_SCORE] if merit else ["score", ENGINE_SCORE, "rank"]
        column = next((name for name in usable if name in table), None)
        if column is None:
            raise EvenrankError(
                f"The table has no column 'score'{' holding relevance' if merit else ' or rank'}, "
                f"and no model was given. Add one of them. Columns: {', '.join(table.columns)}."
            )
        values: Floats = table[column].to_numpy(np.float64, na_value=np.nan)
        bad = np.flatnonzero(~np.isfinite(values) | (merit & (values < 0)))
        if len(bad):
            row, value = table.iloc[bad[0]], values[bad[0]]
            where = f"Query {row['qid']!r}, document {row['docno']!r}"
            if np.isfinite(value):
                raise EvenrankError(
                    f"{where} has the negative {column} {value:g}, but this constraint "
                    "takes scores as relevance. Give a model, or use proportional."
                )
            raise EvenrankError(f"{where} has no {column}. Fill it in, or remove the row.")
        if column != "rank":
            check_table_order(table, rows, offsets, column)
            return values
        # Points for each place above the last, so that they are the same from rank 0 or 1.
        # The last has 3, or in a short list the first would pass for a clear best match.
        last = np.empty(len(values))
        last[rows] = np.repeat(np.maximum.reduceat(values[rows], offsets[:-1]), np.diff(offsets))
        return last - values + 3


def _is_proportional(policy: Policy | None) -> TypeGuard[FairExposure]:
    return isinstance(policy, FairExposure) and policy.constraint == "proportional"


def distinct_groups(table: "pd.DataFrame") -> list[str]:
    """The distinct cells of a standard table's group columns."""
    from reranker.tables import group_columns

    columns = group_columns(table).values()
    return [cell for column in columns for cell in table[column].dropna().unique()]


def _best_first(table: "pd.DataFrame", scores: Floats, rows: Indices, offsets: Indices) -> Indices:
    """Sort each query's rows into an order that owes nothing to the table's."""
    rows = rows[rank_order(scores[rows], offsets)]
    ordered = scores[rows]
    equals_previous = np.zeros(len(rows) + 1, np.bool_)
    equals_previous[1:-1] = ordered[1:] == ordered[:-1]
    equals_previous[offsets] = False
    tied = np.flatnonzero(equals_previous[:-1] | equals_previous[1:])
    if len(tied):
        breakers = [name for name in ("rank", "docno") if name in table]
        keys = table[breakers].take(rows[tied]).reset_index(drop=True)
        keys["tie"] = np.cumsum(~equals_previous[tied])
        rows[tied] = rows[tied][keys.sort_values(["tie", *breakers]).index]
    return rows
