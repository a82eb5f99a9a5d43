import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
import pandas as pd
import pytest

from reranker.audit import compare
from reranker.demo import story
from reranker.demo.corpus import generate

ROW = re.compile(r"^ {4}(\S.*?) +(0\.\d{3})" + r" +(\d+)%" * 4 + r" +(\d\.\d\d)$", re.MULTILINE)
MARKET_ROW = re.compile(r"^ {4}(\S.*?) +(0\.\d{3}) +(\d+)% +(\d+)%$", re.MULTILINE)


def test_women_and_men_fit_equally_well_and_only_the_bias_differs():
    corpus = generate(np.random.default_rng(0))
    people = pd.DataFrame(corpus.documents)
    truth = corpus.truth.merge(people, left_on="docno", right_on="id")
    fit = truth.pivot_table("label", "qid", "gender")
    assert (fit["female"] == fit["male"]).all()
    biased = truth.groupby("gender")[["endorsements", "appeal"]].mean()
    assert (biased.loc["female"] < 0.7 * biased.loc["male"]).all()


def test_the_demo_removes_the_bias_serves_and_cleans_up(engine_url, client, tmp_path, monkeypatch):
    monkeypatch.setenv("EVENRANK_URL", engine_url)
    command = [sys.executable, "-m", "reranker.cli", "demo", "--serve"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
        try:
            output = ""
            while (line := demo.stdout.readline()) and not line.startswith("curl"):
                output += line
            _, _, url, _, header, _, body = shlex.split(line)
            with urlopen(Request(url, body.encode(), dict([header.split(": ")]))) as response:
                assert response.headers["X-Evenrank-Status"] in ("fair", "already_fair")
                assert len(json.load(response)["hits"]["hits"]) == 3
        finally:
            demo.terminate()
    assert demo.returncode == 128 + signal.SIGTERM
    assert not client.indices.get(index=url.split("/")[3] + "*")
    assert [path.name for path in tmp_path.iterdir()] == [story.REPORT]
    assert max(map(len, output.splitlines())) <= 80

    rows = {name: list(map(float, figures)) for name, *figures in ROW.findall(output)}
    table = pd.DataFrame(rows, index=["ndcg", "first", "top3", "top10", "page2", "ratio"]).T
    bm25, listnet, deltr, fair = table.itertuples()
    assert listnet.ratio < bm25.ratio < 0.6 < deltr.ratio
    assert fair.ratio > 0.95
    assert [fair.first, fair.top3, fair.top10, fair.page2] == pytest.approx([50] * 4, abs=10)
    assert min(listnet.ndcg, deltr.ndcg, fair.ndcg) > bm25.ndcg + 0.1

    market = {name: list(map(float, figures)) for name, *figures in MARKET_ROW.findall(output)}
    plain, each, traffic = pd.DataFrame(market, ["ndcg", "short", "exact"]).T.itertuples()
    assert plain.ndcg - traffic.ndcg < (plain.ndcg - each.ndcg) / 4
    assert traffic.short < plain.short / 4 and each.exact < traffic.exact == 100


@pytest.mark.skipif(not Path("/proc/self").is_dir(), reason="needs a folder closed even to root")
def test_the_report_goes_to_a_temporary_folder_when_this_one_is_read_only(tmp_path, monkeypatch):
    run = pd.DataFrame({"qid": "q", "docno": ["a", "b"], "group": ["f", "m"], "score": [2, 1]})
    monkeypatch.chdir("/proc")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    report = story._save(compare(run))
    assert report.is_relative_to(tmp_path) and "<html" in report.read_text()
