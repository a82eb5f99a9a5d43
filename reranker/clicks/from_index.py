"""Fetch the features that a log does not hold."""

import logging
from collections.abc import Collection, Sequence

import pandas as pd

from indexer.connection import explained
from reranker.engine.retrieval import IDS_PER_REQUEST, Retriever
from reranker.engine.schema import read_schema
from reranker.features import ENGINE_SCORE, FieldFeature, parse_feature

logger = logging.getLogger(__name__)


def described_by_index(
    table: pd.DataFrame, retriever: Retriever, id_fields: Collection[str]
) -> pd.DataFrame:
    """Fill gaps from today's index. Rows that it cannot describe keep a blank `engine_score`.

    `id_fields` are the fields that the log says its document ids come from.
    """
    lacking = table.reindex(columns=[ENGINE_SCORE, *retriever.features]).isna()
    for name, definition in retriever.features.items():
        # A document may well lack a field, so only a log that never had the feature lacks it.
        if isinstance(parse_feature(name, definition), FieldFeature):
            lacking[name] = name not in table
    pairs = table.reindex(columns=["qid", "query", "docno"])[lacking.any(axis=1)].dropna()
    if pairs.empty:
        return table
    logger.info("Fetching features for %s rows from %s.", f"{len(pairs):,}", retriever.index)
    ids: dict[str, str] = {}
    schema = read_schema(retriever.client, retriever.index)
    for name in sorted(set(id_fields) - {"_id", schema.id_field}):
        for field in filter(schema.has_doc_values, (name, f"{name}.keyword")):
            ids |= _ids_by_field(retriever, field, pairs["docno"].unique().tolist())
    pairs["docno"] = pd.array([ids.get(docno, docno) for docno in pairs["docno"]], dtype="str")
    found = retriever.describe(pairs).drop(columns=["query", "rank", "score"])
    found = found.drop_duplicates(["qid", "docno"]).set_index(["qid", "docno"])
    fetched = pairs.join(found, on=["qid", "docno"], how="inner")[found.columns]
    return table.assign(
        **{
            str(name): table[name].fillna(column) if name in table else column
            for name, column in fetched.items()
        }
    )


def _ids_by_field(retriever: Retriever, field: str, values: Sequence[str]) -> dict[str, str]:
    """The `_id` of each document whose `field` has one of `values`."""
    client, index = retriever.client, retriever.index
    ids: dict[str, str] = {}
    with explained(client, f"look documents up by {field!r} in {index!r}"):
        for at in range(0, len(values), IDS_PER_REQUEST):
            some = values[at : at + IDS_PER_REQUEST]
            body = {"query": {"terms": {field: some}}, "docvalue_fields": [field], "_source": False}
            for hit in client.search(index=index, body=body, size=len(some))["hits"]["hits"]:
                ids |= dict.fromkeys(map(str, hit["fields"][field]), hit["_id"])
    return ids
