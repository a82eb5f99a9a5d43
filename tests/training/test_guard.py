"""Nobody ends further behind. Each table is generated, so the truth is known.

Exposure is measured with pandas, on new queries.
"""

import numpy as np
import pandas as pd
import pytest

from reranker import load_model
from reranker.clicks import click_table, simulate_clicks
from reranker.features import Provenance
from reranker.training import DELTR, BoostedDELTR, LambdaMART
from tests.training.tables import first_page

FEW_TREES = {"n_estimators": 25, "num_leaves": 7, "learning_rate": 0.3}
COLUMNS = ["qid", "docno", "score", "label", "exam", "career_break", "club"]


def candidates(queries, seed, bias=0.8, age_bias=0.0, gap=0.0):
    """Skill owes nothing to sex or age, but labels do, and some features stand in for them.

    The engine's `score` is even, and knows little. With a `gap`, women do worse in the exam.
    """
    rng, rows = np.random.default_rng(seed), queries * 30
    female, over_50, skill = rng.random(rows) < 0.45, rng.random(rows) < 0.25, rng.normal(size=rows)
    noise = iter(rng.normal(size=(6, rows)))
    merit = skill - bias * female - age_bias * over_50 + 0.5 * next(noise)
    return pd.DataFrame(
        {
            "qid": np.arange(rows) // 30,
            "docno": np.arange(rows),
            "gender": np.where(female, "female", "male"),
            "age": np.where(over_50, "over 50", "under 50"),
            "states_it": rng.random(rows) < 0.45,
            "skill": skill,
            "score": skill + 2 * next(noise),
            "exam": skill - gap * female + 0.4 * next(noise),
            "career_break": female + 0.5 * next(noise),
            "club": ~female + 0.5 * next(noise),
            "graduated": 2012 - 25 * over_50 + 6 * next(noise),
            "label": (merit + 2.5).round().clip(0, 4),
        }
    )


def by_gender(table):
    return table[COLUMNS].assign(group=table["gender"])


def ratio(table, scores, members, among=slice(None)):
    rates = first_page(table, scores)[among].groupby(members[among]).mean()
    return rates[True] / rates[False]


def scores_of(model, table, **groups):
    return model.predict(model.features_of(table), groups or {"group": table["gender"]})


@pytest.fixture(scope="module")
def fresh():
    return candidates(2000, seed=1)


@pytest.mark.parametrize("bias", [0.8, 2])  # the second costs more than the target may
@pytest.mark.parametrize("estimator", [DELTR(), BoostedDELTR(tree_settings=FEW_TREES)], ids=type)
def test_women_who_did_not_state_their_sex_do_not_fall(fresh, estimator, bias):
    table = candidates(800, seed=0, bias=bias)
    table["gender"] = table["gender"].where(table["states_it"])
    model = estimator.fit(by_gender(table)).model_
    scores, women = scores_of(model, fresh), fresh["gender"] == "female"
    assert not model.group_inputs
    assert ratio(fresh, scores, women, ~fresh["states_it"]) == pytest.approx(1, abs=0.08)
    plain = scores_of(DELTR(gamma=0).fit(by_gender(table)).model_, fresh)
    assert ratio(fresh, plain, women) < 0.7
    assert fresh["skill"].corr(pd.Series(scores)) > fresh["skill"].corr(pd.Series(plain))


def test_a_lift_does_only_what_the_penalty_cannot(fresh):
    table = by_gender(candidates(800, seed=0))
    assert not DELTR().fit(table).model_.group_inputs
    behind = by_gender(candidates(800, seed=0, gap=1)).drop(columns=["career_break", "club"])
    lifted, new = DELTR().fit(behind), candidates(2000, seed=1, gap=1)
    assert list(lifted.report_.favours) == ["female"]
    women = new["gender"] == "female"
    assert ratio(new, scores_of(lifted.model_, new), women) == pytest.approx(0.99, abs=0.05)
    behind.loc[::5, "group"] = None
    withheld = DELTR().fit(behind)
    assert not withheld.model_.group_inputs
    assert str(withheld.report_).startswith("Exposure: female falls from")
    assert "unfair to the 20% of rows" in str(withheld.report_)


