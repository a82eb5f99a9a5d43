"""`evenrank index`: load documents with their groups."""

import argparse
import json
from pathlib import Path
from typing import Any

from indexer.basics.files import open_text
from indexer.errors import EvenrankError
from reranker.cli import options

SOME_REJECTED = 3
INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="CSV, TSV, JSON, JSON Lines, _bulk or Parquet")
    add("--index", required=True, metavar="NAME", help="the name that searches will use")
    add(
        "--group",
        action="append",
        default=[],
        metavar="FIELD",
        help="the group field, such as gender or profile.gender; repeatable, and may be left out",
    )
    add("--id", metavar="FIELD", help="the id field (default: _id, id, docno, doc_id, document_id)")
    add("--mapping", type=Path, metavar="FILE", help="your own mappings and settings, as JSON")
    add("--analyzer", metavar="NAME", help="the analyser for text (default: english)")
    add("--append", action="store_true", help="upsert by id, and keep the other documents")
    add("--url", help="the cluster (default: the one in the settings, else http://127.0.0.1:9200)")
    options.add_config_option(parser)
    parser.epilog = f"Exits with {SOME_REJECTED} if the index was written but rows were rejected."


def run(arguments: argparse.Namespace) -> int:
    from indexer.loading.run import index_files

    try:
        report = index_files(
            options.settings(arguments, required=False).cluster.connect(),
            arguments.files,
            index=arguments.index,
            group=arguments.group,
            id_field=arguments.id,
            mapping=_read_mapping(arguments.mapping) if arguments.mapping else None,
            analyzer=arguments.analyzer,
            append=arguments.append,
        )
    except SystemExit:  # from SIGTERM, which has the exit code of Ctrl-C here
        return INTERRUPTED
    print(report)
    return SOME_REJECTED if report.rejected else 0


def _read_mapping(path: Path) -> dict[str, Any]:
    with open_text(path) as text:
        try:
            mapping = json.load(text)
        except json.JSONDecodeError as error:
            raise EvenrankError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(mapping, dict):
        raise EvenrankError(f'{path} must hold an object, like {{"mappings": {{...}}}}.')
    return mapping
