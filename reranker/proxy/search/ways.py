"""Choose the way to a search's fair page, or say why it keeps the engine's order."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from traceback import format_exception

from indexer.errors import EvenrankError
from reranker.config import NO_POLICY
from reranker.core.candidates import Candidates
from reranker.impressions import UNREADABLE, Matches
from reranker.proxy.protocol.outcomes import Degraded, NotReranked, Refused, Skipped
from reranker.proxy.protocol.search import Search, normalise
from reranker.proxy.search import matches, two_steps, widened
from reranker.proxy.search.in_cluster import InCluster
from reranker.proxy.search.paging import page_of
from reranker.proxy.search.run import Page, Run


async def fair_page(run: Run) -> Page:
    """For a caller who is waiting. Raises `NotReranked` if the engine's own page should go out."""
    if run.policy == NO_POLICY and run.split:
        _first_to_last(run)  # every arm of an experiment must skip the same searches
    check_policy_ranks(run)
    if run.ranker.settings.shadow:
        raise Skipped("shadow")
    if not (run.ranker.reorders or run.index.logged):
        raise Skipped("no_constraint")
    source = _in_cluster(run, _by_relevance(run))
    with run.service.breakers[run.index.name]:
        async with guarded(run):
            way = two_steps.fair_page if source.can_be_split else widened.fair_page
            return await way(source)


async def shadow_page(run: Run, shown: list[str] | None) -> Page:
    """For a caller who has had the engine's page, with the hits `shown`."""
    source = _in_cluster(run, _first_to_last(run))
    with run.service.breakers[run.index.name]:
        async with guarded(run):
            way = two_steps.ranking if source.can_be_split else widened.ranking
            ranked, window = await way(source)
    search, ids = source.search, list(ranked.candidates.ids or ())
    start = search.start
    if search.cursor:
        start = ids.index(shown[0]) if shown and shown[0] in ids else len(ids)
    return page_of(source, ranked, window, start, shown or ids[start : start + search.size], {})


async def engines_window(run: Run) -> tuple[Candidates | None, Matches | None]:
    """Who was in the running for a first page that the engine ordered, so that audits can count it.

    None for a later page, and where asking again could run a model twice.
    """
    if not (source := _repeatable_first_page(run)):
        return None, None
    with run.service.breakers[run.index.name]:
        async with guarded(run):
            return await two_steps.engines_window(source)


async def counted_matches(run: Run) -> Matches | None:
    """The groups of all that a first page's search matched, where the engine can count them."""
    source = _repeatable_first_page(run)
    if not (source and matches.countable(source.reader)):
        return None
    async with guarded(run):
        return await two_steps.count_matches(source)


def check_policy_ranks(run: Run) -> None:
    """Raise `Skipped` under the policy `none`."""
    if run.policy == NO_POLICY:
        raise Skipped("control" if run.split else "opted_out")


@asynccontextmanager
async def guarded(run: Run) -> AsyncIterator[None]:
    """Keep to the deadline, and turn every fault into `Degraded`: fairness never stops search."""
    try:
        async with asyncio.timeout(run.server.deadline):
            yield
    except NotReranked:
        raise
    except Refused as refusal:
        if refusal.code != 502:
            raise
        # A gateway may hang up on our requests, and still accept the caller's own.
        raise Degraded("engine_error", str(refusal.__cause__)) from refusal
    except TimeoutError:
        raise Degraded("deadline") from None
    except EvenrankError as error:
        raise Degraded("cannot_rank", str(error)) from error
    except UNREADABLE as error:
        raise Degraded("unreadable_json", str(error)) from error
    except Exception as error:
        raise Degraded("internal_error", "".join(format_exception(error))) from error


def _by_relevance(run: Run) -> Search:
    search = normalise(run.visit, run.ranker.settings.fair_sorts)
    if search.sort is None:
        raise Skipped("sort")
    return search


def _first_to_last(run: Run) -> Search:
    """Of a backward page that the engine cut, we cannot tell where it stood."""
    search = _by_relevance(run)
    if search.sort and search.sort.is_backward:
        raise Skipped("sort")
    return search


def _repeatable_first_page(run: Run) -> InCluster | None:
    source = _in_cluster(run, normalise(run.visit, ()))
    is_first = not (source.search.start or source.search.cursor or source.sort.is_backward)
    return source if is_first and source.can_be_split else None


def _in_cluster(run: Run, search: Search) -> InCluster:
    name = run.index.name
    if name not in run.catalog.layouts:
        raise Degraded("index_not_ready", run.catalog.problems.get(name, ""))
    return InCluster(run, search, run.catalog.layouts[name])
