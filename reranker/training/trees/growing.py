"""Grow trees with LightGBM on this machine, and read them into the model's own form."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
from numpy.typing import NDArray

from reranker.core.measures import Floats, Ints
from reranker.models import Tree
from reranker.training.datasets.judgments import Judgments
from reranker.training.datasets.lists import Lists
from reranker.training.datasets.parts import Parts
from reranker.training.datasets.prepare import Encoding
from reranker.training.trees.objectives import DeltrObjective, Objective

# Threads that wait for each other cost more than they give on a small table or a busy machine.
CELLS_PER_THREAD = 5_000_000

Grown = tuple[Tree, list[float]]  # a tree and the gain of each of its splits


@dataclass(frozen=True)
class Rows:
    """Inputs as LightGBM takes them, shape (rows, inputs), in an order of our own."""

    inputs: Floats
    judgments: Judgments
    keys: NDArray[np.uint64]  # each row's query

    @classmethod
    def of(cls, lists: Lists, encoding: Encoding) -> "Rows":
        judgments, keys = encoding.judgments(lists), lists.per_row(lists.keys)
        columns = [lists.input(one) for one in encoding.inputs]
        # Tied scores rank in row order, which in a table sorted by label would give labels away.
        order = np.lexsort((lists.document_keys(), keys))
        return cls(np.column_stack(columns), judgments, keys).take(order)

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        keys = np.concatenate([part.keys for part in parts])
        inputs = np.concatenate([part.inputs for part in parts])
        joined = cls(inputs, Judgments.join([part.judgments for part in parts]), keys)
        return joined.take(np.argsort(keys, kind="stable"))

    def take(self, rows: Ints) -> "Rows":
        return Rows(self.inputs[rows], self.judgments.take(rows), self.keys[rows])

    def within(self, folds: Collection[int], invert: bool = False) -> "Rows":
        return self.take(np.flatnonzero(np.isin(self.judgments.folds, list(folds), invert=invert)))


class LocalGrower:
    def __init__(self, rows: Parts[Rows], objective: Objective, parameters: dict[str, Any]) -> None:
        self._rows = Rows.join(rows.collect(lambda part: part))
        self._objective = objective
        threads = min(os.cpu_count() or 1, 1 + self._rows.inputs.size // CELLS_PER_THREAD)
        self._parameters = parameters | {"num_threads": threads}

    def grow(self, costs: Floats, held_out: Collection[int]) -> Iterator[Grown]:
        """Boost on the rows outside these folds, for as long as a split can be found."""
        rows = self._rows.within(held_out, invert=True) if held_out else self._rows
        objective, judgments = self._objective, rows.judgments.with_costs(costs)
        labels, sizes = objective.labels_and_sizes(judgments)
        data = lightgbm.Dataset(
            rows.inputs, labels, group=sizes, weight=judgments.weights, params=self._parameters
        )
        data.construct()
        del rows  # LightGBM keeps its own, binned copy
        if not any(data.feature_num_bin(column) for column in range(data.num_feature())):
            return
        booster = lightgbm.Booster(self._parameters, data)
        custom: Any = None
        if isinstance(objective, DeltrObjective):

            def custom(scores: Floats, _: object) -> tuple[Floats, Floats]:
                return objective.derivatives(scores, judgments)

        while not booster.update(fobj=custom):
            yield from read_trees(booster, booster.current_iteration() - 1)


def read_trees(booster: lightgbm.Booster, first: int = 0) -> list[Grown]:
    trees = booster.dump_model(start_iteration=first, num_iteration=-1)["tree_info"]
    return [read_tree(tree) for tree in trees if tree["num_leaves"] > 1]


def nodes_of(dumped: dict[str, Any]) -> list[dict[str, Any]]:
    """The splits and leaves of one tree from LightGBM's `dump_model`."""
    nodes = [dumped["tree_structure"]]
    for node in nodes:
        nodes.extend(node[side] for side in ("left_child", "right_child") if side in node)
    return nodes


def missing_goes_left(split: dict[str, Any]) -> bool:
    if split["missing_type"] == "None":  # training saw no missing value, so one is read as 0
        return bool(split["threshold"] >= 0)
    return bool(split["default_left"])


def read_tree(dumped: dict[str, Any]) -> Grown:
    count = dumped["num_leaves"] - 1

    def number(node: dict[str, Any]) -> int:
        return int(node.get("split_index", count + node.get("leaf_index", 0)))

    def missing(split: dict[str, Any]) -> int:
        return number(split["left_child" if missing_goes_left(split) else "right_child"])

    nodes = sorted(nodes_of(dumped), key=number)
    splits = nodes[:count]
    tree = Tree(
        inputs=tuple(split["split_feature"] for split in splits),
        thresholds=tuple(float(split["threshold"]) for split in splits),
        left=tuple(number(split["left_child"]) for split in splits),
        right=tuple(number(split["right_child"]) for split in splits),
        missing=tuple(map(missing, splits)),
        leaves=tuple(float(leaf["leaf_value"]) for leaf in nodes[count:]),
    )
    return tree, [split["split_gain"] for split in splits]
