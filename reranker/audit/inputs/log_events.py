"""What visitors did on the pages of a log."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from indexer.errors import EvenrankError, did_you_mean
from reranker.audit.wording import counted, percent
from reranker.impressions import Impression

CLICK = "click"
MANY_UNMATCHED = 0.1


class LogEvents:
    """The events of `actions`, of which the first is always a click."""

    def __init__(self, logs: Sequence[Path], events: Sequence[Path], named: Sequence[str]) -> None:
        from reranker.clicks.events import join_events

        asked = [name.strip().casefold() for name in named]
        self.actions = list(dict.fromkeys([CLICK, *asked]))
        joined = join_events([*logs, *events], self.actions)
        for action in asked or [CLICK]:
            if not joined.actions[action]:
                raise EvenrankError(
                    f"No event is a {action!r}.{did_you_mean(action, joined.actions)} "
                    f"Actions seen: {', '.join(joined.actions) or 'none'}."
                )
        self._by_search: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        columns = (joined.table[name].tolist() for name in ("query_id", "position", "action"))
        for query_id, position, action in zip(*columns, strict=True):
            self._by_search[query_id].append((position - 1, action))

        matched = len(joined.table) + joined.left_out
        total = matched + joined.unmatched
        self.note = f"{matched:,} of {counted(total, 'event')} matched a result that was shown."
        if joined.left_out:
            self.note += f" {joined.left_out:,} are left out: the visitor chose the sort."
        self.warning = ""
        if joined.unmatched > MANY_UNMATCHED * total:
            self.warning = (
                f"Only {percent(matched / total)} of the events matched a search in the log. "
                "Check that events carry the search's query_id and the result's id."
            )

    def take(self, record: Impression) -> list[tuple[int, str]]:
        """The rank and action of each event on a page. A page that is loaded again has none."""
        events = self._by_search.pop(record.query_id, [])
        start = record.evenrank.offset
        ranks = range(start, start + len(record.query_response_hit_ids))
        if others := [event for event in events if event[0] not in ranks]:
            self._by_search[record.query_id] = others
        return [event for event in events if event[0] in ranks]
