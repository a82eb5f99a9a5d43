"""Relevance and exposure on MSRD, from the commands alone and through the proxy.

    python -m benchmarks.msrd FOLDER

The folder holds movies.jsonl.gz, with `budget_group`, and judgments-{train,test}.tsv.gz.
"""

import sys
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

INDEX = "bench-msrd"
METHODS = {
    "BM25": None,
    "ListNet": ["--gamma", "0"],
    "DELTR": [],
    "DELTR with `--feature-model`": ["--feature-model"],
    "Boosted DELTR": ["--method", "deltr-lightgbm"],
    "LambdaMART": ["--method", "lightgbm"],
}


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


def main(data: Path, url: str, folder: Path) -> None:
    where = ["--index", INDEX, "--group", "budget_group", "--url", url]
    command([EVENRANK, "index", data / "movies.jsonl.gz", *where], folder)
    command([EVENRANK, "init", *where], folder)
    command([EVENRANK, "features", data / "judgments-train.tsv.gz", "--out", "train.csv"], folder)
    settings = (folder / "evenrank.toml").read_text()
    clause = tomllib.loads(settings)["indices"][INDEX]["query"]
    judged = pd.read_csv(
        data / "judgments-test.tsv.gz", sep="\t", dtype={"doc_id": str, "query": str}
    )
    print("| Scorer | nDCG@10 | Ratio | With parity: nDCG@10 | Ratio |\n|---|---|---|---|---|")
    for name, options in METHODS.items():
        if options is not None:
            command([EVENRANK, "train", "train.csv", "--out", "model.json", *options], folder)
            settings = settings.replace("# model =", "model =")
        cells = []
        for constraint in ("none", "demographic_parity"):
            port, file = free_port(), folder / "served.toml"
            served = settings.replace("port = 9280", f"admin_port = 0\nport = {port}")
            file.write_text(served.replace('"demographic_parity"', f'"{constraint}"'))
            with listening([EVENRANK, "serve", "--config", file], port, folder):
                ndcg, ratio = measure(f"http://127.0.0.1:{port}", clause, judged)
            cells += [f"{ndcg:.3f}", f"{ratio:.2f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with engine() as engine_url, tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve(), engine_url, Path(scratch))
