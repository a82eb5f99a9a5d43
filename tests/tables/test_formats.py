import csv
import gzip
import signal

import ir_measures
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from indexer.errors import EvenrankError
from reranker.tables import feature_names, read_batches, read_table, write_table

characters = st.characters(codec="utf-8", exclude_categories=["Cc", "Z"])
ids = st.text(characters | st.sampled_from("\",;'=0"), min_size=1) | st.sampled_from(
    ["007", "null", "NA", "1.0", "a\nb", "a\tb", "=1+1", "'=1", "-f(x)", "+A1", "-5", "'-5"]
)
numbers = st.floats(allow_infinity=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@settings(max_examples=60)
@given(
    st.lists(st.tuples(ids, ids, numbers, numbers), min_size=1, max_size=6),
    st.sampled_from(["csv", "tsv", "csv.gz", "jsonl", "parquet"]),
)
def test_a_written_table_is_read_back_exactly(folder, rows, extension):
    table = pd.DataFrame(rows, columns=["qid", "docno", "label", "x"])
    write_table(table, folder / f"table.{extension}")
    found = read_table(folder / f"table.{extension}")
    assert_frame_equal(found, table, check_dtype=False, check_exact=True)


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.sampled_from([0, 0, -1.5, 2e-7, 9]), min_size=3, max_size=3), min_size=1)
)
def test_svmlight_agrees_with_scikit_learn(folder, rows):
    values = np.array([[1, 0, 0], *rows], dtype=float)
    labels, queries = np.arange(len(values)) / 2, np.arange(len(values)) % 2
    dump_svmlight_file(values, labels, str(folder / "rows.txt"), query_id=queries, comment="made")
    table = read_table(folder / "rows.txt", features=["f0", "f1", "f2"])

    assert table[["f0", "f1", "f2"]].to_numpy().tolist() == values.tolist()
    assert table["label"].tolist() == labels.tolist()
    assert table["qid"].tolist() == list(map(str, queries))


@settings(max_examples=100)
@given(
    st.sampled_from(
        ["", "qid,docno,label\n", "1 qid:1 1:2\n" * 3, "1 0 a 1\n" * 3, '{"qid": 1, "id":']
    ),
    st.text('qid:#1.e-0 ,"\t\n\r[]{}', max_size=30),
)
def test_any_text_gives_a_table_or_a_message(folder, start, noise):
    (folder / "noise.txt").write_text(start + noise)
    try:
        assert read_table(folder / "noise.txt")["docno"].notna().all()
    except EvenrankError as error:
        assert "noise.txt" in str(error)


