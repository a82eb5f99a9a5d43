"""`evenrank demo`."""

import argparse
import logging
import os


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--serve", action="store_true", help="keep the proxy up until Ctrl-C")
    parser.add_argument(
        "--url",
        default=os.environ.get("EVENRANK_URL"),
        help="a cluster to use, in an index of the demo's own "
        "(default: EVENRANK_URL, or else a temporary OpenSearch)",
    )


def run(arguments: argparse.Namespace) -> None:
    from reranker.demo import story

    # The demo names its own steps; the details of each would bury them.
    packages = [logging.getLogger(f"reranker.{name}") for name in ("training", "clicks", "proxy")]
    for package in packages:
        package.setLevel(logging.WARNING)
    try:
        story.run(arguments.url, serve=arguments.serve)
    finally:
        for package in packages:
            package.setLevel(logging.NOTSET)
