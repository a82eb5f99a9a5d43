"""What the groups of a window are due from it. None of this depends on their balances."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
from reranker.ledger.arithmetic import AS_SORTED, NONE, find_accounts
from reranker.ledger.learning import HIGHEST_PRICE
from reranker.ledger.newcomers import Newcomers

DOCUMENT = "document"  # the attribute under `individual`


@dataclass(slots=True)
class Claims:
    utilities: Floats
    pinned: Flags
    tiers: Indices
    limited: Indices  # the groups that `max_per_page` counts
    by_utility: Indices
    start: Indices  # the order without prices: `by_utility` under `max_per_page`
    members: Indices  # (layers, n) each document's accounts, as indices into the next six
    numbers: Indices  # in `Accounts`; those of `newcomers` follow the groups'
    attributes: Indices
    parts: Floats  # of their attribute's exposure
    by_best_hit: Flags
    targets: Floats  # the part of its due that each must receive
    lowest: Floats  # its least price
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
        seen = {} if self.by_document or self.policy.intersect else accounts.counts
        counts = {name: max(count, self.group_counts.get(name, 0)) for name, count in seen.items()}
        return settle_dues(self.policy.due, {**self.group_counts, **counts})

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
        claims = (
            np.ones(numbers.shape) if self.kind == PARITY else np.tile(utilities, (len(numbers), 1))
        )
        stated, missing = self._apply_shares(accounts, by_attribute, has_many, shares, claims)

        members, numbers, attributes, is_comparable = find_accounts(
            numbers, layer_attribute, claims, self.kind
        )
        groups = len(numbers) - (len(by_attribute) if len(by_attribute) > 1 else 0)
        by_best_hit = np.array(has_many)[attributes]
        by_best_hit[groups:] = False
        if stated:
            by_best_hit &= ~np.isin(numbers, stated)
        parts = _parts(members, groups, attributes, claims, by_best_hit)
        if len(by_attribute) > 1:
            numbers[groups:] = [accounts.unknown_in(name) for name in by_attribute]

        targets = np.full(len(numbers), 1 - policy.tolerance)
        if policy.protected:
            targets *= [accounts.is_protected[number] for number in numbers.tolist()]
        only_raises = by_best_hit | bool(policy.tolerance or policy.protected)
        targets[groups:], only_raises[groups:] = 1.0, False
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
            parts,
            by_best_hit,
            targets,
            np.where(only_raises, 0.0, -HIGHEST_PRICE),
            is_comparable,
            missing,
            newcomers,
        )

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


def _parts(
    members: Indices, groups: int, attributes: Indices, claims: Floats, by_best_hit: Flags
) -> Floats:
    """Each account's part. Those from `groups` on are for the documents of unknown group."""
    is_claimant = (members != NONE) & (members < groups)
    claimants, claims = members[is_claimant], claims[is_claimant]
    parts, searches = np.zeros(len(attributes)), attributes[claimants]
    parts[groups:] = AS_SORTED
    for due, counts_so in (("all_hits", ~by_best_hit), ("best_hit", by_best_hit)):
        if counts_so[:groups].any():
            found = parts_due(claimants, searches, claims, cast(Any, due))
            np.copyto(parts[: len(found)], found, where=counts_so[: len(found)])
    return parts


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
