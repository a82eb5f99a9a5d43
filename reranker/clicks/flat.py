"""Count a flat log: one row per shown result."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from indexer.basics.fields import name_key
from indexer.basics.groups import folded
from indexer.errors import EvenrankError
from indexer.formats.numbers import NotNumbers
from reranker.clicks.database import Database, insert, number
from reranker.clicks.tally import MAX_POSITION, ClickTally, ReadOptions, by_pair, hashes
from reranker.core.measures import Floats
from reranker.tables import cells
from reranker.tables.leaks import ENOUGH, OF_THE_SEARCH, known_only_after_search, leaking_columns
from reranker.tables.names import DISPLACED, is_group, may_be_feature

REQUIRED = ("qid", "docno", "position")
USUAL_ACTIONS = ("click", "add_to_cart", "apply", "purchase", "view", "watch")
SEARCH_FACTS = ("timestamp", "request_id", "session_id", "client_id", "user_id", "visitor_id")

_ROWS = "CREATE TABLE shown (search UBIGINT, pair UBIGINT, position SMALLINT, actions USMALLINT)"
# Looking for repeated rows is slow. A search whose positions all set different bits has none.
_COUNT = """
CREATE TABLE flat_searches AS
SELECT search, count(*) > bit_count(bit_or(1::UBIGINT << (position % 64)::UBIGINT)) AS may_repeat
FROM shown GROUP BY search;
CREATE TABLE merged AS
SELECT search, pair, position, bit_or(actions) AS actions, count(*) - 1 AS repeats
FROM shown WHERE search IN (SELECT search FROM flat_searches WHERE may_repeat) GROUP BY ALL;
INSERT INTO counts
SELECT pair, position, count(*), count(*) FILTER (actions > 0), fsum({gain})
FROM (FROM shown ANTI JOIN merged USING (search) UNION ALL BY NAME FROM merged) GROUP BY ALL;
"""
# Searches with more documents than positions, and none twice, as a page shown again would have.
_OVERFULL = """
SELECT count(*) FROM (SELECT search FROM merged WHERE search IN
(SELECT search FROM merged GROUP BY search HAVING max(position) BETWEEN 2 AND count(*) - 2)
GROUP BY search HAVING count(DISTINCT pair) = count(*))
"""


def count_flat(
    batches: Iterable[pd.DataFrame],
    source: str,
    database: Database,
    tally: ClickTally,
    options: ReadOptions,
) -> None:
    """Rows of one file that repeat a search, document and position count once."""
    database.execute(_ROWS)
    done, is_checked = 0, False
    for batch in batches:
        batch.index = pd.RangeIndex(done + 1, done + 1 + len(batch))
        done += len(batch)
        positions = _positions(batch["position"], source, options.position_base)
        if (blank := np.isnan(positions)).any():
            tally.skipped["rows without a position"] += int(blank.sum())
            batch, positions = batch[~blank], positions[~blank]
        if "query" in batch:
            batch = batch.assign(qid=_qids(batch))
        features = _features(batch, tally, options)
        kept = ["qid", "docno", "query", *filter(is_group, batch.columns), "score", *features]
        described = by_pair(batch[[name for name in kept if name in batch]])
        pairs, actions = described.index.to_numpy(), _actions(batch, source, tally, options)
        clicked, searches = actions > 0, _searches(batch)
        if not is_checked and min(clicked.sum(), (~clicked).sum()) >= ENOUGH:
            tested = batch[[name for name in features if name not in options.keep]]
            tally.left_out |= leaking_columns(tested, clicked, (pairs, positions, searches))
            is_checked = True
        tally.describe(described)
        rows = {"search": searches, "pair": pairs, "position": positions.astype(np.int16)}
        insert(database, "shown", rows | {"actions": actions})

    pa.default_memory_pool().release_unused()  # before the database needs most
    database.execute(_COUNT.format(gain=options.gain_sql))
    in_file = number(database, "SELECT count(*) FROM flat_searches")
    if (overfull := number(database, _OVERFULL)) > in_file / 50:
        raise EvenrankError(
            f"In {source}, positions start again within {overfull:,} searches. Give each row its "
            "position in the whole list, or name the page's number with --column page=COLUMN."
        )
    tally.searches += in_file
    tally.skipped += Counter({"repeated rows": number(database, "SELECT sum(repeats) FROM merged")})
    database.execute("DROP TABLE shown; DROP TABLE flat_searches; DROP TABLE merged")


def _qids(batch: pd.DataFrame) -> pd.Series:
    """A query's text that serves as its id is folded, as in UBI records."""
    is_text = batch["qid"] == batch["query"]
    texts = batch["qid"][is_text].astype("category")
    return batch["qid"].mask(is_text, texts.map(folded).astype("str"))


