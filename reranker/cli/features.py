"""`evenrank features`: judgments in, a training table out."""

import argparse
from pathlib import Path

from indexer.errors import EvenrankError
from reranker.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("judgments", type=Path, help="a table with query, docno and label")
    parser.add_argument(
        "--index", metavar="NAME", help="a configured index (default: the only one)"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="TABLE")
    parser.add_argument(
        "--queries", type=Path, metavar="FILE", help="qid and query, for judgments without text"
    )
    parser.add_argument(
        "--unjudged",
        choices=["zero", "blank"],
        default="zero",
        help="the label of hits that the judgments do not list (default: zero)",
    )
    options.add_column_option(parser)
    options.add_config_option(parser)


def run(arguments: argparse.Namespace) -> None:
    from reranker.engine.retrieval import Retriever
    from reranker.tables import (
        check_writable,
        feature_names,
        join_labels,
        read_table,
        write_table,
        zero_unlisted,
    )

    check_writable(arguments.out)
    options.check_apart([arguments.out], [arguments.judgments, arguments.queries])
    retriever = Retriever.from_settings(options.settings(arguments), arguments.index)
    judgments = read_table(
        arguments.judgments, columns=dict(arguments.column), require=("qid", "docno", "label")
    )
    topics = judgments
    if arguments.queries:
        texts = read_table(arguments.queries, require=("qid", "query"))
        topics = judgments[["qid"]].drop_duplicates().merge(texts, how="left", on="qid")
    elif "query" not in judgments:
        raise EvenrankError(
            f"{arguments.judgments} has no query text. Name its column with --column query=NAME, "
            "or give a table of qid and query with --queries."
        )
    hits = retriever.transform(topics)
    if hits.empty:
        raise EvenrankError(
            f"No query in {arguments.judgments} finds anything in {retriever.index!r}. "
            "Check `query` in the settings."
        )
    table = join_labels(hits, judgments)
    judged = int(table["label"].count())
    if arguments.unjudged == "zero":
        table = zero_unlisted(table, judgments)
    provenance = retriever.provenance
    write_table(table, arguments.out)
    provenance.save_beside(arguments.out)
    queries, blanks = table["qid"].nunique(), int(table["label"].isna().sum())
    print(
        f"Wrote {arguments.out}: {len(table):,} rows, {queries:,} queries, "
        f"{len(feature_names(table))} features.\n"
        f"Hits: {judged:,} judged, {len(table) - judged - blanks:,} unjudged and labelled 0, "
        f"{blanks:,} left blank.\n"
        f"Left out: {judgments['label'].count() - judged:,} judgments outside the top "
        f"{retriever.k}, {judgments['qid'].nunique() - queries:,} queries with no hit."
    )
