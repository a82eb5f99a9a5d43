"""Repeat the DELTR paper's comparison: `python -m benchmarks.paper FOLDER`.

FOLDER is laid out like `data/` in the authors' repository, MilkaLichtblau/DELTR-Experiments.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import kendalltau

from reranker import FairExposure, FairStar, Reranker
from reranker.training import DELTR, fair_labels

PROTECTED = ["1"]
SHIFTS = {"p* - 0.1": -0.1, "p*": 0.0, "p* + 0.1": 0.1}
PUBLISHED_METHODS = ("Colorblind ListNet", "ListNet", "DELTR, small γ", "DELTR, large γ")


@dataclass(frozen=True)
class Setting:
    """Published figures come from the authors' result files, in PUBLISHED_METHODS' order."""

    folders: str
    small_gamma: float
    large_gamma: float
    exposures: list[tuple[float, float]]  # protected, others
    taus: list[float | None]


SETTINGS = {
    "Law students, gender": Setting(
        "LawStudents/gender",
        2e5,
        1e6,
        [(0.139, 0.140), (0.131, 0.146), (0.136, 0.143), (0.139, 0.140)],
        [None, 0.224, None, 0.228],
    ),
    "Law students, race": Setting(
        "LawStudents/race_black",
        1e5,
        5e5,
        [(0.124, 0.143), (0.121, 0.143), (0.128, 0.143), (0.141, 0.142)],
        [None, 0.194, None, 0.141],
    ),
    "Engineering students, gender": Setting(
        "EngineeringStudents/NoSemiPrivate/gender/fold_*",
        3e3,
        5e4,
        [(0.190, 0.209), (0.181, 0.212), (0.185, 0.210), (0.201, 0.206)],
        [None, 0.384, None, 0.370],
    ),
    "Engineering students, school": Setting(
        "EngineeringStudents/NoSemiPrivate/highschool/fold_*",
        3e3,
        5e4,
        [(0.200, 0.208), (0.215, 0.200), (0.215, 0.200), (0.215, 0.200)],
        [None, 0.390, None, 0.391],
    ),
    "W3C experts": Setting(
        "TREC/fold_*",
        2e4,
        5e5,
        [(0.236, 0.252), (0.195, 0.257), (0.201, 0.256), (0.211, 0.255)],
        [None] * 4,
    ),
}


def read_lists(path: Path) -> pd.DataFrame:
    """The files have no header: query, protected (1 or 0), features, label. Rows are best first."""
    frame = pd.read_csv(path, header=None)
    frame.columns = ["qid", "group", *(f"f{n}" for n in range(frame.shape[1] - 3)), "label"]
    frame["group"] = frame["group"].astype(int).astype(str)
    return frame.assign(docno=frame.index.map("{:06}".format))


def splits(folder: Path, setting: Setting) -> list[tuple[pd.DataFrame, pd.DataFrame]]:
    paths = sorted(folder.glob(f"{setting.folders}/*_train.*"))
    if not paths:
        raise SystemExit(f"{folder} has no {setting.folders}/*_train.* files.")
    return [
        (read_lists(path), read_lists(path.with_name(path.name.replace("_train.", "_test."))))
        for path in paths
    ]


def rerankers(
    train: pd.DataFrame, setting: Setting, baselines: bool
) -> Iterator[tuple[str, Reranker]]:
    def fit(frame: pd.DataFrame = train, **options: object) -> Reranker:
        return Reranker(DELTR(protected=PROTECTED, **options).fit(frame).model_)

    listnet = fit(gamma=0)
    yield "Colorblind ListNet", fit(gamma=0, colorblind=True)
    yield "ListNet", listnet
    yield "DELTR, small γ", fit(gamma=setting.small_gamma)
    yield "DELTR, large γ", fit(gamma=setting.large_gamma)
    yield "DELTR, γ auto", fit(depth=None)  # the paper measures whole lists
    if not baselines:
        return
    share = train["group"].isin(PROTECTED).mean()
    policies = {
        name: FairStar(PROTECTED, share + shift, depth=None)
        for name, shift in SHIFTS.items()
        if 0 < share + shift < 1
    }
    for name, policy in policies.items():
        yield f"FA\\*IR before, {name}", fit(fair_labels(train, policy), gamma=0)
    for name, policy in policies.items():
        yield f"FA\\*IR after, {name}", Reranker(listnet.model, policy)
    parity = FairExposure("demographic_parity", depth=None, protected=PROTECTED)
    yield "ListNet, then the exposure LP", Reranker(listnet.model, parity)


def by_query(reranker: Reranker, test: pd.DataFrame) -> Iterator[tuple[float, float, float]]:
    """Each list's expected exposure of the protected and of the others, and Kendall's tau."""
    for rows, plan in reranker.plans(test):
        attention = 1 / np.log(np.arange(2, len(rows) + 2))
        figures = []
        for ranking in plan.rankings:
            protected = test["group"].isin(PROTECTED).to_numpy()[rows[ranking]]
            sides = [
                attention[side].mean() if side.any() else np.nan for side in (protected, ~protected)
            ]
            # As the authors do: between the lists of ids, as ranked and as the file has them.
            figures.append([*sides, kendalltau(rows[ranking], np.sort(rows)).statistic])
        yield tuple(plan.weights @ np.array(figures))


def compare(folder: Path, setting: Setting, baselines: bool = True) -> dict[str, np.ndarray]:
    """For each method, `by_query` averaged over test queries and folds."""
    figures = defaultdict(list)
    for train, test in splits(folder, setting):
        for method, reranker in rerankers(train, setting, baselines):
            figures[method].extend(by_query(reranker, test))
    return {method: np.nanmean(rows, axis=0) for method, rows in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, setting in SETTINGS.items():
        gammas = f"Small γ = {setting.small_gamma:,.0f}; large γ = {setting.large_gamma:,.0f}."
        print(f"### {name}\n\n{gammas}\n")
        print("| Method | Exposure | Published | Ratio | Tau | Published |")
        print("|---|---|---|---|---|---|")
        exposures = dict(zip(PUBLISHED_METHODS, setting.exposures, strict=True))
        taus = dict(zip(PUBLISHED_METHODS, setting.taus, strict=True))
        for method, (protected, others, tau) in compare(folder, setting).items():
            cells = [
                method.replace("p*", "p\\*"),
                f"{protected:.3f} / {others:.3f}",
                "{:.3f} / {:.3f}".format(*exposures[method]) if method in exposures else "",
                f"{protected / others:.2f}",
                f"{tau:.3f}",
                f"{taus[method]:.3f}" if taus.get(method) else "",
            ]
            print(f"| {' | '.join(cells)} |")
        print()


if __name__ == "__main__":
    main()
