"""Which values are one group, and how it is shown."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from indexer.basics.groups import Spellings, group_key, groups_in
from reranker.core.groups import JOINER, groups_of


@pytest.mark.parametrize(
    "spellings",
    [
        ["Female", " female", "FEMALE"],
        ["Tier1", "tier1", "TIER1"],
        ["EU-West-1", "eu-west-1"],
        ["Deals4U", "deals4u"],
        ["iPhone15", "IPHONE15"],
        ["eBay", "Ebay"],
        ["A2X9K3", "a2x9k3"],
        ["7Eleven", "7ELEVEN"],
        ["Insignia3™", "insignia3™"],
    ],
)
def test_words_keep_the_key_that_stored_books_have(spellings):
    stored = unicodedata.normalize("NFKC", spellings[0]).casefold()
    assert set(map(group_key, spellings)) == {stored}


@pytest.mark.parametrize(
    "ids", [["aB3", "Ab3", "ab3"], ["001A06Vm9r", "001A06Vm9R"], ["acct_1NvB", "acct_1nVb"]]
)
def test_ids_that_differ_in_case_are_kept_apart(ids):
    assert list(map(group_key, ids)) == ids


@settings(max_examples=200)
@given(st.lists(st.text("aAbB3-é™ ", min_size=1).filter(str.strip), min_size=1, max_size=3))
def test_an_intersection_has_one_key_however_it_is_reached(values):
    [group] = groups_of(values)
    assert group.key == group_key(JOINER.join(values)) == group_key(group.name)


def test_a_group_is_shown_as_first_written_and_merges_are_told():
    spellings = Spellings(limit=7)
    raw = ["Café ", "CAFE\u0301", ["x", "X", "café"], [], " ", np.nan, pd.NA, 1.0, "1.0", True]
    expected = ["Café", "Café", ("x", "Café"), None, None, None, None, "1", "1", "true"]
    assert [spellings[value] for value in raw] == expected
    assert "'X' counts as 'x'." in spellings.merges()
    assert spellings["Insignia™"] == "Insignia™"  # past the limit too
    assert groups_in(np.array(["Insignia™|b", "B"])) == {"insigniatm": "Insignia™", "b": "b"}
