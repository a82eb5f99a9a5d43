"""Tell a log from a table, and read the files that only audits need."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from indexer.basics import files
from indexer.basics.groups import group_names
from indexer.errors import EvenrankError
from indexer.formats.reader import open_file
from reranker.tables import read_table

LOG_FILES = "impressions-*.jsonl*"


def logs_and_events(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The proxy's logs among `paths`, and the UBI events: the rest, and any in a log's folder."""
    logs = list(filter(_is_log, paths))
    events = [path for path in paths if path not in logs]
    for folder in filter(Path.is_dir, logs):
        others = (file for file in sorted(folder.iterdir()) if not file.match(LOG_FILES))
        events += [file for file in others if _has(file, "action_name") and file not in events]
    return logs, events


def _is_log(path: Path) -> bool:
    if not path.is_dir():
        return path.match(LOG_FILES) or _has(path, "evenrank")
    # A folder of nothing that we know is taken for a log, so that its reader says what it lacks.
    parts = filter(Path.is_file, path.rglob("*"))
    others = (files.named_format(part) == "parquet" or _has(part, "action_name") for part in parts)
    return any(path.glob(LOG_FILES)) or not any(others)


def _has(file: Path, key: str) -> bool:
    if not file.is_file() or files.named_format(file) not in (None, "json", "jsonl", "parquet"):
        return False
    with suppress(EvenrankError):  # its own reader will say what is wrong with it
        return key in open_file(file).names
    return False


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
