"""What a document's group may do to its score, and what the audit then finds."""

import numpy as np
import pandas as pd
import pytest

from reranker import Reranker, load_model
from reranker.audit import compare
from reranker.training import DELTR, BoostedDELTR
from tests.training.tables import biased_table, scores_of

FEW_TREES = {"tree_settings": {"n_estimators": 12, "num_leaves": 7}}
METHODS = {
    "linear": DELTR,
    "boosted": lambda **settings: BoostedDELTR(**settings, **FEW_TREES),
    "feature-model": lambda **settings: DELTR(feature_model=True, **settings, **FEW_TREES),
}


def advantage(model, table, group, twin):
    """Each row's score in `group`, less its score as `twin`."""
    return scores_of(model, table.assign(group=group)) - scores_of(model, table.assign(group=twin))


def audited_ratio(model, table):
    return compare(Reranker(model).transform(table)).overall["exposure_ratio"].item()


def test_clicks_that_favour_men_do_not_mark_women_down(evenrank):
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"docno": np.arange(200), "skill": rng.random(200).round(2)})
    people["group"] = rng.choice(["female", "male"], 200)
    shown = [rng.permutation(10) + 10 * (search % 20) for search in range(2000)]
    log = people.take(np.concatenate(shown))
    log = log.assign(search_id=np.arange(len(log)) // 10, position=np.arange(len(log)) % 10 + 1)
    appeal = log["skill"] * np.where(log["group"] == "male", 1, 0.4)
    log["click"] = (rng.random(len(log)) < appeal / log["position"]).astype(int)
    log.assign(qid=log["docno"] // 10).to_csv("log.csv", index=False)
    assert evenrank("clicks", "log.csv", "--out", "table.csv").code == 0
    done = evenrank("train", "table.csv", "--out", "model.json")
    assert not advantage(load_model("model.json"), people, "female", "male").any()
    assert "reads no group" in done.out


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("protected", [None, ["f"], ["f", "m"]])
@pytest.mark.parametrize("gap", [0, 0.6])
def test_auto_never_marks_down_the_group_that_the_labels_do(method, protected, gap):
    table = biased_table(40, gap=gap)
    table.loc[::11, "group"] = None
    fitted = METHODS[method](protected=protected).fit(table)
    for twin in ("m", None, "never seen"):
        assert advantage(fitted.model_, table, "f", twin).min() >= 0
    assert not advantage(fitted.model_, table, "m", None).any()
    if gap:
        assert "f  is favoured" in str(fitted.report_)
    elif protected != ["f"]:
        assert not fitted.model_.group_inputs


def test_labels_cannot_lift_a_trailing_group_past_the_others():
    def men_trail(queries, seed):
        table = biased_table(queries, seed=seed)
        return table.assign(skill=table["skill"] - 0.3 * (table["group"] == "m"))

    model = DELTR().fit(men_trail(1500, 0)).model_
    assert audited_ratio(model, men_trail(1500, 1)) > 0.95


def test_a_stated_gamma_keeps_the_papers_meaning_and_says_whom_it_marks_down():
    table = biased_table()
    fitted = DELTR(protected=["f"], gamma=0).fit(table)
    assert advantage(fitted.model_, table, "f", "m").max() < 0
    assert "f  is marked down" in str(fitted.report_)
    unnamed = DELTR(gamma=1).fit(table).report_
    assert unnamed.favours["f"] < 0 < unnamed.favours["m"]
    assert not DELTR(gamma=0).fit(table).model_.group_inputs


@pytest.mark.parametrize("gap", [0, 0.15, 0.8])
@pytest.mark.parametrize("groups", [("f", "m"), ("f", "m", "m", "x")])
def test_defaults_meet_the_target_when_audited_with_defaults_on_new_queries(gap, groups):
    fitted = DELTR().fit(biased_table(2500, 20, groups=groups, gap=gap))
    assert "out of reach" not in str(fitted.report_)
    assert audited_ratio(fitted.model_, biased_table(2500, 20, 1, groups, gap)) >= 0.99 - 0.04


def test_reported_exposure_is_the_audits_with_ties_unknown_groups_and_uneven_lists():
    table = biased_table(80, gap=0.5).drop(columns="noise").sample(frac=0.6, random_state=0)
    table["score"] = table["skill"].round()
    table.loc[::7, "group"] = None
    reported = DELTR(protected=["f"]).fit(table).report_.verdict.before.ratios["f"]
    places = table.groupby("qid")["score"].rank(ascending=False, method="first")
    seen = (places <= 10) / np.log2(1 + places)
    shared = seen.groupby([table["qid"], table["score"]]).transform("mean")
    rates = shared.groupby(table["group"]).mean()
    assert reported == pytest.approx(rates["f"] / rates["m"])


@pytest.mark.parametrize(("queries", "size", "depth"), [(3, 400, None), (60, 30, 10), (8, 30, 10)])
def test_only_a_few_long_lists_count_whole(queries, size, depth):
    assert DELTR().fit(biased_table(queries, size)).report_.depth == depth
