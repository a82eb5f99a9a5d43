"""The proxy's log and UBI records, joined to their events."""

import json
import tempfile

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from indexer.errors import EvenrankError
from reranker.clicks import click_table, simulate_clicks, ubi_reader
from reranker.clicks.database import number, temporary_database
from reranker.clicks.events import join_events
from tests.clicks.logs import as_ubi, event, judged, labels, query, served, write

# Each rank has its own attention, so a label tells the position that a click was credited to.
ATTENTION = [1 - rank / 50 for rank in range(30)]


@pytest.fixture
def joined(tmp_path):
    def run(*records, **options):
        return click_table(write(tmp_path / "log.jsonl", records), attention=ATTENTION, **options)

    return run


@pytest.fixture
def position(joined):
    """Where the click on `docno` is placed, measured against a click at position 1."""

    def run(docno, *records, **options):
        anchor = [query("anchor", ["top"], "other"), event("anchor", "top")]
        found = labels(joined(*anchor, *records, **options))
        return pytest.approx(1 + 50 * (1 - found["top"] / found[docno]))

    return run


def test_slot_2_of_page_2_is_position_12(joined):
    ranking = list(range(20))
    pages = [served("s", ranking), served("s", ranking, offset=10)]
    result = joined(*pages, event("s", "d0"), event("s", "d11", ordinal=2))
    assert labels(result)["d0"] / labels(result)["d11"] == pytest.approx(ATTENTION[11])
    assert (result.searches, result.shown, result.skipped) == (1, 20, {})


def test_plain_ubi_pages_follow_each_other_or_their_request(position):
    first, second = list("abcdefghij"), list("klmnopqrst")
    later = {"timestamp": "2025-03-01T13:00:01+0100"}
    assert position("l", query("s", second, **later), query("s", first), event("s", "l")) == 12
    request = json.dumps({"from": 20, "size": 10})
    assert position("l", query("s", second, query=request), event("s", "l")) == 22


def test_only_shown_documents_get_rows_with_their_features_as_served(joined):
    table = joined(served("s", [4, 2, 0, 1, 3], size=3), event("s", "d2")).table
    assert table["docno"].tolist() == ["d0", "d2", "d4"]
    assert table["length"].tolist() == [0, 2, 4]
    assert table["engine_score"].tolist() == [5, 3, 1]
    assert table["group"].fillna("?").tolist() == ["small", "?", "large"]
    assert (table["label"] > 0).tolist() == [False, True, False]


def test_unmatched_and_repeated_events_are_skipped_and_counted(joined):
    result = joined(
        *[served("s", [0, 1, 2], size=2)] * 2,
        *[event("s", "d0")] * 3,
        event("s", "d2"),
        event("unknown", "d0"),
        event("s", None),
        event("s", "d1", "hover"),
        {"query_id": ["not", "an", "id"]},
    )
    assert (result.shown, result.clicks) == (2, 1)
    assert result.skipped == {
        "repeated events": 2,
        "repeated search records": 1,
        "events on documents that the search did not show": 1,
        "events on searches that were never logged": 1,
        "events without a query_id or an object_id": 1,
        "events of other actions": 1,
        "records that are not valid UBI": 1,
    }


def test_shadow_mode_counts_the_engines_order(joined):
    table = joined(served("s", [2, 1, 0], size=2, shadow=True), event("s", "d0")).table
    assert table[["docno", "length"]].to_numpy().tolist() == [["d0", 0], ["d1", 1]]


def test_degraded_searches_count_and_passed_through_ones_do_not(joined):
    bare = {"window": None, "hits": ["d1", "new"]}
    result = joined(
        served("degraded", [], status="degraded", **bare),
        served("sorted", [], status="skipped", **bare),
        served("fair", [0, 1]),
        event("degraded", "d1"),
        event("sorted", "d1"),
    )
    assert result.table[["docno", "length"]].to_numpy().tolist() == [["d0", 0], ["d1", 1]]
    assert (result.searches, result.clicks) == (2, 1)
    assert list(result.skipped.values()) == [1, 1, 1]


def test_a_control_arm_counts_and_a_sort_does_not(joined):
    engines = {"ids": ["d0", "d1"], "groups": {"maker": ["small", "large"]}}
    records = [
        served(reason, [], status="skipped", reason=reason, window=None, hits=["d0", "d1"])
        for reason in ("control", "sort")
    ]
    for record in records:
        record["evenrank"]["engines_window"] = engines
    result = joined(*records, event("control", "d1"), event("sort", "d0"))
    assert result.table["group"].tolist() == ["small", "large"]
    assert (result.table["label"] > 0).tolist() == [False, True]
    assert result.searches == 1


def test_features_that_are_text_stay_categories(joined):
    records = [served("1", [0, 1, 2]), served("2", [0], text="other")]
    records[0]["evenrank"]["window"]["features"]["brand"] = ["12", None, "7"]
    records[1]["evenrank"]["window"]["features"]["brand"] = [None]
    result = joined(*records, event("1", "d0"))
    assert result.table["brand"].fillna("?").tolist() == ["?", "12", "?", "7"]
    assert result.provenance.categories == ["brand"]