def test_stand_ins_give_way_first_and_a_lift_follows_in_few_fits(caplog):
    caplog.set_level("INFO")
    table = by_gender(candidates(800, seed=0, bias=1.5, gap=1))
    fitted, plain = DELTR().fit(table).report_, DELTR(gamma=0).fit(table).report_
    assert fitted.penalised == tuple(fitted.favours) == ("female",)
    assert fitted.weights["club"] < plain.weights["club"] / 2
    assert fitted.chosen.ratios["female"] == pytest.approx(0.99, abs=0.01)
    assert 0 < caplog.text.count("Tried a penalty") <= 7


def test_a_penalty_that_only_adds_noise_is_not_taken():
    table = candidates(400, seed=0, bias=0, gap=1)
    table = by_gender(table).assign(career_break=table["states_it"], club=table["graduated"])
    fitted = DELTR().fit(table)
    assert fitted.gamma_ == 0 and list(fitted.report_.favours) == ["female"]


@pytest.mark.parametrize("has_order", [True, False])
def test_naming_one_group_does_not_sink_another(evenrank, fresh, has_order):
    table = candidates(800, seed=0, age_bias=1)[[*COLUMNS, "graduated", "gender", "age"]]
    table.drop(columns=[] if has_order else "score").to_csv("table.csv", index=False)
    groups = ["--group", "gender", "--group", "age", "--protected", "female"]
    done = evenrank("train", "table.csv", "--out", "model.json", *groups)
    scores = scores_of(load_model("model.json"), fresh, gender=fresh["gender"], age=fresh["age"])
    assert ratio(fresh, scores, fresh["gender"] == "female") == pytest.approx(1, abs=0.07)
    assert "exposure of age=over 50" in done.out
    if has_order:
        assert ratio(fresh, scores, fresh["age"] == "over 50") == pytest.approx(1, abs=0.07)
        assert "No group ends further behind" in done.out


def test_a_low_target_does_not_let_a_group_fall(fresh):
    model = DELTR(target=0.5).fit(by_gender(candidates(800, seed=0))).model_
    assert ratio(fresh, scores_of(model, fresh), fresh["gender"] == "female") > 0.93


def test_level_groups_seldom_set_off_the_guard():
    acted = 0
    for seed in range(20):
        table = candidates(60, seed, bias=0)
        fitted = DELTR().fit(table[COLUMNS].assign(group=table["docno"] * 7 % 11))
        acted += bool(fitted.gamma_ or fitted.model_.group_inputs or fitted.report_.verdict.fallen)
    assert acted <= 1


def test_the_summary_says_how_large_a_fall_its_rows_could_hide():
    tables = [by_gender(candidates(40, seed, bias=0)) for seed in range(30)]
    reports = [DELTR(gamma=0, features=["exam"]).fit(table).report_ for table in tables]
    spread = np.std([report.chosen.ratios["female"] for report in reports])
    margin = reports[0].chosen.margins["female"]
    assert margin == pytest.approx(2.33 * spread, rel=0.3)  # a false alarm in 1% for each group
    assert f"±{margin:.2f}" in str(reports[0])


@pytest.mark.parametrize(
    ("estimator", "advice"),
    [
        (LambdaMART(tree_settings=FEW_TREES), "--method deltr-lightgbm"),
        (DELTR(gamma=0), "Leave out --gamma"),
    ],
    ids=["lightgbm", "listnet"],
)
def test_a_method_that_cannot_guard_leads_with_the_fall(fresh, estimator, advice):
    report = estimator.fit(by_gender(candidates(800, seed=0))).report_
    fall, what_to_do, *_ = str(report).splitlines()
    before, after = (one.ratios["female"] for one in (report.verdict.before, report.chosen))
    assert f"female falls from {before:.2f} to {after:.2f}" in fall and advice in what_to_do
    true = ratio(fresh, scores_of(estimator.model_, fresh), fresh["gender"] == "female")
    assert (before, after) == pytest.approx((1, true), abs=0.06)


def clicks_on(table, searches=20_000, **settings):
    log = simulate_clicks(table, searches=searches, random_state=0, **settings)
    return click_table(log).table


