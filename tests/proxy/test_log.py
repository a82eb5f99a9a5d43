"""The impression log, UBI, and shadow mode."""

import errno
import json
import os
import stat
import threading

import jsonschema
import numpy as np
import pytest

from reranker.fairness import make_policy
from reranker.impressions import read_impressions
from reranker.proxy.telemetry import impression_log
from reranker.proxy.telemetry.impression_log import ImpressionLog
from reranker.proxy.telemetry.metrics import Metrics
from reranker.proxy.telemetry.sinks import FileSink
from tests.proxy.shapes import Q
from tests.proxy.support import ndjson, proxy_for, send

UBI = {
    "query_id": "q-1",
    "user_query": "python data",
    "client_id": "c",
    "query_attributes": {"x": 0.5},
}


@pytest.fixture(scope="module")
def logged(engine_url, jobs, modelled, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "log"
    bodies = [
        {"query": Q, "ext": {"ubi": UBI}},
        {"query": Q, "from": 35},
        {"query": Q, "from": 50},
        {"query": Q, "sort": ["sku"], "ext": {"ubi": {}}},
        {"query": Q, "ext": {"ubi": {"object_id_field": "sku"}}},
    ]
    with proxy_for(engine_url, {jobs: modelled}, log={"path": str(folder)}) as url:
        secret = {"Authorization": "Basic c2VjcmV0", "X-Evenrank-Key": "private-key"}
        responses = [send(url, f"/{jobs}/_search", body, headers=secret).json for body in bodies]
        responses += send(url, f"/{jobs}/_msearch", ndjson({}, bodies[1], {}, bodies[3])).json[
            "responses"
        ]
    return folder, responses, list(read_impressions(folder))


def test_each_record_says_what_was_shown_and_where(logged):
    _, responses, records = logged
    assert [r.query_id for r in records] == [r["ext"]["ubi"]["query_id"] for r in responses]
    assert records[0].query_id == "q-1"
    assert [r.evenrank.offset for r in records] == [0, 35, 50, 0, 0, 35, 0]
    for response, record in zip(responses, records, strict=True):
        hits = response["hits"]["hits"]
        ids = [hit["_source"]["sku"] if record.object_id_field else hit["_id"] for hit in hits]
        assert record.query_response_hit_ids == ids
    assert (records[3].evenrank.status, records[3].evenrank.reason) == ("skipped", "sort")


def test_a_logged_ranking_replays_exactly(logged):
    for record in (record for record in logged[2] if record.evenrank.window):
        served, window = record.evenrank, record.evenrank.window
        plan = make_policy(**served.policy).solve(window.utilities, window.groups)
        order, probability = plan.draw(int(served.draw, 16))
        assert (order.tolist(), probability) == (served.ranking, served.probability)
        np.testing.assert_allclose(plan.exposure, window.exposure)
        in_window = [window.ids[at] for at in order[served.offset :][:10]]
        assert record.query_response_hit_ids[: len(in_window)] == in_window


def test_files_are_private_and_hold_no_credentials(logged):
    [path] = logged[0].iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert not any(secret in path.read_text() for secret in ("c2VjcmV0", "private-key"))


def test_records_are_valid_ubi(logged, public_data):
    schema = json.loads((public_data / "ubi-schema" / "query.request.schema.json").read_text())
    [path] = logged[0].iterdir()
    for line in path.read_text().splitlines():
        jsonschema.validate(json.loads(line), schema)


def test_ubi_is_answered_with_no_plugin_and_no_log(proxy, jobs):
    for extra in ({}, {"size": 0}):
        answer = send(proxy, f"/{jobs}/_search", {"query": Q, "ext": {"ubi": UBI}, **extra})
        assert answer.json["ext"]["ubi"] == {"query_id": "q-1"}
    assert "ubi" not in send(proxy, f"/{jobs}/_search", {"query": Q}).json["ext"]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b'{"ext": {"ubi": {"query_id": "\\ud83d", "user_query": "\\ud83d"}}}', 200),
        (b'{"query": {"match": {"title": "python \\ud83d"}}}', 200),
        (b'{"ext": {"ubi": {"query_attributes": {"x": 1e999}}}}', 400),
        (b'{"ext": {"ubi": {"query_attributes": {"x": NaN}}}}', 400),
    ],
)
def test_no_search_spoils_the_log(body, code, engine_url, jobs, tmp_path):
    with proxy_for(engine_url, {jobs: {"group": "gender"}}, log={"path": str(tmp_path)}) as url:
        assert send(url, f"/{jobs}/_search", body).code == code
        send(url, f"/{jobs}/_search", {"query": Q})
    assert len(list(read_impressions(tmp_path))) == 1 + (code == 200)


