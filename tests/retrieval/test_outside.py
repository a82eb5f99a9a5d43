"""Groups from a table or a restricted index, against a plain dictionary."""

import json
import multiprocessing
import os
from pathlib import Path

import pandas as pd
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from indexer import index_documents
from indexer.errors import EvenrankError
from reranker import read_table
from reranker.config import parse_settings
from reranker.engine import outside, outside_reading
from reranker.engine.hits import WindowReader
from reranker.engine.outside import load_outside_groups
from reranker.engine.schema import Schema
from tests.proxy.support import shim_for

SIZE = {"field": "listings", "ranges": {"small": {"lt": 10}, "large": {"gte": 10}}}
OWNERS = [
    {"id": "007", "owner": "marker-a", "listings": 3},
    {"id": "2", "owner": " MARKER-A", "listings": 10},
    {"id": "é", "owner": "marker-b|marker-é", "listings": None},
    {"id": "4", "owner": None, "listings": 9.5},
]
IDS = ["007", "2", "é", "4", "7"]
EXPECTED = {
    "owner": ["marker-a", "marker-a", ("marker-b", "marker-é"), None, None],
    "size": ["small", "large", None, "small", None],
}


def load(source, group=("owner", "size"), url="http://127.0.0.1:9200"):
    source = source if isinstance(source, dict) else str(source)
    index = {"group": list(group), "groups_from": source, "derived": {"size": SIZE}}
    loaded = parse_settings({"cluster": {"url": url}, "indices": {"shop": index}})
    return load_outside_groups(loaded.index("shop"), loaded.cluster)


@pytest.fixture
def in_this_process(monkeypatch):
    """Starting a child for each case would take most of the time."""

    def read_into(folder, request):
        folder.mkdir(exist_ok=True)
        for old in folder.iterdir():
            old.unlink()
        outside_reading.ArrayWriter(outside_reading.decode_job(request)).write(folder)

    monkeypatch.setattr(outside, "_read_into", read_into)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("owners.csv", lambda table, path: table.to_csv(path)),
        ("owners.csv.gz", lambda table, path: pd.concat([table, table]).to_csv(path, index=False)),
        (
            "owners.txt",
            lambda t, path: t.rename(columns=str.upper).to_csv(path, sep=";", decimal=","),
        ),
        ("owners.tsv", lambda t, path: t.rename(columns={"id": "_id"}).to_csv(path, sep="\t")),
        ("owners.jsonl", lambda table, path: table.to_json(path, orient="records", lines=True)),
        ("owners.parquet", lambda t, path: t.rename(columns=str.title).to_parquet(path)),
    ],
)
def test_every_form_of_a_table_gives_the_same_groups(in_this_process, tmp_path, name, write):
    write(pd.DataFrame(OWNERS), tmp_path / name)
    groups = load(tmp_path / name)
    assert groups.look_up(IDS) == EXPECTED
    assert groups.look_up([]) == {"owner": [], "size": []}
    assert groups.counts["owner"].documents == {"marker-a": 2, "marker-b": 1, "marker-é": 1}
    assert groups.counts["size"].documents == {"small": 2, "large": 1}


@pytest.mark.parametrize("name", ["owners.parquet", "owners.json"])
def test_a_group_may_lie_inside_an_object_and_be_a_list(in_this_process, tmp_path, name):
    table = pd.DataFrame({"id": [1, 2], "about": [{"owner": ["a", "b"]}, {"owner": []}]})
    table.to_parquet(tmp_path / "owners.parquet")
    table.to_json(tmp_path / "owners.json", orient="records")
    found = load(tmp_path / name, ["about.owner", "in_the_index"]).look_up(["1", "2"])
    assert found == {"about.owner": [("a", "b"), None]}


def test_look_ups_agree_with_a_dictionary(in_this_process, tmp_path):
    @settings(max_examples=15)
    @given(st.integers(1, 3000), st.integers(1, 400), st.lists(st.text(), max_size=20))
    def check(rows, sellers, strangers):
        owners = {f"id-{row}": f"s{row * 7 % sellers}" for row in range(rows)}
        path = tmp_path / f"{rows}-{sellers}.csv"
        path.write_text("id,owner\n" + "".join(f"{id_},{s}\n" for id_, s in owners.items()))
        asked = [*owners, *strangers, *(f"other-{row}" for row in range(200))]
        assert load(path, ["owner"]).look_up(asked) == {"owner": list(map(owners.get, asked))}

    check()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("id,owner\n1,a\n2,b\n1,c\n", "Document '1' has different groups"),
        ("sku,owner\n1,a\n", "no column of document ids"),
        ("id,ownr\n1,a\n", "Did you mean 'ownr'"),
        ("id,owner\n", "No document has"),
        ("id,owner,listings\n1,,3\n", "No document has 'owner'"),
        ("id,owner\n1,a\n,b\n", "line 3: the id is blank"),
        ("id,owner\n1,0.04\n2,0.5\n3,0.7\n", "derived"),
        ("id,listings\n1,many\n", "'many'.*a number"),
        ("id;listings\np2;1.200\n", "line 2: .* may mark decimals or thousands"),
        ('{"id": 1, "owner": {"name": "a"}}\n', "is an object"),
    ],
)
def test_a_table_that_cannot_be_meant_is_refused(in_this_process, tmp_path, content, problem):
    (tmp_path / "owners.txt").write_text(content)
    with pytest.raises(EvenrankError, match=problem):
        load(tmp_path / "owners.txt")


