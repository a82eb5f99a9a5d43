"""`clicks` on generated logs: its rate, and how time and memory grow with the log."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from benchmarks.harness import EVENRANK, Row, command, seconds
from reranker.clicks import click_table, simulate_clicks
from reranker.impressions import Impression, Served, Window
from reranker.tables import write_table

QUERIES, WINDOW, SHOWN, FEATURES = 500, 100, 10, 8
MAX_MB = 500
LOG_FORMAT = 2  # which 0.2.0 reads too
RELEASE = os.environ.get("EVENRANK_RELEASE")  # a checkout of 0.2.0, to compare with


def judged_table(rng: np.random.Generator) -> pd.DataFrame:
    rows = QUERIES * WINDOW
    features = {f"f{i}": rng.gamma(2, 3, rows).round(6) for i in range(FEATURES)}
    return pd.DataFrame(
        {
            "qid": np.repeat([f"query {i}" for i in range(QUERIES)], WINDOW),
            "docno": np.tile([f"doc-{i}" for i in range(WINDOW)], QUERIES),
            "group": rng.choice(["a", "b"], rows),
            "label": rng.poisson(features["f0"] / 10).clip(max=2),
            "engine_score": (features["f0"] + features["f1"]).round(6),
            **features,
        }
    )


def write_served(judged: pd.DataFrame, log: pd.DataFrame, folder: Path, windows: bool) -> None:
    """The log as the proxy would write it, or as plain UBI; its events in another file."""
    by_query = {
        qid: Window(
            rows["docno"].tolist(),
            {"group": rows["group"].tolist()},
            rows["engine_score"].tolist(),
            rows["engine_score"].tolist(),
            [0.5] * SHOWN + [0.0] * (WINDOW - SHOWN),
            {f"f{i}": rows[f"f{i}"].tolist() for i in range(FEATURES)},
        )
        for qid, rows in judged.groupby("qid")
    }
    folder.mkdir()
    when = "2025-03-01T12:00:00.000Z"
    first, pages = log[::SHOWN], log["docno"].to_numpy().reshape(-1, SHOWN).tolist()
    with (folder / "impressions-1.jsonl").open("wb") as file:
        for search, qid, hits in zip(first["search_id"], first["qid"], pages, strict=True):
            record = {"user_query": qid, "query_id": search, "query_response_hit_ids": hits}
            if windows:
                top = [int(hit.removeprefix("doc-")) for hit in hits]
                served = Served(LOG_FORMAT, "shop", "fair", 0, window=by_query[qid])
                served.ranking = top + list(set(range(WINDOW)).difference(top))
                record = Impression(qid, search, when, hits, served)
            file.write(msgspec.json.encode(record) + b"\n")
    clicked = log[log["click"] > 0][::-1]
    with (folder / "events.jsonl").open("w") as file:
        for search, docno in zip(clicked["search_id"], clicked["docno"], strict=True):
            event = {"action_name": "click", "query_id": search, "timestamp": when}
            print(
                json.dumps(event | {"event_attributes": {"object": {"object_id": docno}}}),
                file=file,
            )


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    judged = judged_table(rng)
    log = simulate_clicks(judged, searches=200_000, random_state=rng)
    writers = {
        "flat CSV": (2_000_000, "log.csv", write_table),
        "flat Parquet": (2_000_000, "log.parquet", write_table),
        "UBI queries and events": (2_000_000, "ubi", lambda *to: write_served(judged, *to, False)),
        "the proxy's log": (1_000_000, "served", lambda *to: write_served(judged, *to, True)),
    }
    for kind, (shown, name, write) in writers.items():
        what, measured = f"`clicks`, {kind}, {shown:,} shown", []
        for rows in (shown // 10, shown):
            path = folder / str(rows) / name
            path.parent.mkdir()
            write(log[:rows], path)
            arguments = ["clicks", path, "--out", folder / "table.parquet"]
            measured.append(command([EVENRANK, *arguments], folder))
            if RELEASE and rows == shown:
                before, _ = command(
                    [sys.executable, "-m", "reranker.cli", *arguments], Path(RELEASE)
                )
                yield Row(what, "command", measured[-1][0], "the release", before, faster_by=2)
            shutil.rmtree(path.parent)
        (short, _), (long, long_mb) = measured
        yield Row(what, "command", long, "a tenth of the log", short, at_most=11, peak_mb=long_mb)
        yield Row(f"{what}, memory", "command", long_mb, "the limit", MAX_MB, 1, unit="MB")

    for rows in (10_000, 1_000_000):
        part = log[:rows]
        ours = seconds(lambda part=part: click_table(part), 3)
        rates = seconds(lambda part=part: part.groupby(["qid", "docno"])["click"].mean(), 3)
        yield Row(
            f"`click_table`, {rows:,} shown", "Python", ours, "pandas, raw click rates", rates
        )

    what = "`simulate`, 1,000,000 shown"
    ours = seconds(lambda: simulate_clicks(judged, searches=100_000, random_state=rng), 1)
    noise = seconds(lambda: rng.normal(size=(100_000, WINDOW)).argsort(axis=1), 1)
    yield Row(what, "Python", ours, "numpy, drawing and sorting the noise", noise)
    write_table(judged, folder / "judged.parquet")
    arguments = ["judged.parquet", "--out", "log.parquet", "--searches", 100_000]
    elapsed, peak = command([EVENRANK, "simulate", *arguments], folder)
    yield Row(what, "command", elapsed, "the Python call", ours, peak_mb=peak)
