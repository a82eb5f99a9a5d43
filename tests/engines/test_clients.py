"""The makers' clients parse strictly. Each has to read the very pages that a plain caller gets."""

import re
import subprocess
from pathlib import Path

import elasticsearch
import pytest

from reranker.impressions import read_impressions
from reranker.launcher.native import QUICK_START
from tests.engines.servers.maven import class_path, with_java
from tests.proxy.shapes import BY_CITY, Q
from tests.proxy.support import proxy_for, send

PROGRAMS = Path(__file__).with_name("java")
PARITY = {"group": "gender", "constraint": "demographic_parity"}
NEVER = 10**12  # seconds: so that the draw does not move on between two searches


def test_each_java_client_reads_fair_pages_facets_batches_and_cursors(
    engine, engine_url, jobs, tmp_path
):
    if engine.is_opensearch and "opensearch-knn" not in engine.parts:
        pytest.skip("this needs Maven, so `make test-engines` runs it")
    program, clients = "ElasticClients.java", ("java", "spring")
    if engine.is_opensearch:
        program, clients = "OpenSearchClients.java", ("high-level", "java")
    java = [with_java() / "lib/jvm/bin/java", *QUICK_START, "-cp", class_path(PROGRAMS / "pom.xml")]
    settings = {jobs: PARITY}
    log, server = {"path": str(tmp_path)}, {"slice_seconds": NEVER}
    with proxy_for(engine_url, settings, log=log, server=server) as url:
        done = subprocess.run(
            [*java, PROGRAMS / program, url, jobs], capture_output=True, text=True, timeout=300
        )
    assert done.returncode == 0, done.stderr
    found = dict(re.findall(r"found (.*): \[(.*)\]", done.stdout))

    served = list(read_impressions(tmp_path))
    assert {record.evenrank.status for record in served} == {"fair"}
    direct = send(engine_url, f"/{jobs}/_search", {"query": Q, "aggs": BY_CITY})
    cities = {b["key"]: b["doc_count"] for b in direct.json["aggregations"]["cities"]["buckets"]}
    # Each client searches four times: a page, a batch, a sorted page, and the page after that.
    for at, name in enumerate(clients):
        page, batch, first, second = (r.query_response_hit_ids for r in served[4 * at : 4 * at + 4])
        assert found[f"{name} page"].split(", ") == page != direct.ids
        assert found[f"{name} batch"].split(", ") == batch
        assert found[f"{name} cursor"].split(", ") == second
        assert (len({*first, *second}), served[4 * at + 3].evenrank.offset) == (20, 10)
        assert found[f"{name} north"] == str(cities["north"])


def test_elastics_python_client_finds_the_headers_that_it_insists_on(engine, engine_url, jobs):
    if engine.is_opensearch or engine.version < (9,):
        pytest.skip("this client talks only to Elasticsearch 9")
    body = {"query": Q, "ext": {"evenrank": {"draw": 1}}}
    media_type = (
        elasticsearch.Elasticsearch(engine_url).count(index=jobs).meta.headers["Content-Type"]
    )
    with proxy_for(engine_url, {jobs: PARITY}) as url:

        def new_client():  # each checks the product's header in its first answer
            return elasticsearch.Elasticsearch(url, http_compress=True)

        found = new_client().search(index=jobs, **body)
        assert found["hits"]["hits"] == send(url, f"/{jobs}/_search", body).hits
        for answer in (found, new_client().search(index=jobs, q="python")):
            assert answer.meta.headers["Content-Type"] == media_type
            assert answer["ext"]["evenrank"]["status"] == "fair"
        batch = new_client().msearch(index=jobs, searches=[{}, body])
        assert batch["responses"][0]["hits"] == found["hits"]
        assert new_client().count(index=jobs)["count"] == 240
