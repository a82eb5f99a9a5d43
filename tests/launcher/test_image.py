"""The proxy as docker/compose.yaml runs it. `make test-docker` starts it and names it here."""

import os

import pytest

from indexer.connection import connect

PROXY = os.environ.get("EVENRANK_TEST_PROXY_URL")


def genders(response):
    return {hit["_source"]["gender"] for hit in response["hits"]["hits"]}


@pytest.mark.skipif(not PROXY, reason="runs under `make test-docker`")
def test_the_image_brings_women_onto_the_first_page(client):
    search = {"index": "evenrank-example", "q": "headline:data"}
    assert genders(client.search(**search)) == {"male"}
    response = connect(PROXY).search(**search)
    assert response["ext"]["evenrank"]["status"] == "fair"
    assert genders(response) == {"female", "male"}
