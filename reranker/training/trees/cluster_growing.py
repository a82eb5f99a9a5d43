"""Grow trees on a Dask cluster, with LightGBM's own support for it."""

import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import count
from operator import getitem
from typing import Any

import dask.array
import numpy as np
from lightgbm.dask import DaskLGBMRanker

from reranker.core.measures import Floats, Ints
from reranker.models.trees import Forest
from reranker.training.datasets.judgments import Judgments
from reranker.training.datasets.parts import ClusterParts
from reranker.training.trees.growing import Grown, Rows, read_trees
from reranker.training.trees.objectives import DeltrObjective, Objective

# LightGBM cannot stop early on Dask, so trees grow in batches and are judged in between.
TREES_AT_ONCE = 100
# LightGBM drops weights that are all 1, so the codes that travel as weights start above that.
_FIRST_CODE = 2


class ClusterGrower:
    def __init__(
        self, rows: ClusterParts[Rows], objective: Objective, parameters: dict[str, Any]
    ) -> None:
        self._rows, self._objective, self._parameters = rows, objective, parameters

    def grow(self, costs: Floats, held_out: Collection[int]) -> Iterator[Grown]:
        rows = self._rows.apply(_training_rows, held_out, costs)
        # A custom objective sees no groups, so each row's pattern of them travels as its weight.
        patterns, fixed = None, dict(self._parameters)
        if isinstance(self._objective, DeltrObjective):
            patterns = np.unique(np.concatenate(rows.collect(_patterns)), axis=0)
            fixed["objective"] = partial(_custom_objective, self._objective, patterns)
        grown: list[Grown] = []
        for batch in count():
            parameters = fixed | {"seed": fixed["seed"] + batch}
            so_far = Forest([tree for tree, _ in grown])
            arguments = _as_dask_arrays(rows.apply(_arguments, self._objective, so_far, patterns))
            ranker = DaskLGBMRanker(
                client=rows.client, n_estimators=TREES_AT_ONCE, tree_learner="data", **parameters
            )
            with warnings.catch_warnings(), redirect_stdout(sys.stderr):  # it prints its progress
                warnings.filterwarnings("ignore", "Parameter n_jobs")  # about its own default
                trees = read_trees(ranker.fit(**arguments).booster_)
            grown += trees
            yield from trees
            if len(trees) < TREES_AT_ONCE:
                return


def _training_rows(rows: Rows, held_out: Collection[int], costs: Floats) -> Rows:
    return replace(rows, judgments=rows.judgments.with_costs(costs)).within(held_out, invert=True)


def _row_patterns(rows: Rows) -> Floats:
    return np.column_stack([rows.judgments.costs, *rows.judgments.sides])


def _patterns(rows: Rows) -> Floats:
    return np.unique(_row_patterns(rows), axis=0)


def _arguments(
    rows: Rows, objective: Objective, so_far: Forest, patterns: Floats | None
) -> dict[str, Any]:
    labels, sizes = objective.labels_and_sizes(rows.judgments)
    arguments = {"X": rows.inputs, "y": labels, "group": sizes}
    arguments["init_score"] = so_far.scores(rows.inputs.T)
    if patterns is not None:
        both = np.concatenate([patterns, _row_patterns(rows)])
        codes = np.unique(both, axis=0, return_inverse=True)[1][len(patterns) :]
        arguments["sample_weight"] = codes + float(_FIRST_CODE)
    return arguments


def _as_dask_arrays(parts: ClusterParts[dict[str, Any]]) -> dict[str, Any]:
    forms = parts.collect(_forms)
    return {
        name: dask.array.concatenate(
            [
                dask.array.from_delayed(dask.delayed(getitem)(future, name), *form[name])
                for future, form in zip(parts.futures, forms, strict=True)
                if form["y"][0] != (0,)
            ]
        )
        for name in forms[0]
    }


def _forms(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}


def _custom_objective(
    objective: DeltrObjective,
    patterns: Floats,
    targets: Floats,
    scores: Floats,
    codes: Floats,
    list_sizes: Ints,
) -> tuple[Floats, Floats]:
    own = patterns[codes.astype(np.int64) - _FIRST_CODE].T
    offsets = np.concatenate([[0], list_sizes]).cumsum(dtype=np.int64)
    judgments = Judgments.without_groups(offsets, targets.astype(np.float64))
    sides = np.ascontiguousarray(own[1:], np.int8)
    return objective.derivatives(scores, replace(judgments, costs=own[0].copy(), sides=sides))
