"""The `evenrank` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import atexit
import gc
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from indexer.errors import EvenrankError

COMMANDS = {
    "demo": "run everything once, on generated data",
    "cluster": "start, check or stop a local OpenSearch",
    "index": "load documents with their groups",
    "init": "write evenrank.toml from an index's mapping",
    "features": "turn judgments into a training table",
    "clicks": "turn impressions and clicks into a training table",
    "simulate": "generate a click log from judgments",
    "train": "fit a ranking model",
    "rerank": "apply a model and a constraint to a table",
    "tradeoff": "show what each tolerance costs on a table",
    "audit": "report who gets seen, and what fairness costs",
    "export": "write a linear model in a form that runs inside the cluster",
    "serve": "run the fair-ranking proxy",
}


def program() -> int:
    """`main`, with the settings that suit a process of its own."""
    # By default, walking the objects of pandas and numba while they load, and again at exit,
    # takes a quarter of a short command's time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # No command has a product that is large enough for threads, which spin while it starts.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    return main()


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, by default that of `sys.argv`, and return its exit code."""
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    # Progress goes to standard error; the client's own log would repeat our messages.
    logging.basicConfig(format="%(message)s")
    for package in ("reranker", "indexer"):
        logging.getLogger(package).setLevel(logging.INFO)
    logging.getLogger("opensearch").setLevel(logging.CRITICAL)
    try:
        with _exit_on_signals():
            return int(arguments.run(arguments) or 0)
    except BrokenPipeError:  # as in `evenrank ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (EvenrankError, OSError) as error:
        print(f"evenrank {arguments.command}: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:  # as in the serving image
        problem = f"{error.name} is not installed here. Use a full install of evenrank."
        print(f"evenrank {arguments.command}: {problem}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Turn SIGTERM and a closed terminal into SystemExit, so that `finally` blocks run."""
    is_main = threading.current_thread() is threading.main_thread()  # no other can take signals
    previous = {
        number: signal.signal(number, lambda received, _: sys.exit(128 + received))
        for number in (signal.SIGTERM, signal.SIGHUP)
        if is_main and signal.getsignal(number) is not signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="evenrank", description="Fair exposure for OpenSearch and Elasticsearch."
    )
    if "--version" in argv:
        from importlib.metadata import version

        parser.add_argument("--version", action="version", version=version("evenrank"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if name in argv[:1]:
            module = import_module(f"reranker.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv or ["--help"])
