"""The rerank endpoint's source: candidates that come with the call.

Errors name no feature or attribute, since this caller has shown no credentials.
"""

from typing import Annotated, Any

import msgspec
import numpy as np

from indexer.basics.groups import check_categories, group_name
from indexer.errors import EvenrankError
from reranker.config import MAX_WINDOW
from reranker.core.candidates import Candidates, GroupValue
from reranker.core.groups import Spellings
from reranker.core.order import check_order
from reranker.engine.hits import transformed
from reranker.features import ENGINE_SCORE
from reranker.proxy.indices.ranker import RELEVANCE, Gathered, Ranked, Ranker
from reranker.proxy.protocol.visit import Pins, Ubi
from reranker.proxy.search.path import Page, Run, off_the_loop

QUICK_VALUES = 5000  # groups and features that can be read without holding up other requests

Value = str | int | float | bool | None
Values = Annotated[list[Value], msgspec.Meta(max_length=256)]  # one document's groups
Whole = Annotated[int, msgspec.Meta(ge=0)]


class Candidate(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    id: str | int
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
    matches: dict[str, Whole | dict[str, Whole]] | None = None  # documents, by group
    ubi: Ubi = msgspec.field(default_factory=Ubi)

    @property
    def ids(self) -> list[str | int]:
        return [candidate.id for candidate in self.candidates]


CALL = msgspec.json.Decoder(Call)


class Given:
    def __init__(self, call: Call, run: Run, ranker: Ranker) -> None:
        self._call, self._run, self._ranker = call, run, ranker
        self._ids = call.ids
        self._window = call.candidates[: ranker.settings.window]

    async def gather(self) -> Gathered:
        self._run.check_policy_ranks()
        if len(set(self._ids)) < len(self._ids):
            raise EvenrankError("Two candidates have the same id.")
        counts_matches = self._ranker.settings.shares == "matches"
        if counts_matches and self._window and not self._call.matches:
            raise EvenrankError(
                'The settings have shares = "matches". Send how many documents of each group '
                'matched, as "matches": {"a": 120, "b": 30}.'
            )
        is_large = sum(_values_in(c.group) + len(c.features) for c in self._window) > QUICK_VALUES
        candidates = await off_the_loop(self.candidates) if is_large else self.candidates()
        if not (self._ranker.model or RELEVANCE in self._ranker.features):
            _check_best_first(candidates)
        shares = self._call.matches if counts_matches else None
        return Gathered(candidates, shares, is_from_caller=True, is_large=is_large)

    async def fetch_page(self, ranked: Ranked) -> Page:
        call = self._call
        order: list[int] = [] if self._ranker.settings.shadow else ranked.order.tolist()
        order += range(len(order), len(self._ids))
        ids = [self._ids[at] for at in order[call.start : call.start + call.size]]
        shown = list(map(str, ids)) if self._run.visit.query_id else None
        return Page(call.start, call.size, shown, {"ids": ids})

    def candidates(self) -> Candidates:
        ids, pins = [str(candidate.id) for candidate in self._window], set(map(str, self._call.pin))
        scores = np.array([candidate.score for candidate in self._window], dtype=np.float64)
        outside = self._run.index.outside
        groups = outside.look_up(ids) if outside else {}
        attributes = self._ranker.settings.groups
        sent = [attribute for attribute in attributes if attribute not in groups]
        groups |= {attribute: self._groups(attribute, len(sent)) for attribute in sent}
        return Candidates(
            scores,
            {attribute: groups[attribute] for attribute in attributes},
            {ENGINE_SCORE: scores, **self._features()},
            ids=ids,
            text=self._call.query,
            pinned=[place for place, docno in enumerate(ids) if docno in pins],
        )

    def _features(self) -> dict[str, Any]:
        ranker, features = self._ranker, {}
        for name, definition in ranker.features.items():
            sent_as = definition["field"] if name == RELEVANCE else name
            if not all(sent_as in candidate.features for candidate in self._window):
                if name == RELEVANCE or name in ranker.model_features:
                    raise EvenrankError(
                        "A candidate lacks one of the configured `features`. "
                        "Send null for no value."
                    )
                continue
            values = [candidate.features[sent_as] for candidate in self._window]
            is_category = ranker.model is not None and name in ranker.model.categorical_features
            has_text = any(isinstance(value, str) for value in values)
            if (
                has_text
                and not is_category
                and (name == RELEVANCE or name in ranker.model_features)
            ):
                raise EvenrankError("A candidate has text for a feature that must be a number.")
            if is_category or has_text:
                features[name] = np.array(
                    [v if v is None else group_name(v) for v in values], object
                )
            elif "field" in definition:
                transform = definition.get("transform", "none")
                features[name] = transformed(np.array(values, np.float64), transform)
            else:  # a clause that does not match scores 0
                features[name] = np.nan_to_num(np.array(values, np.float64))
        return features

    def _groups(self, attribute: str, attributes_sent: int) -> list[GroupValue]:
        values = []
        for candidate in self._window:
            group = candidate.group
            if group is msgspec.UNSET:
                raise EvenrankError("A candidate has no `group`. Send null if it is unknown.")
            if isinstance(group, dict) and attribute in group:
                values.append(group[attribute])
            elif isinstance(group, dict) or (group is not None and attributes_sent > 1):
                raise EvenrankError("`group` must be an object with every configured attribute.")
            else:
                values.append(group)
        if derived := self._ranker.settings.derived.get(attribute):
            return derived.groups_of(derived.numbers(values))
        spellings = Spellings()
        groups = [spellings[value] for value in values]
        check_categories(set(groups), "The candidates' `group`")
        return groups


def _values_in(group: object) -> int:
    if isinstance(group, dict):
        return sum(map(_values_in, group.values()))
    return len(group) if isinstance(group, list) else 1


def _check_best_first(candidates: Candidates) -> None:
    """Scores that rise down the list, as distances do, would put the best candidates last."""
    scores = candidates.scores.copy()
    scores[list(candidates.pinned)] = np.nan
    ranks, whole = np.arange(len(scores), dtype=np.float64), np.array([0, len(scores)])
    remedy = "Send the candidates best first, with higher scores for better ones."
    check_order(scores, ranks, whole, lambda place: f"candidates[{place}]", remedy=remedy)
