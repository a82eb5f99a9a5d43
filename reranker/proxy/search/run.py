"""One search on its way: who asks, under which policy, and the step that orders its candidates."""

import time
from dataclasses import dataclass
from typing import Any

from reranker.config import DEFAULT_POLICY, NO_POLICY, ServerSettings
from reranker.impressions import Matches
from reranker.proxy.cluster.pool import Headers
from reranker.proxy.indices.catalog import Catalog
from reranker.proxy.indices.fair_index import FairIndex
from reranker.proxy.indices.ranker import Gathered, PolicyRanker, Ranked, off_the_loop
from reranker.proxy.ledgers import Showing
from reranker.proxy.protocol.identity import SearchIdentity, identify, whole_split
from reranker.proxy.protocol.outcomes import Degraded, NotReranked, Refused
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.service import Service

QUICK_TO_SCORE = 1000  # candidates


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}  # by stage
        self._lap = time.perf_counter()

    def finish(self, stage: str) -> None:
        started, self._lap = self._lap, time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0.0) + self._lap - started


@dataclass(slots=True)
class Page:
    """What the caller is shown: `size` positions of the order, from `offset`."""

    ranked: Ranked
    offset: int
    size: int
    shown: list[str] | None  # the ids, if the log wants them
    response: dict[str, Any]
    headers: Headers | None = None  # the engine's
    matches: Matches | None = None  # if they were counted on the way


@dataclass(frozen=True, slots=True)
class Run:
    service: Service
    catalog: Catalog  # a reload may replace the service's, but not this one
    index: FairIndex
    visit: Visit
    identity: SearchIdentity
    policy: str
    split: dict[str, float]  # each arm's share, if a split chose the policy
    ranker: PolicyRanker  # under the policy `none`, the one that would otherwise have served
    watch: Stopwatch

    @classmethod
    def start(cls, service: Service, catalog: Catalog, index: FairIndex, visit: Visit) -> "Run":
        identity = identify(visit, catalog.settings.server, time.time())
        policy, split = _choose_policy(index, visit.policy, identity)
        rankers = index.rankers
        ranker = rankers.get(policy) or rankers.get(visit.policy or "") or rankers[DEFAULT_POLICY]
        return cls(service, catalog, index, visit, identity, policy, split, ranker, Stopwatch())

    @property
    def server(self) -> ServerSettings:
        return self.catalog.settings.server

    async def rank(self, gathered: Gathered, name_in_books: str) -> Ranked:
        """Score the candidates, and order them by the policy or by the prices of a ledger."""
        self.watch.finish("window")
        ranker, draw = self.ranker, self.identity.draw
        if len(gathered.candidates) <= QUICK_TO_SCORE:
            utilities = ranker.score(gathered)
        else:
            utilities = await off_the_loop(ranker.score, gathered)
        source = "rerank" if self.visit.brings_candidates else "search"
        showing = Showing(source, name_in_books, self.identity.is_one_visitors)
        ranked = await self.service.ledgers.rank(ranker, gathered, utilities, draw, showing)
        if ranked.status == Degraded.status and self.server.on_error == "fail":
            raise Degraded(ranked.reason or "")
        self.watch.finish("rank")
        return ranked

    def report(self, outcome: Ranked | NotReranked) -> dict[str, Any]:
        """`ext.evenrank`. Groups and features appear only in an explanation."""
        report: dict[str, Any] = {"status": outcome.status}
        if outcome.reason:
            report["reason"] = outcome.reason
        if self.index.has_choices:
            report["policy"] = self.policy
        if isinstance(outcome, Ranked):
            report |= self.ranker.report(outcome, self.visit)
        return report


def _choose_policy(
    index: FairIndex, named: str | None, identity: SearchIdentity
) -> tuple[str, dict[str, float]]:
    """The policy, and the shares of the arms if a split chose it."""
    if named and named not in index.rankers and named != NO_POLICY:
        names = ", ".join([*index.rankers, NO_POLICY])
        raise Refused(400, "unknown_policy", f"No policy has that name. Policies: {names}.")
    split = index.settings.split
    if not split or named in (*split, DEFAULT_POLICY, NO_POLICY):  # to name an arm is to choose it
        return named or DEFAULT_POLICY, {}
    shares = whole_split(split)
    arm = identity.arm(index.name, shares)
    if not named:
        return arm, shares
    # The control arm is the same visitors in every part of the site.
    control = shares.get(NO_POLICY, 0.0)
    shares = {NO_POLICY: control, named: round(1 - control, 9)} if control else {}
    return NO_POLICY if arm == NO_POLICY else named, shares
