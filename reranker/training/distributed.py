"""Train on a Dask cluster. Workers hold the rows and run the same code as one machine does."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from indexer.errors import EvenrankError
from reranker.core.scheduler import connected
from reranker.features import Provenance
from reranker.tables import feature_names, group_columns, standardize
from reranker.training.datasets.lists import judged_lists
from reranker.training.datasets.parts import ClusterParts
from reranker.training.datasets.prepare import REQUIRED, with_features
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
    """Fit `estimator` on a Parquet file or folder that every worker sees at the same path."""
    estimator.check_settings()
    with connected(scheduler) as client:
        import dask.dataframe

        with dask.config.set({"dataframe.convert-string": False}):
            try:
                stored = dask.dataframe.read_parquet(str(Path(table).absolute()), index=False)
            except (OSError, ValueError) as error:
                raise EvenrankError(
                    f"With --scheduler, {table} must be a Parquet file or a folder of them: {error}"
                ) from error
            frames = ClusterParts[pd.DataFrame](client, client.compute(stored.to_delayed())).apply(
                _training_columns, str(table), columns, groups, estimator.features
            )
            meta = _common_columns(frames.collect(_no_rows), table)
            # A query's rows may lie in several files, and the loss needs them together.
            whole = dask.dataframe.from_delayed(frames.futures, meta=meta, verify_meta=False)
            frames = ClusterParts(client, client.compute(whole.shuffle("qid").to_delayed()))
        features = feature_names(meta)
        lists = frames.apply(judged_lists, features, estimator.random_state)
        del frames, whole  # so that the workers can free them
        return estimator.fit_parts(lists, features, provenance)


def _training_columns(
    frame: pd.DataFrame,
    source: str,
    columns: Mapping[str, str] | None,
    groups: Sequence[str],
    wanted: Sequence[str] | None,
) -> pd.DataFrame:
    # Columns that a folder's names hold, as in day=2025-01-31, arrive as categories.
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("category"), object))
    frame = standardize(frame, columns=columns, require=REQUIRED, groups=groups, source=source)
    frame, features = with_features(frame, wanted)
    kept = [*REQUIRED, *group_columns(frame).values(), *features]
    return frame[kept].astype(dict.fromkeys(features, "float64")).reset_index(drop=True)


def _no_rows(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.iloc[:0].copy()


def _common_columns(heads: Sequence[pd.DataFrame], table: str | Path) -> pd.DataFrame:
    for head in heads:
        if different := set(head.columns) ^ set(heads[0].columns):
            raise EvenrankError(
                f"Only some parts of {table} have numbers in {', '.join(sorted(different))}. "
                "Give every part the same columns, or choose features with --feature."
            )
    return heads[0]
