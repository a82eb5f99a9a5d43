"""Train on a Dask cluster. Workers hold the rows and run the same code as one machine does."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from indexer.errors import EvenrankError
from reranker.core.scheduler import connected
from reranker.features import Provenance
from reranker.models.model import feature_column
from reranker.tables import group_columns, standardize
from reranker.training.datasets.columns import Columns, choose_columns, sample
from reranker.training.datasets.lists import judged_lists
from reranker.training.datasets.parts import ClusterParts
from reranker.training.datasets.prepare import REQUIRED
from reranker.training.estimator import Estimator


def fit_on_cluster(
    estimator: Estimator,
    table: str | Path,
    scheduler: str,
    *,
    columns: Mapping[str, str] | None = None,
    groups: Sequence[str] = (),
    provenance: Provenance | None = None,
) -> Estimator:
    """Fit `estimator` on a Parquet file or folder that every worker sees at the same path.

    Args:
        estimator: a `DELTR`, `BoostedDELTR` or `LambdaMART`.
        table: the path. The table must hold its own labels and groups.
        scheduler: the address of a Dask scheduler.
        columns: as for `read_table`.
        groups: as for `read_table`.
        provenance: the features' definitions, which the model carries to the proxy.

    Returns:
        The estimator, fitted.
    """
    estimator.check_settings()
    provenance, named = provenance or Provenance(), estimator.named_features()
    with connected(scheduler) as client:
        import dask.dataframe

        with dask.config.set({"dataframe.convert-string": False}):
            try:
                stored = dask.dataframe.read_parquet(str(Path(table).absolute()), index=False)
            except (OSError, ValueError) as error:
                raise EvenrankError(
                    f"With --scheduler, {table} must be a Parquet file or a folder of them: {error}"
                ) from error
            frames = ClusterParts[pd.DataFrame](client, client.compute(stored.to_delayed()))
            frames = frames.apply(_standardized, str(table), columns, groups, named)
            chosen = choose_columns(_joined(frames.collect(sample), table), named, provenance)
            frames = frames.apply(_training_columns, chosen)
            meta = frames.collect(pd.DataFrame.head, 0)[0]
            # A query's rows may lie in several files, and the loss needs them together.
            whole = dask.dataframe.from_delayed(frames.futures, meta=meta, verify_meta=False)
            frames = ClusterParts(client, client.compute(whole.shuffle("qid").to_delayed()))
        lists = frames.apply(judged_lists, chosen, estimator.random_state)
        del frames, whole  # so that the workers can free them
        return estimator.fit_parts(lists, chosen, provenance)


def _standardized(
    frame: pd.DataFrame,
    source: str,
    columns: Mapping[str, str] | None,
    groups: Sequence[str],
    named: Sequence[str],
) -> pd.DataFrame:
    # Columns that a folder's names hold, as in day=2025-01-31, arrive as categories.
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("category"), object))
    return standardize(
        frame, columns=columns, require=REQUIRED, groups=groups, features=named, source=source
    )


def _joined(samples: Sequence[pd.DataFrame], table: str | Path) -> pd.DataFrame:
    numbers, texts = set(), set()
    for rows in samples:
        filled = rows.dropna(axis=1, how="all")
        numeric = set(filled.select_dtypes(["number", "bool"]))
        numbers |= numeric
        texts |= set(filled) - numeric
    mixed = numbers & texts
    if mixed:
        raise EvenrankError(
            f"Only some parts of {table} have numbers in {', '.join(sorted(map(str, mixed)))}. "
            "Give each column one type in every part."
        )
    return standardize(pd.concat(samples, ignore_index=True))


def _training_columns(frame: pd.DataFrame, chosen: Columns) -> pd.DataFrame:
    numbers = [*chosen.numeric, *chosen.logged, *filter(None, [chosen.old_order])]
    kept = {name: frame[name] for name in (*REQUIRED, *group_columns(frame).values())}
    kept |= {name: frame[feature_column(frame, name)].astype("float64") for name in numbers}
    kept |= {name: frame[name].astype(object) for name in chosen.categorical}
    return pd.DataFrame(kept).reset_index(drop=True)
