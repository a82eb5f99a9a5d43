"""Decide where a click table's features come from: the log, the index, or both."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from indexer.errors import EvenrankError
from reranker.clicks.sources import Part
from reranker.clicks.tally import ClickTally
from reranker.config import Settings
from reranker.features import ENGINE_SCORE, FieldFeature, Provenance, parse_feature
from reranker.tables import feature_names, join_groups

if TYPE_CHECKING:
    from reranker.engine.retrieval import Retriever

logger = logging.getLogger(__name__)


def with_features(
    table: pd.DataFrame,
    tally: ClickTally,
    parts: Sequence[Part],
    settings: Settings | None,
    index: str | None,
) -> tuple[pd.DataFrame, Provenance]:
    """The rows that have features, if any do, and how those were computed."""
    served = bool(tally.indices) and ENGINE_SCORE in table
    if settings is None:
        ask_index = False
    elif tally.indices:
        index = next(iter(tally.indices))
        ask_index = index in settings.indices
    else:
        ask_index = bool(index) or ("query" in table and not _has_features(table))

    if settings and ask_index:
        table, provenance = _from_index(table, tally, settings, index, served)
    else:
        stored = [Provenance.beside(part) for part in parts if isinstance(part, Path)]
        provenance = next((one for one in stored if one != Provenance()), Provenance())
        if not _has_features(table):
            logger.warning(
                "The log holds no features, so the table cannot train a model yet. To get them "
                "from the index, run `evenrank init`, then this command again."
            )
        if settings and not (tally.indices or "group" in table):
            table = _with_outside_groups(table, settings)
        if not served:
            return table, provenance

    described = table.reindex(columns=[ENGINE_SCORE])[ENGINE_SCORE].notna()
    if not described.any():
        raise EvenrankError(
            f"The index describes none of the log's documents, such as {table['docno'][0]!r}. The "
            "log needs query text, and ids that are `_id`s or values of its `object_id_field`."
        )
    reason = "query-document pairs with no features in the log or the index"
    tally.skipped += Counter({reason: int((~described).sum())})
    return table[described], provenance


def _has_features(table: pd.DataFrame) -> bool:
    return bool(feature_names(table)) or "score" in table


def _with_outside_groups(table: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """Where groups are kept out of the index, the application's own log cannot have them."""
    if [bool(index.groups_from) for index in settings.indices.values()] != [True]:
        return table
    return join_groups(table, _retriever(settings, None).groups_of(table["docno"]))


def _retriever(settings: Settings, index: str | None) -> "Retriever":
    # Imported here, since a log that brings its own features needs no client.
    from reranker.engine.retrieval import Retriever

    return Retriever.from_settings(settings, index)


def _from_index(
    table: pd.DataFrame, tally: ClickTally, settings: Settings, index: str | None, served: bool
) -> tuple[pd.DataFrame, Provenance]:
    retriever = _retriever(settings, index)
    try:
        provenance = retriever.provenance
    except EvenrankError as error:
        if not served:
            raise
        logger.warning("%s Going on with the features in the log.", error)
        return table, Provenance({n: d for n, d in retriever.features.items() if n in table})
    return _described_by_index(table, retriever, tally.id_fields), provenance


def _described_by_index(
    table: pd.DataFrame, retriever: "Retriever", id_fields: Collection[str]
) -> pd.DataFrame:
    """Fill gaps from today's index. Rows that it cannot describe keep a blank `engine_score`.

    `id_fields` are the fields that the log says its document ids come from.
    """
    lacking = table.reindex(columns=[ENGINE_SCORE, *retriever.features]).isna()
    for name, definition in retriever.features.items():
        # A document may well lack a field, so only a log that never had the feature lacks it.
        if isinstance(parse_feature(name, definition), FieldFeature):
            lacking[name] = name not in table
    lacking["group"] = "group" not in table
    pairs = table.reindex(columns=["qid", "query", "docno"])[lacking.any(axis=1)].dropna()
    if pairs.empty:
        return table
    logger.info("Fetching features for %s rows from %s.", f"{len(pairs):,}", retriever.index)
    ids = retriever.ids_by_field(id_fields, pairs["docno"].unique().tolist())
    pairs["docno"] = pd.array([ids.get(docno, docno) for docno in pairs["docno"]], dtype="str")
    found = retriever.describe(pairs).drop(columns=["query", "rank", "score"])
    found = found.drop_duplicates(["qid", "docno"]).set_index(["qid", "docno"])
    fetched = pairs.join(found, on=["qid", "docno"], how="inner")[found.columns]
    columns = {str(name): column for name, column in fetched.items()}
    for name in columns.keys() & set(table.dropna(axis=1, how="all").columns):
        columns[name] = table[name].fillna(columns[name])
    return table.assign(**columns)
