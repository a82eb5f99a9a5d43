"""Small indices on which rerankers tend to go wrong."""

import pytest

from indexer.errors import EvenrankError
from tests.proxy.support import proxy_for, send

KEYWORD = {"type": "keyword"}
MAPPING = {"properties": {"g": KEYWORD, "employer": KEYWORD, "merit": {"type": "double"}}}
BY_POINTS = {"query": {"function_score": {"field_value_factor": {"field": "points"}}}}


@pytest.fixture
def listed(load):
    """An index whose documents "1", "2", ... the engine returns in that order."""

    def build(groups, mapping=MAPPING, **columns):
        columns = {"g": groups, "points": range(len(groups) + 6, 6, -1), **columns}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return load([{"_id": str(n), **row} for n, row in enumerate(rows, 1)], mapping)

    return build


def search(url, index, key=None, explain=False, **body):
    body = {**BY_POINTS, **body, "ext": {"evenrank": {"explain": explain}}}
    return send(url, f"/{index}/_search", body, headers={"X-Evenrank-Key": key} if key else None)


def groups_seen(url, index):
    window = search(url, index, explain=True).json["ext"]["evenrank"]["explain"]["window"]
    return [next(iter(document["groups"].values())) for document in window]


def test_negative_scores_keep_the_window_ahead_and_each_hit_once(engine_url, listed):
    index = listed("aabbab", merit=[-4, -2, -3, -1, 50, 60])
    with proxy_for(engine_url, {index: {"group": "g", "window": 4, "relevance": "merit"}}) as url:
        pages = [search(url, index, "k", size=2, **{"from": start}) for start in (0, 2, 4)]
    ids = [docno for page in pages for docno in page.ids]
    assert (sorted(ids[:4]), ids[4:]) == (["1", "2", "3", "4"], ["5", "6"])
    assert ids[0] in ("2", "4")
    assert [hit["_score"] for page in pages for hit in page.hits] == [12, 11, 10, 9, 8, 7]


def test_adding_a_constant_to_the_scores_changes_nothing(engine_url, listed):
    low, high = listed("abb", merit=[-3, -1, 0]), listed("abb", merit=[97, 99, 100])
    settings = {"group": "g", "relevance": "merit"}
    with proxy_for(engine_url, {low: settings, high: settings}) as url:
        for key in "abcdefgh":
            assert search(url, low, key).ids == search(url, high, key).ids


def test_ties_hold_for_one_visitor_and_rotate_across_visitors(engine_url, listed):
    index = listed("aaabbb", points=[1] * 6)
    with proxy_for(engine_url, {index: {"group": "g"}}) as url:
        assert search(url, index, "one").ids == search(url, index, "one").ids
        pinned = ({**BY_POINTS, "ext": {"evenrank": {"draw": draw}}} for draw in range(60))
        assert {send(url, f"/{index}/_search", body).ids[0] for body in pinned} == set("123456")


def test_collapsed_hits_are_reranked_with_their_inner_hits(engine_url, listed):
    index = listed("aabb", employer="xxyy")
    collapse = {"field": "employer", "inner_hits": {"name": "jobs"}}
    with proxy_for(engine_url, {index: {"group": "g"}}) as url:
        bodies = (
            {**BY_POINTS, "collapse": collapse, "ext": {"evenrank": {"draw": d}}} for d in range(12)
        )
        answers = [send(url, f"/{index}/_search", body) for body in bodies]
    assert {tuple(answer.ids) for answer in answers} == {("1", "3"), ("3", "1")}
    inner = {
        h["_id"]: [i["_id"] for i in h["inner_hits"]["jobs"]["hits"]["hits"]]
        for h in answers[0].hits
    }
    assert inner == {"1": ["1", "2"], "3": ["3", "4"]}


def test_statuses_are_honest(engine_url, listed):
    late, even, counted = listed("aaaab"), listed("abba"), listed("aaaab")
    indices = {
        late: {"group": "g", "window": 4},
        even: {"group": "g", "tolerance": 0.25, "constraint": "demographic_parity"},
        counted: {"group": "g", "window": 4, "shares": {"b": 0.2, "c": 0.1}, "explain": True},
    }
    with proxy_for(engine_url, indices) as url:
        assert search(url, late).status == "single_group"
        within = search(url, even)
        assert (within.status, within.ids) == ("already_fair", ["1", "2", "3", "4"])
        missed = search(url, counted, explain=True)
        assert missed.status == "closest"
        assert missed.json["ext"]["evenrank"]["explain"]["missing_groups"] == ["c"]
        assert send(url, f"/{late},{even}/_search").status == "skipped; reason=several_policies"


NESTED = {"type": "nested", "properties": {"gender": KEYWORD}}
MAPPINGS = {
    "dynamic": {},
    "object": {"properties": {"profile": {"properties": {"gender": KEYWORD}}}},
    "nested": {"properties": {"profile": NESTED}},
    "text": {"properties": {"profile": {"properties": {"gender": {"type": "text"}}}}},
    "no doc values": {"properties": {"profile.gender": {**KEYWORD, "doc_values": False}}},
    "flat object": {"properties": {"profile": {"type": "flat_object"}}},
}


