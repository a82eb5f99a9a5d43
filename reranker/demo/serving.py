"""Put the proxy in front of the demo's index, and search through it as an application would."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from indexer.connection import connect, explained
from indexer.errors import EvenrankError
from reranker.config import Settings, parse_settings
from reranker.fairness import make_policy
from reranker.features import fill
from reranker.models import load_model
from reranker.pipeline import Reranker
from reranker.proxy import running

WINDOW = 100
VISITORS = 8  # for each search, where each gets a draw of their own
FIELDS = ["headline", "summary", "skills"]
QUERY = {"multi_match": {"query": "{{query}}", "fields": FIELDS, "type": "most_fields"}}
FEATURES = {
    "summary": {"match": {"summary": "{{query}}"}},
    "skills": {"match": {"skills": "{{query}}"}},
    "years": {"field": "years"},
    "endorsements": {"field": "endorsements", "transform": "log1p"},
}


@dataclass(frozen=True)
class System:
    name: str
    model: Path | None = None
    constraint: str = "none"

    def reranker(self) -> Reranker:
        """The same system without the proxy, for an audit of its whole distribution."""
        model = load_model(self.model) if self.model else None
        return Reranker(model, make_policy(self.constraint))


@dataclass(frozen=True)
class Site:
    """The demo's index on some cluster."""

    cluster: str
    index: str

    def settings(self, system: System, port: int = 0) -> Settings:
        index = {"group": "gender", "window": WINDOW, "query": QUERY, "features": FEATURES}
        model = system.model and str(system.model)
        return parse_settings(
            {
                "cluster": {"url": self.cluster},
                # A measurement must never fall back on the engine's order, however busy the host.
                "server": {"port": port, "admin_port": 0, "deadline": 60, "on_error": "fail"},
                "indices": {self.index: {**index, "model": model, "constraint": system.constraint}},
            }
        )

    def served(self, system: System, topics: pd.DataFrame) -> pd.DataFrame:
        """What visitors get for each topic: `qid`, `search_id`, `docno`, `group` and `rank`."""
        visitors = 1 if system.constraint == "none" else VISITORS
        searches = topics.merge(pd.DataFrame({"visitor": range(visitors)}), how="cross")
        with running(self.settings(system)) as proxy, closing(connect(proxy)) as client:

            def search(qid: str, text: str, visitor: int) -> list[tuple[object, ...]]:
                draw = f"{qid}-{visitor}"  # named, so that every run prints the same
                body = {**search_body(text), "size": WINDOW, "_source": ["gender"]}
                body["ext"] = {"evenrank": {"draw": draw}}
                with explained(client, "search through the proxy"):
                    hits = client.search(index=self.index, body=body)["hits"]["hits"]
                people = [(hit["_id"], hit["_source"]["gender"]) for hit in hits]
                return [(qid, draw, *person, rank) for rank, person in enumerate(people)]

            with ThreadPoolExecutor(4) as pool:
                found = pool.map(search, searches["qid"], searches["query"], searches["visitor"])
                columns = ["qid", "search_id", "docno", "group", "rank"]
                return pd.DataFrame(chain.from_iterable(found), columns=columns)

    @contextmanager
    def open_to_visitors(self, system: System) -> Iterator[str]:
        """Yield the URL of a proxy on the usual port, or on any other if that is taken."""
        with ExitStack() as stack:
            try:
                url = stack.enter_context(running(self.settings(system, Settings().server.port)))
            except EvenrankError:
                url = stack.enter_context(running(self.settings(system)))
            yield url


def search_body(text: str) -> dict[str, Any]:
    return {"query": fill(QUERY, text)}
