"""The configured indices, and which of them a search's target reaches."""

import asyncio
import logging
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import unquote

from opensearchpy import (
    AuthenticationException,
    AuthorizationException,
    NotFoundError,
    TransportError,
)

from indexer.errors import EvenrankError
from reranker.config import Settings
from reranker.proxy.fair_index import FairIndex
from reranker.proxy.inspection import Layout, assumed_layout, inspect
from reranker.proxy.outcomes import Skipped

log = logging.getLogger(__name__)

MOST_TARGETS = 4096
LOOKUP_SECONDS = 0.25
_DENIED = (AuthenticationException, AuthorizationException)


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
        self._lookup: asyncio.Future[object] | None = None
        logged = bool(settings.log.path or settings.log.index)
        for name, index in settings.indices.items():
            try:
                self.indices[name] = FairIndex(name, index, logged)
            except EvenrankError as error:
                raise EvenrankError(f"[indices.{name}]: {error}") from error
        if mistakes := self.refresh():
            raise EvenrankError("\n".join(mistakes))

    def refresh(self) -> list[str]:
        """Follow aliases to where they now point. Return what does not fit the settings.

        A cluster that does not answer is no mistake: the proxy may well start first.
        """
        mistakes, problems, is_ready = [], {}, True
        client = self.settings.cluster.connect()
        for name, index in self.indices.items():
            try:
                try:
                    aliases = client.indices.get_alias(index=name, params={"request_timeout": 5})
                except NotFoundError:
                    aliases = {}
                names = {
                    name,
                    *aliases,
                    *(a for entry in aliases.values() for a in entry["aliases"]),
                }
                if names != self._names[name]:
                    self._names[name], self._targets = names, {}
                known = self.layouts.get(name)
                if not (known and aliases and known.indices == set(aliases)):
                    self.layouts[name] = inspect(client, index, frozenset(aliases))
            except (EvenrankError, TransportError) as error:
                cause = error if isinstance(error, TransportError) else error.__cause__
                problems[name] = f"[indices.{name}]: {error}"
                if isinstance(cause, _DENIED):
                    self.layouts.setdefault(name, assumed_layout(index))
                    problems[name] = (
                        f"[indices.{name}]: the proxy may not inspect this index, so its fields "
                        "are unchecked. Set EVENRANK_USER and EVENRANK_PASSWORD, or an API key."
                    )
                elif isinstance(cause, TransportError) and cause.status_code != 400:
                    problems[name] = f"[indices.{name}]: waiting for the cluster: {_brief(cause)}"
                    is_ready = False
                else:
                    self.layouts.pop(name, None)
                    mistakes.append(problems[name])
        client.close()
        for name, problem in problems.items():
            if problem != self.problems.get(name) and (self._lookup or problem not in mistakes):
                log.warning(problem)
        self.problems, self.is_ready = problems, is_ready and not mistakes
        return mistakes

    def refresh_soon(self) -> asyncio.Future[object]:
        if self._lookup is None or self._lookup.done():
            self._lookup = asyncio.get_running_loop().run_in_executor(None, self.refresh)
        return self._lookup

    async def reached_by(self, target: str) -> FairIndex:
        if target in self.indices:
            return self.indices[target]
        if (reached := self._targets.get(target)) is None:
            if not self._reached(target) and not self.problems:  # it may be a new alias
                with suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.shield(self.refresh_soon()), LOOKUP_SECONDS)
            if len(self._targets) >= MOST_TARGETS:
                self._targets = {}
            reached = self._targets[target] = self._reached(target)
        if len(reached) != 1:
            raise Skipped("several_policies" if reached else "not_configured")
        return self.indices[reached[0]]

    def _reached(self, target: str) -> list[str]:
        reached: dict[str, None] = {}
        for part in unquote(target).split(","):
            # Date math becomes a pattern; the hits then show which index it was.
            pattern = "*" if part in ("", "_all") else re.sub(r"\{.*\}", "*", part.strip("<>"))
            matched = (
                [part]
                if part in self.indices
                else [
                    name
                    for name, names in self._names.items()
                    if any(fnmatchcase(known, pattern.removeprefix("-")) for known in names)
                ]
            )
            for name in matched:
                if part.startswith("-"):
                    reached.pop(name, None)
                else:
                    reached[name] = None
        return list(reached)


def _brief(error: TransportError) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", str(error.error))  # or each attempt would read as news
