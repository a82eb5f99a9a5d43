"""The demo's steps, in order: index, learn, serve, measure, report, clean up."""

import logging
import secrets
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from indexer import index_documents
from indexer.connection import explained
from indexer.errors import EvenrankError
from reranker.audit import Audit, compare
from reranker.config import ClusterSettings
from reranker.demo import display
from reranker.demo.corpus import Corpus, generate
from reranker.demo.learning import SEARCHES, compile_kernels, learn
from reranker.demo.marketplace import compare_scopes, generate_market
from reranker.demo.serving import Site, System
from reranker.engine.retrieval import Retriever
from reranker.launcher import temporary_engine

logger = logging.getLogger(__name__)

HELD_OUT = 40
MARKET_SEARCHES = 10_000
REPORT = "evenrank-demo-report.html"
BM25 = System("BM25")


def run(url: str | None = None, *, serve: bool = False) -> None:
    """Run on the cluster at `url`, or on a temporary one. Only the report stays behind."""
    rng = np.random.default_rng(0)
    corpus = generate(rng)
    compiling = threading.Thread(target=compile_kernels, daemon=True)
    compiling.start()
    with ExitStack() as stack:
        site = stack.enter_context(_site(url, corpus))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="evenrank-demo-")))
        retriever = Retriever.from_settings(site.settings(BM25))
        results = retriever.transform(corpus.topics)
        topics = corpus.topics.sample(HELD_OUT, random_state=rng).sort_index()
        held_out = results["qid"].isin(topics["qid"])

        if compiling.is_alive():
            logger.info("Preparing the kernels (slow only the first time)")
            compiling.join()
        logger.info("Training on the clicks of %s simulated searches", f"{SEARCHES:,}")
        listnet, deltr = learn(results[~held_out], corpus.truth, retriever.provenance, folder)
        fair = System("DELTR + exposure LP", deltr, "proportional")
        systems = [BM25, System("ListNet", listnet), System("DELTR", deltr), fair]

        logger.info("Searching through the proxy")
        served = {system.name: site.served(system, topics) for system in systems}
        truth = corpus.truth.loc[corpus.truth["qid"].isin(topics["qid"]), ["qid", "docno", "label"]]
        measured = {name: compare(ranked, truth) for name, ranked in served.items()}
        rerankers = {system.name: system.reranker() for system in systems}
        report = _save(compare(results[held_out], truth, rerankers, source="generated candidates"))

        example = _typical_query(measured[BM25.name])
        before_and_after = {"BM25": served[BM25.name], "evenrank": served[fair.name]}
        print(
            f"\n{display.introduction(corpus)}",
            display.pages(corpus, example, before_and_after),
            display.scoreboard(served, measured),
            f"Audit report: {report}",
            _marketplace(),
            sep="\n\n",
            flush=True,
        )
        if serve:
            with site.open_to_visitors(fair) as proxy, suppress(KeyboardInterrupt):
                invitation = display.invitation(proxy, site.index, corpus.text_of(example))
                print(f"\n{invitation}", flush=True)
                threading.Event().wait()


@contextmanager
def _site(url: str | None, corpus: Corpus) -> Iterator[Site]:
    with ExitStack() as stack:
        if url:  # under a name that cannot be one of the user's
            site = Site(url, f"evenrank-demo-{secrets.token_hex(4)}")
        else:
            site = Site(stack.enter_context(temporary_engine(quick=True)), "candidates")
        client = stack.enter_context(closing(ClusterSettings(url=site.cluster).connect()))
        logger.info("Indexing %s generated candidates", f"{len(corpus.documents):,}")
        index_documents(client, corpus.documents, index=site.index, group="gender", id_field="id")
        try:
            yield site
        finally:
            with explained(client, f"delete the demo's index {site.index}"):
                for index in client.indices.get_alias(name=site.index):
                    client.indices.delete(index=index)


def _marketplace() -> str:
    rng = np.random.default_rng(0)
    market = generate_market(rng)
    traffic = rng.integers(len(market.groups), size=MARKET_SEARCHES)
    return display.marketplace(market, traffic, compare_scopes(market, traffic, rng))


def _typical_query(audit: Audit) -> str:
    """The one with the median gap in exposure, rather than the most flattering."""
    qids = audit.by_query.sort_values("exposure_ratio", kind="stable")["qid"]
    return str(qids.iloc[len(qids) // 2])


def _save(audit: Audit) -> Path:
    path = Path(REPORT)
    try:
        audit.to_html(path)
    except (OSError, EvenrankError):  # the current folder may be read-only
        path = Path(tempfile.mkdtemp(prefix="evenrank-report-")) / REPORT
        audit.to_html(path)
    return path
