"""Run queries against an index, and get a table with groups and features."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from opensearchpy import OpenSearch
from tqdm import tqdm

from indexer.connection import connect, explained
from indexer.errors import EvenrankError
from reranker.config import Settings
from reranker.core.candidates import Candidates
from reranker.engine.hits import Hit, WindowReader, shard_failure
from reranker.engine.schema import engine_version, read_schema
from reranker.features import PLACEHOLDER, Definition, Provenance, fill
from reranker.tables import group_frame, standardize

CONCURRENT_REQUESTS = 6
IDS_PER_REQUEST = 2000
ANY_FIELD = {"multi_match": {"query": PLACEHOLDER, "type": "most_fields", "lenient": True}}

Job = tuple[str, str, dict[str, Any]]  # qid, query text, search body


class Retriever:
    """The top `k` hits of each query, with the features that the proxy would compute.

    `query` is a clause with `{{query}}` in it; by default it searches every field.
    `features` holds definitions as the settings file writes them.
    """

    def __init__(
        self,
        cluster: str | OpenSearch,
        index: str,
        group: str | Sequence[str],
        k: int = 100,
        query: Definition | None = None,
        features: Mapping[str, Definition] | None = None,
    ) -> None:
        self.client = connect(cluster) if isinstance(cluster, str) else cluster
        self.index, self.k, self.query = index, k, query or ANY_FIELD
        self.groups = [group] if isinstance(group, str) else list(group)
        self.features = dict(features or {})

    @classmethod
    def from_settings(cls, settings: Settings, index: str | None = None) -> "Retriever":
        name = settings.index_name(index)
        chosen = settings.indices[name]
        client = settings.cluster.connect()
        return cls(client, name, chosen.groups, chosen.window, chosen.query, chosen.features)

    @property
    def provenance(self) -> Provenance:
        return Provenance(self.features, engine_version(self.client))

    def transform(self, topics: pd.DataFrame) -> pd.DataFrame:
        """One row per query and hit, for a table with `query` and, optionally, `qid`."""
        return self._table(
            [
                (qid, text, {"query": fill(self.query, text), "size": self.k})
                for qid, text in _texts(standardize(topics, require=("qid", "query"))).items()
            ]
        )

    def describe(self, pairs: pd.DataFrame) -> pd.DataFrame:
        """The same columns for given documents, whether or not they match their query."""
        pairs = standardize(pairs, require=("qid", "query", "docno"))
        texts = _texts(pairs)
        return self._table(
            [
                (str(qid), texts[str(qid)], _by_id(ids, fill(self.query, texts[str(qid)])))
                for qid, docnos in pairs.groupby("qid", sort=False)["docno"]
                for ids in _batches(docnos.tolist())
            ]
        )

    def groups_of(self, docnos: Sequence[str] | pd.Series) -> pd.DataFrame:
        """`docno` and the group columns, for those documents that the index holds."""
        only_groups = Retriever(self.client, self.index, self.groups)
        jobs = [("", "", _by_id(ids, {"match_all": {}})) for ids in _batches(list(docnos))]
        return only_groups._table(jobs).filter(regex=r"^(docno|group(\..*)?)$")

    @cached_property
    def _reader(self) -> WindowReader:
        return WindowReader(read_schema(self.client, self.index), self.groups, self.features)

    def _table(self, jobs: Sequence[Job]) -> pd.DataFrame:
        nothing = self._reader.candidates([])
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            answers = pool.map(self._search, jobs)
            results = list(tqdm(answers, "Searching", len(jobs), leave=False, disable=None))
        sizes = [len(ids) for ids, _ in results]
        windows = [nothing, *(window for _, window in results)]

        groups = {g: [v for window in windows for v in window.groups[g]] for g in self.groups}
        table = pd.DataFrame(
            {
                "qid": pd.array([qid for qid, _, _ in jobs], dtype="str").repeat(sizes),
                "query": pd.array([text for _, text, _ in jobs], dtype="str").repeat(sizes),
                "docno": pd.array([docno for ids, _ in results for docno in ids], dtype="str"),
                "rank": np.concatenate([np.arange(len(window)) for window in windows]),
                "score": np.concatenate([window.scores for window in windows]),
                **group_frame(groups),
                **{n: np.concatenate([w.features[n] for w in windows]) for n in nothing.features},
            }
        )
        return Provenance(self.features).attach(table)

    def _search(self, job: Job) -> tuple[list[str], Candidates]:
        _, text, search = job
        body = self._reader.request({**search, "track_total_hits": False}, text)
        doing = f"search {self.index!r} for {text!r}"
        with explained(self.client, doing):
            response = self.client.search(
                index=self.index, body=body, params={**self._reader.params}
            )
        if failure := shard_failure(response):
            raise EvenrankError(f"Cannot {doing}: {failure}. Check the query and the features.")
        hits = msgspec.convert(response["hits"]["hits"], list[Hit])
        return [hit.id for hit in hits], self._reader.candidates(hits)


def _texts(table: pd.DataFrame) -> dict[str, str]:
    named = table[["qid", "query"]].dropna().drop_duplicates()
    if (repeated := named["qid"].duplicated(keep=False)).any():
        qid = named["qid"][repeated].iloc[0]
        first, second = named["query"][named["qid"] == qid].iloc[:2]
        raise EvenrankError(
            f"Query {qid!r} is both {first!r} and {second!r}. Give each its own qid."
        )
    if len(unnamed := table["qid"][~table["qid"].isin(named["qid"])]):
        raise EvenrankError(f"Query {unnamed.iloc[0]!r} has no text. Fill in its `query` column.")
    return dict(zip(named["qid"], named["query"], strict=True))


def _batches(docnos: list[str]) -> list[list[str]]:
    unique = list(dict.fromkeys(docnos))
    return [unique[at : at + IDS_PER_REQUEST] for at in range(0, len(unique), IDS_PER_REQUEST)]


def _by_id(ids: list[str], scored_by: Definition) -> dict[str, Any]:
    query = {"bool": {"filter": [{"ids": {"values": ids}}], "should": [scored_by]}}
    return {"query": query, "size": len(ids)}
