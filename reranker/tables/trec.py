"""TREC qrels and runs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from indexer.errors import EvenrankError
from indexer.formats.numbers import PLAIN
from reranker.tables.lines import read_blocks

QRELS_LINE = rf"(?P<qid>\S+)\s+(?:[Qq]0|\d|\d\.\d)\s+(?P<docno>\S+)\s+(?P<label>{PLAIN})"
RUN_LINE = rf"(?P<qid>\S+)\s+(?:[Qq]0|\d+)\s+(?P<docno>\S+)\s+\d+\s+(?P<score>{PLAIN})\s+\S+"
RUN_SUFFIXES = (".run", ".trec")


def read_qrels(path: Path) -> pd.DataFrame:
    return _read(path, QRELS_LINE, "`query 0 document grade`")


def read_run(path: Path) -> pd.DataFrame:
    """As in trec_eval, ranks come from the scores, and ties go to the later document id."""
    run = _read(path, RUN_LINE, "`query Q0 document rank score name`")
    run["score"] = run["score"].astype("float64")
    ranked = run.sort_values(["score", "docno"], ascending=False)
    return run.assign(rank=ranked.groupby("qid", sort=False).cumcount())


def run_columns(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    """The six columns of a run, with ranks from 1."""
    for name in ("qid", "docno", "score"):
        if name not in frame or frame[name].hasnans:
            raise EvenrankError(f"Cannot write {path}: a TREC run needs a {name} in every row.")
    ids = frame[["qid", "docno"]].astype("str").reset_index(drop=True)
    for name in ("qid", "docno"):
        if len(spaced := ids[name][ids[name].str.contains(r'[\s"]')]):
            raise EvenrankError(
                f"Cannot write {path}: a TREC run cannot hold the {name} {spaced.iloc[0]!r}. "
                "Use ids without spaces or quotes, or write a .csv file."
            )
    scores = pd.Series(frame["score"].to_numpy(np.float64))
    ranks = scores.groupby(ids["qid"]).rank(method="first", ascending=False).astype(np.int64)
    run = ids.assign(iteration="Q0", rank=ranks, score=scores, name="evenrank")
    return run[["qid", "iteration", "docno", "rank", "score", "name"]]


def _read(path: Path, pattern: str, form: str) -> pd.DataFrame:
    blocks = [
        pa.table(lines.fields(pattern, form)).to_pandas().set_axis(lines.numbers)
        for lines in read_blocks(path)
    ]
    frame: pd.DataFrame = pd.concat(blocks)
    return frame
