"""Where impression records go: files, or an index that several replicas share."""

import os
import secrets
import time
from pathlib import Path
from typing import Protocol

from opensearchpy import OpenSearch, RequestError

from indexer.errors import EvenrankError
from reranker.config import Settings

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
    if settings.log.path:
        return FileSink(settings.log.path, settings.log.max_file_mb << 20)
    return IndexSink(settings.cluster.connect(), settings.log.index) if settings.log.index else None


class FileSink:
    """Each file has one writer and is only appended to, so no fault spoils an earlier line."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise EvenrankError(f"[log] path must be a folder: {error}") from error
        if not os.access(folder, os.W_OK | os.X_OK):
            raise EvenrankError(f"[log] path: cannot write to {folder}. Check its permissions.")
        self._folder, self._max_bytes = folder, max_bytes
        self._file: int | None = None
        self._day = ""

    def write(self, records: list[bytes]) -> int:
        file = self._current()
        size, lines = os.fstat(file).st_size, memoryview(b"\n".join([*records, b""]))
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
        path = self._folder / f"impressions-{now}-{secrets.token_hex(4)}.jsonl"
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        self._day = now[:8]
        return self._file


class IndexSink:
    def __init__(self, client: OpenSearch, index: str) -> None:
        self._client, self._index = client, index
        self._is_mapped = False

    def write(self, records: list[bytes]) -> int:
        if not self._is_mapped:
            self._map()
        # Our own ids make the client's retries harmless.
        body = b"".join(
            b'{"index":{"_id":"%s"}}\n%s\n' % (secrets.token_urlsafe(15).encode(), record)
            for record in records
        )
        items = self._client.bulk(index=self._index, body=body)["items"]
        return sum("error" not in item["index"] for item in items)

    def close(self) -> None:
        self._client.close()

    def _map(self) -> None:
        indices = self._client.indices
        if not indices.exists(index=self._index):
            try:
                indices.create(index=self._index, body={"mappings": _MAPPING})
            except RequestError as error:  # another worker may have been quicker
                if error.error != "resource_already_exists_exception":
                    raise
        indices.put_mapping(index=self._index, body={"properties": {"evenrank": _OPAQUE}})
        self._is_mapped = True
