"""Count a log on Dask: a task reads each part, and records are shuffled by query_id and joined."""

from collections.abc import Sequence
from functools import partial, reduce
from pathlib import Path

import pandas as pd
import pyarrow as pa

from reranker.clicks.database import temporary_database
from reranker.clicks.join import finish_counting
from reranker.clicks.sources import Part, read_parts
from reranker.clicks.tally import ClickTally, ReadOptions
from reranker.core.scheduler import connected

_MERGED_AT_ONCE = 8

# Dask shuffles one table, and no lists. Records go back in the order that one machine reads them.
_TAKE_OUT = """
SELECT query_id, qid, time, to_json(ids)::TEXT AS ids, above, rowid AS arrival FROM pages
UNION ALL BY NAME SELECT *, rowid AS arrival FROM events
"""
_PUT_BACK = """
INSERT INTO pages SELECT query_id, qid, time, ids::JSON::TEXT[], above, true
FROM records WHERE action IS NULL ORDER BY part, arrival;
INSERT INTO events SELECT query_id, qid, time, action, object_id, ordinal
FROM records WHERE action IS NOT NULL ORDER BY part, arrival;
"""


def tally_on_dask(parts: Sequence[Part], options: ReadOptions, scheduler: str) -> ClickTally:
    with connected(scheduler) as client:
        import dask
        import dask.dataframe

        parts = [part.absolute() if isinstance(part, Path) else part for part in parts]
        first = [
            dask.delayed(partial(_read, [part], options), nout=2)(number)
            for number, part in enumerate(parts)
        ]
        with dask.config.set({"dataframe.convert-string": False}):
            _, no_records = _read([], options, 0)
            records = dask.dataframe.from_delayed([one for _, one in first], meta=no_records)
            shuffled = records.shuffle("query_id")
            pieces = shuffled.to_delayed(optimize_graph=False)
            tallies = [tally for tally, _ in first]
            tallies += [dask.delayed(partial(_join, options))(piece) for piece in pieces]
            while len(tallies) > 1:
                starts = range(0, len(tallies), _MERGED_AT_ONCE)
                tallies = [
                    dask.delayed(_merge)(tallies[at : at + _MERGED_AT_ONCE]) for at in starts
                ]
            tally: ClickTally = client.compute(tallies[0]).result()
    return tally


def _read(parts: list[Part], options: ReadOptions, number: int) -> tuple[ClickTally, pd.DataFrame]:
    """What one part tells by itself, and its UBI records, which need those of the other parts."""
    with temporary_database() as database:
        tally = read_parts(parts, database, options)
        records = pa.table(database.sql(_TAKE_OUT))
        database.execute("DELETE FROM pages; DELETE FROM events")
        finish_counting(database, tally, options)
    return tally, records.to_pandas(types_mapper=pd.ArrowDtype).assign(part=number)


def _join(options: ReadOptions, records: pd.DataFrame) -> ClickTally:
    tally = ClickTally()
    with temporary_database() as database:
        database.register("records", pa.table(records))
        database.execute(_PUT_BACK)
        finish_counting(database, tally, options)
    return tally


def _merge(tallies: list[ClickTally]) -> ClickTally:
    # Into a new one, since Dask may hand the same inputs to a retry.
    return reduce(ClickTally.merge, tallies, ClickTally())