def test_ranklib_comments_headers_and_sparse_features(read):
    table = read(
        "# qid:7: head chef*1\n\n2 qid:7 1:0.4 # job9\n0 qid:7 2:1 #docid = job3 inc = 1\n"
        "1 qid:1 0:0.5 1:0.2 # job9 Line cook\n",
        "train.txt",
    )
    assert table.fillna("").to_dict("list") == {
        "qid": ["7", "7", "1"],
        "docno": ["job9", "job3", "job9"],
        "label": [2, 0, 1],
        "query": ["head chef", "head chef", ""],
        "f0": [0, 0, 0.5],
        "f1": [0.4, 0, 0.2],
        "f2": [0, 1, 0],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 qid:1 1:2\n1 qid:1 1:2\n1 qid:1 1:0,5\n", "line 3: expected `grade qid:1"),
        ("1 qid:1 1:2 1:3\n", "line 1: each feature may be given once"),
        ("1 qid:1 1:2\n1 1:2\n", "line 2: no `qid:`"),
        ("1 1:2\n", r"no rows\.txt\.query lies beside it"),
        ("1 0 a 1\n1 0 b 1\n1 0 c\n", "line 3: expected `query 0 document grade`"),
    ],
)
def test_broken_lines_are_named(read, content, message):
    with pytest.raises(EvenrankError, match=message):
        read(content, "rows.txt")


def test_a_side_file_must_count_the_rows(read, tmp_path):
    (tmp_path / "rows.query").write_text("1\n2\n")
    assert read("1 1:2\n0 1:3\n1 1:4\n", "rows")["qid"].tolist() == ["1", "2", "2"]
    with pytest.raises(EvenrankError, match="counts 3 rows"):
        read("1 1:2\n", "rows")


@pytest.mark.parametrize("extension", ["csv", "tsv", "jsonl", "parquet"])
def test_batches_agree_with_the_whole(tmp_path, small_batches, extension):
    table = pd.DataFrame(
        {
            "qid": "1",
            "docno": [f'd"{n}\n.' if n == 30 else f"d{n}" for n in range(40)],
            "group": ["Low"] + ["LOW"] * 39,
            "note": [None] * 39 + ["late"],
            "seen": [True] * 39 + [None],
            "sparse": [None] * 39 + [2.5],
            "x": [1] * 39 + [1.5],
        }
    )
    write_table(table, tmp_path / f"table.{extension}")
    batches = list(read_batches(tmp_path / f"table.{extension}"))

    assert len(batches) > 3
    assert {group for batch in batches for group in batch["group"]} == {"Low"}
    expected = table.assign(group="Low", seen=table["seen"].astype(float))
    assert_frame_equal(read_table(tmp_path / f"table.{extension}"), expected)


def test_a_partitioned_parquet_folder(tmp_path):
    table = pd.DataFrame({"docno": [2**62 + 1, 3], "qid": ["007", "a/b"]})
    table.to_parquet(tmp_path / "parts", partition_cols=["qid"])
    assert_frame_equal(read_table(tmp_path / "parts"), table.astype(str))


def test_formulas_are_saved_as_text_and_a_failed_write_keeps_the_old_file(tmp_path):
    table = pd.DataFrame({"qid": ["=cmd(1)", "-minus"], "docno": ["a", "b"], "score": [-1.5, 2]})
    write_table(table, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "qid,docno,score\n'=cmd(1),a,-1.5\n'-minus,b,2\n"

    (tmp_path / "out.run").write_text("old")
    with pytest.raises(EvenrankError, match="cannot hold the qid 'a b'"):
        write_table(table.assign(qid="a b"), tmp_path / "out.run")
    with pytest.raises(EvenrankError, match="end its name in"):
        write_table(table, tmp_path / "out.xlsx")
    assert (tmp_path / "out.run").read_text() == "old"


def test_trec_files_agree_with_trec_eval(public_data, tmp_path):
    source = public_data / "trec-eval"
    run, qrels = read_table(source / "results.test"), read_table(source / "qrels.test")
    published = {
        query: float(value)
        for measure, query, value in map(
            str.split, (source / "out.test.aq").read_text().splitlines()
        )
        if measure == "P_10"
    }
    top = run[run["rank"] < 10].merge(qrels)
    for query, hits in (top["label"] > 0).groupby(top["qid"]).sum().items():
        assert hits / 10 == published[query]

    write_table(run, tmp_path / "again.run")
    assert list(ir_measures.read_trec_run(str(tmp_path / "again.run"))) == list(
        ir_measures.read_trec_run(str(source / "results.test"))
    )


def test_lightgbm_example_agrees_with_scikit_learn(public_data):
    source = public_data / "lightgbm-lambdarank"
    table = read_table(source / "rank.test.gz")
    with gzip.open(source / "rank.test.gz") as file:
        values, labels = load_svmlight_file(file, zero_based=True)
    used = [int(name[1:]) for name in feature_names(table)]

    assert np.array_equal(table[feature_names(table)], values[:, used].toarray())
    assert values[:, used].nnz == values.nnz
    assert np.array_equal(table["label"], labels)
    sizes = table.groupby("qid", sort=False).size()
    assert np.array_equal(sizes, np.loadtxt(source / "rank.test.query"))


def test_a_ranklib_list_matches_its_own_csv_export(public_data):
    listed = read_table(public_data / "ranklib-hello-ltr" / "title_judgments.txt")
    exported = read_table(public_data / "ranklib-hello-ltr" / "title_features.csv")
    assert_frame_equal(listed, exported[listed.columns])
    assert feature_names(exported) == ["features0", "features1", "features2"]


def test_quepid_blanks_stay_unjudged(public_data):
    path = public_data / "quepid-chorus" / "Broad_Query_Set_unrated.csv"
    table, plain = read_table(path), pd.read_csv(path).dropna(subset="docid")
    assert np.array_equal(table["label"], plain["rating"], equal_nan=True)
    assert table["qid"].tolist() == plain["query"].tolist()


@pytest.mark.parametrize("extension", ["csv", "tsv"])
def test_no_cell_is_a_formula_wherever_a_spreadsheet_splits_the_line(tmp_path, extension):
    formulas = ["+A1", "-A1&B1", "\t=1+1", "\r=1", " =1", "@SUM", "\uff1d1", "-1+A1"]
    others = ["a\t=1", "a;=1", "-5", "a-b", "-"]
    path = tmp_path / f"out.{extension}"
    for text in [*formulas, *others]:
        write_table(pd.DataFrame({"qid": [text], "docno": "a", "=B1": text}), path)
        with path.open(newline="") as file:
            header, row = csv.reader(file, delimiter="," if extension == "csv" else "\t")
        saved = f"'{text}" if text in formulas else text
        assert (header[2], row) == ("'=B1", [saved, "a", saved])
        assert ("=" not in text[1:]) or f'"{saved}"' in path.read_bytes().decode() or " " in text
        assert read_table(path)["qid"].tolist() == [text.strip()]


def test_a_command_that_is_told_to_end_leaves_no_scratch_file(evenrank, tmp_path, monkeypatch):
    (tmp_path / "run.csv").write_text("qid,docno,score\n1,a,2\n")
    monkeypatch.setattr("pyarrow.csv.write_csv", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        evenrank("rerank", "run.csv", "--constraint", "none", "--out", "out.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["run.csv"]
