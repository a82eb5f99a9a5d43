"""The hand-written HTTP pool, against a server that sends exactly the bytes it is told to."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import uvloop
from multidict import CIMultiDict

from reranker.config import ClusterSettings
from reranker.proxy.cluster import pool
from reranker.proxy.cluster.pool import Pool, Unreachable
from reranker.proxy.cluster.upstream import Upstream

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
HANG_UP, PAUSE = "hang up", "pause"


@asynccontextmanager
async def scripted(*answers, answer_to=None):
    """Each answer is a list of bytes to write, pauses, and perhaps a hang-up.

    Yields the URL and the requests, each with the number of its connection.
    """
    answers, seen, writers = list(answers), [], []

    async def serve(reader, writer):
        writers.append(writer)
        connection = len(writers)
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = head.partition(b"Content-Length: ")[2].partition(b"\r")[0]
                seen.append((connection, head + await reader.readexactly(int(length or 0))))
                for step in answer_to(connection) if answer_to else answers.pop(0):
                    if step == HANG_UP:
                        return
                    await asyncio.sleep(0.1 if step == PAUSE else 0.001)
                    if step != PAUSE and not writer.is_closing():
                        writer.write(step)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", seen
        for writer in writers:
            writer.close()


def exchange(*answers, timeout=5, between=0):
    """One request for each answer. Returns the replies or errors, and the connection of each."""

    async def run():
        async with scripted(*answers) as (url, seen):
            connections, results = Pool(url, None, timeout), []
            for _ in answers:
                sent = connections.send("POST", "/", CIMultiDict(), b"{}")
                results += await asyncio.gather(sent, return_exceptions=True)
                await asyncio.sleep(between)
            connections.close()
            return results, [connection for connection, _ in seen]

    return uvloop.run(run())


def test_a_request_is_written_in_full():
    async def run():
        async with scripted([OK]) as (url, seen):
            headers = CIMultiDict([("A", "1"), ("A", "\udce9")])
            await Pool(f"{url}/base", None, 5).send("GET", "/x?y=1", headers, b"body")
            return url.removeprefix("http://").encode(), seen[0][1]

    host, request = uvloop.run(run())
    assert request == (
        b"GET /base/x?y=1 HTTP/1.1\r\nHost: %s\r\nA: 1\r\nA: \xe9\r\nContent-Length: 4\r\n\r\nbody"
        % host
    )


@pytest.mark.parametrize(
    ("answer", "is_reused"),
    [
        ([OK], True),
        ([bytes([byte]) for byte in OK], True),
        ([CHUNKED + b"1\r\no", b"\r\n1\r\nk\r\n0\r\n\r\n"], True),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", OK], True),
        ([OK.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n")], False),
        ([b"HTTP/1.1 200 OK\r\n\r\no", b"k", HANG_UP], False),
        ([OK + OK.replace(b"ok", b"no")], False),
        ([OK, HANG_UP], False),
    ],
    ids=["plain", "dripped", "chunked", "interim", "closing", "no length", "extra", "hung up"],
)
def test_every_framing_gives_the_body_and_spoils_no_later_answer(answer, is_reused):
    replies, connections = exchange(answer, [OK], between=0.02)
    assert [(reply.code, reply.body) for reply in replies] == [(200, b"ok")] * 2
    assert connections == [1, 1 if is_reused else 2]


@pytest.mark.parametrize(
    "answer",
    [
        [HANG_UP],
        [OK[:-1], HANG_UP],
        [CHUNKED + b"1\r\no\r\n", HANG_UP],
        [b"SSH-2.0\r\n"],
    ],
)
def test_a_cut_or_garbled_answer_is_an_error(answer):
    (error, reply), connections = exchange(answer, [OK])
    assert isinstance(error, ConnectionError)
    assert (reply.body, connections) == (b"ok", [1, 2])


def test_a_late_answer_never_reaches_the_next_caller():
    late = [PAUSE, PAUSE, PAUSE, OK.replace(b"ok", b"no")]
    (error, reply), connections = exchange(late, [OK], timeout=0.25)
    assert isinstance(error, TimeoutError)
    assert (reply.body, connections) == (b"ok", [1, 2])


def test_nor_does_the_answer_to_a_cancelled_request():
    async def run():
        async with scripted([PAUSE, OK.replace(b"ok", b"no")], [PAUSE, OK]) as (url, seen):
            connections = Pool(url, None, 5)
            first = asyncio.create_task(connections.send("GET", "/", CIMultiDict(), b""))
            while not seen:
                await asyncio.sleep(0.001)
            first.cancel()
            await asyncio.wait([first])
            return await connections.send("GET", "/", CIMultiDict(), b"")

    assert uvloop.run(run()).body == b"ok"


def test_a_long_idle_connection_is_not_used(monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.01)
    assert exchange([OK], [OK], between=0.03)[1] == [1, 2]


def test_a_closed_port_means_that_nothing_was_sent(dead_url):
    with pytest.raises(Unreachable):
        uvloop.run(Pool(dead_url, None, 5).send("GET", "/", CIMultiDict(), b""))


@pytest.mark.parametrize("is_relayed", [False, True])
def test_a_retry_takes_a_fresh_connection_when_every_pooled_one_is_stale(is_relayed):
    stale = set()

    async def ask(upstream):
        if not is_relayed:
            return (await upstream.search("/", CIMultiDict(), b"")).body
        async with await upstream.open("GET", "/", CIMultiDict(), None, read_only=True) as answer:
            return await answer.read()

    async def run():
        script = scripted(answer_to=lambda at: [HANG_UP] if at in stale else [PAUSE, OK])
        async with script as (url, seen):
            upstream = Upstream(ClusterSettings(url=url))
            await asyncio.gather(*(ask(upstream) for _ in range(8)))
            stale.update(connection for connection, _ in seen)
            bodies = [await ask(upstream) for _ in range(3)]
            await upstream.close()
            return bodies

    assert uvloop.run(run()) == [b"ok"] * 3
    assert len(stale) == 8
