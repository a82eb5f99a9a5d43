"""Reports as Chromium lays them out, on a phone and on paper."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from reranker import FairExposure, Reranker
from reranker.audit import audit_log, compare
from tests.audit.data import ARABIC, biased, engines_page, impressions, write_log
from tests.audit.test_report import Page

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

LONG = "Registered nurses and midwives with a licence from another country, "
NAMES = [LONG + "north", LONG + "south", f"{ARABIC} 40", *"ABCDEFGHI"]
MEASURE = """<script>onload = () => {
  const pages = [...document.querySelectorAll("iframe")].map(frame => frame.contentDocument);
  document.body.textContent = JSON.stringify(pages.map(page => ({
    width: page.documentElement.scrollWidth,
    height: page.documentElement.scrollHeight,
    cut: [...page.querySelectorAll(".scroll")].filter(e => e.scrollWidth > e.clientWidth).length,
  })));
}</script>"""


def make_reports(folder):
    fair = {"fair": Reranker(policy=FairExposure("demographic_parity"))}
    two = biased(queries=60).assign(hired=lambda table: table["score"] > 11)
    sellers = biased(queries=800, size=40)
    popular = np.random.default_rng(0).zipf(1.2, len(sellers)) % 5000
    sellers["group"] = np.where(sellers.index < 5000, sellers.index, popular)
    sellers["score"] -= sellers["group"] % 3 == 0
    sellers["group"] = "seller " + sellers["group"].astype(str)
    records = list(impressions(two, repeats=8, minutes=30))
    records[::3] = map(engines_page, records[::3])
    return {
        "two": compare(two, None, fair, outcome="hired", source="generated candidates"),
        "twelve": compare(biased(queries=40, size=60, groups=NAMES), None, fair),
        "sellers": compare(sellers),
        "log": audit_log(write_log(folder / "impressions-1.jsonl", records)),
    }


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    audits = make_reports(tmp_path_factory.mktemp("log"))
    assert len(audits["sellers"].groups()) == 5000
    return {name: audit.to_html() for name, audit in audits.items()}


def chromium(folder, page, *options):
    (folder / "page.html").write_text(page)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [CHROMIUM, *flags.split(), f"--user-data-dir={folder}/profile", *options]
    done = subprocess.run([*command, (folder / "page.html").as_uri()], capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def test_reports_fit_a_phone_and_a_desk_and_are_of_ordinary_length(reports, tmp_path):
    frames = [(width, page) for width in (375, 1000) for page in reports.values()]
    host = "".join(
        f'<iframe width="{width}" srcdoc="{html.escape(page)}"></iframe>' for width, page in frames
    )
    dom = chromium(tmp_path, f'<meta charset="utf-8">{MEASURE}{host}', "--dump-dom")
    sizes = json.loads(re.search(r"<body>(.*)</body>", dom)[1])
    for (width, _), size in zip(frames, sizes, strict=True):
        assert (size["width"] <= width, size["cut"]) == (True, 0), (width, sizes)
        assert 1000 < size["height"] < (12_000 if width == 375 else 8000)


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext is not installed")
@pytest.mark.parametrize("paper", ["A4", "letter"])
def test_every_word_and_figure_reaches_the_paper(reports, tmp_path, paper):
    bodies = [re.search(r"<main>.*</main>", page, re.DOTALL)[0] for page in reports.values()]
    head = reports["two"].partition("</head>")[0]
    page = f"{head}<style>@page {{ size: {paper} }}</style>{''.join(bodies)}"
    chromium(tmp_path, page, f"--print-to-pdf={tmp_path}/page.pdf", "--no-pdf-header-footer")
    text = subprocess.check_output(["pdftotext", "-raw", tmp_path / "page.pdf", "-"], text=True)
    printed = "".join(text.split()).replace("\ufb01", "fi").replace("\ufb02", "fl")
    without_tooltips = re.sub(r"<title>.*?</title>", "", "".join(bodies))
    words = re.findall(r"[A-Za-z]{4,}|\d+\.\d+", Page(without_tooltips.replace("<", " <")).text)
    lost = {word for word in set(words) if printed.count(word) < words.count(word)}
    assert not lost
