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
JAVA = "tests/engines/test_java_clients.py"
# What sends the engine requests of its own kind. The rest of the suite tests only our side.
SEARCHING = [
    f"tests/proxy/test_{name}.py"
    for name in ("differential", "setups", "cases", "leaks", "readiness", "paging", "walks")
] + ["tests/proxy/test_generated_walks.py", "tests/proxy/test_lost_hits.py"]
READING = ["tests/retrieval", "tests/training/test_export.py"]
PLUGINS = ["opensearch-knn", "neural-search", "opensearch-security"]

# The longest first. Each has its server, and its tests.
ENGINES = {
    "opensearch-2": (OpenSearch("2.19.1", PLUGINS), [VECTORS, ROLES, JAVA, *SEARCHING, *READING]),
    "elasticsearch-8.19": (
        Elasticsearch("8.19.21"),
        [VECTORS, JAVA, *SEARCHING, *READING, "tests/indexer", "tests/proxy/test_log.py"],
    ),
    "elasticsearch-8.19-secured": (Elasticsearch("8.19.21", secured=True), [ROLES]),
    "elasticsearch-8.14": (Elasticsearch("8.14.3"), [VECTORS]),
    "opensearch-3": (OpenSearch("3.5.0", ["opensearch-knn"]), [VECTORS]),
}


def run(name, options):
    """Returns pytest's exit code and its output."""
    (server, tests), started = ENGINES[name], time.monotonic()
    with server:
        settings = {"EVENRANK_TEST_URL": server.url, "EVENRANK_ENGINE": "native"}
        if server.admin:
            settings["EVENRANK_USER"], settings["EVENRANK_PASSWORD"] = server.admin
        command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", *tests, *options]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    heading = f"{name}, in {time.monotonic() - started:.0f} s"
    return done.returncode, f"\n{heading}\n{done.stdout}{done.stderr}"


def main(arguments):
    names = list(takewhile(lambda argument: argument != "--", arguments))
    options = arguments[len(names) + 1 :]
    if unknown := set(names) - ENGINES.keys():
        sys.exit(f"No engine is called {min(unknown)!r}. Choose from: {', '.join(ENGINES)}.")
    failed = []
    with ThreadPoolExecutor(AT_ONCE) as pool:
        runs = {pool.submit(run, name, options): name for name in names or ENGINES}
        for finished in as_completed(runs):
            error = finished.exception()  # a server that did not start
            code, output = (1, f"\n{runs[finished]}: {error}\n") if error else finished.result()
            print(output, end="", flush=True)
            if code:
                failed.append(runs[finished])
    if failed:
        sys.exit(f"Tests failed on {', '.join(failed)}.")


main(sys.argv[1:])
