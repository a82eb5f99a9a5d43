"""Where an engine runs, where it is installed and keeps its data, and whom it runs as."""

import fcntl
import logging
import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from indexer.errors import EvenrankError
from reranker.launcher.node import Node

logger = logging.getLogger(__name__)

_ADVICE = "Set EVENRANK_ENGINE_HOME to another folder."


def docker_node(name: str) -> Node | None:
    """A node in Docker, or None where the engine should run as a plain process."""
    wanted = os.environ.get("EVENRANK_ENGINE", "").strip().lower()
    if wanted not in ("", "native", "docker"):
        raise EvenrankError(f"EVENRANK_ENGINE is {wanted!r}: set it to native or docker.")
    if wanted == "native":
        return None
    from reranker.launcher import container  # the SDK is slow to import

    # A sibling container's port would open on the host's loopback, not on ours.
    if not wanted and container.inside_container():
        return None
    try:
        return container.ContainerNode(container.docker_client(), name)
    except EvenrankError:
        if wanted:
            raise
        return None


def engine_account() -> pwd.struct_passwd | None:
    """The account to switch to, if any: OpenSearch refuses to run as root."""
    return pwd.getpwnam("nobody") if os.geteuid() == 0 else None


def cache_folder() -> Path:
    return _folder(platformdirs.user_cache_dir("evenrank"), as_root="/var/cache/evenrank")


def data_folder() -> Path:
    return _folder(platformdirs.user_data_dir("evenrank"), as_root="/var/lib/evenrank")


def _folder(usual: str, *, as_root: str) -> Path:
    # Root's home is closed to the engine's account, and in /tmp anyone could plant a program.
    default = as_root if engine_account() else usual
    return Path(os.environ.get("EVENRANK_ENGINE_HOME") or default).expanduser().resolve()


def claim(folder: Path) -> Path:
    """Create a folder that the engine can reach and no other user can change."""
    try:
        for step in (*reversed(folder.parents), folder):
            if not step.is_dir():
                step.mkdir(mode=0o700, exist_ok=True)
                if engine_account():
                    step.chmod(0o755)  # whatever the umask
            if engine_account() and not step.stat().st_mode & stat.S_IXOTH:
                raise EvenrankError(
                    f"Cannot use {folder}: OpenSearch does not run as root, "
                    f"and the user `nobody` cannot enter {step}. {_ADVICE}"
                )
    except OSError as error:
        raise EvenrankError(f"Cannot create {folder}: {error.strerror}. {_ADVICE}") from error
    found = folder.stat()
    if found.st_uid != os.geteuid() or found.st_mode & stat.S_IWOTH:
        raise EvenrankError(f"Cannot use {folder}: another user can change it. {_ADVICE}")
    if not os.access(folder, os.W_OK):
        raise EvenrankError(f"Cannot write to {folder}. {_ADVICE}")
    return folder


@contextmanager
def locked(path: Path, doing: str) -> Iterator[None]:
    """Take turns with other processes. The system frees the lock however its holder ends."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logger.info("Waiting for another evenrank that is %s", doing)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
