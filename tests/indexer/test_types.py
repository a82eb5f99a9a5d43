"""What documents become in a real engine."""

import json
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd

from indexer import index_documents, index_files
from indexer.loading import corpus

SHEET = """Staff list;;;;;;;;
id;title;gender;zip;pay;sku;joined;remote;serial
007;Running coaches;Female;02134;1.200,50;11;2024-01-31;TRUE;9007199254740993
;;;;;;;;
7;Nurse; female ;94110;900;12;2024-02-01 08:30:00;false;1
8;NA;MALE;;n/a;A13;;;
9;Cook;;10001;2,75;14;2024-03-01T08:30:00.5+01:00;true;2
"""


def test_a_spreadsheet_gets_types_that_lose_nothing(index, client, monkeypatch):
    monkeypatch.setattr(corpus, "SURVEY_DOCUMENTS", 2)  # so that the surprises come late
    result = index.load(SHEET)

    assert result.code == 0
    assert index.find()["007"] == {
        "id": "007",
        "title": "Running coaches",
        "gender": "Female",
        "zip": "02134",
        "pay": 1200.5,
        "sku": "11",
        "joined": "2024-01-31",
        "remote": True,
        "serial": 9007199254740993,
    }
    assert index.find()["8"]["title"] == "NA"
    assert list(index.find({"match": {"title": "coach runs"}})) == ["007"]
    assert list(index.find({"term": {"zip": "02134"}})) == ["007"]
    assert list(index.find({"range": {"pay": {"gt": 2.5, "lt": 2.9}}})) == ["9"]
    assert list(index.find({"range": {"joined": {"gte": "2024-02-01"}}})) == ["7", "9"]
    assert not index.find({"term": {"serial": 9007199254740992}})
    assert list(index.find({"match": {"sku": "a13"}})) == ["8"]
    assert list(index.find({"range": {"sku.number": {"gt": 12}}})) == ["9"]
    assert "'sku' is indexed as text: it holds numbers and also text, such as 'A13'" in result.err
    assert index.mapping()["_meta"]["evenrank"]["key"] == "id"

    counts = {"size": 0, "aggs": {"groups": {"terms": {"field": "gender"}}}}
    buckets = client.search(index=index.name, body=counts)["aggregations"]["groups"]["buckets"]
    assert {b["key"]: b["doc_count"] for b in buckets} == {"Female": 1, " female ": 1, "MALE": 1}
    assert index.find()["7"]["gender"] == " female "
    assert [line.split() for line in result.out.splitlines()[2:5]] == [
        ["Female", "2"],
        ["MALE", "1"],
        ["(unknown)", "1"],
    ]
    assert "'female' counts as 'Female'" in result.out


def test_json_is_stored_as_written_and_late_fields_are_mapped(index, monkeypatch):
    monkeypatch.setattr(corpus, "SURVEY_DOCUMENTS", 1)
    documents = [
        {"id": 1, "votes": 3, "note": "2024-01-01", "profile": {"gender": "F"}, "tags": []},
        {"id": 2, "votes": 3.5, "note": "soon", "profile": {"gender": ["F", "X"], "age": 30}},
        {"id": 3, "votes": "N/A", "jobs": [{"role": "Painters", "years": 1.5}], "band": 2},
    ]
    result = index.load(documents, "--group", "band", group="profile.gender")

    assert result.code == 0
    assert index.find() == {str(document["id"]): document for document in documents}
    assert list(index.find({"range": {"votes": {"gt": 3.2}}})) == ["2"]
    assert list(index.find({"match": {"note": "soon"}})) == ["2"]
    assert list(index.find({"match": {"jobs.role": "painter"}})) == ["3"]
    assert list(index.find({"term": {"profile.gender": "X"}})) == ["2"]
    assert index.mapping()["properties"]["band"]["type"] == "keyword"
    printed = " ".join(result.out.split())
    assert printed.endswith("profile.gender F 2 X 1 (unknown) 1 band 2 1 (unknown) 2")


