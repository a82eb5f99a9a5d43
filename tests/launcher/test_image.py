"""The example of docker/compose.yaml. `make test-docker` starts its proxy and names it here."""

import os
import tempfile
import tomllib
from pathlib import Path

import pytest

from indexer.connection import connect
from tests.proxy.support import proxy_for

PROXY = os.environ.get("EVENRANK_TEST_PROXY_URL")
SETTINGS = Path(__file__).parents[2] / "docker/settings"


def genders(response):
    return {hit["_source"]["gender"] for hit in response["hits"]["hits"]}


def check_example(client, proxy, index):
    search = {"index": index, "q": "headline:data"}
    assert genders(client.search(**search)) == {"male"}
    response = connect(proxy).search(**search)
    assert response["ext"]["evenrank"]["status"] == "fair"
    assert genders(response) == {"female", "male"}


@pytest.mark.skipif(not PROXY, reason="runs under `make test-docker`")
def test_the_image_brings_women_onto_the_first_page(client):
    check_example(client, PROXY, "evenrank-example")


def test_so_do_its_settings_where_no_ledger_can_be_made_beside_them(
    evenrank, client, engine_url, new_index_name, tmp_path, monkeypatch
):
    index, example = new_index_name(), SETTINGS / "example.csv"
    options = f"--index {index} --group gender --id id --url {engine_url}"
    assert evenrank("index", example, *options.split()).code == 0
    [policy] = tomllib.loads((SETTINGS / "evenrank.toml").read_text())["indices"].values()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    unwritable = {"path": str(example / "ledger")}  # even for root, since it lies under a file
    with proxy_for(engine_url, {index: policy}, ledger=unwritable) as url:
        check_example(client, url, index)
        # One woman in eleven hits is too few for a share of each search, so this needs the books.
        small = connect(url).search(index=index, q="gender:male OR id:c20")["ext"]["evenrank"]
    assert small["status"] != "degraded"
    assert any(tmp_path.glob("evenrank-ledger-*/*"))