def _features(batch: pd.DataFrame, tally: ClickTally, options: ReadOptions) -> list[str]:
    """The columns that play no other part, less those that their names rule out."""
    for name in (name for name in ("label", "rank") if name in batch):
        tally.left_out[name] = "the clicks and their positions take its place"
    for attribute in options.derived.values():
        if DISPLACED + attribute.field in batch:
            tally.left_out[attribute.field] = "the groups are ranges of it"
    features = []
    for name in filter(may_be_feature, map(str, batch.columns)):
        if name == "position" or name.casefold() in options.actions or name in tally.left_out:
            continue
        if name not in options.keep and (reason := _why_no_feature(name, batch[name])):
            tally.left_out[name] = reason
        else:
            features.append(name)
    return features


def _why_no_feature(name: str, column: pd.Series) -> str | None:
    """As far as a column's name and type tell."""
    if name_key(name) in map(name_key, SEARCH_FACTS):
        return OF_THE_SEARCH
    if name_key(name) in map(name_key, USUAL_ACTIONS) or known_only_after_search(name):
        return "its name says that it is known only after the search"
    if column.dtype.kind not in "iufb" and not isinstance(column.dtype, pd.StringDtype):
        return "it holds neither numbers nor text"
    return None


def _positions(column: pd.Series, source: str, base: int | None) -> Floats:
    first = 1 if base is None else base
    positions = _numbers(column, source) + (1 - first)
    wrong = (positions < 1) | (positions > MAX_POSITION) | (positions > np.floor(positions))
    if wrong.any():
        row = column.index[wrong][0]
        advice = " If yours start at 0, add --position-base 0." if positions[wrong][0] == 0 else ""
        raise EvenrankError(
            f"{source}, row {row}: the position is {column[row]}, but positions are whole numbers "
            f"from {first} to {MAX_POSITION:,}.{advice}"
        )
    return positions


def _searches(batch: pd.DataFrame) -> NDArray[np.uint64]:
    """A row without a search_id is a search of its own."""
    alone = pd.util.hash_array(batch.index.to_numpy())
    if "search_id" not in batch:
        return alone
    return np.where(batch["search_id"].isna(), alone, hashes(batch, "search_id", "qid"))


def _actions(
    batch: pd.DataFrame, source: str, tally: ClickTally, options: ReadOptions
) -> NDArray[np.uint16]:
    columns = {str(name).casefold(): name for name in batch.columns}
    if columns.keys().isdisjoint(options.actions):
        raise EvenrankError(
            f"{source} has no column {' or '.join(map(repr, options.actions))}. Name the one that "
            f"holds clicks with --action. Columns: {', '.join(map(str, batch.columns))}."
        )
    actions = np.zeros(len(batch), np.uint16)
    for bit, action in enumerate(options.actions):
        if action in columns:
            counts = _numbers(batch[columns[action]], source)
            # A search may click twice. With no search, such a number is the total of many.
            if (wrong := (counts < 0) | ((counts > 1) & ("search_id" not in batch))).any():
                raise EvenrankError(
                    f"{source}, row {batch.index[wrong][0]}: {action!r} is {counts[wrong][0]:g}. "
                    "Write 1 or 0, with a row for each time that a result was shown."
                )
            happened = counts > 0
            actions[happened] |= 1 << bit
            tally.actions[action] += int(happened.sum())
    return actions


def _numbers(column: pd.Series, source: str) -> Floats:
    try:
        return cells.read_numbers(column).to_numpy(np.float64)
    except NotNumbers as error:
        row = column.index[error.position]
        raise EvenrankError(f"{source}, row {row}, column {column.name!r}: {error}") from None
