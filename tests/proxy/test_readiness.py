"""What passes the check at start-up works afterwards, and what cannot work is refused there."""

import json

import pytest

from indexer.errors import EvenrankError
from reranker.proxy import service
from tests.proxy.conftest import MAPPING, generated_jobs
from tests.proxy.shapes import Q
from tests.proxy.support import proxy_for, send
from tests.proxy.trouble import eventually, proxy_and_admin, total

BODY = {"query": Q, "ext": {"evenrank": {"draw": 1}}}
BY_GENDER = {"group": "gender"}


def test_a_scripted_field_as_the_group_is_refused(opensearch_only, engine_url, load):
    script = {"type": "keyword", "script": {"source": "emit(doc['city'].value)"}}
    index = load(generated_jobs(20), {**MAPPING, "derived": {"side": script}})
    starting = proxy_for(engine_url, {index: {"group": "side"}})
    with pytest.raises(EvenrankError, match=r"'side' .* script"), starting:
        pass


def test_elasticsearchs_runtime_field_serves_as_the_group(engine, engine_url, load):
    if engine.is_opensearch:
        pytest.skip("only Elasticsearch has this")
    properties = {name: kind for name, kind in MAPPING["properties"].items() if name != "gender"}
    mapping = {"properties": properties, "runtime": {"gender": {"type": "keyword"}}}
    pages = []
    for index in (load(generated_jobs(), mapping), load(generated_jobs(), MAPPING)):
        with proxy_for(engine_url, {index: BY_GENDER | {"key": "sku"}}) as url:
            answer = send(url, f"/{index}/_search", BODY)
        pages.append((answer.status, answer.ids))
    assert pages[0] == pages[1]
    assert pages[0][0] == "fair"


@pytest.mark.parametrize("one_lacks_it", [False, True])
def test_a_copy_of_the_id_is_found_and_spares_the_stored_documents(one_lacks_it, shim, load):
    documents = [job | {"sku": job["_id"]} for job in generated_jobs()]
    index = load(documents + [{"gender": "group-f"}] * one_lacks_it, MAPPING, shards=2)
    with proxy_for(shim.url, {index: BY_GENDER}) as url:
        shim.seen.clear()
        assert send(url, f"/{index}/_search", BODY).is_ranked
    [window] = [request for request in shim.seen if request.is_window]
    assert (b'"_none_"' not in window.body, shim.way()) == (one_lacks_it, "by id")


def test_other_traffic_goes_on_when_the_only_index_is_deleted(
    client, shim, load, jobs, monkeypatch
):
    def ready(query=""):
        return send(admin, f"/ready{query}", method="GET").code

    monkeypatch.setattr(service, "REFRESH_SECONDS", 0.05)
    index = load(generated_jobs(20), MAPPING)
    with proxy_and_admin(shim.url, {index: BY_GENDER}) as (url, admin):
        client.indices.delete(index=index)
        eventually(lambda: ready(f"?index={index}") == 503)
        assert (ready(), total(admin, "index_ready")) == (200, 0)
        assert send(url, f"/{jobs}/_count").json["count"] == 240
        shim.before = lambda request: "hang up"
        eventually(lambda: ready() == 503)


@pytest.mark.parametrize("exists", [True, False])
def test_the_log_can_be_a_data_stream(exists, opensearch_only, engine_url, client, jobs):
    log = f"stream-{jobs}"
    client.indices.put_index_template(name=log, body={"index_patterns": [log], "data_stream": {}})
    try:
        if exists:
            client.indices.create_data_stream(name=log)
        with proxy_for(engine_url, {jobs: BY_GENDER}, log={"index": log}) as url:
            ids = send(url, f"/{jobs}/_search", BODY).ids
        client.indices.refresh(index=log)
        [hit] = client.search(index=log)["hits"]["hits"]
        assert (hit["_index"][:4], hit["_source"]["query_response_hit_ids"]) == (".ds-", ids)
        assert "gender" not in json.dumps(client.indices.get_mapping(index=log))
    finally:
        client.indices.delete_data_stream(name=log, ignore=404)
        client.indices.delete_index_template(name=log)


def test_the_check_finds_a_log_index_that_cannot_take_records(
    evenrank, tmp_path, engine_url, load, jobs
):
    log = load([], {"properties": {"evenrank": {"type": "keyword"}}})
    (tmp_path / "evenrank.toml").write_text(
        f'cluster.url = "{engine_url}"\nlog.index = "{log}"\nindices.{jobs}.group = "gender"\n'
    )
    checked = evenrank("serve", "--check")
    assert (checked.code, f"[log]: Cannot prepare the log index '{log}'" in checked.out) == (
        1,
        True,
    )
