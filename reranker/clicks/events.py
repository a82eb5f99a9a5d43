"""Give each event of a log its search and position, for those who count events themselves."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from reranker.clicks.database import temporary_database
from reranker.clicks.join import ON_SKIPPED_SEARCHES, REPEATED_EVENTS, match_events
from reranker.clicks.sources import Log, find_parts, read_parts
from reranker.clicks.tally import ReadOptions


@dataclass(frozen=True)
class JoinedEvents:
    """The events of a log, each with the result that it is about."""

    table: pd.DataFrame  # `query_id`, `docno`, `position` from 1, and `action`; repeats count once
    unmatched: int  # events of these actions that name no logged search, or no hit that it showed
    left_out: int  # events on searches that do not count, such as those sorted by price
    actions: Counter[str]  # how many events of every action were read


def join_events(logs: Log | Iterable[Log], actions: Iterable[str] = ("click",)) -> JoinedEvents:
    """Match the events of `actions` to the searches of `logs`, as `click_table` does."""
    options = ReadOptions({name.strip().casefold(): 1.0 for name in actions})
    with temporary_database() as database:
        tally = read_parts(find_parts(logs, options), database, options)
        skipped = match_events(database, options)
        events = database.sql(
            "SELECT query_id, docno, position::BIGINT AS position, action FROM matches "
            "GROUP BY query_id, qid, docno, position, action ORDER BY ALL"
        )
        table = pa.table(events).to_pandas()
    names = {1 << bit: name for bit, name in enumerate(options.actions)}
    table["action"] = table["action"].map(names).astype("str")
    used, left_out = len(table) + skipped[REPEATED_EVENTS], skipped[ON_SKIPPED_SEARCHES]
    unmatched = sum(tally.actions[name] for name in options.actions) - used - left_out
    return JoinedEvents(table, unmatched, left_out, tally.actions)
