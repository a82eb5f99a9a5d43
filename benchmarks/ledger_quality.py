"""What fairness over traffic costs and delivers, beside FairCo and prices found in hindsight.

    python -m benchmarks.ledger_quality FOLDER

The folder holds msrd/ (as for benchmarks.msrd) and deltr/TREC/, from the DELTR paper.
Exposure is counted from the pages, not taken from the ledger's books.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numba
import numpy as np
import pandas as pd

from benchmarks.harness import EVENRANK, command, engine
from reranker import ExposureLedger, FairExposure, Reranker, load_model, read_table
from reranker.demo.marketplace import (
    ATTENTION,
    PAGE,
    Market,
    Outcome,
    claim_parts,
    generate_market,
    judge,
    pages_fair_in_each_search,
    pages_from_ledger,
    sorted_pages,
)

INDEX = "bench-ledger-msrd"
SEARCHES = 50_000
LAMBDAS = 10.0 ** np.arange(-8, -1.9, 0.5)  # the paper's is 0.01
ROUNDS = 1000


@dataclass(frozen=True)
class Case:
    """Two groups get parity. Many get disparate treatment, with a tolerance of 0.2."""

    name: str
    market: Market
    traffic: np.ndarray
    goal: float  # the most unfairness that counts as fair

    @property
    def has_many(self) -> bool:
        return self.market.groups.max() > 1

    @property
    def terms(self) -> dict:
        many = {"constraint": "disparate_treatment", "tolerance": 0.2}
        many["due"] = "all_hits"  # as FairCo counts it, and the larger due
        return many if self.has_many else {"constraint": "demographic_parity"}

    def judge(self, pages: np.ndarray) -> Outcome:
        return judge(self.market, self.traffic, pages, by_merit=self.has_many, due="all_hits")

    def lost(self, outcome: Outcome) -> float:
        return self.judge(sorted_pages(self.traffic)).ndcg - outcome.ndcg

    def unfairness(self, outcome: Outcome) -> float:
        return outcome.short if self.has_many else np.abs(outcome.received / outcome.due - 1).max()

    def row(self, method: str, pages: np.ndarray) -> str:
        outcome = self.judge(pages)
        unit = "short" if self.has_many else "off"
        cells = [
            self.name,
            method,
            f"{self.lost(outcome):.4f}",
            f"{self.unfairness(outcome):.1%} {unit}",
        ]
        return f"| {' | '.join(cells)} |"


HEADER = "| Traffic | Ranking | nDCG@10 lost | Unfairness |\n|---|---|---|---|"


def market_of(table: pd.DataFrame, group: str) -> Market:
    """Short lists are padded with hits of no worth and no group."""
    table = table.assign(code=pd.factorize(table[group])[0])
    table = table.sort_values(["qid", "utility"], ascending=[True, False], kind="stable")
    table["place"] = table.groupby("qid").cumcount()
    wide = table.pivot(index="qid", columns="place", values=["utility", "label", "code"])
    utilities, gains = (
        wide[name].fillna(0).to_numpy(float).copy() for name in ("utility", "label")
    )
    return Market(utilities, gains, wide["code"].fillna(-1).to_numpy(np.int64).copy())


def prepare_films(data: Path, url: str, folder: Path) -> pd.DataFrame:
    """Index MSRD, train LambdaMART, and score the windows of the test queries."""
    where = ["--index", INDEX, "--group", "budget_group", "--url", url]
    if not (folder / "model.json").exists():
        command([EVENRANK, "index", data / "movies.jsonl.gz", *where], folder)
        command([EVENRANK, "init", *where], folder)
        for part in ("train", "test"):
            judgments = data / f"judgments-{part}.tsv.gz"
            command([EVENRANK, "features", judgments, "--out", f"{part}.parquet"], folder)
        train = ["train", "train.parquet", "--out", "model.json", "--method", "lightgbm"]
        command([EVENRANK, *train], folder)
    model = load_model(folder / "model.json")
    windows = Reranker(model).windows(read_table(folder / "test.parquet"))
    table = windows.table.take(windows.rows).assign(utility=windows.utilities)
    films = pd.read_json(data / "movies.jsonl.gz", lines=True, dtype={"id": str}).set_index("id")
    directors = films["director"].str.casefold().replace("", None)
    return table.assign(director=table["docno"].map(directors))


def film_cases(films: pd.DataFrame, rng: np.random.Generator, searches: int) -> list[Case]:
    budgets, directors = market_of(films, "group"), market_of(films, "director")
    count = len(budgets.groups)
    return [
        Case("MSRD, 2 budgets", budgets, rng.integers(count, size=searches), 0.02),
        Case("MSRD, directors", directors, rng.integers(count, size=searches), 0.01),
        Case("MSRD, directors, Zipf", directors, zipf(rng, count, searches), 0.03),
    ]


def experts(data: Path) -> Market:
    """W3C experts by gender. Each fold's test queries are scored by a least-squares fit."""
    tables = []
    for fold in sorted(data.glob("fold_*")):
        train, test = (
            np.loadtxt(next(fold.glob(f"*_{part}.csv")), delimiter=",")
            for part in ("train", "test")
        )
        weights = np.linalg.lstsq(np.c_[train[:, 2:-1], np.ones(len(train))], train[:, -1])[0]
        utility = np.clip(test[:, 2:-1] @ weights[:-1] + weights[-1], 0, None)
        columns = {"qid": test[:, 0], "group": test[:, 1], "label": test[:, -1], "utility": utility}
        tables.append(pd.DataFrame(columns).sample(frac=1, random_state=0))  # the files are sorted
    return market_of(pd.concat(tables), "group")


