"""The configured indices, and which of them a search's target reaches."""

import asyncio
import logging
import re
from contextlib import closing
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal
from urllib.parse import unquote

from msgspec.structs import replace
from opensearchpy import OpenSearch, TransportError

from indexer.errors import EvenrankError
from reranker.config import ClusterSettings, Settings
from reranker.proxy.cluster.nodes import answering, trust
from reranker.proxy.indices.concrete import resolve
from reranker.proxy.indices.fair_index import FairIndex
from reranker.proxy.indices.inspection import Layout, assumed_layout, inspect
from reranker.proxy.protocol.outcomes import Skipped
from reranker.proxy.protocol.wire import fits

log = logging.getLogger(__name__)

MAX_TARGETS = 4096
LONGEST_TARGET = 4096  # characters; the engines take no longer a URL, and we search by URL
LOOKUP_SECONDS = 0.25


@dataclass(frozen=True)
class Trouble:
    """Why an index could not be checked against the cluster, or failed the check."""

    kind: Literal["missing", "mistake", "forbidden", "busy", "no_answer"]
    message: str


class Catalog:
    """Building one loads the models and checks each index, or raises `EvenrankError`.

    In a reload, `running` is the catalog in use. An index whose new settings or model fail keeps
    its old ones and is listed in `refused`, so that it holds up no other.
    """

    def __init__(self, settings: Settings, running: "Catalog | None" = None) -> None:
        if not settings.indices:
            raise EvenrankError("The settings have no [indices.NAME]. Run `evenrank init`.")
        self.settings = settings
        self.indices: dict[str, FairIndex] = {}
        self.layouts: dict[str, Layout] = {}
        self.problems: dict[str, str] = {}
        self.refused: dict[str, str] = {}
        self.ready: set[str] = set()  # the indices whose searches can be reranked now
        self._troubles: dict[str, Trouble] = {}
        self._names = {name: {name} for name in settings.indices}  # with aliases, by index
        self._targets: dict[str, list[str]] = {}
        self._lookup: asyncio.Future[None] | None = None
        self._tls = trust(settings.cluster)
        self._clients: dict[tuple[str, ...], OpenSearch] = {}
        logged = bool(settings.log.path or settings.log.index)
        cluster = self._answering_cluster()
        for name, index in settings.indices.items():
            try:
                self.indices[name] = FairIndex(name, index, logged, cluster)
            except EvenrankError as error:
                self.refused[name] = f"[indices.{name}]: {error}"
                if running is None:
                    raise EvenrankError(self.refused[name]) from error
        self._check()
        if running is None:
            self._refuse_mistakes()
        else:
            self._keep_what_failed(running)
        for problem in self.problems.values():
            log.warning(problem)

    @property
    def cluster_answers(self) -> bool:
        """Whether searches get an answer, though perhaps only the engine's own."""
        troubles = map(self._troubles.get, self.indices)
        return any(trouble is None or trouble.kind != "no_answer" for trouble in troubles)

    def reranked_names(self) -> dict[str, list[str]]:
        """For each configured index, every index name and alias whose searches it reranks."""
        return {
            index: [name for name in sorted(self._names[index]) if self._reached(name) == [index]]
            for index in self.indices
        }

    def refresh_soon(self) -> asyncio.Future[None]:
        """Follow each alias to where it now points, on a thread."""
        if self._lookup is None or self._lookup.done():
            self._lookup = asyncio.get_running_loop().run_in_executor(None, self._refresh)
        return self._lookup

    async def reached_by(self, target: str) -> FairIndex:
        if target in self.indices:
            return self.indices[target]
        if len(target) > LONGEST_TARGET:
            raise Skipped("too_complex")
        reached = self._targets.get(target)
        if reached is None:
            if not self._reached(target) and self.ready:  # it may be a new alias
                await asyncio.wait([self.refresh_soon()], timeout=LOOKUP_SECONDS)
            if len(self._targets) >= MAX_TARGETS:
                self._targets = {}
            reached = self._targets[target] = self._reached(target)
        if len(reached) != 1:
            raise Skipped("several_policies" if reached else "not_configured")
        return self.indices[reached[0]]

    def _reached(self, target: str) -> list[str]:
        reached: set[str] = set()
        for part in unquote(target).split(","):
            # Date math becomes a pattern; the hits then show which index it was.
            pattern = "*" if part in ("", "_all") else re.sub(r"\{.*\}", "*", part.strip("<>"))
            matched = {part} & self.indices.keys() or {
                name
                for name, names in self._names.items()
                if any(fits(known, pattern.removeprefix("-")) for known in names)
            }
            reached = reached - matched if part.startswith("-") else reached | matched
        return list(reached)

    def _refuse_mistakes(self) -> None:
        """A cluster that does not answer is no mistake, since the proxy may well start first.

        Nor is one missing index among several: a deleted tenant must not stop a restart.
        """
        for trouble in self._troubles.values():
            if trouble.kind == "mistake" or (trouble.kind == "missing" and not self.ready):
                raise EvenrankError(trouble.message)

    def _keep_what_failed(self, running: "Catalog") -> None:
        """Unchecked settings must not replace working ones."""
        for name, trouble in self._troubles.items():
            is_unchanged = self.settings.indices[name] == running.settings.indices.get(name)
            is_clusters_doing = trouble.kind == "missing" or trouble == running._troubles.get(name)
            if name not in self.ready and not (is_unchanged and is_clusters_doing):
                self.refused[name] = trouble.message
        if not self.ready:
            raise EvenrankError(" ".join((self.problems | self.refused).values()))
        for name in self.refused:
            if name in running.indices:
                self.indices[name] = running.indices[name]
                self.settings.indices[name] = running.settings.indices[name]
            else:
                self.indices.pop(name, None)
                del self.settings.indices[name], self._names[name]
        if self.refused:
            self._check()

    def _refresh(self) -> None:
        known = self.problems
        self._check()
        for _, problem in self.problems.items() - known.items():
            log.warning(problem)

    def _check(self) -> None:
        troubles = {}
        with closing(self._client()) as client:
            for name, index in self.indices.items():
                if trouble := self._follow(client, index):
                    troubles[name] = trouble
                    if trouble.kind == "forbidden":
                        self.layouts.setdefault(name, assumed_layout(index))
                    elif trouble.kind in ("missing", "mistake"):
                        self.layouts.pop(name, None)
        unanswered = {name for name, trouble in troubles.items() if trouble.kind == "no_answer"}
        self._troubles, self.ready = troubles, self.layouts.keys() - unanswered
        self.problems = {name: trouble.message for name, trouble in troubles.items()}

    def _answering_cluster(self) -> ClusterSettings:
        cluster = self.settings.cluster
        return replace(cluster, url=answering(cluster.urls, self._tls))

    def _client(self) -> OpenSearch:
        """One for the nodes that answer now. It is kept, since finding AWS credentials is slow."""
        cluster = self._answering_cluster()
        urls = tuple(cluster.urls)
        if urls not in self._clients:
            self._clients[urls] = cluster.connect()
        return self._clients[urls]

    def _follow(self, client: OpenSearch, index: FairIndex) -> Trouble | None:
        indices = None
        try:
            indices, names = resolve(client, index.name)
            left_out = index.settings.except_aliases
            names = {name for name in names if not any(fnmatchcase(name, p) for p in left_out)}
            self._set_names(index.name, names | {index.name})
            known = self.layouts.get(index.name)
            if not (known and indices and known.indices == indices):
                self.layouts[index.name] = inspect(client, index, indices)
        except EvenrankError as error:
            return _trouble(f"[indices.{index.name}]: {error}", error.__cause__, indices == {})
        return None

    def _set_names(self, index: str, names: set[str]) -> None:
        added = names - self._names[index]
        if names != self._names[index]:
            self._names[index], self._targets = names, {}
        if added and self._lookup:  # those found at the start are listed then
            log.info("Searches on %s now count as on %s.", ", ".join(sorted(added)), index)


def _trouble(message: str, cause: BaseException | None, is_missing: bool) -> Trouble:
    code = cause.status_code if isinstance(cause, TransportError) else 400
    if code in (401, 403):
        return Trouble("forbidden", f"{message} Until then, its fields and aliases go unchecked.")
    if code in (400, 404):
        return Trouble("missing" if is_missing else "mistake", message)
    return Trouble("busy" if code == 429 else "no_answer", message)
