"""Other libraries' tables, and columns that are not plain numbers."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal

from indexer.errors import EvenrankError
from reranker import tables

ROWS = {
    "query_id": [1, 1, 2],
    "doc_id": [2**62 + 1, 7, 7],
    "group": [["f", "x"], ["M"], None],
    "label": [1, None, 0],
    "bm25": [0.5, None, 2.0],
    "city": ["Oslo", None, "Lima"],
}


def test_a_polars_frame_gives_what_a_pandas_one_does(tmp_path):
    expected = tables.standardize(pd.DataFrame(ROWS))
    assert_frame_equal(tables.standardize(pl.DataFrame(ROWS)), expected)
    tables.write_table(pl.DataFrame(ROWS), tmp_path / "rows.parquet")
    assert_frame_equal(tables.read_table(tmp_path / "rows.parquet"), expected)

    people = pl.DataFrame({"id": [7], "sex": ["f"]}, schema_overrides={"sex": pl.Categorical})
    assert tables.join_groups(expected, people, ["sex"])["group"].tolist()[1:] == ["f", "f"]
    qrels = pl.DataFrame({"qid": [2], "docno": [7], "grade": [3]})
    assert tables.join_labels(expected, qrels)["label"].tolist()[2] == 3


@pytest.mark.parametrize(
    ("frame", "message"),
    [(pl.LazyFrame(ROWS), r"\.collect\(\)"), (pl.Series([1]), "not Series"), (ROWS, "not dict")],
)
def test_what_is_no_table_is_named(frame, message):
    with pytest.raises(EvenrankError, match=message):
        tables.standardize(frame)


def test_declared_categories_stay_categories_though_they_look_like_numbers(tmp_path, small_batches):
    frame = pd.DataFrame({"qid": 1, "docno": range(12), "shop": list("111111222233")})
    frame = frame.astype({"shop": "category", "docno": "category"})
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=4)
    for table in (tables.standardize(frame), tables.read_table(tmp_path / "rows.parquet")):
        assert table["shop"].dtype == "category" and "".join(table["shop"]) == "111111222233"
        assert table["docno"].tolist() == list(map(str, range(12)))
        assert tables.feature_names(table) == []


def test_a_named_feature_may_hold_words_or_codes(read, small_batches):
    rows = [f"1,d{n},{'PG' if n < 9 else 15},{'007' if n < 3 else 12},{n}" for n in range(30)]
    table = read("\n".join(["qid,docno,rating,zip,x", *rows]), features=["rating", "zip", "x"])
    assert (set(table["rating"]), set(table["zip"])) == ({"PG", "15"}, {"007", "12"})
    assert table["x"].tolist() == list(range(30))


@pytest.mark.parametrize("saved", [None, "pandas.csv", "ours.csv", "ours.jsonl", "ours.parquet"])
def test_pyterriers_features_become_columns(tmp_path, saved):
    values = np.random.default_rng(0).normal(size=(3, 30)).round(4)
    values[1, 2] = np.nan
    frame = pd.DataFrame({"qid": "1", "docid": [5, 6, 7], "docno": list("abc")})
    frame["features"] = list(values)
    if saved == "pandas.csv":
        frame.to_csv(tmp_path / saved)
    elif saved:
        tables.write_table(frame, tmp_path / saved)
    table = tables.read_table(tmp_path / saved) if saved else tables.standardize(frame)

    assert tables.feature_names(table) == [f"f{number}" for number in range(30)]
    np.testing.assert_array_equal(table[tables.feature_names(table)], values)
    assert_frame_equal(tables.standardize(table), table)


def test_other_columns_called_features_are_left_alone_or_refused():
    frame = pd.DataFrame({"qid": "1", "docno": ["a", "b"]})
    for cells in ([["wifi"], ["pool", "bar"]], ["[new] wifi", "pool"], [3, 4]):
        assert tables.standardize(frame.assign(features=cells))["features"].tolist() == cells
    with pytest.raises(EvenrankError, match="row 1, column 'features': it holds 1 features"):
        tables.standardize(frame.assign(features=[[1, 2], [3]]))
    with pytest.raises(EvenrankError, match="has the column 'f0'"):
        tables.standardize(frame.assign(features=[[1], [3]], f0=2))


@pytest.mark.parametrize(
    "values", [np.repeat([0.04, 0.5, 1], 6), pd.date_range("2024-01-01", periods=3).repeat(6)]
)
@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_measurements_are_refused_as_groups(tmp_path, small_batches, values, extension):
    frame = pd.DataFrame({"qid": 1, "docno": range(18), "size": values})
    tables.write_table(frame, tmp_path / f"rows.{extension}")
    with pytest.raises(EvenrankError, match=r"column 'size' holds .*derived"):
        tables.read_table(tmp_path / f"rows.{extension}", groups=["size"])
    with pytest.raises(EvenrankError, match="derived"):
        tables.join_groups(tables.standardize(frame), frame, ["size"])


def test_a_column_may_start_late_or_end_early(tmp_path):
    (tmp_path / "parts").mkdir()
    for number, extra in enumerate([{"early": [1]}, {"late": ["x"]}, {"late": ["y"]}]):
        part = pd.DataFrame({"qid": 1, "docno": [number], **extra})
        part.to_parquet(tmp_path / f"parts/{number}.parquet")
    table = tables.read_table(tmp_path / "parts")
    assert table[["early", "late"]].fillna({"early": -1, "late": ""}).to_dict("list") == {
        "early": [1, -1, -1],
        "late": ["", "x", "y"],
    }


def test_a_group_that_a_model_names_as_a_feature_keeps_its_own_column_too(read):
    table = read("qid,docno,gender\n1,a,0\n1,b,1\n", groups=["gender"], features=["gender"])
    assert table[["group", "gender"]].to_dict("list") == {"group": ["0", "1"], "gender": [0, 1]}


def test_whole_numbers_beside_blanks_keep_their_digits():
    for seller in (7, 2**62 + 1):
        frame = pl.DataFrame({"qid": 1, "docno": [1, 2], "group": [seller, None], "x": [3, None]})
        table = tables.standardize(frame)
        assert table["group"].fillna("?").tolist() == [str(seller), "?"]
        assert table["x"].fillna(-1).tolist() == [3, -1]
