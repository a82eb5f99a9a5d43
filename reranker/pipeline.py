"""An optional model followed by an optional policy, on one window or on a whole table."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from indexer.errors import EvenrankError, did_you_mean
from reranker.core.candidates import Candidates
from reranker.core.distribution import Floats, Indices, RankingDistribution, sorted_plan
from reranker.core.measures import rank_order
from reranker.core.policy import position_weights
from reranker.fairness import FairExposure, Policy
from reranker.features import ENGINE_SCORE
from reranker.models import Model

if TYPE_CHECKING:
    import pandas as pd

RandomState = int | np.random.Generator | None


@dataclass(frozen=True)
class Windows:
    """A scored table. Entries `offsets[i]:offsets[i + 1]` are query i, best first."""

    table: "pd.DataFrame"
    rows: Indices  # positions in the table
    offsets: Indices
    utilities: Floats
    groups: Mapping[str, Sequence[Any]]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[tuple[Floats, dict[str, Sequence[Any]]]]:
        """The arguments of `Policy.solve` for each query."""
        utilities, groups = self.utilities, self.groups.items()
        for start, end in pairwise(self.offsets.tolist()):
            yield utilities[start:end], {name: values[start:end] for name, values in groups}


@dataclass(frozen=True)
class Reranked:
    """One draw for each query of a table, and how it went."""

    table: "pd.DataFrame"
    statuses: Counter[str]
    missing_groups: Counter[str]  # the queries in which each has a share but no document
    utility: float  # of the rankings drawn, summed over queries
    sorted_utility: float


class Reranker:
    """Score documents with `model`, or keep their scores; then order them under `policy`."""

    def __init__(self, model: Model | None = None, policy: Policy | None = None) -> None:
        self.model = model
        self.policy = policy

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
        self, candidates: Candidates, shares: Mapping[Any, Any] | None = None
    ) -> RankingDistribution:
        """The distribution of rankings for one window."""
        return self._solve(self.utilities(candidates)[1], candidates.groups, shares)

    def plans(self, frame: "pd.DataFrame") -> Iterator[tuple[Indices, RankingDistribution]]:
        """For each query, (rows, plan): the plan's document i is `frame.iloc[rows[i]]`."""
        windows = self.windows(frame)
        spans = pairwise(windows.offsets.tolist())
        for (start, end), plan in zip(spans, self._plans(windows), strict=True):
            yield windows.rows[start:end], plan

    def transform(self, frame: "pd.DataFrame", random_state: RandomState = None) -> "pd.DataFrame":
        """The rows in their new order, with a new `rank` from 0 and a `score` that falls with it.

        The old `score` is kept as `engine_score`, unless that column exists. A query's draw
        depends on the seed and its `qid`, not on the order of rows or on other queries.
        """
        return self.rerank(self.windows(frame), random_state).table

    def rerank(self, windows: Windows, random_state: RandomState = None) -> Reranked:
        """What `transform` does, with its statuses and its cost."""
        from pandas.util import hash_array

        starts, sizes = windows.offsets[:-1], np.diff(windows.offsets)
        qids = windows.table["qid"].take(windows.rows[starts]).to_numpy(dtype=object)
        seed = np.random.default_rng(random_state).integers(2**64, dtype=np.uint64)
        seeds = hash_array(qids, categorize=False) ^ seed

        first = np.repeat(starts, sizes)
        ranks = np.arange(len(first)) - first
        missing: Counter[str] = Counter()
        drawn, by_rank, statuses = self._draw(windows, seeds, missing)
        drawn, attention = drawn + first, by_rank[ranks]

        table = windows.table.take(windows.rows[drawn]).reset_index(drop=True)
        if "score" in table and ENGINE_SCORE not in table:
            table[ENGINE_SCORE] = table["score"]
        # Whole steps, because evaluators sort by score and read it in single precision.
        table["score"] = (np.repeat(sizes, sizes) - ranks).astype(np.float64)
        table["rank"] = ranks
        utility = float((windows.utilities[drawn] * attention).sum())
        sorted_utility = float((windows.utilities * attention).sum())
        return Reranked(table, Counter(statuses), missing, utility, sorted_utility)

    def windows(self, frame: "pd.DataFrame") -> Windows:
        """Score a table and split it into queries. Ties go by `rank`, then by `docno`."""
        from reranker import tables

        needed = self.model.feature_names if self.model else ()
        table = tables.standardize(frame, features=needed)
        tables.check_unique(table)
        groups: Mapping[str, Any] = tables.group_values(table)
        if not groups and self.policy is not None and self.policy.needs_groups:
            raise EvenrankError(
                "The table has no column 'group', which the constraint needs. "
                f"Columns: {', '.join(table.columns)}."
            )
        if self.model is None:
            scores = utilities = self._given_scores(table)
        else:
            scores = self.model.predict(_features(table, needed), groups)
            utilities = self.model.relevance(scores)
        rows, offsets = tables.by_query(table)
        rows = _best_first(table, scores, rows, offsets)
        by_row = {name: values[rows].tolist() for name, values in groups.items()}
        return Windows(table, rows, offsets, utilities[rows], by_row)

    def _solve(
        self, utilities: Floats, groups: Mapping[str, Any], shares: Mapping[Any, Any] | None = None
    ) -> RankingDistribution:
        if self.policy is None:
            return sorted_plan(utilities, _default_attention(len(utilities)))
        return self.policy.solve(utilities, groups, shares)

    def _draw(
        self, windows: Windows, seeds: NDArray[np.uint64], missing: Counter[str]
    ) -> tuple[Indices, Floats, Sequence[str]]:
        """As `FairExposure.draw_all`, for any policy; counts the missing groups too."""
        if isinstance(self.policy, FairExposure) and (
            at_once := self.policy.draw_all(
                windows.utilities, windows.groups, windows.offsets, seeds
            )
        ):
            return at_once
        sizes = np.diff(windows.offsets)
        if self.policy is None:  # the windows are sorted already
            ranks = np.arange(len(windows.rows)) - np.repeat(windows.offsets[:-1], sizes)
            return ranks, _default_attention(sizes.max(initial=0)), ["already_fair"] * len(sizes)
        drawn, attention, statuses = [np.zeros(0, np.int64)], np.zeros(0), []
        for seed, plan in zip(seeds.tolist(), self._plans(windows), strict=True):
            drawn.append(plan.draw(seed)[0])
            attention = max(attention, plan.attention, key=len)
            statuses.append(plan.status)
            for name in plan.missing_groups:
                missing[name] += 1
        return np.concatenate(drawn), attention, statuses

    def _plans(self, windows: Windows) -> Iterator[RankingDistribution]:
        for query, (utilities, groups) in enumerate(windows):
            try:
                plan = self._solve(utilities, groups)
            except EvenrankError as error:
                qid = windows.table["qid"].iloc[windows.rows[windows.offsets[query]]]
                raise EvenrankError(f"Query {qid!r}: {error}") from error
            yield plan

    def _given_scores(self, table: "pd.DataFrame") -> Floats:
        merit = self.policy is not None and self.policy.needs_relevance
        column = next((name for name in ("score", ENGINE_SCORE, "rank") if name in table), None)
        if column is None or (merit and column == "rank"):
            raise EvenrankError(
                f"The table has no column 'score'{' holding relevance' if merit else ' or rank'}, "
                f"and no model was given. Add one of them. Columns: {', '.join(table.columns)}."
            )
        values: Floats = table[column].to_numpy(np.float64, na_value=np.nan)
        if len(bad := np.flatnonzero(~np.isfinite(values) | (merit & (values < 0)))):
            row = table.iloc[bad[0]]
            where = f"Query {row['qid']!r}, document {row['docno']!r}"
            if np.isfinite(values[bad[0]]):
                raise EvenrankError(
                    f"{where} has the negative {column} {values[bad[0]]:g}, but this constraint "
                    "takes scores as relevance. Give a model, or use demographic_parity."
                )
            raise EvenrankError(f"{where} has no {column}. Fill it in, or remove the row.")
        if column != "rank":
            return values
        # Points for each place above the last, so that they are the same from rank 0 or 1.
        last = table["rank"].groupby(table["qid"], sort=False).transform("max")
        return np.asarray(last, np.float64) - values + 1


