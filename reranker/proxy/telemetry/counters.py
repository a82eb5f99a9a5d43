"""Counters that every worker adds to, and any worker can sum.

They live in anonymous shared memory. Prometheus's client would map files instead, and a mapped
file on a full disk kills the process that writes to it.
"""

import mmap
import threading
from collections import defaultdict
from collections.abc import Iterator

import msgspec

MAX_SERIES = 1 << 18  # for each worker; memory is taken only as it is used
_VALUE_BYTES = 8 * MAX_SERIES
_NAME_BYTES = 128 * MAX_SERIES

SeriesName = tuple[str, ...]
_NAMES = msgspec.json.Decoder(SeriesName)


class Series:
    __slots__ = ("_at", "_values")

    def __init__(self, values: "memoryview[float]", at: int) -> None:
        self._values, self._at = values, at

    def inc(self, amount: float = 1.0) -> None:
        self._values[self._at] += amount


class Counters:
    """Make this before forking. Each worker then claims a block that it alone writes to.

    A block holds the values, and after them the series' names, one line each and in the same
    order. Lines are only appended, so a reader needs no lock.
    """

    def __init__(self, workers: int = 1) -> None:
        self._blocks = [mmap.mmap(-1, _VALUE_BYTES + _NAME_BYTES) for _ in range(workers)]
        self._lock = threading.Lock()  # the impression log counts from its own thread
        self._discarded = Series(memoryview(bytearray(8)).cast("d"), 0)
        self.claim(0)

    def claim(self, worker: int) -> None:
        """Write to this worker's block, carrying on from the worker that it replaces."""
        self._block = self._blocks[worker]
        lines = _whole_lines(self._block)
        values = self._values = _values(self._block)
        names = _NAMES.decode_lines(lines)
        self._series = {name: Series(values, at) for at, name in enumerate(names)}
        self._end = _VALUE_BYTES + len(lines)

    def __iter__(self) -> Iterator[SeriesName]:
        return iter(list(self._series))

    def series(self, *name: str) -> Series:
        return self._series.get(name) or self._add(name)

    def totals(self) -> dict[SeriesName, float]:
        """Each series, summed over the workers."""
        totals: dict[SeriesName, float] = defaultdict(float)
        for block in self._blocks:
            names = _NAMES.decode_lines(_whole_lines(block))
            for name, value in zip(names, _values(block), strict=False):
                totals[name] += value
        return totals

    def _add(self, name: SeriesName) -> Series:
        line = msgspec.json.encode(name) + b"\n"
        with self._lock:
            end = self._end + len(line)
            if len(self._series) == MAX_SERIES or end >= len(self._block):
                return self._discarded
            if name not in self._series:
                self._block[self._end : end], self._end = line, end
                self._series[name] = Series(self._values, len(self._series))
            return self._series[name]


def _values(block: mmap.mmap) -> "memoryview[float]":
    return memoryview(block)[:_VALUE_BYTES].cast("d")


def _whole_lines(block: mmap.mmap) -> bytes:
    """The last line may be half written."""
    written = block[_VALUE_BYTES : block.find(b"\0", _VALUE_BYTES)]
    return written[: written.rfind(b"\n") + 1]
