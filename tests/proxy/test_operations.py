"""`evenrank serve` as a process: workers, reloads, metrics, shutdown, and an engine that dies."""

import http.client
import json
import math
import shutil
import signal
import subprocess
import sys
import threading
import time
from base64 import b64encode
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
from opensearchpy import helpers

from indexer.connection import connect
from indexer.errors import EvenrankError
from reranker.config import parse_settings
from reranker.launcher import TemporaryEngine
from reranker.proxy.process.server import prepare
from tests.proxy.conftest import MAPPING, generated_jobs
from tests.proxy.shapes import Q
from tests.proxy.support import ndjson, proxy_for, send
from tests.proxy.trouble import eventually, frozen_node, total

BODY = {"query": Q, "ext": {"evenrank": {"draw": 1}}}
SETTINGS = """
[cluster]
url = "{url}"
[server]
port = 0
workers = 2
deadline = 20
[indices.{index}]
group = "gender"
model = "model.json"
[indices.{index}.features]
secret_title = {{ match = {{ title = "{{{{query}}}}" }} }}
secret_summary = {{ match = {{ summary = "{{{{query}}}}" }} }}
secret_votes = {{ field = "votes", transform = "log1p" }}
"""


@contextmanager
def serve(folder, url, index, model_file, settings=SETTINGS):
    shutil.copy(model_file, folder / "model.json")
    (folder / "evenrank.toml").write_text(settings.format(url=url, index=index))
    log = folder / "log"

    def events():
        return [
            json.loads(line) for line in log.read_text().split("\n")[:-1] if line.startswith("{")
        ]

    command = [sys.executable, "-m", "reranker.cli", "serve"]
    with log.open("w") as errors, subprocess.Popen(command, cwd=folder, stderr=errors) as process:
        try:
            eventually(lambda: "Serving." in log.read_text() or process.poll())
            assert process.poll() is None, log.read_text()
            started = eventually(lambda: [event for event in events() if "url" in event])[0]
            workers = psutil.Process(process.pid).children
            yield SimpleNamespace(**started, process=process, events=events, workers=workers)
        finally:
            process.terminate()


