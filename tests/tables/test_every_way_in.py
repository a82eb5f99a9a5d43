"""One file gives the same ids, groups and numbers, whichever part of evenrank reads it."""

import csv
import json
from collections import Counter
from pathlib import Path

import pandas as pd
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from indexer import index_files
from indexer.basics.groups import group_key
from reranker.tables import read_table, write_table
from tests.retrieval.test_outside import in_this_process, load  # noqa: F401

IDS = ["007", "7", "-kQ3x", "=1+1", "'=1", "NULL", "é", 'a"b', "a,b", "1.0", "+A1"]
SELLERS = {  # as written: as shown
    "Acme": "Acme",
    " ACME ": "Acme",
    "aB3": "aB3",
    "Ab3": "Ab3",
    "Insignia™": "Insignia™",
    "NA": "NA",
    "@home": "@home",
}
# The separator, the spelling of 1200.5, and the words for yes, no and missing.
SHEETS = {
    "plain.csv": (",", "1200.5", "1", "0", ""),
    "english.csv": (",", "1,200.5", "Y", "N", "NULL"),
    "german.csv": (";", "1.200,5", "TRUE", "FALSE", "n/a"),
    "french.tsv": ("\t", "1 200,5", "yes", "no", "-"),
}
FILES = [*SHEETS, "ours.csv.gz", "ours.jsonl", "ours.parquet"]

documents = st.lists(
    st.tuples(
        st.sampled_from(IDS),
        st.sampled_from(list(SELLERS)),
        st.sampled_from([3.0, 1200.5, None]),
        st.booleans(),
    ),
    unique_by=lambda row: row[0],
    min_size=2,
).map(lambda rows: [("first", "Acme", 3.0, True), ("second", "aB3", 1200.5, False), *rows])
EVERYTHING = [
    (docno, [*SELLERS][at % len(SELLERS)], [3.0, 1200.5, None][at % 3], at % 2 == 0)
    for at, docno in enumerate(IDS)
]


def save(rows, name):
    table = pd.DataFrame(rows, columns=["id", "seller", "listings", "click"])
    table = table.assign(query="lamp", position=table.index + 1, score=20 - table.index)
    if name not in SHEETS:
        return write_table(table, name)
    separator, large, yes, no, missing = SHEETS[name]
    table["listings"] = table["listings"].map({3: "3", 1200.5: large}).fillna(missing)
    table["click"] = table["click"].map({True: yes, False: no})
    table["id"] = table["id"].str.replace(r"^('*[-=+])", r"'\1", regex=True)
    with Path(name).open("w", newline="") as file:
        lines = [["Listings in May"], [], list(table), *table.to_numpy(), [""] * table.shape[1]]
        return csv.writer(file, delimiter=separator).writerows(lines)


def by_id(table, column):
    values = table[column].astype(object).where(table[column].notna(), None)
    return dict(zip(table["docno"], values, strict=True))


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(documents, st.sampled_from(FILES))
@example(EVERYTHING, "ours.csv.gz")
@example(EVERYTHING, "english.csv")
@example(EVERYTHING, "german.csv")
def test_every_way_in_agrees(in_this_process, evenrank, client, new_index_name, rows, name):  # noqa: F811
    save(rows, name)
    ids = [docno for docno, *_ in rows]
    groups = {docno: SELLERS[seller] for docno, seller, *_ in rows}
    numbers = {docno: listings for docno, _, listings, _ in rows}
    sizes = Counter(groups.values())

    index = new_index_name()
    assert index_files(client, name, index=index, group="seller").groups["seller"].counts == sizes
    search = {"size": 20, "aggs": {"sellers": {"terms": {"field": "seller"}}}}
    found = client.search(index=index, body=search)
    assert {hit["_id"]: hit["_source"].get("listings") for hit in found["hits"]["hits"]} == numbers
    in_engine = Counter()
    for bucket in found["aggregations"]["sellers"]["buckets"]:
        in_engine[group_key(bucket["key"])] += bucket["doc_count"]
    assert in_engine == Counter(map(group_key, groups.values()))

    table = read_table(name, groups=["seller"])
    assert (by_id(table, "group"), by_id(table, "listings")) == (groups, numbers)

    assert load(Path(name).resolve(), ["seller", "size"]).look_up(ids) == {
        "seller": list(groups.values()),
        "size": [{3: "small", 1200.5: "large"}.get(number) for number in numbers.values()],
    }

    write_table(table[["qid", "docno", "score"]], "run.parquet")
    joined = ["run.parquet", "--groups-from", name, "--group", "seller", "--constraint", "none"]
    assert evenrank("rerank", *joined, "--out", "joined.parquet").code == 0
    assert by_id(pd.read_parquet("joined.parquet"), "group") == groups

    options = ["--group", "seller", "--keep", "listings", "--out", "clicks.parquet"]
    assert evenrank("clicks", name, *options).code == 0
    clicks = pd.read_parquet("clicks.parquet")
    assert (by_id(clicks, "group"), by_id(clicks, "listings")) == (groups, numbers)
    assert set(clicks["docno"][clicks["label"] > 0]) == {row[0] for row in rows if row[3]}

    assert evenrank("audit", name, "--group", "seller", "--json", "audit.json").code == 0
    audited = next(iter(json.loads(Path("audit.json").read_text())["stages"].values()))
    assert {group: figures["count"] for group, figures in audited["groups"].items()} == sizes


def test_the_same_column_holds_the_ids(in_this_process, evenrank, client, new_index_name):  # noqa: F811
    Path("people.csv").write_text("doc_id,id,gender\n2,1,f\n1,2,m\n")
    Path("run.csv").write_text("qid,docno,score\n1,1,5\n1,2,4\n")
    index_files(client, "people.csv", index=(index := new_index_name()), group="gender")
    assert client.get(index=index, id="1")["_source"]["gender"] == "f"
    assert load(Path("people.csv").resolve(), ["gender"]).look_up(["1"]) == {"gender": ["f"]}
    options = ["--groups-from", "people.csv", "--group", "gender", "--constraint", "none"]
    result = evenrank("rerank", "run.csv", *options, "--out", "out.csv")
    assert "has both 'id' and 'doc_id'; ids are read from 'id'" in result.err
    assert by_id(read_table("out.csv"), "group") == {"1": "f", "2": "m"}
