"""How a minority fares at each depth: sorted, under the paper's parity, and under the default.

    python -m benchmarks.default_quality [--searches N]

Generated searches of 100 people go through `evenrank rerank`. Two cases go through the proxy too,
with the settings that `evenrank init` writes. Each cell is a member's chance of being at rank 1,
in the top 3, in the top 10 and on page 2, over that of a member of the largest group.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from opensearchpy import OpenSearch

from benchmarks.harness import EVENRANK, command, engine
from benchmarks.load import caller, free_port, listening
from tests.fairness import candidates
from tests.fairness.candidates import BIAS, THREE_ATTRIBUTES, minority, ratios, searches

INDEX = "bench-default"


def reranked(table: pd.DataFrame, folder: Path) -> list[pd.DataFrame]:
    table.to_parquet(folder / "in.parquet")
    tables = [table.assign(rank=table.groupby("qid")["score"].rank(ascending=False) - 1)]
    for options in (["--constraint", "demographic_parity"], []):
        files = ["in.parquet", "--out", "out.parquet"]
        command([EVENRANK, "rerank", *files, "--seed", "0", *options], folder)
        tables.append(pd.read_parquet(folder / "out.parquet"))
    return tables


def show(case: str, *found: np.ndarray | None) -> None:
    cells = ["" if one is None else ", ".join(f"{r:.2f}" for r in one) for one in found]
    print(f"| {case} | {' | '.join(cells)} |", flush=True)


def through_rerank(count: int, folder: Path) -> None:
    rng = np.random.default_rng(2027)
    for share in (0.02, 0.1, 0.3, 0.5):
        for bias in (0, BIAS):
            tables = reranked(searches(rng, minority(share, bias), count), folder)
            show(f"{share:.0%}, {'scored lower' if bias else 'unbiased'}", *map(ratios, tables))
    tables = reranked(candidates.both_ways(rng, count // 2), folder)
    for name, is_first in (("first", True), ("second", False)):
        halves = [table[(table["qid"].astype(int) < count // 2) == is_first] for table in tables]
        show(f"Both ways, {name} half", *map(ratios, halves))
    tables = reranked(searches(rng, THREE_ATTRIBUTES, count), folder)
    for column, (largest, *others) in THREE_ATTRIBUTES.items():
        for group in others:
            found = [ratios(table, group, largest, column) for table in tables]
            show(f"Three attributes: {column} {group}", *found)


def through_the_proxy(count: int, url: str, folder: Path) -> None:
    client = OpenSearch(url)
    for share in (0.1, 0.3):
        own, port = Path(tempfile.mkdtemp(dir=folder)), free_port()
        candidates.index_pools(client, INDEX, share)
        command([EVENRANK, "init", "--index", INDEX, "--group", "group", "--url", url], own)
        file = own / "evenrank.toml"
        file.write_text(file.read_text().replace("port = 9280", f"admin_port = 0\nport = {port}"))
        with listening([EVENRANK, "serve", "--config", file], port, own):
            call = caller(port, f"/{INDEX}/_search")
            pages = candidates.served(lambda body, call=call: json.loads(call(body)), count, share)
        show(f"{share:.0%}, scored lower, through the proxy", None, None, ratios(pages))
        for index in client.indices.get_alias(name=INDEX):
            client.indices.delete(index=index)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=20_000)
    count = parser.parse_args().searches
    print("| Minority | Sorted | The paper's parity | The default |\n|---|---|---|---|")
    with engine() as engine_url, tempfile.TemporaryDirectory() as scratch:
        through_rerank(count, Path(scratch))
        through_the_proxy(count // 4, engine_url, Path(scratch))