@contextmanager
def searching(url, index):
    """Search from two threads while the block runs, keeping each answer or broken connection."""
    answers, stop = [], threading.Event()

    def search():
        for _ in range(20_000):
            if stop.wait(0.01):
                break
            try:
                answers.append(send(url, f"/{index}/_search", BODY))
            except (ConnectionError, http.client.IncompleteRead):
                answers.append(None)

    threads = [threading.Thread(target=search) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield answers
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def more(answers, count=10):
    enough = len(answers) + count
    eventually(lambda: len(answers) >= enough)


def test_reloads_metrics_and_shutdown(tmp_path, shim, dead_url, jobs, model_file):
    settings = tmp_path / "evenrank.toml"
    with serve(tmp_path, shim.url, jobs, model_file) as proxy:
        assert send(proxy.admin, "/ready", method="GET").json["ready"]
        assert b"evenrank_" not in send(proxy.url, "/metrics", method="GET").raw
        with searching(proxy.url, jobs) as answers:
            more(answers)
            settings.write_text(settings.read_text().replace('group = "gender"', 'group = "gendr"'))
            assert "Did you mean 'gender'" in send(proxy.admin, "/reload").json["problem"]
            settings.write_text(settings.read_text().replace('"gendr"', '"gender"'))
            settings.write_text(settings.read_text().replace(shim.url, dead_url))
            assert "no answer" in send(proxy.admin, "/reload").json["problem"]
            settings.write_text(settings.read_text().replace(dead_url, shim.url))
            proxy.process.send_signal(signal.SIGHUP)
            eventually(lambda: total(proxy.admin, "reloads_total", result="done") == 2)
            more(answers)
        assert {(answer.status, *answer.ids) for answer in answers} == {("fair", *answers[0].ids)}
        eventually(lambda: total(proxy.admin, "searches_total", status="fair") == len(answers))
        assert total(proxy.admin, "stage_seconds_count", stage="rank") == len(answers)
        assert total(proxy.admin, "cost_of_fairness_sum") > 0
        exposure = total(proxy.admin, "exposure_total", group="group-f")
        shown = [hit["_source"]["gender"] == "group-f" for hit in answers[0].hits]
        each = sum(1 / math.log2(rank + 2) for rank, is_hers in enumerate(shown) if is_hers)
        assert exposure == pytest.approx(each * len(answers))

        def reload_in_mid_request():
            yield b" "
            settings.write_text(settings.read_text().replace('model = "model.json"', ""))
            assert send(proxy.admin, "/reload").json == {"reloaded": True}
            eventually(lambda: total(proxy.admin, "reloads_total", result="done") == 5)
            yield json.dumps(BODY).encode()

        straddling = send(proxy.url, f"/{jobs}/_search", reload_in_mid_request())
        assert (straddling.status, straddling.ids) == ("fair", answers[0].ids)
        workers = proxy.workers()
        shim.before = lambda request: (
            request.is_window and (proxy.process.terminate() or time.sleep(0.3))
        )
        last = send(proxy.url, f"/{jobs}/_search", BODY)
        assert (last.status, "model" in last.json["ext"]["evenrank"]) == ("fair", False)
        assert proxy.process.wait(30) == 0
        assert not any(worker.is_running() for worker in workers)


def test_service_recovers_from_a_corrupt_model_and_killed_processes(tmp_path, model_file):
    with TemporaryEngine(quick=True) as engine:
        client = connect(engine.url)
        client.indices.create(index="jobs", body={"mappings": MAPPING})
        helpers.bulk(client, generated_jobs(), index="jobs", refresh=True)
        client.indices.flush(index="jobs")
        engines_own = send(engine.url, "/jobs/_search", {"query": Q}).ids
        with serve(tmp_path, engine.url, "jobs", model_file) as proxy:
            with searching(proxy.url, "jobs") as answers:
                more(answers)
                (tmp_path / "model.json").write_text('{"format": 1, "fea')
                proxy.process.send_signal(signal.SIGHUP)
                eventually(lambda: any("Kept the old" in e["message"] for e in proxy.events()))
                for worker in proxy.workers():
                    worker.kill()
                more(answers)
                engine.kill()
                eventually(lambda: answers[-1] and answers[-1].code == 503)
                engine.restart()
                eventually(lambda: answers[-1] and answers[-1].status == "fair")
            workers = proxy.workers()
            assert len(workers) == 2
            proxy.process.kill()
            eventually(lambda: all(not w.is_running() or w.status() == "zombie" for w in workers))
    assert answers.count(None) <= 4  # those that the killed workers held
    for answer in filter(None, answers):
        if answer.code == 200:
            assert answer.ids == (answers[0].ids if answer.status == "fair" else engines_own)
        else:
            assert answer.json["status"] == answer.code


TENANTS = """
[cluster]
url = {url}
[server]
port = 0
deadline = 20
[indices.{index}-a]
group = "gender"
model = "model.json"
except_aliases = ["*-b"]
features.secret_title = {{ match = {{ title = "{{{{query}}}}" }} }}
features.secret_summary = {{ match = {{ summary = "{{{{query}}}}" }} }}
features.secret_votes = {{ field = "votes", transform = "log1p" }}
[indices.{index}-b]
group = "gender"
except_aliases = ["*-a"]
"""


def test_one_tenants_trouble_a_frozen_node_and_no_tmpdir_stop_nobody_else(
    tmp_path, monkeypatch, client, load, shim, model_file
):
    index, scratch = load(generated_jobs(40), MAPPING), tmp_path / "scratch"
    first, second = f"{index}-a", f"{index}-b"
    for alias in (first, second):
        client.indices.put_alias(index=index, name=alias)
    scratch.mkdir()
    for name, value in {
        "TMPDIR": scratch,
        "EVENRANK_USER": "u",
        "EVENRANK_PASSWORD": "a€b",
    }.items():
        monkeypatch.setenv(name, str(value))
    settings = tmp_path / "evenrank.toml"

    def change(old, new):
        settings.write_text(settings.read_text().replace(old, new))
        return send(proxy.admin, "/reload")

    def status(target):
        return send(proxy.url, f"/{target}/_search", {"query": Q}).status

    with (
        frozen_node() as frozen,
        serve(tmp_path, json.dumps([frozen, shim.url]), index, model_file, TENANTS) as proxy,
    ):
        assert proxy.reranked == {first: [first], second: [second]}
        assert (
            shim.seen[0].headers["authorization"] == f"Basic {b64encode('u:a€b'.encode()).decode()}"
        )
        assert status(first) == status(second) == "fair"

        # Nothing is kept in TMPDIR, so a worker can be replaced whatever its state.
        eventually(lambda: total(proxy.admin, "searches_total") == 2)
        scratch.rmdir()
        [worker] = proxy.workers()
        worker.kill()
        eventually(lambda: proxy.workers() not in ([], [worker]))
        assert status(first) == "fair"
        eventually(lambda: total(proxy.admin, "searches_total") == 3)

        (tmp_path / "model.json").write_text("{")
        partly = change('except_aliases = ["*-a"]', 'except_aliases = ["*-a"]\nshadow = true')
        assert (partly.code, partly.json["problem"].startswith(f"[indices.{first}]")) == (400, True)
        assert (status(first), status(second)) == ("fair", "skipped; reason=shadow")

        shutil.copy(model_file, tmp_path / "model.json")
        client.indices.delete_alias(index=index, name=first)
        assert change("shadow = true", "").json == {"reloaded": True}
        assert status(second) == "fair"
        ready = send(proxy.admin, "/ready", method="GET")
        assert (ready.code, ready.json["indices"]) == (200, {first: False, second: True})
        assert send(proxy.admin, f"/ready?index={first}", method="GET").code == 503
        assert total(proxy.admin, "index_ready") == total(proxy.admin, "index_ready", index=second)


def test_check_lists_every_name_that_will_be_reranked(evenrank, tmp_path, engine_url, client, load):
    index = load(generated_jobs(40), MAPPING)
    for alias in ("shop", "export"):
        client.indices.put_alias(index=index, name=f"{index}-{alias}")
    indices = {index: {"group": "gender", "except_aliases": [f"{index}-export"]}}
    (tmp_path / "evenrank.toml").write_text(
        f'cluster.url = "{engine_url}"\n'
        f'indices.{index} = {{ group = "gender", except_aliases = ["{index}-export"] }}\n'
    )
    checked = evenrank("serve", "--check")
    assert checked.code == 0
    assert f"reranks searches on: {index}, {index}-shop\n" in checked.out
    indices[f"{index}-deleted"] = {"group": "gender"}
    with proxy_for(engine_url, indices) as url:
        assert send(url, f"/{index}-shop/_search", BODY).status == "fair"
        for path, body in (("_search", {}), ("_msearch", ndjson({}, {}))):
            left_out = send(url, f"/{index}-export/{path}", body)
            assert left_out.status == "skipped; reason=not_configured"
    with pytest.raises(EvenrankError, match="deleted"):
        prepare(
            parse_settings(
                {"cluster": {"url": engine_url}, "indices": {f"{index}-deleted": {"group": "g"}}}
            )
        )
