"""Real users, with exactly the permissions that docs/operations.md lists."""

import json
import secrets
from pathlib import Path

import pandas as pd
import pytest

from indexer.credentials import authorization
from indexer.errors import EvenrankError
from reranker import Retriever
from tests.engines.servers.elasticsearch import add_user, signed_in
from tests.proxy.conftest import FEATURES, MAPPING, QUERY, generated_jobs
from tests.proxy.shapes import BY_CITY, Q
from tests.proxy.support import ndjson, proxy_for, send
from tests.proxy.trouble import eventually, proxy_and_admin

ADMIN = authorization()
BODY = {"query": Q, "ext": {"evenrank": {"draw": 1}}}
PARITY = {"group": "gender", "constraint": "demographic_parity"}
NORTH = {"term": {"city": "north"}}
# For each row of the manual's table: permissions on the index, and on the cluster.
OPENSEARCH = {
    "search": (["read"], []),
    "by id": ([], ["cluster_composite_ops_ro"]),
    "templates": ([], ["indices:data/read/search/template/render"]),
    "check": (["read", "indices:admin/get", "indices:admin/mappings/get"], []),
    "version": ([], ["cluster:monitor/main"]),
    "groups": ([], ["indices:data/read/scroll*"]),
    "log": (["write", "create_index", "indices:admin/get"], ["indices:data/write/bulk"]),
}
ELASTICSEARCH = {
    "search": (["read"], []),
    "check": (["read", "view_index_metadata"], []),
    "version": ([], ["monitor"]),
    "log": (["create_doc", "manage"], []),
}
MASKS = {"hash": "gender", "SHA-512": "gender::SHA-512", "pattern": "gender::/-.*/::-XXX"}


@pytest.fixture
def new_user(engine, engine_url, new_index_name):
    """Make a user from rows of the table, each with its index. Returns the name and password."""
    asked = "/_plugins/_security/health" if engine.is_opensearch else "/_security/_authenticate"
    if send(engine_url, asked, None, "GET", ADMIN).code != 200:
        pytest.skip("this engine has no security")
    table = OPENSEARCH if engine.is_opensearch else ELASTICSEARCH
    add = add_to_opensearch if engine.is_opensearch else add_to_elasticsearch

    def make(rows, **rules):
        name, password = new_index_name(), f"aA1-{secrets.token_urlsafe()}"
        cluster = [action for row in rows if row in table for action in table[row][1]]
        granted = [(f"{index}*", table[row][0]) for row, index in rows.items() if index]
        add(engine_url, name, password, cluster, granted, **rules)
        return name, password

    return make


def add_to_opensearch(url, name, password, cluster, granted, only=None, hidden=None, masked=None):
    rules = {"dls": json.dumps(only)} if only else {}
    rules |= {"fls": [f"~{hidden}"] if hidden else [], "masked_fields": [masked] if masked else []}
    each = [{"index_patterns": [i], "allowed_actions": a, **rules} for i, a in granted]
    for kind, body in {
        "roles": {"cluster_permissions": cluster, "index_permissions": each},
        "internalusers": {"password": password, "opendistro_security_roles": [name]},
    }.items():
        assert send(url, f"/_plugins/_security/api/{kind}/{name}", body, "PUT").code == 201


def add_to_elasticsearch(url, name, password, cluster, granted, only=None, hidden=None):
    rules = {"query": json.dumps(only)} if only else {}
    if hidden:
        rules["field_security"] = {"grant": ["*"], "except": [hidden]}
    each = [{"names": [index], "privileges": actions, **rules} for index, actions in granted]
    [node] = send(url, "/_nodes/settings", None, "GET", ADMIN).json["nodes"].values()
    config = Path(node["settings"]["path"]["home"], "config")
    add_user(config, name, password, {"cluster": cluster, "indices": each})

    def is_loaded():
        answer = send(url, "/_security/user/_privileges", None, "GET", signed_in(name, password))
        return answer.code == 200 and answer.json["indices"]

    eventually(is_loaded)


