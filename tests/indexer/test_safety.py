"""Whatever goes wrong, the index that was serving goes on serving."""

import os
import signal

import pytest
from opensearchpy import OpenSearch, exceptions

from indexer import index_documents
from indexer.errors import EvenrankError
from indexer.loading import bulk

GOOD = "id,gender,pay\n1,f,10\n2,m,20\n"


def test_rebuilding_swaps_the_alias_and_removes_only_the_old_index(index, client):
    index.load(GOOD)
    [old] = index.concrete()
    index.load("id,gender\n3,f\n")
    [second] = index.concrete()
    assert second != old
    assert list(index.find()) == ["3"]

    client.indices.put_alias(index=second, name=f"{index.name}-pinned")
    assert "Keeping" in index.load(GOOD).err
    assert second in index.concrete()
    assert list(index.find()) == ["1", "2"]


def test_bad_input_leaves_the_old_index_alone(index, tmp_path):
    index.load(GOOD)
    before = index.concrete(), index.find()
    (tmp_path / "whole.json").write_text('{"properties": {"pay": {"type": "integer"}}}')
    (tmp_path / "text.json").write_text('{"properties": {"gender": {"type": "text"}}}')
    cases = [
        ("", [], "is empty"),
        ("id,gender\n", [], "holds no documents"),
        ("id,Gendr\n1,f\n", [], "Did you mean 'Gendr'?"),
        (GOOD, ["--id", "sku"], "the id field 'sku'"),
        (GOOD, ["--analyzer", "klingon"], "analyzer [klingon]"),
        (GOOD, ["--mapping", "text.json"], "cannot be counted"),
        ("id,gender,gender.x\n1,f,2\n", [], "Rename one"),
        ("id,gender,Wt. (kg),Wt\n1,f,2,3\n", [], "Rename one"),
        ("id,gender,pay\n1,f,lots\n", ["--mapping", "whole.json"], "1 of 1 rows were rejected"),
        ("id,gender\n1,f\n1,f\n1,m\n", [], "2 of 3 rows were rejected"),
        ('[{"id": 1, "gender": "f"},\n{"id": 2,', [], "line 2: not valid JSON"),
        ('{"data": [{"id": 1, "gender": "f"}]}', [], "save only the list"),
    ]
    for content, options, message in cases:
        result = index.load(content, *options)
        assert (result.code, message in result.err) == (1, True), result.err
        assert (index.concrete(), index.find()) == before


def test_what_others_built_is_never_replaced_but_can_be_added_to(index, client):
    theirs = f"{index.name}-theirs"
    client.index(index=theirs, id="0", body={"gender": "x"}, refresh=True)
    client.indices.put_alias(index=theirs, name=index.name)

    assert f"an alias of {theirs}" in index.load(GOOD).err
    assert "is an index" in index.load(GOOD, "--index", theirs).err
    assert "cannot name an index" in index.load(GOOD, "--index", f"{index.name}*").err
    assert list(index.find()) == ["0"]
    assert index.load(GOOD, "--append").code == 0
    assert list(index.find()) == ["0", "1", "2"]
    assert index.concrete() == [theirs]
    assert "_meta" not in index.mapping()


def test_rejected_rows_are_named_and_the_rest_go_in(index):
    lines = [
        '{"id": "a", "gender": "f", "job": {"title": "cook"}}',
        '{"id": "b", "gender": "m", "job": {"title": "vet"}, "pay": NaN}',
        "",
        '{"id": "a", "gender": "m"}',
        '{"id": "c", "gender": ',
        '{"gender": "f"}',
        '{"id": "d", "gender": "m", "job": "none"}',
        '{"id": "%s", "gender": "m"}' % ("x" * 513),
    ]
    result = index.load("\n".join(lines), file="people.jsonl")

    assert result.code == 3
    assert {id_: found["gender"] for id_, found in index.find().items()} == {"a": "f", "b": "m"}
    assert "line 4: duplicate id 'a'; the first document with it (line 1) is kept" in result.err
    assert all(f"people.jsonl, line {line}:" in result.err for line in (5, 6, 7, 8))
    assert " ".join(result.out.split()).endswith("rejected 5. gender f 1 m 1 (unknown) 0")


