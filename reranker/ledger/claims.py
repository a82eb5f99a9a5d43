"""What the groups of a window are due from it. None of this depends on their balances."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import numpy as np

from indexer.errors import EvenrankError
from reranker.core.candidates import Candidates
from reranker.core.distribution import Floats, Indices
from reranker.core.dues import Dues, is_by_best_hit, parts_due, settle_dues
from reranker.core.groups import JOINER
from reranker.fairness import FairExposure
from reranker.fairness.inputs import (
    AttentionBySize,
    check_utilities,
    read_pins,
    read_tiers,
    tier_of_each,
)
from reranker.fairness.policies.exposure import KINDS
from reranker.fairness.shares import GivenShares, Shares, match_shares
from reranker.fairness.solver.limits import Flags, sort_window, spread
from reranker.fairness.solver.rates import MAX_ATTRIBUTES, PARITY, TREATMENT
from reranker.ledger.accounts import UNKNOWN, Accounts
from reranker.ledger.arithmetic import AS_SORTED, BY_BEST_HIT, PART, TARGET, find_accounts
from reranker.ledger.learning import HIGHEST_PRICE
from reranker.ledger.newcomers import Newcomers

DOCUMENT = "document"  # the attribute under `individual`
_OF_UNKNOWN_GROUPS = np.array([[AS_SORTED], [1.0], [-HIGHEST_PRICE], [0.0]])  # their terms


@dataclass(slots=True)
class Claims:
    utilities: Floats
    pinned: Flags
    tiers: Indices
    limited: Indices  # the groups that `max_per_page` counts
    by_utility: Indices
    start: Indices  # the order without prices: `by_utility` under `max_per_page`
    members: Indices  # (layers, n) each document's accounts, as indices into the next three
    numbers: Indices  # in `Accounts`; those of `newcomers` follow the groups'
    attributes: Indices
    terms: Floats  # see `arithmetic.PART`
    is_comparable: bool
    missing: dict[str, float]  # the share of each group that has one, but no document
    newcomers: Newcomers | None


class Terms:
    """A ledger's terms. `policy` holds the options that mean what they do in one search."""

    def __init__(
        self, policy: FairExposure, attention: AttentionBySize, impressions: int | None
    ) -> None:
        self.policy, self.attention, self.impressions = policy, attention, impressions
        self.by_document = not policy.needs_groups
        self.kind = TREATMENT if self.by_document else KINDS[policy.constraint]
        self.first_place = float(attention[1][1][0])  # its attention
        self.group_counts: Mapping[str, int] = {}  # by attribute, where the whole pool is known

    def new_accounts(self) -> Accounts:
        intersect = self.policy.intersect and not self.by_document
        return Accounts(self.policy.protected, intersect)

    def attributes(self, groups: Sequence[str]) -> Sequence[str]:
        """The attributes that have accounts, given those that documents have."""
        if self.by_document:
            return [DOCUMENT]
        return [JOINER.join(groups)] if self.policy.intersect else groups

    def dues(self, accounts: Accounts) -> Dues:
        """Where nobody has counted the pool's groups, those that have come by will have to do."""
        if self.policy.due:
            return self.policy.due
        seen = {} if self.by_document or self.policy.intersect else accounts.counts
        counts = {name: max(count, self.group_counts.get(name, 0)) for name, count in seen.items()}
        return settle_dues(None, {**self.group_counts, **counts})

    def claims(self, accounts: Accounts, window: Candidates, shares: GivenShares | None) -> Claims:
        """Check a window, whose scores are its utilities, and find its accounts."""
        utilities, n, policy = window.scores, len(window), self.policy
        check_utilities(utilities, policy.constraint if policy.needs_relevance else None)
        pinned, tiers = read_pins(window.pinned, n), read_tiers(window.tiers, n)
        by_utility, tiers = sort_window(utilities, pinned, tiers), tier_of_each(tiers, n)
        limited, page = policy.page_limit.groups(window.groups), len(self.attention[n][1])

        by_attribute = self._number(accounts, window)
        newcomers = self._newcomers(accounts, window, pinned, next(iter(by_attribute.values()))[0])
        if len(window.pinned):  # a place that was bought or curated is neither due nor received
            for layers in by_attribute.values():
                layers[:, pinned] = UNKNOWN
        dues = self.dues(accounts)
        has_many = [not self.by_document and is_by_best_hit(dues, name) for name in by_attribute]
        numbers, layer_attribute = _stacked([*by_attribute.values()])
        claims = np.empty(numbers.shape)
        claims[:] = 1.0 if self.kind == PARITY else utilities
        stated, missing = self._apply_shares(accounts, by_attribute, has_many, shares, claims)

        members, numbers, attributes, is_comparable = find_accounts(
            numbers, layer_attribute, claims, self.kind
        )
        terms = self._by_attribute(tuple(has_many)).take(attributes, axis=1)
        if stated:
            terms[:, np.isin(numbers, stated)] = self._by_attribute((False,))
        if policy.protected:
            terms[TARGET] *= [accounts.is_protected[number] for number in numbers.tolist()]
        _fill_in_parts(terms, members, layer_attribute, claims, any(has_many))
        if len(by_attribute) > 1:
            numbers[-len(by_attribute) :] = [accounts.unknown_in(name) for name in by_attribute]
            terms[:, -len(by_attribute) :] = _OF_UNKNOWN_GROUPS
        return Claims(
            utilities,
            pinned,
            tiers,
            limited,
            by_utility,
            spread(by_utility, limited, pinned, tiers, page, policy.page_limit.most),
            members,
            np.concatenate([numbers, newcomers.numbers]) if newcomers else numbers,
            attributes,
            terms,
            is_comparable,
            missing,
            newcomers,
        )

    def _by_attribute(self, has_many: tuple[bool, ...]) -> Floats:
        """The terms of each attribute's accounts, but for their parts."""
        policy = self.policy
        return _terms(has_many, 1 - policy.tolerance, bool(policy.tolerance or policy.protected))

    def _number(self, accounts: Accounts, window: Candidates) -> dict[str, Indices]:
        if self.by_document:
            return {DOCUMENT: accounts.number_ids(DOCUMENT, _ids(window))[None]}
        if not 1 <= len(window.groups) <= MAX_ATTRIBUTES:
            raise EvenrankError(
                f"Got {len(window.groups)} group attributes; give from 1 to {MAX_ATTRIBUTES}."
            )
        return accounts.number(window.groups)

    def _newcomers(
        self, accounts: Accounts, window: Candidates, pinned: Flags, sellers: Indices
    ) -> Newcomers | None:
        documents = [document for document in window.new if not pinned[document]]
        if not (documents and self.impressions):
            return None
        return Newcomers(accounts, documents, _ids(window), sellers, self.impressions)

    def _apply_shares(
        self,
        accounts: Accounts,
        by_attribute: Mapping[str, Indices],
        has_many: list[bool],
        given: GivenShares | None,
        claims: Floats,
    ) -> tuple[list[int], dict[str, float]]:
        """Divide each group's share among its hits' `claims`.

        Returns the accounts whose shares are stated, and the share of each group with no document.
        """
        policy, stated, missing, layer = self.policy, [], {}, 0
        targets = policy.shares_for(given)
        if not targets:
            return [], {}
        matched = match_shares(targets, by_attribute, policy.intersect)
        keys = cast(Mapping[int, str], accounts.keys)
        for (attribute, layers), by_best_hit in zip(by_attribute.items(), has_many, strict=True):
            own, layer = claims[layer : layer + len(layers)], layer + len(layers)
            if policy.shares_are_counts and by_best_hit:  # copies raise a count of matches too
                continue
            shares = matched.get(attribute, Shares({}))
            spread_out, absent = shares.spread(layers.ravel(), keys)
            numbers, which, sizes = np.unique(layers, return_inverse=True, return_counts=True)
            own[:] = spread_out.reshape(layers.shape) / sizes[which]
            stated += [number for number in numbers.tolist() if keys[number] in shares.weights]
            missing.update(absent)
        return stated, missing


