from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

from reranker.training.datasets.groups import Groups
from reranker.training.datasets.judgments import Judgments
from reranker.training.loss import score_loss, weight_loss


def random_lists(rng, groups):
    """Lists of many lengths; the short ones lack a side, and a third of the rows are unknown."""
    offsets = np.cumsum([0, 1, 2, 3, 17, 40, 400, 5])
    labels = rng.integers(0, 5, offsets[-1]).astype(float)
    sides = rng.integers(-1, 2, (groups, offsets[-1])).astype(np.int8)
    folds = rng.integers(0, 3, offsets[-1]).astype(np.int32)
    plain = Judgments.without_groups(offsets, labels)
    return replace(plain, targets=np.exp(labels - 4), sides=sides, folds=folds)


def papers_loss(scores, lists, gamma):
    total = 0
    for rows in np.split(np.arange(len(scores)), lists.offsets[1:-1]):
        total -= softmax(lists.labels[rows]) @ log_softmax(scores[rows])
        exposure = softmax(scores[rows]) / np.log(2)
        for side in lists.sides[:, rows]:
            if (side > 0).any() and (side < 0).any():
                total += gamma * max(0, exposure[side < 0].mean() - exposure[side > 0].mean()) ** 2
    return total


def finite_differences(function, point, step=1e-5):
    steps = np.eye(len(point)) * step
    return [(function(point + each) - function(point - each)) / (2 * step) for each in steps]


@pytest.mark.parametrize("spread", [1, 1000])
def test_the_loss_is_the_papers(spread):
    rng = np.random.default_rng(0)
    lists = random_lists(rng, 3)
    scores = rng.normal(0, spread, len(lists.labels))
    assert score_loss(scores, lists, 50)[0] == pytest.approx(papers_loss(scores, lists, 50), 1e-11)


@pytest.mark.parametrize(("groups", "gamma"), [(0, 0), (1, 0), (1, 1e3), (4, 1e3)])
@pytest.mark.parametrize("features", [1, 4, 7])
def test_the_gradient_matches_finite_differences(groups, gamma, features):
    rng = np.random.default_rng(features)
    lists = random_lists(rng, groups)
    inputs = rng.normal(size=(features, len(lists.labels))).astype(np.float32)
    weights = rng.normal(size=features)
    expected = finite_differences(lambda w: papers_loss(w @ inputs, lists, gamma), weights)
    assert_allclose(weight_loss(inputs, weights, lists, gamma)[1], expected, rtol=1e-6, atol=1e-7)


def test_the_costs_of_gamma_auto_are_the_gap_over_all_queries_together():
    rng = np.random.default_rng(2)
    lists = random_lists(rng, 0)
    sex = rng.choice(np.array(["f", "m", "x", None]), len(lists.labels))
    groups = Groups.of({"sex": Counter(sex)}, [])
    codes = np.array([[groups.codes["sex", value] for value in sex]])
    lists = replace(lists, codes=codes).with_costs(groups.exposure_costs(np.array([3.0, 0, 0])))
    members, rest = sex == "f", np.isin(sex, ["m", "x"])

    def expected(scores):
        chances = np.concatenate([softmax(one) for one in np.split(scores, lists.offsets[1:-1])])
        gap = chances[rest].mean() - chances[members].mean()
        return papers_loss(scores, lists, 0) + 3 * gap / (1 / members.sum() + 1 / rest.sum())

    scores = rng.normal(size=len(sex))
    loss, slopes, _ = score_loss(scores, lists, 0)
    assert loss == pytest.approx(expected(scores), 1e-11)
    assert_allclose(slopes, finite_differences(expected, scores), atol=1e-6)


@pytest.mark.parametrize("held_out", [-1, 0])
def test_the_slopes_for_trees_match_finite_differences(held_out):
    rng = np.random.default_rng(1)
    lists = random_lists(rng, 3)
    scores = rng.normal(size=len(lists.labels))
    _, slopes, curvature = score_loss(scores, lists, 200, held_out)
    expected = finite_differences(lambda z: score_loss(z, lists, 200, held_out)[0], scores)
    assert_allclose(slopes, expected, atol=1e-6)
    assert not slopes[lists.folds == held_out].any()
    assert (curvature >= 0).all()


def test_a_querys_weight_counts_it_that_many_times():
    rng = np.random.default_rng(3)
    lists = random_lists(rng, 2)
    scores, by_query = rng.normal(size=len(lists.labels)), rng.random(len(lists.offsets) - 1)
    weighted = replace(lists, weights=np.repeat(by_query, np.diff(lists.offsets)))
    each = np.split(np.arange(len(scores)), lists.offsets[1:-1])
    expected = by_query @ [papers_loss(scores[rows], lists.take(rows), 90) for rows in each]
    loss, slopes, _ = score_loss(scores, weighted, 90)
    assert loss == pytest.approx(expected, 1e-11)
    differences = finite_differences(lambda z: score_loss(z, weighted, 90)[0], scores)
    assert_allclose(slopes, differences, atol=1e-6)
