"""A walk through the proxy shows what the engine's walk shows, each hit once.

`EVENRANK_WALKS=5000 pytest tests/proxy/test_generated_walks.py` is the long run.
"""

import os
import random
from contextlib import ExitStack, contextmanager

import pytest
from opensearchpy import helpers

from reranker.proxy.indices import inspection
from tests.proxy import walks
from tests.proxy.support import point_in_time, proxy_for, send

WALKS = int(os.environ.get("EVENRANK_WALKS", 100))
# Documents, shards, key, and its share of the walks. An engine cuts corners only among many hits.
INDICES = {
    "no key": (90, 2, None, 0.3),
    "one shard": (90, 1, None, 0.25),
    "a key": (90, 3, "sku", 0.29),
    "many hits": (1200, 1, None, 0.03),
    "many hits and a key": (2400, 2, "sku", 0.03),
    "written to": (90, 2, "sku", 0.1),
}


@contextmanager
def two_workers(engine_url, index, key, folder):
    """They share nothing but the books. Each page goes to either, so they see different things."""
    settings = {**walks.COMMON, "policies": walks.POLICIES} | ({"key": key} if key else {})
    tables = {"ledger": {"path": str(folder)}, "server": {"keyed_slice_seconds": 10**12}}
    with ExitStack() as stack:
        yield [
            stack.enter_context(proxy_for(engine_url, {index: settings}, **tables)) for _ in "ab"
        ]


def writes_for(walk, rng, index, turn):
    added = [walks.listing(rng, 5000 + 10 * turn + n, prefix="z") for n in range(3)]
    if walk.writes == "unmatched":
        return [{"_id": one["_id"], "g": "new|rare", "sold": 1} for one in added]
    if walk.writes == "last":
        return [one | {"sold": 1} for one in added]
    gone, changed = rng.sample(walks.listings(90), 2)
    return [*added, changed | {"sold": 99}, {"_op_type": "delete", "_id": gone["_id"]}]


def take(walk, rng, engine_url, proxies, client, index):
    """Walk both, page by page. Returns whether any hit was moved."""
    headers = {"X-Evenrank-Key": str(rng.random()), "X-Evenrank-Policy": walk.policy}
    path, pit, ours, theirs, written = f"/{index}/_search", {}, [], [], set()
    if walk.writes == "any":
        path, pit = "/_search", {"pit": point_in_time(client, index)}
    for turn in range(100):
        direct = send(engine_url, path, walk.page(turn, theirs) | pit)
        answer = send(rng.choice(proxies), path, walk.page(turn, ours) | pit, headers=headers)
        assert (answer.code, direct.code) == (200, 200), answer.raw + direct.raw
        assert answer.is_ranked or answer.status.endswith("beyond_window")
        assert [hit["_score"] for hit in answer.hits] == [hit["_score"] for hit in direct.hits]
        assert {**answer.json["hits"], "hits": 0} == {**direct.json["hits"], "hits": 0}
        assert answer.json.get("aggregations") == direct.json.get("aggregations")
        if not direct.hits:
            break
        ours, theirs = ours + answer.hits, theirs + direct.hits
        if walk.writes and turn == 0:
            writes = writes_for(walk, rng, index, turn)
            helpers.bulk(client, writes, index=index, refresh=True)
            written = {write["_id"] for write in writes}
    else:
        raise AssertionError("the walk does not end")
    if written:
        undone = [one for one in walks.listings(90) if one["_id"] in written]
        undone += [{"_op_type": "delete", "_id": docno} for docno in written if docno[0] == "z"]
        helpers.bulk(client, undone, index=index, refresh=True)

    def unplaced(hits):
        return sorted(({**hit, "_score": 0, "sort": 0} for hit in hits), key=lambda h: h["_id"])

    assert unplaced(ours) == unplaced(theirs)
    return [hit["_id"] for hit in ours] != [hit["_id"] for hit in theirs]


@pytest.mark.parametrize("kind", INDICES)
def test_a_walk_shows_each_of_the_engines_hits_once(
    kind, engine_url, client, load, tmp_path, monkeypatch
):
    count, shards, key, share = INDICES[kind]
    if not key:  # `sku` would be found
        monkeypatch.setattr(inspection, "find_copy_of_id", lambda *_: None)
    index, moved = load(walks.listings(count), walks.MAPPING, shards), []
    if count > 1000:
        client.indices.forcemerge(index=index, max_num_segments=1)
        client.indices.refresh(index=index)
    with two_workers(engine_url, index, key, tmp_path) as proxies:
        for seed in range(round(WALKS * share)):
            rng = random.Random(f"{kind} {seed}")
            walk = walks.generated_walk(rng, count, may_write=kind == "written to")
            try:
                moved.append(take(walk, rng, engine_url, proxies, client, index))
            except AssertionError as error:
                error.add_note(f"Walk {seed}: {walk}")
                raise
    assert sum(moved) > len(moved) / 2
