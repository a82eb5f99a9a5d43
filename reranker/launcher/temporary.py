"""An engine with its own port and data, gone when its owner is done."""

import logging
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Self

from indexer.errors import EvenrankError
from reranker.launcher import places
from reranker.launcher.native import NativeNode
from reranker.launcher.node import Node, chosen_version, launch, url_of

logger = logging.getLogger(__name__)

_GUARDIAN = "import sys; from reranker.launcher.temporary import guard; guard(*sys.argv[1:])"


class TemporaryEngine:
    """A context manager for an engine that can be crashed and brought back.

    `version` defaults to EVENRANK_ENGINE_VERSION, then to the newest. `quick` starts sooner
    but runs slower under sustained load: right for tests, wrong for benchmarks.
    """

    def __init__(self, version: str | None = None, *, quick: bool = False) -> None:
        self.version = chosen_version(version)
        self._quick = quick
        self._port = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._node = stack.enter_context(_guarded_node())
            self.restart()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    @property
    def url(self) -> str:
        return url_of(self._port)

    def kill(self) -> None:
        """End the engine with SIGKILL, as a crash would. Its data stays."""
        self._node.stop(kill=True)

    def restart(self) -> None:
        """Start again on the same port and data, and return once every index can be searched."""
        self.kill()
        self._port = launch(self._node, self.version, self._port, quick=self._quick)


@contextmanager
def temporary_engine(version: str | None = None, *, quick: bool = False) -> Iterator[str]:
    """Yield the URL of a `TemporaryEngine`."""
    with TemporaryEngine(version, quick=quick) as engine:
        yield engine.url


@contextmanager
def _guarded(node: Node, *arguments: str) -> Iterator[Node]:
    """Remove the node afterwards. `arguments` let `guard` find it if this process is killed."""
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _GUARDIAN, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
    ) as guardian:
        try:
            yield node
        finally:
            node.remove()
            guardian.kill()
            guardian.wait()


def _guarded_node() -> AbstractContextManager[Node]:
    name = f"evenrank-temporary-{secrets.token_hex(4)}"
    container = places.docker_node(name)
    if container:
        return _guarded(container, "docker", name)
    node = _native_node()
    return _guarded(node, "native", str(node.folder))


def guard(kind: str, name: str) -> None:
    """In a process of its own, remove a node once its owner has ended, even by SIGKILL."""
    sys.stdin.read()  # the system closes the owner's end of this pipe
    node = places.docker_node(name) if kind == "docker" else NativeNode(Path(name), Path(name))
    if node:
        node.remove()


def _native_node() -> NativeNode:
    try:
        cache = places.claim(places.cache_folder())
    except EvenrankError as error:
        logger.warning("%s Until then, each run downloads the engine again.", error)
        cache = None
    folder = Path(tempfile.mkdtemp(prefix="evenrank-temporary-", dir=cache)).resolve()
    if places.engine_account():
        folder.chmod(0o755)
    return NativeNode(folder, cache or folder)
