"""Where impression records go: files, or an index that several replicas share."""

import os
import secrets
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from opensearchpy import OpenSearch, RequestError

from indexer.connection import describe, explained
from indexer.errors import EvenrankError
from reranker.config import Settings

WRITE_SECONDS = 10
_KEYWORD = {"type": "keyword"}
# Stored but not mapped: group and feature names must not become searchable fields.
_OPAQUE = {"type": "object", "enabled": False}
_MAPPING = {
    "dynamic": False,
    "properties": {
        **dict.fromkeys(("query_id", "client_id", "application"), _KEYWORD),
        "user_query": {**_KEYWORD, "ignore_above": 1024},
        "timestamp": {"type": "date"},
        "evenrank": _OPAQUE,
    },
}


class Sink(Protocol):
    def write(self, records: list[bytes]) -> int:
        """Store records, and return how many were stored."""

    def close(self) -> None: ...


def open_sink(settings: Settings) -> Sink | None:
    """Check the destination. No file or connection is opened before the first record."""
    log, workers = settings.log, settings.server.workers
    if log.path and log.max_total_mb:
        # The files being written may take up to half of the total, and old ones get the rest.
        total = log.max_total_mb << 20
        file_bytes = min(log.max_file_mb << 20, total // (2 * workers + 8))
        return FileSink(log.path, file_bytes, keep_bytes=total - workers * file_bytes)
    if log.path:
        return FileSink(log.path, log.max_file_mb << 20)
    return IndexSink(settings.cluster.connect(), log.index) if log.index else None


def log_problem(settings: Settings) -> str | None:
    """Why the log's index could not take records, if that is so. This creates the index."""
    sink = open_sink(settings)
    if isinstance(sink, IndexSink):
        try:
            sink.prepare()
        except EvenrankError as error:
            return str(error)
    return None


class FileSink:
    """Each file has one writer and is only appended to, so no fault spoils an earlier line.

    A file ends with the record that takes it to `max_bytes`. With `keep_bytes`, starting a file
    deletes the oldest ones until no more than that is left.
    """

    def __init__(self, folder: Path, max_bytes: int, keep_bytes: int | None = None) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise EvenrankError(f"[log] path must be a folder: {error}") from error
        if not os.access(folder, os.W_OK | os.X_OK):
            raise EvenrankError(f"[log] path: cannot write to {folder}. Check its permissions.")
        self._folder, self._max_bytes, self._keep_bytes = folder, max_bytes, keep_bytes
        self._file: int | None = None
        self._day = ""

    def write(self, records: list[bytes]) -> int:
        waiting = deque(records)
        while waiting:
            file = self._current()
            size, lines = os.fstat(file).st_size, bytearray()
            while waiting and size + len(lines) < self._max_bytes:
                lines += waiting.popleft() + b"\n"
            try:
                while lines:
                    lines = lines[os.write(file, lines) :]
            except OSError:
                os.ftruncate(file, size)  # leave no half line for the next record to join
                raise
        return len(records)

    def close(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            os.close(file)

    def _current(self) -> int:
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        if self._file is not None:
            state = os.fstat(self._file)
            if state.st_size < self._max_bytes and state.st_nlink and now.startswith(self._day):
                return self._file
        self.close()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._keep_bytes is not None:
            _prune(self._folder, self._keep_bytes)
        path = self._folder / f"impressions-{now}-{secrets.token_hex(4)}.jsonl"
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        self._day = now[:8]
        return self._file


def _prune(folder: Path, keep_bytes: int) -> None:
    files = []
    for path in folder.glob("impressions-*.jsonl*"):  # gzipped ones too
        with suppress(FileNotFoundError):  # another worker is pruning as well
            state = path.stat()
            files.append((state.st_mtime_ns, state.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > keep_bytes:
            path.unlink(missing_ok=True)


class IndexSink:
    """Writes to an index, an alias or a data stream."""

    def __init__(self, client: OpenSearch, index: str) -> None:
        client.transport.retry_on_timeout = True  # on the next node, should one be frozen
        self._client, self._index = client, index
        self._is_prepared = self._is_stream = False

    def write(self, records: list[bytes]) -> int:
        if not self._is_prepared:
            self.prepare()
        start = b"{"
        if self._is_stream:
            start = b'{"@timestamp":%d,' % (time.time_ns() // 1_000_000)
        # With our own ids, a record that the client sends again conflicts and is not doubled.
        body = b"".join(
            b'{"create":{"_id":"%s"}}\n%s%s\n' % (secrets.token_hex(10).encode(), start, record[1:])
            for record in records
        )
        with explained(self._client, f"write to the log index {self._index!r}"):
            answer = self._client.bulk(index=self._index, body=body, request_timeout=WRITE_SECONDS)
        results = [item["create"] for item in answer["items"]]
        errors = [result["error"] for result in results if result["status"] not in (201, 409)]
        if len(errors) == len(records):
            self._is_prepared = False  # it may have been replaced by a data stream
            raise EvenrankError(f"The log index {self._index!r} refuses: {describe(errors[0])}")
        return len(records) - len(errors)

    def close(self) -> None:
        self._client.close()

    def prepare(self) -> None:
        """Create the index if need be, and keep our part of each record out of its mapping."""
        indices, quickly = self._client.indices, {"request_timeout": WRITE_SECONDS}
        with explained(self._client, f"prepare the log index {self._index!r}"):
            if not indices.exists(index=self._index, **quickly):
                self._create()
            opaque = {"properties": {"evenrank": _OPAQUE}}
            indices.put_mapping(index=self._index, body=opaque, **quickly)
            self._is_stream = bool(
                indices.get(index=self._index, filter_path="*.data_stream", **quickly)
            )
        self._is_prepared = True

    def _create(self) -> None:
        indices, quickly = self._client.indices, {"request_timeout": WRITE_SECONDS}
        try:
            try:
                indices.create(index=self._index, body={"mappings": _MAPPING}, **quickly)
            except RequestError as error:
                if "data stream" not in str(error):  # a template reserves the name for one
                    raise
                indices.create_data_stream(name=self._index, **quickly)
        except RequestError as error:  # another worker may have been quicker
            if error.error != "resource_already_exists_exception":
                raise
