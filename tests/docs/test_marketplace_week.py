"""A generated marketplace's week, by the commands and settings of its guide."""

import json
import shlex
import tomllib
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from tests.docs.test_manual import ROOT, blocks
from tests.ledger.test_proxy import served
from tests.proxy.support import send

GUIDE = ROOT / "docs" / "marketplace.md"
PRODUCTS, VISITORS = 12, 700


def write_catalogue(rng):
    """Small sellers write longer titles, so they rank lower. One seller posts 60 copies."""
    sellers = pd.DataFrame({"seller": [f"seller-{number}" for number in range(80)]})
    sellers["size"] = np.where(sellers.index < 40, "small", "large")
    listings = sellers.sample(100 * PRODUCTS, replace=True, random_state=rng)
    padding = rng.integers(12, 20, len(listings)) + 4 * (listings["size"] == "small")
    listings["title"] = [f"product{at % PRODUCTS}{' x' * n}" for at, n in enumerate(padding)]
    copies = pd.DataFrame({"seller": ["copier"] * 60, "title": "product0" + " x" * 11})
    listings = pd.concat([listings.drop(columns="size"), copies], ignore_index=True)
    days_old = np.where(listings.index % 100 == 7, 2, 200)
    listings["listed_at"] = (pd.Timestamp.now() - pd.to_timedelta(days_old, "D")).strftime("%F")
    listings.rename_axis("id").to_csv("listings.csv")
    sellers.to_csv("tiers.csv", index=False)


def shop_for_a_week(url, index):
    """Returns the events, and the fair pages. Those are made to sell three times as much."""
    events, pages, arrivals = [], [], Counter()
    for visitor in range(VISITORS):
        search = {"query": {"match": {"title": f"product{visitor % PRODUCTS}"}}}
        answer = send(url, f"/{index}/_search", search, headers={"X-Evenrank-Key": str(visitor)})
        if is_fair := answer.headers["X-Evenrank-Policy"] == "default":
            pages.append([hit["_source"]["seller"] for hit in answer.hits])
        # By turns, since each run's index draws another split, and chance could hide the gain.
        arrivals[is_fair] += 1
        if arrivals[is_fair] % 20 < (9 if is_fair else 3):
            hit = {"object": {"object_id": answer.ids[0]}, "position": {"ordinal": 1}}
            event = {"query_id": answer.json["ext"]["ubi"]["query_id"], "event_attributes": hit}
            events += [event | {"action_name": name} for name in ("click", "purchase")]
        if visitor % 5 == 0:  # a scraper, which sends no key
            send(url, f"/{index}/_search", {"query": {"match": {"title": "product1"}}})
    return events, pages


def test_the_guide_runs_a_week(evenrank, engine_url, new_index_name):
    rng, index = np.random.default_rng(0), new_index_name()
    lines = "".join(blocks(GUIDE, "sh")).replace("http://127.0.0.1:9200", engine_url)
    commands = [
        shlex.split(line, comments=True) for line in lines.replace("shop", index).splitlines()
    ]
    load, init, *curls, by_seller, by_size, statement = commands
    write_catalogue(rng)
    assert evenrank(*load[1:]).code == evenrank(*init[1:]).code == 0

    settings, [guides] = Path("evenrank.toml"), blocks(GUIDE, "toml")
    written = tomllib.loads(settings.read_text())["indices"][index]
    for key in ("group", "scope", "due", "tolerance", "max_cost"):
        assert written[key] == tomllib.loads(guides)["indices"]["shop"][key]
    server = "server = { port = 0, admin_port = 0, deadline = 60 }"
    settings.write_text(f'cluster.url = "{engine_url}"\n{server}\n{guides.replace("shop", index)}')
    with served(Path.cwd()) as proxy:
        events, pages = shop_for_a_week(proxy.url, index)
        paths = [url.partition("9281")[2] for _, url in curls]
        everyone, one = (send(proxy.admin, path, method="GET").json["books"][0] for path in paths)
    assert everyone["accounts"] > 70 and [a["group"] for a in one["owed_most"]] == ["seller-7"]
    assert max(max(Counter(page).values()) for page in pages) == 3

    def report(command):
        assert evenrank(*command[1:], "--json", "report.json").code == 0
        return json.loads(Path("report.json").read_text())

    Path("events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    arms = report(by_seller)["arms"]
    assert arms["default"]["short_share"] < arms["none"]["short_share"] / 2
    fair, plain = (report(by_size)["arms"][arm] for arm in ("default", "none"))
    assert (
        fair["groups"]["small"]["exposure_share"] > 2 * plain["groups"]["small"]["exposure_share"]
    )
    assert fair["purchase"] + plain["purchase"] == len(events) / 2
    assert fair["purchase_change_low"] > 0
    assert report(statement)["statement"]["received"] > 0