def test_a_document_too_deep_to_parse_is_still_served(engine_url, load, tmp_path):
    index = load([{"g": "a"}], {"properties": {"a": {"type": "object", "enabled": False}}})
    deep = b'{"a":' * 990 + b"1" + b"}" * 990
    assert send(engine_url, f"/{index}/_doc?refresh", deep).code == 201
    with proxy_for(engine_url, {index: {"group": "g"}}, log={"path": str(tmp_path)}) as url:
        for answer in (
            send(url, f"/{index}/_search"),
            send(url, f"/{index}/_msearch", ndjson({}, {})),
        ):
            assert (answer.code, deep in answer.raw) == (200, True)


def test_the_log_can_be_an_index(engine_url, client, jobs, modelled, new_index_name):
    log = new_index_name()
    with proxy_for(engine_url, {jobs: modelled}, log={"index": log}) as url:
        ids = send(url, f"/{jobs}/_search", {"query": Q, "ext": {"ubi": UBI}}).ids
    client.indices.refresh(index=log)
    [hit] = client.search(index=log, body={"query": {"term": {"query_id": "q-1"}}})["hits"]["hits"]
    assert hit["_source"]["query_response_hit_ids"] == ids
    assert "secret" not in json.dumps(client.indices.get_mapping(index=log))


def test_shadow_mode_logs_the_fair_order_and_returns_the_engines(engine_url, jobs, tmp_path):
    indices = {jobs: {"group": "gender", "shadow": True}}
    with proxy_for(engine_url, indices, log={"path": str(tmp_path)}) as url:
        answer = send(url, f"/{jobs}/_search", {"query": Q})
    assert answer.status == "skipped; reason=shadow"
    assert answer.hits == send(engine_url, f"/{jobs}/_search", {"query": Q}).hits
    [record] = read_impressions(tmp_path)
    assert (record.evenrank.shadow, record.evenrank.status) == (True, "fair")
    assert record.query_response_hit_ids == answer.ids == record.evenrank.window.ids[:10]
    assert record.evenrank.ranking[:10] != list(range(10))


def test_files_rotate_and_a_full_disk_spoils_no_record(tmp_path, monkeypatch):
    sink, write = FileSink(tmp_path, max_bytes=12), os.write

    def fill_up(file, data):
        write(file, data[:3])
        raise OSError(errno.ENOSPC, "No space left on device")

    sink.write([b'{"n":1}'])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "write", fill_up)
        sink.write([b'{"n":2}'])
    sink.write([b'{"n":3}'])
    sink.write([b'{"n":4}'])
    sink.close()
    assert {path.read_text() for path in tmp_path.iterdir()} == {'{"n":1}\n{"n":3}\n', '{"n":4}\n'}


def test_a_stuck_destination_drops_and_counts(logged, monkeypatch):
    class Stuck:
        release, stored = threading.Event(), 0

        def write(self, records):
            self.release.wait(10)
            self.stored += len(records)
            return len(records)

        def close(self):
            pass

    monkeypatch.setattr(impression_log, "MAX_WAITING_BYTES", 50_000)
    sink, metrics = Stuck(), Metrics()
    log = ImpressionLog(sink, metrics)
    for _ in range(100):
        log.add(logged[2][0])
    sink.release.set()
    log.close()
    assert 0 < sink.stored < 100
    assert (
        f'impressions_total{{result="dropped"}} {100 - sink.stored}.0' in metrics.render().decode()
    )


def test_an_export_is_relayed_and_not_logged(engine_url, jobs, tmp_path):
    with proxy_for(engine_url, {jobs: {"group": "gender"}}, log={"path": str(tmp_path)}) as url:
        answer = send(url, f"/{jobs}/_search?scroll=1s&size=1000")
    assert (answer.status, len(answer.hits)) == ("skipped; reason=scroll", 240)
    assert "ext" not in answer.json
    assert not any(tmp_path.iterdir())