@pytest.fixture
def proxy_is(new_user, monkeypatch):
    def become(rows, **rules):
        name, password = new_user(rows, **rules)
        monkeypatch.setenv("EVENRANK_USER", name)
        monkeypatch.setenv("EVENRANK_PASSWORD", password)

    return become


@pytest.fixture
def caller(new_user):
    return lambda rows, **rules: signed_in(*new_user(rows, **rules))


def test_the_least_roles_give_the_page_that_an_admin_gets(
    proxy_is, caller, engine_url, indexed_jobs
):
    path = f"/{indexed_jobs}/_search"
    with proxy_for(engine_url, {indexed_jobs: PARITY}) as url:
        admins = send(url, path, BODY, headers=ADMIN)
    proxy_is({"check": indexed_jobs})
    with proxy_and_admin(engine_url, {indexed_jobs: PARITY}) as (url, admin):
        assert send(admin, "/ready", method="GET").json["problems"] == []
        for rows in ({"search": indexed_jobs, "by id": None}, {"search": indexed_jobs}):
            answer = send(url, path, BODY, headers=caller(rows))
            assert (answer.status, answer.hits) == ("fair", admins.hits)
        assert send(url, path, BODY, headers=caller({"search": "another"})).code == 403


def test_a_batch_gains_no_access(caller, engine_url, jobs):
    headers, batch = caller({"search": "another"}), ndjson({"index": jobs}, {"query": Q})
    with proxy_for(engine_url, {jobs: PARITY}) as url:
        answer = send(url, "/_msearch", batch, headers=headers)
    assert b'"hits"' not in answer.raw
    assert b"security_exception" in answer.raw


def test_the_proxys_role_reads_groups_and_writes_the_log(
    proxy_is, client, engine_url, jobs, new_index_name
):
    log = new_index_name()
    proxy_is({"check": jobs, "groups": None, "version": None, "log": log})
    settings = PARITY | {"groups_from": {"index": jobs}}
    for count in (1, 2):  # the index is new, and then it exists
        with proxy_for(engine_url, {jobs: settings}, log={"index": log}) as url:
            assert send(url, f"/{jobs}/_search", BODY, headers=ADMIN).status == "fair"
        client.indices.refresh(index=log)
        assert client.count(index=log)["count"] == count


def test_the_proxys_role_learns_of_a_default_pipeline(
    proxy_is, opensearch_only, engine_url, load, with_pipeline
):
    index = load(generated_jobs(40), MAPPING)
    rename = {"rename_field": {"field": "city", "target_field": "town"}}  # it fails with no source
    with_pipeline(index, {"response_processors": [rename]})
    proxy_is({"check": index})
    with proxy_for(engine_url, {index: PARITY}) as url:
        assert send(url, f"/{index}/_search", BODY).status == "fair"
    retriever = Retriever(engine_url, index, "gender", 10, QUERY, FEATURES)
    assert len(retriever.transform(pd.DataFrame({"query": ["python"]}))) == 10


def test_templates_are_reranked_for_a_role_that_may_render_them(
    caller, opensearch_only, engine_url, jobs
):
    path, template = f"/{jobs}/_search/template", {"source": {"query": Q}}
    may_search = {"search": jobs, "by id": None}
    with proxy_for(engine_url, {jobs: PARITY}) as url:
        allowed = send(url, path, template, headers=caller(may_search | {"templates": None}))
        headers = caller(may_search)
        other, direct = (send(to, path, template, headers=headers) for to in (url, engine_url))
    assert allowed.status == "fair"
    assert (other.status, other.code) == ("skipped; reason=template", direct.code)


