"""Tell a log from a table, and read the files that only audits need."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from indexer.basics import files
from indexer.basics.groups import group_names
from indexer.errors import EvenrankError
from reranker.tables import read_table


def logs_and_events(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The proxy's logs among `paths`, and the UBI events: the rest, and any in a log's folder."""
    logs = list(filter(_is_log, paths))
    events = [path for path in paths if path not in logs]
    for folder in filter(Path.is_dir, logs):
        others = (file for file in sorted(folder.iterdir()) if file.is_file())
        events += [file for file in others if _holds_events(file) and file not in events]
    return logs, events


def _is_log(path: Path) -> bool:
    if path.is_dir():
        if any(path.glob("impressions-*.jsonl*")):
            return True
        # Any other folder is taken for a log too, so that the log's reader says what it lacks.
        parts = filter(Path.is_file, path.rglob("*"))
        return not any(files.named_format(p) == "parquet" or _holds_events(p) for p in parts)
    if path.name.startswith("impressions-") and files.suffix(path) == ".jsonl":
        return True
    start = _start(path)
    return b'"query_response_hit_ids"' in start and b'"evenrank"' in start


def _holds_events(file: Path) -> bool:
    if file.name.startswith("impressions-") or not files.named_format(file):
        return False
    return b"action_name" in _start(file)


def _start(path: Path) -> bytes:
    with files.open_bytes(path) as stream:
        return stream.read(65_536)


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


def group_sizes(documents: pd.DataFrame) -> dict[str, int]:
    """How many documents each group has, in a table of `docno` and `group`."""
    sizes: Counter[str] = Counter()
    for cell, count in documents.drop_duplicates("docno")["group"].value_counts().items():
        sizes.update(dict.fromkeys(group_names(cell), count))
    return dict(sizes)
