import argparse

import pandas as pd
import pytest

from indexer.errors import EvenrankError
from reranker.cli import options
from reranker.core.ranges import Derived, Range
from reranker.tables import feature_names, join_groups, join_labels, standardize

RUN = standardize(
    pd.DataFrame({"qid": [1, 1, 2], "query": list("xxy"), "docno": ["07", "7", "07"]})
)


def test_groups_come_from_a_file_of_documents(tmp_path):
    path = tmp_path / "people.jsonl"
    path.write_text('{"id": "07", "profile": {"gender": ["f", "x"]}}\n{"id": 8, "label": "EMI"}\n')
    joined = join_groups(RUN.assign(group="old"), path, ["profile.gender"])
    assert joined["group"].fillna("?").tolist() == ["f|x", "?", "f|x"]


@pytest.mark.parametrize(
    ("docnos", "message"),
    [(["7", "7"], "'7' has different groups"), (["a", "b"], "None of the table's documents")],
)
def test_groups_that_conflict_or_match_nothing_are_refused(docnos, message):
    with pytest.raises(EvenrankError, match=message):
        join_groups(RUN, pd.DataFrame({"docno": docnos, "group": ["f", "m"]}))


@pytest.mark.parametrize("queries", [{"qid": [1, 2, 2]}, {"query": ["x", "y", "y"]}])
def test_each_query_keeps_its_own_label_for_a_document(queries):
    qrels = pd.DataFrame({**queries, "docid": "07", "grade": [3, 0, 0]})
    assert join_labels(RUN, qrels)["label"].fillna(-1).tolist() == [3, -1, 0]


@pytest.mark.parametrize(
    ("docno", "message"), [("7", "different labels for query '1'"), ("z", "cover no row")]
)
def test_labels_that_conflict_or_match_nothing_are_refused(docno, message):
    qrels = pd.DataFrame({"qid": 1, "docno": [docno, docno + docno.strip("7")], "label": [0, 1]})
    with pytest.raises(EvenrankError, match=message):
        join_labels(RUN, qrels)


@pytest.mark.parametrize(("ours", "theirs"), [("SKU", "SKU"), ("docno", "SKU"), ("SKU", "id")])
def test_the_id_option_serves_whichever_file_has_that_column(evenrank, tmp_path, ours, theirs):
    (tmp_path / "run.csv").write_text(f"query,{ours},score\nlamp,07,2\nlamp,7,1\n")
    (tmp_path / "shop.csv").write_text(f"Catalogue;\n{theirs};Seller\n7;co-op\n07;brand\n")
    given = ["--column", "docno=sku", "--groups-from", "shop.csv", "--group", "seller"]

    assert evenrank("rerank", "run.csv", "--out", "fair.csv", *given).code == 0
    written = pd.read_csv(tmp_path / "fair.csv", dtype=str).set_index("docno")
    assert written["group"].to_dict() == {"07": "brand", "7": "co-op"}


def test_column_options_reach_a_spreadsheet_of_ratings(tmp_path):
    run, ratings = tmp_path / "run.csv", tmp_path / "ratings.csv"
    run.write_text("query,SKU,score\nlamp,07,2\nlamp,7,1\n")
    ratings.write_text("Phrase;SKU;Stars\nlamp;7;3\nlamp;07;1\n")
    parser = argparse.ArgumentParser()
    options.add_table_options(parser)
    given = [f"--column={pair}" for pair in ("query=phrase", "docno=sku", "label=stars")]
    arguments = parser.parse_args(given, argparse.Namespace(qrels=ratings))

    joined = join_labels(options.read_input(run, arguments), options.read_qrels(arguments))
    assert joined["label"].tolist() == [1, 3]


def read_both(tmp_path, run, qrels, *columns):
    (tmp_path / "run.csv").write_text(run)
    (tmp_path / "qrels.tsv").write_text(qrels.replace(",", "\t"))
    parser = argparse.ArgumentParser()
    options.add_table_options(parser)
    given = [f"--column={pair}" for pair in columns]
    arguments = parser.parse_args(given, argparse.Namespace(qrels=tmp_path / "qrels.tsv"))
    table = options.read_input(tmp_path / "run.csv", arguments)
    return join_labels(table, options.read_qrels(arguments))


BEIR = "query-id,corpus-id,score\n1,b,2\n1,a,0\n"
SCORED = "qid,docno,score\n1,a,9.5\n1,b,3.5\n"


