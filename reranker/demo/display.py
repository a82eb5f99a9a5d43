"""The demo's output, in 80 columns."""

import json
import shlex
from collections.abc import Mapping

import numpy as np
import pandas as pd

from reranker.audit import Audit
from reranker.core.distribution import Indices
from reranker.demo.corpus import BEST_FIT, Corpus
from reranker.demo.marketplace import Market, exact_matches_on_top, judge
from reranker.demo.serving import search_body

PAGE = 10
DEPTHS = {"rank 1": range(1), "top 3": range(3), "top 10": range(10), "page 2": range(10, 20)}
_COLUMN = 39


def introduction(corpus: Corpus) -> str:
    return (
        f"{len(corpus.documents):,} generated job candidates. "
        "Half are women, exactly as qualified as the men.\n"
        "The planted bias: women list fewer keywords, get fewer endorsements, and are\n"
        "clicked less often. The models learn from those clicks alone."
    )


def pages(corpus: Corpus, qid: str, served: Mapping[str, pd.DataFrame]) -> str:
    """One search's first page under each system, side by side."""
    people = {person["id"]: person for person in corpus.documents}
    fit = corpus.truth[corpus.truth["qid"] == qid].set_index("docno")["label"]
    columns = []
    for title, results in served.items():
        page = [people[docno] for docno in results["docno"][results["qid"] == qid][:PAGE]]
        women = sum(person["gender"] == "female" for person in page)
        rows = [
            f"{person['id']} {person['gender'][0].upper()} "
            f"{'*' * fit[person['id']]:<{BEST_FIT}} {person['headline']}"
            for person in page
        ]
        columns.append([f"{title} (women: {women} of {len(page)})", *rows])
    lines = [
        f"{rank or '':>2}  {''.join(cell.ljust(_COLUMN) for cell in cells)}".rstrip()
        for rank, cells in enumerate(zip(*columns, strict=True))
    ]
    return "\n".join([f'"{corpus.text_of(qid)}" (stars show the true fit)', "", *lines])


def scoreboard(served: Mapping[str, pd.DataFrame], audits: Mapping[str, Audit]) -> str:
    """The relevance of what each system served, and who was seen at each depth."""
    lines = [
        f"{next(iter(audits.values())).queries} held-out searches, "
        "sent through the proxy with opensearch-py",
        "",
        f"{'':<26}{'relevance':>9}   {' share of women ':-^33}{'exposure':>9}",
        f"{'':<26}{'nDCG@10':>9}{''.join(f'{depth:>9}' for depth in DEPTHS)}{'ratio':>9}",
    ]
    for name, results in served.items():
        overall, is_woman = audits[name].overall.iloc[0], results["group"] == "female"
        shares = [is_woman[results["rank"].isin(ranks)].mean() for ranks in DEPTHS.values()]
        lines.append(
            f"    {name:<22}{overall['ndcg']:>9.3f}{''.join(f'{share:>9.0%}' for share in shares)}"
            f"{overall['exposure_ratio']:>9.2f}"
        )
    legend = "The last row is the default, `proportional`: each group shares every rank."
    return "\n".join([*lines, "", legend])


def marketplace(market: Market, traffic: Indices, pages: Mapping[str, Indices]) -> str:
    """What fairness to every seller costs in each scope."""
    lines = [
        f"A second case: a generated marketplace with {len(np.unique(market.groups))} sellers, "
        f"and {len(traffic):,} searches",
        "ranked in Python. Each seller is due exposure in proportion to its relevance.",
        "",
        f"{'':<26}{'nDCG@10':>9}{'sellers short':>17}{'exact match first':>21}",
    ]
    for name, shown in pages.items():
        outcome, on_top = judge(market, traffic, shown), exact_matches_on_top(traffic, shown)
        lines.append(f"    {name:<22}{outcome.ndcg:>9.3f}{outcome.short:>17.0%}{on_top:>21.0%}")
    legend = [
        "Short is under three quarters of the due. No one page can hold every seller,",
        'so scope = "traffic" keeps a ledger, and pays debts where that costs least.',
    ]
    return "\n".join([*lines, "", *legend])


def invitation(proxy: str, index: str, text: str) -> str:
    body = shlex.quote(json.dumps({**search_body(text), "size": 3}, separators=(",", ":")))
    return (
        f"Serving at {proxy} until you press Ctrl-C. Try:\n\n"
        f"curl -i '{proxy}/{index}/_search?pretty' -H 'Content-Type: application/json' -d {body}"
    )
