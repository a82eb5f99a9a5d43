"""Run pytest on each real engine: `python -m tests.engines [ENGINE...] [-- OPTION...]`."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import takewhile

from tests.engines.servers.elasticsearch import Elasticsearch
from tests.engines.servers.opensearch import OpenSearch

AT_ONCE = 2
VECTORS, ROLES = "tests/engines/test_vectors.py", "tests/engines/test_roles.py"
# What sends the engine requests of its own kind. The rest of the suite tests only our side.
SEARCHES = "applications cases differential generated_walks leaks lost_hits paging setups walks"
SUITE = [
    VECTORS,
    "tests/engines/test_clients.py",
    "tests/engines/test_rescore.py",
    *(f"tests/proxy/test_{name}.py" for name in SEARCHES.split()),
    "tests/proxy/test_readiness.py",
    "tests/retrieval",
    "tests/indexer",
    "tests/training/test_export.py",
]
LOG = "tests/proxy/test_log.py"  # it sends a made-up password, which a secured engine refuses
PLUGINS = ["opensearch-knn", "neural-search", "opensearch-security"]

# The longest first. Each has its server, and its tests. docs/operations.md has the same table.
ENGINES = {
    "opensearch-2": (OpenSearch("2.19.1", PLUGINS), [ROLES, *SUITE]),
    "elasticsearch-9": (Elasticsearch("9.2.4"), [*SUITE, LOG]),
    "elasticsearch-8": (Elasticsearch("8.19.21"), [*SUITE, LOG]),
    "elasticsearch-9-secured": (Elasticsearch("9.2.4", secured=True), [ROLES]),
    "elasticsearch-8-secured": (Elasticsearch("8.19.21", secured=True), [ROLES]),
    "elasticsearch-8.14": (Elasticsearch("8.14.3"), [VECTORS]),  # its `knn` query has no `k`
    "opensearch-3": (OpenSearch("3.5.0", ["opensearch-knn"]), [VECTORS]),
}


def run(name, options, is_alone):
    """Returns pytest's exit code, and its output unless that could be shown as it came."""
    (server, tests), started = ENGINES[name], time.monotonic()
    with server:
        settings = {"EVENRANK_TEST_URL": server.url, "EVENRANK_ENGINE": "native"}
        if server.admin:
            settings["EVENRANK_USER"], settings["EVENRANK_PASSWORD"] = server.admin
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "--quiet", "--tb=short", *tests, *options],
            env=os.environ | settings,
            stdout=None if is_alone else subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    return done.returncode, f"\n{name}, in {time.monotonic() - started:.0f} s\n{done.stdout or ''}"


def main(arguments):
    names = list(takewhile(lambda argument: argument != "--", arguments))
    options = arguments[len(names) + 1 :]
    if unknown := set(names) - ENGINES.keys():
        sys.exit(f"No engine is called {min(unknown)!r}. Choose from: {', '.join(ENGINES)}.")
    failed = []
    with ThreadPoolExecutor(AT_ONCE) as pool:
        runs = {pool.submit(run, name, options, len(names) == 1): name for name in names or ENGINES}
        for finished in as_completed(runs):
            error = finished.exception()  # a server that did not start
            code, output = (1, f"\n{runs[finished]}: {error}\n") if error else finished.result()
            print(output, end="", flush=True)
            if code:
                failed.append(runs[finished])
    if failed:
        sys.exit(f"Tests failed on {', '.join(failed)}.")


main(sys.argv[1:])
