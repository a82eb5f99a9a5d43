"""Ways to write a search: (URL parameters, body)."""

import json
from base64 import b64encode

Q = {"match": {"title": "python data"}}
NAMED = {
    "bool": {
        "should": [
            {"match": {"title": {"query": "python", "_name": "mine"}}},
            {"match": {"summary": {"query": "cloud", "_name": "evenrank:secret_title"}}},
        ]
    }
}
NESTED = {"nested": {"path": "skills", "query": {"match": {"skills.name": "java"}}}}
INNER = {
    "nested": {**NESTED["nested"], "inner_hits": {"highlight": {"fields": {"skills.name": {}}}}}
}
BY_CITY = {"cities": {"terms": {"field": "city"}}}
TOP_HITS = {"cities": {**BY_CITY["cities"], "aggs": {"best": {"top_hits": {"_source": ["sku"]}}}}}
RESCORE = {"query": {"rescore_query": {"match": {"summary": "lead"}}}}
COLLAPSED = {"field": "employer", "inner_hits": {"name": "more", "size": 3, "_source": ["sku"]}}


def with_query(params="", **body):
    return params, {"query": Q, **body}


RERANKED = {
    "plain": with_query(),
    "no body": ("", None),
    "empty object": ("", {}),
    "match_all": ("", {"query": {"match_all": {}}}),
    "filter only": ("", {"query": {"bool": {"filter": [{"term": {"city": "north"}}]}}}),
    "no hits": ("", {"query": {"match": {"title": "absent"}}}),
    "few hits": ("", {"query": {"terms": {"sku": ["sku-1", "sku-2", "sku-3"]}}}),
    "q": ("q=title:python", None),
    "q with options": ("q=python+data&df=title&default_operator=AND&lenient=true", None),
    "q over the body": with_query("q=summary:java"),
    "source parameter": (
        "source=%7B%22query%22:%7B%22match%22:%7B%22title%22:%22java%22%7D%7D%7D"
        "&source_content_type=application/json",
        None,
    ),
    "size in the URL": with_query("size=3", size=7),
    "repeated size": with_query("size=3&size=5"),
    "semicolons": with_query("size=4;from=2"),
    "size as text": with_query(size="2"),
    "size as a decimal": with_query(size=2.7),
    "second page": with_query(**{"from": 10}),
    "across the edge": with_query(**{"from": 35}),
    "beyond the window": with_query(**{"from": 60}, aggs=BY_CITY),
    "past the last hit": with_query(**{"from": 500}),
    "wider than the window": with_query(size=55),
    "no source": with_query(_source=False),
    "source named like a flag": with_query(_source="true"),
    "source list": with_query(_source=["title", "sk*"]),
    "source excludes": with_query(_source={"excludes": ["gender"]}),
    "source in the URL": with_query("_source=title", _source=["sku"]),
    "source excludes in the URL": with_query("_source_excludes=gender,summary"),
    "doc values": with_query(docvalue_fields=["salary", {"field": "posted", "format": "yyyy"}]),
    "doc values of ours": with_query(
        docvalue_fields=["gender", {"field": "votes", "format": "#.0"}]
    ),
    "doc values by pattern": with_query("docvalue_fields=city", docvalue_fields=["gen*", "sku"]),
    "fields": with_query(fields=["title", "gender"], _source=False),
    "stored fields": with_query(stored_fields=["city"]),
    "no stored fields": with_query(stored_fields="_none_", docvalue_fields=["sku"]),
    "script fields": with_query(script_fields={"double": {"script": "doc['salary'].value * 2"}}),
    "highlight": with_query(highlight={"fields": {"title": {}}}),
    "highlight all": with_query(highlight={"fields": {"*": {}}, "require_field_match": False}),
    "plain highlighter": with_query(highlight={"fields": {"title": {"type": "plain"}}}),
    "explain": with_query(explain=True),
    "explain in the URL": with_query("explain"),
    "versions": with_query(version=True, seq_no_primary_term=True),
    "sequence numbers in the URL": with_query("seq_no_primary_term=true"),
    "named queries": ("", {"query": NAMED}),
    "named scores": ("include_named_queries_score=true", {"query": NAMED}),
    "named post_filter": with_query(
        post_filter={"term": {"city": {"value": "north", "_name": "n"}}}
    ),
    "nested": ("", {"query": NESTED}),
    "inner hits": ("", {"query": INNER}),
    "collapse": with_query(collapse={"field": "employer"}),
    "collapse with inner hits": with_query(collapse=COLLAPSED),
    "collapse and filter": with_query(collapse=COLLAPSED, post_filter={"term": {"city": "north"}}),
    "collapse on the group": with_query(collapse={"field": "gender"}),
    "aggregations": with_query(aggs=BY_CITY),
    "aggregations spelled out": with_query("typed_keys=true", aggregations=BY_CITY),
    "top hits": ("", {"query": NAMED, "aggs": TOP_HITS}),
    "post_filter": with_query(post_filter={"term": {"city": "south"}}, aggs=BY_CITY),
    "suggest": with_query(suggest={"s": {"text": "pythn", "term": {"field": "title"}}}),
    "suggest in the URL": with_query("suggest_field=title&suggest_text=pythn&suggest_mode=always"),
    "completion": with_query(suggest={"s": {"prefix": "py", "completion": {"field": "typed"}}}),
    "min_score": with_query(min_score=0.5),
    "function_score": (
        "",
        {"query": {"function_score": {"query": Q, "field_value_factor": {"field": "salary"}}}},
    ),
    "wide rescore": with_query(rescore={**RESCORE, "window_size": 240}),
    "wide rescore, highlighted": with_query(
        rescore=[{**RESCORE, "window_size": 240}], highlight={"fields": {"title": {}}}
    ),
    "sort by score": with_query(sort=["_score"]),
    "sort by score, descending": with_query(sort={"_score": {"order": "desc"}}),
    "sort by score in the URL": with_query("sort=_score:desc"),
    "sort by score, then field": with_query(sort=["_score", "sku"]),
    "sort by score, then in the URL": with_query("sort=sku:desc", sort="_score"),
    "sort by score, then newest": with_query(sort=[{"_score": "desc", "posted": "desc"}, "sku"]),
    "sort by field, then score": with_query(sort=[{"city": "desc"}, "_score", "sku"]),
    "sorted and highlighted": with_query(
        sort=["_score", "sku"], highlight={"fields": {"title": {}}}
    ),
    "narrow rescore": with_query(rescore=RESCORE),
    "narrow rescore, explained": with_query(rescore=RESCORE, explain=True),
    "no pipeline": with_query("search_pipeline=_none"),
    "wrapped query": (
        "",
        {"query": {"wrapper": {"query": b64encode(json.dumps(Q).encode()).decode()}}},
    ),
    "empty sort": with_query(sort=[]),
    "totals off": with_query(track_total_hits=False),
    "totals capped": with_query("track_total_hits=5"),
    "totals as a number": ("rest_total_hits_as_int=true", {"query": INNER}),
    "dfs": with_query("search_type=dfs_query_then_fetch"),
    "routing": with_query("routing=a"),
    "preference": with_query("preference=visitor"),
    "timeout": with_query("timeout=20s&request_cache=true", stats=["tag"]),
    "empty ext": with_query(ext={}),
    "pretty": with_query("pretty"),
}