def test_biased_clicks_do_not_sink_a_group(fresh):
    table = clicks_on(by_gender(candidates(600, seed=0)))
    women = fresh["gender"] == "female"
    plain, guarded = DELTR(gamma=0).fit(table), DELTR().fit(table)
    assert ratio(fresh, scores_of(plain.model_, fresh), women) < 0.7
    assert plain.report_.verdict.fallen == ("female",)
    assert ratio(fresh, scores_of(guarded.model_, fresh), women) == pytest.approx(1, abs=0.08)
    assert "better than the logged order: clicks +" in str(guarded.report_)


def test_a_group_that_the_log_favoured_is_not_held_above_one_that_it_hid(fresh):
    table = candidates(600, seed=0, bias=0)
    table["score"] = table["exam"] - 1.5 * (table["gender"] == "female")
    table = clicks_on(by_gender(table))
    fitted = DELTR().fit(table)
    assert fitted.predict(fresh) == pytest.approx(DELTR(gamma=0).fit(table).predict(fresh))
    assert ratio(fresh, fitted.predict(fresh), fresh["gender"] == "female") > 0.8
    assert "male falls" in str(fitted.report_) and "The log favoured it" in str(fitted.report_)


def shop(queries, sellers, seed):
    """Each seller's goods are alike in quality, which the engine's order ignores."""
    rng, rows = np.random.default_rng(seed), queries * 30
    seller = rng.integers(sellers, size=rows)
    quality = np.random.default_rng(0).normal(size=sellers)[seller] + rng.normal(size=rows)
    table = pd.DataFrame({"qid": np.arange(rows) // 30, "docno": np.arange(rows)})
    table = table.assign(group=np.char.add("s", seller.astype(str)), score=rng.normal(size=rows))
    return table.assign(quality=quality, label=(quality + 2).round().clip(0, 4))


@pytest.mark.parametrize("sellers", [245, 3000])
def test_a_click_table_of_many_sellers_trains(sellers):
    fitted = DELTR().fit(clicks_on(shop(400, sellers, seed=0), searches=5000))
    assert fitted.report_.weights["quality"] > 0 and not fitted.report_.verdict.fallen
    assert len(str(fitted.report_).splitlines()) < 35


def test_sellers_that_would_fall_keep_their_due():
    table, new = shop(3000, 100, seed=0), shop(3000, 100, seed=1)

    def of_due(scores):
        seen = first_page(new, scores)
        claims = seen.groupby(new["qid"]).transform("mean")[~new.duplicated(["qid", "group"])]
        return seen.groupby(new["group"]).sum() / claims.groupby(new["group"]).sum()

    plain, guarded = DELTR(gamma=0).fit(table), DELTR().fit(table)
    assert of_due(plain.predict(new)).min() < 0.2 and len(plain.report_.verdict.fallen) > 30
    assert of_due(guarded.predict(new)).min() > 0.6 and not guarded.report_.verdict.fallen
    new = table
    assert plain.report_.verdict.before.ratios == pytest.approx(of_due(table["score"]).to_dict())


def test_a_model_that_earns_a_tenth_more_of_few_clicks_is_not_called_worse():
    seen, truths = 1 / np.arange(1, 11), []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        quality, hype, luck = rng.normal(size=(3, 3000))
        table = pd.DataFrame({"qid": np.arange(3000) // 10, "docno": np.arange(3000)})
        table = table.assign(label=1.0 * (quality > 0.5), score=quality + 1.2 * hype)
        table["signal"] = quality + 0.8 * luck
        log = simulate_clicks(table, searches=900, shuffle=seed % 3 / 4, random_state=seed)
        clicks = click_table(log).table
        fitted = DELTR(features=["signal"]).fit(clicks)
        rows = log["docno"].astype(int)
        ranks = table.groupby("qid")["signal"].rank(ascending=False).astype(int)[rows]
        chance = (0.05 + 0.95 * table["label"])[rows].to_numpy()
        truths.append(chance @ seen[ranks - 1] / (chance @ seen[log["position"] - 1]) - 1)
        assert fitted.report_.verdict.change.measure == "clicks"
        assert "worse" not in str(fitted.report_)
    assert np.mean(truths) == pytest.approx(0.1, abs=0.03)
    older = clicks.drop(columns=["logged_clicks", "logged_looks"]).assign(
        signal=luck[: len(clicks)]
    )
    report = DELTR().fit(Provenance(shown_only=True).attach(older)).report_
    assert "worse" not in str(report) and "`evenrank clicks` again" in str(report)
