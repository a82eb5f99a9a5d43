import pytest

from reranker.tables import read_table, reading, spreadsheet


@pytest.fixture
def read(tmp_path):
    def read_text(content, name="table.csv", **options):
        (tmp_path / name).write_text(content)
        return read_table(tmp_path / name, **options)

    return read_text


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(spreadsheet, "BLOCK_BYTES", 128)
    monkeypatch.setattr(spreadsheet, "BATCH_ROWS", 5)
    monkeypatch.setattr(reading, "BATCH_ROWS", 5)
