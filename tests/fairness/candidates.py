"""Generated searches for people, and how a group fared in them at each depth."""

import numpy as np
import pandas as pd

from indexer import index_documents

DEPTHS = {"rank 1": (0, 1), "top 3": (0, 3), "top 10": (0, 10), "page 2": (10, 20)}
BIAS = 0.6  # standard deviations of the score
THREE_ATTRIBUTES = {
    "group.sex": {"male": (0.67, 0), "female": (0.33, BIAS)},
    "group.age": {"middle": (0.5, 0), "young": (0.35, BIAS), "old": (0.15, BIAS / 2)},
    "group.origin": {"a": (0.84, 0), "b": (0.1, BIAS), "c": (0.04, -BIAS / 2), "d": (0.02, 0)},
}


def minority(share, bias):
    return {"group": {"majority": (1 - share, 0), "minority": (share, bias)}}


def searches(rng, attributes, count, size=100, first=0):
    """`attributes` gives each group's share, and how much lower it scores. The first is largest."""
    rows = np.arange(first * size, (first + count) * size)
    table = pd.DataFrame({"qid": rows // size, "docno": rows})
    table["score"] = 10 + rng.normal(size=len(rows))
    for column, groups in attributes.items():
        shares, biases = np.array([*groups.values()]).T
        drawn = rng.choice(len(groups), len(rows), p=shares)
        table[column] = pd.Categorical.from_codes(drawn, [*groups])
        table["score"] -= biases[drawn]
    return table


def both_ways(rng, count, size=100):
    """A minority that scores lower, and then as many searches where the groups trade parts."""
    reverse = {"group": {"minority": (0.88, 0), "majority": (0.12, BIAS)}}
    halves = searches(rng, minority(0.12, BIAS), count, size)
    return pd.concat([halves, searches(rng, reverse, count, size, first=count)])


def ratios(ranked, group="minority", against="majority", column="group"):
    """A member's chance of being at each of `DEPTHS`, over that of a member of `against`."""
    ranks = [ranked["rank"][ranked[column] == name].to_numpy() for name in (group, against)]
    chances = [[((r >= first) & (r < end)).mean() for first, end in DEPTHS.values()] for r in ranks]
    return np.divide(*chances)


def index_pools(client, index, share, pools=20):
    """Pools of 100 people. A search gives each of one pool a new score."""
    people = [
        {"id": f"{group}-{pool}-{number}", "group": group, "pool": pool}
        for pool in range(pools)
        for number in range(100)
        for group in ["minority" if number < round(100 * share) else "majority"]
    ]
    index_documents(client, people, index=index, group="group", id_field="id")


def served(post, count, share, pools=20):
    """Two pages for each visitor, and the rest of the pool. The minority scores lower."""
    rows = []
    for visitor in range(count):
        scoring = [
            {"random_score": {"seed": visitor, "field": "_seq_no"}},
            {"filter": {"term": {"group": "majority"}}, "weight": 0.1},
        ]
        query = {"query": {"term": {"pool": visitor % pools}}, "functions": scoring}
        query = {"function_score": query | {"score_mode": "sum", "boost_mode": "replace"}}
        body = {"query": query, "size": 20, "_source": False}
        hits = post(body | {"ext": {"evenrank": {"draw": visitor}}})["hits"]["hits"]
        shown = [hit["_id"].partition("-")[0] for hit in hits]
        below = round(100 * share) - shown.count("minority")
        rows += enumerate(shown + ["minority"] * below + ["majority"] * (80 - below))
    return pd.DataFrame(rows, columns=["rank", "group"])
