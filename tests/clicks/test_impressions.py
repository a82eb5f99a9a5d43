import gzip
from collections import Counter

import pytest

from indexer.errors import EvenrankError
from reranker.impressions import TORN, read_impressions
from tests.clicks.logs import event, served, write


def test_folders_and_gzipped_files_are_read_in_order(tmp_path):
    write(tmp_path / "impressions-2.jsonl", [served("b", [0, 1])])
    plain = write(tmp_path / "other.jsonl", [served("a", [1, 0])])
    (tmp_path / "impressions-1.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    records = list(read_impressions(tmp_path))
    assert [(r.query_id, r.evenrank.ranking) for r in records] == [("a", [1, 0]), ("b", [0, 1])]


def test_a_log_cut_at_any_byte_keeps_its_earlier_records(tmp_path):
    path = write(tmp_path / "log.jsonl", [served("a", [0]), served("b", [0], text="café")])
    whole = path.read_bytes().replace(b"\\u00e9", "é".encode())
    for end in range(whole.index(b"\n") + 2, len(whole) - 1):
        path.write_bytes(whole[:end])
        skipped = Counter()
        assert [record.query_id for record in read_impressions([path], skipped)] == ["a"]
        assert skipped == {TORN: 1}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (served("a", [0], format=99), "format 99.*Upgrade"),
        ({"evenrank": {"format": 99, "offset": "new"}}, "format 99.*Upgrade"),
        (event("a", "d0"), "line 1 is not an impression record"),
    ],
)
def test_other_records_are_refused(tmp_path, record, message):
    with pytest.raises(EvenrankError, match=message):
        list(read_impressions(write(tmp_path / "log.jsonl", [record])))


def test_a_folder_without_a_log_is_refused(tmp_path):
    with pytest.raises(EvenrankError, match="holds no impressions"):
        list(read_impressions(tmp_path))
