"""Derived groups, against the engine's own `range` query."""

from datetime import UTC, datetime, timedelta

import msgspec
import pandas as pd
import pytest

from indexer.errors import EvenrankError
from reranker import Retriever
from reranker.config import parse_settings
from reranker.engine.counts import count_groups
from reranker.engine.hits import Hit, WindowReader
from reranker.engine.schema import read_schema
from reranker.proxy.search import matches

NUMBERS = [-1, 0, 0.07, 0.1, 0.35, 0.7, 0.71, 9, 10, 11, [0, 20], None]
NUMBER_TYPES = {
    "float": {},
    "half_float": {},
    "double": {},
    "long": {},
    "scaled_float": {"scaling_factor": 100},
}
NOW = datetime.now(UTC)
DATES = [
    *(NOW - timedelta(hours=hours, minutes=30) for hours in range(0, 24 * 70, 11)),
    NOW - timedelta(days=400),
    *(f"2024-01-{day}" for day in ("30T23:59:59.999", "31T00:00:00", "31T23:59:59.999")),
    "2024-02-01",
]
SPELLINGS = ["Female", "Female", "female", " FEMALE ", "male|female", "male", "Émigré", "ÉMIGRÉ"]


@pytest.fixture(scope="module")
def index(client, engine, new_index_name):
    name = new_index_name()
    properties = {kind: {"type": kind, **more} for kind, more in NUMBER_TYPES.items()}
    properties |= {"listed": {"type": "date"}, "g": {"type": "keyword"}, "code": {"type": "float"}}
    if "mapper-extras" not in engine.parts:
        del properties["scaled_float"]
    client.indices.create(index=name, body={"mappings": {"properties": properties}})
    lines = []
    for at, date in enumerate(DATES):
        document = dict.fromkeys(NUMBER_TYPES, NUMBERS[at % len(NUMBERS)])
        document |= {"listed": date, "g": SPELLINGS[at % len(SPELLINGS)], "code": at % 3}
        lines += [{"index": {"_id": str(at)}}, document]
    assert not client.bulk(body=lines, index=name, refresh=True)["errors"]
    return name


def settings_for(index, url="http://127.0.0.1:9200", **keys):
    return parse_settings({"cluster": {"url": url}, "indices": {index: keys}})


def reader_for(client, index, **keys):
    settings = settings_for(index, **keys).index(index)
    return WindowReader.for_index(read_schema(client, index), settings, {})


def found_by(client, index, query):
    hits = client.search(index=index, body={"query": query, "size": 1000})["hits"]["hits"]
    return {hit["_id"] for hit in hits}


def members(client, index, reader, attribute, group):
    body = reader.request({"size": 1000}, "")
    hits = msgspec.convert(client.search(index=index, body=body)["hits"]["hits"], list[Hit])
    groups = reader.candidates(hits).groups[attribute]
    return {
        hit.id
        for hit, value in zip(hits, groups, strict=True)
        if value == group or (isinstance(value, tuple) and group in value)
    }


def check_against_the_engine(client, index, field, ranges):
    reader = reader_for(client, index, group="d", derived={"d": {"field": field, "ranges": ranges}})
    counts = count_groups(client, reader)["d"]
    for name, bounds in ranges.items():
        # The engine compares a half float, as rounded, with a bound that is not.
        exact = "double" if field == "half_float" else field
        expected = found_by(client, index, {"range": {exact: bounds}})
        assert members(client, index, reader, "d", name) == expected, bounds
        assert found_by(client, index, reader.members_of("d", name.upper())) == expected, bounds
        assert counts.documents[name] == len(expected)


@pytest.mark.parametrize("field", NUMBER_TYPES)
def test_ranges_of_numbers_hold_what_the_engines_do(client, index, field):
    for edge in (0, 0.07, 0.1, 0.35, 0.7, 10):
        check_against_the_engine(client, index, field, {"a": {"lt": edge}, "b": {"gte": edge}})
        check_against_the_engine(client, index, field, {"a": {"lte": edge}, "b": {"gt": edge}})


@pytest.mark.parametrize(
    "edge", ["now-30d", "now-7d/d", "now-1M/M", "now-2w/w", "now-1y", "now-1M+2d/h", "2024-01-31"]
)
def test_ranges_of_dates_hold_what_the_engines_do(client, index, edge):
    check_against_the_engine(client, index, "listed", {"a": {"lt": edge}, "b": {"gte": edge}})
    check_against_the_engine(client, index, "listed", {"a": {"lte": edge}, "b": {"gt": edge}})


