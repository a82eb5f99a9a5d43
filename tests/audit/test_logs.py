import itertools
import json
import tracemalloc
from collections import Counter
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from reranker import EvenrankError, FairExposure, Reranker
from reranker.audit import audit_log, compare
from reranker.audit.inputs import log as searches
from reranker.impressions import Impression, Served
from tests.audit.data import START, biased, changed, engines_page, impressions, lists, write_log

TABLE = biased(queries=20, size=20)


@pytest.fixture
def audited(tmp_path):
    return lambda records, **options: audit_log(write_log(tmp_path / "log", records), **options)


def passed_through(status, reason):
    return Impression("q", "id", START.isoformat(), [], Served(1, "jobs", status, 0, reason))


def test_a_live_log_delivers_what_it_promised(audited):
    audit = audited(impressions(TABLE, repeats=40))
    assert audit.stages == ["retrieval", "served"]
    assert_allclose(audit.groups("retrieval")["exposure"], compare(TABLE).groups()["exposure"])
    assert audit.overall.loc["served", "exposure_ratio"] > 0.97
    assert audit.overall.loc["served", "cost_of_fairness"] > 0
    assert_allclose(audit.timeline["delivered"], audit.timeline["promised"], atol=0.03)


def test_shadow_mode_audits_what_callers_got_and_shows_what_they_would_have(audited):
    audit = audited(impressions(TABLE, repeats=20, shadow=True))
    assert audit.stages == ["served", "fair"]
    assert_allclose(audit.groups()["impact_ratio"], compare(TABLE).groups()["impact_ratio"])
    assert audit.overall.loc["fair", "exposure_ratio"] > 0.97
    assert audit.failures()
    assert "What-if, with the fair stage" in audit.to_html()


def test_the_timeline_shows_the_day_that_fairness_went_live(audited):
    table = lists("AB").assign(score=[2, 1])
    before = impressions(table, repeats=720, minutes=20, shadow=True, attention=[1, 0.5])
    later = START + timedelta(days=10)
    after = impressions(table, repeats=720, minutes=20, start=later, attention=[1, 0.5])
    audit = audited([*after, *before])
    rows = audit.timeline[audit.timeline["group"] == "B"].set_index("start")
    assert (len(rows), set(rows["searches"]), set(rows["seconds"])) == (20, {72}, {86_400})
    assert_allclose(rows["promised"], 0.5)
    assert_allclose(rows["delivered"].iloc[:10], 1 / 3)  # by the policy's own attention
    assert rows["delivered"].iloc[10:].mean() == pytest.approx(0.5, abs=0.02)
    assert json.loads(audit.to_json())["timeline"][0]["start"] == START.isoformat()


def test_what_the_caller_got_counts_not_what_was_drawn(audited):
    (record,) = impressions(lists("AABB").assign(score=[4, 3, 2, 1]))
    audit = audited([replace(record, query_response_hit_ids=["stranger", "d0-3"])])
    assert_allclose(audit.groups()["exposure"], [0, 1 / np.log2(3) / 2])
    assert any("first page shorter" in note for note in audit.notes)


def test_statuses_are_counted_and_later_pages_are_not_counted_twice(audited):
    records = list(impressions(TABLE))
    others = [passed_through("skipped", "sort")] * 2 + [passed_through("degraded", "timeout")]
    audit = audited([*records, *others, changed(records[0], offset=10)])
    assert (audit.searches, audit.rows) == (20, 400)
    statuses = audit.statuses["served"]
    assert (statuses["skipped: sort"], statuses["degraded: timeout"]) == (2, 1)
    assert sum(statuses.values()) == 23


def test_a_models_order_stands_between_retrieval_and_what_was_served(audited):
    (record,) = impressions(lists("AB").assign(score=[2, 1]))
    window = replace(record.evenrank.window, utilities=[0.2, 0.4])
    audit = audited([changed(record, model="abc", window=window)], k=1)
    assert audit.stages == ["retrieval", "model", "served"]
    assert audit.groups("model")["selected"].tolist() == [0, 1]
    assert audit.groups("model")["disparate_treatment_ratio"].tolist() == [0, 1]