def zipf(rng: np.random.Generator, queries: int, searches: int) -> np.ndarray:
    popularity = rng.permutation(1 / np.arange(1, queries + 1))
    return rng.choice(queries, searches, p=popularity / popularity.sum())


@numba.njit
def fill_page(scores, groups, page):
    """By falling score, around the hits of unknown group, as the ledger does."""
    for hit in range(len(scores)):
        scores[hit] = scores[hit] if groups[hit] >= 0 else -np.inf
    for rank in range(PAGE):
        page[rank] = rank if groups[rank] < 0 else scores.argmax()
        scores[page[rank]] = -np.inf


@numba.njit
def fairco(utilities, groups, parts, traffic, gain):
    """Morik, Singh, Hong and Joachims (SIGIR 2020), with a group's due as its merit."""
    due, received = np.zeros(groups.max() + 2), np.zeros(groups.max() + 2)  # the last is unknown
    pages, rates = np.zeros((len(traffic), PAGE), np.int64), np.zeros(groups.shape[1])
    for step, query in enumerate(traffic):
        for hit, group in enumerate(groups[query]):
            rates[hit] = received[group] / due[group] if due[group] > 0 else 1.0
        # The paper subtracts each rate from the highest, which is the same for every hit.
        fill_page(utilities[query] - gain * step * rates, groups[query], pages[step])
        to_groups = 0.0
        for rank, hit in enumerate(pages[step]):
            received[groups[query, hit]] += ATTENTION[rank]
            to_groups += ATTENTION[rank] * (groups[query, hit] >= 0)
        for hit, group in enumerate(groups[query]):
            due[group] += to_groups * parts[query, hit]
    return pages


@numba.njit
def pages_at_prices(scaled, groups, prices):
    pages = np.zeros((len(groups), PAGE), np.int64)
    for query in range(len(groups)):
        fill_page(scaled[query] + prices[groups[query]], groups[query], pages[query])
    return pages


def hindsight(case: Case, rng: np.random.Generator) -> np.ndarray:
    """The prices of one linear program over all of the traffic, approached by dual ascent.

    At the best prices many hits tie, so each search draws from the pages of the last rounds.
    Some dues are more than any page can give, so prices are bounded by what wins the last rank.
    """
    market, traffic = case.market, case.traffic
    scaled = market.utilities / (market.utilities[:, :PAGE] @ ATTENTION + 1e-12)[:, None]
    searches = np.bincount(traffic, minlength=len(scaled))
    due = case.judge(sorted_pages(traffic)).due
    target, bounds = (0.8, (0, 1 / ATTENTION.sum())) if case.has_many else (1, (-1, 1))
    prices, last_rounds = np.zeros(len(due)), []
    for step in range(ROUNDS):
        pages = pages_at_prices(scaled, market.groups, prices)
        shown = np.take_along_axis(market.groups, pages, axis=1).ravel() + 1
        received = np.bincount(shown, np.outer(searches, ATTENTION).ravel(), len(due) + 1)[1:]
        debt = (target * due - received) / np.maximum(due, 10)
        prices = np.clip(prices + 0.15 * debt / np.sqrt(1 + step), *bounds)
        if step >= ROUNDS // 2:
            last_rounds.append(pages)
    # A query's searches step through the rounds, which mixes them more evenly than chance would.
    in_turn = pd.Series(traffic).groupby(traffic).cumcount().to_numpy() * 7
    start = rng.integers(len(last_rounds), size=len(scaled))[traffic]
    return np.array(last_rounds)[(start + in_turn) % len(last_rounds), traffic]


def best_fairco(case: Case) -> tuple[float, np.ndarray]:
    """The cheapest λ that meets the goal, or else the fairest. Such hindsight flatters FairCo."""
    market, tried = case.market, []
    parts = claim_parts(market, case.has_many, "all_hits")
    for gain in LAMBDAS:
        pages = fairco(market.utilities, market.groups, parts, case.traffic, gain)
        outcome = case.judge(pages)
        tried.append(((max(case.unfairness(outcome), case.goal), -outcome.ndcg), gain, pages))
    return min(tried, key=lambda attempt: attempt[0])[1:]


def rows(case: Case, rng: np.random.Generator) -> Iterator[str]:
    market, traffic = case.market, case.traffic
    yield case.row("Sorted", sorted_pages(traffic))
    if not case.has_many:
        each = pages_fair_in_each_search(market, traffic, FairExposure("demographic_parity"), rng)
        yield case.row("Fair in each search", each)
    gain, pages = best_fairco(case)
    yield case.row(f"FairCo, λ = {gain:.0e}", pages)
    yield case.row("Prices in hindsight", hindsight(case, rng))
    yield case.row(
        "**The ledger**", pages_from_ledger(market, traffic, ExposureLedger(**case.terms))
    )


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=lambda name: Path(name).resolve())
    parser.add_argument("--searches", type=int, default=SEARCHES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the model between runs")
    return parser.parse_args()


def main() -> None:
    given = arguments()
    rng, searches = np.random.default_rng(given.seed), given.searches
    with engine() as url, tempfile.TemporaryDirectory() as scratch:
        films = prepare_films(given.data / "msrd", url, given.keep or Path(scratch))
    people, shop = experts(given.data / "deltr/TREC"), generate_market(rng, 5000, 1000, 100)
    print(HEADER)
    for case in [
        *film_cases(films, rng, searches),
        Case(
            "W3C experts, 2 genders", people, rng.integers(len(people.groups), size=searches), 0.02
        ),
        Case("Generated sellers, Zipf", shop, zipf(rng, len(shop.groups), searches), 0.03),
    ]:
        for row in rows(case, rng):
            print(row, flush=True)


if __name__ == "__main__":
    main()
