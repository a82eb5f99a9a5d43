"""Match rows by their ids: each query's rows, and groups or labels from another table."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from indexer.basics.groups import listed_twice, share_matched
from indexer.errors import EvenrankError
from reranker.core.ranges import Derived
from reranker.tables.names import Naming, is_group
from reranker.tables.reading import standard_batches
from reranker.tables.standard import AnyFrame, as_pandas, standard_frame, standardize

log = logging.getLogger(__name__)

_GROUPED = ("docno", "group")


def by_query(frame: pd.DataFrame) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return (order, offsets): rows `order[offsets[i]:offsets[i + 1]]` are query i.

    Queries come in order of first appearance, and each one's rows keep their order.
    """
    codes, _ = pd.factorize(frame["qid"], use_na_sentinel=False)
    offsets = np.concatenate([[0], np.cumsum(np.bincount(codes))])
    return np.argsort(codes, kind="stable").astype(np.int64, copy=False), offsets.astype(np.int64)


def check_unique(frame: AnyFrame, source: str = "The table") -> None:
    """Refuse a table that lists a document twice for one query."""
    frame = as_pandas(frame)
    queries, _ = pd.factorize(frame["qid"], use_na_sentinel=False)
    documents, distinct = pd.factorize(frame["docno"], use_na_sentinel=False)
    pairs = queries * len(distinct) + documents
    if np.diff(np.sort(pairs)).all():
        return
    repeats = np.flatnonzero(pd.Series(pairs).duplicated())
    qid, docno = frame["qid"].iloc[repeats[0]], frame["docno"].iloc[repeats[0]]
    raise EvenrankError(
        f"{source} lists document {docno!r} more than once for query {qid!r} "
        f"(repeated rows in all: {len(repeats):,}). Keep one row per query and document."
    )


def read_groups(
    path: Path,
    groups: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    derived: Mapping[str, Derived] | None = None,
) -> pd.DataFrame:
    """Only `docno` and the groups of a file. Its other columns are not checked."""
    naming = Naming(columns or {}, _GROUPED, groups, derived=derived or {}, of_documents=True)
    return pd.concat(batch.drop_duplicates() for batch in standard_batches(path, naming))


def join_groups(
    frame: AnyFrame,
    source: str | Path | AnyFrame,
    groups: Sequence[str] = (),
    *,
    columns: Mapping[str, str] | None = None,
    name: str | None = None,
) -> pd.DataFrame:
    """Replace the table's groups with those in a file or a table of documents.

    Args:
        frame: A table with the standard columns.
        source: A file or a DataFrame, with each document's id and groups.
        groups: The source's group columns, if not `group`.
        columns: Maps a standard name to the source's, as in `{"docno": "sku"}`.
        name: What messages call the source.

    Returns:
        A new table. A document that the source lacks has an unknown group.
    """
    frame = as_pandas(frame)
    if isinstance(source, str | Path):
        name = name or str(source)
        known = read_groups(Path(source), groups, columns)
    else:
        name = name or "the table of groups"
        naming = Naming(columns or {}, _GROUPED, groups, of_documents=True)
        known = standard_frame(source, naming, name)
    used = known[known["docno"].isin(frame["docno"].unique())].dropna(thresh=2).drop_duplicates()
    if used.empty and len(frame):
        raise EvenrankError(
            f"None of the table's documents has a group in {name}. Ids there look like "
            f"{known['docno'].head(3).tolist()}, and the table's like "
            f"{frame['docno'].head(3).tolist()}."
        )
    repeated = used["docno"].duplicated()
    if repeated.any():
        raise listed_twice(used["docno"][repeated].iloc[0], name)
    unlisted = frame["docno"][~frame["docno"].isin(used["docno"])].unique()
    if len(unlisted):
        log.warning("%s", share_matched(name, len(used), unlisted))
    kept = [column for column in frame.columns if not is_group(str(column))]
    return frame[kept].join(used.set_index("docno"), on="docno")


def join_labels(frame: AnyFrame, qrels: AnyFrame) -> pd.DataFrame:
    """Return `frame`, a table with the standard columns, with its `label` taken from `qrels`.

    Rows match by query and document. The label is NaN where `qrels` has no judgment.
    """
    frame = as_pandas(frame)
    keys = ["qid", "docno"]
    judged = standardize(qrels, require=(*keys, "label"), source="the judgments")
    # Where one side has only the queries' text, that text is all they can share.
    tables = (frame, judged)
    if all("query" in t for t in tables) and any(t["qid"].equals(t["query"]) for t in tables):
        keys[0] = "query"
    judged = judged[[*keys, "label"]].dropna().drop_duplicates()
    repeated = judged.duplicated(keys)
    if repeated.any():
        query, docno, _ = judged[repeated].iloc[0]
        raise EvenrankError(
            f"The judgments give document {docno!r} different labels for query {query!r}. "
            "Keep one, such as their mean."
        )
    labels = frame[keys].merge(judged, on=keys, how="left")["label"]
    if len(frame) and labels.isna().all():
        raise EvenrankError(
            "The judgments cover no row of the table. Their queries and documents look like "
            f"{judged[keys].head(2).to_numpy().tolist()}, and the table's like "
            f"{frame[keys].head(2).to_numpy().tolist()}."
        )
    return frame.assign(label=labels.to_numpy())


def zero_unlisted(labelled: AnyFrame, qrels: AnyFrame) -> pd.DataFrame:
    """After `join_labels`, give 0 to the rows of judged queries that `qrels` does not list.

    A blank rating is listed: a rater saw it and left it open, so it stays blank.
    """
    labelled = as_pandas(labelled)
    listed = standardize(qrels, require=("qid", "docno", "label")).assign(label=0.0)
    unlisted = join_labels(labelled, listed)["label"].isna()
    unlisted &= labelled["label"].notna().groupby(labelled["qid"].array).transform("any")
    return labelled.assign(label=labelled["label"].mask(unlisted, 0.0))
