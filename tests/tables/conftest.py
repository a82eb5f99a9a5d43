import pytest

from indexer.formats import delimited, source
from reranker.tables import read_table


@pytest.fixture
def read(tmp_path):
    def read_text(content, name="table.csv", **options):
        (tmp_path / name).write_text(content)
        return read_table(tmp_path / name, **options)

    return read_text


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 256)
    monkeypatch.setattr(source, "BATCH_ROWS", 5)
