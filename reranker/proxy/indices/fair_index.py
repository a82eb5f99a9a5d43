"""One configured index: its policies, ready to rank, and any groups that it keeps elsewhere."""

from indexer.errors import EvenrankError
from reranker.config import DEFAULT_POLICY, ClusterSettings, IndexSettings
from reranker.core.kernels import always_compile
from reranker.engine.outside import load_outside_groups
from reranker.proxy.indices.ranker import PolicyRanker


class FairIndex:
    def __init__(
        self, name: str, settings: IndexSettings, logged: bool, cluster: ClusterSettings
    ) -> None:
        always_compile()  # as each ranker warms up, and not in the middle of a later search
        self.name, self.settings, self.logged = name, settings, logged
        self.rankers: dict[str, PolicyRanker] = {}  # by policy
        for policy, own_settings in settings.every_policy.items():
            try:
                self.rankers[policy] = PolicyRanker(name, policy, own_settings, logged)
            except EvenrankError as error:
                if policy == DEFAULT_POLICY:
                    raise
                raise EvenrankError(f"In the policy {policy!r}: {error}") from error
        self.model = self.rankers[DEFAULT_POLICY].model
        self.outside = load_outside_groups(settings, cluster)

    @property
    def has_choices(self) -> bool:
        """Whether more than one policy may serve it, so that answers should say which did."""
        return bool(self.settings.policies or self.settings.split)
