import subprocess
import sys

import pytest

from indexer import index_documents
from reranker import write_table
from reranker.config import parse_settings
from reranker.training import DELTR
from tests.audit.data import biased, impressions, write_log

TABLE = biased()


@pytest.fixture(autouse=True)
def table_file(tmp_path):
    write_table(TABLE, tmp_path / "table.csv")


def test_a_bare_table_needs_no_options_and_without_a_gap_never_loads_numba(tmp_path):
    write_table(biased(size=50).drop(columns="label").assign(score=1.0), tmp_path / "table.csv")
    script = (
        "import sys; from reranker.cli import main; "
        "main(['audit', 'table.csv', '--out', 'report.html']); "
        "sys.exit(any(name in sys.modules for name in ('numba', 'scipy', 'opensearchpy')))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert "Every group gets about the same exposure" in done.stdout.decode()


def test_a_trec_run_with_qrels_and_a_groups_file(audit, tmp_path):
    write_table(TABLE, tmp_path / "bm25.run")
    lines = (f"{row.qid} 0 {row.docno} {row.label}\n" for row in TABLE.itertuples())
    (tmp_path / "qrels.txt").write_text("".join(lines))
    people = TABLE[["docno", "group"]].to_csv(index=False, header=["id", "gender"])
    (tmp_path / "people.csv").write_text(people + "never-retrieved,other\n")
    done = audit(
        "bm25.run", "--qrels", "qrels.txt", "--groups-from", "people.csv", "--group=gender"
    )
    assert done.figures["overall"] == pytest.approx(audit("table.csv").figures["overall"])
    assert done.figures["groups"]["other"]["impact_ratio"] is None
    assert "--groups-from FILE" in audit("bm25.run").err


def test_retrieval_model_and_fair_stage_stand_side_by_side(audit, tmp_path):
    DELTR(gamma=0).fit(TABLE).model_.save(tmp_path / "model.json")
    figures = audit("table.csv", "--model", "model.json", "--constraint=demographic_parity").figures
    assert list(figures["stages"]) == ["retrieval", "model", "fair"]
    assert figures["groups"] == figures["stages"]["fair"]["groups"]
    assert figures["overall"]["within_query_ratio"] == pytest.approx(1)
    assert figures["stages"]["retrieval"]["overall"]["within_query_ratio"] < 0.6
    assert sum(figures["statuses"].values()) == 40


def test_a_models_feature_called_rating_is_not_taken_for_the_label(audit, tmp_path):
    table = TABLE.rename(columns={"score": "rating"})
    DELTR(gamma=0).fit(table).model_.save(tmp_path / "model.json")
    write_table(table.drop(columns="label"), tmp_path / "unjudged.csv")
    figures = audit("unjudged.csv", "--model", "model.json").figures
    assert list(figures["stages"]) == ["model"]
    assert figures["overall"]["ndcg"] is None


@pytest.mark.parametrize("option", ["-k", "--k", "--depth"])
def test_depth_has_three_spellings(audit, option):
    groups = audit("table.csv", option, 3).figures["groups"]
    assert sum(group["selected"] for group in groups.values()) == 3 * 40


def test_the_gate_is_the_verdict_and_fails_after_writing_the_report(audit, tmp_path):
    write_table(biased(queries=200, size=50), tmp_path / "table.csv")
    for options, verdict in [
        ([0.8], "gap"),
        ([0.1], "no_gap"),
        ([0.8, "--protected", "MEN"], "no_gap"),
        ([0.1, "--protected", "nobody"], "undefined"),
    ]:
        done = audit("table.csv", "--fail-under", *options)
        assert (done.figures["finding"]["verdict"], done.code) == (
            verdict,
            3 * (verdict != "no_gap"),
        )
        assert f"{'FAILED' if done.code else 'PASSED'}: the verdict is {verdict}" in done.out


def test_logs_are_recognised_as_files_and_as_folders(audit, tmp_path):
    (tmp_path / "logs").mkdir()
    for name in ("logs/impressions-1.jsonl", "logs/impressions-2.jsonl", "copy.txt"):
        write_log(tmp_path / name, impressions(TABLE))
    assert audit("copy.txt").figures["searches"] == 40
    figures = audit("logs", "copy.txt").figures
    assert (figures["queries"], figures["searches"]) == (40, 120)
    assert "does not apply to a log" in audit("logs", "--qrels", "table.csv").err


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("qid,docno,group,rank\n", [], "has no rows"),
        ("qid,docno,rank\n1,a,0\n", [], "--group COLUMN"),
        ("qid,docno,group,rank\n1,a,,0\n", [], "has a group"),
        ("qid,docno,group,place\n1,a,x,1\n", [], "--column rank=COLUMN"),
        ("qid,docno,group\n1,a,x\n", ["-k", 0], "whole number from 1"),
        ("qid,docno,group,rank\n1,a,x,-1\n", [], "has the rank -1"),
        ("qid,docno,group\n1,a,x\n", ["--fail-under", 80], "such as 0.8"),
        ("qid,docno,group\n1,a,x\n", ["--min-coverage", 0.9], "only to the proxy's log"),
        ("qid,docno,group,rank\n1,a,x,1\n", ["--outcome", "hired"], "no column 'hired'"),
        ("qid,docno,group,rank,hired\n1,a,x,1,soon\n", ["--outcome", "hired"], "'soon'"),
        ("qid,docno,group\n1,a,x\n", ["--action", "purchase"], "only to the proxy's log"),
        ("qid,docno,group\n1,a,x\n", ["--intersect"], "needs --constraint"),
        ("qid,docno,group,rank\n1,a,x,1\n", ["--since", "2026-03-01"], "`timestamp` column"),
        ("qid,docno,sex,rank\n1,a,x,1\n", ["--group", "sex", "--by", "sex"], "--by divides"),
        ("qid,docno,group,rank\n1,a,x,1\n", ["--since", "March"], "such as 2026-03-01"),
        ("qid,docno,group,rank\n1,a,xy,1\n", ["--about", "xyz"], "Did you mean 'xy'"),
        ("qid,docno,group,rank\n1,a,x,1\n", ["--reference", "y"], "no result is in 'y'"),
        ("qid,docno,group,rank,c\n1,a,x,1,u\n1,b,x,2,v\n", ["--by", "c"], "use --group"),
        ("qid,docno,rank,p\n1,a,1,45\n", ["--probability", "f=p"], "Divide percentages"),
        ("qid,docno,rank,p\n1,a,1,1\n", ["--probability=f=p", "--group=g"], "Leave it out"),
        ("qid,docno,rank,p\n1,a,1,1\n", ["--probability=f=p", "--scope=traffic"], "measuring"),
        ("qid,docno,group\n1,a,x\n", ["table.csv"], "Give one table"),
        ("qid,docno,group\n1,a,x\n", ["--qrels", "figures.json"], "would overwrite"),
    ],
)
def test_mistakes_are_named(audit, tmp_path, text, options, message):
    (tmp_path / "bad.csv").write_text(text)
    done = audit("bad.csv", *options)
    assert (done.code, message in done.err) == (1, True), done.err
    assert not (tmp_path / "report.html").exists()


