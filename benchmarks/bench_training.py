"""Training and scoring, beside a matrix product, LightGBM and the paper's own package.

Two rows need `pip install --no-deps fairsearchdeltr`. The law students are read from
EVENRANK_DATA/deltr; without them, a generated list of the same size stands in.
"""

import os
import sys
import time
import tracemalloc
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pyarrow.csv

from benchmarks.harness import EVENRANK, Row, command, seconds
from benchmarks.paper import SETTINGS, splits
from reranker.training import DELTR, ImportedBooster, LambdaMART

LIST = 100


def generated(
    rng: np.random.Generator, rows: int, features: int, size: int = LIST
) -> tuple[pd.DataFrame, np.ndarray]:
    """Grades 0 to 4 from a noisy linear rule, whose first feature is lower for group 1."""
    matrix, protected = rng.normal(size=(rows, features)), rng.random(rows) < 0.3
    matrix[:, 0] -= 0.8 * protected
    weights = rng.normal(size=features) / np.sqrt(features)
    weights[0] = 0.5
    frame = pd.DataFrame(matrix, columns=[f"f{n}" for n in range(features)])
    return frame.assign(
        qid=(np.arange(rows) // size).astype(str),
        docno=np.arange(rows).astype(str),
        group=np.where(protected, "1", "0"),
        label=np.clip(np.round(matrix @ weights + rng.normal(1, 1, rows)), 0, 4),
    ), matrix


def run(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    yield from large_linear(rng, folder)
    yield from law_students(rng, folder)
    yield from trees(rng)
    yield from categories(rng)


def large_linear(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    frame, matrix = generated(rng, 1_000_000, 50)
    weights, size = rng.normal(size=50), "1,000,000 rows, 50 features"
    product = seconds(lambda: matrix @ weights, 15)
    fixed = DELTR(protected=["1"], gamma=1e4)
    ours = seconds(lambda: fixed.fit(frame))
    yield Row(f"DELTR at fixed γ, {size}", "Python", ours, "one X @ w", product, at_most=25)
    tracemalloc.start()
    fixed.fit(frame)
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    what = "Memory that this fit allocates"
    yield Row(what, "Python", peak, "the matrix", matrix.nbytes / 2**20, at_most=2, unit="MB")
    auto = seconds(lambda: DELTR(protected=["1"]).fit(frame), 1)
    yield Row(f"DELTR with γ auto, {size}", "Python", auto, "fixed γ", ours)

    frame.to_parquet(folder / "large.parquet")
    pyarrow.csv.write_csv(pyarrow.Table.from_pandas(frame.round(4)), folder / "large.csv")
    for kind, name in (("parquet", "Parquet"), ("csv", "CSV")):
        file = f"large.{kind}"
        read, _ = command(
            [sys.executable, "-c", f"import pandas; pandas.read_{kind}({file!r})"], folder
        )
        elapsed, peak = command([EVENRANK, "train", file, "--out", "model.json"], folder)
        what = f"train, defaults, {size}"
        yield Row(what, "command", elapsed, f"pandas reads the {name}", read, at_most=2.5)
        what = f"Peak memory of that run, from {name}"
        yield Row(what, "command", peak, "1 GB", 1e9 / 2**20, at_most=1, unit="MB")

    window = {name: frame[name].to_numpy()[:LIST] for name in fixed.model_.feature_names}
    groups, model = {"group": frame["group"][:LIST].tolist()}, fixed.model_
    ours = seconds(lambda: model.relevance(model.predict(window, groups)), 1000)
    peer = seconds(lambda: np.nan_to_num(np.column_stack(list(window.values()))) @ weights, 1000)
    yield Row(
        "Score and calibrate 100 hits, 50 features", "Python", ours, "numpy, score only", peer
    )


def law_students(rng: np.random.Generator, folder: Path) -> Iterator[Row]:
    data = Path(os.environ.get("EVENRANK_DATA", "../shared/data")) / "deltr"
    if data.is_dir():
        name, frame = "law students by gender", splits(data, SETTINGS["Law students, gender"])[0][0]
    else:
        name, frame = "one generated list of 1,743", generated(rng, 1743, 2, size=1743)[0]
    frame.to_csv(folder / "small.csv", index=False)
    start, _ = command(
        [sys.executable, "-c", "import pandas; pandas.read_csv('small.csv')"], folder
    )
    elapsed, peak = command([EVENRANK, "train", "small.csv", "--out", "model.json"], folder)
    yield Row(f"train, {name}", "command", elapsed, "pandas reads the CSV", start, peak_mb=peak)
    try:
        from fairsearchdeltr import Deltr
    except ImportError:
        print("Skipped the comparison with fairsearchdeltr: it is not installed.", file=sys.stderr)
        return
    theirs = frame[["qid", "docno", "group", "f0", "f1", "label"]].astype(float)
    theirs = theirs.sort_values("label", ascending=False)

    def iterations(count: int) -> float:
        start = time.perf_counter()
        with redirect_stdout(sys.stderr):  # it prints a dot for each run
            Deltr("group", 1e6, number_of_iterations=count).train(theirs)
        return time.perf_counter() - start

    # The difference leaves out the peer's set-up.
    one = (iterations(3) - iterations(1)) / 2
    for label, gamma, target in (("fixed γ", 1e6, 100), ("γ auto", "auto", None)):
        ours = seconds(lambda gamma=gamma: DELTR(protected=["1"], gamma=gamma).fit(frame), 15)
        what, peer = f"A whole fit, {label}, {name}", "one fairsearchdeltr iteration"
        yield Row(what, "Python", ours, peer, one, faster_by=target)


def trees(rng: np.random.Generator) -> Iterator[Row]:
    frame, matrix = generated(rng, 20_000, 12)
    estimator = LambdaMART()
    ours = seconds(lambda: estimator.fit(frame), 1)
    model = estimator.model_
    parameters = {"objective": "lambdarank", "num_leaves": 63, "verbosity": -1, "num_threads": 1}

    def plain() -> lightgbm.Booster:
        sizes, names = [LIST] * (len(frame) // LIST), list(model.feature_names)
        data = lightgbm.Dataset(matrix, frame["label"], group=sizes, feature_name=names)
        return lightgbm.train(parameters, data, len(model.trees))

    what = "LambdaMART with early stopping on 5 folds, 20,000 rows"
    yield Row(what, "Python", ours, "one plain LightGBM fit", seconds(plain, 1))
    booster = plain()
    same = ImportedBooster(booster=booster).fit(frame).model_
    window = {name: frame[name].to_numpy()[:LIST] for name in model.feature_names}
    ours = seconds(lambda: same.predict(window), 200)
    peer = seconds(lambda: booster.predict(matrix[:LIST], num_threads=1), 200)
    yield Row(f"Score 100 hits, {len(same.trees)} trees", "Python", ours, "LightGBM", peer)


def categories(rng: np.random.Generator) -> Iterator[Row]:
    frame, _ = generated(rng, 50_000, 12)
    numbers_only = seconds(lambda: DELTR().fit(frame), 3)
    cities = rng.integers(50, size=len(frame))
    frame["city"] = pd.Categorical(np.char.add("city ", cities.astype(str)))
    frame["label"] = (frame["label"] + rng.normal(size=50)[cities]).round().clip(0, 4)
    what = "DELTR with a category of 50 values, 50,000 rows"
    yield Row(what, "Python", seconds(lambda: DELTR().fit(frame), 3), "without it", numbers_only)

    inputs = frame.drop(columns=["qid", "docno", "group", "label"])
    data = lightgbm.Dataset(inputs, frame["label"], group=[LIST] * (len(frame) // LIST))
    parameters = {"objective": "lambdarank", "verbosity": -1, "num_threads": 1}
    booster = lightgbm.train(parameters, data, 200)
    imported = ImportedBooster(booster=booster)
    ours = seconds(lambda: imported.fit(frame), 1)
    peer = seconds(lambda: booster.predict(inputs, num_threads=1), 1)
    yield Row("Import 200 trees, 50,000 rows", "Python", ours, "LightGBM scores them", peer)
    window = imported.model_.features_of(frame[:LIST])
    coded = inputs[:LIST].assign(city=inputs["city"].cat.codes).to_numpy()
    ours = seconds(lambda: imported.model_.predict(window), 200)
    peer = seconds(lambda: booster.predict(coded, num_threads=1), 200)
    yield Row("Score 100 hits, 200 trees with categories", "Python", ours, "LightGBM", peer)
