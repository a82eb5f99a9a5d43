"""Named policies, experiments, and a roll-out from shadow mode to everyone."""

import json
import threading
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest

from indexer.errors import EvenrankError
from reranker.config import parse_settings
from reranker.impressions import read_impressions
from reranker.proxy.protocol.identity import assign_policy, whole_split
from tests.proxy.conftest import FEATURES, WORDS
from tests.proxy.shapes import Q
from tests.proxy.support import ndjson, proxy_for, send
from tests.proxy.test_operations import more, serve
from tests.proxy.trouble import eventually

VISITORS = [f"visitor-{number}" for number in range(4000)]


@pytest.fixture(scope="module")
def named(engine_url, jobs, model_file):
    policies = {
        "carousel": {"depth": 3, "attention": [1, 1, 1]},
        "learned": {"model": str(model_file), "window": 40},
        "by-age": {"group": "age", "shares": {"age-old": 0.9, "age-young": 0.1}},
    }
    settings = {"group": "gender", "explain": True, "features": FEATURES, "policies": policies}
    with proxy_for(engine_url, {jobs: settings}) as url:
        yield url


def explained(url, index, policy=None):
    body = {"query": Q, "ext": {"evenrank": {"explain": True}}}
    answer = send(url, f"/{index}/_search", body, headers=policy and {"X-Evenrank-Policy": policy})
    report = answer.json["ext"]["evenrank"]
    assert answer.headers["X-Evenrank-Policy"] == report["policy"] == (policy or "default")
    return report, report["explain"]["window"]


def test_each_policy_has_its_own_model_constraint_and_attention(named, jobs):
    report, window = explained(named, jobs)
    assert ("model" in report, len(window)) == (False, 100)
    assert sum(hit["exposure"] for hit in explained(named, jobs, "carousel")[1]) == pytest.approx(3)
    report, window = explained(named, jobs, "learned")
    assert ("model" in report, len(window)) == (True, 40)
    window = explained(named, jobs, "by-age")[1]
    old = sum(hit["exposure"] for hit in window if hit["groups"]["age"] == "age-old")
    assert old / sum(hit["exposure"] for hit in window) == pytest.approx(0.9)


def test_a_policy_can_be_named_in_a_batch_and_to_the_endpoint(named, jobs):
    own = {"query": Q, "ext": {"evenrank": {"policy": "carousel"}}}
    header = {"X-Evenrank-Policy": "none"}
    batch = send(named, f"/{jobs}/_msearch", ndjson({}, own, {}, {"query": Q}), headers=header)
    assert [r["ext"]["evenrank"]["policy"] for r in batch.json["responses"]] == ["carousel", "none"]
    candidates = [{"id": n, "score": 9 - n, "group": "ab"[n > 3]} for n in range(8)]
    answer = send(named, f"/_evenrank/rerank/{jobs}", {"candidates": candidates}, headers=header)
    assert (answer.json["ids"], answer.json["policy"]) == (list(range(8)), "none")


def test_none_is_the_engines_own_answer_for_one_request(engine_url, shim, jobs):
    with proxy_for(shim.url, {jobs: {"group": "gender"}}) as url:
        shim.seen.clear()
        answer = send(url, f"/{jobs}/_search", {"query": Q}, headers={"X-Evenrank-Policy": "none"})
    assert answer.status == "skipped; reason=opted_out"
    assert answer.hits == send(engine_url, f"/{jobs}/_search", {"query": Q}).hits
    [sent] = [request for request in shim.seen if request.method == "POST"]
    assert "x-evenrank-policy" not in sent.headers


def test_an_unknown_policy_is_an_error_that_lists_the_names(named, jobs):
    answer = send(named, f"/{jobs}/_search", {}, headers={"X-Evenrank-Policy": "grid"})
    assert answer.code == 400
    assert "default, carousel, learned, by-age, none" in answer.json["error"]["reason"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split": {"lfit": 0.1}, "policies": {"lift": {}}}, "'lfit'. Did you mean 'lift'"),
        ({"split": {"default": 0.6, "none": 0.6}}, "more than 1"),
        ({"policies": {"none": {}}}, "needs another name"),
        ({"policies": {"a\r\nb": {}}}, "needs another name"),
        ({"policies": {"grid": {"key": "sku"}}}, "cannot set 'key'"),
        ({"policies": {"grid": {"depth": 0}}}, r"indices.jobs.policies.grid.*depth"),
        ({"tolerance": "20%", "policies": {"grid": {}}}, r"in \[indices.jobs\],.*tolerance"),
    ],
)
def test_a_mistake_in_the_settings_is_named(settings, message):
    with pytest.raises(EvenrankError, match=message):
        parse_settings({"indices": {"jobs": {"group": "gender", **settings}}})


