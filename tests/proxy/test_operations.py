"""`evenrank serve` as a process: workers, reloads, metrics, shutdown, and an engine that dies."""

import http.client
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
from opensearchpy import helpers
from prometheus_client.parser import text_string_to_metric_families

from indexer.connection import connect
from reranker.launcher import TemporaryEngine
from tests.proxy.conftest import MAPPING, generated_jobs
from tests.proxy.shapes import Q
from tests.proxy.support import send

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


def eventually(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end
        time.sleep(0.05)
    return result


@contextmanager
def serve(folder, url, index, model_file):
    shutil.copy(model_file, folder / "model.json")
    (folder / "evenrank.toml").write_text(SETTINGS.format(url=url, index=index))
    log = folder / "log"

    def events():
        return [
            json.loads(line) for line in log.read_text().split("\n")[:-1] if line.startswith("{")
        ]

    command = [sys.executable, "-m", "reranker.cli", "serve"]
    with log.open("w") as errors, subprocess.Popen(command, cwd=folder, stderr=errors) as process:
        try:
            started = eventually(lambda: events() or process.poll())[0]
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


def total(admin, name, **labels):
    families = text_string_to_metric_families(send(admin, "/metrics", method="GET").raw.decode())
    samples = (sample for family in families for sample in family.samples)
    return sum(
        s.value
        for s in samples
        if s.name == f"evenrank_{name}" and labels.items() <= s.labels.items()
    )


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
        rates = [
            total(proxy.admin, "exposure_total", group=g)
            / total(proxy.admin, "window_documents_total", group=g)
            for g in ("group-f", "group-m")
        ]
        assert rates[0] == pytest.approx(rates[1])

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
