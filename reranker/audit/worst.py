"""Find, in each query, the group that falls furthest below its share of the exposure."""

import numpy as np
import pandas as pd

from reranker.audit.tally import Detail
from reranker.measures import ratio

# A log may hold any number of queries, so only the most searched are followed.
MAX_PAIRS = 50_000


def exposure_owed(detail: Detail) -> pd.DataFrame:
    """For each pair of a query and a group: the exposure that parity would give, and the rest."""
    cells = detail.cells
    columns = {
        "query": cells.queries,
        "group": pd.array(cells.members.names, dtype="str").take(cells.groups),
        "due": detail.available * cells.counts / cells.known,
        "got": detail.exposure,
        "available": detail.available,
    }
    return pd.DataFrame(columns, copy=False)


def merge_owed(earlier: pd.DataFrame | None, later: pd.DataFrame) -> pd.DataFrame:
    both = pd.concat([earlier, later]) if earlier is not None else later
    merged = both.groupby(["query", "group"], sort=False, as_index=False).sum()
    return merged.nlargest(MAX_PAIRS, "available") if len(merged) > MAX_PAIRS else merged


def most_lost(owed: pd.DataFrame) -> pd.DataFrame:
    """One row for each query that has a known group, indexed by query."""
    queries, distinct = pd.factorize(owed["query"])
    lost = (owed["due"] - owed["got"]).to_numpy()
    most = np.full(len(distinct), -np.inf)
    np.maximum.at(most, queries, lost)
    candidates = np.flatnonzero(lost == most[queries])
    chosen = np.empty(len(distinct), dtype=np.int64)
    chosen[queries[candidates]] = candidates
    worst = owed.take(chosen)
    available = worst["available"].to_numpy()
    columns = {
        "group": worst["group"].array,
        "share": ratio(worst["due"].to_numpy(), available),
        "exposure_share": ratio(worst["got"].to_numpy(), available),
        "exposure_lost": np.maximum(most, 0),
    }
    return pd.DataFrame(columns, index=distinct)
