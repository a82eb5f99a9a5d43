import re
from html.parser import HTMLParser

import pytest

from reranker import FairExposure, Reranker
from reranker.audit import audit_log, compare
from tests.audit.data import biased, impressions, lists, write_log

MARKUP = '<script>alert("x")</script>" onload="y'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module", params=["table", "log"])
def html(request, tmp_path_factory):
    table = biased(queries=15, groups=[*"ABCDEFGHIJK", MARKUP])
    table["qid"] = MARKUP + table["qid"]
    if request.param == "log":
        path = tmp_path_factory.mktemp("logs") / "<b>.jsonl"
        return audit_log(write_log(path, impressions(table, shadow=True))).to_html()
    stages = {MARKUP: Reranker(policy=FairExposure("demographic_parity"))}
    return compare(table, None, stages, source=MARKUP).to_html()


def test_users_text_stays_text_and_nothing_is_fetched(html):
    page = Page(html)
    assert MARKUP in page.text
    assert not page.tags & {"script", "link", "img", "iframe", "object", "a", "image", "use"}
    assert not [name for name, _ in page.attributes if re.match("on|src|href|xlink", name)]
    assert not re.search(r"url\(|@import|https?:", html)


def test_every_chart_is_drawn_from_real_numbers(html):
    page = Page(html)
    sections = {value for name, value in page.attributes if name == "id"}
    assert sections >= {"exposure", "ranks", "groups", "stages", "queries"}
    assert sections & {"tradeoff", "timeline"}
    assert not re.search(r"\b(nan|inf|None)\b", html)
    assert "no claim of legal compliance" in page.text


def test_bars_are_as_long_as_their_ratios():
    html = compare(lists("AB"), attention=[1, 0.25]).to_html()
    assert re.findall(r'<rect class="after" y="2" width="([\d.]+)%"', html) == ["100.0", "25.0"]


@pytest.mark.parametrize(
    ("rankings", "headline"),
    [
        (["AB"], "“B” results get 37% less exposure than “A” results."),
        (["A" * 10 + "B"], "“B” results never reach the top 10."),
        (["AB"] * 30 + ["?" * 10 + "C"], "“B” results get 37% less exposure than “A” results."),
        (["AB", "BA"], "No gap shows, but this data cannot rule one out."),
        (["AB" * 10, "BA" * 10], "Every group gets about the same exposure."),
        (
            ["AB" * 10] * 2 + ["BA" * 10],
            "The largest gap in exposure is 7.1%, within the four-fifths line.",
        ),
    ],
)
def test_the_report_opens_with_the_finding(rankings, headline):
    assert re.search("<h1>(.*)</h1>", compare(lists(*rankings)).to_html())[1] == headline


def test_a_what_if_says_what_becomes_of_the_gap_and_what_that_costs():
    stages = {"BM25": Reranker(), "LP": Reranker(policy=FairExposure("demographic_parity"))}
    audit = compare(lists("AB").assign(score=[2, 1]), None, stages)
    assert audit.stages == ["BM25", "LP"]
    assert audit.finding.headline == "“B” results get 37% less exposure than “A” results."
    # Sorting scores 2 + 0.631, and taking turns 1.5 * 1.631.
    assert audit.findings["LP"].details[:2] == [
        "The gap in exposure would go from 37% to under 1%.",
        "Fairness would cost 7.0% of the score that sorting puts in the top 10.",
    ]


def test_control_characters_do_not_reach_the_terminal():
    assert "\x1b" not in str(compare(lists("??").assign(group=["\x1b[2J", "B"])))
