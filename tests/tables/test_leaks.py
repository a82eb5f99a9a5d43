"""Columns that give the label away, among generated ones that only predict it."""

import numpy as np
import pandas as pd
import pytest

from reranker.tables.leaks import known_only_after_search, leaking_columns


def test_adding_to_a_cart_is_an_outcome_and_its_past_rate_is_not():
    assert all(map(known_only_after_search, ["add_to_cart", "added_to_cart", "addedToBasket"]))
    assert not known_only_after_search("add_to_cart_rate")


@pytest.mark.parametrize("top_grade", [1, 3, 100])
@pytest.mark.parametrize("style", ["median", "mean", "two of three", "words"])
def test_raters_are_found_and_strong_features_are_not(top_grade, style):
    rng = np.random.default_rng(0)
    merit = rng.normal(size=2000)
    opinions = merit[:, None] + rng.normal(0, 0.7, (2000, 3))
    raters = pd.DataFrame((top_grade * (0.5 + opinions / 4)).round().clip(0, top_grade))
    raters = raters.add_prefix("x")
    if style == "two of three":
        raters = raters.mask(np.arange(2000)[:, None] % 3 == np.arange(3))
    labels = (raters.median(axis=1) if style == "median" else raters.mean(axis=1)).to_numpy()
    if style == "words" and top_grade < 100:
        raters = raters.replace({0: "bad", 1: "fair", 2: "good", 3: "perfect"})
    features = {
        "title": merit + rng.normal(0, 0.5, 2000),
        "body": merit + rng.normal(0, 0.5, 2000),
        "stars": (merit + rng.normal(3, 1.5, 2000)).round().clip(1, 5),
    }
    assert set(leaking_columns(raters.assign(**features), labels)) >= set(raters)
    assert not leaking_columns(pd.DataFrame(features), labels)
