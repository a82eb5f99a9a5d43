"""`evenrank simulate`: generate a click log from judgments."""

import argparse
from pathlib import Path

from reranker.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", type=Path, help="judged documents, with the scores that order them")
    add("--out", type=Path, required=True, metavar="LOG", help="one row per shown result")
    add("--searches", type=int, metavar="N", help="in all (default: 100 for each query)")
    add("--shown", type=int, default=10, metavar="N", help="results per search (default: 10)")
    add(
        "--attention",
        type=options.attention,
        metavar="CURVE",
        help="log, geometric, weights like 1,0.6,0.3, or a file from `clicks` (default: 1/rank)",
    )
    add(
        "--shuffle",
        type=float,
        default=0.5,
        metavar="SD",
        help="noise on each search's scores, in standard deviations (default: 0.5)",
    )
    add(
        "--noise",
        type=float,
        default=0.05,
        metavar="P",
        help="the chance of a click on an irrelevant result that is seen (default: 0.05)",
    )
    add("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    options.add_table_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from reranker.clicks import simulate_clicks
    from reranker.core.policy import read_attention
    from reranker.features import Provenance
    from reranker.tables import check_writable, write_table

    check_writable(arguments.out)
    options.check_apart([arguments.out], [arguments.table, arguments.groups_from])
    judged = options.read_input(arguments.table, arguments, require=("qid", "docno", "label"))
    searches = 100 * judged["qid"].nunique() if arguments.searches is None else arguments.searches
    log = simulate_clicks(
        judged,
        searches=searches,
        shown=arguments.shown,
        attention=read_attention(arguments.attention),
        shuffle=arguments.shuffle,
        noise=arguments.noise,
        random_state=abs(arguments.seed),
    )
    write_table(log, arguments.out)
    Provenance.beside(arguments.table).save_beside(arguments.out)
    print(
        f"Wrote {arguments.out}: {searches:,} generated searches, {len(log):,} results shown, "
        f"{log['click'].sum():,} clicked."
    )
