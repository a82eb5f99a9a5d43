"""Searches as applications build them. Each one that is ordered by relevance gets a fair page."""

import pytest
from opensearchpy import A, Q, Search
from opensearchpy.helpers.function import SF

from tests.proxy.support import ndjson, proxy_for, send

WORDS = "python data"
MATCH = {"match": {"title": WORDS}}


def searchkit(words, filters=(), **changes):
    """The shape that Searchkit 4 sends, always as an item of `_msearch`."""
    loose = [
        {
            "multi_match": {
                "query": words,
                "fields": ["title^3", "summary"],
                "fuzziness": "AUTO:4,8",
            }
        },
        {
            "multi_match": {
                "query": words,
                "fields": ["title^1.5", "summary"],
                "type": "bool_prefix",
            }
        },
    ]
    phrase = {"multi_match": {"query": words, "fields": ["title^6", "summary"], "type": "phrase"}}
    text = {"bool": {"should": [{"bool": {"should": loose}}, phrase]}}
    fields = {"title": {"number_of_fragments": 0}, "summary": {"fragment_size": 100}}
    return {
        "query": {"bool": {"filter": list(filters), "must": text if words else {"match_all": {}}}},
        "aggs": {
            "city": {"terms": {"field": "city"}},
            "pay$_stats": {"stats": {"field": "salary"}},
        },
        "_source": {"includes": ["title", "sku"]},
        "highlight": {"pre_tags": ["<em>"], "post_tags": ["</em>"], "fields": fields},
        "sort": {"_score": "desc"},
        "size": 20,
        "from": 0,
        **changes,
    }


def with_facets(search):
    search.aggs.bucket("cities", "terms", field="city").metric("pay", "avg", field="salary")
    search.aggs.bucket("all", A("filter", Q("match_all"))).bucket("by", "terms", field="employer")
    return search


NORTH = {"bool": {"should": [{"term": {"city": "north"}}]}}
BOOSTED = [{"filter": {"query_string": {"query": "city:north"}}, "weight": 2}]
SEARCHKIT = {
    "words": searchkit(WORDS),
    "a typo": searchkit("pyhton"),
    "no words": searchkit(""),
    "refined": searchkit(WORDS, [NORTH, {"range": {"salary": {"gte": "40"}}}]),
    "refined, no words": searchkit("", [NORTH]),
    "second page": searchkit(WORDS, **{"from": 20}),
    "a boosting rule": searchkit(
        WORDS, query={"function_score": {"query": searchkit(WORDS)["query"], "functions": BOOSTED}}
    ),
    "the default sort": searchkit("", sort={"votes": "desc"}),
}

BASE = Search().query("multi_match", query=WORDS, fields=["title^2", "summary"])
DSL = {
    "query": BASE,
    "sliced": BASE[10:30],
    "filtered": BASE.filter("term", city="north").exclude("term", employer="employer-1"),
    "faceted": with_facets(BASE.post_filter("terms", city=["south"])),
    "highlighted": BASE.highlight("title", fragment_size=50).highlight_options(order="score"),
    "suggested": BASE.suggest("spelling", "pyton", phrase={"field": "title"}),
    "tie-breaker": BASE.sort("_score", "sku"),
    "newest next": BASE.sort("_score", "-posted", "sku"),
    "own city first": BASE.sort("-city", "_score"),
    "collapsed": BASE.collapse("employer", inner_hits={"name": "more", "size": 2}),
    "combined": Search().query(Q("match", title="python") | Q("match", summary="data")),
    "fresh": Search().query(
        "function_score",
        query=MATCH,
        functions=[SF("gauss", posted={"origin": "now", "scale": "200d"})],
    ),
    "counted": BASE.source(["title"]).extra(track_total_hits=True, timeout="5s"),
}

PHRASE = {"rescore_query": {"match_phrase": {"title": {"query": WORDS, "slop": 2}}}}
GUIDES = {
    "rescore": {"query": MATCH, "rescore": {"query": PHRASE}},
    "weighted rescore": {
        "query": MATCH,
        "rescore": {"window_size": 50, "query": {**PHRASE, "query_weight": 0.7}},
    },
    "by _doc next": {"query": MATCH, "sort": ["_score", "_doc"]},
    "popularity": {
        "query": {
            "function_score": {
                "query": MATCH,
                "field_value_factor": {"field": "votes", "modifier": "log2p", "missing": 0},
            }
        }
    },
    "script_score": {
        "query": {
            "script_score": {"query": MATCH, "script": {"source": "_score * doc['salary'].value"}}
        }
    },
    "demoting": {
        "query": {"boosting": {"positive": MATCH, "negative": NORTH, "negative_boost": 0.5}}
    },
    "dis_max": {"query": {"dis_max": {"queries": [MATCH, {"match": {"summary": WORDS}}]}}},
    "query_string": {"query": {"query_string": {"query": "title:(python OR data) AND city:north"}}},
    "simple_query_string": {"query": {"simple_query_string": {"query": "python | data -sales"}}},
    "as you type": {"query": {"match_phrase_prefix": {"title": "pyt"}}},
    "more like this": {
        "query": {"more_like_this": {"fields": ["title"], "like": WORDS, "min_term_freq": 1}}
    },
    "near a date": {
        "query": {
            "bool": {
                "must": MATCH,
                "should": {"distance_feature": {"field": "posted", "pivot": "7d", "origin": "now"}},
            }
        }
    },
    "nested": {
        "query": {"nested": {"path": "skills", "query": {"match": {"skills.name": "java"}}}}
    },
    "best of each": {
        "query": MATCH,
        "aggs": {"by": {"terms": {"field": "city"}, "aggs": {"best": {"top_hits": {"size": 1}}}}},
    },
    "tracked": {"query": MATCH, "ext": {"ubi": {"user_query": WORDS}}},
}
REQUESTS = {
    **{f"Searchkit, {name}": body for name, body in SEARCHKIT.items()},
    **{f"DSL, {name}": search.to_dict() for name, search in DSL.items()},
    **GUIDES,
}


@pytest.fixture(scope="module")
def site(engine_url, jobs):
    with proxy_for(engine_url, {jobs: {"group": "gender", "fair_sorts": ["votes"]}}) as url:
        yield url


@pytest.mark.parametrize("name", REQUESTS)
def test_it_gets_a_fair_page_with_the_engines_scores_and_facets(name, engine_url, site, jobs):
    def ask(url, body):
        if name.startswith("Searchkit"):
            return send(url, "/_msearch", ndjson({"index": jobs}, body)).json["responses"][0]
        return send(url, f"/{jobs}/_search", body).json

    body = REQUESTS[name]
    ours, theirs = ask(site, body), ask(engine_url, {**body, "ext": {}})
    assert ours["ext"]["evenrank"]["status"] in ("fair", "already_fair")
    for part in ("aggregations", "suggest"):
        assert ours.get(part) == theirs.get(part)
    assert ours["hits"]["total"] == theirs["hits"]["total"]
    scores = [[hit["_score"] or 0 for hit in one["hits"]["hits"]] for one in (ours, theirs)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)  # "now" moves between the two
