"""What a real proxy serves under `init`'s settings passes the audit of its log."""

from pathlib import Path

import numpy as np
import pytest

from indexer import index_documents
from reranker.audit import audit_log
from reranker.config import load_settings
from reranker.proxy import running
from tests.proxy.support import send

WORDS = [f"word{number}" for number in range(30)]


@pytest.fixture
def served(client, engine_url, new_index_name, evenrank):
    """Index documents whose titles are longer by `handicaps`, so they score lower, and search."""

    def run(groups, handicaps, searches, setting=""):
        rng, index = np.random.default_rng(0), new_index_name()
        documents = [
            {"title": " ".join(rng.choice(WORDS, 10, replace=False)) + " filler" * length}
            | {"owner": str(group)}
            for group, length in zip(
                groups, handicaps + rng.integers(8, size=len(groups)), strict=True
            )
        ]
        index_documents(client, documents, index=index, group="owner")
        assert evenrank("init", "--index", index, "--group", "owner", "--url", engine_url).code == 0
        path = Path("evenrank.toml")
        text = path.read_text().replace("port = 9280", "port = 0\ndeadline = 20\n#")
        text = text.replace("# [log]\n# path", "[log]\npath")
        path.write_text(text.replace("window = 100", f"{setting}\nwindow = 100"))
        with running(load_settings(path)) as url:
            for number in range(searches):
                words = " ".join(rng.choice(WORDS, 2, replace=False))
                query = {"match": {"title": {"query": words, "operator": "and"}}}
                visitor = {"X-Evenrank-Key": str(number)}
                assert send(url, f"/{index}/_search", {"query": query}, headers=visitor).code == 200
        return audit_log("impressions")

    return run


def verdicts(audit):
    return [audit.verdicts[stage].verdict for stage in ("retrieval", "served")]


def test_a_job_board(served):
    groups = np.random.default_rng(1).choice(["men", "women", "other"], 700, p=[0.5, 0.35, 0.15])
    audit = served(groups, 3 * (groups != "men"), 250)
    assert verdicts(audit) == ["gap", "no_gap"], audit


@pytest.mark.parametrize("shares", ["window", "matches"])
def test_a_gap_at_retrieval_shows_until_shares_follow_the_matches(served, shares):
    groups = np.random.default_rng(1).choice(["men", "women"], 1800, p=[0.67, 0.33])
    audit = served(groups, 3 * (groups == "women"), 100, f'shares = "{shares}"')
    women = audit.funnels["owner"].loc["women"]
    assert (women["matches"], women["window"] < 0.25) == (pytest.approx(0.33, abs=0.03), True)
    if shares == "window":
        assert audit.finding.headline.startswith("Before any reranking, the engine is")
        assert women["exposure_per_match_ratio"] < 0.7
    else:
        assert verdicts(audit) == ["gap", "no_gap"], audit
        assert audit.finding.headline.endswith("against all who matched.")


def test_a_marketplace_is_judged_by_the_tolerance_that_it_ran_with(served):
    sellers = np.random.default_rng(1).integers(55, size=700)
    audit = served([f"seller {number}" for number in sellers], 5 * (sellers < 15), 300)
    assert audit.failures(stage="retrieval") and not audit.failures(), audit
    assert (audit.policy["tolerance"], audit.verdicts["served"].line) == (0.5, 0.4)
