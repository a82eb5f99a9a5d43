"""Generated tables and logs."""

from datetime import UTC, datetime, timedelta

import msgspec
import numpy as np
import pandas as pd
from msgspec.structs import replace

from reranker.core.distribution import sorted_plan
from reranker.core.policy import position_weights
from reranker.fairness import make_policy
from reranker.impressions import FORMAT_VERSION, Impression, Served, Window

START = datetime(2026, 3, 1, tzinfo=UTC)
ARABIC = "\u0646\u0633\u0627\u0621"  # "women"


def lists(*rankings):
    """A table from strings with one letter for each result's group; "?" is unknown."""
    rows = [
        (f"q{query}", f"d{query}-{rank}", None if group == "?" else group, rank)
        for query, ranking in enumerate(rankings)
        for rank, group in enumerate(ranking)
    ]
    return pd.DataFrame(rows, columns=["qid", "docno", "group", "rank"])


def biased(queries=40, size=30, groups=("men", "women"), seed=0):
    """Groups that are equally relevant, with scores that fall for each later group."""
    rng = np.random.default_rng(seed)
    rows = queries * size
    group, quality = rng.integers(len(groups), size=rows), rng.normal(size=rows)
    columns = {
        "qid": np.repeat(np.arange(queries), size).astype(str),
        "docno": np.arange(rows).astype(str),
        "group": np.array(list(groups), dtype=object)[group],
        "label": np.digitize(quality, [0.8, 1.6]),
        "score": 10 + quality + rng.normal(size=rows) - group / (len(groups) - 1),
    }
    return pd.DataFrame(columns)


def impressions(table, *, repeats=1, shadow=False, page=10, minutes=1, start=START, **options):
    """What a proxy with demographic parity would log for each query of the table."""
    options = {"constraint": "demographic_parity", "depth": 10, **options}
    policy, number = make_policy(**options), 0
    plans = []
    for qid, rows in table.sort_values("score", ascending=False).groupby("qid"):
        scores = rows["score"].tolist()
        groups = [group if isinstance(group, str) else None for group in rows["group"]]
        plan = (
            policy.solve(scores, groups)
            if policy
            else sorted_plan(np.array(scores), position_weights(None, len(scores)))
        )
        ids, exposure = rows["docno"].tolist(), plan.exposure.tolist()
        plans.append((qid, plan, Window(ids, {"gender": groups}, scores, scores, exposure)))
    for _ in range(repeats):
        for qid, plan, window in plans:
            ranking = plan.draw(number)[0].tolist()
            served = Served(
                FORMAT_VERSION,
                "jobs",
                plan.status,
                offset=0,
                shadow=shadow,
                draw=str(number),
                policy=options,
                window=window,
                ranking=ranking,
            )
            hits = window.ids if shadow else [window.ids[at] for at in ranking]
            time = (start + timedelta(minutes=number * minutes)).isoformat()
            yield Impression(f"query {qid}", f"s{number}", time, hits[:page], served)
            number += 1


def changed(record, **fields):
    return replace(record, evenrank=replace(record.evenrank, **fields))


def engines_page(record, reason="sort", *, with_window=True, **fields):
    """The same search, had the proxy passed it through."""
    window = record.evenrank.window
    served = Served(FORMAT_VERSION if with_window else 1, "jobs", "skipped", 0, reason, **fields)
    if with_window:
        served.engines_window = Window(window.ids, window.groups)
    hits = window.ids[: len(record.query_response_hit_ids)]
    return replace(record, query_response_hit_ids=hits, evenrank=served)


def write_log(path, records):
    with path.open("wb") as file:
        file.writelines(msgspec.json.encode(record) + b"\n" for record in records)
    return path


def fair(rng, queries, shares=(0.5, 0.5), *, size=50, documents=None, repeats=1):
    """Scores that ignore the groups. `shares` are by group, or by attribute and then group.

    With `documents`, searches draw on a pool of that many, and a good one is good in all of them.
    With `repeats`, that many searches for each query are shared out by Zipf's law.
    """
    pool = documents or queries * size
    docno = np.arange(queries * size)
    if documents:
        steps = np.cumsum(rng.integers(1, max(documents // size, 2), (queries, size)), axis=1)
        docno = ((rng.integers(pool, size=(queries, 1)) + steps) % pool).ravel()
    score = 10 + rng.normal(size=pool)[docno] + 0.5 * rng.normal(size=len(docno))
    table = pd.DataFrame({"qid": np.arange(len(docno)) // size, "docno": docno, "score": score})
    for column, its in (shares if isinstance(shares, dict) else {"group": shares}).items():
        names = pd.array([f"g{number}" for number in range(len(its))], dtype="str")
        table[column] = names.take(rng.choice(len(its), pool, p=its / np.sum(its))[docno])
    if repeats == 1:
        return table
    popularity = 1 / np.arange(1, queries + 1)
    asked = rng.choice(queries, queries * repeats, p=popularity / popularity.sum())
    table = table.take((asked[:, None] * size + np.arange(size)).ravel())
    return table.assign(search_id=np.arange(len(table)) // size).reset_index(drop=True)


def planted(rng, queries, ratios, *, depth=10, share=0.5, size=50):
    """Women reach the top `depth` at a ratio of men's rate. Queries take `ratios` in turn."""
    ratio = np.resize(ratios, queries)[:, None]
    on_top = ratio * share / (ratio * share + 1 - share)
    below = (share * size - on_top * depth) / (size - depth)
    is_woman = rng.random((queries, size)) < np.where(np.arange(size) < depth, on_top, below)
    rows = np.arange(queries * size)
    group = pd.array(["men", "women"], dtype="str").take(is_woman.ravel().astype(int))
    return pd.DataFrame({"qid": rows // size, "docno": rows, "group": group, "rank": rows % size})


def ledgers_log(table, ledger, *, pinned=(), minutes=1, **policy):
    """What a proxy with this ledger would log, with the sellers in `group`."""
    policy = {"constraint": "demographic_parity", "scope": "traffic", "depth": 10, **policy}
    for number, (qid, rows) in enumerate(table.sort_values("score")[::-1].groupby("qid")):
        ids, sellers, scores = (rows[name].tolist() for name in ("docno", "group", "score"))
        plan = ledger.solve(scores, sellers, pinned=pinned)
        window = Window(list(map(str, ids)), {"seller": sellers}, scores, scores)
        window.pinned, ranking = list(pinned), plan.order.tolist()
        served = Served(FORMAT_VERSION, "shop", plan.status, 0, draw=str(number), policy=policy)
        served.window, served.ranking = window, ranking
        time = (START + timedelta(minutes=number * minutes)).isoformat()
        hits = [window.ids[at] for at in ranking[:10]]
        yield Impression(f"query {qid}", f"s{number}", time, hits, served)


def write_events(path, events):
    """From (action, query_id, docno)."""
    records = (
        {"action_name": name, "query_id": id_, "event_attributes": {"object": {"object_id": docno}}}
        for name, id_, docno in events
    )
    return write_log(path, records)
