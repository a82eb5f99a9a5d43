"""How well models learn from simulated clicks, against models that see the judgments.

python -m benchmarks.click_quality TRAIN TEST    (two tables from `evenrank features`)
"""

import argparse

import numpy as np
import pandas as pd

from reranker.clicks import click_table, simulate_clicks
from reranker.core.measures import ndcg, rank_order
from reranker.tables import by_query, group_values, read_table
from reranker.training import DELTR, LambdaMART

TRUE_ATTENTION = 1 / np.arange(1, 11)
TRAINERS = {"ListNet": lambda: DELTR(gamma=0, colorblind=True), "LambdaMART": LambdaMART}


def ndcg_at_10(trainer, train: pd.DataFrame, test: pd.DataFrame) -> float:
    model = trainer().fit(train).model_
    order, offsets = by_query(test)
    test = test.iloc[order]
    features = {name: test[name].to_numpy(float) for name in model.feature_names}
    ranked = rank_order(model.predict(features, group_values(test)), offsets)
    return float(np.nanmean(ndcg(test["label"].to_numpy()[ranked], offsets, 10)))


def standardized(table: pd.DataFrame, column: str) -> pd.Series:
    values = table.groupby("qid")[column]
    return ((table[column] - values.transform("mean")) / values.transform("std")).fillna(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--favour", metavar="FEATURE", help="the logging ranker adds this to BM25")
    parser.add_argument("--searches", type=int, nargs="+", default=[3, 20, 100], help="per query")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train, test = read_table(arguments.train), read_table(arguments.test)
    scores = standardized(train, "score")
    if arguments.favour:
        scores += standardized(train, arguments.favour)

    columns = [f"{name}, {labels}" for name in TRAINERS for labels in ("raw", "corrected")]
    print(f"| Searches per query | Worst attention error | {' | '.join(columns)} |")
    print("|---" * (2 + len(columns)) + "|")
    for per_query in arguments.searches:
        log = simulate_clicks(
            train.assign(score=scores),
            searches=per_query * train["qid"].nunique(),
            random_state=arguments.seed,
        )
        raw, corrected = click_table(log, clip=1), click_table(log)
        error = np.abs(corrected.attention / TRUE_ATTENTION - 1).max()
        results = [
            f"{ndcg_at_10(trainer, result.table, test):.3f}"
            for trainer in TRAINERS.values()
            for result in (raw, corrected)
        ]
        print(f"| {per_query} | {error:.1%} | {' | '.join(results)} |", flush=True)
    judged = [
        f"{name} {ndcg_at_10(trainer, train, test):.3f}" for name, trainer in TRAINERS.items()
    ]
    print(f"\nTrained on the judgments: {', '.join(judged)}")


if __name__ == "__main__":
    main()
