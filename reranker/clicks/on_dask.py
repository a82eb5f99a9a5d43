"""Count a log on Dask: a task reads each part, and records are dealt out by query_id and joined."""

from collections.abc import Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import pyarrow as pa

from reranker.clicks.database import insert, temporary_database
from reranker.clicks.join import finish_counting
from reranker.clicks.sources import Part, read_parts
from reranker.clicks.tally import ClickTally, ReadOptions
from reranker.core.scheduler import connected

Records = dict[str, pa.Table]  # by the database's table

_MAX_JOINS = 100  # each takes a share of every part
_MERGED_AT_ONCE = 8


def tally_on_dask(parts: Sequence[Part], options: ReadOptions, scheduler: str) -> ClickTally:
    with connected(scheduler) as client:
        from dask.delayed import delayed

        parts = [part.absolute() if isinstance(part, Path) else part for part in parts]
        joins = min(len(parts), _MAX_JOINS)
        read = [delayed(partial(_read, part, options), nout=1 + joins)(joins) for part in parts]
        tallies, *shares = map(list, zip(*read, strict=True))
        tallies += [delayed(partial(_join, options))(share) for share in shares]
        while len(tallies) > 1:
            starts = range(0, len(tallies), _MERGED_AT_ONCE)
            tallies = [delayed(_merge)(tallies[at : at + _MERGED_AT_ONCE]) for at in starts]
        tally: ClickTally = client.compute(tallies[0]).result()
    return tally


def _read(part: Part, options: ReadOptions, joins: int) -> list[Any]:
    """The tally of what one part tells by itself, and then its UBI records for each join."""
    shares: list[Records] = [{} for _ in range(joins)]
    with temporary_database() as database:
        tally = read_parts([part], database, options)
        for table in ("pages", "events"):
            for at, share in enumerate(shares):
                rows = f"FROM {table} WHERE hash(query_id) % {joins} = {at}"
                share[table] = pa.table(database.sql(rows))
            database.execute(f"DELETE FROM {table}")
        finish_counting(database, tally, options)
    return [tally, *shares]


def _join(options: ReadOptions, share: list[Records]) -> ClickTally:
    tally = ClickTally()
    with temporary_database() as database:
        for records in share:  # in the order that one machine reads them
            for table, rows in records.items():
                insert(database, table, rows)
        finish_counting(database, tally, options)
    return tally


def _merge(tallies: list[ClickTally]) -> ClickTally:
    # Into a new one, since Dask may hand the same inputs to a retry.
    return reduce(ClickTally.merge, tallies, ClickTally())
