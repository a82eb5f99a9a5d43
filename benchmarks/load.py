"""Bounded HTTP load on loopback, and the processes to aim it at."""

import asyncio
import http.client
import json
import re
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import uvloop

Call = Callable[[dict], object]
UNRANKED = re.compile(rb"(skipped|degraded); reason=")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def listening(arguments: Sequence[object], port: int, folder: Path) -> Iterator[subprocess.Popen]:
    """Run a server until the block ends."""
    with (
        (folder / f"server-{port}.log").open("w+") as log,
        subprocess.Popen(list(map(str, arguments)), stdout=log, stderr=log) as process,
    ):
        try:
            for _ in range(2400):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.05)
            yield process
        finally:
            process.terminate()


def caller(port: int, path: str, must_be_ranked: bool = False) -> Call:
    """The leanest client there is, so that its own time does not flatter a ratio."""
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def call(body: dict) -> bytes:
        connection.request(
            "POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        content, status = response.read(), response.headers.get("X-Evenrank-Status", "")
        if response.status != 200 or (must_be_ranked and UNRANKED.search(status.encode())):
            raise RuntimeError(f"{response.status} {status} {content[:300]!r}")
        return content

    return call


def both_requests(engine_port: int, name: str, bodies: list[dict], fields: list[str]) -> Call:
    """The window and a page with no proxy: the least that a fair search could take."""
    search = caller(engine_port, f"/{name}/_search")
    get = caller(engine_port, f"/{name}/_mget?realtime=false")
    pages = {id(b): [h["_id"] for h in json.loads(search(b))["hits"]["hits"]] for b in bodies}
    window = {
        "size": 100,
        "stored_fields": "_none_",
        "docvalue_fields": fields,
        "seq_no_primary_term": True,
    }
    return lambda body: (search(body | window), get({"ids": pages[id(body)]}))


def medians(
    calls: dict[str, Call], bodies: Sequence[dict], warm: int, count: int
) -> dict[str, float]:
    """Take turns in short bursts, so that drift in the machine hits every call alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    supply = cycle(bodies)
    for _ in range((warm + count) // 25):
        burst = list(islice(supply, 25))
        for name, call in calls.items():
            for body in burst:
                start = time.perf_counter()
                call(body)
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken[warm:]) for name, taken in times.items()}


def under_load(
    port: int, path: str, bodies: Sequence[dict], count: int, rate: float | None = None
) -> tuple[float, np.ndarray]:
    """Send `count` searches, evenly at `rate` or else flat out; return the rate and latencies.

    At a rate, latency runs from when a search was due, so that a stall counts in full.
    """
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    texts = map(json.dumps, bodies)
    requests = [f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode() for text in texts]
    latencies: list[float] = []

    async def client(due: asyncio.Queue) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while job := await due.get():
            request, start = job[0], job[1] or time.perf_counter()
            writer.write(request)
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            if not headers.startswith(b"http/1.1 200") or UNRANKED.search(headers):
                raise RuntimeError(headers.decode())
            await reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0]))
            latencies.append(time.perf_counter() - start)
        writer.close()

    async def drive() -> None:
        due: asyncio.Queue = asyncio.Queue()
        clients = [asyncio.create_task(client(due)) for _ in range(32 if rate else 8)]
        loop = asyncio.get_running_loop()

        def pace() -> None:  # on a thread, since the loop's timers tick in whole milliseconds
            start = time.perf_counter()
            for number, request in enumerate(islice(cycle(requests), count)):
                at = start + number / rate if rate else 0
                time.sleep(max(0, at - time.perf_counter())) if rate else None
                loop.call_soon_threadsafe(due.put_nowait, (request, at))

        await asyncio.to_thread(pace)
        for _ in clients:
            due.put_nowait(None)
        await asyncio.gather(*clients)

    start = time.perf_counter()
    uvloop.run(drive())
    return count / (time.perf_counter() - start), np.array(latencies)


def stalled_seconds(seconds: float) -> float:
    """The time that the machine itself takes from a process which only reads the clock."""
    lost, last = 0.0, time.perf_counter()
    end = last + seconds
    while (now := time.perf_counter()) < end:
        lost += now - last if now - last > 0.001 else 0.0
        last = now
    return lost
