"""What training saw, as data and as text."""

import math
from dataclasses import dataclass

import numpy as np

from reranker.core.measures import Floats
from reranker.models import Model
from reranker.training.datasets.lists import Lists
from reranker.training.datasets.prepare import TrainingData
from reranker.training.gamma.choice import Choice
from reranker.training.gamma.trials import Baseline, Trial, compare
from reranker.training.loss import gamma_text

MOST_INPUTS_SHOWN = 40
_TWINS = 1000  # rows on which a group's effect is measured


@dataclass(frozen=True)
class Report:
    """What training saw. `str(report)` is the summary that `evenrank train` prints."""

    method: str
    rows: int
    queries: int
    unjudged: int
    held_out_rows: int
    groups: tuple[str, ...]  # the protected ones
    trials: tuple[Trial, ...]  # by rising γ, then any that treat each group by itself
    chosen: Trial
    baseline: Baseline | None  # None if the table came with no order
    target: float | None  # None if γ was given
    depth: int | None  # the ranks that count in exposure; None for the whole list
    favours: dict[str, float]  # by what share being in each group changes expected relevance
    weights: dict[str, float]  # per standard deviation of each input
    importances: dict[str, float]  # each feature's or group's share of the trees' gain
    trees: int
    left_out: dict[str, str]  # the columns that are no features, with the reason
    suspect: dict[str, str]  # features that may give away the label or the group
    imported: bool = False

    @property
    def out_of_reach(self) -> bool:
        return self.target is not None and self.chosen.ratio < self.target

    def __str__(self) -> str:
        queries = f"{self.queries:,} {'query' if self.queries == 1 else 'queries'}"
        heading = f"{self.method} on {self.rows:,} rows of {queries}"
        if self.unjudged:
            heading += f"; left out {self.unjudged:,} unjudged (blank label)"
        sections = [
            heading,
            self._trade_off(),
            "\n".join(filter(None, [self._verdict(), self._excused()])),
            self._held_out(),
            self._comparison(),
            self._favours(),
            _listing("Weights, per standard deviation", self.weights, "+.4g"),
            _listing(f"Importances in {self.trees} trees", self.importances, ".1%"),
            _table("Columns that are not features (--feature chooses them)", self.left_out),
            "\n".join(
                f"Check the feature {name!r}: it {why}." for name, why in self.suspect.items()
            ),
        ]
        return "\n\n".join(filter(None, sections))

    @property
    def _ndcg(self) -> str:
        return f"nDCG@{self.chosen.ndcg_depth}"

    def _trade_off(self) -> str:
        if len(self.trials) < 2:
            return ""
        lines = [f"{'γ':>10}  {self._ndcg:>10}  correlation  lowest exposure ratio"]
        for trial in self.trials:
            # Rounded down, so that a near miss never reads as a hit.
            ratio = np.floor(min(trial.ratios.values(), default=np.nan) * 1e4) / 1e4
            figures = f"{trial.ndcg:10.3f}  {trial.correlation:11.3f}  {ratio:.4f}"
            if trial.levelled:
                gamma = "+ lifts"
            else:
                gamma = "by group" if isinstance(trial.gamma, tuple) else gamma_text(trial.gamma)
            mark = "  <- chosen" if trial is self.chosen else ""
            lines.append(f"{gamma:>10}  {figures}{mark}")
        return "\n".join(lines)

    def _verdict(self) -> str:
        if self.target is None:
            return ""
        gamma = f"γ = {gamma_text(self.chosen.gamma)}"
        by_group = isinstance(self.chosen.gamma, tuple)
        if by_group:
            gamma += f" (for {', '.join(self.groups)})"
        if math.isnan(self.chosen.ratio):
            return (
                f"{gamma}, so there is no exposure penalty: no held-out list holds both a "
                "protected group and another. If the table has groups, name them with --group."
            )
        if self.out_of_reach:
            return (
                f"The target ratio {self.target:g} is out of reach: no γ met it with a useful "
                f"ranking.\n{gamma} is the best trade of relevance for exposure.\n"
                "A constraint in `evenrank serve` or `evenrank rerank` can close the rest."
            )
        if self.chosen.levelled:
            return f"{gamma}, with each lift then set directly, meets the target {self.target:g}."
        if by_group:
            return f"{gamma} meets the target ratio {self.target:g}, which no shared γ did."
        if self.chosen.gamma == 0 and self.chosen.excused and not self.favours:
            return f"{gamma}: no group trails by more than chance explains."
        if self.chosen.gamma == 0:
            return f"{gamma}: exposure meets the target ratio {self.target:g} with no penalty."
        return f"{gamma} is the smallest that meets the target ratio {self.target:g}."

    def _excused(self) -> str:
        if not self.chosen.excused:
            return ""
        return (
            f"Under the target, but not found to trail: {', '.join(sorted(self.chosen.excused))}. "
            "To aim at one of them, name it with --protected."
        )

    def _held_out(self) -> str:
        ranks = f"top {self.depth}" if self.depth else "whole list"
        orders = [order for order in (self.chosen, self.baseline) if order]
        figures = {self._ndcg: [order.ndcg for order in orders]}
        for group in self.chosen.ratios:
            name = f"exposure of {group} / the rest ({ranks})"
            figures[name] = [order.ratios.get(group, math.nan) for order in orders]
        lines = {name: "  ".join(f"{x:.3f}" for x in row) for name, row in figures.items()}
        if self.baseline:
            lines = {"": f"model  {self.baseline.name}", **lines}
        if self.imported:
            return _table("On these rows (too kind, if the booster was trained on them)", lines)
        return _table(f"Held out ({self.held_out_rows:,} rows)", lines)

    def _comparison(self) -> str:
        old = self.baseline
        if old is None:
            return "The table has no rank or score, so there is no old order to compare with."
        change = f"{self._ndcg} {old.change:+.3f}"
        if math.isnan(old.low):
            return f"Against the {old.name}: {change}, on too few queries for an interval."
        change += f" (95% interval {old.low:+.3f} to {old.high:+.3f})"
        if old.high < 0:
            return f"The model is worse than the {old.name}: {change}."
        if old.low > 0:
            return f"The model is better than the {old.name}: {change}."
        return f"The model cannot be told apart from the {old.name}: {change}."

    def _favours(self) -> str:
        if not self.favours:
            return "The model reads no group." if self.groups and not self.imported else ""
        lines = {}
        for group, change in self.favours.items():
            size = f"{abs(change):.1%}" if abs(change) >= 0.001 else "under 0.1%"
            if change > 0:
                lines[group] = f"is favoured: rated {size} more relevant"
            elif change < 0:
                lines[group] = f"is marked down: rated {size} less relevant"
            else:
                lines[group] = "is neither favoured nor marked down"
        title = "The model reads groups. Beside a document that differs only in its group,"
        return _table(title, lines)


