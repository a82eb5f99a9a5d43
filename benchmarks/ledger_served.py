"""ledger_quality's MSRD figures again, from pages that real proxies served.

    python -m benchmarks.ledger_served FOLDER [--searches N]

Candidates go to the rerank endpoint with LambdaMART's utilities, in twelve runs of a minute or
more. Then a tenth as many whole searches go through the cluster and the model. Every twentieth
visitor reads a second page, from whichever worker is next, after others have moved the prices.

Visitors without a key share a draw for `slice_seconds`. To keep the run short, those are 1 second
here, in which a few hundred searches arrive: as in the default 10 minutes on a small site.
"""

import http.client
import json
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import EVENRANK, engine
from benchmarks.ledger_quality import HEADER, Case, arguments, film_cases, prepare_films
from benchmarks.load import free_port, listening
from reranker.demo.marketplace import PAGE
from reranker.features import fill
from tests.engines.servers.valkey import TemporaryValkey

CLIENTS = 4
PAUSE = 5  # a client's searches between a visitor's pages
SETTINGS = """
cluster.url = "{url}"
server = {{ port = {port}, admin_port = 0, workers = {workers}, slice_seconds = 1, deadline = 60 }}
ledger = {{ {ledger} }}
[indices.{index}]
scope = "traffic"
{policy}
"""
Ask = Callable[[Callable, int, int], tuple[list[int], str]]  # (post, query, from) -> hits, draw


@contextmanager
def proxies(store: str, folder: Path, **values: str) -> Iterator[list[int]]:
    """Two workers on new SQLite books, or two replicas on a new Valkey. Yields their ports."""
    with ExitStack() as stack:
        own = Path(tempfile.mkdtemp(dir=folder))
        ports, workers, ledger = [free_port()], 2, ""
        if store == "Valkey":
            valkey = stack.enter_context(TemporaryValkey())
            ports, workers, ledger = [*ports, free_port()], 1, f'url = "{valkey.url}"'
        for port in ports:
            file = own / f"{port}.toml"
            file.write_text(SETTINGS.format(port=port, workers=workers, ledger=ledger, **values))
            stack.enter_context(listening([EVENRANK, "serve", "--config", file], port, own))
        yield ports


def post(connection: http.client.HTTPConnection, key: str | None, path: str, body: bytes) -> dict:
    headers = {"Content-Type": "application/json"} | ({"X-Evenrank-Key": key} if key else {})
    connection.request("POST", path, body, headers)
    response = connection.getresponse()
    content, status = response.read(), response.headers["X-Evenrank-Status"]
    if response.status != 200 or status.startswith(("degraded", "skipped")):
        raise RuntimeError(f"{response.status} {status} {content[:300]!r}")
    return json.loads(content)


def by_endpoint(case: Case, index: str) -> Ask:
    market = case.market
    candidates = [
        json.dumps(
            [
                {"id": hit, "score": score, "group": group}
                for hit, (score, group) in enumerate(
                    zip(utilities, market.groups_of(query), strict=True)
                )
            ]
        )
        for query, utilities in enumerate(market.utilities.tolist())
    ]

    def ask(send: Callable, query: int, start: int) -> tuple[list[int], str]:
        body = f'{{"query":"{query}","from":{start},"size":10,"candidates":{candidates[query]}}}'
        answer = send(f"/_evenrank/rerank/{index}", body.encode())
        return answer["ids"], answer["draw"]

    return ask


def by_search(films: pd.DataFrame, index: str, clause: dict) -> Ask:
    ordered = films.sort_values(["qid", "utility"], ascending=[True, False], kind="stable")
    windows = [(rows["query"].iloc[0], [*rows["docno"]]) for _, rows in ordered.groupby("qid")]

    def ask(send: Callable, query: int, start: int) -> tuple[list[int], str]:
        text, ids = windows[query]
        body = {"query": fill(clause, text), "from": start, "_source": False}
        answer = send(f"/{index}/_search", json.dumps(body).encode())
        # A film that ties with the window's last may take its place. It counts as that one.
        found = [hit["_id"] for hit in answer["hits"]["hits"]]
        hits = [ids.index(film) if film in ids else len(ids) - 1 for film in found]
        return [*hits, *range(start + len(hits), start + PAGE)], answer["ext"]["evenrank"]["draw"]

    return ask


def visit(case: Case, ask: Ask, ports: list[int], has_keys: bool) -> tuple[np.ndarray, str]:
    """Each search's first page, and how many second pages of the same draw repeated a hit."""
    pages, draws, repeats = np.zeros((len(case.traffic), PAGE), np.int64), {}, []

    def client(first: int) -> None:
        with ExitStack() as stack:
            connections = [
                stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port)))
                for port in (ports * 2)[:2]
            ]

            def page(search: int, start: int, turn: int) -> tuple[list[int], str]:
                send = partial(post, connections[turn % 2], f"v{search}" if has_keys else None)
                return ask(send, case.traffic[search], start)

            for turn, search in enumerate(range(first, len(pages), CLIENTS)):
                pages[search], draws[search] = page(search, 0, turn)
                if turn % 20 == PAUSE:
                    earlier = search - PAUSE * CLIENTS
                    second, draw = page(earlier, PAGE, turn)
                    if draw == draws[earlier]:
                        repeats.append(not set(second).isdisjoint(pages[earlier]))

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return pages, f"{sum(repeats)} of {len(repeats):,} second pages repeat a hit"


def policy_of(case: Case, **more: str) -> str:
    """The endpoint's callers bring their own groups, whatever the settings call them."""
    keys = case.terms | {"group": "budget_group"} | more
    return "\n".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())


def main(url: str, scratch: Path) -> None:
    given = arguments()
    folder = given.keep or scratch
    films = prepare_films(given.data / "msrd", url, folder)
    [(index, settings)] = tomllib.loads((folder / "evenrank.toml").read_text())["indices"].items()
    cases = film_cases(films, np.random.default_rng(given.seed), given.searches)
    print(HEADER)

    def report(case: Case, ask: Ask, store: str, has_keys: bool, policy: str, way: str) -> None:
        with proxies(store, scratch, url=url, index=index, policy=policy) as ports:
            pages, repeats = visit(case, ask, ports, has_keys)
        keys = "keys" if has_keys else "no keys"
        print(case.row(f"{way}, {store}, {keys}; {repeats}", pages), flush=True)

    for case, store, has_keys in product(cases, ("SQLite", "Valkey"), (True, False)):
        policy = policy_of(case, relevance="score")
        report(case, by_endpoint(case, index), store, has_keys, policy, "Endpoint")
    case = replace(cases[0], traffic=cases[0].traffic[: given.searches // 10])
    policy = policy_of(case, model=str(folder / "model.json"))
    report(case, by_search(films, index, settings["query"]), "SQLite", True, policy, "Searches")


if __name__ == "__main__":
    with engine() as engine_url, tempfile.TemporaryDirectory() as temporary:
        main(engine_url, Path(temporary))
