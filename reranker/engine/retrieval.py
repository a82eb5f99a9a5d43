"""Run queries against an index, and get a table with groups and features."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import product
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from msgspec import UNSET
from msgspec.structs import replace
from opensearchpy import OpenSearch
from tqdm import tqdm

from indexer.connection import connect, explained
from indexer.errors import EvenrankError
from reranker.config import Settings
from reranker.core.candidates import Candidates
from reranker.core.ranges import Derived
from reranker.engine.counts import count_groups
from reranker.engine.hits import Hit, WindowReader, shard_failure
from reranker.engine.outside import OutsideGroups, load_outside_groups
from reranker.engine.schema import Schema, engine_version, read_schema
from reranker.features import PLACEHOLDER, Definition, Provenance, fill
from reranker.tables import AnyFrame, group_frame, standardize

CONCURRENT_REQUESTS = 6
IDS_PER_REQUEST = 2000
ANY_FIELD = {"multi_match": {"query": PLACEHOLDER, "type": "most_fields", "lenient": True}}

Job = tuple[str, str, dict[str, Any]]  # qid, query text, search body


class Retriever:
    """The top hits of each query, with the groups and features that the proxy would read.

    Args:
        cluster: a URL, or a client.
        index: the index or alias to search.
        group: the attribute that holds the groups, or several.
        k: how many hits to take for each query.
        query: a clause with `{{query}}` in it. By default it searches every field.
        features: definitions by name, as the settings file writes them.

    `from_settings` also gives the groups of `derived` and `groups_from`.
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
        self._derived: Mapping[str, Derived] = {}
        self._load_outside: Callable[[], OutsideGroups | None] = lambda: None

    @classmethod
    def from_settings(cls, settings: Settings, index: str | None = None) -> "Retriever":
        """The retriever for the configured `index`, which may be left out if there is only one."""
        name = settings.index_name(index)
        chosen = settings.indices[name]
        client = settings.cluster.connect()
        retriever = cls(client, name, chosen.groups, chosen.window, chosen.query, chosen.features)
        retriever._derived = chosen.derived
        retriever._load_outside = partial(load_outside_groups, chosen, settings.cluster)
        return retriever

    @property
    def provenance(self) -> Provenance:
        """How this retriever computes its features, and on which engine."""
        engine = engine_version(self.client)
        return Provenance(self.features, engine, categories=self._reader.categories or UNSET)

    def transform(self, topics: AnyFrame) -> pd.DataFrame:
        """Search for each row of `topics`, which has `query` and, optionally, `qid`.

        Returns a row for each hit: `qid`, `query`, `docno`, `rank`, `score`, the groups and the
        features.
        """
        texts = _texts(standardize(topics, require=("qid", "query")))
        jobs = [
            (qid, text, {"query": fill(self.query, text), "size": self.k})
            for qid, text in texts.items()
        ]
        return self._table(self._reader, jobs, self._schema.has_pipeline)

    def describe(self, pairs: AnyFrame) -> pd.DataFrame:
        """As `transform`, for given `query` and `docno` pairs, whether or not they match."""
        table = standardize(pairs, require=("qid", "query", "docno"))
        texts = _texts(table)
        jobs = [
            (str(qid), texts[str(qid)], _by_id(ids, fill(self.query, texts[str(qid)])))
            for qid, docnos in table.groupby("qid", sort=False)["docno"]
            for ids in _batches(docnos.tolist())
        ]
        return self._table(self._reader, jobs)

    def groups_of(self, docnos: Iterable[str]) -> pd.DataFrame:
        """`docno` and the group columns, for those of `docnos` that can be found."""
        ids = list(dict.fromkeys(docnos))
        if self._outside and set(self.groups) <= set(self._outside.attributes):
            found = self._outside.look_up(ids)
            groups = group_frame({name: found[name] for name in self.groups})
            return pd.DataFrame({"docno": pd.array(ids, dtype="str"), **groups})
        jobs = [("", "", _by_id(some, {"match_all": {}})) for some in _batches(ids)]
        return self._table(self._reader_of({}), jobs).filter(regex=r"^(docno|group(\..*)?)$")

    def ids_by_field(self, fields: Iterable[str], values: list[str]) -> dict[str, str]:
        """For each of `values` that some document has in one of `fields`, that document's `_id`."""
        names = sorted(set(fields) - {"_id", self._schema.id_field})
        paths = [path for name in names for path in (name, f"{name}.keyword")]
        ids: dict[str, str] = {}
        for path, some in product(filter(self._schema.has_doc_values, paths), _batches(values)):
            body = {"query": {"terms": {path: some}}, "docvalue_fields": [path], "_source": False}
            with explained(self.client, f"look documents up by {path!r} in {self.index!r}"):
                response = self._schema.search(self.client, {**body, "size": len(some)})
            for hit in response["hits"]["hits"]:
                ids |= dict.fromkeys(map(str, hit["fields"][path]), hit["_id"])
        return ids

    @cached_property
    def _schema(self) -> Schema:
        return read_schema(self.client, self.index)

    @cached_property
    def _outside(self) -> OutsideGroups | None:
        return self._load_outside()

    @cached_property
    def _reader(self) -> WindowReader:
        return self._reader_of(self.features)

    def _reader_of(self, features: Mapping[str, Definition]) -> WindowReader:
        reader = WindowReader(self._schema, self.groups, features, self._derived, self._outside)
        count_groups(self.client, reader)  # it refuses values that cannot be groups
        return reader

    def _table(
        self, reader: WindowReader, jobs: Sequence[Job], piped: bool = False
    ) -> pd.DataFrame:
        nothing = reader.candidates([])
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            answers = pool.map(partial(self._search, reader, piped), jobs)
            results = list(tqdm(answers, "Searching", len(jobs), leave=False, disable=None))
        sizes = [len(ids) for ids, _ in results]
        windows = [nothing, *(window for _, window in results)]

        groups = {g: [v for window in windows for v in window.groups[g]] for g in self.groups}
        features = {n: np.concatenate([w.features[n] for w in windows]) for n in nothing.features}
        table = pd.DataFrame(
            {
                "qid": pd.array([qid for qid, _, _ in jobs], dtype="str").repeat(sizes),
                "query": pd.array([text for _, text, _ in jobs], dtype="str").repeat(sizes),
                "docno": pd.array([docno for ids, _ in results for docno in ids], dtype="str"),
                "rank": np.concatenate([np.arange(len(window)) for window in windows]),
                "score": np.concatenate([window.scores for window in windows]),
                **group_frame(groups),
                **features,
            }
        ).astype(dict.fromkeys(reader.categories, "str"))
        return Provenance(self.features, categories=reader.categories or UNSET).attach(table)

    def _search(self, reader: WindowReader, piped: bool, job: Job) -> tuple[list[str], Candidates]:
        _, text, search = job
        params = reader.params | self._schema.no_pipeline
        if piped:
            # As in the proxy, the index's pipeline chooses the hits. A second search reads them.
            chosen = self._hits(search, {}, text)
            by_id = reader.request(_by_id([hit.id for hit in chosen], {"match_all": {}}), text)
            read = {hit.id: hit for hit in self._hits(by_id, params, text)}
            hits = [replace(read[hit.id], score=hit.score) for hit in chosen if hit.id in read]
        else:
            hits = self._hits(reader.request(search, text), params, text)
        return [hit.id for hit in hits], reader.candidates(hits)

    def _hits(self, body: dict[str, Any], params: dict[str, str], text: str) -> list[Hit]:
        doing, body = f"search {self.index!r} for {text!r}", {**body, "track_total_hits": False}
        with explained(self.client, doing):
            response = self.client.search(index=self.index, body=body, params=params)
        failure = shard_failure(response)
        if failure:
            raise EvenrankError(f"Cannot {doing}: {failure}. Check the query and the features.")
        return msgspec.convert(response["hits"]["hits"], list[Hit])


def _texts(table: pd.DataFrame) -> dict[str, str]:
    named = table[["qid", "query"]].dropna().drop_duplicates()
    repeated = named["qid"].duplicated(keep=False)
    if repeated.any():
        qid = named["qid"][repeated].iloc[0]
        first, second = named["query"][named["qid"] == qid].iloc[:2]
        raise EvenrankError(
            f"Query {qid!r} is both {first!r} and {second!r}. Give each its own qid."
        )
    unnamed = table["qid"][~table["qid"].isin(named["qid"])]
    if len(unnamed):
        raise EvenrankError(f"Query {unnamed.iloc[0]!r} has no text. Fill in its `query` column.")
    return dict(zip(named["qid"], named["query"], strict=True))


def _batches(docnos: list[str]) -> list[list[str]]:
    unique = list(dict.fromkeys(docnos))
    return [unique[at : at + IDS_PER_REQUEST] for at in range(0, len(unique), IDS_PER_REQUEST)]


def _by_id(ids: list[str], scored_by: Definition) -> dict[str, Any]:
    query = {"bool": {"filter": [{"ids": {"values": ids}}], "should": [scored_by]}}
    return {"query": query, "size": len(ids)}