@pytest.mark.parametrize("rule", ["term", "looked up"])
def test_document_rules_hold_and_every_allowed_hit_is_shown_once(
    rule, engine, caller, engine_url, load, indexed_jobs
):
    only, rows = NORTH, {"search": indexed_jobs, "by id": None}
    if rule == "looked up":  # OpenSearch then filters the request, and `_mget` loses its versions
        if not engine.is_opensearch:
            pytest.skip("Elasticsearch allows no look-up in a rule")
        cities = load([{"_id": "mine", "cities": ["north"]}])
        only = {"terms": {"city": {"index": cities, "id": "mine", "path": "cities"}}}
    path, headers = f"/{indexed_jobs}/_search", caller(rows, only=only)
    body = {"query": Q, "aggs": BY_CITY}
    direct = send(engine_url, path, {**body, "size": 240}, headers=headers)
    settings = PARITY | {"window": 30, "shares": {"group-f": 0.6}}  # so with top-ups
    with proxy_for(engine_url, {indexed_jobs: settings}) as url:
        pages = [
            send(url, path, {**BODY, **body, "from": start}, headers=headers)
            for start in range(0, len(direct.hits), 10)
        ]
    assert {hit["_source"]["city"] for hit in direct.hits} == {"north"}
    assert sorted(docno for page in pages for docno in page.ids) == sorted(direct.ids)
    assert ("reason" in pages[0].status, pages[0].ids == direct.ids[:10]) == (False, False)
    assert pages[0].json["aggregations"] == direct.json["aggregations"]


@pytest.mark.parametrize(
    "body",
    [{}, {"query": {"bool": {"filter": {"exists": {"field": "sku"}}}}, "sort": ["_score", "sku"]}],
)
def test_tied_hits_take_turns_for_each_role(body, caller, engine_url, jobs):
    path, narrow = f"/{jobs}/_search", caller({"search": jobs}, only=NORTH)

    def seen(headers):
        pages = ({**body, "size": 30, "ext": {"evenrank": {"draw": draw}}} for draw in range(10))
        hits = [hit for page in pages for hit in send(url, path, page, headers=headers).hits]
        return {hit["_id"]: hit["_source"]["city"] for hit in hits}

    with proxy_for(engine_url, {jobs: PARITY | {"window": 30}}) as url:
        by_narrow, by_wide = seen(narrow), seen(ADMIN)
    assert (len(by_narrow) > 90, set(by_narrow.values())) == (True, {"north"})
    assert set(by_wide.values()) == {"north", "south"}


def test_a_hidden_group_is_called_that(caller, engine_url, jobs):
    with proxy_for(engine_url, {jobs: PARITY}) as url:
        headers = caller({"search": jobs}, hidden="gender")
        answer = send(url, f"/{jobs}/_search", BODY, headers=headers)
    assert (answer.status, len(answer.hits)) == ("degraded; reason=group_hidden", 10)


@pytest.mark.parametrize("mask", MASKS)
def test_a_masked_group_is_called_that(mask, opensearch_only, caller, engine_url, jobs):
    path, headers = f"/{jobs}/_search", caller({"search": jobs}, masked=MASKS[mask])
    named = PARITY | {"protected": ["group-f"]}
    with proxy_for(engine_url, {jobs: named}, server={"on_error": "fail"}) as url:
        answer = send(url, path, BODY, headers=headers)
    assert (answer.code, answer.status) == (503, "degraded; reason=group_masked")
    with proxy_for(engine_url, {jobs: PARITY}) as url:  # hashes still tell the groups apart
        status = send(url, path, BODY, headers=headers).status
    assert status == ("degraded; reason=group_masked" if mask == "pattern" else "fair")


@pytest.mark.parametrize("mask", MASKS)
def test_a_group_that_is_masked_for_the_proxy_is_refused(
    mask, opensearch_only, proxy_is, engine_url, jobs
):
    proxy_is({"check": jobs}, masked=MASKS[mask])
    starting = proxy_for(engine_url, {jobs: PARITY | {"protected": ["group-f"]}})
    with pytest.raises(EvenrankError, match="masked"), starting:
        pass


def test_a_group_that_is_new_since_the_start_is_no_mask(new_user, engine_url, client, load):
    index = load(generated_jobs(20), MAPPING)
    with proxy_for(engine_url, {index: PARITY}) as url:
        client.index(index=index, body={"title": "nurse", "gender": "group-x"}, refresh=True)
        answer = send(
            url, f"/{index}/_search", {"query": {"match": {"title": "nurse"}}}, headers=ADMIN
        )
    assert answer.status == "single_group"
