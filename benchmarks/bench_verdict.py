"""How often the audit's verdict is wrong, on generated tables whose truth is known."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Row
from reranker.audit import compare
from tests.audit.data import fair, planted

AUDITS = 200
THREE = {"group.sex": [1, 1], "group.age": [3, 4, 3], "group.ethnicity": [60, 18, 13, 6, 3]}
SELLERS = 1 / np.arange(1, 5001)
OPTIONS = {"hired": ("outcome", "hired"), "job": ("by", "job"), "p": ("probabilities", {"g0": "p"})}


def with_decisions(rng: np.random.Generator) -> pd.DataFrame:
    table = fair(rng, 200, [7, 2, 1], documents=3000)
    return table.assign(hired=table["score"] > 12, job=table["qid"] % 5)


def with_probabilities(rng: np.random.Generator) -> pd.DataFrame:
    table = fair(rng, 200, documents=3000).drop(columns="group")
    return table.assign(p=rng.beta(1, 2, 3000)[table["docno"]])


def split_up(rng: np.random.Generator, queries: int) -> pd.DataFrame:
    table = planted(rng, queries, 0.7, share=0.2)
    numbers = rng.integers(np.where(table["group"] == "women", 20, 80))
    return table.assign(group=table["group"] + numbers.astype(str))


FAIR = {
    "2 groups, 20 queries": partial(fair, queries=20),
    "2 groups, 5,000 queries": partial(fair, queries=5000),
    "a 5% group, 100 queries": partial(fair, queries=100, shares=[95, 5]),
    "12 groups, 200 queries": partial(fair, queries=200, shares=SELLERS[:12]),
    "3 attributes, 200 queries": partial(fair, queries=200, shares=THREE),
    "300 documents in 500 queries": partial(fair, queries=500, shares=[7, 2, 1], documents=300),
    "50 queries in 500 searches": partial(fair, queries=50, shares=[7, 2, 1], repeats=10),
    "3 attributes, both kinds of repeats": partial(
        fair, queries=100, shares=THREE, documents=1000, repeats=5
    ),
    "hires in 5 job families": with_decisions,
    "groups as probabilities": with_probabilities,
    "100 groups, 500 queries": partial(fair, queries=500, shares=np.ones(100)),
    "5,000 groups, both kinds of repeats": partial(
        fair, queries=500, shares=SELLERS, documents=20_000, repeats=4
    ),
}
BEHIND = {
    f"{share:.0%} group, {queries:,} queries": partial(
        planted, queries=queries, ratios=0.7, share=share
    )
    for share, queries in [(0.5, 3), (0.5, 15), (0.5, 60), (0.1, 300)]
}
for count in (300, 1000):
    BEHIND[f"a fifth of 100 groups, {count:,} queries"] = partial(split_up, queries=count)
HIDDEN = {
    "at rank 1 alone": partial(planted, queries=2000, ratios=0.6, depth=1),
    "in half of the jobs": partial(planted, queries=2000, ratios=[0.6, 1]),
    "for each sex in half of the jobs": partial(planted, queries=2000, ratios=[0.6, 1 / 0.6]),
}
EVEN = {"2 groups, 300 queries": partial(fair, queries=300)}
# The cases, what goes wrong, the verdicts that count as that, and the percentage allowed.
TRIALS = [
    (FAIR, "Fair data is called a gap", ["gap"], 5),
    (BEHIND, "A true 0.7 passes", ["no_gap"], 5),
    (HIDDEN, "A true 0.6 is missed", ["no_gap", "undefined"], 10),
    (EVEN, "Fair data does not pass", ["gap", "undefined"], 10),
]


def verdict(table: pd.DataFrame) -> str:
    options = {name: value for column, (name, value) in OPTIONS.items() if column in table}
    return compare(table, **options).verdicts["ranking"].verdict


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    for cases, what, wrong, allowed in TRIALS:
        for name, generate in cases.items():
            verdicts = [verdict(generate(rng)) for _ in range(AUDITS)]
            errors, limit = int(np.isin(verdicts, wrong).sum()), AUDITS * allowed / 100
            yield Row(f"{what}: {name}", "Python", errors, "the limit", limit, 1, unit="audits")