def _features(table: "pd.DataFrame", names: Sequence[str]) -> dict[str, Floats]:
    features = {}
    for name in names:
        column = "score" if name == ENGINE_SCORE and name not in table else name
        if column not in table:
            raise EvenrankError(
                f"The model needs the feature {name!r}.{did_you_mean(name, table.columns)} "
                f"Columns: {', '.join(table.columns)}."
            )
        features[name] = table[column].to_numpy(np.float64, na_value=np.nan)
    return features


def _best_first(table: "pd.DataFrame", scores: Floats, rows: Indices, offsets: Indices) -> Indices:
    """Sort each query's rows into an order that owes nothing to the table's."""
    rows = rows[rank_order(scores[rows], offsets)]
    ordered = scores[rows]
    follows = np.zeros(len(rows) + 1, np.bool_)  # its equal, in the same query
    follows[1:-1] = ordered[1:] == ordered[:-1]
    follows[offsets] = False
    tied = np.flatnonzero(follows[:-1] | follows[1:])
    if len(tied):
        keys = table[[name for name in ("rank", "docno") if name in table]].take(rows[tied])
        keys = keys.reset_index(drop=True).assign(tie=np.cumsum(~follows[tied]))
        rows[tied] = rows[tied][keys.sort_values(["tie", *keys.columns[:-1]]).index]
    return rows


@lru_cache(maxsize=256)
def _default_attention(n: int) -> Floats:
    weights = position_weights(None, n)
    weights.flags.writeable = False
    return weights
