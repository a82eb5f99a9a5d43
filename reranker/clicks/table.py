"""From logs to a training table."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from msgspec import UNSET
from msgspec.structs import replace
from tqdm import tqdm

from indexer.errors import EvenrankError, did_you_mean
from reranker.clicks.database import temporary_database
from reranker.clicks.features import with_features
from reranker.clicks.join import finish_counting
from reranker.clicks.position_bias import (
    DEFAULT_CLIP,
    PositionBias,
    corrected_labels,
    first_page,
    fit_position_bias,
)
from reranker.clicks.sources import Log, find_parts, read_parts
from reranker.clicks.tally import ClickTally, ReadOptions
from reranker.config import Settings
from reranker.core.measures import Floats
from reranker.core.policy import position_weights
from reranker.features import LoggedAttention, Provenance
from reranker.tables import standardize
from reranker.tables.leaks import ENOUGH
from reranker.tables.names import is_group, may_be_feature

logger = logging.getLogger(__name__)

DEFAULT_CURVE = "1/log2(1+rank)"


@dataclass(frozen=True)
class ClickTable:
    """What `click_table` made of a log."""

    table: pd.DataFrame  # one row per query and document that was shown
    bias: PositionBias
    provenance: Provenance
    searches: int
    shown: int  # results
    clicks: int  # results that drew a counted action
    skipped: dict[str, int]  # by what was skipped and why
    left_out: dict[str, str]  # a flat log's columns that did not become features, and why
    # The first page's, for the fair stage. The rest holds only for those who open a later page.
    attention: list[float]

    def summary(self) -> str:
        """What was used, what was skipped and why, and where the attention comes from."""
        features = ", ".join(filter(may_be_feature, self.table.columns))
        left_out = [f"Left out the column {name!r}: {why}." for name, why in self.left_out.items()]
        if left_out:
            left_out.append("If one of those is known before the search, name it with --keep.")
        return "\n".join(
            [
                f"Used {self.searches:,} searches: {self.shown:,} results shown, "
                f"{self.clicks:,} clicked.",
                *(f"Skipped {count:,} {what}." for what, count in self.skipped.items()),
                *_describe_bias(self.bias),
                f"Table: {len(self.table):,} rows, {self.table['qid'].nunique():,} queries. "
                f"Features: {features or 'none'}.",
                *left_out,
            ]
        )


def click_table(
    logs: Log | Iterable[Log],
    *,
    actions: Mapping[str, float] | None = None,
    attention: str | Sequence[float] | None = None,
    clip: float = DEFAULT_CLIP,
    position_base: int | None = None,
    columns: Mapping[str, str] | None = None,
    groups: Sequence[str] = (),
    keep: Sequence[str] = (),
    settings: Settings | None = None,
    index: str | None = None,
    scheduler: str | None = None,
) -> ClickTable:
    """Label each shown document by its clicks, corrected for where it was shown.

    Args:
        logs: files, folders, flat pandas or polars tables, or `LogIndex`es.
        actions: the weight of each action that counts. The default is `{"click": 1}`.
        attention: the position bias, stated in place of an estimate.
        clip: no rank counts as seen less often than this. 1 turns the correction off.
        position_base: whether a flat log's positions, or impression events', start at 0 or 1.
        columns: a flat log's own name for a standard column, as in `{"docno": "sku"}`.
        groups: a flat log's group columns, if they are not called `group`.
        keep: a flat log's columns that are features, though they look like outcomes.
        settings: with these, the features and groups that the log lacks are fetched.
        index: the configured index that was searched, if there are several.
        scheduler: the address of a Dask scheduler, whose workers then read the logs.

    Returns:
        The training table, the position bias, and counts of what was used and skipped.
    """
    if not 0 < clip <= 1:
        raise EvenrankError(f"`clip` must be above 0 and at most 1, not {clip}.")
    position_weights(attention, 1, None)  # a bad curve is refused before the long read
    weights = {"click": 1.0} if actions is None else actions
    weights = {name.strip().casefold(): weight for name, weight in weights.items()}
    indices = settings.indices.values() if settings else ()
    derived = {name: one.derived[name] for one in indices for name in groups if name in one.derived}
    options = ReadOptions(weights, position_base, index, columns or {}, groups, keep, derived)
    parts = find_parts(logs, options)
    if scheduler:
        from reranker.clicks.on_dask import tally_on_dask

        tally = tally_on_dask(parts, options, scheduler)
    else:
        with temporary_database() as database:
            tally = read_parts(tqdm(parts, "Reading", leave=False, disable=None), database, options)
            finish_counting(database, tally, options)
    _check_usable(tally, options)
    table, counts = tally.table_and_counts()

    pair, position, shown, clicks, _ = (column.to_numpy() for _, column in counts.items())
    bias = fit_position_bias(pair, position, shown, clicks, attention)
    table["label"] = corrected_labels(counts, bias.attention, clip)
    logged, seen = _logged_order(counts, bias, tally.searches)
    table = table.assign(**logged)
    table, provenance = with_features(table, tally, parts, settings, index)
    names = sorted({*tally.categories, *(provenance.categories or ())})
    provenance = replace(provenance, shown_only=True, categories=names or UNSET, attention=seen)
    first = ["qid", "query", "docno", "label", *logged, *filter(is_group, table.columns)]
    order = [name for name in dict.fromkeys([*first, *table.columns]) if name in table]
    table = table[order].reset_index(drop=True)
    # Standardizing would take a category such as "12" for a number.
    categories = {name: table[name] for name in names if name in table}
    table = standardize(table).assign(**categories)
    return ClickTable(
        provenance.attach(table),
        bias,
        provenance,
        tally.searches,
        int(shown.sum()),
        int(clicks.sum()),
        dict(sorted(tally.skipped.items(), key=lambda item: (-item[1], item[0]))),
        tally.left_out,
        bias.attention[: first_page(position, shown)].tolist(),
    )


def _logged_order(
    counts: pd.DataFrame, bias: PositionBias, searches: int
) -> tuple[dict[str, Floats], LoggedAttention]:
    """What `train` needs to tell whether its model would earn more clicks than the log did."""
    pair, position, shown, clicks, gain = (column.to_numpy() for _, column in counts.items())
    curve, error = bias.with_doubt()
    looks = shown * curve[position - 1]
    columns = {
        "logged_rank": np.bincount(pair, shown * position) / np.bincount(pair, shown),
        "logged_clicks": np.bincount(pair, gain) * (clicks.sum() / gain.sum()),
        "logged_looks": np.bincount(pair, looks),
    }
    by_rank = np.bincount(position - 1, looks) / searches
    # Rounding hides the order of summation, so that equal records give equal tables.
    seen = LoggedAttention(by_rank.round(9).tolist(), error.round(9).tolist())
    return {name: column.round(9) for name, column in columns.items()}, seen


def _check_usable(tally: ClickTally, options: ReadOptions) -> None:
    skipped = "".join(f"\n  skipped {n:,} {what}" for what, n in tally.skipped.most_common())
    if tally.first_unreadable:
        logger.warning("The first record that could not be read: %s", tally.first_unreadable)
    if len(tally.indices) > 1:
        raise EvenrankError(
            f"The log has searches on {', '.join(sorted(tally.indices))}. Choose one with --index."
        )
    seen = [name for name, count in tally.actions.most_common() if count]
    absent = [name for name in options.actions if name not in seen]
    if seen and len(absent) == len(options.actions):
        commonest = ", ".join(f"{name[:40]!r} ({tally.actions[name]:,})" for name in seen[:30])
        raise EvenrankError(
            f"No event has the action {' or '.join(map(repr, absent))}."
            f"{did_you_mean(absent[0], seen)} Actions seen: {commonest}. Choose with --action NAME."
        )
    if tally.counts.empty:
        problem = "shows no results" if skipped or seen else "is empty"
        raise EvenrankError(
            f"The log {problem}. Give both the searches and their events, or a flat table.{skipped}"
        )
    shown, clicks = tally.counts[["shown", "clicks"]].sum()
    if clicks == shown >= ENOUGH:
        raise EvenrankError(
            f"All {shown:,.0f} results have a click. Add those that were shown and not clicked."
        )
    if not clicks:
        raise EvenrankError(
            f"None of the {shown:,.0f} results shown has a click. Give the events too "
            f"(a file, or --ubi-index ubi_events), and check their query_id and object_id.{skipped}"
        )
    for name in absent:
        logger.warning("No event has the action %r.%s", name, did_you_mean(name, seen))


def _describe_bias(bias: PositionBias) -> list[str]:
    top = " ".join(f"{weight:.3g}" for weight in bias.attention[:10])
    curve = f"Attention by rank: {top}{' ...' if len(bias.attention) > 10 else ''}"
    if bias.reason:
        return [
            f"The log cannot identify position bias: {bias.reason}. "
            f"Assuming {DEFAULT_CURVE}; state another curve with --attention.",
            curve,
        ]
    if not bias.estimated.any():
        return ["Position bias is as stated.", curve]
    margin = np.expm1(1.96 * bias.error[:10].max())
    lines = [
        f"Position bias is estimated from the log, within about {margin:.0%} on the top ranks."
    ]
    assumed = np.flatnonzero(~bias.estimated[1:]) + 2
    if len(assumed):
        lines.append(
            f"The log cannot identify the fall to {len(assumed):,} of {len(bias.attention):,} "
            f"ranks, the first being rank {assumed[0]}; there it follows {DEFAULT_CURVE}."
        )
    return [*lines, curve]