def test_batches_change_nothing_and_memory_does_not_grow(tmp_path, monkeypatch):
    def log(repeats):
        records = impressions(TABLE, repeats=repeats, minutes=1)
        return write_log(tmp_path / str(repeats), records)

    whole = audit_log(log(10))
    monkeypatch.setattr(searches, "BATCH_ROWS", 1500)
    parts = audit_log(log(10))
    for name in ("overall", "by_group", "by_rank", "by_query", "timeline"):
        assert_frame_equal(getattr(parts, name), getattr(whole, name))

    monkeypatch.setattr("reranker.audit.arrays.BATCH_ROWS", 750)
    monkeypatch.setattr("reranker.audit.measures.kept.MAX_ROWS", 1500)
    monkeypatch.setattr("reranker.audit.measures.tally.BLOCKS", 8)
    monkeypatch.setattr(searches, "FIRST_RECORDS", 20)
    peaks = []
    for path in (log(20), log(60)):
        tracemalloc.start()
        audit_log(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_one_index_can_be_picked(audited):
    records = list(impressions(TABLE))
    records[:5] = [changed(record, index="films") for record in records[:5]]
    assert any("--index" in note for note in audited(records).notes)
    assert audited(records, index="films").queries == 5
    with pytest.raises(EvenrankError, match="Did you mean 'films'"):
        audited(records, index="film")


def test_a_log_with_nothing_to_measure_or_a_damaged_record_says_so(audited):
    with pytest.raises(EvenrankError, match="holds no searches"):
        audited([])
    with pytest.raises(EvenrankError, match=r"skipped: sort \(1\)"):
        audited([passed_through("skipped", "sort")])
    record = next(impressions(TABLE))
    for damaged in (changed(record, ranking=[99] * 20), replace(record, timestamp="noon")):
        with pytest.raises(EvenrankError, match="search 's0' in log is damaged"):
            audited([damaged])


def test_a_log_with_no_constraint_promises_nothing(audited):
    audit = audited(impressions(TABLE, constraint="none"))
    assert audit.stages == ["served"]
    assert audit.timeline["promised"].isna().all()
    assert "promise" not in str(audit) + audit.to_html().partition("</style>")[2].lower()


def test_the_order_of_records_does_not_pick_the_attribute(audited):
    plain = list(impressions(TABLE))
    crossed = []
    for record in plain:
        window = record.evenrank.window
        groups = window.groups | {"age": ["young", "old"] * 10}
        crossed.append(changed(record, window=replace(window, groups=groups)))
    for records in ([*plain, *crossed], [*crossed, *plain]):
        assert audited(records).attribute == "gender & age"


def test_hits_outside_any_window_take_their_groups_from_the_settings(audit, tmp_path):
    records = [engines_page(one, with_window=False) for one in impressions(TABLE)]
    write_log(tmp_path / "log.jsonl", records)
    assert "No result in log.jsonl has a group" in audit("log.jsonl").err
    owners = TABLE.assign(listings=np.where(TABLE["group"] == "men", 50, 2))
    owners[["docno", "listings"]].to_csv(tmp_path / "owners.csv", index=False)
    (tmp_path / "evenrank.toml").write_text(
        '[indices.jobs]\ngroup = "size"\ngroups_from = "owners.csv"\n'
        '[indices.jobs.derived.size]\nfield = "listings"\n'
        "ranges = { small = { lt = 10 }, large = { gte = 10 } }\n"
    )
    figures = audit("log.jsonl").figures
    selected = [figures["groups"][name]["selected"] for name in ("large", "small")]
    assert selected == compare(TABLE).groups()["selected"].tolist()
    assert figures["overall"]["impact_ratio"] is None  # nothing says who else matched


@settings(max_examples=8, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from(["fair", "shadow", "sort", "bare", "page 2", "beyond"]), min_size=1)
)
def test_every_hit_of_any_mix_of_records_is_measured(tmp_path_factory, kinds):
    table = biased(queries=3, size=8, groups=["A", "B", "A|C", None])
    pool, records = list(impressions(table, page=4)), []
    for kind, record in zip(kinds, itertools.cycle(pool)):
        hits, ids = record.query_response_hit_ids, record.evenrank.window.ids
        records.append(
            {
                "fair": record,
                "shadow": replace(changed(record, shadow=True), query_response_hit_ids=ids[:4]),
                "sort": engines_page(record),
                "bare": engines_page(record, with_window=False),
                "page 2": changed(record, offset=4),
                "beyond": replace(record, query_response_hit_ids=[*hits[:3], "stranger"]),
            }[kind]
        )
    records += pool
    what_if = {"new": Reranker(policy=FairExposure("demographic_parity"))}
    audit = audit_log(write_log(tmp_path_factory.mktemp("logs") / "log", records), what_if)
    groups, expected = table.set_index("docno")["group"].dropna().to_dict(), Counter()
    for record in records:
        for rank, docno in enumerate(record.query_response_hit_ids, record.evenrank.offset):
            for group in filter(None, groups.get(docno, "").split("|")):
                expected[group] += 1 / np.log2(2 + rank)
    received = audit.groups("served")["received"]
    assert received[received > 0].to_dict() == pytest.approx(dict(expected))
    assert audit.searches == len(records) - kinds.count("page 2")
    assert json.loads(audit.to_json())["simulated"] and "</html>" in audit.to_html()


def test_a_what_if_evens_a_small_group_over_the_logs_traffic_as_over_a_table(audited):
    table = biased(queries=400, size=30, groups=["men"] * 9 + ["women"])
    table["score"] -= table["group"] == "women"
    what_if = {"new": Reranker(policy=FairExposure())}
    audit = audited(impressions(table, constraint="none"), rerankers=what_if)
    assert audit.figures("served")["impact_ratio"] < 0.5 < 0.85 < audit.figures()["impact_ratio"]
