import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from indexer.errors import EvenrankError
from indexer.formats import columns, delimited, json_files, numbers
from indexer.formats.reader import open_file
from indexer.loading.survey import Survey

words = st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from('",;\t\n'))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("k"), inner),
    max_leaves=4,
)
documents = st.lists(st.fixed_dictionaries({"id": st.integers(), "value": values}), min_size=1)

JSON_STYLES = {
    "lines": lambda docs: "\r\n\r\n".join(json.dumps(d, ensure_ascii=False) for d in docs),
    "array": json.dumps,
    "indented": lambda docs: json.dumps(docs, indent=1),
    "one after another": lambda docs: "\n".join(json.dumps(d, indent=2) for d in docs),
    "bulk": lambda docs: "".join(f'{{"index": {{}}}}\n{json.dumps(d)}\n' for d in docs),
    "hits": lambda docs: "\n".join(json.dumps({"_id": "1", "_source": d}) for d in docs),
}


def read_records(path, reject=None):
    records = open_file(path).records(reject)
    return [(record.line, record.document) for record in records]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@settings(max_examples=60)
@given(documents, st.sampled_from(list(JSON_STYLES)))
def test_json_in_any_style_gives_the_documents(folder, expected, style):
    path = folder / "documents.json.gz"
    path.write_bytes(gzip.compress(JSON_STYLES[style](expected).encode("utf-8-sig")))
    records = list(open_file(path).records())

    assert [record.document for record in records] == expected
    assert [json.loads(record.text) for record in records] == expected
    assert not any("\n" in record.text for record in records)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(words, words), max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([[], [["Export, 2024"], []], [["Staff", "", ""], ["", "", ""]]]),
)
def test_what_the_csv_module_writes_is_read_back(folder, cells, separator, title):
    rows = [{"id": f"0{n}", "a": f"x{a}", "b": f"y{b}"} for n, (a, b) in enumerate(cells)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [*title, ["id", "a", "b"], *(row.values() for row in rows)]
    )
    path = folder / "rows.csv"
    path.write_bytes(text.getvalue().encode())

    assert [record.document for record in open_file(path, ["id"]).records()] == rows


@settings(max_examples=100)
@given(
    st.binary() | st.text('{}[]",:\n\r\t;a1 \\').map(str.encode), st.sampled_from(["csv", "json"])
)
def test_any_bytes_give_records_or_a_message(folder, content, extension):
    path = folder / f"noise.{extension}"
    path.write_bytes(content)
    try:
        assert all(line >= 1 and type(found) is dict for line, found in read_records(path))
    except EvenrankError as error:
        assert path.name in str(error)


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([*'a ,,"\n\r', "\r\n", "a,b\n", '"x,""",', "'=", "id,b\n"])),
    st.sampled_from([808, 8000]),
)
def test_arrow_gives_the_rows_and_lines_that_the_csv_module_does(folder, pieces, block):
    (folder / "rows.csv").write_bytes(
        "".join(["Title\nid,b\n", "1,2\n" * delimited.SAMPLE_LINES, *pieces]).encode()
    )
    sheet = open_file(folder / "rows.csv", ["b"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BLOCK_BYTES", block)
        rows = [
            (line, {name: cell for name, cell in row.items() if cell and cell.strip()})
            for table, lines in sheet.batches(lambda *_: None)
            for line, row in zip(lines, table.to_pylist(), strict=True)
        ]
    records = sheet.records(lambda *_: None)
    assert [row for row in rows if row[1]] == [(r.line, r.document) for r in records]


@settings(max_examples=400)
@given(
    st.lists(
        st.lists(st.sampled_from([*"10.,- e+x", "200", "nan", "inf", "NA", "Y"]), max_size=4).map(
            "".join
        ),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([None, ".", ",", "either"]),
)
def test_arrow_gives_the_numbers_that_the_rule_does(cells, mark):
    def outcome(read):
        try:
            return [None if number != number else number for number in read()]
        except numbers.NotNumbers:
            return "refused"

    column = pa.array(cells, columns.TEXT)
    assert outcome(lambda: columns.as_numbers(column, mark).to_pylist()) == outcome(
        lambda: numbers.read_numbers(cells, mark, numbers.ANSWERS)
    )


def test_an_array_gives_line_numbers_across_buffer_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "_CHUNK", 7)
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"id": n} for n in range(50)], indent=1))
    assert list(read_records(path)) == [(2 + 3 * n, {"id": n}) for n in range(50)]


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("name,state\nAnn,CA\nBo,ID\n", ["name", "state"]),
        ("Exported,May,\nid,name,state\n1,Bo,ID\n", ["id", "name", "state"]),
    ],
)
def test_only_a_header_is_known_by_its_id(tmp_path, content, names):
    (tmp_path / "a.csv").write_text(content)
    assert open_file(tmp_path / "a.csv").names == names


