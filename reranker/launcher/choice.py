"""Choose between Docker and a plain process."""

import os

from indexer.errors import EvenrankError
from reranker.launcher.node import Node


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