@pytest.mark.parametrize("ext", [{}, {"ubi": {"object_id_field": None}}, {"query_id": "s"}])
def test_the_plugins_lucene_numbers_are_not_taken_for_ids(joined, position, ext):
    search = query("s", ["0", "1", "2"], query=json.dumps({"size": 3, "ext": ext}))
    with pytest.raises(EvenrankError, match=r"Lucene.*object_id_field"):
        joined(search, event("s", "2"))
    seen = [event("s", docno, "impression", at) for at, docno in enumerate(["2", "3", "1"])]
    assert position("2", search, *seen, event("s", "2")) == 1


@pytest.mark.parametrize("ext", [{"ubi": {"object_id_field": "sku"}}, {"object_id_field": "sku"}])
def test_the_plugins_ids_count_when_the_search_names_their_field(position, ext):
    search = query("s", ["0", "1", "2"], query=json.dumps({"ext": ext}))
    assert position("2", search, event("s", "2")) == 3


def test_a_null_id_keeps_its_place_and_the_rest_counts(joined, position):
    pages = [query("s", ["a", None, None]), query("s", [None, "b"], timestamp="2026-01-01")]
    assert position("b", *pages, event("s", "b")) == 5
    result = joined(*pages, event("s", "b"))
    assert (list(labels(result)), result.skipped) == (["a", "b"], {"hits without an id": 3})


def test_events_come_with_their_positions_and_the_rest_is_counted(tmp_path):
    ranking = list(range(20))
    records = [
        served("s", ranking),
        served("s", ranking, offset=10),
        served("sorted", [], status="skipped", window=None, hits=["d1"]),
        *[event("s", "d11", "Click")] * 2,
        event("s", "d11", "purchase"),
        event("s", "d0", "hover"),
        event("s", "elsewhere"),
        event("unknown", "d0"),
        event("sorted", "d1"),
    ]
    found = join_events(write(tmp_path / "log.jsonl", records), ["click", "Purchase"])
    assert found.table.to_numpy().tolist() == [
        ["s", "d11", 12, "click"],
        ["s", "d11", 12, "purchase"],
    ]
    assert (found.unmatched, found.left_out, found.actions["hover"]) == (2, 1, 1)
    assert join_events(write(tmp_path / "log.jsonl", records[:1])).table.empty


def test_a_logs_text_never_runs_as_sql(joined):
    text = "'); drop table records; -- {gain} \0 $1"
    result = joined(query(text, [text], text), event(text, text, text), actions={text: 1})
    assert result.table[["qid", "docno"]].to_numpy().tolist() == [[text, text]]


def test_the_database_reaches_no_file_and_no_extension_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    log = write(tmp_path / "log.jsonl", [query("s", "a")])
    with temporary_database() as database:
        for setting in ("autoinstall_known_extensions", "autoload_known_extensions"):
            assert not number(database, f"SELECT current_setting('{setting}')")
        with pytest.raises(Exception, match="disabled"):
            database.execute("FROM read_json(?)", [str(log)])
    assert list(tmp_path.iterdir()) == [log]


def test_a_reused_query_id_credits_the_last_search_before_the_click(joined):
    times = [{"timestamp": f"2025-03-01T12:00:0{second}Z"} for second in range(4)]
    table = joined(
        query("s", "ab", "boots", **times[0]),
        query("s", "ba", "socks", **times[1]),
        query("s", "ab", "tights", **times[3]),
        event("s", "a", **times[2]),
    ).table
    assert table[table["label"] > 0][["qid", "docno"]].to_numpy().tolist() == [["socks", "a"]]


def test_a_query_id_shared_by_all_searches_is_refused(joined):
    with pytest.raises(EvenrankError, match="query_id occurs over 2,000 times"):
        joined(*[query("same", "ab"), event("same", "a")] * 1001)


def test_spellings_of_a_query_are_one_query(joined):
    table = joined(query("1", "a", "Red  Shoes"), query("2", "a"), event("2", "a")).table
    assert table[["qid", "query"]].to_numpy().tolist() == [["red shoes", "Red  Shoes"]]


def test_actions_are_weighted(joined):
    events = [event("1", "a", "Click"), event("2", "b"), event("2", "b", "purchase")]
    searches = [query("1", "a"), query("2", "b")]
    found = labels(joined(*searches, *events, actions={"click": 1, "purchase": 2}))
    assert found["b"] / found["a"] == pytest.approx(3)


def test_a_wrong_action_name_lists_the_names_seen(joined):
    with pytest.raises(EvenrankError, match=r"Actions seen: 'item_click' \(2\), 'hover' \(1\)"):
        joined(query("s", "a"), *[event("s", "a", "item_click")] * 2, event("s", "a", "hover"))


def test_several_indices_need_a_choice(joined):
    records = [served("1", [0]), served("2", [0, 1], index="jobs"), event("1", "d0")]
    with pytest.raises(EvenrankError, match=r"jobs, shop.*--index"):
        joined(*records)
    assert joined(*records, index="shop").shown == 1
    with pytest.raises(EvenrankError, match="searches on another index, 'shop'"):
        joined(*records, index="shops")


