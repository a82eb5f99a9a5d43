"""What LightGBM minimises, and what early stopping watches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from reranker.core.measures import Floats, Ints, ideal_dcg, ndcg, rank_order
from reranker.training.datasets.judgments import Judgments, LabelScale
from reranker.training.loss import score_loss

# LightGBM refuses very long lists, and learns only from the top of each.
LONGEST_LIST = 1000


@dataclass(frozen=True)
class LambdaRank:
    """LightGBM wants small whole labels, so each label becomes a level whose gain is its grade."""

    labels: LabelScale

    def labels_and_sizes(self, judgments: Judgments) -> tuple[Floats, Ints]:
        levels = self.labels.relevance(self.labels.levels)
        cuts = np.concatenate([judgments.offsets, *self._cuts_within(judgments.offsets)])
        labels = np.searchsorted(levels, judgments.labels, "right").astype(np.float64) - 1
        return labels, np.diff(np.sort(cuts))

    def parameters(self) -> dict[str, Any]:
        gains = self.labels.grades(self.labels.levels)
        return {
            "objective": "lambdarank",
            "learning_rate": 0.05,
            "label_gain": (gains / gains[-1]).tolist(),
        }

    def held_out_loss(self, judgments: Judgments) -> Callable[[Floats], float]:
        labels, offsets = judgments.labels, judgments.offsets
        ideal = ideal_dcg(labels, offsets, None)

        # Over the whole list, since nDCG@10 of a few queries moves in jumps.
        def loss(scores: Floats) -> float:
            ranked = labels[rank_order(scores, offsets)]
            return -float(np.nansum(ndcg(ranked, offsets, None, ideal) * judgments.query_weights))

        return loss

    @staticmethod
    def _cuts_within(offsets: Ints) -> list[Ints]:
        sizes = np.diff(offsets)
        pieces = np.ceil(sizes / LONGEST_LIST).astype(np.int64)
        return [
            offsets[query] + sizes[query] * np.arange(1, pieces[query]) // pieces[query]
            for query in np.flatnonzero(pieces > 1)
        ]


@dataclass(frozen=True)
class DeltrObjective:
    gamma: float

    def labels_and_sizes(self, judgments: Judgments) -> tuple[Floats, Ints]:
        return judgments.targets, np.diff(judgments.offsets)

    def parameters(self) -> dict[str, Any]:
        return {"objective": "none", "learning_rate": 0.1}

    def derivatives(self, scores: Floats, judgments: Judgments) -> tuple[Floats, Floats]:
        scores = np.ascontiguousarray(scores, np.float64)
        _, slopes, curvature = score_loss(scores, judgments, self.gamma)
        # LightGBM counts a leaf's rows by their curvature, and expects about 1 for each.
        scale = len(scores) / curvature.sum()
        return slopes * scale, curvature * scale

    def held_out_loss(self, judgments: Judgments) -> Callable[[Floats], float]:
        return lambda scores: score_loss(scores, judgments, self.gamma)[0]


Objective = LambdaRank | DeltrObjective
