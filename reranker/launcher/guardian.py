"""Remove a temporary engine when its owner ends, even by SIGKILL: `python -m ... KIND NAME`."""

import sys
from pathlib import Path

from reranker.launcher.choice import docker_node
from reranker.launcher.native import NativeNode

if __name__ == "__main__":
    sys.stdin.read()  # the system closes the owner's end of this pipe
    kind, name = sys.argv[1:]
    if node := docker_node(name) if kind == "docker" else NativeNode(Path(name), Path(name)):
        node.remove()
