"""Read only the clicks of a log, for those who already know what each search showed."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from indexer.errors import EvenrankError
from reranker.clicks.sources import Log, find_parts, ubi_lines
from reranker.clicks.tally import ReadOptions, actions_seen
from reranker.clicks.ubi import decode_record
from reranker.impressions import UNREADABLE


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
