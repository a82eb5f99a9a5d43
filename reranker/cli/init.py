"""`evenrank init`: write a settings file for an index."""

import argparse
from pathlib import Path

from indexer.basics.atomic import write_text
from indexer.errors import EvenrankError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--index", required=True, metavar="NAME")
    parser.add_argument(
        "--group", required=True, action="append", metavar="FIELD", help="repeatable"
    )
    parser.add_argument(
        "--groups-from", type=Path, metavar="FILE", help="a table of groups that the index lacks"
    )
    parser.add_argument("--url", help="the cluster (default: http://127.0.0.1:9200)")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="where to write (default: ./evenrank.toml)"
    )
    parser.add_argument("--force", action="store_true", help="replace an existing file")


def run(arguments: argparse.Namespace) -> None:
    from reranker.config import DEFAULT_FILE, DEFAULT_URL, ClusterSettings
    from reranker.engine.starter import starter_settings

    path = arguments.config or DEFAULT_FILE
    if path.exists() and not arguments.force:
        raise EvenrankError(f"{path} exists. Edit it, or pass --force to replace it.")
    cluster = ClusterSettings(url=arguments.url or DEFAULT_URL)
    text = starter_settings(cluster, arguments.index, arguments.group, arguments.groups_from, path)
    write_text(path, text)
    print(f"Wrote {path}. Make its `query` your application's own, then run `evenrank serve`.")
