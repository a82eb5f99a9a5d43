"""Count a flat log: one row per shown result."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from indexer.errors import EvenrankError
from reranker.clicks.outcomes import ENOUGH, Showings, objection_to_name
from reranker.clicks.spill import BUCKETS, Spill, temporary_spill
from reranker.clicks.tally import MAX_POSITION, ClickTally, ReadOptions
from reranker.tables import group_columns
from reranker.tables.names import DISPLACED, may_be_feature

REQUIRED = ("qid", "docno", "position")

_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_ROW = np.dtype([("search", "u8"), ("pair", "i8"), ("position", "i2"), ("taken", "u2")])


def count_flat(
    batches: Iterable[pd.DataFrame], source: str, tally: ClickTally, options: ReadOptions
) -> None:
    """Rows of one file that repeat a search, document and position count once."""
    with temporary_spill() as spill:
        done, is_checked = 0, False
        for whole_batch in batches:
            numbered = whole_batch.set_axis(pd.RangeIndex(done + 1, done + 1 + len(whole_batch)))
            done += len(numbered)
            batch, rows = _rows(numbered, source, tally, options)
            features = _features(batch, tally, options)
            if not is_checked:
                is_checked = _check_values(batch[features], rows, tally, options)
            kept = dict.fromkeys(
                ["query", "group", *group_columns(batch).values(), "score", *features]
            )
            tally.describe(rows["pair"], batch[[name for name in kept if name in batch]])
            _file(rows, spill)
        for chunk in spill.chunks():
            _count(np.frombuffer(chunk, _ROW), tally, options)


def _rows(
    batch: pd.DataFrame, source: str, tally: ClickTally, options: ReadOptions
) -> tuple[pd.DataFrame, NDArray[np.void]]:
    """The batch without its rows that have no position, and what is counted of each."""
    positions = _positions(batch["position"], source, options.position_base)
    blank = int(positions.isna().sum())
    if blank:
        tally.skipped["rows without a position"] += blank
        batch, positions = batch[positions.notna()], positions.dropna()

    rows = np.zeros(len(batch), _ROW)
    rows["position"] = positions
    rows["search"] = _search_keys(batch)
    rows["pair"] = tally.number(zip(batch["qid"].tolist(), batch["docno"].tolist(), strict=True))
    rows["taken"] = _actions(batch, source, tally, options)
    return batch, rows


def _features(batch: pd.DataFrame, tally: ClickTally, options: ReadOptions) -> list[str]:
    """The columns that play no other part, less those that their names rule out."""
    for name in batch.columns.intersection(["label", "rank"]):
        tally.left_out[name] = "the clicks and their positions take its place"
    for attribute in options.derived.values():
        if DISPLACED + attribute.field in batch:
            tally.left_out[attribute.field] = "the groups are ranges of it"
    features = []
    for name in filter(may_be_feature, map(str, batch.columns)):
        if name == "position" or name.casefold() in options.actions or name in tally.left_out:
            continue
        objection = None if name in options.keep else objection_to_name(name, batch[name])
        if objection:
            tally.left_out[name] = objection
        else:
            features.append(name)
    return features


def _check_values(
    features: pd.DataFrame, rows: NDArray[np.void], tally: ClickTally, options: ReadOptions
) -> bool:
    """Leave out the columns that behave like outcomes. False if these rows are too few to tell."""
    clicked = rows["taken"] > 0
    if min(clicked.sum(), (~clicked).sum()) < ENOUGH:
        return False
    showings = Showings(rows["pair"], rows["position"], clicked)
    for name in features.columns.difference(list(options.keep), sort=False):
        objection = showings.objection(features[name])
        if objection:
            tally.left_out[name] = objection
    return True


def _positions(column: pd.Series, source: str, base: int | None) -> pd.Series:
    first = 1 if base is None else base
    positions = _numbers(column, source, "a position") + (1 - first)
    wrong = positions.notna() & ~(positions.between(1, MAX_POSITION) & (positions % 1 == 0))
    if wrong.any():
        row = int(wrong[wrong].index[0])
        advice = " If yours start at 0, add --position-base 0." if positions[row] == 0 else ""
        raise EvenrankError(
            f"{source}, row {row}: the position is {column[row]}, but positions are whole numbers "
            f"from {first} to {MAX_POSITION:,}.{advice}"
        )
    return positions


def _search_keys(batch: pd.DataFrame) -> NDArray[np.uint64]:
    """A row without a search_id is a search of its own."""
    alone = pd.util.hash_array(batch.index.to_numpy())
    if "search_id" not in batch:
        return alone
    hashes = pd.util.hash_pandas_object(batch[["search_id", "qid"]], index=False)
    return np.where(batch["search_id"].isna(), alone, hashes)


def _actions(
    batch: pd.DataFrame, source: str, tally: ClickTally, options: ReadOptions
) -> NDArray[np.uint16]:
    columns = {str(name).casefold(): name for name in batch.columns}
    if columns.keys().isdisjoint(options.actions):
        raise EvenrankError(
            f"{source} has no column {' or '.join(map(repr, options.actions))}. Name the one that "
            f"holds clicks with --action. Columns: {', '.join(map(str, batch.columns))}."
        )
    taken = np.zeros(len(batch), np.uint16)
    for bit, action in enumerate(options.actions):
        if action in columns:
            counts = _numbers(batch[columns[action]], source, f"1 or 0 for {action!r}")
            negative = counts < 0
            if negative.any():
                row = int(negative[negative].index[0])
                raise EvenrankError(
                    f"{source}, row {row}: {action!r} is {counts[row]:g}. Write 1 or 0."
                )
            happened = (counts > 0).to_numpy()
            taken[happened] |= 1 << bit
            tally.actions[action] += int(happened.sum())
    return taken


def _numbers(column: pd.Series, source: str, expected: str) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column):
        return column.astype(float)
    text = column.astype("str").str.strip().str.lower().replace(_WORDS)
    numbers = pd.to_numeric(text, errors="coerce")
    wrong = numbers.isna() & text.notna() & (text != "")
    if wrong.any():
        row = int(wrong[wrong].index[0])
        raise EvenrankError(f"{source}, row {row}: expected {expected}, not {column[row]!r}.")
    return numbers.astype(float)


def _file(rows: NDArray[np.void], spill: Spill) -> None:
    buckets = (rows["search"] % BUCKETS).astype(np.uint16)
    data = rows[np.argsort(buckets, kind="stable")].tobytes()
    sizes = np.bincount(buckets) * _ROW.itemsize
    for bucket, (size, end) in enumerate(zip(sizes.tolist(), sizes.cumsum().tolist(), strict=True)):
        if size:
            spill.add(bucket, data[end - size : end])


def _count(rows: NDArray[np.void], tally: ClickTally, options: ReadOptions) -> None:
    rows = rows[np.lexsort((rows["pair"] * (MAX_POSITION + 1) + rows["position"], rows["search"]))]
    changed = {name: rows[name][1:] != rows[name][:-1] for name in ("search", "pair", "position")}
    starts = np.flatnonzero(np.r_[True, changed["search"] | changed["pair"] | changed["position"]])
    tally.searches += 1 + int(changed["search"].sum())
    if len(starts) < len(rows):
        tally.skipped["repeated rows"] += len(rows) - len(starts)
    taken = np.bitwise_or.reduceat(rows["taken"], starts)
    tally.count(rows["pair"][starts], rows["position"][starts], options.gains(taken))
