"""Kernels give the same bits as plain Python and compiled, and compile only when that pays."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from reranker import ExposureLedger, FairExposure, FairStar, Reranker
from reranker.core import kernels
from reranker.core.kernels import PlainWork, kernel, step
from reranker.fairness import CONSTRAINTS
from reranker.fairness.policies import fair_star
from reranker.fairness.solver import rota
from reranker.training import DELTR, LambdaMART
from tests.core.both_ways import bits, compare_calls, note_signatures
from tests.proxy.support import proxy_for, send

KEYWORD = {"type": "keyword"}
CALLER = """
from reranker.core.kernels import kernel
from sample.callee import base
from sample.numbers import EXTRA

@kernel()
def total():
    return base() + EXTRA
"""
CALLEE = "from reranker.core.kernels import step\n@step()\ndef base():\n    return {}\n"
RUN = "from sample.caller import total as t; print(t.compiled(), len(t.compiled.stats.cache_hits))"


@step(allocates=False)
def _raise_one(counts):
    counts[0] += 1


@kernel()
def _count_to(counts, times):
    for _ in range(times):
        _raise_one(counts)
    return counts[0]


@kernel()
def _count_pairs(counts, times):
    for _ in range(times // 1000):
        for _ in range(1000):
            counts[0] += 1
    return counts[0]


@kernel()
def _edges(numbers, narrow, zero):
    wrapped = numbers[0] * 0x5851F42D4C957F2D & 0xFFFFFFFF
    return wrapped, narrow[0] * (zero + 0.1), 1 / zero, numbers[0] // numbers[1], wrapped > 0


@kernel()
def _divide(counts, by):
    counts[0] += 1
    return 1 / by


@pytest.fixture
def fresh(monkeypatch):
    """A process that has run no kernel, and has a twentieth of a second for plain Python."""
    work = PlainWork(seconds_if_cached=0.05, seconds_if_not_cached=0.05)
    monkeypatch.setattr(kernels, "plain_work", work)
    for one in (_count_to, _count_pairs, _divide):
        monkeypatch.setattr(one, "run", one._plain_or_compiled)


def is_compiled(one):
    return one.run is vars(one).get("compiled")


def test_a_program_that_keeps_calling_ends_up_compiled(fresh):
    counts = np.zeros(1, np.int64)
    assert (_count_to(counts, 3), is_compiled(_count_to)) == (3, False)
    totals = [_count_to(counts, 100) for _ in range(5000)]
    assert totals == list(range(103, 500_004, 100))
    assert is_compiled(_count_to)


@pytest.mark.parametrize(
    ("count", "size", "times"),
    [(_count_to, 10**6, 1), (_count_to, 1, 10**8), (_count_pairs, 1, 10**8)],
)
def test_large_arrays_or_one_long_call_compile_and_nothing_is_done_twice(fresh, count, size, times):
    assert count(np.zeros(size, np.int64), times) == times
    assert is_compiled(count)


def test_a_server_compiles_at_the_first_call(fresh):
    kernels.always_compile()
    assert (_count_to(np.zeros(1, np.int64), 1), is_compiled(_count_to)) == (1, True)


@pytest.mark.filterwarnings("error")
def test_overflow_and_division_by_zero_are_alike_and_silent(fresh):
    arguments = (np.array([2**62 + 1, 0]), np.ones(1, np.float32), 0.0)
    assert bits(_edges.plain(*arguments)) == bits(_edges.compiled(*arguments))
    counts = np.zeros(1, np.int64)
    assert (_divide(counts, 0), counts[0]) == (np.inf, 1)  # which Python's integers refuse


def windows(rng):
    for n, groups in [(1, 1), (7, 2), (30, 2), (25, 3), (40, 9)]:
        names = rng.choice([*"abcdefghi"[:groups]] * 4 + [None], n).tolist()
        utilities = rng.random(n) * [0.6 if name == "a" else 1 for name in names]
        for hard in (utilities, utilities.round(1), utilities * 1e300, utilities * 0):
            yield hard, names


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_rankings_books_and_models_have_the_same_bits_both_ways(monkeypatch):
    calls, rng = compare_calls(monkeypatch), np.random.default_rng(0)
    policies = [FairExposure(name) for name in CONSTRAINTS if name not in ("fa_ir", "none")]
    policies += [FairExposure("demographic_parity", max_cost=0.01), FairStar(["a"], p=0.4)]
    policies += [FairExposure("individual", max_cost=0.01)]
    policies += [FairExposure(max_cost=0.01, max_per_page=3)]
    ledgers = [ExposureLedger(max_per_page=3), ExposureLedger("disparate_treatment", max_cost=0.02)]
    for utilities, groups in windows(rng):
        limits = {"pinned": [0], "tiers": np.arange(len(groups)) // 5} if rng.random() < 0.3 else {}
        for policy in policies:
            plan = policy.solve(utilities, groups, **limits)
            plan.sample(rng), plan.exposure
        for ledger in ledgers:
            ledger.rank(utilities, groups)

    table = pd.DataFrame({"qid": np.arange(200) // 10, "docno": range(200), "x": rng.random(200)})
    table = table.assign(group=rng.choice(["a", "b"], 200), label=(2 * table["x"]).round())
    table.loc[::9, "x"] = np.nan
    for estimator in (DELTR(gamma=1, protected=["a"]), LambdaMART()):
        Reranker(estimator.fit(table).model_, FairExposure()).transform(table.assign(score=1.0))
    assert {"solve_window", "build_schedule", "page_entries", "_add_leaves"} <= set(calls)


@pytest.mark.parametrize(
    "policy",
    [
        *({"constraint": name} for name in CONSTRAINTS if name != "fa_ir"),
        {"constraint": "fa_ir", "protected": ["a"]},
        {"max_cost": 0.01, "max_per_page": 3},
        {"scope": "traffic", "max_cost": 0.01, "max_per_page": 3},
    ],
    ids=str,
)
def test_a_request_needs_no_kernel_that_the_proxy_did_not_compile_at_its_start(
    monkeypatch, engine_url, client, new_index_name, policy
):
    index = new_index_name()
    client.indices.create(index=index, body={"mappings": {"properties": {"group": KEYWORD}}})
    for remembered in (rota._lottery, fair_star.minimum_counts):  # as in a new process
        remembered.cache_clear()
    calls, rng = note_signatures(monkeypatch), np.random.default_rng(0)
    settings = {"group": "group", "relevance": "score", "explain": True, **policy}
    with proxy_for(engine_url, {index: settings}) as url:
        at_start = set(calls)
        for scores, groups in windows(rng):
            hits = enumerate(zip(sorted(scores.tolist(), reverse=True), groups, strict=True))
            call = {"candidates": [{"id": at, "score": s, "group": g} for at, (s, g) in hits]}
            for more in ({}, {"pin": [0], "explain": True}, {"from": 10}):
                assert send(url, f"/_evenrank/rerank/{index}", call | more).code == 200
    assert calls - at_start == set()


def python(code, folder, **environment):
    environment |= {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    command = [sys.executable, "-B", "-c", code]
    return subprocess.check_output(command, env=os.environ | environment, cwd=folder, text=True)


def test_a_first_small_rerank_and_audit_never_import_numba(tmp_path):
    rows = np.arange(400)
    table = {"qid": rows // 20, "docno": rows, "score": 400 - rows, "group": rows % 20 < 14}
    pd.DataFrame(table).to_csv(tmp_path / "run.csv", index=False)
    code = """
import sys
from reranker.cli import main
main(["rerank", "run.csv", "--out", "fair.csv"])
main(["audit", "run.csv", "--constraint", "demographic_parity"])
from reranker.core.kernels import plain_work
print(plain_work.seconds > 0, "numba" in sys.modules)
"""
    assert python(code, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)).endswith("True False\n")


def test_a_kernel_is_cached_until_its_callee_or_its_constant_changes(tmp_path):
    package = tmp_path / "sample"
    package.mkdir()
    (package / "caller.py").write_text(CALLER)

    def result_and_cache_hits(base, extra):
        (package / "callee.py").write_text(CALLEE.format(base))
        (package / "numbers.py").write_text(f"EXTRA = {extra}")
        return tuple(map(int, python(RUN, tmp_path).split()))

    assert result_and_cache_hits(1, 10) == (11, 0)
    assert result_and_cache_hits(1, 10) == (11, 1)
    assert result_and_cache_hits(2, 10) == (12, 0)
    assert result_and_cache_hits(2, 20) == (22, 0)
