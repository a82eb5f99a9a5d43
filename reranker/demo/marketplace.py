"""A generated marketplace, and a count of what its sellers get from a stream of searches.

Large sellers' listings are somewhat more relevant, and sorting widens that lead.
"""

from dataclasses import dataclass

import numpy as np

from reranker.core.distribution import Floats, Indices
from reranker.core.dues import Due, parts_due
from reranker.core.measures import discounts
from reranker.fairness import FairExposure
from reranker.ledger import ExposureLedger

PAGE = 10
ATTENTION = discounts(PAGE)
NAMED_EVERY = 3  # every third query names one product, which alone fits well
ESTABLISHED = 10.0  # a group that is due this much has been in enough searches to judge


@dataclass(frozen=True)
class Market:
    """Each array has a row for each query, and a column for each hit, best first."""

    utilities: Floats  # what a model predicts
    gains: Floats  # the true relevance
    groups: Indices  # numbered from 0; -1 is unknown

    def groups_of(self, query: int) -> list[int | None]:
        return [group if group >= 0 else None for group in self.groups[query].tolist()]


@dataclass(frozen=True)
class Outcome:
    ndcg: float
    due: Floats  # by group
    received: Floats

    @property
    def short(self) -> float:
        """The share of established groups that got under three quarters of their due."""
        established = self.due >= ESTABLISHED
        return float(np.mean(self.received[established] < 0.75 * self.due[established]))


def generate_market(
    rng: np.random.Generator, sellers: int = 600, queries: int = 120, hits: int = 30
) -> Market:
    size = 1 / np.arange(1, sellers + 1) ** 0.6
    groups = rng.choice(sellers, (queries, hits), p=size / size.sum())
    fit = rng.normal(-3, 1.2, (queries, hits)) + 0.3 * np.log(size / size[-1])[groups]
    fit[::NAMED_EVERY] -= 2
    fit[::NAMED_EVERY, 0] = 3
    utilities = _sigmoid(fit)
    gains = _sigmoid(fit + rng.normal(0, 0.5, fit.shape))
    best_first = np.arange(queries)[:, None], np.argsort(-utilities, axis=1)
    return Market(utilities[best_first], gains[best_first], groups[best_first])


def compare_scopes(
    market: Market, traffic: Indices, rng: np.random.Generator
) -> dict[str, Indices]:
    """The pages of three rankings, where each seller is due 80% of its part of the relevance."""
    each_search = FairExposure("disparate_treatment", tolerance=0.2)
    ledger = ExposureLedger("disparate_treatment", tolerance=0.2, max_cost=0.05, due="best_hit")
    return {
        "sorted": sorted_pages(traffic),
        "fair in each search": pages_fair_in_each_search(market, traffic, each_search, rng),
        "fair over traffic": pages_from_ledger(market, traffic, ledger),
    }


def sorted_pages(traffic: Indices) -> Indices:
    """A row of hits for each search. `traffic` holds the query of each search, in order."""
    return np.tile(np.arange(PAGE), (len(traffic), 1))


def pages_fair_in_each_search(
    market: Market, traffic: Indices, policy: FairExposure, rng: np.random.Generator
) -> Indices:
    plans = {
        query: policy.solve(market.utilities[query], market.groups_of(query))
        for query in np.unique(traffic).tolist()
    }
    return np.array([plans[query].sample(rng)[:PAGE] for query in traffic.tolist()])


def pages_from_ledger(market: Market, traffic: Indices, ledger: ExposureLedger) -> Indices:
    groups = [market.groups_of(query) for query in range(len(market.groups))]
    return np.array(
        [ledger.rank(market.utilities[query], groups[query])[:PAGE] for query in traffic.tolist()]
    )


def judge(
    market: Market,
    traffic: Indices,
    pages: Indices,
    *,
    by_merit: bool = True,
    due: Due = "best_hit",
) -> Outcome:
    """Count what the pages gave. Groups are due their part of the utility, or else of the hits."""
    ideal = np.sort(market.gains, axis=1)[:, : -PAGE - 1 : -1] @ ATTENTION
    gained = market.gains[traffic[:, None], pages] @ ATTENTION
    is_judged = ideal[traffic] > 0
    ndcg = float(np.mean(gained[is_judged] / ideal[traffic][is_judged]))

    shown = market.groups[traffic[:, None], pages]
    exposure = (shown >= 0) * ATTENTION
    to_groups = np.bincount(traffic, exposure.sum(axis=1), len(market.groups))
    owed = claim_parts(market, by_merit, due) * to_groups[:, None]
    return Outcome(ndcg, _by_group(market, market.groups, owed), _by_group(market, shown, exposure))


def exact_matches_on_top(traffic: Indices, pages: Indices) -> float:
    """Of the searches that name one product, the share that show it first."""
    return float(np.mean(pages[traffic % NAMED_EVERY == 0, 0] == 0))


def claim_parts(market: Market, by_merit: bool, due: Due) -> Floats:
    """Each group's part of each query, at the place of its first hit there."""
    queries, hits = np.nonzero(market.groups >= 0)
    pairs = queries * (market.groups.max() + 1) + market.groups[queries, hits]
    _, first, claimants = np.unique(pairs, return_index=True, return_inverse=True)
    claims = market.utilities[queries, hits] if by_merit else np.ones(len(hits))
    parts = np.zeros(market.groups.shape)
    parts[queries[first], hits[first]] = parts_due(claimants, queries, claims, due)
    return parts


def _by_group(market: Market, groups: Indices, amounts: Floats) -> Floats:
    totals = np.bincount(groups.ravel() + 1, amounts.ravel(), market.groups.max() + 2)
    return totals[1:].astype(np.float64)


def _sigmoid(values: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-values)))
