import json
from types import SimpleNamespace

import pytest


@pytest.fixture
def index(client, engine_url, evenrank, new_index_name, tmp_path):
    """A fresh index name, with ways to load it by the command and to look at the result."""
    name = new_index_name()

    def load(content, *options, file=None, group="gender"):
        if not isinstance(content, str):
            content, file = "\n".join(map(json.dumps, content)), file or "people.jsonl"
        file = file or "people.csv"
        (tmp_path / file).write_text(content)
        common = ["--index", name, "--group", group, "--url", engine_url]
        return evenrank("index", file, *common, *options)

    def find(query=None):
        body = {"query": query or {"match_all": {}}, "size": 100}
        hits = client.search(index=name, body=body)["hits"]["hits"]
        return {hit["_id"]: hit["_source"] for hit in hits}

    def mapping():
        return next(iter(client.indices.get_mapping(index=name).values()))["mappings"]

    def concrete():
        return sorted(client.indices.get(index=f"{name}*"))

    return SimpleNamespace(name=name, load=load, find=find, mapping=mapping, concrete=concrete)
