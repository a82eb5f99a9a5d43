"""One configured index, and which of its policies serves a search."""

from reranker.config import DEFAULT_POLICY, IndexSettings
from reranker.proxy.indices.ranker import Ranker


class FairIndex:
    def __init__(self, name: str, settings: IndexSettings, logged: bool) -> None:
        self.name, self.settings, self.logged = name, settings, logged
        self.ranker = Ranker(name, DEFAULT_POLICY, settings, logged)
        self.model = self.ranker.model
