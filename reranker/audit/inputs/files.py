"""Tell a log from a table, and read the files that only audits need."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from indexer.basics import files
from indexer.basics.groups import group_names
from indexer.errors import EvenrankError
from reranker.tables import read_batches, read_table
from reranker.tables.trec import RUN_SUFFIXES


def is_log(path: Path) -> bool:
    if path.is_dir():
        return not any(files.suffix(part) in files.PARQUET_SUFFIXES for part in path.rglob("*"))
    if path.name.startswith("impressions-") and files.suffix(path) == ".jsonl":
        return True
    with files.open_bytes(path) as stream:
        start = stream.read(65_536)
    return b'"query_response_hit_ids"' in start and b'"evenrank"' in start


def is_run(path: Path) -> bool:
    return files.suffix(path) in RUN_SUFFIXES


def read_topics(path: Path, columns: dict[str, str]) -> pd.DataFrame:
    """A table with a `query` column, or text with one `query` or `qid<tab>query` on each line."""
    if files.suffix(path) not in ("", ".txt"):
        topics = read_table(path, columns=columns, require=("qid", "query"))
    else:
        with files.open_text(path) as text:
            lines = [line.strip() for line in files.read_lines(text, path) if line.strip()]
        pairs = [line.split("\t", 1) if "\t" in line else [line, line] for line in lines]
        topics = pd.DataFrame(pairs, columns=["qid", "query"], dtype="str")
    if topics.empty:
        raise EvenrankError(f"{path} holds no queries. Write one on each line.")
    return topics


def groups_in(path: Path, columns: Sequence[str]) -> list[str]:
    """Every group that a file of documents names."""
    cells: set[str] = set()
    for batch in read_batches(path, require=("docno", "group"), groups=columns):
        cells.update(batch["group"].dropna().unique())
    return sorted({name for cell in cells for name in group_names(cell)})
