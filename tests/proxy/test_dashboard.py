"""Each query of docker/dashboard.json, on a real Prometheus that scrapes the proxy."""

import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest

from benchmarks.load import free_port
from tests.proxy.support import send
from tests.proxy.trouble import eventually, proxy_and_admin, total

DOCKER = Path(__file__).parents[2] / "docker"
DASHBOARD = json.loads((DOCKER / "dashboard.json").read_text())
ATTENTION = 1 / np.log2(np.arange(2, 12))
SEARCHES = 40
# Generated. The last three are new, and no page can afford them or pay their seller's share.
SCORES = [*np.linspace(10, 9, 27), 1, 1, 1]
LISTINGS = [
    {"_id": at, "score": score, "seller": "far", "listed": int(time.time() * 1000)}
    if score == 1
    else {"_id": at, "score": score, "seller": f"seller {at}", "listed": 0}
    for at, score in enumerate(SCORES)
]
MAPPING = {"properties": {"seller": {"type": "keyword"}, "listed": {"type": "date"}}}
MARKET = {
    "group": "seller",
    "scope": "traffic",
    "max_cost": 0.02,
    "shares": {"far": 0.3},
    "newcomers": {"field": "listed", "within": "30d", "impressions": 100},
}
BY_SCORE = {"query": {"function_score": {"field_value_factor": {"field": "score"}}}}


@contextmanager
def prometheus(folder, targets):
    """Yield a function that answers a query with {labels: value}."""
    scraping = {"job_name": "evenrank", "static_configs": [{"targets": targets}]}
    settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scraping]}
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    address = f"127.0.0.1:{free_port()}"

    def ask(query):
        with suppress(ConnectionError):  # it is starting, as it is when it answers 503
            answer = send(f"http://{address}", f"/api/v1/query?{urlencode({'query': query})}")
            if answer.code != 503:
                assert answer.code == 200, answer.raw
                found = answer.json["data"]["result"]
                return {tuple(one["metric"].values()): float(one["value"][1]) for one in found}
        return {}

    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as server:
        try:
            yield ask
        finally:
            server.kill()


def traffic(url, index, name):
    """Returns the mean cost of the searches that are reranked, going by their pages."""
    path, costs = f"/{index}/_search", []
    for visitor in range(SEARCHES):
        page = send(url, path, BY_SCORE, headers={"X-Evenrank-Key": f"{name} {visitor}"})
        utility = [SCORES[int(docno)] for docno in page.ids] @ ATTENTION
        costs.append(1 - utility / (SCORES[:10] @ ATTENTION))
        if visitor % 4 == 0:
            send(url, path, {"sort": "score"})
            send(url, path, {"size": 0})
        if visitor % 2 == 0:
            send(url, path, {"query": {"ids": {"values": ["29"]}}})
            costs.append(0.0)
    return np.mean(costs)


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus on PATH")
def test_each_panel_shows_what_the_callers_saw(engine_url, load, tmp_path):
    index = load(LISTINGS, MAPPING)
    with proxy_and_admin(engine_url, {index: MARKET}) as (url, admin):
        traffic(url, index, "earlier")  # a rate needs its series to exist beforehand
        eventually(lambda: total(admin, "ledger_behind"))
        # Two names for one port stand for two replicas that share their books.
        targets = [urlsplit(admin).netloc, f"localhost:{urlsplit(admin).port}"]
        with prometheus(tmp_path, targets) as ask:
            eventually(lambda: len(ask("evenrank_index_ready")) == 2)
            started = time.monotonic()
            cost = traffic(url, index, "now")
            seconds = (time.monotonic() - started) / SEARCHES
            # With fewer scrapes, Prometheus extrapolates each series by a different factor.
            scrapes = min(ask("count_over_time(evenrank_index_ready[10m])").values()) + 4
            eventually(
                lambda: len(ask(f"count_over_time(evenrank_index_ready[10m]) >= {scrapes}")) == 2
            )

            shown = {}
            for panel in DASHBOARD["panels"]:
                for target in panel["targets"]:
                    query = target["expr"].replace("$__rate_interval", "10m")
                    assert not ask(query.replace("$index", "another"))
                    title = target["legendFormat"] if len(panel["targets"]) > 1 else panel["title"]
                    shown[title] = ask(query.replace("$index", index))
            choices = DASHBOARD["templating"]["list"][-1]["query"]
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", choices).groups()
            assert ask(f"count by ({label}) ({metric})") == {(index,): 2}
            # The alerts on debts select these books by the same label.
            assert ask('evenrank_ledger_due{scope="traffic"}')

    policy, near_cost = (index, "default"), pytest.approx(cost, rel=0.1)
    # Of eight searches, four cannot pay the share, two find one seller, and one is for facets.
    assert shown.pop("fair") == {(): pytest.approx(2 / 7, abs=0.02)}
    assert shown.pop("as near as possible") == {(): pytest.approx(4 / 7, abs=0.02)}
    assert cost > 0.005
    assert shown.pop("Cost of fairness") == {(): near_cost}
    assert shown.pop("Cost by policy") == {policy: near_cost}
    assert shown.pop("Sellers behind") == {(): 1}
    assert shown.pop("Sellers behind by policy") == {policy: 1}
    assert shown.pop("Newcomers waiting") == {(): 3}
    assert shown.pop("Newcomers waiting by policy") == {policy: 3}
    assert 0 < shown.pop("Latency")[()] < seconds
    stages = shown.pop("Latency by stage, 95th percentile")
    assert stages.keys() == {("window",), ("rank",), ("page",)}
    assert all(0 < value <= 5 for value in stages.values())
    rates = shown.pop("Searches by status")
    assert rates["sort", "skipped"] / sum(rates.values()) == pytest.approx(1 / 8, abs=0.02)
    assert not shown, "every panel needs a check"
