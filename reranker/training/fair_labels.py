"""FA*IR before training: the DELTR paper's pre-processing baseline."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from reranker.tables import AnyFrame, standardize
from reranker.training.datasets.prepare import REQUIRED

if TYPE_CHECKING:
    from reranker.pipeline import Policy


def fair_labels(frame: AnyFrame, policy: "Policy", random_state: int = 0) -> pd.DataFrame:
    """The judged rows, with each query's labels handed out again in the order `policy` gives.

    Each query keeps its set of labels, so any estimator can train on the result.

    Args:
        frame: a table with `qid`, `docno`, `label` and groups.
        policy: orders each query's rows, taking their labels as scores.
        random_state: seeds the draw, for a policy that makes one.

    Returns:
        The standard table, with its new `label`.
    """
    from reranker.pipeline import Reranker  # training itself needs no solver

    judged = standardize(frame, require=REQUIRED).dropna(subset="label")
    labels = judged["label"].to_numpy()
    fair, rng = np.empty(len(labels)), np.random.default_rng(random_state)
    by_label = judged.drop(columns="rank", errors="ignore").assign(score=labels)
    for rows, plan in Reranker(None, policy).plans(by_label):
        fair[rows[plan.sample(rng)]] = np.sort(labels[rows])[::-1]
    return judged.assign(label=fair)
