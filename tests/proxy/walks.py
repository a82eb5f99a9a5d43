"""Generated walks: any query, any way of paging, and writes between pages, beside the engine's."""

import json
import random
from base64 import b64encode
from dataclasses import dataclass

WINDOW = 20
WORDS = ["lamp", "desk", "sofa", "rug", "vase", "shelf"]
KEYWORD = {"type": "keyword"}
MAPPING = {
    "properties": {
        **dict.fromkeys(("sku", "g", "colour", "seller"), KEYWORD),
        **{name: {"type": "integer"} for name in ("number", "price", "sold")},
        "title": {"type": "text"},
        "listed": {"type": "date"},
        "in_stock": {"type": "boolean"},
        "at": {"type": "geo_point"},
        "parts": {"type": "nested", "properties": {"name": KEYWORD}},
    }
}
COMMON = {"group": "g", "window": WINDOW, "depth": 6, "fair_sorts": ["sold:desc"]}
POLICIES = {
    "parity": {"constraint": "demographic_parity"},
    "stated": {"shares": {"rare": 0.4}},
    "matches": {"shares": "matches"},
    "traffic": {"scope": "traffic"},
    "limited": {"max_per_page": 4},
    "limited-parity": {"constraint": "demographic_parity", "max_per_page": 4},
    "sellers": {"group": "seller"},
    "marketplace": {"group": "seller", "scope": "traffic", "max_per_page": 2, "max_cost": 0.1},
    "two-attributes": {"group": ["g", "colour"]},
}
SORTS = [
    [],
    [{"_score": "desc"}, {"sku": "asc"}],
    [{"_score": "desc"}, {"number": "desc"}],
    [{"_score": "desc"}, {"listed": "desc"}, {"sku": "asc"}],
    [{"in_stock": "desc"}, {"_score": "desc"}, {"sku": "desc"}],
    [{"sold": "desc"}, {"sku": "asc"}],
    [{"sold": "desc"}, {"_score": "desc"}, {"sku": "asc"}],
]
EXTRAS = {
    "aggs": {"colours": {"terms": {"field": "colour"}}},
    "highlight": {"fields": {"title": {}}},
    "post_filter": {"range": {"price": {"lt": 950}}},
    "track_scores": True,
    "track_total_hits": True,
    "version": True,
}


def listing(rng, number, prefix="p"):
    group = rng.choices(["old", "mid", "rare", "Rare", "rare|old", None], [9, 6, 1, 1, 1, 1])[0]
    is_rare = "are" in (group or "")
    return {
        "_id": f"{prefix}{number:04}",
        "sku": f"{prefix}{number:04}",
        "number": number,
        "g": group,
        "seller": f"seller-{int(40 * rng.random() ** 3)}",
        "title": " ".join(rng.choices(WORDS, k=3) + ["x"] * (rng.randrange(3) + 3 * is_rare)),
        "colour": rng.choice(["red", "green", "grey"]),
        "price": rng.randrange(1000),
        "sold": rng.choice([1, 1, 1, 2, 3, rng.randrange(1, 60)]),
        "listed": f"2026-{rng.randrange(1, 4):02}-01",
        "in_stock": rng.random() < 0.9,
        "at": {"lat": 52, "lon": round(4 + rng.random(), 4)},
        "parts": [{"name": word} for word in rng.sample(WORDS, 3)],
    }


def listings(count):
    rng = random.Random(count)
    return [listing(rng, number) for number in range(count)]


def leaf(rng):
    word, text = rng.choice(WORDS), " ".join(rng.sample(WORDS, 2))
    pivot = {"field": "listed", "origin": "2026-04-01", "pivot": "30d"}
    return rng.choice(
        [
            {"match_all": {}},
            {"match": {"title": text}},
            {"match_phrase": {"title": f"{word} x"}},
            {"match_bool_prefix": {"title": text[:-1]}},
            {"multi_match": {"query": text, "fields": ["title", "colour"]}},
            {"query_string": {"query": f"title:({text})"}},
            {"simple_query_string": {"query": text, "fields": ["title"]}},
            {"term": {"colour": "red"}},
            {"terms": {"colour": ["red", "grey"]}},
            {"ids": {"values": [f"p{number:04}" for number in rng.sample(range(90), 45)]}},
            {"range": {"price": {"gte": rng.randrange(400)}}},
            {"range": {"listed": {"lt": "2026-03-01"}}},
            {"exists": {"field": "g"}},
            {"prefix": {"colour": "gr"}},
            {"wildcard": {"title": "*a*"}},
            {"regexp": {"colour": ".*re.*"}},
            {"fuzzy": {"title": f"{word}s"}},
            {"span_term": {"title": word}},
            {"intervals": {"title": {"match": {"query": word}}}},
            {"distance_feature": pivot},
            {"geo_distance": {"distance": "30km", "at": [4.5, 52]}},
            {"nested": {"path": "parts", "query": {"term": {"parts.name": word}}}},
        ]
    )


