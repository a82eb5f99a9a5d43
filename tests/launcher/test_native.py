import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from indexer.connection import connect
from indexer.errors import EvenrankError
from reranker.launcher import native, places, temporary_engine

NEVER_READY = "while :; do sleep 0.1; done"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def engines_under(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if any(f"path.conf={folder}" in word for word in process.cmdline()):
                found.append(process)
    return found


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def install_faulty_java(home, script):
    prefix = home / "opensearch-3.5.0"
    java = prefix / "lib/jvm/bin/java"
    java.parent.mkdir(parents=True)
    java.write_text(f"#!/bin/sh\n{script}\n")
    (prefix / "installed").touch()
    for path in (prefix, *prefix.rglob("*")):
        path.chmod(0o755)


@pytest.fixture
def real_engine(home, evenrank, monkeypatch):
    """The user's download, with data of this test's own."""
    monkeypatch.delenv("EVENRANK_ENGINE_HOME")
    monkeypatch.setattr(places, "data_folder", lambda: home)
    yield
    evenrank("cluster", "down")


def test_a_cluster_comes_up_on_loopback_and_goes_down_keeping_its_data(home, real_engine, evenrank):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    assert url in evenrank("cluster", "up", "--port", port).out
    connect(url).index(index="kept", body={"title": "still here"})

    (engine,) = engines_under(home)
    listening = [each.laddr.ip for each in engine.net_connections() if each.status == "LISTEN"]
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    assert engine.uids().real != 0
    for again in (evenrank("cluster", "status"), evenrank("cluster", "up")):
        assert (again.code, url in again.out) == (0, True)
    assert "already running" in evenrank("cluster", "up", "--port", free_port()).err

    assert evenrank("cluster", "down").code == 0
    assert not engine.is_running()
    assert evenrank("cluster", "status").code == 1
    assert list(home.glob("cluster/data-3.5.0/nodes/0/indices/*/0/index/segments_*"))


def test_a_taken_port_is_explained_before_any_download(home, evenrank):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = evenrank("cluster", "up", "--port", server.getsockname()[1])
    assert result.code == 1
    assert f"(process {os.getpid()})" in result.err and "--port" in result.err
    assert not list(home.glob("opensearch-*"))


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [(["--port", "70000"], "1024 to 65535"), (["--version", "7"], "3.5.0 or 2.19.1")],
)
def test_bad_options_name_what_is_allowed(home, evenrank, arguments, advice):
    assert advice in evenrank("cluster", "up", *arguments).err


def test_a_stale_record_never_kills_a_stranger(home, evenrank):
    (home / "cluster").mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        record = {"pid": stranger.pid, "version": "3.5.0"}
        (home / "cluster/process.json").write_text(json.dumps(record))
        assert evenrank("cluster", "status").code == 1
        assert "not running" in evenrank("cluster", "down").out
        assert stranger.poll() is None


def test_an_engine_that_dies_shows_its_log_and_leaves_nothing(home):
    install_faulty_java(home, "echo Could not reserve enough space; exit 1")
    with pytest.raises(EvenrankError, match="Could not reserve"), temporary_engine():
        pass
    assert not list(home.glob("evenrank-temporary-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_up_leaves_no_process(home, number):
    install_faulty_java(home, NEVER_READY)
    command = [sys.executable, "-m", "reranker.cli", "cluster", "up", "--port", str(free_port())]
    # A suite run in the background would hand down an ignored SIGINT.
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as owner:
        assert eventually((home / "cluster/process.json").exists)
        owner.send_signal(number)
    assert owner.returncode == 128 + number
    assert eventually(lambda: not engines_under(home))


def test_a_temporary_engine_does_not_outlive_a_killed_owner(home):
    install_faulty_java(home, NEVER_READY)
    program = "from reranker.launcher import temporary_engine\nwith temporary_engine(): pass"
    with subprocess.Popen([sys.executable, "-c", program]) as owner:
        assert eventually(lambda: list(home.glob("evenrank-temporary-*/process.json")))
        owner.kill()
    assert eventually(lambda: not list(home.glob("evenrank-temporary-*")))
    assert eventually(lambda: not engines_under(home))


def test_an_interrupted_install_is_redone_once_by_rival_installers(home, monkeypatch):
    attempts = []

    def flaky_download(version, prefix):
        attempts.append(version)
        prefix.mkdir()
        (prefix / f"attempt-{len(attempts)}").touch()
        if len(attempts) == 1:
            raise KeyboardInterrupt
        time.sleep(0.1)

    monkeypatch.setattr(native, "_download", flaky_download)
    node = native.NativeNode(home / "node", home)
    with pytest.raises(KeyboardInterrupt):
        node.install("3.5.0")
    with ThreadPoolExecutor() as rivals:
        list(rivals.map(node.install, ["3.5.0"] * 3))
    assert {path.name for path in home.glob("opensearch-3.5.0/*")} == {"attempt-2", "installed"}


def test_a_failed_download_is_explained(home, evenrank, monkeypatch):
    for name in ("HTTPS_PROXY", "https_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    result = evenrank("cluster", "up", "--port", free_port())
    assert (result.code, "Cannot download OpenSearch 3.5.0" in result.err) == (1, True)
    assert not (home / "opensearch-3.5.0/installed").exists()


def test_a_home_that_others_can_change_is_refused(home, evenrank):
    home.chmod(0o777)
    assert "another user can change it" in evenrank("cluster", "up").err


@pytest.mark.skipif(os.geteuid() != 0, reason="only root runs the engine as another user")
def test_root_is_told_when_the_engine_could_not_reach_its_home(home, evenrank):
    home.chmod(0o700)
    assert f"cannot enter {home}" in evenrank("cluster", "up").err
