"""Indexing through stand-ins for managed services, which refuse some calls and settings."""

import json

import pytest

from indexer import index_documents
from indexer.connection import connect
from indexer.errors import EvenrankError
from indexer.loading import aliases
from tests.proxy.support import send, shim_for

PEOPLE = [{"id": 1, "gender": "f"}, {"id": 2, "gender": "m"}]


def refusal(code, reason):
    error = {"type": "illegal_argument_exception", "reason": reason}
    return code, json.dumps({"error": error, "status": code}).encode()


def aws_serverless(request, engine_url):
    if request.path == "/" or "/_refresh" in request.path:
        return 404, b""
    if b"refresh_interval" in request.body or b"replicas" in request.body:
        return refusal(400, "unknown setting")
    return None


def elastic_serverless(request, engine_url):
    if b"auto_expand_replicas" in request.body or b"number_of_replicas" in request.body:
        return refusal(400, "Settings are not available when running in serverless mode")
    if request.method == "GET":
        answer = send(engine_url, request.path, method="GET")
        return answer.code, answer.raw.replace(b'"uuid"', b'"left_out"')
    return None


def multi_az_with_standby(request, engine_url):
    if b"auto_expand_replicas" in request.body:
        return refusal(400, "expected max cap on auto expand to be a multiple of [3]")
    return None


def no_monitor_privilege(request, engine_url):
    return refusal(403, "unauthorized") if request.path == "/" else None


@pytest.fixture
def shim(engine_url, monkeypatch):
    monkeypatch.setattr(aliases, "POLL_SECONDS", 0.05)
    with shim_for(engine_url) as shim:
        yield shim


@pytest.mark.parametrize(
    "service", [aws_serverless, elastic_serverless, multi_az_with_standby, no_monitor_privilege]
)
def test_building_replacing_and_appending_work(index, client, shim, engine_url, service):
    shim.before = lambda request: service(request, engine_url)
    managed, options = connect(shim.url), {"index": index.name, "group": "gender"}
    index_documents(managed, [{"id": 0, "gender": "f"}], **options)
    index_documents(managed, PEOPLE, **options)
    assert sorted(index.find()) == ["1", "2"]  # searchable as soon as the name has moved

    index_documents(managed, [{"id": 3, "gender": "f"}], **options, append=True)
    client.indices.refresh(index=index.name)
    assert sorted(index.find()) == ["1", "2", "3"]
    [built] = client.indices.get(index=f"{index.name}*").values()
    assert "refresh_interval" not in built["settings"]["index"]


def test_the_old_index_serves_on_if_the_new_one_never_fills(index, shim, monkeypatch):
    def never_refreshes(request):
        return (404, b"") if "/_refresh" in request.path else None

    index.load("id,gender\n9,f\n")
    monkeypatch.setattr(aliases, "SEARCHABLE_SECONDS", 0)
    shim.before = never_refreshes
    frozen = {"settings": {"refresh_interval": -1}}
    with pytest.raises(EvenrankError, match="fewer than the 2 documents"):
        index_documents(connect(shim.url), PEOPLE, index=index.name, group="gender", mapping=frozen)
    assert (list(index.find()), len(index.concrete())) == (["9"], 1)


def test_a_users_own_setting_is_never_dropped(index, shim, engine_url):
    shim.before = lambda request: elastic_serverless(request, engine_url)
    own = {"settings": {"number_of_replicas": 2}}
    with pytest.raises(EvenrankError, match="serverless mode"):
        index_documents(connect(shim.url), PEOPLE, index=index.name, group="gender", mapping=own)


def test_a_collection_that_refuses_ids_is_named(index, shim):
    error = {"reason": "Document ID is not supported in create/index operation request"}
    answer = {"errors": True, "items": [{"index": {"status": 400, "error": error}}] * 2}
    shim.before = lambda request: "/_bulk" in request.path and (200, json.dumps(answer).encode())
    with pytest.raises(EvenrankError, match="collection of the type Search"):
        index_documents(connect(shim.url), PEOPLE, index=index.name, group="gender")
    assert not index.concrete()