@pytest.mark.parametrize(
    ("run", "qrels", "columns"),
    [
        (SCORED, BEIR, []),
        (SCORED, BEIR, ["qid=query-id", "docno=corpus-id", "label=score"]),
        (SCORED.replace("qid,docno", "query-id,corpus-id"), BEIR, ["label=score"]),
        (SCORED.replace("docno", "id"), "id,docno,label\n1,b,2\n1,a,0\n", ["qid=id"]),
        (SCORED.replace("qid", "id"), "qid,id,label\n1,b,2\n1,a,0\n", ["qid=id"]),
        (SCORED.replace("score", "grade"), "qid,id,grade\n1,b,2\n1,a,0\n", ["score=grade"]),
    ],
)
def test_an_option_meant_for_one_file_leaves_the_other_alone(tmp_path, run, qrels, columns):
    assert read_both(tmp_path, run, qrels, *columns).to_dict("list") == {
        "qid": ["1", "1"],
        "docno": ["a", "b"],
        "score": [9.5, 3.5],
        "label": [0, 2],
    }


def test_an_option_that_may_be_meant_for_either_file_is_refused(tmp_path):
    with pytest.raises(EvenrankError, match=r"run\.csv has the columns 'docno' and 'sku'"):
        read_both(tmp_path, "qid,docno,sku\n1,a,b\n", "qid,sku,label\n1,a,1\n", "docno=sku")


def test_only_a_table_of_judgments_has_its_score_for_a_label(read):
    assert join_labels(RUN, read("query-id,corpus-id,score\n1,7,2\n"))["label"].tolist()[1] == 2
    with pytest.raises(EvenrankError, match="no column 'label'"):
        read("qid,docno,score,bm25\n1,7,2,3\n", require=["label"])


@pytest.mark.parametrize("source", [[], ["--groups-from", "shops.csv"]])
def test_a_group_may_be_ranges_that_the_settings_define(evenrank, tmp_path, source):
    (tmp_path / "evenrank.toml").write_text(
        '[indices.shop]\ngroup = ["size", "age"]\n'
        '[indices.shop.derived.size]\nfield = "size"\n'
        "ranges = { small = { lt = 0.1 }, large = { gte = 0.1 } }\n"
        '[indices.shop.derived.age]\nfield = "listed"\n'
        'ranges = { old = { lt = "2024-01-02" }, new = { gte = "2024-01-02" } }\n'
    )
    shops = "qid,docno,score,size,listed\n1,a,4,0.04,2024-01-01\n1,b,3,0.5,2024-01-02\n"
    (tmp_path / "shops.csv").write_text(shops + "1,c,2,0.25,2024-01-03\n1,d,1,,2024-01-04\n")
    given = ["--group", "size", "--group", "age", "--constraint", "none", *source]
    assert evenrank("rerank", "shops.csv", "--out", "out.csv", *given).code == 0
    groups = pd.read_csv(tmp_path / "out.csv")["group"].fillna("?").tolist()
    assert groups == ["small & old", "large & new", "large & new", "?"]


def test_a_copy_of_the_judgments_column_is_no_feature(tmp_path):
    run = "qid,docno,Stars,bm25\n1,a,0,9.5\n1,b,2,3.5\n"
    table = read_both(tmp_path, run, "qid,docno,stars\n1,b,2\n1,a,0\n", "label=stars")
    assert (feature_names(table), table["label"].tolist()) == (["bm25"], [0, 2])


def test_the_group_option_chooses_among_an_indexs_attributes(evenrank, tmp_path):
    (tmp_path / "evenrank.toml").write_text(
        '[indices.shop]\ngroup = ["owner", "region"]\ngroups_from = "owners.csv"\n'
    )
    (tmp_path / "owners.csv").write_text("id,owner,region\na,women,north\nb,men,south\n")
    (tmp_path / "run.csv").write_text(SCORED)
    given = ["--groups-from-index", "shop", "--group", "region", "--constraint", "none"]
    assert evenrank("rerank", "run.csv", "--out", "out.csv", *given).code == 0
    assert pd.read_csv(tmp_path / "out.csv")["group"].tolist() == ["north", "south"]


def test_the_number_behind_a_range_is_a_feature_only_when_named(read):
    derived = {"band": Derived("rating", {"low": Range(lt=3), "high": Range(gte=3)})}
    text = "qid;docno;Rating;bm25\n1;a;2,5;1\n1;b;4;2\n1;c;n/a;3\n"
    table = read(text, groups=["band"], derived=derived)
    assert table["group"].fillna("?").tolist() == ["low", "high", "?"]
    assert feature_names(table) == ["bm25"]
    assert "label" not in table
    again = standardize(table.drop(columns="group"), groups=["band"], derived=derived)
    assert again["group"].equals(table["group"])
    named = read(text, groups=["band"], derived=derived, features=["rating"])
    assert feature_names(named) == ["rating", "bm25"]
