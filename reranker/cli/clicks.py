"""`evenrank clicks`: turn impressions and clicks into a training table."""

import argparse
import json
from functools import partial
from pathlib import Path

from indexer.errors import EvenrankError
from reranker.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "logs",
        nargs="*",
        type=Path,
        metavar="LOG",
        help="files or folders: the proxy's log, UBI queries and events, or a flat table",
    )
    add("--out", type=Path, required=True, metavar="TABLE", help="the training table to write")
    add("--propensities", type=Path, metavar="FILE.json", help="write the first page's attention")
    add(
        "--ubi-index",
        action="append",
        default=[],
        metavar="NAME",
        help="read queries or events from this index too; repeatable",
    )
    add(
        "--action",
        action="append",
        type=partial(options.named_number, like="purchase=5", default="1"),
        metavar="NAME[=WEIGHT]",
        help="an action that counts, as in purchase=5; repeatable (default: click)",
    )
    add(
        "--attention",
        type=options.attention,
        metavar="CURVE",
        help="state the position bias instead: log, geometric, weights like 1,0.6,0.3, or a file",
    )
    add(
        "--clip",
        type=float,
        metavar="P",
        help="no rank counts as seen less often (default: 0.02); 1 turns the correction off",
    )
    add(
        "--position-base",
        type=int,
        choices=(0, 1),
        help="the number of the top position, in a flat table or in impression events",
    )
    add("--index", metavar="NAME", help="the configured index that was searched")
    add("--url", help="the cluster (default: the one in the settings)")
    add("--scheduler", metavar="ADDRESS", help="read the logs on this Dask cluster")
    options.add_column_option(parser)
    add(
        "--group",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a flat table's group column, if it is not `group`; repeatable",
    )
    add(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a flat table's column that is a feature, though it looks like an outcome; repeatable",
    )
    options.add_config_option(parser)


def run(arguments: argparse.Namespace) -> None:
    from indexer.basics.atomic import write_text
    from reranker.clicks import LogIndex, click_table
    from reranker.clicks.position_bias import DEFAULT_CLIP
    from reranker.core.policy import read_attention
    from reranker.tables import check_writable, write_table

    if not (arguments.logs or arguments.ubi_index):
        raise EvenrankError("Name a log: files, folders, or --ubi-index NAME.")
    options.check_apart([arguments.out, arguments.propensities], arguments.logs)
    check_writable(arguments.out)
    settings = options.settings(arguments, required=False)
    result = click_table(
        [*arguments.logs, *(LogIndex(name, settings.cluster) for name in arguments.ubi_index)],
        actions=dict(arguments.action) if arguments.action else None,
        attention=read_attention(arguments.attention),
        clip=DEFAULT_CLIP if arguments.clip is None else arguments.clip,
        position_base=arguments.position_base,
        columns=dict(arguments.column),
        groups=arguments.group,
        keep=arguments.keep,
        settings=settings if settings.indices else None,
        index=arguments.index,
        scheduler=arguments.scheduler,
    )
    write_table(result.table, arguments.out)
    result.provenance.save_beside(arguments.out)
    if arguments.propensities:
        write_text(arguments.propensities, json.dumps({"attention": result.attention}) + "\n")
    print(result.summary())
    print(f"Wrote {arguments.out}")