def test_append_upserts_by_the_same_id_and_maps_new_fields(index):
    index.load("sku,gender,pay,zip\n1,f,10,02134\n2,m,20,94110\n", "--id", "sku", "--append")
    before = index.concrete()
    result = index.load("sku,pay,zip,bio\n2,20.5,10001,Teaches\n3,1,10002,\n3,2,,\n", "--append")

    assert (result.code, index.concrete()) == (3, before)
    assert index.find()["2"] == {"sku": "2", "pay": 20.5, "zip": "10001", "bio": "Teaches"}
    assert sorted(index.find()) == ["1", "2", "3"]
    assert list(index.find({"match": {"bio": "teaching"}})) == ["2"]
    assert "takes its ids from 'sku'" in index.load(GOOD, "--append", "--id", "id").err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing_behind(index, monkeypatch, request, number):
    # A suite run in the background inherits an ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    index.load(GOOD)
    before = index.concrete(), index.find()
    deliver = OpenSearch.bulk

    def interrupted(self, **request):
        os.kill(os.getpid(), number)
        return deliver(self, **request)

    monkeypatch.setattr(OpenSearch, "bulk", interrupted)
    assert index.load("id,gender\n9,f\n").code == 130
    assert (index.concrete(), index.find()) == before


def test_overload_is_retried_a_bounded_number_of_times(index, client, monkeypatch):
    monkeypatch.setattr(bulk, "RETRY_SECONDS", (0, 0))
    deliver, answers = OpenSearch.bulk, ["busy", "full"]

    def overloaded(self, *, body, **request):
        answer = answers.pop(0) if answers else None
        if answer == "busy":
            raise exceptions.TransportError(429, "circuit_breaking_exception", {})
        if answer == "full":
            refusal = {"index": {"status": 429, "error": {"reason": "disk full"}}}
            return {"errors": True, "items": [refusal] * (body.count(b"\n") // 2)}
        return deliver(self, body=body, **request)

    monkeypatch.setattr(OpenSearch, "bulk", overloaded)
    options = {"index": index.name, "group": "gender"}
    assert index_documents(client, [{"id": 1, "gender": "f"}], **options).indexed == 1

    answers += ["full"] * 4
    with pytest.raises(EvenrankError, match=r"429 after 2 retries \(disk full\)"):
        index_documents(client, [{"id": 2, "gender": "f"}], **options)
    assert answers == ["full"]
    assert (list(index.find()), len(index.concrete())) == (["1"], 1)


def test_the_cluster_comes_from_the_settings(index, evenrank, engine_url, tmp_path):
    (tmp_path / "evenrank.toml").write_text(f'[cluster]\nurl = "{engine_url}"\n')
    (tmp_path / "people.csv").write_text("gender\nf\nf\n")
    result = evenrank("index", "people.csv", "--index", index.name, "--group", "gender")

    assert len(index.find()) == 2
    assert "ids are made up" in result.err


def test_appending_in_another_letter_case_adds_no_twin_fields(index):
    index.load("SKU,Seller Type,Price\n1,brand,5\n", "--id", "SKU", group="Seller Type")
    update = "sku,SELLER TYPE,PRICE\n1,co-op,7\n"

    refused = index.load(update, "--append", group="seller type")
    assert refused.code == 1 and "--group 'Seller Type'" in refused.err
    assert index.load(update, "--append", group="Seller Type").code == 0
    assert index.find() == {"1": {"SKU": "1", "Seller Type": "co-op", "Price": 7}}


def test_totals_and_fences_are_reported_and_spoil_no_field(index):
    result = index.load(f"```csv\n{GOOD}Total,,30\n```\n")
    assert (result.code, sorted(index.find())) == (3, ["1", "2"])
    assert "line 5: 'Total' starts a summary" in result.err
    assert "line 6: '```' starts a Markdown fence" in result.err


@pytest.mark.parametrize("values", [[0.04, 0.5, 1, 2.25], [f"2024-01-0{day}" for day in (1, 2, 3)]])
def test_measurements_are_refused_as_groups(index, values):
    rows = [{"id": number, "gender": value} for number, value in enumerate(values)]
    for content in (rows, "id,gender\n" + "".join(f"{r['id']},{r['gender']}\n" for r in rows)):
        result = index.load(content)
        assert (result.code, "derived" in result.err, index.concrete()) == (1, True, [])


def test_documents_whose_groups_come_from_elsewhere_need_none(
    index, evenrank, engine_url, tmp_path
):
    (tmp_path / "shops.csv").write_text("id,share\n1,0.04\n2,0.5\n")
    assert evenrank("index", "shops.csv", "--index", index.name, "--url", engine_url).code == 0
    assert list(index.find({"range": {"share": {"lt": 0.1}}})) == ["1"]
