"""Bring one search's records together in little memory, whatever order they arrive in."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.typing import NDArray

BUCKETS = 1024
_BUFFER_BYTES = 4 << 20
_CHUNK_BYTES = 1 << 19


class Spill:
    """Bytes filed under a bucket, and read back one bucket at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._buffers = [bytearray() for _ in range(BUCKETS)]
        self._buffered = 0
        self._runs: list[NDArray[np.int64]] = []  # where each bucket starts, for each flush

    def add(self, bucket: int, data: bytes) -> None:
        self._buffers[bucket] += data
        self._buffered += len(data)
        if self._buffered > _BUFFER_BYTES:
            self._runs.append(np.cumsum([self._file.tell(), *map(len, self._buffers)]))
            self._file.writelines(self._buffers)
            self._buffers, self._buffered = [bytearray() for _ in range(BUCKETS)], 0

    def buckets(self) -> Iterator[tuple[int, bytes]]:
        """Each bucket that holds something, with its bytes in the order they were added."""
        for bucket, buffer in enumerate(self._buffers):
            pieces = []
            for starts in self._runs:
                self._file.seek(starts[bucket])
                pieces.append(self._file.read(starts[bucket + 1] - starts[bucket]))
            if data := b"".join([*pieces, buffer]):
                yield bucket, data

    def chunks(self) -> Iterator[bytes]:
        """Whole buckets, the small ones put together."""
        chunk = bytearray()
        for _, data in self.buckets():
            chunk += data
            if len(chunk) > _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        if chunk:
            yield bytes(chunk)


@contextmanager
def temporary_spill() -> Iterator[Spill]:
    """A spill in a private, nameless file under TMPDIR, which not even a crash leaves behind."""
    with tempfile.TemporaryFile() as file:
        yield Spill(file)
