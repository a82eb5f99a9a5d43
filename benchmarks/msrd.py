"""Relevance and exposure on MSRD, from the commands alone and through the proxy.

    python -m benchmarks.msrd FOLDER [headline|methods|choices]

The folder holds movies.jsonl.gz, with `budget_group`, and judgments-{train,test}.tsv.gz.

The test queries were in view when `init`'s features and the trees' settings were first chosen. So
a seeded quarter of the training queries is set aside for the headline. Never tune on those: make
choices on the other training queries, as `choices` does.
"""

import argparse
import re
import tempfile
import tomllib
from collections import Counter
from pathlib import Path

import ir_measures
import numpy as np
import pandas as pd
from opensearchpy import OpenSearch

from benchmarks.harness import EVENRANK, command, engine
from benchmarks.load import free_port, listening
from reranker import read_table
from reranker.training import LambdaMART

INDEX = "bench-msrd"
SET_ASIDE = 512
METHODS = {
    "BM25": None,
    "ListNet": ["--gamma", "0"],
    "DELTR": [],
    "DELTR with `--feature-model`": ["--feature-model"],
    "Boosted DELTR": ["--method", "deltr-lightgbm"],
    "LambdaMART": ["--method", "lightgbm"],
}
POLICIES = {
    "Sorted": 'constraint = "none"',
    "The default": 'constraint = "proportional"',
    "The paper's parity": 'constraint = "demographic_parity"',
    "The ledger": 'scope = "traffic"',
}
HEADLINE = ("BM25", "DELTR", "LambdaMART")
CROSS_FIELD = ("best_field", "any_words", "all_words", "phrase")


def read_judgments(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t", dtype={"query_id": str, "doc_id": str, "query": str})


def set_aside(judged: pd.DataFrame) -> set[str]:
    ids = sorted(set(judged["query_id"]))
    return set(np.random.default_rng(0).choice(ids, SET_ASIDE, replace=False).tolist())


def measure(url: str, clause: dict, judged: pd.DataFrame) -> tuple[float, float]:
    """nDCG@10, and exposure per low-budget film over that per high-budget film."""
    client, run = OpenSearch(url), {}
    films: Counter[str] = Counter()
    exposure: Counter[str] = Counter()
    for qid, text in judged.groupby("query_id")["query"].first().items():
        query = {"multi_match": {**clause["multi_match"], "query": text}}
        body = {"query": query, "size": 100, "_source": ["budget_group"]}
        hits = client.search(index=INDEX, body=body)["hits"]["hits"]
        run[qid] = {hit["_id"]: -float(rank) for rank, hit in enumerate(hits)}
        for rank, hit in enumerate(hits):
            group = hit["_source"].get("budget_group")
            films[group] += 1
            exposure[group] += (rank < 10) / np.log2(rank + 2)
    qrels = judged[judged["grade"] > 0].rename(columns={"grade": "relevance"})
    [ndcg] = ir_measures.calc_aggregate([ir_measures.nDCG @ 10], qrels, run).values()
    return ndcg, exposure["low"] / films["low"] / (exposure["high"] / films["high"])


def served_row(name: str, table: str, judged: pd.DataFrame, folder: Path) -> str:
    """Train on `table`, and search through the proxy under each of `POLICIES`."""
    settings = (folder / "evenrank.toml").read_text()
    clause = tomllib.loads(settings)["indices"][INDEX]["query"]
    if METHODS[name] is not None:
        command([EVENRANK, "train", table, "--out", "model.json", *METHODS[name]], folder)
        settings = settings.replace("# model =", "model =")
    cells = []
    for policy in POLICIES.values():
        port, file = free_port(), Path(tempfile.mkstemp(".toml", dir=folder)[1])
        served = settings.replace("port = 9280", f"admin_port = 0\nport = {port}")
        served = re.sub(r"(?m)^constraint = .*", policy, served)
        file.write_text(f'ledger.path = "{file.stem}"\n{served}')
        with listening([EVENRANK, "serve", "--config", file], port, folder):
            ndcg, ratio = measure(f"http://127.0.0.1:{port}", clause, judged)
        cells.append(f"{ndcg:.3f}, {ratio:.2f}")
    return " | ".join(cells)


def compare_choices(development: pd.DataFrame) -> None:
    """Held-out nDCG@10 of the defaults and of their rivals, with no other query in view."""
    default = LambdaMART().fit(development)
    plain = [name for name in default.model_.feature_names if name not in CROSS_FIELD]
    rivals = {
        "15 leaves": {"tree_settings": {"num_leaves": 15}},
        "No sampling of rows or features": {
            "tree_settings": {"subsample": 1, "colsample_bytree": 1}
        },
        "No cross-field features": {"features": plain},
    }
    print(f"| Choice | nDCG@10 |\n|---|---|\n| The defaults | {default.report_.chosen.ndcg:.3f} |")
    for name, settings in rivals.items():
        ndcg = LambdaMART(**settings).fit(development).report_.chosen.ndcg
        print(f"| {name} | {ndcg:.3f} |", flush=True)


def main(data: Path, part: str, url: str, folder: Path) -> None:
    where = ["--index", INDEX, "--group", "budget_group", "--url", url]
    command([EVENRANK, "index", data / "movies.jsonl.gz", *where], folder)
    command([EVENRANK, "init", *where], folder)
    judged = read_judgments(data / "judgments-train.tsv.gz")
    is_aside = judged["query_id"].isin(set_aside(judged))
    judged[~is_aside].to_csv(folder / "development.tsv", sep="\t", index=False)
    command([EVENRANK, "features", "development.tsv", "--out", "development.parquet"], folder)
    if part == "choices":
        compare_choices(read_table(folder / "development.parquet"))
        return
    print(f"| nDCG@10, exposure ratio | {' | '.join(POLICIES)} |\n|---|---|---|---|---|")
    for name in METHODS:
        if (name in HEADLINE) == (part == "headline"):
            row = served_row(name, "development.parquet", judged[is_aside], folder)
            print(f"| {name} | {row} |", flush=True)
    if part == "headline":
        # The data set's own split, for comparison with other work.
        training = data / "judgments-train.tsv.gz"
        command([EVENRANK, "features", training, "--out", "train.parquet"], folder)
        test = read_judgments(data / "judgments-test.tsv.gz")
        row = served_row("LambdaMART", "train.parquet", test, folder)
        print(f"| LambdaMART, from all training queries to the test queries | {row} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", nargs="?", choices=["headline", "methods", "choices"])
    given = parser.parse_args()
    with engine() as engine_url, tempfile.TemporaryDirectory() as scratch:
        try:
            main(given.folder.resolve(), given.part or "headline", engine_url, Path(scratch))
        finally:
            indices = OpenSearch(engine_url).indices
            for index in indices.get(index=f"{INDEX}-*"):
                indices.delete(index=index)
