"""An engine in a Docker container, from the official image."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from docker.client import DockerClient
from docker.errors import DockerException, ImageNotFound, NotFound
from tqdm import tqdm

from indexer.errors import EvenrankError
from reranker.launcher.node import HEAP, HOST, JAVA_FOR_VERSION, SETTINGS, STOP_SECONDS, Running

logger = logging.getLogger(__name__)

IMAGE = "opensearchproject/opensearch"
_PORT = "9200/tcp"
_LABEL = "evenrank.engine-version"


def docker_client() -> Any:
    """A client for the user's Docker engine, if that answers and runs on this machine."""
    with _explained():
        client = DockerClient.from_env(timeout=5)  # asks the engine for its version
    address = urlsplit(client.api.base_url)
    by_socket = address.scheme == "http+docker" and address.hostname != "ssh"
    if not by_socket and address.hostname not in (HOST, "localhost", "::1"):
        raise EvenrankError(
            "Docker runs on another machine, whose loopback ports are out of reach. "
            "Set EVENRANK_ENGINE=native."
        )
    client.api.timeout = 120
    return client


def inside_container() -> bool:
    return Path("/.dockerenv").exists() or Path("/run/.containerenv").exists()


class ContainerNode:
    """A container called `name`, with one volume for each version's data."""

    def __init__(self, client: Any, name: str) -> None:
        self.client = client
        self.name = name

    def install(self, version: str) -> None:
        with _explained():
            try:
                self.client.images.get(f"{IMAGE}:{version}")
            except ImageNotFound:
                self._pull(version)

    def start(self, version: str, port: int, *, quick: bool) -> None:
        java_options = [*HEAP, "-XX:TieredStopAtLevel=1"] if quick else HEAP
        self.stop(kill=True)  # a container that died still holds the name
        with _explained():
            self.client.containers.create(
                f"{IMAGE}:{version}",
                name=self.name,
                labels={_LABEL: version},
                environment=SETTINGS
                | {
                    "DISABLE_SECURITY_PLUGIN": "true",
                    "DISABLE_INSTALL_DEMO_CONFIG": "true",
                    "OPENSEARCH_JAVA_OPTS": " ".join(java_options),
                },
                ports={_PORT: (HOST, port or None)},
                volumes={
                    self._volume(version): {"bind": "/usr/share/opensearch/data", "mode": "rw"}
                },
            ).start()

    def running(self) -> Running | None:
        container = self._container()
        if container is None or container.status != "running":
            return None
        version, bindings = container.labels[_LABEL], container.ports.get(_PORT)
        return Running(
            version,
            int(bindings[0]["HostPort"]) if bindings else None,
            f"Docker container {self.name}, data in the volume {self._volume(version)}",
        )

    def log(self) -> str:
        container = self._container()
        with _explained():
            return str(container.logs(tail=200).decode(errors="replace")) if container else ""

    def stop(self, *, kill: bool = False) -> None:
        if container := self._container():
            with _explained(), suppress(NotFound):
                if not kill:
                    container.stop(timeout=STOP_SECONDS)
                container.remove(force=True)

    def remove(self) -> None:
        self.stop(kill=True)
        for version in JAVA_FOR_VERSION:
            with _explained(), suppress(NotFound):
                self.client.api.remove_volume(self._volume(version))

    def _volume(self, version: str) -> str:
        return f"{self.name}-data-{version}"

    def _container(self) -> Any:
        with _explained():
            try:
                container = self.client.containers.get(self.name)
            except NotFound:
                return None
        # A container of the same name that we did not make is never touched.
        return container if _LABEL in container.labels else None

    def _pull(self, version: str) -> None:
        logger.info("Pulling the image %s:%s", IMAGE, version)
        layers = {}
        with tqdm(unit="B", unit_scale=True, leave=False, disable=None) as bar:
            for event in self.client.api.pull(IMAGE, tag=version, stream=True, decode=True):
                if "errorDetail" in event:  # a failed pull still has the status 200
                    raise DockerException(event["errorDetail"].get("message"))
                if event.get("status") == "Downloading":
                    layers[event["id"]] = event["progressDetail"]
                    bar.total = sum(layer.get("total", 0) for layer in layers.values())
                    bar.update(sum(layer.get("current", 0) for layer in layers.values()) - bar.n)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (DockerException, OSError) as error:
        reason = getattr(error, "explanation", None) or error
        raise EvenrankError(
            f"Docker failed: {reason}\nTo run without Docker, set EVENRANK_ENGINE=native."
        ) from error
