"""What a reader must know about the data behind any audit."""

from collections.abc import Iterator

from reranker.audit.estimates import MIN_QUERIES, Estimates
from reranker.audit.tally import Tally
from reranker.audit.wording import counted, percent

MANY_UNKNOWN = 0.2
FEW_JUDGED = 0.8


def common_notes(tally: Tally, estimates: Estimates, min_count: int) -> Iterator[str]:
    if (tally.queries > 0).sum() < MIN_QUERIES:
        yield f"There are no intervals: they need at least {MIN_QUERIES} distinct queries."
    unknown = estimates.unknown.set_index("attribute")["count"].loc[[tally.primary]].iloc[0]
    if unknown > MANY_UNKNOWN * tally.rows:
        yield (
            f"{percent(unknown / tally.rows)} of the results have no known group. They keep their "
            "ranks and are in no ratio, so the finding covers only the rest."
        )
    if (estimates.by_group["count"].between(1, min_count - 1)).any():
        yield f"Groups with fewer than {min_count:,} results are listed but not compared."
    judged = estimates.overall["judged_share"].min()
    if judged < FEW_JUDGED:
        yield (
            f"As little as {percent(judged)} of the top results are judged. "
            "The others count as not relevant."
        )
    unrated = tally.queries.sum() - estimates.overall["judged_queries"].iloc[0]
    if unrated and estimates.overall["judged_share"].notna().any():
        yield (
            f"Relevance leaves out {counted(unrated, 'query', 'queries')} with nothing relevant."
        )
