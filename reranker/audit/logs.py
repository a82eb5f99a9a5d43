"""Audit an impression log, a batch of searches at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from indexer.errors import EvenrankError
from reranker.audit.inputs.catalogue import GroupSource, lot
from reranker.audit.inputs.pages import DRAWN, ENGINE, MODEL, SERVED, LoggedPages, blocks_of
from reranker.audit.inputs.plans import estimator, follows_merit, has_policy, reorders
from reranker.audit.inputs.searches import Log, LoggedSearch, is_constrained
from reranker.audit.measures.batch import Attribute, Batch, ClickRates, memberships, without_groups
from reranker.audit.measures.estimates import compare_arms, estimate, rosters
from reranker.audit.measures.rules import Rules
from reranker.audit.measures.tally import EVERY, Detail, Tally
from reranker.audit.measures.timeline import Timeline
from reranker.audit.measures.worst_queries import MAX_PAIRS, Example, QueryTotals, example
from reranker.audit.pricing import LEDGER_SEARCHES, sample_size
from reranker.audit.provenance import provenance
from reranker.audit.report.outputs import Audit
from reranker.core.measures import Floats, Ints

if TYPE_CHECKING:
    from reranker.audit.inputs.clicks import LogClicks
    from reranker.pipeline import Reranker

Paths = str | Path | Iterable[str | Path]


def audit_log(
    paths: Paths,
    rerankers: "Mapping[str, Reranker] | None" = None,
    *,
    events: Paths = (),
    index: str | None = None,
    groups_of: GroupSource | None = None,
    **options: Any,
) -> Audit:
    """Measure the pages that visitors got, beside the engine's, the model's and the fair order.

    Args:
        paths: the proxy's log files, or their folders.
        rerankers: what-ifs, by name. Each reorders the logged windows.
        events: files of UBI events. Their clicks are used to compare stages and arms.
        index: keeps one index's searches.
        groups_of: for hits that no window holds: maps an index's name and ids to a table of
            `docno` and the group columns.
        options: those of `compare`, from `k` on.

    Returns:
        The audit. Its memory grows with the distinct documents and queries, not with traffic.
    """
    rules, files, event_files = Rules(**options), _listed(paths), _listed(events)
    what_ifs = {name: r for name, r in (rerankers or {}).items() if reorders(r)}
    taken = what_ifs.keys() & {ENGINE, MODEL, DRAWN, SERVED}
    if taken:
        raise EvenrankError(f"A log has its own stage {min(taken)!r}. Rename that reranker.")
    log = Log(files, index, rules.k)
    clicks = None
    if event_files:
        from reranker.audit.inputs.clicks import LogClicks
        from reranker.clicks import read_clicks

        clicks = LogClicks(log.records(), read_clicks(event_files), rules.attention)
    traffic = _Traffic(rules, what_ifs, clicks)
    for searches in log.batches(groups_of, keep_features=bool(what_ifs)):
        traffic.add(searches)
    if not log.searches:
        raise EvenrankError(log.why_empty())
    if not any(attribute.numbers for attribute in traffic.attributes.values()):
        raise EvenrankError(
            f"No hit in {log.source} has a group. Check `group` in the proxy's settings, or give "
            "the groups with --groups-from."
        )

    tally = Tally(rules.k)
    for of_arm in traffic.arms.values():
        tally.merge(of_arm)
    groups = rosters(tally, traffic.attributes, rules, log.pages_only)
    stages = _stages(log, list(what_ifs))
    estimates = estimate(tally, groups, stages, SERVED, rules)
    arms = {arm: of_arm for arm, of_arm in traffic.arms.items() if arm is not None}
    period = [pd.Timestamp(s, unit="s", tz="UTC") for s in (log.first_second, log.last_second)]
    has_merit = estimates.overall["disparate_treatment_ratio"].notna().any()
    is_priced = has_policy(what_ifs) or DRAWN in stages.values()
    audit = Audit(
        **vars(estimates),
        by_query=traffic.queries.by_query().assign(stage=SERVED),
        real=SERVED,
        audited=[SERVED, *what_ifs][-1],
        attribute=tally.primary,
        rules=rules,
        queries=len(log.queries),
        searches=log.searches,
        rows=tally.rows,
        documents=len(log.ids),
        source=log.source,
        merit=traffic.merit if has_merit else "",
        due_follows_merit=traffic.due_follows_merit,
        data_notes=[*log.notes(), *([clicks.model.note] if clicks else [])],
        data_doubts=list(log.doubts(estimates.shares_stated)),
        provenance=provenance([*files, *event_files], {"index": index, **vars(rules)}, period),
        statuses={SERVED: dict(log.statuses.most_common())} | traffic.statuses(),
        timeline=traffic.timeline.shares(),
        sample=None if is_priced else traffic.sample(log, sample_size(groups)),
        coverage=log.coverage,
        passed_through=1 - log.ranked / log.searches,
        arms=compare_arms(arms, groups[tally.primary]) if len(arms) > 1 else None,
    )
    for worst in audit.worst_queries(SERVED).itertuples():
        audit.examples[str(worst.query)] = traffic.example(log, str(worst.query), str(worst.group))
    return audit


class _Traffic:
    """All that is kept of the searches."""

    def __init__(
        self, rules: Rules, what_ifs: "Mapping[str, Reranker]", clicks: "LogClicks | None"
    ) -> None:
        self._rules, self._what_ifs, self._clicks = rules, what_ifs, clicks
        self.attributes: dict[str, Attribute] = {}
        self.arms: defaultdict[str | None, Tally] = defaultdict(lambda: Tally(rules.k))
        self.timeline, self.queries = Timeline(), QueryTotals()
        self.merit, self.due_follows_merit = "the logged relevance", False
        self._statuses: defaultdict[str, Counter[str]] = defaultdict(Counter)
        # For each query, its most uneven page: the exposure lost, its documents, and its hits.
        self._worst_pages: dict[str, tuple[float, Ints, list[int]]] = {}
        self._sampled: dict[tuple[int, str], tuple[Ints, Floats]] = {}  # documents and scores

    def add(self, searches: list[LoggedSearch]) -> None:
        pages = LoggedPages(searches, self.attributes, self._rules)
        batch = self._with_clicks(pages, self._with_what_ifs(pages, pages.batch()))
        self.due_follows_merit |= batch.claims is not None
        ranks = max(int(pages.sizes.max()), int(batch.stages[SERVED].ranks.max()) + 1)
        tally = self.arms[searches[0].arm]
        served = tally.add(batch, self._rules.weights(ranks))[SERVED]

        first_pages = np.where(pages.is_first_page, 1, np.nan)
        is_fair = [is_constrained(s.served) and not s.served.shadow for s in searches]
        tally.add_measure("fair_pages", EVERY, first_pages * is_fair, batch.blocks)
        if self._clicks:
            # One visitor's searches are not independent, so they are resampled together.
            visitors = blocks_of(s.record.client_id or s.record.query_id for s in searches)
            clicks = [self._clicks.count(search.record) for search in searches]
            tally.add_measure("observed_clicks", EVERY, first_pages * clicks, visitors)

        texts = pd.array([search.record.user_query for search in searches], dtype="str")
        self.queries.add(texts, batch.counted, served)
        self._keep_worst_pages(searches, served)
        self._keep_sample(searches)
        seconds = np.array([search.seconds for search in searches])
        self.timeline.add(batch, seconds, pages.promised(), pages.delivered())

    def statuses(self) -> dict[str, dict[str, int]]:
        return {stage: dict(counts.most_common()) for stage, counts in self._statuses.items()}

    def example(self, log: Log, query: str, group: str) -> Example:
        if query not in self._worst_pages:
            return {}
        _, documents, shown = self._worst_pages[query]
        numbers = [*documents[shown], *np.delete(documents, shown)]
        frame = without_groups(log.table(numbers), self._rules.unknown)
        *_, members = memberships(frame, {}).values()
        ranks = np.where(np.arange(len(numbers)) < len(shown), np.arange(len(numbers)), np.nan)
        return example(frame["docno"].tolist(), members, ranks, group, self._rules.k)

    def sample(self, log: Log, count: int) -> pd.DataFrame:
        """Up to `count` of the searches that had scores and no constraint, as a table."""
        chosen = sorted(self._sampled.items())[:count]
        table = log.table(chain.from_iterable(documents for _, (documents, _) in chosen))
        table["qid"] = [query_id for (_, query_id), (documents, _) in chosen for _ in documents]
        table["score"] = np.concatenate([[], *(scores for _, (_, scores) in chosen)])
        return without_groups(table, self._rules.unknown)

    def _with_what_ifs(self, pages: LoggedPages, batch: Batch) -> Batch:
        for name, reranker in self._what_ifs.items():
            what_if = pages.what_if(reranker)
            batch.stages[name] = what_if.stage
            if reranker.policy is not None:
                self._statuses[name].update(what_if.statuses)
            if name == estimator(self._what_ifs):
                batch = replace(batch, merit=what_if.utilities)
                self.merit = f"the relevance that {name} estimates"
                if follows_merit(reranker):
                    batch = replace(batch, claims=np.nan_to_num(what_if.utilities))
        return batch

    def _with_clicks(self, pages: LoggedPages, batch: Batch) -> Batch:
        if self._clicks is None:
            return batch
        model, searches = self._clicks.model, pages.searches
        pairs = np.concatenate([self._clicks.pairs(s.record, s.window.ids) for s in searches])
        queries = blocks_of(search.record.user_query.casefold() for search in searches)
        clicks = ClickRates(model.attention, model.rates[:, pairs], pages.page_sizes(), queries)
        self.merit = "the clicks"
        return replace(batch, clicks=clicks, merit=clicks.rates[0])

    def _keep_sample(self, searches: list[LoggedSearch]) -> None:
        for search in searches:
            served, window = search.served, search.window
            if search.is_first_page and served.ranking and not is_constrained(served):
                scores = np.array(window.engine_scores if served.shadow else window.utilities)
                key = lot(search.record), search.record.query_id
                self._sampled[key] = search.documents[: len(scores)], scores
        for key in sorted(self._sampled)[LEDGER_SEARCHES:]:
            del self._sampled[key]

    def _keep_worst_pages(self, searches: list[LoggedSearch], served: Detail) -> None:
        lost = np.zeros(len(searches))
        np.maximum.at(lost, served.cells.lists, served.at_parity - served.exposure)
        pages = self._worst_pages
        for search, its_loss in zip(searches, lost.tolist(), strict=True):
            query = search.record.user_query
            is_new = query not in pages and len(pages) < MAX_PAIRS
            is_worse = query in pages and its_loss > pages[query][0]
            if search.is_first_page and (is_new or is_worse):
                pages[query] = its_loss, search.documents, search.shown


def _stages(log: Log, what_ifs: list[str]) -> dict[str, str]:
    """The stages worth showing: the name of each, and its name in the tally."""
    logged = {}  # these take a short name, unless a what-if has it
    if log.with_model:
        logged[MODEL if "model" in what_ifs else "model"] = MODEL
    if log.in_shadow and log.constrained:
        logged[DRAWN if "fair" in what_ifs else "fair"] = DRAWN
    if log.reordered:
        logged = {ENGINE: ENGINE, **logged, SERVED: SERVED}
    else:  # what was served is the engine's order
        logged = {SERVED: SERVED, **logged}
    return logged | {name: name for name in what_ifs}


def _listed(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else list(map(Path, paths))