def make_report(
    method: str,
    model: Model,
    data: TrainingData,
    choice: Choice,
    target: float | None,
    attention: Floats,
) -> Report:
    scorer, weights = choice.scorer, {}
    has_only_lifts = scorer.trees and scorer.tree_weight is None
    if scorer.linear and not has_only_lifts:
        weights = dict(zip(model.input_names, scorer.linear.weights, strict=True))
    if scorer.tree_weight is not None:
        weights["(LambdaMART score)"] = scorer.tree_weight
    owners = {one.name: one.feature for one in model.category_inputs}
    importances: dict[str, float] = {}
    for name, share in zip(model.input_names, scorer.importances, strict=False):
        owner = owners.get(name, name)
        importances[owner] = importances.get(owner, 0.0) + share
    groups, baseline = data.encoding.group_names, None
    if data.columns.old_order:
        name = "logged order" if data.columns.old_order == "logged_rank" else "engine's order"
        baseline = compare(name, choice.scores, choice.learner.held_out, groups, attention)
    shared = [one for one in choice.trials if not (isinstance(one.gamma, tuple) or one.levelled)]
    separate = choice.trials[len(shared) :]
    return Report(
        method=method,
        rows=data.summary.rows,
        queries=len(data.summary.keys),
        unjudged=data.summary.unjudged,
        held_out_rows=len(choice.scores),
        groups=tuple(groups),
        trials=(*sorted(shared, key=lambda trial: trial.largest_gamma), *separate),
        chosen=choice.chosen,
        baseline=baseline,
        target=target,
        depth=len(attention) if len(attention) < data.summary.longest_list else None,
        favours=_group_effects(model, data) if model.reads_groups else {},
        weights=weights,
        importances=importances,
        trees=len(scorer.trees),
        left_out=data.columns.left_out,
        suspect=data.columns.suspect,
    )


def _group_effects(model: Model, data: TrainingData) -> dict[str, float]:
    """Score some real rows as members of each group, and again as their twins outside it."""
    parts = data.parts.collect(Lists.first_rows, _TWINS)
    features = {name: np.concatenate([part[name] for part in parts])[:_TWINS] for name in parts[0]}
    count = len(features[model.feature_names[0]])

    def relevance(attribute: str, group: str) -> float:
        groups = {one.attribute: [None] * count for one in model.group_inputs}
        scores = model.predict(features, {**groups, attribute: [group] * count})
        return float(model.relevance(scores).mean())

    favours = {}
    for inputs in model.group_inputs:
        own = {group: relevance(inputs.attribute, group) for group in inputs.groups}
        outsider = relevance(inputs.attribute, "\0no such group")
        for group, name in zip(inputs.groups, inputs.names, strict=True):
            # Where the inputs list every group, a twin is in one of the others.
            others = [own[other] for other in own if other != group]
            twin = float(np.mean(others)) if inputs.complete else outsider
            favours[name if len(data.encoding.protected) > 1 else group] = own[group] / twin - 1
    return favours


def _listing(title: str, figures: dict[str, float], style: str) -> str:
    largest = sorted(figures.items(), key=lambda item: -abs(item[1]))[:MOST_INPUTS_SHOWN]
    if len(largest) < len(figures):
        title += f" (the largest {len(largest)} of {len(figures)})"
    return _table(title, {name: f"{value:{style}}" for name, value in largest})


def _table(title: str, rows: dict[str, str]) -> str:
    if not rows:
        return ""
    width = max(map(len, rows))
    return "\n".join([title, *(f"  {name:{width}}  {text}" for name, text in rows.items())])
