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
    table = biased(queries=60, groups=[*"ABCDEFGHIJK", MARKUP])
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
    assert sections >= {"comparisons", "selection", "exposure", "ranks", "stages"}
    assert sections & {"tradeoff", "timeline"}
    assert not re.search(r"\b(nan|inf|None)\b", html)
    assert "no claim of legal compliance" in page.text


def test_bars_are_as_long_as_their_ratios_and_blue_is_always_real():
    fair = {"fair": Reranker(policy=FairExposure())}
    html = compare(lists("AB").assign(score=[5, 4]), None, fair, attention=[1, 0.3]).to_html()
    bars = re.findall(r'<rect class="(real|other)" y="2" width="([\d.]+)%"', html)[:4]
    assert bars == [("real", "83.33"), ("other", "83.33"), ("real", "25.0"), ("other", "83.33")]


@pytest.mark.parametrize(
    ("rankings", "headline"),
    [
        (["AB"], "This data can neither show a gap nor rule one out."),
        (["A" * 10 + "B" * 5] * 30, "“B” results never reach the top 10."),
        (["AB" * 25, "BA" * 25] * 20, "Every group gets about the same exposure."),
    ],
)
def test_the_report_opens_with_the_finding_and_who_was_in_the_running(rankings, headline):
    pool = f" That is among the {len(rankings[0])} results of an average search."
    assert re.search("<h1>(.*)</h1>", compare(lists(*rankings)).to_html())[1] == headline + pool


def test_a_what_if_says_what_becomes_of_the_gap_and_of_the_page():
    stages = {
        "BM25": Reranker(),
        "LP": Reranker(policy=FairExposure("demographic_parity", depth=1)),
    }
    audit = compare(lists("AB").assign(score=[2, 1]), None, stages, k=1)
    assert audit.stages == ["BM25", "LP"]
    assert audit.findings["LP"].details[:2] == [
        "The lowest ratio of exposure would go from 0.00 to 1.00.",
        "On an average page, 0.5 of the results in the top 1 would be new.",
    ]


def test_the_report_of_a_log_gives_the_policy_that_ran_and_no_unused_option(audit, tmp_path):
    write_log(tmp_path / "log", impressions(biased(), attention=[1, 0.5, 0.25], depth=3))
    text = Page(audit("log", "--min-count", 7).page).text
    assert all(x in text for x in ("constraint: demographic_parity", "1.00, 0.50, 0.25"))
    assert re.search(r"Options\s*min_count: 7\s*Period", text)


def test_control_characters_do_not_reach_the_terminal():
    assert "\x1b" not in str(compare(lists("??").assign(group=["\x1b[2J", "B"])))
