"""`evenrank serve`'s processes: a supervisor that holds the ports, and workers that it replaces."""

import asyncio
import gc
import json
import logging
import multiprocessing
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from multiprocessing.process import BaseProcess
from pathlib import Path
from queue import Empty, SimpleQueue

import uvloop

from reranker.config import load_settings
from reranker.proxy.indices.catalog import Catalog
from reranker.proxy.process.server import DRAIN_SECONDS, Listeners, prepare, serving
from reranker.proxy.service import Service
from reranker.proxy.telemetry.counters import Counters
from reranker.proxy.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SIGNALS = (*STOP_SIGNALS, signal.SIGHUP, signal.SIGCHLD)
RESTART_SECONDS = 0.5  # at least this long between replacements, should workers die at once
RELOAD_SECONDS = 5.0  # the least time that `POST /reload` gives the other workers to follow
# How soon a thread with large work yields to the event loop, which asks many times for each search.
SWITCH_SECONDS = 0.0005


class JsonFormatter(logging.Formatter):
    """The operator's log: one JSON object a line."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def supervise(path: Path | None, catalog: Catalog, listeners: Listeners) -> None:
    """Workers are forked, so each starts warm and with the last settings that were good."""
    logging.getLogger().handlers[0].setFormatter(JsonFormatter())
    received: SimpleQueue[int] = SimpleQueue()
    for handled in SIGNALS:
        signal.signal(handled, lambda number, _: received.put(number))
    # Each request holds two sockets, and the usual soft limit is 1,024 files.
    with suppress(ValueError):  # macOS names a hard limit that it does not grant
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()  # or each full collection would walk the libraries' objects, mid-search
    sys.setswitchinterval(SWITCH_SECONDS)
    counters = Counters(catalog.settings.server.workers)

    def start(at: int) -> BaseProcess:
        counters.claim(at)
        return _start(path, catalog, listeners, Metrics(counters))

    workers = [start(at) for at in range(catalog.settings.server.workers)]
    fields = {
        "url": listeners.url,
        "admin": listeners.admin_url,
        "indices": [*catalog.indices],
        "reranked": catalog.reranked_names(),
    }
    log.info("Serving.", extra={"fields": fields})
    try:
        while (number := _next(received)) not in STOP_SIGNALS:
            loaded = _load(path, catalog) if number == signal.SIGHUP else None
            if isinstance(loaded, Catalog):
                catalog = loaded
                for worker in workers:
                    if worker.is_alive() and worker.pid:
                        os.kill(worker.pid, signal.SIGHUP)
            for at, worker in enumerate(workers):
                if not worker.is_alive():
                    log.error("Worker %s ended with code %s.", worker.pid, worker.exitcode)
                    workers[at] = start(at)
                    time.sleep(RESTART_SECONDS)
    finally:
        listeners.close()
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join(2 * DRAIN_SECONDS)
            worker.kill()
        log.info("Stopped.")


def _next(received: SimpleQueue[int]) -> int | None:
    try:
        return received.get(timeout=1)
    except Empty:
        return None


def _load(path: Path | None, running: Catalog) -> Catalog | str:
    """The new catalog, or what is wrong with it."""
    try:
        catalog = prepare(load_settings(path), running)
    except Exception as error:  # no bad file may stop what is serving
        log.error("Kept the old settings and models: %s", error)
        return str(error)
    for problem in catalog.refused.values():
        log.error("Kept the old settings and model of one index: %s", problem)
    return catalog


def _start(
    path: Path | None, catalog: Catalog, listeners: Listeners, metrics: Metrics
) -> BaseProcess:
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: uvloop.run(_work(path, catalog, listeners, metrics))
    )
    # Held back until the worker has handlers of its own.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        worker.start()
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    return worker


async def _work(
    path: Path | None, catalog: Catalog, listeners: Listeners, metrics: Metrics
) -> None:
    loop = asyncio.get_running_loop()
    stop, one_at_a_time = asyncio.Event(), asyncio.Lock()
    service = Service(catalog, metrics)
    catalog.refresh_soon()  # a replacement inherits the supervisor's view, which may be days old

    async def reload() -> str | None:
        async with one_at_a_time:
            loaded = await asyncio.to_thread(_load, path, service.catalog)
            if isinstance(loaded, str):
                metrics.reloads("failed").inc()
                return loaded
            await service.adopt(loaded)
            log.info("Reloaded.", extra={"fields": {"reranked": loaded.reranked_names()}})
            metrics.reloads("done").inc()
            return None

    async def reload_everywhere() -> str | None:
        started, workers = time.monotonic(), service.settings.server.workers
        if problem := await reload():
            return problem
        # The supervisor loads the settings too, and then has each worker do so.
        expected = metrics.reloads_so_far() + workers
        os.kill(os.getppid(), signal.SIGHUP)
        # A worker that dies meanwhile never reports, and its replacement has the new settings.
        give_up_at = time.monotonic() + RELOAD_SECONDS + workers * 2 * (time.monotonic() - started)
        while workers > 1 and metrics.reloads_so_far() < expected and time.monotonic() < give_up_at:
            await asyncio.sleep(0.05)
        if refused := service.catalog.refused:
            return f"{' '.join(refused.values())} All other indices were reloaded."
        return None

    def on_orphaned(sentinel: int) -> None:
        loop.remove_reader(sentinel)
        stop.set()

    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, stop.set)
    loop.add_signal_handler(signal.SIGHUP, lambda: service.start(reload()))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    if supervisor := multiprocessing.parent_process():
        loop.add_reader(supervisor.sentinel, on_orphaned, supervisor.sentinel)
    async with serving(service, listeners, reload_everywhere):
        await stop.wait()