def test_a_stray_quote_does_not_swallow_the_rows_after_it(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text('id\tname\n1\t"Weird Al" Yankovic\n2\t"open\n3\t12" single\n4\t"a\nb"\n5\n')
    assert [(line, row.get("name")) for line, row in read_records(path)] == [
        (2, '"Weird Al" Yankovic'),
        (3, '"open'),
        (4, '12" single'),
        (5, "a\nb"),
        (7, None),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,name\n1,Zoë".encode("cp1252"), "not UTF-8"),
        ("a.csv", "id,name\n1,a".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"id,name\n1,a\n2,b\n3,c,d", "line 4: 3 cells under a header of 2"),
        ("a.csv", b"id,id\n1,2", "'id' twice"),
        ("a.csv.gz", gzip.compress(b"id,name\n1,a")[:-9], "not a whole gzip file"),
        ("a.xlsx", b"PK", "Save the sheet as"),
        ("a.parquet", b"id,name", "not a readable Parquet file"),
        ("a.json", b'[{"id": 1}, 2]', "expected a JSON object"),
        ("a.jsonl", rb'{"text": "cut \ud83d"}', "half of a character"),
        ("a.json", b'[{"id": 1}', "never closed"),
        ("a.json", b'```json\n[{"id": 1}]\n```', "line 1: .*Markdown fence"),
        ("a.json", b"[" * 100_000, "cannot read this JSON"),
        ("a.jsonl", b'{"a":' * 100_000, "line 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(EvenrankError, match=message):
        list(read_records(tmp_path / name))


def test_too_many_fields_are_refused_unless_the_mapping_closes_them():
    wide = [{"extra": {str(number): 1 for number in range(2000)}}]
    with pytest.raises(EvenrankError, match="limit of 1,000 fields"):
        Survey().add(wide, cells=False)
    survey = Survey(closed={"extra"})
    survey.add(wide, cells=False)
    assert list(survey.fields) == ["extra"]


@pytest.mark.parametrize(
    ("cells", "beside", "expected"),
    [
        (["1.200", "35"], "0,5", [1200, 35]),
        (["1.200", "35"], "0.5", [1.2, 35]),
        (["1,200", "35"], "0.5", [1200, 35]),
        (["1,200", "35"], "0,5", [1.2, 35]),
        (["\u221212.5", "35"], "x", [-12.5, 35]),
        (["1 200", "-"], "x", [1200, None]),
        (["1,200", "35"], "x", "may mark decimals or thousands"),
        (["31.01.2024", "Feb 5, 2024"], "x", "not written like 2025-01-31"),
    ],
)
def test_other_columns_settle_a_doubtful_number_or_it_stays_text(cells, beside, expected):
    survey = Survey(decimal_mark=numbers.decimal_mark([*cells, beside]))
    survey.add([{"value": cell, "other": beside} for cell in cells], cells=True)
    field = survey.fields["value"]
    if isinstance(expected, str):
        assert (field.kind, expected in field.doubt) == ("text", True)
    else:
        assert list(map(field.cell_reader(), cells)) == expected


@pytest.mark.parametrize(
    ("row", "is_document"),
    [
        ("Total,,30", False),
        (",GRAND TOTAL:,$1 200.50", False),
        ("Total (2 firms),All,30", False),
        ("Subtotal,-,30", False),
        ("(2 rows)", False),
        ("~~~", False),
        ("Total,France,", True),
        ("Total,1,30", True),
        ("Total Recall,,30", True),
        ("```,UK,3", True),
    ],
)
def test_summaries_are_told_from_documents(tmp_path, row, is_document):
    (tmp_path / "a.csv").write_text(f"name,country,pay\nAcme,UK,10\nZed,US,20\n{row}\n")
    rejected = []
    records = list(read_records(tmp_path / "a.csv", lambda line, _: rejected.append(line)))
    assert (len(records), rejected) == ((3, []) if is_document else (2, [4]))
