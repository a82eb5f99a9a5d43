"""The rerank endpoint's source: candidates that come with the call.

Errors name no feature or attribute, since this caller has shown no credentials.
"""

from typing import Annotated, Any

import msgspec
import numpy as np

from indexer.basics.groups import SEVERAL, Spellings, check_categories, group_name
from indexer.errors import EvenrankError
from reranker.config import MAX_WINDOW
from reranker.core.candidates import Candidates, GroupValue
from reranker.core.groups import MAX_GROUPS_OF_A_DOCUMENT
from reranker.core.order import check_order
from reranker.engine.hits import transformed
from reranker.features import ENGINE_SCORE
from reranker.impressions import Matches
from reranker.proxy.indices.ranker import LISTED, RELEVANCE, Gathered, PolicyRanker, off_the_loop
from reranker.proxy.protocol.outcomes import Degraded, Refused
from reranker.proxy.protocol.visit import Pins, Ubi
from reranker.proxy.search.run import Page, Run
from reranker.proxy.search.ways import check_policy_ranks, guarded

QUICK_VALUES = 5000  # groups and features that can be read without holding up other requests

MAX_TEXT = 1024  # characters of an id or a value, which workers remember between calls
MAX_GROUPS_NAMED = 50_000  # in the window and `matches`, counting repeats
MAX_COUNTS = 10_000  # in each table of `matches`

Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT)]
Value = Text | int | float | bool | None
Values = Annotated[list[Value], msgspec.Meta(max_length=MAX_GROUPS_OF_A_DOCUMENT)]
Whole = Annotated[int, msgspec.Meta(ge=0)]
Counts = Annotated[dict[Text, Whole], msgspec.Meta(max_length=MAX_COUNTS)]


