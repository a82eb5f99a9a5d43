"""What training saw, as data and as text."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from reranker.core.measures import Floats
from reranker.models import Model
from reranker.training.datasets.lists import Lists
from reranker.training.datasets.prepare import TrainingData
from reranker.training.learner import Scorer
from reranker.training.trials import Trial, ndcg_depth
from reranker.training.verdict import Figures, Verdict, listed

MAX_LISTED = 15
_TWINS = 1000  # rows on which a group's effect is measured


@dataclass(frozen=True)
class Report:
    """What training saw. `str(report)` is the summary that `evenrank train` prints."""

    method: str
    rows: int
    queries: int
    unjudged: int
    held_out_rows: int
    verdict: Verdict
    shown_groups: tuple[str, ...]  # all but the sellers that were not named
    depth: int | None  # the ranks that count in exposure; None for the whole list
    ndcg_depth: int
    penalised: tuple[str, ...]  # the groups for which the loss had a penalty
    favours: dict[str, float]  # by what share being in each group changes expected relevance
    weights: dict[str, float]  # per standard deviation of each input
    importances: dict[str, float]  # each feature's or group's share of the trees' gain
    trees: int
    left_out: dict[str, str]  # the columns that are no features, with the reason
    suspect: dict[str, str]  # features that may give away the label or the group
    imported: bool = False

    @property
    def chosen(self) -> Figures:
        """How the model does."""
        return self.verdict.after

    def __str__(self) -> str:
        checks = [f"Check the feature {name!r}: it {why}." for name, why in self.suspect.items()]
        sections = [
            "\n".join([*self.verdict.sentences, *checks]),
            self._figures(),
            self._favours(),
            _listing("Weights, per standard deviation", self.weights, "{:+.4g}".format),
            _listing(f"Importances in {self.trees} trees", self.importances, "{:.1%}".format),
            _table("Columns that are not features (--feature chooses them)", self.left_out),
        ]
        return "\n\n".join(filter(None, sections))

    def _figures(self) -> str:
        queries = f"{self.queries:,} {'query' if self.queries == 1 else 'queries'}"
        title = f"{self.method} on {self.rows:,} rows of {queries}"
        if self.unjudged:
            title += f"; left out {self.unjudged:,} unjudged (blank label)"
        if self.imported:
            title += ". The figures are too kind if the booster was trained on them."
        else:
            title += f"; {self.held_out_rows:,} were held out in turn"
        ranks = f"top {self.depth}" if self.depth else "whole list"
        orders = {self.verdict.old_name: self.verdict.before, "model": self.chosen}
        columns = {name: figures for name, figures in orders.items() if figures}
        rows = {
            "": [*columns, "chance"] if self.chosen.ratios else list(columns),
            f"nDCG@{self.ndcg_depth}": [f"{one.ndcg:.3f}" for one in columns.values()],
        }
        for group in filter(self.chosen.ratios.__contains__, self.shown_groups):
            ratios = [f"{one.ratios.get(group, math.nan):.3f}" for one in columns.values()]
            chance = f"±{self.chosen.margins[group]:.2f}"
            rows[f"exposure of {group} ({ranks}; 1 is even)"] = [*ratios, chance]
        for attribute in self.chosen.sellers_behind:
            counts = (one.sellers_behind[attribute] for one in columns.values())
            rows[f"{attribute}: how many are short of their due"] = [f"{one:,}" for one in counts]
        widths = [len(heading) for heading in rows[""]]
        lines = {name: "  ".join(map(str.rjust, cells, widths)) for name, cells in rows.items()}
        return _table(title, lines)

    def _favours(self) -> str:
        penalty = f"The penalty acted for {listed(self.penalised)}. " if self.penalised else ""
        if not self.favours:
            return f"{penalty}The model reads no group." if self.chosen.ratios else ""
        title = f"{penalty}The model reads groups. Beside a document that differs only in that,"
        return _listing(title, self.favours, _favour)


def make_report(
    method: str,
    model: Model,
    scorer: Scorer,
    data: TrainingData,
    chosen: Trial,
    verdict: Verdict,
    attention: Floats,
) -> Report:
    groups, weights = data.encoding.groups, {}
    if scorer.linear:  # the model's inputs go on with any lifts
        weights = dict(zip(model.input_names, scorer.linear.weights, strict=False))
    if scorer.tree_weight is not None:
        weights["(LambdaMART score)"] = scorer.tree_weight
    owners = {one.name: one.feature for one in model.category_inputs}
    importances: dict[str, float] = {}
    for name, share in zip(model.input_names, scorer.importances, strict=False):
        owner = owners.get(name, name)
        importances[owner] = importances.get(owner, 0.0) + share
    names = np.array(groups.full_names, object)
    if data.encoding.group_inputs:
        favours = dict(zip(names[groups.protected], _effects_of_inputs(model, data), strict=True))
    else:
        favours = dict(zip(names[chosen.lifts > 0], _effects_of_lifts(model, chosen), strict=True))
    return Report(
        method=method,
        rows=data.summary.rows,
        queries=len(data.summary.keys),
        unjudged=data.summary.unjudged,
        held_out_rows=len(chosen.scores),
        verdict=verdict,
        shown_groups=tuple(names[groups.named | ~groups.is_seller]),
        depth=len(attention) if len(attention) < data.summary.longest_list else None,
        ndcg_depth=ndcg_depth(chosen.held_out),
        penalised=tuple(names[data.encoding.penalised | (chosen.gammas > 0)]),
        favours=favours,
        weights=weights,
        importances=importances,
        trees=len(scorer.trees),
        left_out=data.columns.left_out,
        suspect=data.columns.suspect,
    )


def _effects_of_lifts(model: Model, chosen: Trial) -> Iterator[float]:
    scores = chosen.fit.scores[:_TWINS]
    for lift in chosen.lifts[chosen.lifts > 0]:
        yield float(model.relevance(scores + lift).mean() / model.relevance(scores).mean() - 1)


def _effects_of_inputs(model: Model, data: TrainingData) -> Iterator[float]:
    """Score some real rows as members of each group, and again as their twins outside it."""
    parts = data.parts.collect(Lists.first_rows, _TWINS)
    features = {name: np.concatenate([part[name] for part in parts])[:_TWINS] for name in parts[0]}
    count = len(features[model.feature_names[0]])

    def relevance(attribute: str, group: str) -> float:
        groups = {one.attribute: [None] * count for one in model.group_inputs}
        scores = model.predict(features, {**groups, attribute: [group] * count})
        return float(model.relevance(scores).mean())

    for inputs in model.group_inputs:
        own = {group: relevance(inputs.attribute, group) for group in inputs.groups}
        outsider = relevance(inputs.attribute, "\0no such group")
        for group in inputs.groups:
            # Where the inputs list every group, a twin is in one of the others.
            others = [own[other] for other in own if other != group]
            yield own[group] / (float(np.mean(others)) if inputs.complete else outsider) - 1


def _favour(change: float) -> str:
    size = f"{abs(change):.1%}" if abs(change) >= 0.001 else "under 0.1%"
    if change > 0:
        return f"is favoured: rated {size} more relevant"
    return f"is marked down: rated {size} less relevant" if change else "is rated the same"


def _listing(title: str, figures: dict[str, float], text: Callable[[float], str]) -> str:
    largest = sorted(figures.items(), key=lambda item: -abs(item[1]))[:MAX_LISTED]
    if len(largest) < len(figures):
        title += f" (the largest {len(largest)} of {len(figures):,})"
    return _table(title, {name: text(value) for name, value in largest})


def _table(title: str, rows: dict[str, str]) -> str:
    if not rows:
        return ""
    width = max(map(len, rows))
    return "\n".join([title, *(f"  {name:{width}}  {text}" for name, text in rows.items())])
