"""Generate a click log from judgments, under the position-based model."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from indexer.errors import EvenrankError
from reranker.core.policy import position_weights
from reranker.features import ENGINE_SCORE
from reranker.tables import AnyFrame, by_query, standardize

LOGGED_COLUMNS = ("logged_rank", "logged_clicks", "logged_looks")
_DRAWS_AT_ONCE = 1 << 20


def simulate_clicks(
    judged: AnyFrame,
    *,
    searches: int,
    shown: int = 10,
    attention: str | Sequence[float] | None = None,
    shuffle: float = 0.5,
    noise: float = 0.05,
    random_state: int | np.random.Generator | None = None,
) -> pd.DataFrame:
    """One row per shown result: `search_id`, `position`, `click`, and all but the judgment.

    Args:
        judged: a table with `qid`, `docno` and `label`. Searches order it by `score`, else by
            `engine_score`, else as it stands.
        searches: how many to generate. Each picks a query at random.
        shown: how many results each search shows.
        attention: how often each rank is seen. The default is 1/rank.
        shuffle: the noise on each search's scores, in standard deviations.
        noise: the chance of a click on a seen result of label 0. It rises to 1 at the top label.
        random_state: a seed, or a generator.
    """
    for name, count in {"searches": searches, "shown": shown}.items():
        if count < 1:
            raise EvenrankError(f"`{name}` must be at least 1, not {count}.")
    if not 0 <= shuffle < np.inf:
        raise EvenrankError(f"`shuffle` must be 0 or more, not {shuffle}.")
    if not 0 <= noise < 1:
        raise EvenrankError(f"`noise` must be at least 0 and below 1, not {noise}.")
    judged = standardize(judged, require=("qid", "docno", "label"), source="the judgments")
    labels = judged["label"].fillna(0).clip(lower=0).to_numpy(float)
    if not labels.any():
        raise EvenrankError("No judgment has a label above 0, so nothing would earn a click.")

    rng = np.random.default_rng(random_state)
    order, offsets = by_query(judged)
    shown = min(shown, int(np.diff(offsets).max()))
    seen = 1 / np.arange(1, shown + 1)
    if attention is not None:
        seen = position_weights(attention, shown, shown)
    scores = _logging_scores(judged)
    asked = np.bincount(rng.integers(len(offsets) - 1, size=searches), minlength=len(offsets) - 1)
    pages = [
        order[start:end][page]
        for start, end, times in zip(offsets[:-1], offsets[1:], asked, strict=True)
        for page in _pages(scores[order[start:end]], times, shown, shuffle, rng)
    ]

    rows = np.concatenate([page.ravel() for page in pages])
    ranks = np.concatenate([np.indices(page.shape)[1].ravel() for page in pages])
    search = rng.permutation(searches)[np.cumsum(ranks == 0) - 1]
    in_time = np.argsort(search, kind="stable")
    rows, ranks, search = rows[in_time], ranks[in_time], search[in_time]
    chance = seen[ranks] / seen[0] * (noise + (1 - noise) * labels[rows] / labels.max())

    replaced = ["label", "rank", *LOGGED_COLUMNS, "search_id", "position", "click"]
    log = judged.drop(columns=replaced, errors="ignore").iloc[rows].reset_index(drop=True)
    log.insert(0, "search_id", pd.Series(search).astype("str"))
    log.insert(1, "position", ranks + 1)
    log.insert(2, "click", (rng.random(len(rows)) < chance).astype(np.int8))
    return log


def _logging_scores(judged: pd.DataFrame) -> NDArray[np.float64]:
    for name, sign in (("score", 1), (ENGINE_SCORE, 1), ("rank", -1)):
        if name in judged and judged[name].notna().any():
            scores: NDArray[np.float64] = sign * judged[name].to_numpy(float)
            finite = scores[np.isfinite(scores)]
            return np.nan_to_num(scores, nan=finite.min(), neginf=finite.min(), posinf=finite.max())
    return -np.asarray(judged.groupby("qid").cumcount(), np.float64)


def _pages(
    scores: NDArray[np.float64], times: int, shown: int, shuffle: float, rng: np.random.Generator
) -> list[NDArray[np.intp]]:
    """The documents that one query's searches show, in blocks of shape (searches, ranks)."""
    spread = shuffle * (scores.std() or 1.0)
    block = max(1, _DRAWS_AT_ONCE // len(scores))
    pages = []
    for done in range(0, times, block):
        noisy = rng.normal(-scores, spread, (min(block, times - done), len(scores)))
        pages.append(np.argsort(noisy, axis=1, kind="stable")[:, :shown].copy())
    return pages
