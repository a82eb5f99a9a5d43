"""The solver beside HiGHS, and `evenrank rerank` beside pandas."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linprog

from benchmarks.harness import EVENRANK, Row, command, seconds
from reranker.core.policy import position_weights
from reranker.fairness import FairExposure, FairStar
from reranker.pipeline import Policy

Window = tuple[np.ndarray, np.ndarray]
HIGHS = "HiGHS, compact LP"
DEFAULT, PARITY = "proportional", "demographic_parity"
UNKNOWN = -1
COPY_WITH_PANDAS = (
    "import pandas, sys; pandas.read_csv(sys.argv[1]).to_csv(sys.argv[2], index=False)"
)
FORMS: dict[str, Callable[[np.ndarray], object]] = {
    "a list": lambda groups: [None if one == UNKNOWN else f"group {one}" for one in groups],
    "a string array": lambda groups: np.array([f"group {number}" for number in groups]),
    "an integer array": lambda groups: groups,
}


def windows(rng: np.random.Generator, n: int, groups: int, count: int = 100) -> list[Window]:
    """Unsorted utilities that favour some groups, so that the constraint binds."""
    numbers = [rng.permutation(np.arange(n) % groups) for _ in range(count)]
    return [(0.4 + 0.4 * rng.random(n) + 0.2 * one / groups, one) for one in numbers]


def ours(policy: Policy, cases: list[Window], form: str = "a list", **fixed: object) -> float:
    """Seconds per `solve` plus `sample`."""
    given = [(utilities, FORMS[form](groups)) for utilities, groups in cases]
    rng = np.random.default_rng(0)
    repeats = max(3, len(given) // 4)
    return seconds(
        lambda: [policy.solve(*one, **fixed).sample(rng) for one in given], repeats
    ) / len(given)


def highs(constraint: str, depth: int, cases: list[Window]) -> float:
    """Seconds per solve alone, with columns only for ranks that have attention."""
    times = []
    for utilities, groups in cases:
        n = len(utilities)
        attention = position_weights("log", depth, depth)
        labels = np.arange(n) if constraint == "individual" else groups
        members = (labels == np.unique(labels[labels != UNKNOWN])[:, None]).astype(float)
        claims = members.sum(axis=1) if constraint in (PARITY, DEFAULT) else members @ utilities
        rates = members * (utilities if constraint == "disparate_impact" else 1) / claims[:, None]
        rows, targets = np.diff(rates, axis=0), np.zeros(len(rates) - 1)
        if UNKNOWN in labels:
            as_sorted = (labels == UNKNOWN)[np.argsort(-utilities)[:depth]] @ attention
            rows, targets = np.vstack([rows, labels == UNKNOWN]), np.r_[targets, as_sorted]
        sums = np.eye(depth) if constraint == DEFAULT else attention[None]  # each rank, or all
        fair = sparse.kron(sparse.csr_array(rows), sums, "csr")
        filled = sparse.kron(np.ones((1, n)), sparse.eye_array(depth), "csr")
        problem = (
            -np.outer(utilities, attention).ravel(),
            sparse.kron(sparse.eye_array(n), np.ones((1, depth)), "csr"),
            np.ones(n),
            sparse.vstack([filled, fair]),
            np.r_[np.ones(depth), targets.repeat(len(sums))],
        )
        solved = linprog(*problem)
        plan = FairExposure(constraint, depth=depth).solve(utilities, FORMS["a list"](groups))
        if not solved.success or abs(plan.utility + solved.fun) > 1e-6:
            raise RuntimeError(f"{plan} disagrees with HiGHS: {solved.fun}, {solved.message}")
        times.append(seconds(lambda problem=problem: linprog(*problem), repeats=1))
    return float(np.mean(times))


def solver_rows(rng: np.random.Generator) -> Iterator[Row]:
    def row(what: str, constraint: str, depth: int, cases: list[Window], target: int | None) -> Row:
        time = ours(FairExposure(constraint, depth=depth), cases)
        peer = highs(constraint, depth, cases[: 10 if depth == 10 else 2])
        return Row(what, "Python", time, HIGHS, peer, faster_by=target)

    two = windows(rng, 100, 2)
    yield row("The default, 100 documents, depth 10, 2 groups", DEFAULT, 10, two, 200)
    yield row("The default, 3 groups", DEFAULT, 10, windows(rng, 100, 3), None)
    for form in FORMS:
        what = f"Parity, 100 documents, depth 10, 2 groups in {form}"
        peer = highs(PARITY, 10, two[:10])
        yield Row(what, "Python", ours(FairExposure(PARITY), two, form), HIGHS, peer, faster_by=200)
    partly = [(one, np.where(rng.random(100) < 0.15, UNKNOWN, groups)) for one, groups in two]
    yield row("Parity, 2 groups, 15% of unknown group", PARITY, 10, partly, 200)
    yield row("Disparate treatment, 2 groups", "disparate_treatment", 10, two, 200)
    yield row("Disparate impact, 2 groups", "disparate_impact", 10, two, 200)
    for groups, target in ((3, 20), (8, 20), (16, 5)):
        yield row(f"Parity, {groups} groups", PARITY, 10, windows(rng, 100, groups), target)
    yield row("Parity, 100 groups", PARITY, 10, windows(rng, 100, 100, count=10), None)
    yield row("Parity, 2 groups, depth 100", PARITY, 100, two, None)
    close = [(utilities + 1, groups) for utilities, groups in two]  # so that a fair plan exists
    yield row("Individual, depth 100", "individual", 100, close, 100)

    plain = ours(FairExposure(PARITY), two)
    tiers = rng.random(100) > 0.8
    for what, time in (
        ("two pins", ours(FairExposure(PARITY), two, pinned=[0, 3])),
        ("two tiers", ours(FairExposure(PARITY), two, tiers=tiers)),
        ("a `max_cost` that binds", ours(FairExposure(PARITY, max_cost=0.005), two)),
    ):
        yield Row(f"Parity, 2 groups, {what}", "Python", time, "without", plain, at_most=10)

    utilities, many = rng.random(100), [tuple(rng.permutation(250)[:5]) for _ in range(100)]
    time = seconds(lambda: FairExposure(PARITY).solve(utilities, many), repeats=1)
    yield Row("Parity, each document in 5 of 250 groups", "Python", time, "2 groups", plain)

    for what, policy, groups in (
        ("2 groups", FairExposure(PARITY), 2),
        ("8 groups", FairExposure(PARITY), 8),
        ("individual, every rank", FairExposure("individual", depth=None), 2),
        ("FA*IR", FairStar(["group 0"]), 2),
    ):
        large, small = (ours(policy, windows(rng, n, groups)) for n in (1000, 100))
        yield Row(f"Window of 1,000, {what}", "Python", large, "window of 100", small, at_most=15)


def rerank_rows(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    source, out = folder / "run.csv", folder / "out.csv"
    for rows, size in ((1000, 100), (10**6, 10), (10**6, 100), (10**6, 1000)):
        groups = rng.integers(2, size=rows)
        table = {
            "qid": np.char.add("q", (np.arange(rows) // size).astype(str)),
            "docno": np.char.add("d", np.arange(rows).astype(str)),
            "group": np.array(["female", "male"])[groups],
            "score": (rng.random(rows) + 0.2 * groups).round(6),
        }
        pd.DataFrame(table).to_csv(source, index=False)
        rerank = [EVENRANK, "rerank", source, "--out", out]
        copy = [sys.executable, "-c", COPY_WITH_PANDAS, source, out]
        time, peak = min(command(rerank) for _ in range(2))
        peer, _ = min(command(copy) for _ in range(2))
        what = f"`rerank`, {rows:,} rows of CSV, {size:,} per query"
        target = 2 if rows == 10**6 else None
        yield Row(what, "command", time, "pandas read and write", peer, target, peak_mb=peak)
        if (rows, size) == (10**6, 100):
            time, peak = command([*rerank, "--scope", "traffic"])
            what += ", `--scope traffic`"
            yield Row(what, "command", time, "pandas read and write", peer, peak_mb=peak)
            five = rng.choice(list("abcde"), rows, p=[0.55, 0.22, 0.13, 0.06, 0.04])
            pd.DataFrame(table | {"group": five}).to_csv(source, index=False)
            time, peak = command(rerank)
            what = "The same by default, with two large groups and three small ones"
            yield Row(what, "command", time, "pandas read and write", peer, peak_mb=peak)


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    yield from solver_rows(rng)
    yield from rerank_rows(rng, folder)
