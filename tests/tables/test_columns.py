"""Names, types and groups, whatever the format."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from indexer.errors import EvenrankError
from reranker import tables
from reranker.tables import reading, standard

CLEAN = "qid,docno,group,label,bm25\n1,007,NA,1,0.5\n1,null,None,,1200.25\n2,007,,0,\n"


def test_ids_and_groups_are_text_and_a_blank_rating_is_not_zero(read):
    expected = pd.DataFrame(
        {
            "qid": ["1", "1", "2"],
            "docno": ["007", "null", "007"],
            "group": ["NA", "None", None],
            "label": [1, np.nan, 0],
            "bm25": [0.5, 1200.25, np.nan],
        }
    )
    assert_frame_equal(read(CLEAN), expected)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        "sep=;\n" + CLEAN.replace(",", ";").replace("1200.", "1.200.").replace("0.", "0,"),
        CLEAN.replace("1200.25", '"1,200.25"'),
        "Ratings, May,,,\n,,,,\n\n" + CLEAN.replace("\n2", "\n,,,,\n \n2") + ",,,,\n",
        CLEAN.replace("qid,docno,group,label", "Query ID,docId,GROUP, Rating "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("0,\n", "0\n"),
        CLEAN.replace("0,\n", "0,N/A\n"),
        CLEAN.replace("\n2", "\nqid,docno,group,label,bm25\n2"),
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_other_savings_give_the_same_table(read, saved):
    assert_frame_equal(read(saved), read(CLEAN))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("qid,docnr\n1,a\n", "no column 'docno'. Did you mean 'docnr'"),
        ("1,0,0.25\n1,1,0.75\n", "is the header line missing"),
        ('qid,docno,grade\n\n1,"a\nb",1\n1,c,good\n', "line 5, column 'grade': 'good' is not"),
        ('qid,docno,score\n1,a,"1,234"\n', "decimals or thousands"),
        ("qid,docno,score\n1,a,inf\n", "line 2, column 'score': the number is infinite"),
        ("qid,docno,label\n1,a,1\nTotal,,1\n", "line 3, column 'docno': the cell is blank"),
        ("qid,docno\n1,a\n2,b\n3,c,d\n", "line 4: 3 cells"),
        ("", "is empty"),
    ],
)
def test_mistakes_are_named_with_their_place(read, content, message):
    with pytest.raises(EvenrankError, match=message):
        read(content)


@pytest.mark.parametrize("stray", ["oops", '"0,5"', "12%"])
def test_one_stray_cell_does_not_quietly_cost_a_feature(read, small_batches, stray):
    rows = [f"1,d{n},0.{n + 1}" for n in range(40)]
    content = "\n".join(["qid,docno,bm25", *rows, f"1,late,{stray}"])
    with pytest.raises(EvenrankError, match=r"'bm25' looks like a feature.*docno 'late'"):
        tables.feature_names(read(content))
    with pytest.raises(EvenrankError, match="line 42, column 'bm25'"):
        read(content, features=["bm25"])


def test_only_measurements_are_features(read):
    table = read(
        "qid,query_id,docno,query,label,score,rank,rating,zip,title,fresh,votes\n"
        "1,5,a,1984,1,2.5,0,4.5,02134,1917,true,3\n"
        "1,5,b,1984,0,1.5,1,3.5,94110,Alien,FALSE,4\n"
    )
    assert tables.feature_names(table) == ["rating", "fresh", "votes"]
    assert table["zip"].tolist() == ["02134", "94110"]


def test_a_feature_called_rating_is_not_taken_for_the_label(read):
    assert "label" in read("qid,docno,rating\n1,a,4.5\n")
    assert "label" not in read("qid,docno,rating\n1,a,4.5\n", features=["rating"])
    assert "label" not in read("qid,docno,rating,engine_score\n1,a,4.5,2\n")


def test_a_displaced_label_or_the_group_never_becomes_a_feature(read):
    table = read(
        "qid,sku,label,clicks,protected,x\n1,a,1,9,1,0.5\n",
        columns={"docno": "sku", "label": "clicks"},
        groups=["protected"],
    )
    assert table.loc[0, ["docno", "label", "group"]].tolist() == ["a", 9, "1"]
    assert tables.feature_names(tables.standardize(table)) == ["x"]


def test_several_attributes_and_values(read):
    table = read(
        "qid,docno,age,gender\n1,a,30-39,Female\n1,b,20-29, female |Male\n1,c,,MALE\n",
        groups=["gender", "age"],
    )
    assert table["group"].fillna("?").tolist() == [
        "Female & 30-39",
        "Female & 20-29|Male & 20-29",
        "?",
    ]
    values = tables.group_values(table)
    assert {name: list(column) for name, column in values.items()} == {
        "gender": ["Female", ("Female", "Male"), "Male"],
        "age": ["30-39", "20-29", None],
    }
    assert_frame_equal(table.assign(**tables.group_frame(values)), table)
    assert_frame_equal(tables.standardize(table), table)
    assert tables.group_columns(tables.standardize(table, groups=["age"])) == {"group": "group"}


def test_a_dataframe_is_standardized_without_being_changed():
    frame = pd.DataFrame(
        {"query_id": [1, 2], "doc_id": [7.0, 8.0], "group": [["A", "b"], "a"], "x": ["1", "2.5"]},
        index=[3, 3],
    )
    before = frame.copy(deep=True)
    table = tables.standardize(frame)

    assert table.to_dict("list") == {
        "qid": ["1", "2"],
        "docno": ["7", "8"],
        "group": ["A|b", "A"],
        "x": [1, 2.5],
    }
    table.iloc[0, 3] = 9
    assert_frame_equal(frame, before)


def test_queries_are_found_in_any_row_order_and_repeats_are_named():
    frame = pd.DataFrame({"qid": list("babca"), "docno": list("xxyxx")})
    order, offsets = tables.by_query(frame)
    assert (order.tolist(), offsets.tolist()) == ([0, 2, 1, 4, 3], [0, 2, 4, 5])
    tables.check_unique(frame[:4])
    with pytest.raises(EvenrankError, match="document 'x' more than once for query 'a'"):
        tables.check_unique(frame)


@pytest.mark.parametrize(
    ("cell", "beside", "expected"),
    [("1.200", "0,5", 1200), ("1.200", "0.5", 1.2), ("1,200", "0.5", 1200), ("1,200", "0,5", 1.2)],
)
def test_other_columns_settle_a_doubtful_number(read, cell, beside, expected):
    assert read(f"qid;docno;x;y\n1;a;{cell};{beside}\n")["x"].tolist() == [expected]


def test_words_are_kept_where_they_are_not_numbers(read):
    table = read("qid,docno,rating,country,notes\n1,a,PG-13,NA,\n")
    assert table.loc[0, ["rating", "country"]].tolist() == ["PG-13", "NA"]
    assert tables.feature_names(table) == []


def test_one_message_names_every_option_that_is_needed(read):
    with pytest.raises(EvenrankError, match="--column query=COLUMN --column docno=COLUMN"):
        read("Phrase,SKU,Rating\noak lamp,7,2\n")


def test_a_no_break_space_does_not_split_a_query(read):
    table = read("Search Term,id\noak\u00a0lamp,1\noak lamp,2\n")
    assert table["qid"].tolist() == table["query"].tolist() == ["oak lamp", "oak lamp"]


@pytest.mark.parametrize(
    "content",
    ["qid;docno;listings\n1;p2;1.200\n", "qid,docno,listings\n1,p2,1.200\n1,p3,35\n"],
)
def test_a_point_that_may_mark_thousands_is_not_guessed(read, content):
    with pytest.raises(EvenrankError, match=r"'1\.200' has a point that may mark decimals or thou"):
        tables.feature_names(read(content))


def test_a_point_is_decimal_where_nothing_speaks_against_it(read):
    assert read("qid,docno,score\n1,a,1.200\n1,b,35.000\n")["score"].tolist() == [1.2, 35]
    assert read("qid;docno;score\n1;a;1.200\n1;b;0.5\n")["score"].tolist() == [1.2, 0.5]


def test_yes_and_no_count_where_a_number_is_asked_for(read):
    table = read(
        "qid,docno,label,position,country\n1,a,Y,NULL,NO\n1,b,no,2,NO\n1,c,0,1 200,NO\n",
        require=["position"],
    )
    assert table["label"].tolist() == [1, 0, 0]
    assert table["position"].fillna(-1).tolist() == [-1, 2, 1200]
    assert table["country"].tolist() == ["NO"] * 3


@pytest.mark.parametrize(("first_page", "first_rank"), [(1, 1), (0, 0), (0, 1)])
@pytest.mark.parametrize("name", ["rank", "position"])
def test_ranks_that_restart_on_each_page_are_counted_on(read, name, first_page, first_rank):
    places = [(qid, at) for qid, hits in (("a", 8), ("b", 2), ("c", 6)) for at in range(hits)][::-1]
    rows = [f"{q},d{at},{at // 3 + first_page},{at % 3 + first_rank}" for q, at in places]
    table = read("\n".join([f"qid,docno,Page,{name}", *rows]), require=[name])
    assert table[name].tolist() == [at + first_rank for _, at in places]
    assert_frame_equal(tables.standardize(table, require=[name]), table)


def test_pages_are_counted_on_in_a_long_file_in_any_order(read, small_batches, tmp_path):
    places = np.random.default_rng(0).permutation(120)
    rows = [f"{at // 12},d{at},{at % 12 // 4 + 1},{at % 4 + 1}" for at in places]
    table = read("\n".join(["qid,docno,page,rank", *rows]))
    assert table["rank"].tolist() == (places % 12 + 1).tolist()
    assert_frame_equal(pd.concat(tables.read_batches(tmp_path / "table.csv")), table)


def test_rounding_halves_only_the_features_that_lose_nothing_by_it(
    read, small_batches, monkeypatch
):
    monkeypatch.setattr(reading, "LARGE_CELLS", 100)
    rows = [f"1,d{at},{at / 7},{at / 7 - 3},{1.7e9 + at / 7}" for at in range(90)]
    text = "\n".join(["qid,docno,score,f,listed", *rows])
    assert_frame_equal(read(text, may_round=True), read(text).astype({"f": np.float32}))


ODD_CELLS = ["", " ", "007", "NA", "nan", "-inf", "1e3", " 2.5", '"3.5"', "'-1.5", "+.5", "5."]
ODD_CELLS += ['"1,200"', "1.200", "0x1F", "true", "word", "12345678901234567890"]


@pytest.mark.parametrize("cell", ODD_CELLS)
def test_columns_that_arrow_reads_as_numbers_equal_those_read_as_text(
    read, small_batches, monkeypatch, cell
):
    rows = [f"1,{at}.50,{at % 2}.50,{at}.25,{at}.5" for at in range(90)]
    header = "qid,docno,group,f,score"

    def outcome(row):
        try:
            return read("\n".join([header, *rows[:60], header, *rows[60:], row, ",,,,"])).to_csv()
        except EvenrankError as error:
            return str(error)

    def outcomes():
        return outcome(f"1,9.10,1.50,{cell},1"), outcome(f"1,9.10,1.50,1,{cell}")

    as_numbers = outcomes()
    monkeypatch.setattr(standard.Standardizer, "_note_floats", lambda *_: None)
    assert as_numbers == outcomes()


@pytest.mark.parametrize("header", ["qid,docno,0", '\ufeff"qid",docno,f', "\ufeffqid, docno, f"])
def test_the_headers_of_joined_files_are_no_rows(read, small_batches, header):
    rows = "".join(f"1,d{at},{at}.25\n" for at in range(200))
    assert len(read(f"{header}\n{rows}" * 2)) == 400


def test_joined_qrels_keep_their_queries(read):
    assert set(read("\ufeff1 0 a 1\n1 0 b 0\n" * 2)["qid"]) == {"1"}


def test_pages_of_unlike_lengths_are_refused_and_a_books_pages_are_left_alone(read):
    with pytest.raises(EvenrankError, match="'rank' starts again on each 'page'"):
        read("qid,docno,page,rank\n1,a,1,1\n1,b,1,2\n1,c,2,1\n2,a,1,1\n2,b,2,1\n")
    with pytest.raises(EvenrankError, match="lack a number"):
        read("qid,docno,page,rank\n1,a,,1\n1,b,,2\n1,c,2,1\n")
    book = read("qid,docno,page,rank\n1,a,70,1\n1,b,3,2\n2,a,70,1\n2,c,9,2\n")
    assert book["rank"].tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize(
    "content",
    [
        '{"id": "j", "judgmentRatings": [{"query": "a", "ratings": [{"docId": "1"}]}]}',
        '{"query": "a", "ratings": [{"docId": "1", "rating": "1.0"}]}\n' * 2,
        '{\n"index": "i", "query_groups": [{"relevant_documents": {"1": {"gain": 3}}}]\n}',
        '{"name": "b", "query_doc_pairs": [{"query_text": "a", "doc_id": "1"}]}',
    ],
    ids=["Search Relevance Workbench", "a query on each line", "RRE", "a Quepid book"],
)
def test_nested_judgments_are_named_as_the_cause(read, content):
    with pytest.raises(EvenrankError, match="has its rows nested inside") as raised:
        read(content, "judgments.json", require=["qid", "docno", "label"])
    assert "--column" not in str(raised.value)


def test_ids_are_kept_apart_and_merged_spellings_are_told(read, caplog):
    table = read("qid,docno,seller\n1,a,aB3\n1,b,Ab3\n1,c,Acme\n1,d,ACME\n", groups=["seller"])
    assert table["group"].tolist() == ["aB3", "Ab3", "Acme", "Acme"]
    assert "column 'seller': 'ACME' counts as 'Acme'." in caplog.text
