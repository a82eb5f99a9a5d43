"""What the tests of operations share."""

import socket
import time
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.load import free_port
from tests.proxy.support import proxy_for, send


def eventually(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end
        time.sleep(0.05)
    return result


def total(admin, name, **labels):
    families = text_string_to_metric_families(send(admin, "/metrics", method="GET").raw.decode())
    samples = (sample for family in families for sample in family.samples)
    return sum(
        s.value
        for s in samples
        if s.name == f"evenrank_{name}" and labels.items() <= s.labels.items()
    )


@contextmanager
def frozen_node():
    """The URL of a port that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def proxy_and_admin(url, indices, server=None, **tables):
    port = free_port()
    with proxy_for(url, indices, server={**(server or {}), "admin_port": port}, **tables) as proxy:
        yield proxy, f"http://127.0.0.1:{port}"
