"""Tables through `Reranker` and the commands."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from reranker import (
    Candidates,
    EvenrankError,
    ExposureLedger,
    FairExposure,
    FairStar,
    Reranker,
    load_model,
)
from tests.fairness.oracle import log_attention

RERANK = ("rerank", "run.csv", "--out", "out.csv")


@pytest.fixture
def run(tmp_path):
    """Generated: 300 queries of 12 documents, with ties, whose scores favour one group."""
    rng = np.random.default_rng(0)
    male = np.tile([0, 1], 1800)
    table = pd.DataFrame(
        {
            "qid": np.repeat([f"{query:03}" for query in range(300)], 12),
            "docno": [f"{document:03}" for document in range(12)] * 300,
            "group": np.array(["female", "male"])[male],
            "score": (0.1 + rng.random(3600) + 0.5 * male).round(1),
            "note": [f"row, {row}" for row in range(3600)],
        }
    )
    table.to_csv(tmp_path / "run.csv", index=False)
    return table


def written():
    return pd.read_csv("out.csv", dtype={"qid": str, "docno": str})


def ratio(table):
    exposure = pd.Series(log_attention(12, 10)[table["rank"]]).groupby(table["group"]).sum()
    return exposure["female"] / exposure["male"]


def test_rerank_evens_exposure_and_keeps_every_cell(evenrank, run):
    done = evenrank(*RERANK, "--seed", 1, "--constraint", "demographic_parity")
    out = written()
    assert done.code == 0
    assert "Status: fair" in done.out
    assert "Cost of fairness" in done.out
    assert ratio(out) == pytest.approx(1, abs=0.02)
    assert out["rank"].tolist() == list(range(12)) * 300
    assert (out.groupby("qid")["score"].diff().dropna() < 0).all()
    restored = out.assign(score=out["engine_score"]).sort_values(
        ["qid", "docno"], ignore_index=True
    )
    assert_frame_equal(restored[run.columns], run)


@pytest.mark.parametrize("constraint", ["demographic_parity", "individual", "none"])
def test_a_seed_fixes_the_draw_whatever_the_row_order(evenrank, run, constraint):
    def ranks(table, seed):
        table.to_csv("run.csv", index=False)
        evenrank(*RERANK, "--seed", seed, "--constraint", constraint)
        return written().set_index(["qid", "docno"])["rank"].to_dict()

    first = ranks(run, 5)
    assert ranks(run[120:].sample(frac=1, random_state=0), 5).items() <= first.items()
    assert (ranks(run, 6) == first) == (constraint == "none")


def test_small_groups_owe_nothing_to_the_order_of_the_rows_or_to_an_earlier_table(run):
    run = run.assign(group=run["group"].mask(run.index % 24 == 0, "other"))
    reranker = Reranker(policy=FairExposure())
    first = reranker.transform(run, 3).set_index(["qid", "docno"]).sort_index()
    again = reranker.transform(run[::-1], 3).set_index(["qid", "docno"]).sort_index()
    assert_frame_equal(first, again)


def test_plans_point_at_the_callers_rows(run):
    shuffled = run.sample(frac=1, random_state=0)
    before = shuffled.copy()
    for rows, plan in Reranker(policy=FairExposure("demographic_parity")).plans(shuffled):
        female = shuffled["group"].to_numpy()[rows] == "female"
        assert_allclose(plan.utilities, shuffled["score"].to_numpy()[rows])
        assert plan.exposure[female].sum() == pytest.approx(plan.exposure[~female].sum())
    assert_frame_equal(shuffled, before)
    assert Reranker(policy=FairExposure()).transform(run[:0]).empty


def test_rank_stands_in_for_score(evenrank, run):
    ranked = Reranker().transform(run).drop(columns=["score", "engine_score"])
    ranked[::-1].to_csv("run.csv", index=False)
    assert ratio(ranked) < 0.7
    evenrank(*RERANK, "--constraint", "none")
    assert set(map(tuple, written()[ranked.columns].values)) == set(map(tuple, ranked.values))
    evenrank(*RERANK, "--seed", 0, "--constraint", "demographic_parity")
    assert ratio(written()) == pytest.approx(1, abs=0.02)


def test_a_model_scores_by_feature_name(evenrank, run):
    rng = np.random.default_rng(1)
    run = run.assign(rating=rng.random(len(run)), votes=rng.random(len(run)))
    run["engine_score"] = run["score"]
    run.assign(label=(run["rating"] > 0.7) * 1).to_csv("train.csv", index=False)
    assert evenrank("train", "train.csv", "--out", "m.json", "--gamma", 0, "--colorblind").code == 0
    run[["votes", "rating", "score", "docno", "qid"]].to_csv("run.csv", index=False)
    assert evenrank(*RERANK, "--model", "m.json", "--constraint", "none").code == 0
    out, model = written(), load_model("m.json")
    scores = model.predict({name: out[name].to_numpy() for name in model.feature_names})
    assert (np.diff(scores.reshape(300, 12)) <= 0).all()


def test_scores_as_relevance_come_with_a_note(evenrank, run):
    done = evenrank(*RERANK, "--constraint", "disparate_treatment")
    assert done.code == 0
    assert "scores as relevance" in done.err


def test_a_share_without_documents_is_reported(evenrank, run):
    done = evenrank(*RERANK, "--share", "female=0.4", "--share", "other=0.1")
    assert "Status: closest 300." in done.out
    assert "other 300" in done.out


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda t: t.drop(columns="score"), [], "no column 'score'"),
        (lambda t: t.drop(columns="group"), [], "no column 'group'"),
        (lambda t: t.assign(group=None), [], "has a group"),
        (lambda t: t[:0], [], "has no rows"),
        (lambda t: t.assign(score=t.score.mask(t.index == 13)), [], "'001', document '001' has no"),
        (lambda t: pd.concat([t, t[:1]]), [], "more than once"),
        (lambda t: t.assign(score=-t.score), ["--constraint", "individual"], "negative score"),
        (lambda t: t.assign(qid="x", docno=t.note, group=t.note), [], "Query 'x': These 3600"),
        (lambda t: t, ["--protected", "femal"], "Did you mean 'female'"),
        (lambda t: t.assign(rank=t.score.rank()), [], "as with distances"),
        (lambda t: t.assign(rank=t.index), [], "Remove the column"),
        (lambda t: t.assign(group=t.score / 25), [], "derived"),
        (lambda t: t.assign(group=pd.date_range("2024", periods=len(t))), [], "derived"),
        (lambda t: t, ["--max-cost", "5"], "max_cost must be"),
        (lambda t: t, ["--constraint", "fa_ir", "--max-cost", "0.1"], "fa_ir has no max_cost"),
        (lambda t: t, ["--scope", "traffic", "--protected", "femal"], "Did you mean 'female'"),
        (lambda t: t, ["--seed", "-1"], "--seed"),
    ],
)
def test_mistakes_are_explained_and_write_nothing(evenrank, run, tmp_path, spoil, options, message):
    spoil(run).to_csv("run.csv", index=False)
    done = evenrank(*RERANK, *options)
    assert done.code == 1
    assert message in done.err
    assert not (tmp_path / "out.csv").exists()


def test_tradeoff_prints_the_mean_utility_of_each_tolerance(evenrank, run):
    lines = evenrank("tradeoff", "run.csv", "--tolerances", 1, 0, 0.2).out.splitlines()[1:]
    tolerances, utilities = np.array([line.split()[:2] for line in lines], float).T
    best = np.sort(run["score"].to_numpy().reshape(300, 12))[:, ::-1] @ log_attention(12, 10)
    assert tolerances.tolist() == [0, 0.2, 1]
    assert utilities[0] < utilities[1] < utilities[2] == pytest.approx(best.mean(), abs=1e-4)


@pytest.mark.parametrize("scope", ["query", "traffic"])
def test_tradeoff_counts_the_cost_of_groups_that_are_evened_over_the_table(evenrank, run, scope):
    run["group"] += "-" + (run["docno"].astype(int) // 2).astype(str)  # each has a twelfth
    run.to_csv("run.csv", index=False)
    line = evenrank("tradeoff", "run.csv", "--scope", scope, "--tolerances", 0).out.splitlines()[1]
    evenrank(*RERANK, "--scope", scope, "--seed", 0)
    served = pd.read_csv("out.csv")["engine_score"].to_numpy().reshape(300, 12)
    utility, best = (x @ log_attention(12, 10) for x in (served, np.sort(served)[:, ::-1]))
    assert float(line.split()[1]) == pytest.approx(utility.mean(), abs=0.01)  # one draw
    assert utility.mean() < 0.99 * best.mean()


@pytest.mark.parametrize("policy", [FairExposure, FairStar, ExposureLedger])
def test_a_misspelt_protected_group_is_refused_in_python_too(run, policy):
    with pytest.raises(EvenrankError, match=r"'Femal'. Did you mean 'female'"):
        Reranker(policy=policy(protected=["Femal"])).transform(run)


def test_a_later_search_may_lack_the_protected_group(run):
    reranker = Reranker(policy=FairExposure(protected=["female"]))
    reranker.transform(run)
    men = run[:12][run["group"][:12] == "male"]
    assert reranker.transform(men)["engine_score"].tolist() == sorted(men["score"], reverse=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([FairExposure()], r"Reranker\(policy="),
        (["model.json"], "load_model"),
        ([None, "individual"], r"FairExposure\('individual'\)"),
    ],
)
def test_a_reranker_says_what_its_arguments_should_be(arguments, message):
    with pytest.raises(EvenrankError, match=message):
        Reranker(*arguments)


def test_none_pins_nothing():
    plan = FairExposure().solve([4, 3, 2, 1], list("aabb"), pinned=None)
    assert plan.exposure[:2].sum() == pytest.approx(plan.exposure[2:].sum())


@pytest.mark.parametrize("scope", ["query", "traffic"])
def test_no_query_loses_more_than_max_cost(evenrank, run, scope):
    done = evenrank(*RERANK, "--scope", scope, "--max-cost", 0.01)
    served = written()["engine_score"].to_numpy().reshape(300, 12)
    attention = log_attention(12, 10)
    kept = (served @ attention) / (np.sort(served)[:, ::-1] @ attention)
    assert 0.99 - 1e-12 <= kept.min() < 0.991
    assert "--max-cost kept from being fair" in done.out


@pytest.mark.parametrize("constraint", ["demographic_parity", "individual"])
def test_the_traffic_scope_books_each_search_in_the_tables_order(evenrank, run, constraint):
    run["score"] += np.arange(3600) * 1e-7  # no ties
    run = run.assign(search_id=run["qid"].to_numpy()[::-1], qid="the same")
    run.to_csv("run.csv", index=False)
    done = evenrank(*RERANK, "--scope", "traffic", "--constraint", constraint)
    assert "Owed most" in done.out

    ledger, expected = ExposureLedger(constraint), []
    for _, search in run.groupby("search_id", sort=False):
        order = ledger.rank(search["score"], search["group"], ids=search["docno"].tolist())
        expected += search["note"].iloc[order].tolist()
    assert written()["note"].tolist() == expected


def test_a_polars_frame_gives_the_same_table(run):
    polars = pytest.importorskip("polars")
    reranker = Reranker(policy=FairExposure())
    assert_frame_equal(reranker.transform(polars.from_pandas(run), 1), reranker.transform(run, 1))


def test_a_reranker_is_a_stage_of_a_pyterrier_pipeline(run):
    pt = pytest.importorskip("pyterrier")
    run = pt.model.add_ranks(run.assign(query="words", features=list(np.eye(3600, 2))))
    topics = run[["qid", "query"]].drop_duplicates()
    stage = Reranker(policy=FairExposure())
    pipeline = pt.Transformer.from_df(run) >> stage
    out = pipeline(topics)
    assert ratio(run) < 0.7
    assert ratio(out) == pytest.approx(1, abs=0.03)
    assert set(out.columns) == {*run.columns, "engine_score"}
    assert sum(out["features"]).tolist() == [1, 1]
    assert len((pipeline % 3).compile()(topics)) == 900
    assert (
        len(list(pickle.loads(pickle.dumps(stage)).transform_iter(run[:12].to_dict("records"))))
        == 12
    )
    assert "rank" in pt.inspect.transformer_outputs(stage, list(run.columns))


def test_only_windows_with_few_groups_are_quick():
    def is_quick(groups):
        candidates = Candidates(np.ones(100), {"group": groups})
        return Reranker(policy=FairExposure("demographic_parity")).is_quick(candidates)

    assert is_quick([str(at % 12) for at in range(100)])
    assert not is_quick([str(at) for at in range(100)])
    assert not is_quick([tuple(map(str, range(at % 2, 200, 2))) for at in range(100)])


def test_the_pipeline_does_not_import_pandas():
    code = "import sys, reranker.pipeline; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