def test_a_split_gives_its_shares_and_raising_one_keeps_its_visitors():
    def arms(**split):
        return {visitor: assign_policy(whole_split(split), visitor) for visitor in VISITORS}

    before, after = arms(none=0.5, lift=0.1, grid=0.2), arms(grid=0.2, lift=0.4, none=0.3)
    for name, share in {"none": 0.5, "lift": 0.1, "grid": 0.2, "default": 0.2}.items():
        assert Counter(before.values())[name] / len(VISITORS) == pytest.approx(share, abs=0.025)
    assert {after[visitor] for visitor in VISITORS if before[visitor] == "lift"} == {"lift"}


def test_a_visitor_keeps_one_arm_and_a_search_without_one_keeps_its_own(engine_url, jobs, tmp_path):
    settings = {"group": "gender", "split": {"default": 0.5, "none": 0.5}}

    def arm(url, word, visitor=None, **body):
        body["query"] = {"match": {"title": word}}
        body["ext"] = {"evenrank": {"draw": word}}  # so that no time slice ends in between
        answer = send(
            url, f"/{jobs}/_search", body, headers=visitor and {"X-Evenrank-Key": visitor}
        )
        return answer.headers["X-Evenrank-Policy"]

    with proxy_for(engine_url, {jobs: settings}, log={"path": str(tmp_path)}) as url:
        by_visitor = [{arm(url, word, visitor) for word in WORDS[:2]} for visitor in VISITORS[:24]]
        texts = [f"java {number}" for number in range(24)]
        by_search = [{arm(url, text), arm(url, text, **{"from": 10})} for text in texts]
        for visitor in VISITORS[:24]:
            arm(url, "java", visitor, sort=["salary"])
    for arms in (by_visitor, by_search):
        assert sorted(set(map(tuple, arms))) == [("default",), ("none",)]
    served = [record.evenrank for record in read_impressions(tmp_path)]
    assert {(one.policy_name, one.reason) for one in served} == {
        ("default", None),
        ("default", "sort"),
        ("none", "control"),
        ("none", "sort"),
    }
    assert all(one.window or one.engines_window for one in served if not one.offset)


ROLL_OUT = """
[cluster]
url = "{url}"
[server]
port = 0
workers = 2
deadline = 20
[log]
path = "served"
[indices.{index}]
group = "gender"
constraint = "demographic_parity"
shadow = true
[indices.{index}.policies.lift]
shadow = false
"""


@contextmanager
def visitors(url, index):
    """Search from two threads while the block runs. Only group F's jobs are ever clicked."""
    answers, events, stop = [], [], threading.Event()

    def search(seed):
        rng = np.random.default_rng(seed)
        for _ in range(20_000):
            if stop.is_set():
                return
            body = {"query": {"match": {"title": " ".join(rng.choice(WORDS, 2, replace=False))}}}
            visitor = {"X-Evenrank-Key": str(rng.choice(VISITORS))}
            try:
                answer = send(url, f"/{index}/_search", body, headers=visitor)
                answers.append((answer.code, answer.status, answer.headers["X-Evenrank-Policy"]))
            except OSError as error:
                answers.append((error, None, None))
                continue
            for rank, hit in enumerate(answer.hits):
                if hit["_source"]["gender"] == "group-f" and rng.random() < 1 / np.log2(rank + 2):
                    clicked = {
                        "object": {"object_id": hit["_id"]},
                        "position": {"ordinal": rank + 1},
                    }
                    events.append(
                        {
                            "action_name": "click",
                            "query_id": answer.json["ext"]["ubi"]["query_id"],
                            "event_attributes": clicked,
                        }
                    )

    threads = [threading.Thread(target=search, args=(seed,)) for seed in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield answers, events
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def test_from_shadow_mode_to_a_tenth_to_everyone(engine_url, jobs, model_file, tmp_path, evenrank):
    path = tmp_path / "evenrank.toml"
    with serve(tmp_path, engine_url, jobs, model_file, ROLL_OUT) as proxy:
        first = path.read_text()
        with visitors(proxy.url, jobs) as (answers, events):
            more(answers, 30)
            for split, searches in (("lift = 0.1, none = 0.9", 600), ("lift = 1", 60)):
                path.write_text(first.replace("shadow = true", f"split = {{ {split} }}"))
                assert send(proxy.admin, "/reload").json["reloaded"]
                more(answers, searches)
            eventually(lambda: {policy for *_, policy in answers[-50:]} == {"lift"})
    assert set(answers) - {(200, "already_fair", "lift")} == {
        (200, "skipped; reason=shadow", "default"),
        (200, "skipped; reason=control", "none"),
        (200, "fair", "lift"),
    }

    (tmp_path / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    assert evenrank("audit", "served", "events.jsonl", "--json", "audit.json").code == 0
    arms = json.loads((tmp_path / "audit.json").read_text())["arms"]
    assert arms["none"]["exposure_ratio_high"] < 0.6 < 0.8 < arms["lift"]["exposure_ratio"]
    assert arms["lift"]["exposure_ratio_change_low"] > 0
    assert arms["lift"]["clicks_change_low"] > 0
