"""A search that is reranked against the cluster, and the step from its hits to candidates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from reranker.core.candidates import Candidates, GroupValue
from reranker.core.measures import Floats, discounts
from reranker.engine.groups import is_hash
from reranker.engine.hits import Document
from reranker.proxy.cluster.upstream import address
from reranker.proxy.indices.inspection import Layout, finding_a_group
from reranker.proxy.indices.ranker import Gathered, Ranked
from reranker.proxy.protocol.clauses import semantic_fields_in
from reranker.proxy.protocol.identity import FIRST_HITS
from reranker.proxy.protocol.outcomes import Degraded, Skipped
from reranker.proxy.protocol.search import Search, both
from reranker.proxy.protocol.sorts import SCORE, Sort
from reranker.proxy.protocol.wire import write_object
from reranker.proxy.search.answers import (
    LISTED_HITS,
    Answer,
    AnyHit,
    Listed,
    Parsed,
    object_id,
    read_answer,
)
from reranker.proxy.search.matches import counts_in
from reranker.proxy.search.run import Run

# Elasticsearch scores pinned hits at about 1.7e38. A boost around them may scale that down.
PINNED_SCORE = 1e30
MAX_REAL_GROUPS = 20_000  # remembered for each attribute


class InCluster:
    """What is known before the first request. Nothing changes it afterwards."""

    def __init__(self, run: Run, search: Search, layout: Layout) -> None:
        ranker, visit = run.ranker, run.visit
        if "pit" not in search.body and not layout.chooses_copies:
            # Replicas score and break ties differently; every request must see the same ones.
            search = replace(search, params={"preference": run.identity.draw} | search.params)
        self.run, self.ranker, self.visit = run, ranker, visit
        self.search, self.layout, self.settings = search, layout, ranker.settings
        self.reader = layout.readers[ranker.name]
        self.sort = search.sort or Sort()
        self.pins = set(map(str, visit.options.pin))
        self.id_field = visit.id_field if run.index.logged else None
        self.reports_ids = run.index.logged or ranker.explains(visit) or ranker.needs_ids
        self.counts_matches = ranker.settings.shares == "matches"

    @cached_property
    def can_be_split(self) -> bool:
        """Whether it may be sent more than once, and with other display options."""
        search, layout = self.search, self.layout
        if layout.semantic_fields and semantic_fields_in(search.body, layout.semantic_fields):
            return False
        return (
            search.can_be_split()
            and layout.has_sequence_numbers
            and not layout.may_run_pipeline(search.pipeline())
        )

    async def ask(
        self,
        params: dict[str, str],
        body: dict[str, Any],
        decoder: "msgspec.json.Decoder[Parsed[AnyHit]]",
    ) -> Answer[AnyHit]:
        """Search the caller's own target, as the caller."""
        path, headers = address(self.visit.path, params), self.visit.headers
        reply = await self.run.service.upstream.search(path, headers, write_object(body))
        return read_answer(reply, decoder)

    def name_in_books(self, window: Sequence[Listed], *more: str) -> str:
        sorted_by = [field for field in self.sort.fields[: self.sort.leading + 1] if field != SCORE]
        return self.run.identity.in_books([*sorted_by, *more], (hit.id for hit in window))

    async def rank(self, gathered: Gathered, window: Sequence[Listed]) -> Ranked:
        return await self.run.rank(gathered, self.name_in_books(window))

    async def counted_shares(self, answer: Answer[Any], window: Sequence[Listed]) -> Any:
        """The matches as the draw's first page counted them, since one more can change the order.

        The first hits tell apart callers whose roles let them see other documents.
        """
        if not self.counts_matches:
            return None
        settings = self.settings
        counts = counts_in(answer.reply.body, self.reader, settings.intersect)
        counted_by = repr((settings.groups, settings.intersect, settings.derived))
        least = min((hit.id for hit in window[:FIRST_HITS]), default="")
        name = self.name_in_books(window, "matches", counted_by, least)
        return await self.run.service.ledgers.first_told(name, counts)

    def ids(self, hits: Sequence[Listed]) -> list[str] | None:
        if not self.reports_ids:
            return None
        if not self.id_field:
            return [hit.id for hit in hits]
        return [object_id(hit.id, hit.source, self.id_field) for hit in hits]

    def is_pinned(self, hit: Listed) -> bool:
        return hit.id in self.pins or (hit.score or 0.0) >= PINNED_SCORE

    def check_indices(self, hits: Sequence[Document]) -> None:
        """A pattern may reach other indices too."""
        if hits and self.visit.target != self.run.index.name and self.layout.indices:
            known = self.run.service.indices_behind(self.run.index.name)
            ours = [hit.index in known for hit in hits]
            # A model knows nothing of other indices' documents; a policy only needs their groups.
            if not (all(ours) if self.ranker.model else any(ours)):
                raise Skipped("other_indices")

    def deciding_keys(self, hits: Sequence[Listed]) -> int:
        """How many of the sort's keys two hits must share to be tied. 0 if they have no values."""
        if not (hits and hits[0].sort):
            return 0
        return self.sort.deciding([hit.sort or () for hit in hits])

    def gathered(
        self, hits: Sequence[Listed], candidates: Candidates, shares: Any, may_be_moved: bool
    ) -> Gathered:
        """Add to what the reader found in `hits`: ids, text, and what pins and the sort fix.

        `may_be_moved` says that something other than the scores may have ordered them.
        """
        sort, pinned, tiers, preference = self.sort, [], None, None
        if self.pins or candidates.scores.max(initial=0.0) >= PINNED_SCORE:
            pinned = [place for place, hit in enumerate(hits) if self.is_pinned(hit)]
        if deciding := self.deciding_keys(hits):
            if sort.leading:
                tiers = _steps(hits, sort.leading)
            if deciding > sort.leading + 1 or not sort.is_by_score:
                preference = _steps(hits, deciding)
        candidates = Candidates(
            candidates.scores,
            candidates.groups,
            candidates.features,
            ids=self.ids(hits),
            text=self.visit.text if self.reports_ids else "",
            pinned=pinned,
            tiers=tiers,
        )
        is_moved = may_be_moved and not sort.leading and not _fall(candidates.scores)
        if sort.is_by_score and not is_moved:
            return Gathered(candidates, shares, preference)
        ranks = np.array(preference or range(len(hits)), np.int64)
        # From the second discount, or the first hit would pass for a clear best match.
        return Gathered(candidates, shares, worth_by_rank=discounts(len(hits) + 1)[ranks + 1])

    async def check_groups_arrived(self, hits: Sequence[Listed], candidates: Candidates) -> None:
        """A role that masks or hides the group must not pass for a window with one group."""
        for attribute in self.reader.in_index:
            values = candidates.groups[attribute]
            first = next(filter(None, values), None)
            if first is None:
                may_be_hidden = bool(values) and attribute not in self.layout.blank_attributes
                if may_be_hidden and not await self._can_see(attribute):
                    raise Degraded("group_hidden", f"The caller's role cannot read {attribute!r}.")
            elif await self._is_masked(attribute, hits, values):
                raise Degraded("group_masked", f"The caller's role masks {attribute!r}.")

    async def _is_masked(
        self, attribute: str, hits: Sequence[Listed], values: Sequence[GroupValue]
    ) -> bool:
        """Whether a mask, of whatever kind, keeps the policy from working."""
        real = self.layout.real_groups[attribute]
        if not real.isdisjoint(values):
            return False
        first = next(filter(None, values))
        # Hashes still tell groups apart, which is enough unless a group is named.
        if is_hash(first) and not self.ranker.names_groups and len(set(values) - {None}) > 1:
            return False
        query = finding_a_group(self.reader, attribute, hits)
        if query is None:
            return is_hash(first)
        body = self.own_body({"query": query, "size": 1, "_source": False})
        if not (await self.ask(self.own_params(), body, LISTED_HITS)).hits:
            return True
        if len(real) < MAX_REAL_GROUPS:
            real.add(first)
        return False

    async def _can_see(self, attribute: str) -> bool:
        location = self.reader.groups[attribute]
        if location.in_source:  # `exists` does not look into nested fields
            return True
        query = {"exists": {"field": location.path}}
        body = self.reader.request(self.own_body({"query": query, "size": 10}), "")
        answer = await self.ask(self.own_params(), body, LISTED_HITS)
        return any(location.path in hit.fields for hit in answer.hits)

    def own_body(self, body: dict[str, Any]) -> dict[str, Any]:
        """A search of our own, in the caller's point in time if there is one."""
        pit = {"pit": self.search.body["pit"]} if "pit" in self.search.body else {}
        return {**body, **pit, "track_total_hits": False}

    def own_params(self) -> dict[str, str]:
        """The parameters for a search of our own: the caller's shards, and no pipeline."""
        same = ("preference", "routing", "ignore_unavailable", "expand_wildcards")
        params = {name: self.search.params[name] for name in same if name in self.search.params}
        if self.layout.has_pipeline:
            params["search_pipeline"] = "_none"
        return params | self.reader.params


def with_these_ids(hits: Sequence[Document]) -> dict[str, Any]:
    """A filter for exactly these documents. An id can repeat across indices and routings."""
    ids: dict[tuple[str, str | None], list[str]] = {}
    for hit in hits:
        ids.setdefault((hit.index, hit.routing), []).append(hit.id)
    each = []
    for (index, routing), values in ids.items():
        has_routing = {"exists": {"field": "_routing"}}
        routed = {"term": {"_routing": routing}} if routing else {"bool": {"must_not": has_routing}}
        each.append(both({"term": {"_index": index}}, both(routed, {"ids": {"values": values}})))
    return {"bool": {"should": each}}


def _fall(scores: Floats) -> bool:
    return bool(np.isfinite(scores).all() and (np.diff(scores) <= 0).all())


def _steps(hits: Sequence[Listed], keys: int) -> list[int]:
    """0 for the first hit, and one more wherever one of the first `keys` sort values changes."""
    steps = [0]
    for above, below in pairwise((hit.sort or ())[:keys] for hit in hits):
        steps.append(steps[-1] + (above != below))
    return steps
