"""Choose where a search's candidates come from, or say why it keeps the engine's order."""

from collections.abc import Sequence

from reranker.config import NO_POLICY
from reranker.core.candidates import Candidates
from reranker.proxy.indices.inspection import Layout
from reranker.proxy.indices.ranker import Gathered, Ranked, Ranker
from reranker.proxy.protocol.outcomes import Degraded, Skipped
from reranker.proxy.protocol.search import Search, normalise
from reranker.proxy.search.path import Page, Run, Source, guarded
from reranker.proxy.search.two_steps import TwoSteps
from reranker.proxy.search.widened import Widened


def live(run: Run, ranker: Ranker) -> Source:
    """The source for a search whose caller is waiting."""
    if run.record.policy == NO_POLICY and run.record.is_assigned:
        _by_relevance(run, ranker)  # every arm of an experiment must skip the same searches
    run.check_policy_ranks()
    if ranker.settings.shadow:
        raise Skipped("shadow")
    if not (ranker.reorders or run.index.logged):
        raise Skipped("no_constraint")
    return _in_cluster(run, ranker)


class Shadow:
    """The source for a search whose caller has had the engine's page, so none is fetched."""

    def __init__(self, run: Run, ranker: Ranker) -> None:
        self._run, self._source = run, _in_cluster(run, ranker)

    async def gather(self) -> Gathered:
        return await self._source.gather()

    async def fetch_page(self, ranked: Ranked) -> Page:
        search, shown = self._source.search, self._run.record.shown
        ids = list(ranked.candidates.ids or ())
        start = start_of(search, shown, ids)
        return Page(start, search.size, shown or ids[start : start + search.size], {})


async def engines_window(run: Run, ranker: Ranker) -> Candidates | None:
    """Who was in the running for a first page that the engine ordered, so that audits can count it.

    None for a later page, and where asking again could run a model twice.
    """
    search, layout = normalise(run.visit, ()), _layout(run)
    if search.start or search.cursor or not _can_be_split(search, layout):
        return None
    async with guarded(run):
        return await TwoSteps(run, ranker, search, layout).engines_window()


def start_of(search: Search, shown: Sequence[str] | None, window: list[str]) -> int:
    """The position of the first hit of a page that the engine cut."""
    if not search.cursor:
        return search.start
    return window.index(shown[0]) if shown and shown[0] in window else len(window)


def _by_relevance(run: Run, ranker: Ranker) -> Search:
    search = normalise(run.visit, ranker.settings.fair_sorts)
    if search.sort is None:
        raise Skipped("sort")
    return search


def _in_cluster(run: Run, ranker: Ranker) -> TwoSteps | Widened:
    search, layout = _by_relevance(run, ranker), _layout(run)
    source = TwoSteps if _can_be_split(search, layout) else Widened
    return source(run, ranker, search, layout)


def _can_be_split(search: Search, layout: Layout) -> bool:
    return search.can_be_split() and not layout.may_run_pipeline(search.pipeline())


def _layout(run: Run) -> Layout:
    name = run.index.name
    if name not in run.catalog.layouts:
        raise Degraded("index_not_ready", run.catalog.problems.get(name, ""))
    return run.catalog.layouts[name]