def query(rng, depth=2):
    if not depth or rng.random() < 0.45:
        return leaf(rng)
    one, other = query(rng, depth - 1), query(rng, depth - 1)
    return rng.choice(
        [
            {"bool": {"filter": one}},
            {"bool": {"must": one, "should": other}},
            {"bool": {"should": [one, other]}},
            {"bool": {"must": one, "must_not": {"term": {"colour": "grey"}}}},
            {"constant_score": {"filter": one}},
            {"dis_max": {"queries": [one, other]}},
            {"boosting": {"positive": one, "negative": other, "negative_boost": 0.5}},
            {"function_score": {"query": one, "field_value_factor": {"field": "sold"}}},
            {"wrapper": {"query": b64encode(json.dumps(one).encode()).decode()}},
        ]
    )


def turned_round(sort):
    opposite = {"asc": "desc", "desc": "asc"}
    return [{field: opposite[order] for field, order in key.items()} for key in sort]


@dataclass
class Walk:
    body: dict
    sizes: list  # of the pages, over and over
    pagings: list  # "from", "sort" or "fields", likewise
    is_backward: bool
    policy: str
    writes: str | None  # "unmatched" documents, documents that sort "last", or "any" under a pit

    def page(self, turn, seen):
        """The body for the page that follows the hits `seen`."""
        body = {**self.body, "size": self.sizes[turn % len(self.sizes)]}
        if self.is_backward:
            body["sort"] = turned_round(body["sort"])
        paging = self.pagings[turn % len(self.pagings)]
        if not seen or paging == "from":
            return body | {"from": len(seen)}
        last = seen[-1]
        if paging == "sort":
            return body | {"search_after": last["sort"]}
        own = {**last["_source"], "_score": last["_score"], "sku": last["_id"]}
        own["in_stock"] = int(own["in_stock"])
        cursor = [own[field] for key in body["sort"] for field in key]
        return body | {"search_after": cursor + last["sort"][len(cursor) :]}


def generated_walk(rng, count, may_write):
    sort = rng.choice(SORTS)
    body = {"query": query(rng), "_source": ["number", "listed", "in_stock", "sold"]}
    body |= {name: extra for name, extra in EXTRAS.items() if rng.random() < 0.15}
    pagings, is_backward = ["from"], False
    if sort:
        body["sort"] = sort
        pagings = rng.choices(["from", "sort", "fields"], k=rng.choice([1, 1, 3]))
        if "_score" not in sort[0]:  # or the hits have no score to build a cursor from
            body["track_scores"] = body.get("track_scores", "fields" in pagings)
        is_backward = "sold" not in sort[0] and rng.random() < 0.25
        if is_backward and "fields" in pagings:
            body["track_scores"] = True
    elif may_write:
        body["sort"], pagings = SORTS[1], ["sort"]
    sizes = [rng.randrange(4, WINDOW + 3), *(rng.randrange(count // 9, count // 2) for _ in "ab")]
    writes = rng.choice(["unmatched", "last", "any"]) if may_write else None
    policy = rng.choice(["default", "default", *POLICIES])
    if writes in ("unmatched", "last"):
        # Scores that no write moves, or the engine's own cursors would lose their places.
        matching = rng.choice([{"exists": {"field": "sku"}}, {"range": {"price": {"gte": 100}}}])
        body["query"] = {"constant_score": {"filter": matching}}
        if rng.random() < 0.5:
            boost = {"field_value_factor": {"field": "sold"}}
            body["query"] = {"function_score": {"query": body["query"], **boost}}
    if writes == "last":
        body["sort"], is_backward = rng.choice([SORTS[1], SORTS[5]]), False
    return Walk(body, sizes, pagings, is_backward, policy, writes)
