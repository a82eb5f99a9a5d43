"""What groups were due and received over time, and one group's statement."""

from typing import Any

import numpy as np
import pandas as pd

from reranker.audit.arrays import sums
from reranker.audit.measures.rates import GroupRates
from reranker.audit.measures.tally import split_keys
from reranker.audit.rules import DAY, HOUR, WEEK
from reranker.core.measures import ratio

# Each divides the next. The first that gives few enough periods is used.
WIDTHS = [HOUR, 6 * HOUR, DAY, WEEK, 4 * WEEK, 52 * WEEK]
MAX_PERIODS = 48
MONDAY = 4 * DAY  # the first one of 1970
BOOKS = ["due", "received"]
QUERIES_LISTED = 100


def timeline(rates: GroupRates) -> pd.DataFrame | None:
    """A row for each period and group, with its share of what a policy promised and delivered."""
    hours = _hours(rates)
    hours = hours[hours["start"] + HOUR > rates.source.rules.start]
    if hours.empty or rates.members.is_crowded:
        return None
    span = np.ptp(hours["start"])
    width = next((width for width in WIDTHS if span < width * MAX_PERIODS), WIDTHS[-1])
    rows = hours.assign(start=_start(hours["start"], width)).groupby(["start", "group"]).sum()
    shares = rows / rows.groupby("start").transform("sum")
    shares["delivered"] = shares["delivered"].fillna(shares["received"])
    table = shares.reset_index().assign(attribute=rates.members.attribute, seconds=width)
    by_hour = rates.tally.get("hours", rates.stage)
    searches = pd.Series(by_hour["searches"]).groupby(_start(by_hour.keys * HOUR, width)).sum()
    table["searches"] = searches[table["start"]].to_numpy(np.int64)
    table["start"] = pd.to_datetime(table["start"], unit="s", utc=True)
    table["group"] = [rates.names[group] for group in table["group"]]
    return table[["attribute", "start", "seconds", "group", "searches", "promised", "delivered"]]


def against_last(rates: GroupRates) -> pd.DataFrame | None:
    """The part of its due that each group, and each pool, got in this period and the one before.

    Without a stated period, these are the last seven days and the seven before.
    """
    hours, rules = _hours(rates), rates.source.rules
    start, earlier = rules.start, rules.earlier_start
    if rules.since is None:
        start = (hours["start"].max() // DAY + 1) * DAY - WEEK
        earlier = start - WEEK
    now = hours["start"] + HOUR > start
    before = ~now & (hours["start"] >= earlier // DAY * DAY)
    if not before.any():
        return None
    table = pd.DataFrame(index=rates.names)
    for name, chosen in (("now", hours[now]), ("before", hours[before])):
        groups = chosen["group"].to_numpy()
        due, received = (sums(groups, chosen[key].to_numpy(), rates.size) for key in BOOKS)
        table[name] = ratio(rates.with_pools(received), rates.with_pools(due))
    return table


def statement(rates: GroupRates, group: int) -> dict[str, Any]:
    """What one group was due and received: in all, by week, and where it is owed most."""
    hours = _hours(rates)
    hours = hours[hours["group"] == group]
    weeks = hours.groupby(_start(hours["start"], WEEK))[["count", *BOOKS]].sum()
    weeks.index = pd.to_datetime(weeks.index, unit="s").strftime("%Y-%m-%d").rename("week")
    cells = rates.tally.get("queries", rates.stage, rates.members.attribute)
    queries, groups = split_keys(cells.keys)
    its = np.flatnonzero(groups == group)
    its = its[np.argsort((cells["received"] - cells[rates.due])[its], kind="stable")]
    by_query = rates.source.query_names.take(queries[its])
    columns = {"searches": "searches", "due": rates.due, "received": "received"}
    by_query = by_query.assign(**{name: cells[key][its] for name, key in columns.items()})
    return {
        "group": rates.names[group],
        "documents": int(rates.documents[group]),
        "searches": int(by_query["searches"].sum()),
        **{name: by_query[name].sum() for name in BOOKS},
        "by_week": weeks.reset_index().to_dict("records"),
        "queries": len(by_query),
        "by_query": by_query.head(QUERIES_LISTED).to_dict("records"),
    }


def _hours(rates: GroupRates) -> pd.DataFrame:
    sums = rates.tally.get("hours", rates.stage, rates.members.attribute)
    hours, groups = split_keys(sums.keys)
    columns = {name: sums[name] for name in ("count", "received", "promised", "delivered")}
    columns["due"] = sums[rates.due]
    return pd.DataFrame({"start": hours * HOUR, "group": groups, **columns})


def _start(seconds: Any, width: int) -> Any:
    """The start of the period that each time is in. Weeks start on Mondays."""
    return seconds - (seconds - MONDAY) % width