def test_queries_go_to_a_cluster_or_through_a_proxy(
    audit, tmp_path, client, engine_url, new_index_name
):
    from reranker.proxy import running

    name, words = new_index_name(), [f"word{n}" for n in range(20)]
    # Shorter titles score higher, and only men have the short ones.
    documents = [
        {"title": word + " filler" * place, "gender": "men" if place < 10 else "women"}
        for word in words
        for place in range(20)
    ]
    index_documents(client, documents, index=name, group="gender")
    (tmp_path / "queries.txt").write_text("\n".join([*words, "", "nothing"]))
    arguments = ["queries.txt", "--index", name, "--group", "gender", "--url"]
    direct = audit(*arguments, engine_url).figures
    assert (direct["queries"], direct["groups"]["women"]["selection_rate"]) == (20, 0)

    rows = "".join(f"{word},{number % 2}\n" for number, word in enumerate(words))
    (tmp_path / "queries.csv").write_text(f"query,half\n{rows}")
    halves = audit("queries.csv", "--by", "half", *arguments[1:], engine_url).figures
    assert list(halves["finding"]["by"]) == ["0", "1"]

    tables = {
        "cluster": {"url": engine_url},
        "server": {"port": 0},
        "log": {"path": "logs"},
        "indices": {name: {"group": "gender"}},
    }
    with running(parse_settings(tables, tmp_path)) as url:
        served = audit(*arguments, url).figures
    assert served["overall"]["exposure_ratio"] > 0.75
    logged = audit("logs").figures
    assert logged["stages"]["retrieval"]["groups"]["women"]["selection_rate"] == 0
    assert logged["overall"]["exposure_ratio"] == pytest.approx(served["overall"]["exposure_ratio"])