def test_relative_dates_move_with_the_clock(monkeypatch):
    ranges = {"new": {"gte": "now-30d"}, "old": {"lt": "now-30d"}}
    index = settings_for("i", group="d", derived={"d": {"field": "f", "ranges": ranges}}).index("i")
    age = index.derived["d"]
    listed = age.numbers([NOW.isoformat(), None])
    assert age.groups_of(listed) == ["new", None]
    monkeypatch.setattr("time.time", lambda: NOW.timestamp() + 31 * 86_400)
    assert age.groups_of(listed) == ["old", None]


@pytest.mark.parametrize("intersect", [False, True])
def test_matches_are_counted_by_range(client, index, intersect):
    size = {"field": "long", "ranges": {"small": {"lt": 10}, "large": {"gte": 10}}}
    keys = {"group": ["size", "code"], "derived": {"size": size}, "shares": "matches"}
    reader = reader_for(client, index, **keys)
    recent = {"range": {"listed": {"gte": "now-30d"}}}
    body = matches.with_counts({"size": 0, "post_filter": recent}, reader, intersect)
    response = client.search(index=index, body=body, typed_keys=True)
    counts = matches.counts_in(msgspec.json.encode(response), reader, intersect)
    filters = [recent, {"range": {"long": {"lt": 10}}}, *[{"term": {"code": 1}}] * intersect]
    counted = counts["small & 1"] if intersect else counts["size"]["small"]
    assert counted == len(found_by(client, index, {"bool": {"filter": filters}})) > 0


@pytest.mark.parametrize(
    ("attribute", "asked", "group"),
    [("g", "fEMALE", "Female"), ("g", "émigré", "Émigré"), ("code", "1", "1"), ("code", "x", "x")],
)
def test_a_groups_filter_finds_every_spelling(client, index, attribute, asked, group):
    reader = reader_for(client, index, group=attribute)
    count_groups(client, reader)
    found = found_by(client, index, reader.members_of(attribute, asked))
    spelled = {name.casefold(): name for name in count_groups(client, reader)[attribute].documents}
    assert found == members(client, index, reader, attribute, spelled.get(group.casefold(), group))
    assert bool(found) == (asked != "x")


@pytest.mark.parametrize("field", ["double", "listed"])
def test_a_group_of_fractions_or_dates_is_refused(evenrank, client, engine_url, index, field):
    with pytest.raises(EvenrankError, match="derived"):
        Retriever(client, index, field).transform(pd.DataFrame({"query": ["female"]}))
    refused = evenrank("init", "--index", index, "--group", field, "--url", engine_url)
    assert (refused.code, "derived" in refused.err) == (1, True)


def test_offline_commands_use_the_ranges(engine_url, index):
    size = {"field": "long", "ranges": {"small": {"lt": 10}, "large": {"gte": 10}}}
    settings = settings_for(index, engine_url, group="size", derived={"size": size})
    groups = Retriever.from_settings(settings).groups_of(["7", "8", "10", "11"])
    expected = {"7": "small", "8": "large", "10": "small|large", "11": "?"}
    assert groups.set_index("docno")["group"].fillna("?").to_dict() == expected


@pytest.mark.parametrize(
    ("field", "ranges", "problem"),
    [
        ("long", {"a": {"lte": 10}, "b": {"gte": 10}}, "overlap"),
        ("long", {"a": {"gt": 10, "lt": 5}}, "empty"),
        ("long", {"a": {}}, "needs `gt`"),
        ("long", {"a": {"from": 3}}, "from"),
        ("long", {"a": {"lt": "10"}}, "without quotes"),
        ("long", {"a": {"lt": float("nan")}}, "cannot be read"),
        ("long", {"a|b": {"lt": 1}}, "name the range"),
        ("long", {"a": {"lt": 1}, "A": {"gt": 1}}, "one name"),
        ("long", {"a": {"lt": "now"}}, "no dates"),
        ("listed", {"a": {"lt": 2024}}, "holds dates"),
        ("listed", {"a": {"lt": "now-30 days"}}, "now-30d"),
        ("listed", {"a": {"lt": "now"}, "b": {"gt": 5}}, "mix"),
        ("g", {"a": {"lt": 1}}, "mapped as keyword"),
        ("lung", {"a": {"lt": 1}}, "Did you mean 'long'"),
    ],
)
def test_ranges_that_cannot_be_meant_are_refused(client, index, field, ranges, problem):
    with pytest.raises(EvenrankError, match=problem):
        reader_for(client, index, group="d", derived={"d": {"field": field, "ranges": ranges}})
