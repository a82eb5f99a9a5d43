"""Send documents in batches, while the next batch is being prepared."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event
from typing import Any

import msgspec
from opensearchpy import OpenSearch, exceptions

from indexer.connection import describe
from indexer.errors import EvenrankError

BATCH_BYTES = 2**21
BATCH_DOCUMENTS = 5000
IN_FLIGHT = 2
RETRY_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 16)


class BulkItem(msgspec.Struct, gc=False):
    """One document on its way, with what the report needs to know of it."""

    lines: bytes  # the action and the document
    line: int
    source: str
    groups: list[Any]
    error: str | None = None  # why the engine refused it


def bulk_lines(document_id: str, document: bytes) -> bytes:
    return b'{"index":{"_id":%b}}\n%b\n' % (msgspec.json.encode(document_id), document)


def send(
    client: OpenSearch, index: str, items: Iterable[BulkItem]
) -> Generator[list[BulkItem], None, None]:
    """Yield each batch, in order, once the engine has answered for all of it."""
    pending: deque[Future[list[BulkItem]]] = deque()
    abandoned = Event()
    # Leaving the pool waits for requests in flight, which could else recreate a deleted index.
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        try:
            for batch in _batches(items):
                pending.append(pool.submit(_deliver, client, index, batch, abandoned))
                if len(pending) > IN_FLIGHT:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            abandoned.set()


def _batches(items: Iterable[BulkItem]) -> Iterator[list[BulkItem]]:
    batch: list[BulkItem] = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(item.lines)
        if size >= BATCH_BYTES or len(batch) == BATCH_DOCUMENTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _deliver(
    client: OpenSearch, index: str, batch: list[BulkItem], abandoned: Event
) -> list[BulkItem]:
    waiting = batch
    for pause in (0, *RETRY_SECONDS):
        if abandoned.wait(pause):
            return batch
        waiting, reason = _post(client, index, waiting)
        if not waiting:
            return batch
    raise EvenrankError(
        f"The cluster still answers 429 after {len(RETRY_SECONDS)} retries ({reason}). "
        "Check its load and free disk space, then run this again."
    )


def _post(client: OpenSearch, index: str, items: list[BulkItem]) -> tuple[list[BulkItem], str]:
    """Note refusals on their items. Return the items to send again, and the engine's reason."""
    try:
        response = client.bulk(
            body=b"".join([item.lines for item in items]),
            index=index,
            filter_path="errors,items.*.status,items.*.error",
            request_timeout=300,
        )
    except exceptions.TransportError as error:
        if error.status_code != 429:
            raise
        return items, str(error.error)
    if not response["errors"]:
        return [], ""
    again, reason = [], ""
    for item, outcome in zip(items, response["items"], strict=True):
        status, problem = outcome["index"]["status"], outcome["index"].get("error")
        if status == 429:
            again.append(item)
            reason = describe(problem)
        elif status == 400 and "Document ID is not supported" in describe(problem):
            raise EvenrankError(
                "This collection refuses document ids, as AWS's vector and time series collections "
                "do. Index into a collection of the type Search."
            )
        elif status == 400:
            item.error = describe(problem)
        elif problem:  # not the document's fault, so the others would fail too
            raise EvenrankError(f"The cluster cannot store documents: {describe(problem)}.")
    return again, reason