@lru_cache(maxsize=256)
def _terms(has_many: tuple[bool, ...], target: float, only_raises: bool) -> Floats:
    least_prices = [0.0 if only_raises or many else -HIGHEST_PRICE for many in has_many]
    return np.array([[0.0] * len(has_many), [target] * len(has_many), least_prices, has_many])


def _fill_in_parts(
    terms: Floats, members: Indices, layer_attribute: Indices, claims: Floats, has_many: bool
) -> None:
    """Each attribute's exposure is divided by itself. A hit with no account claims nothing."""
    hits = np.maximum(members.ravel(), 0), layer_attribute.repeat(members.shape[1]), claims.ravel()
    parts, by_best_hit = terms[PART], terms[BY_BEST_HIT]
    if not (has_many and by_best_hit.all()):
        found = parts_due(*hits, "all_hits")[: len(parts)]
        parts[: len(found)] = found
    if has_many:
        found = parts_due(*hits, "best_hit")[: len(parts)]
        np.copyto(parts[: len(found)], found, where=by_best_hit[: len(found)] > 0)


def _ids(window: Candidates) -> Sequence[Any]:
    if window.ids is None or len(window.ids) != len(window):
        raise EvenrankError(
            "The individual constraint, and newcomers, keep an account for each document. "
            "Pass ids=, with an id for each that stays the same from search to search."
        )
    return window.ids


def _stacked(by_attribute: list[Indices]) -> tuple[Indices, Indices]:
    """Every attribute's layers in one table, and the attribute of each layer."""
    if len(by_attribute) == 1:
        return by_attribute[0], np.zeros(len(by_attribute[0]), np.int64)
    attributes = np.repeat(np.arange(len(by_attribute)), [*map(len, by_attribute)])
    return np.concatenate(by_attribute), attributes