class Candidate(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    id: Text | int
    score: float
    group: Value | Values | dict[str, Value | Values] | msgspec.UnsetType = msgspec.UNSET
    features: dict[str, Value] = {}


class Call(msgspec.Struct, forbid_unknown_fields=True):
    candidates: Annotated[list[Candidate], msgspec.Meta(max_length=MAX_WINDOW)]
    query: str = ""
    start: Whole = msgspec.field(name="from", default=0)
    size: Whole = MAX_WINDOW
    draw: str | int | None = None
    explain: bool = False
    policy: str | None = None
    pin: Pins = ()
    matches: Annotated[dict[Text, Whole | Counts], msgspec.Meta(max_length=MAX_COUNTS)] | None = (
        None
    )
    ubi: Ubi = msgspec.field(default_factory=Ubi)

    @property
    def ids(self) -> list[str | int]:
        return [candidate.id for candidate in self.candidates]


CALL = msgspec.json.Decoder(Call)


async def fair_page(call: Call, run: Run) -> Page:
    check_policy_ranks(run)
    try:
        async with guarded(run):
            gathered = await _gather(call, run)
            name = run.identity.in_books((), gathered.candidates.ids or ())
            ranked = await run.rank(gathered, name)
    except Degraded as fault:
        if fault.reason != "cannot_rank":
            raise
        raise Refused(400, "bad_request", f"Cannot rerank: {fault.detail}") from None
    order: list[int] = [] if run.ranker.settings.shadow else ranked.order.tolist()
    order += range(len(order), len(call.candidates))
    ids = [call.candidates[at].id for at in order[call.start : call.start + call.size]]
    shown = list(map(str, ids)) if run.visit.query_id else None
    return Page(ranked, call.start, call.size, shown, {"ids": ids}, matches=_matches(call, run))


async def as_sent(call: Call, run: Run) -> Candidates | None:
    """The window of a call that was not reranked, for the log. None if it has a mistake."""
    try:
        return (await _gather(call, run)).candidates
    except EvenrankError:
        return None


async def _gather(call: Call, run: Run) -> Gathered:
    ranker = run.ranker
    window = call.candidates[: ranker.settings.window]
    if len(set(call.ids)) < len(call.candidates):
        raise EvenrankError("Two candidates have the same id.")
    shares = call.matches if ranker.settings.shares == "matches" else None
    if ranker.settings.shares == "matches" and window and not shares:
        raise EvenrankError(
            'The settings have shares = "matches". Send how many documents of each group '
            'matched, as "matches": {"a": 120, "b": 30}.'
        )
    groups = sum(_values_in(candidate.group) for candidate in window) + _values_in(shares)
    if groups > MAX_GROUPS_NAMED:
        raise EvenrankError(f"A call may name groups {MAX_GROUPS_NAMED:,} times. Send fewer.")
    values = groups + sum(len(candidate.features) for candidate in window)
    if is_large := values > QUICK_VALUES:
        candidates = await off_the_loop(_candidates, call, run)
    else:
        candidates = _candidates(call, run)
    if not (ranker.model or RELEVANCE in ranker.features):
        _check_best_first(candidates)
    return Gathered(candidates, shares, is_large=is_large)


def _matches(call: Call, run: Run) -> Matches | None:
    """The caller's counts, for the log, if they are by attribute."""
    settings, counts = run.ranker.settings, call.matches
    if not counts or (settings.intersect and len(settings.groups) > 1):
        return None
    groups = {name: each for name, each in counts.items() if isinstance(each, dict)}
    groups = groups or {settings.groups[0]: {g: n for g, n in counts.items() if isinstance(n, int)}}
    return Matches(max(sum(each.values()) for each in groups.values()), groups)


def _candidates(call: Call, run: Run) -> Candidates:
    ranker, outside = run.ranker, run.index.outside
    window, attributes = call.candidates[: ranker.settings.window], ranker.settings.groups
    ids, pins = [str(candidate.id) for candidate in window], set(map(str, call.pin))
    scores = np.array([candidate.score for candidate in window], dtype=np.float64)
    groups = outside.look_up(ids) if outside else {}
    sent = [attribute for attribute in attributes if attribute not in groups]
    groups |= {attribute: _groups(window, ranker, attribute, len(sent)) for attribute in sent}
    return Candidates(
        scores,
        {attribute: groups[attribute] for attribute in attributes},
        {ENGINE_SCORE: scores, **_features(window, ranker)},
        ids=ids,
        text=run.visit.text,
        pinned=[place for place, docno in enumerate(ids) if docno in pins],
    )


def _features(window: list[Candidate], ranker: PolicyRanker) -> dict[str, Any]:
    features = {}
    for name, definition in ranker.features.items():
        sent_as = definition["field"] if name in (RELEVANCE, LISTED) else name
        is_needed = name in (RELEVANCE, LISTED) or name in ranker.model_features
        if not all(sent_as in candidate.features for candidate in window):
            if is_needed:
                raise EvenrankError(
                    "A candidate lacks one of the configured `features`. Send null for no value."
                )
            continue
        values = [candidate.features[sent_as] for candidate in window]
        is_category = ranker.model is not None and name in ranker.model.categorical_features
        has_text = any(isinstance(value, str) for value in values)
        if has_text and not is_category and is_needed:
            raise EvenrankError("A candidate has text for a feature that must be a number.")
        if is_category or has_text:
            features[name] = np.array([v if v is None else group_name(v) for v in values], object)
        elif "field" in definition:
            transform = definition.get("transform", "none")
            features[name] = transformed(np.array(values, np.float64), transform)
        else:  # a clause that does not match scores 0
            features[name] = np.nan_to_num(np.array(values, np.float64))
    return features


def _groups(
    window: list[Candidate], ranker: PolicyRanker, attribute: str, attributes_sent: int
) -> list[GroupValue]:
    values = []
    for candidate in window:
        group = candidate.group
        if group is msgspec.UNSET:
            raise EvenrankError("A candidate has no `group`. Send null if it is unknown.")
        if isinstance(group, dict) and attribute in group:
            values.append(group[attribute])
        elif isinstance(group, dict) or (group is not None and attributes_sent > 1):
            raise EvenrankError("`group` must be an object with every configured attribute.")
        else:
            values.append(group)
    if derived := ranker.settings.derived.get(attribute):
        return derived.groups_of(derived.numbers(values))
    spellings = Spellings()
    groups = [spellings[value] for value in values]
    check_categories(set(groups), "The candidates' `group`")
    return groups


def _values_in(group: object) -> int:
    if isinstance(group, dict | list):
        return sum(map(_values_in, group.values() if isinstance(group, dict) else group))
    return group.count(SEVERAL) + 1 if isinstance(group, str) else 1


def _check_best_first(candidates: Candidates) -> None:
    """Scores that rise down the list, as distances do, would put the best candidates last."""
    scores = candidates.scores.copy()
    scores[list(candidates.pinned)] = np.nan
    ranks, whole = np.arange(len(scores), dtype=np.float64), np.array([0, len(scores)])
    remedy = "Send the candidates best first, with higher scores for better ones."
    check_order(scores, ranks, whole, lambda place: f"candidates[{place}]", remedy=remedy)