def mapped_files():
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in maps if "evenrank-groups" in line and "deleted" not in line}


@pytest.mark.skipif(not psutil.LINUX, reason="it reads /proc")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_that_reload_by_themselves_share_one_copy(tmp_path):
    path = tmp_path / "owners.csv"
    path.write_text("id,owner\n1,old\n")
    before = load(path, ["owner"])
    path.write_text("id,owner\n1,a\n1,b\n")
    with pytest.raises(EvenrankError, match=r"groups_from.*different groups"):
        load(path, ["owner"])
    path.write_text("id,owner\n1,new\n2,new\n")

    forking = multiprocessing.get_context("fork")
    results = forking.SimpleQueue()

    def work():
        groups = load(path, ["owner"])
        results.put((groups.look_up(["1"]), mapped_files()))

    workers = [forking.Process(target=work) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    after = load(path, ["owner"])
    assert [results.get() for _ in workers] == [(after.look_up(["1"]), mapped_files())] * 3
    assert (before.look_up(["1"]), after.look_up(["1"])) == ({"owner": ["old"]}, {"owner": ["new"]})
    assert outside._folder().stat().st_mode & 0o077 == 0


def test_a_restricted_index_is_read_with_our_own_credentials(
    client, engine_url, new_index_name, monkeypatch
):
    owners = new_index_name()
    index_documents(client, OWNERS, index=owners, group="owner", id_field="id")
    monkeypatch.setenv("EVENRANK_API_KEY", "ours")
    with shim_for(engine_url) as shim:
        first = load({"index": owners}, url=shim.url)
        assert first.look_up(IDS) == EXPECTED
        assert {request.headers["authorization"] for request in shim.seen} == {"ApiKey ours"}
        client.index(index=owners, id="7", body={"owner": "late"}, refresh=True)
        assert load({"index": owners}, url=shim.url).look_up(["7"])["owner"] == ["late"]
        shim.before = lambda request: "scroll" in request.path and (403, b"{}")
        with pytest.raises(EvenrankError, match="refused access"):
            load({"index": owners}, url=shim.url)
    assert first.look_up(IDS) == EXPECTED


def test_offline_commands_send_no_group_to_the_search_index(
    in_this_process, evenrank, client, engine_url, new_index_name
):
    shop = new_index_name()
    documents = [{"id": id_, "title": "lamp", "tier": "x", "listings": 50} for id_ in IDS]
    index_documents(client, documents, index=shop, group="tier", id_field="id")
    pd.DataFrame(OWNERS).drop(columns="listings").to_csv("owners.csv", index=False)
    Path("judged.csv").write_text("query,docno,label\nlamp,007,1\n")
    with shim_for(engine_url) as shim:
        Path("evenrank.toml").write_text(
            f'[cluster]\nurl = "{shim.url}"\n[indices.{shop}]\ngroup = ["owner", "size"]\n'
            f'groups_from = "owners.csv"\n[indices.{shop}.derived.size]\nfield = "listings"\n'
            "ranges = { small = { lt = 10 }, large = { gte = 10 } }\n"
        )
        assert evenrank("features", "judged.csv", "--out", "table.csv").code == 0
    table = read_table("table.csv").set_index("docno")
    assert table["group.owner"].dropna().to_dict() == {
        "007": "marker-a",
        "2": "marker-a",
        "é": "marker-b|marker-é",
    }
    assert set(table["group.size"]) == {"large"}
    sent = json.dumps([(request.path, request.body.decode()) for request in shim.seen])
    assert "_search" in sent
    assert "marker" not in sent and "owner" not in sent


def test_the_engine_cannot_count_or_pick_outside_groups(in_this_process, tmp_path):
    (tmp_path / "owners.csv").write_text("id,owner\n1,a\n")
    groups = load(tmp_path / "owners.csv", ["owner"])
    index = {"group": "owner", "groups_from": os.fspath(tmp_path / "owners.csv")}
    plain, counted = (
        parse_settings({"indices": {"shop": index | {"shares": shares}}}).index("shop")
        for shares in ("window", "matches")
    )
    reader = WindowReader.for_index(Schema("shop"), plain, {}, groups)
    assert (reader.needs_ids, reader.members_of("owner", "a")) == (True, None)
    with pytest.raises(EvenrankError, match="groups_from"):
        WindowReader.for_index(Schema("shop"), counted, {}, groups)


def test_the_share_of_documents_that_matched_is_told(
    in_this_process, evenrank, client, engine_url, new_index_name
):
    shop, ids = new_index_name(), [f"{number:06}" for number in range(40)]
    index_documents(client, [{"id": id_, "title": "lamp"} for id_ in ids], index=shop)
    saved = [*ids[:20], *map(int, ids[20:])]  # a spreadsheet has dropped the zeros
    pd.DataFrame({"id": saved, "owner": ["a", "b"] * 20}).to_csv("owners.csv", index=False)
    pd.DataFrame({"qid": 1, "docno": ids, "score": 1}).to_csv("run.csv", index=False)
    groups = ["--group", "owner", "--groups-from", "owners.csv"]
    for command in (
        ["init", "--index", shop, "--url", engine_url, *groups],
        ["serve", "--check"],
        ["rerank", "run.csv", "--constraint", "none", "--out", "out.csv", *groups],
    ):
        assert "20 of 40 documents (50%). The others, such as '0000" in evenrank(*command).err
