"""Build small logs."""

import json

import msgspec
import numpy as np
import pandas as pd

from reranker.impressions import FORMAT_VERSION, Impression, Served, Window

NOON = "2025-03-01T12:00:00Z"


def served(query_id, ranking, *, text="red shoes", offset=0, size=10, time=NOON, **changes):
    """A record of the proxy's log. Document di has the feature `length` = i."""
    n = len(ranking)
    window = Window(
        ids=[f"d{i}" for i in range(n)],
        groups={"maker": [("small", "large", None)[i % 3] for i in range(n)]},
        engine_scores=[float(n - i) for i in range(n)],
        utilities=[1.0] * n,
        exposure=[0.1] * n,
        features={"length": [float(i) for i in range(n)]},
    )
    order = range(n) if changes.get("shadow") else ranking
    hits = changes.pop("hits", [f"d{i}" for i in order[offset : offset + size]])
    fields = {"index": "shop", "status": "fair", "window": window, "ranking": list(ranking)}
    done = Served(**{"format": FORMAT_VERSION, "offset": offset, **fields, **changes})
    record = Impression(text, query_id, time, hits, done)
    return json.loads(msgspec.json.encode(record))


def query(query_id, hits, text="red shoes", **more):
    record = {"query_id": query_id, "user_query": text, "timestamp": NOON}
    return record | ({} if hits is None else {"query_response_hit_ids": list(hits)}) | more


def event(query_id, object_id, action="click", ordinal=None, **more):
    attributes = {"object": {"object_id": object_id}, "position": {"ordinal": ordinal}}
    record = {"action_name": action, "query_id": query_id, "timestamp": NOON}
    return record | {"event_attributes": attributes} | more


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def as_ubi(flat):
    """The queries and events that say what a flat log says."""
    queries = [
        query(search, rows["docno"], rows["qid"].iloc[0])
        for search, rows in flat.sort_values("position").groupby("search_id")
    ]
    clicked = flat[flat["click"] > 0]
    return queries, list(map(event, clicked["search_id"], clicked["docno"]))


def judged(queries=40, documents=15, seed=0):
    """The logging score follows `hype`, which says little about the label; `quality` says a lot."""
    rng = np.random.default_rng(seed)
    quality, hype, luck = rng.normal(size=(3, queries * documents))
    return pd.DataFrame(
        {
            "qid": np.repeat([f"q{i}" for i in range(queries)], documents),
            "docno": [f"d{i}" for i in range(documents)] * queries,
            "label": (quality + 0.3 * luck > 0.5).astype(float),
            "group": rng.choice(["a", "b"], len(quality)),
            "score": hype + 0.3 * quality,
            "quality": quality,
            "hype": hype,
        }
    )


def labels(result):
    return dict(zip(result.table["docno"], result.table["label"], strict=True))
