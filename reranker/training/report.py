"""What training saw, as data and as text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reranker.training.gamma.trials import Trial
from reranker.training.loss import Gamma

MOST_INPUTS_SHOWN = 40


@dataclass(frozen=True)
class Report:
    method: str
    rows: int
    queries: int
    unjudged: int
    held_out_rows: int
    groups: tuple[str, ...]  # the protected ones
    trials: tuple[Trial, ...]  # by rising γ, then those with a γ for each group
    chosen: Trial
    target: float | None  # None if γ was given
    depth: int | None
    weights: dict[str, float]  # per standard deviation of each input
    importances: dict[str, float]  # each input's share of the trees' gain
    trees: int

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
            self._verdict(),
            self._held_out(),
            _listing("Weights, per standard deviation", self.weights, "+.4g"),
            _listing(f"Importances in {self.trees} trees", self.importances, ".1%"),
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
            ratio = np.floor(trial.ratio * 1e4) / 1e4  # so that a near miss never reads as a hit
            figures = f"{trial.ndcg:10.3f}  {trial.correlation:11.3f}  {ratio:.4f}"
            gamma = "by group" if isinstance(trial.gamma, tuple) else gamma_text(trial.gamma)
            mark = "  <- chosen" if trial is self.chosen else ""
            lines.append(f"{gamma:>10}  {figures}{mark}")
        return "\n".join(lines)

    def _verdict(self) -> str:
        if self.target is None:
            return ""
        gamma = f"γ = {gamma_text(self.chosen.gamma)}"
        if by_group := isinstance(self.chosen.gamma, tuple):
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
        if by_group:
            return f"{gamma} meets the target ratio {self.target:g}, which no shared γ did."
        if self.chosen.gamma == 0:
            return f"{gamma}: exposure meets the target ratio {self.target:g} with no penalty."
        return f"{gamma} is the smallest that meets the target ratio {self.target:g}."

    def _held_out(self) -> str:
        ranks = f"top {self.depth}" if self.depth else "whole list"
        figures = {self._ndcg: self.chosen.ndcg} | {
            f"exposure of {group} / the rest ({ranks})": ratio
            for group, ratio in self.chosen.ratios.items()
        }
        return _table(f"Held out ({self.held_out_rows:,} rows)", list(figures.items()), ".3f")


def gamma_text(gamma: Gamma) -> str:
    return ", ".join(f"{one:.3g}" for one in (gamma if isinstance(gamma, tuple) else [gamma]))


def _listing(title: str, figures: dict[str, float], style: str) -> str:
    largest = sorted(figures.items(), key=lambda item: -abs(item[1]))[:MOST_INPUTS_SHOWN]
    if len(largest) < len(figures):
        title += f" (the largest {len(largest)} of {len(figures)})"
    return _table(title, largest, style) if figures else ""


def _table(title: str, rows: Sequence[tuple[str, float]], style: str) -> str:
    width = max(len(name) for name, _ in rows)
    return "\n".join([title, *(f"  {name:{width}}  {value:{style}}" for name, value in rows)])
