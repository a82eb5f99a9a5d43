"""The one lasting engine of this user, which `evenrank cluster` controls."""

import errno
import os
import socket
from contextlib import AbstractContextManager, suppress

import psutil

from indexer.errors import EvenrankError
from reranker.launcher import places
from reranker.launcher.native import NativeNode
from reranker.launcher.node import HOST, Node, Running, chosen_version, launch, wait_until_ready

DEFAULT_PORT = 9200


def up(port: int | None = None, version: str | None = None) -> int:
    """Return the engine's port once it is ready, starting it if need be."""
    new_version = chosen_version(version)
    with _turn():
        node = _node()
        if running := node.running():
            current = wait_until_ready(node)
            if port not in (None, current) or version not in (None, running.version):
                raise EvenrankError(
                    f"OpenSearch {running.version} is already running on port {current}. "
                    "Stop it first with `evenrank cluster down`."
                )
            return current
        port = DEFAULT_PORT if port is None else port
        _require_free(port)
        return launch(node, new_version, port, quick=False)


def status() -> Running | None:
    return _node().running()


def down() -> Running | None:
    """Stop the engine and keep its data. Return what was running."""
    with _turn():
        node = _node()
        running = node.running()
        node.stop()
        return running


def _node() -> Node:
    native = NativeNode(places.data_folder() / "cluster", places.cache_folder())
    if native.running():
        return native
    container = places.docker_node(f"evenrank-cluster-{os.geteuid()}")
    if container is None:
        return native
    if container.running() or os.environ.get("EVENRANK_ENGINE"):
        return container
    # A user's indices must not seem lost because Docker happens to be running today.
    return native if any(native.folder.glob("data-*")) else container


def _turn() -> AbstractContextManager[None]:
    lock = places.claim(places.data_folder()) / "cluster.lock"
    return places.locked(lock, "starting or stopping the engine")


def _require_free(port: int) -> None:
    if not 1024 <= port <= 65535:
        raise EvenrankError(f"Cannot use port {port}: choose one from 1024 to 65535.")
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise EvenrankError(
            f"Port {port} is already in use by {_holder(port)}. If that is your cluster, you "
            "need no other. Otherwise stop it, or choose another port with --port."
        ) from error


def _holder(port: int) -> str:
    with suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            listens = connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
            if listens and connection.pid:
                return f"{psutil.Process(connection.pid).name()} (process {connection.pid})"
    return "another program"
