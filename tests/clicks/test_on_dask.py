import sys

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from indexer.errors import EvenrankError
from reranker.clicks import click_table, simulate_clicks
from tests.clicks.logs import as_ubi, judged, write


@pytest.fixture(scope="module")
def scheduler():
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
    ) as cluster:
        yield cluster.scheduler_address


def test_two_workers_give_the_single_machine_result(scheduler, tmp_path):
    log = simulate_clicks(judged(10), searches=900, random_state=0)
    queries, events = as_ubi(log[:3000])
    for part in range(3):
        log[3000 + 2000 * part :][:2000].to_parquet(tmp_path / f"flat-{part}.parquet")
        pd.DataFrame(events[part::3]).to_parquet(tmp_path / f"events-{part}.parquet")
        write(tmp_path / f"queries-{part}.jsonl", queries[part::3])
    here, there = click_table(tmp_path), click_table(tmp_path, scheduler=scheduler)
    assert_frame_equal(there.table, here.table, rtol=1e-9)
    assert there.summary() == here.summary()
    assert (there.shown, there.clicks) == (len(log), log["click"].sum())


def test_a_workers_complaint_reaches_the_user(scheduler, tmp_path):
    (tmp_path / "log.csv").write_text("qid,docno,position,click\nq,a,0,1\n")
    with pytest.raises(EvenrankError, match="--position-base 0"):
        click_table(tmp_path, scheduler=scheduler)


def test_a_missing_extra_gives_the_line_that_installs_it(evenrank, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    (tmp_path / "log.csv").touch()
    done = evenrank("clicks", "log.csv", "--out", "t.csv", "--scheduler", "tcp://127.0.0.1:1")
    assert "pip install '.[dask]'" in done.err
