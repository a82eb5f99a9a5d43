"""What `_search` and each item of `_msearch` share: try for a fair page, else use the engine's."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from reranker.impressions import UNREADABLE
from reranker.proxy.cluster.pool import Headers
from reranker.proxy.indices.ranker import Ranked, Ranker
from reranker.proxy.protocol.outcomes import Degraded, NotReranked, Refused, Skipped
from reranker.proxy.routes.responses import with_extensions
from reranker.proxy.search.answers import ONE_LEVEL, shown_ids
from reranker.proxy.search.path import Page, Run, Source, fair_page
from reranker.proxy.search.two_steps import TwoSteps


@dataclass(slots=True)
class FairAnswer:
    response: dict[str, Any]
    status: str  # as the header has it
    headers: Headers | None


async def fair_answer(run: Run) -> FairAnswer | NotReranked:
    try:
        page, ranked = await fair_page(run, _live)
    except NotReranked as outcome:
        # The engine's own errors are the caller's to see, whatever the operator chose.
        if isinstance(outcome, Degraded) and outcome.reason != "engine_error":
            fail_if_strict(run, outcome)
        return outcome
    page.response["took"] = int(sum(run.record.seconds.values()) * 1000)
    report = run.index.ranker.report(ranked, run.visit)
    response = with_extensions(page.response, run.visit.query_id, evenrank=report)
    return FairAnswer(response, ranked.header, page.headers)


def engines_answer(run: Run, outcome: NotReranked, code: int, body: bytes) -> tuple[str, Any]:
    """Account for the engine's own answer. Return the status and the content to send."""
    visit = run.visit
    if code != 200:
        outcome = Skipped("engine_error")
    elif isinstance(outcome, Degraded):
        fail_if_strict(run, outcome)
    content: Any = body
    shown = None
    if code == 200 and visit.query_id:
        with suppress(*UNREADABLE):  # not JSON, or a document with comments in it
            response = ONE_LEVEL.decode(body)
            shown = shown_ids(response, visit.id_field) if run.index.logged else None
            content = with_extensions(response, visit.query_id)
    record = run.record.ended(outcome, shown or None, visit.count("from", 0) or 0)
    if outcome.reason == "shadow":
        run.service.in_background(_in_shadow(run))
    else:
        run.service.record(record)
    return outcome.header, content


def fail_if_strict(run: Run, outcome: Degraded) -> None:
    if run.server.on_error == "fail":
        run.service.record(run.record.ended(outcome, None, 0))
        message = f"The search could not be ranked fairly ({outcome.reason})."
        raise Refused(503, "not_fair", message, outcome.header)


def _live(run: Run, ranker: Ranker) -> Source:
    if ranker.settings.shadow:
        raise Skipped("shadow")
    if not (ranker.reorders or run.index.logged):
        raise Skipped("no_constraint")
    return TwoSteps(run, ranker)


class _Shadow(TwoSteps):
    """The caller has had the engine's page, so there is none to fetch."""

    async def fetch_page(self, ranked: Ranked) -> Page:
        start, size = self.search.start, self.search.size
        shown = self._run.record.shown or list(ranked.candidates.ids or ())[start : start + size]
        return Page(start, size, shown, {})


async def _in_shadow(run: Run) -> None:
    try:
        await fair_page(run, _Shadow)
        return
    except NotReranked as outcome:
        run.record.outcome = outcome
    except Refused as refusal:
        run.record.outcome = Degraded(refusal.kind, str(refusal))
    run.service.record(run.record)
