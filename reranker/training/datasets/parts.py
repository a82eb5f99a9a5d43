"""Training data lies in parts, so that one piece of code runs on threads and on a cluster."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, TypeVar

Part = TypeVar("Part")
Result = TypeVar("Result")

# Memory bandwidth, not arithmetic, limits a pass over the data; more threads only contend.
MAX_THREADS = 8


class Parts(ABC, Generic[Part]):
    @abstractmethod
    def apply(self, function: Callable[..., Result], *arguments: Any) -> "Parts[Result]":
        """Call `function(part, *arguments)` on every part, and leave the results where they are."""

    @abstractmethod
    def collect(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """The same, but bring the results here, in the parts' order."""


class LocalParts(Parts[Part]):
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts

    def apply(self, function: Callable[..., Result], *arguments: Any) -> "LocalParts[Result]":
        return LocalParts(self.collect(function, *arguments))

    def collect(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        if len(self._parts) == 1:
            return [function(self._parts[0], *arguments)]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as threads:
            return list(threads.map(lambda part: function(part, *arguments), self._parts))


class ClusterParts(Parts[Part]):
    """Parts that lie on Dask workers."""

    def __init__(self, client: Any, futures: Sequence[Any]) -> None:
        self.client, self.futures = client, futures

    def apply(self, function: Callable[..., Result], *arguments: Any) -> "ClusterParts[Result]":
        # Bound beforehand, so that Dask takes no argument for a key or a task.
        call = partial(_call, function, arguments)
        return ClusterParts(self.client, self.client.map(call, self.futures, pure=False))

    def collect(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        return list(self.client.gather(self.apply(function, *arguments).futures))


def _call(function: Callable[..., Result], arguments: tuple[Any, ...], part: Any) -> Result:
    return function(part, *arguments)
