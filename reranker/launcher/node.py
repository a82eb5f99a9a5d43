"""What every way of running an engine shares: versions, settings and waiting."""

import http.client
import logging
import os
import time
from dataclasses import dataclass
from typing import Protocol

from indexer.errors import EvenrankError

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
HEAP = ("-Xms1g", "-Xmx1g")
START_SECONDS = 180
STOP_SECONDS = 30
DEFAULT_VERSION = "3.5.0"
# OpenSearch 2 needs the Security Manager, which Java 24 removed.
JAVA_FOR_VERSION = {DEFAULT_VERSION: 25, "2.19.1": 21}
SETTINGS = {
    "cluster.name": "evenrank",
    "discovery.type": "single-node",
    # Otherwise a developer's nearly full disk turns every index read-only.
    "cluster.routing.allocation.disk.threshold_enabled": "false",
}


@dataclass(frozen=True)
class Running:
    version: str
    port: int | None  # None until the engine listens
    where: str


class Node(Protocol):
    """One named engine with its data. Its state lies outside this process."""

    def install(self, version: str) -> None:
        """Download the engine, unless it is here already."""

    def start(self, version: str, port: int, *, quick: bool) -> None:
        """Launch it without waiting. Port 0 means any free port."""

    def running(self) -> Running | None: ...

    def log(self) -> str: ...

    def stop(self, *, kill: bool = False) -> None:
        """Return once its process has ended. The data stays."""

    def remove(self) -> None:
        """Kill it and delete its data."""


def url_of(port: int) -> str:
    return f"http://{HOST}:{port}"


def chosen_version(version: str | None) -> str:
    version = version or os.environ.get("EVENRANK_ENGINE_VERSION") or DEFAULT_VERSION
    if version not in JAVA_FOR_VERSION:
        raise EvenrankError(
            f"Cannot start OpenSearch {version}: set --version or EVENRANK_ENGINE_VERSION "
            f"to {' or '.join(JAVA_FOR_VERSION)}."
        )
    return version


def launch(node: Node, version: str, port: int, *, quick: bool) -> int:
    """Start the node and return its port once it is ready. A failure leaves nothing running."""
    node.install(version)
    logger.info("Starting OpenSearch %s", version)
    try:
        node.start(version, port, quick=quick)
        return wait_until_ready(node)
    except BaseException:
        node.stop(kill=True)
        raise


def wait_until_ready(node: Node) -> int:
    deadline = time.monotonic() + START_SECONDS
    while running := node.running():
        if running.port and is_ready(running.port):
            return running.port
        if time.monotonic() > deadline:
            raise EvenrankError(f"OpenSearch was not ready after {START_SECONDS} s.{_cause(node)}")
        time.sleep(0.05)
    raise EvenrankError(f"OpenSearch stopped while starting.{_cause(node)}")


def is_ready(port: int) -> bool:
    """Whether every index can be searched."""
    # Not the shared client: the user's credentials are meant for their own cluster.
    connection = http.client.HTTPConnection(HOST, port, timeout=5)
    try:
        connection.request("GET", "/_cluster/health?wait_for_status=yellow&timeout=1s")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _cause(node: Node) -> str:
    lines = [line for line in node.log().splitlines() if line and not line[0].isspace()]
    return " The end of its log:" + "".join(f"\n  {line[:300]}" for line in lines[-8:])
