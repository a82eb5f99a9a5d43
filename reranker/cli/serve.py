"""`evenrank serve`: run the proxy until it is stopped."""

import argparse
import os

from reranker.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_option(parser)
    parser.add_argument(
        "--check",
        action="store_true",
        help="check the settings, models, indices, ledger and log, then exit",
    )


def run(arguments: argparse.Namespace) -> int:
    settings = options.settings(arguments)
    # Libraries read these as they load. Thread pools would not survive the workers' fork.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    import asyncio

    from reranker.proxy.ledgers import store_problem
    from reranker.proxy.process.server import Listeners, prepare
    from reranker.proxy.process.workers import supervise
    from reranker.proxy.telemetry.sinks import log_problem

    catalog = prepare(settings)
    if arguments.check:
        for index, names in catalog.reranked_names().items():
            print(f"[indices.{index}] reranks searches on: {', '.join(names)}")
        problems = [*catalog.problems.values()]
        if problem := asyncio.run(store_problem(catalog)):
            problems.append(f"[ledger]: The store does not work. {problem}")
        if problem := log_problem(settings):
            problems.append(f"[log]: {problem}")
        print("\n".join(problems) or "Ready to serve.")
        return 1 if problems else 0
    listeners = Listeners.open(settings.server)
    print(f"Serving {', '.join(catalog.indices)} at {listeners.url}", flush=True)
    supervise(arguments.config, catalog, listeners)
    return 0