PASSED = {
    "sort": with_query(sort=[{"posted": "desc"}, "sku"]),
    "sort in the URL": with_query("sort=sku:asc"),
    "sort by score, rising": with_query(sort=[{"_score": "asc"}]),
    "search_after": with_query(sort=["sku"], search_after=["sku-2"]),
    "size zero": with_query(size=0, aggs=BY_CITY),
    "terminate_after": with_query("terminate_after=5"),
    "comments": ("", b'{"query": /* why */ {"match_all": {}}}'),
    "repeated key": ("", b'{"size": 1, "size": 2}'),
    "cut short": ("", b'{"query": '),
    "not an object": ("", b"[1]"),
    "not a number": ("", b'{"min_score": NaN}'),
    "negative size": with_query(size=-1),
    "null source": with_query(_source=None),
    "large export": with_query(sort=["sku"], size=1000),
    "null size": with_query(size=None),
    "too far": with_query(**{"from": 10_000}),
    "unknown key": with_query(qeury={}),
    "unknown parameter": with_query("nonsense=1"),
    "unknown clause": ("", {"query": {"mach": {"title": "x"}}}),
    "unknown ext": with_query(ext={"other": {}}),
    "bad highlight": with_query(highlight={"nonsense": 1}),
    "bad highlight, no hits": ("", {"query": {"match_none": {}}, "highlight": {"nonsense": 1}}),
    "bad aggregation": with_query(aggs={"a": {"terms": {"field": "title"}}}),
    "bad flag": with_query("seq_no_primary_term=perhaps"),
}

FILTER_PATHS = [
    "hits.hits._id",
    "hits.total,hits.hits._source.title",
    "-hits.hits._source,-took",
    "hits.**,-**.gender,-hits.max_score",
    "**._id",
    "hits.h*s._s*.skills.name",
    "aggregations.*.buckets.key",
    "nothing",
    "hits.hits._source.skills,-hits.hits._source.skills.name",
    "-hits.hits.*,-took",
    "_shards.*,timed_out.deeper",
]
