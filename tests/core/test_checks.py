"""The checks that commands, training, audits and the proxy share."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from indexer.basics.groups import check_categories
from reranker import EvenrankError
from reranker.core.groups import check_protected
from reranker.core.order import check_order


def test_a_protected_group_is_found_in_any_spelling():
    values = ["Female & young", ("a", "b"), "c|d", None, "true", "1"]
    check_protected(["female", "YOUNG", "b", "d", "a & young", True, 1.0], values)
    with pytest.raises(EvenrankError, match=r"No row is in .* 'Femal'. Did you mean 'female'"):
        check_protected(["Femal"], ["male", "female"], "row")


@pytest.mark.parametrize(
    "values",
    [
        [0.04, 0.5, 1.0, None],
        ["0,04", "0,5", "1", "n/a"],
        [1e-5, 2e-5, 3e-5],
        pd.date_range("2024-01-01", periods=3, tz="UTC"),
        ["31.01.2024", "1/31/24", "2024-01-31T10:00:00Z"],
        ["31 Jan 2024", "January 31, 2024", "31-Jan-24"],
    ],
)
def test_measurements_are_not_groups(values):
    with pytest.raises(EvenrankError, match=r"Column 'x' holds .* such as .*derived"):
        check_categories(values, "Column 'x'")


@pytest.mark.parametrize(
    "values", [[1.0, 2.0, 3.0], [0.5, 1.5], ["18-25", "26-40", "41+"], ["4.5", "a", "b"], []]
)
def test_codes_and_bands_are_groups(values):
    assert check_categories(values, "Column 'x'") is None


cells = st.sampled_from([0.0, 1.0, 2.0, np.nan])


@given(st.lists(st.lists(st.tuples(cells, cells), max_size=4), max_size=3))
def test_an_order_is_refused_exactly_when_some_pair_conflicts(queries):
    scores, ranks = np.array([row for rows in queries for row in rows]).reshape(-1, 2).T
    offsets = np.cumsum([0, *map(len, queries)])
    if any(a[1] < b[1] and a[0] < b[0] for rows in queries for a, b in permutations(rows, 2)):
        with pytest.raises(EvenrankError, match="disagree"):
            check_order(scores, ranks, offsets, str)
    else:
        check_order(scores, ranks, offsets, str)