def test_the_users_mapping_and_analyser_win(index, tmp_path):
    mapping = {
        "settings": {"index": {"analysis": {"analyzer": {"whole": {"tokenizer": "keyword"}}}}},
        "mappings": {"properties": {"code": {"type": "keyword"}, "at": {"type": "geo_point"}}},
    }
    (tmp_path / "mapping.json").write_text(json.dumps(mapping))
    sheet = 'id,gender,code,at,name\n1,f,1.10,"41.1,-71.3",Ada King\n'
    assert index.load(sheet, "--mapping", "mapping.json", "--analyzer", "whole").code == 0

    assert index.find({"term": {"code": "1.10"}})
    assert index.find({"geo_distance": {"distance": "1km", "at": [-71.3, 41.1]}})
    assert index.find({"match": {"name": "Ada King"}})
    assert not index.find({"match": {"name": "Ada"}})


def test_parquet_and_dictionaries_take_dataframe_values(index, client, tmp_path):
    frame = pd.DataFrame(
        {
            "sku": [1.0, 2.0],
            "gender": ["f", None],
            "seen": [datetime(2024, 5, 1), pd.NaT],
            "sizes": [np.array([1, 2]), np.array([3])],
        },
        index=[5, 9],
    )
    frame.to_parquet(tmp_path / "people.parquet")
    options = {"index": index.name, "group": "gender", "id_field": "sku"}
    expected = {
        "1": {"sku": 1, "gender": "f", "seen": "2024-05-01T00:00:00", "sizes": [1, 2]},
        "2": {"sku": 2, "gender": None, "seen": None, "sizes": [3]},
    }

    index_files(client, tmp_path / "people.parquet", **options)
    assert index.find() == expected
    report = index_documents(client, iter(frame.to_dict("records")), **options)
    assert index.find() == expected
    assert report.groups["gender"].counts == {"f": 1, None: 1}
    # The field holds "1.0" where the id is "1", so it cannot stand in for the id.
    assert index.mapping()["_meta"]["evenrank"]["key"] is None


def test_bulk_files_keep_their_ids(index):
    lines = [
        {"index": {"_index": "elsewhere", "_id": "a"}},
        {"id": 1, "gender": "f"},
        {"delete": {"_id": "z"}},
        {"create": {"_id": "b"}},
        {"id": 2, "gender": "m"},
    ]
    result = index.load(lines)

    assert list(index.find()) == ["a", "b"]
    assert "line 3: the action 'delete'" in result.err
    assert index.mapping()["_meta"]["evenrank"]["key"] is None


def test_prices_that_stay_text_are_pointed_out(index):
    result = index.load("id;gender;price;note\n1;f;1.200,50 €;$5 off\n2;m;3 €;5%\n")
    assert "'price' is indexed as text: its numbers have a unit, as in '1.200,50 €'" in result.err
    assert "'note'" not in result.err


def test_the_installed_command_works(index, engine_url, tmp_path):
    path = tmp_path / "people.csv"
    path.write_text("id,gender\n1,f\n")
    command = [Path(sys.executable).with_name("evenrank"), "index", path, "--group", "gender"]
    subprocess.run([*command, "--index", index.name, "--url", engine_url], check=True)
    assert list(index.find()) == ["1"]


def test_groups_keep_their_spelling_unless_the_mapping_has_a_normalizer(index, tmp_path):
    sellers = "id,gender\n1,aB3\n2,Ab3\n3,Nike\n"
    assert "counts as" not in index.load(sellers).out
    assert list(index.find({"terms": {"gender": ["aB3", "nike"]}})) == ["1"]

    mapping = {"properties": {"gender": {"type": "keyword", "normalizer": "lowercase"}}}
    (tmp_path / "mapping.json").write_text(json.dumps(mapping))
    assert "may merge" in index.load(sellers, "--mapping", "mapping.json").err
    assert list(index.find({"term": {"gender": "nike"}})) == ["3"]


def test_a_doubtful_number_is_indexed_as_neither_reading(index):
    assert "'1.200' has a point that may mark" in index.load("id;gender;n\np2;f;1.200\n").err
    assert "number" not in index.mapping()["properties"]["n"]["fields"]
