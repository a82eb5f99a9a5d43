"""Train the demo's models from simulated clicks."""

from pathlib import Path

import numpy as np
import pandas as pd

from reranker.clicks import click_table, simulate_clicks
from reranker.core.kernels import always_compile
from reranker.fairness import FairExposure
from reranker.features import Provenance
from reranker.ledger import ExposureLedger
from reranker.pipeline import Reranker
from reranker.training import DELTR

SEARCHES = 20_000


def learn(
    results: pd.DataFrame, truth: pd.DataFrame, provenance: Provenance, folder: Path
) -> tuple[Path, Path]:
    """Let biased recruiters click on `results`; return the files of ListNet and DELTR."""
    appeal = truth[["qid", "docno", "appeal"]].rename(columns={"appeal": "label"})
    log = simulate_clicks(results.merge(appeal), searches=SEARCHES, shuffle=1.5, random_state=0)
    table = click_table(log).table
    listnet, deltr = folder / "listnet.json", folder / "deltr.json"
    for path, estimator in (
        (listnet, DELTR(protected=["female"], gamma=0)),
        (deltr, DELTR(protected=["female"], gamma="auto", depth=10)),
    ):
        estimator.fit(table, provenance=provenance).model_.save(path)
    return listnet, deltr


def compile_kernels() -> None:
    """Train and rank on noise, so that a first run compiles while it waits for the engine."""
    always_compile()
    rows = np.arange(600)
    feature = np.random.default_rng(0).normal(size=len(rows))
    table = pd.DataFrame({"qid": rows // 20, "docno": rows, "group": rows % 2, "feature": feature})
    table["label"] = 1.0 * (feature > 0)
    Reranker(DELTR(gamma=1).fit(table).model_, FairExposure()).transform(table)
    ExposureLedger().rank([2, 1], ["female", "male"])