@pytest.mark.parametrize("newer", [served("s", [0], format=99), {"evenrank": {"format": 99}}])
def test_a_newer_log_format_is_refused(joined, newer):
    with pytest.raises(EvenrankError, match="format 99"):
        joined(newer)


@pytest.mark.parametrize("name", ["query_response_object_ids", "query_response_objects_ids"])
def test_older_names_of_the_hit_list_and_integer_ids(position, name):
    assert position("8", query("s", None, **{name: [7, 8]}), event("s", 8, ordinal=99)) == 2


def test_impression_events_stand_in_for_a_hit_list_once_their_base_is_known(position, joined):
    def search(*ordinals):
        seen = [event("s", f"d{i}", "impression", o) for i, o in enumerate(ordinals)]
        return [query("s", None), *seen, event("s", "d1")]

    assert position("d1", *search(0, 1)) == 2
    assert position("d1", *search({"index": 1}, {"index": 2}), position_base=1) == 2
    assert position("d1", *search(1, 2), position_base=0) == 3
    with pytest.raises(EvenrankError, match="--position-base"):
        joined(*search(1, 2))


def test_a_torn_line_spoils_nothing_else(tmp_path):
    log = write(tmp_path / "log" / "impressions-1.jsonl", [served("s", [0]), served("t", [0])])
    log.write_bytes(log.read_bytes()[:-40])
    (tmp_path / "log" / "impressions-2.jsonl").touch()
    result = click_table([log.parent, log, write(tmp_path / "events.jsonl", [event("s", "d0")])])
    assert (result.shown, result.skipped) == (1, {"lines cut short": 1})


def as_bulk(records, path):
    return write(path / "x.ndjson", [line for r in records for line in ({"index": {}}, r)])


def as_hits(records, path):
    return write(path / "x.json", [{"_index": "ubi", "_source": record} for record in records])


def as_array(records, path):
    (path / "x.jsonl").write_text(json.dumps(records, indent=2))
    return path / "x.jsonl"


def as_parquet(records, path):
    pd.DataFrame(records).to_parquet(path / "x.parquet")
    return path / "x.parquet"


def as_csv(records, path):
    table = pd.json_normalize(records)
    hits = table["query_response_hit_ids"].map(json.dumps, na_action="ignore")
    table.assign(query_response_hit_ids=hits).to_csv(path / "x.csv", index=False)
    return path / "x.csv"


@pytest.mark.parametrize("export", [as_bulk, as_hits, as_array, as_parquet, as_csv])
def test_exports_say_the_same(tmp_path, joined, export):
    records = [query("1", ["007", "8"]), query("2", ["8", "007"]), event("2", "007")]
    result = click_table(export(records, tmp_path), attention=ATTENTION)
    assert_frame_equal(result.table, joined(*records).table)
    assert result.skipped == {}


@settings(max_examples=5)
@given(seed=st.integers(0, 1000), order=st.randoms(use_true_random=False), files=st.integers(1, 4))
def test_records_in_any_order_and_files_give_the_flat_logs_table(
    tmp_path_factory, seed, order, files
):
    flat = simulate_clicks(judged(4, 6, seed), searches=60, shown=4, random_state=seed)
    queries, events = as_ubi(flat)
    records = [*queries, *events, *events[:5]]
    order.shuffle(records)
    folder = tmp_path_factory.mktemp("log")
    for part in range(files):
        write(folder / f"{part}.jsonl", records[part::files])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ubi_reader, "ROWS_AT_ONCE", 40)
        table = click_table(folder).table
    columns = ["qid", "docno", "label"]
    assert_frame_equal(table[columns], click_table(flat).table[columns])


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@settings(max_examples=25)
@given(data=st.data(), value=json_values)
def test_any_value_in_any_field_spoils_only_its_record(tmp_path_factory, data, value):
    damaged = [
        served("x", [1, 0], text="other"),
        event("x", "d0"),
        event("y", "a", "impression", 0),
    ]
    place = data.draw(st.sampled_from(damaged))
    key = data.draw(st.sampled_from(sorted(place)))
    while isinstance(place[key], dict) and data.draw(st.integers(0, 3)):
        place = place[key]
        key = data.draw(st.sampled_from(sorted(set(place) - {"format", "index"})))
    place[key] = value
    records = [served("s", [0, 1]), event("s", "d0"), *damaged]
    table = click_table(write(tmp_path_factory.mktemp("log") / "log.jsonl", records)).table
    assert (table[table["qid"] == "red shoes"]["label"] > 0).tolist() == [True, False]


def test_the_public_ubi_sample_loads_with_every_click_accounted_for(public_data):
    sample = public_data / "ubi-esci" / "ubi_queries_events.ndjson.gz"
    result = click_table(sample)
    unused = sum(
        n for what, n in result.skipped.items() if what.startswith(("events on", "repeated e"))
    )
    assert result.clicks + unused == 287
    assert result.skipped["events of other actions"] == 3448 - 1999 - 287
    assert result.bias.reason
