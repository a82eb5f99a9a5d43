"""The configured indices, and which of them a search's target reaches."""

import asyncio
import logging
import re
from contextlib import closing
from fnmatch import fnmatchcase
from urllib.parse import unquote

from opensearchpy import OpenSearch, TransportError

from indexer.errors import EvenrankError
from reranker.config import Settings
from reranker.proxy.indices.fair_index import FairIndex
from reranker.proxy.indices.inspection import Layout, assumed_layout, inspect, resolve
from reranker.proxy.protocol.outcomes import Skipped

log = logging.getLogger(__name__)

MOST_TARGETS = 4096
LOOKUP_SECONDS = 0.25


class Catalog:
    """Building one loads the models and checks them, so a bad file never replaces a good one."""

    def __init__(self, settings: Settings) -> None:
        if not settings.indices:
            raise EvenrankError("The settings have no [indices.NAME]. Run `evenrank init`.")
        self.settings = settings
        self.indices: dict[str, FairIndex] = {}
        self.layouts: dict[str, Layout] = {}
        self.problems: dict[str, str] = {}
        self.is_ready = False
        self._names = {name: {name} for name in settings.indices}  # with aliases, by index
        self._targets: dict[str, list[str]] = {}
        self._lookup: asyncio.Future[None] | None = None
        logged = bool(settings.log.path or settings.log.index)
        for name, index in settings.indices.items():
            try:
                self.indices[name] = FairIndex(name, index, logged)
            except EvenrankError as error:
                raise EvenrankError(f"[indices.{name}]: {error}") from error
        self._refresh(is_start=True)

    def refresh_soon(self) -> asyncio.Future[None]:
        """Follow each alias to where it now points, on a thread."""
        if self._lookup is None or self._lookup.done():
            self._lookup = asyncio.get_running_loop().run_in_executor(None, self._refresh)
        return self._lookup

    async def reached_by(self, target: str) -> FairIndex:
        if target in self.indices:
            return self.indices[target]
        if (reached := self._targets.get(target)) is None:
            if not self._reached(target) and not self.problems:  # it may be a new alias
                await asyncio.wait([self.refresh_soon()], timeout=LOOKUP_SECONDS)
            if len(self._targets) >= MOST_TARGETS:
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
                if any(fnmatchcase(known, pattern.removeprefix("-")) for known in names)
            }
            reached = reached - matched if part.startswith("-") else reached | matched
        return list(reached)

    def _refresh(self, is_start: bool = False) -> None:
        problems, is_ready = {}, True
        with closing(self.settings.cluster.connect()) as client:
            for name, index in self.indices.items():
                try:
                    self._follow(client, index)
                except EvenrankError as error:
                    problems[name] = f"[indices.{name}]: {error}"
                    cause = error.__cause__
                    code = cause.status_code if isinstance(cause, TransportError) else 400
                    is_ready &= code in (401, 403)
                    if code in (401, 403):
                        self.layouts.setdefault(name, assumed_layout(index))
                        problems[name] += " Until then, its fields and aliases go unchecked."
                    # A cluster that does not answer is no mistake: the proxy may well start first.
                    elif code == 400:
                        if is_start:
                            raise EvenrankError(problems[name]) from error
                        self.layouts.pop(name, None)
        for _, problem in problems.items() - self.problems.items():
            log.warning(problem)
        self.problems, self.is_ready = problems, is_ready

    def _follow(self, client: OpenSearch, index: FairIndex) -> None:
        indices, names = resolve(client, index.name)
        if names != self._names[index.name]:
            self._names[index.name], self._targets = names, {}
        known = self.layouts.get(index.name)
        if not (known and indices and known.indices == indices):
            self.layouts[index.name] = inspect(client, index, indices)
