"""Read only the clicks of a log, for those who already know what each search showed."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from indexer.errors import EvenrankError
from reranker.clicks.intake import Intake
from reranker.clicks.join import join
from reranker.clicks.sources import Log, find_parts, read_part, ubi_lines
from reranker.clicks.spill import temporary_spill
from reranker.clicks.tally import ClickTally, ReadOptions, actions_seen
from reranker.clicks.ubi import decode_record
from reranker.impressions import UNREADABLE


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
    tally = ClickTally()
    tally.events = []
    with temporary_spill() as spill:
        intake = Intake(tally, spill, options)
        for part in find_parts(logs, options):
            read_part(part, tally, intake, options)
        join(spill, tally, options)
    table = pd.DataFrame(tally.events, columns=["query_id", "docno", "position", "action"])
    left_out = tally.skipped["events on searches that were skipped"]
    used = len(table) + tally.skipped["repeated events"]
    unmatched = sum(tally.actions[name] for name in options.actions) - used - left_out
    return JoinedEvents(table, unmatched, left_out, tally.actions)


def read_clicks(logs: Log | Iterable[Log]) -> dict[str, set[str]]:
    """The ids that were clicked, for each `query_id`.

    `logs` hold UBI events, in any form that `click_table` reads. Other records, and other actions
    than `click`, are passed over. Raises `EvenrankError` if there is no click at all.
    """
    options = ReadOptions({"click": 1.0})
    clicks: defaultdict[str, set[str]] = defaultdict(set)
    actions: Counter[str] = Counter()
    for part in find_parts(logs, options):
        lines = ubi_lines(part, options)
        if lines is None:
            raise EvenrankError(
                f"{part if isinstance(part, Path) else 'The table'} holds no UBI events. "
                "Each needs `action_name`, `query_id` and `event_attributes.object.object_id`."
            )
        for _, line in lines:
            with suppress(*UNREADABLE):
                record = decode_record(line)
                if record.action is None:
                    continue
                actions[record.action] += 1
                if record.action == "click" and record.names_a_hit:
                    clicks[str(record.query_id)].add(str(record.target.object_id))
    if not clicks:
        raise EvenrankError(
            "No event is a 'click' with a query_id and an object_id. "
            f"Actions seen: {actions_seen(actions)}."
        )
    return dict(clicks)