@pytest.mark.parametrize("kind", MAPPINGS)
def test_a_group_is_read_however_it_is_mapped(kind, engine_url, listed):
    profiles = [
        {"gender": "F"},
        {"gender": " f"},
        {"gender": "M"},
        None,
        [{"gender": "F"}, {"gender": "M"}],
    ]
    index = listed("aaaaa", MAPPINGS[kind], profile=profiles)
    with proxy_for(engine_url, {index: {"group": "profile.gender", "explain": True}}) as url:
        assert groups_seen(url, index) == ["F", "F", "M", None, ["F", "M"]]
        assert sorted(search(url, index).ids) == list("12345")


def test_a_group_is_read_from_each_index_of_an_alias(engine_url, client, listed, new_index_name):
    alias = new_index_name()
    for index in (listed("a", mapping={}), listed("b")):  # text with a sub-field, and a keyword
        client.indices.put_alias(index=index, name=alias)
    with proxy_for(engine_url, {alias: {"group": "g", "explain": True}}) as url:
        assert set(groups_seen(url, alias)) == {"a", "b"}


def test_a_group_that_cannot_be_read_is_reported(engine_url, listed):
    index = listed("ab", {"_source": {"excludes": ["g"]}, "properties": {"g": {"type": "text"}}})
    with (
        pytest.raises(EvenrankError, match="not in `_source`"),
        proxy_for(engine_url, {index: {"group": "g"}}),
    ):
        pass


@pytest.mark.parametrize("intersect", [False, True])
@pytest.mark.parametrize("shares", ["window", "matches"])
def test_several_attributes_get_their_shares(intersect, shares, engine_url, client, jobs):
    settings = {"group": ["city", "age"], "intersect": intersect, "shares": shares, "explain": True}
    settings["constraint"] = "demographic_parity"
    with proxy_for(engine_url, {jobs: settings}) as url:
        body = {"query": {"match": {"title": "java lead"}}}
        answer = send(url, f"/{jobs}/_search", {**body, "ext": {"evenrank": {"explain": True}}})
    window = answer.json["ext"]["evenrank"]["explain"]["window"]
    matches = [hit["_source"] for hit in send(engine_url, f"/{jobs}/_search?size=240", body).hits]
    assert len(matches) > len(window)
    counted = matches if shares == "matches" else [document["groups"] for document in window]
    for wanted in [{"city": "north"}, {"age": "age-old"}] + [
        {"city": "north", "age": "age-old"}
    ] * intersect:
        share = sum(wanted.items() <= groups.items() for groups in counted) / len(counted)
        exposure = sum(d["exposure"] for d in window if wanted.items() <= d["groups"].items())
        assert exposure / sum(d["exposure"] for d in window) == pytest.approx(share)


@pytest.mark.parametrize(
    "constraint", ["disparate_treatment", "disparate_impact", "individual", "fa_ir"]
)
def test_every_constraint_serves(constraint, engine_url, listed):
    index = listed("a" * 8 + "b" * 8, merit=[0.9 - n / 100 for n in range(16)])
    settings = {"group": "g", "constraint": constraint, "relevance": "merit", "protected": ["b"]}
    if constraint == "individual":
        del settings["protected"]
    with proxy_for(engine_url, {index: settings}) as url:
        answer = search(url, index, size=16)
    assert answer.status == "fair"
    assert sorted(map(int, answer.ids)) == list(range(1, 17))


def test_a_repeated_id_is_told_apart(engine_url, load, client, new_index_name):
    alias = new_index_name()
    for shards in (1, 4):
        documents = [
            {"_id": "same", "_routing": str(n), "g": "ab"[n % 2], "points": n + 10 * shards}
            for n in range(8)
        ]
        client.indices.put_alias(index=load(documents, MAPPING, shards), name=alias)
    with proxy_for(engine_url, {alias: {"group": "g"}}) as url:
        answer = search(url, alias)
    direct = send(engine_url, f"/{alias}/_search", BY_POINTS)
    assert answer.is_ranked
    assert len(direct.hits) > 2
    assert sorted(h["_source"]["points"] for h in answer.hits) == sorted(
        h["_source"]["points"] for h in direct.hits
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": "gendr"}, "no field 'gendr'.*Did you mean 'gender'"),
        ({"group": "skills"}, "is an object.*skills.name"),
        ({"constraint": "disparate_treatment"}, "Set `model`, or `relevance"),
        ({"constraint": "parity"}, "demographic_parity"),
        ({"relevance": "title"}, "mapped as text"),
        ({"protected": ["GROUP-F", "grop-m"]}, "'grop-m'. Did you mean 'group-m'"),
        ({"key": "title"}, "no doc values"),
        ({"model": "absent.json"}, "absent.json"),
    ],
)
def test_a_mistake_is_caught_at_start_up(change, message, engine_url, jobs):
    with (
        pytest.raises(EvenrankError, match=message),
        proxy_for(engine_url, {jobs: {"group": "gender"} | change}),
    ):
        pass


def test_a_model_must_fit_its_index(engine_url, jobs, listed, modelled):
    bare = listed("ab", gender="fm")
    lacking = {name: value for name, value in modelled.items() if name != "features"}
    for indices, message in [
        ({bare: modelled}, "no field 'title' .used by the feature 'secret_title'"),
        ({jobs: lacking}, "needs the feature 'secret_title'"),
        ({f"{jobs}x": modelled}, f"no index.*Did you mean '{jobs}'"),
    ]:
        with pytest.raises(EvenrankError, match=message), proxy_for(engine_url, indices):
            pass
