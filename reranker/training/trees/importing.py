"""Turn a booster that LightGBM saved into a model that scores as it does."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import lightgbm
import numpy as np
import pandas as pd
from lightgbm.basic import LightGBMError

from indexer.errors import EvenrankError
from reranker.models import Calibration, CategoryInput, Model
from reranker.models.foreign import LIGHTGBM, USE_ITS_SCORES, kind_of_model
from reranker.models.inputs import category_finder, category_name
from reranker.models.model import read_model_file
from reranker.tables import feature_names
from reranker.training.trees.growing import missing_goes_left, nodes_of, read_tree

log = logging.getLogger(__name__)

Split = dict[str, Any]  # as `dump_model` gives it
# For each categorical column, the value of each code; None if the codes are the values.
CategoryValues = dict[int, list[str | None] | None]

TOLERANCE = 1e-6
_LINKS: dict[str, Literal["logistic", "exp"]] = {
    "binary": "logistic",
    "cross_entropy": "logistic",
    "poisson": "exp",
    "gamma": "exp",
    "tweedie": "exp",
}


class SavedBooster:
    """A booster, from a file of `save_model`, or a `Booster` or fitted `LGBMRanker` in memory."""

    def __init__(self, source: Any) -> None:
        in_memory = getattr(source, "booster_", source)
        is_booster = isinstance(in_memory, lightgbm.Booster)
        self._booster = in_memory if is_booster else _load(Path(source))
        self.names: list[str] = self._booster.feature_name()
        # LightGBM makes up these names for the columns of an array.
        self.is_named = self.names != [f"Column_{at}" for at in range(len(self.names))]

    def translate(self, rows: pd.DataFrame, named: Sequence[str]) -> tuple[Model, dict[str, float]]:
        """The model, not yet calibrated, and each feature's share of the gain.

        `rows` are some of a standard table's, on which the two must agree. `named` are the table's
        names for the booster's columns, if they differ.
        """
        dump = self._booster.dump_model()
        if dump["num_tree_per_iteration"] > 1:
            raise _refusal("gives a score for each of several classes")
        names = self._table_names(rows, named)
        nodes = [node for tree in dump["tree_info"] for node in nodes_of(tree)]
        splits = [node for node in nodes if "split_index" in node]
        values = self._category_values(splits, dump.get("pandas_categorical") or [], names, rows)
        for column, listed in values.items():
            if listed and names[column] in rows and rows[names[column]].dtype.kind in "iuf":
                _check_distinct_numbers(names[column], listed)
        if any("leaf_coeff" in node for node in nodes):
            raise _refusal("has linear trees")
        if not splits:
            raise _refusal("has no split, so it gives every document the same score")
        gains = dict.fromkeys(sorted({split["split_feature"] for split in splits}), 0.0)
        for split in splits:
            gains[split["split_feature"]] += split["split_gain"]
        zero_is_missing = any(split["missing_type"] == "Zero" for split in splits)
        category_inputs = _renumber(splits, names, values)

        objective, *options = dump.get("objective", "custom").split()
        # A random forest averages its trees, and a binary objective may stretch their sum.
        factor = 1 / len(dump["tree_info"]) if dump["average_output"] else 1.0
        for option in options:
            if option.startswith("sigmoid:"):
                factor *= float(option.removeprefix("sigmoid:"))
        model = Model(
            feature_names=tuple(names[column] for column in gains),
            category_inputs=category_inputs,
            trees=tuple(read_tree(tree)[0].scaled(factor, 0) for tree in dump["tree_info"]),
            zero_is_missing=zero_is_missing,
            link=_LINKS.get(objective),
            calibration=Calibration((0.0, 1.0), (1.0, 2.0)),
        )
        self._check_agreement(model, rows, names, values)
        total = sum(gains.values()) or 1.0
        return model, {names[column]: gain / total for column, gain in gains.items()}

    def _table_names(self, rows: pd.DataFrame, named: Sequence[str]) -> list[str]:
        if self.is_named and not named:
            return self.names
        names = list(named) or feature_names(rows)
        numbered = all(re.fullmatch(r"f\d+", name) for name in names)
        if len(names) != len(self.names) and names and numbered and not named:
            names = [f"f{at}" for at in range(len(self.names))]  # a sparse file may lack some
        if len(names) != len(self.names):
            raise EvenrankError(
                f"The booster reads {len(self.names)} columns by position, and there are "
                f"{len(names)} features: {', '.join(names)}. Name its columns in order, each "
                "with --feature."
            )
        if not named:
            shown = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
            log.warning("The booster names no columns, so they are taken as: %s", shown)
        return names

    def _category_values(
        self, splits: list[Split], lists: list[list[Any]], names: list[str], rows: pd.DataFrame
    ) -> CategoryValues:
        """`lists` are the values of pandas's category columns, which the booster does not name."""
        declared = {split["split_feature"] for split in splits if split["decision_type"] == "=="}
        text = self._booster.model_to_string(num_iteration=1)
        listed = re.search(r"^\[categorical_feature: ([\d,]+)]", text, re.MULTILINE)
        declared.update(map(int, listed[1].split(",") if listed else ()))
        with_text = {
            at for at, name in enumerate(names) if name in rows and rows[name].dtype.kind == "O"
        }
        for columns in (with_text, declared, declared | with_text):
            if len(columns) == len(lists) and (columns >= with_text or not lists):
                spelled = ([category_name(value) for value in values] for values in lists)
                return dict.fromkeys(declared) | dict(zip(sorted(columns), spelled, strict=True))
        if not lists:
            words = ", ".join(names[at] for at in sorted(with_text))
            raise EvenrankError(
                f"The booster was trained on numbers, and the table has text in {words}. "
                "Give the codes that it was trained on."
            )
        raise _refusal(
            f"has {len(lists)} pandas category columns, and the table does not show which they "
            "are. Give those columns as text or as categories"
        )

    def _check_agreement(
        self, model: Model, rows: pd.DataFrame, names: list[str], values: CategoryValues
    ) -> None:
        features = model.features_of(rows)
        matrix = np.full((len(rows), len(names)), np.nan)
        for column, name in enumerate(names):
            listed = values.get(column)
            if name in features and listed:
                codes = np.fromiter(map(category_finder(listed), features[name]), np.float64)
                matrix[:, column] = np.where(codes < 0, np.nan, codes)
            elif name in features:
                matrix[:, column] = pd.to_numeric(features[name], errors="coerce")
        finite = ~np.isinf(matrix).any(axis=1)  # we count an infinity as missing
        theirs = np.asarray(self._booster.predict(matrix, num_threads=1))[finite]
        if not np.allclose(model.predict(features)[finite], theirs, rtol=1e-9, atol=TOLERANCE):
            raise _refusal("scores in a way that evenrank cannot repeat exactly")


def _check_distinct_numbers(feature: str, categories: list[str | None]) -> None:
    numbers = pd.to_numeric(pd.Series(categories), errors="coerce").dropna()
    alike = [repr(categories[at]) for at in numbers.index[numbers.duplicated(keep=False)]]
    if alike:
        raise EvenrankError(
            f"The table has numbers in {feature!r}, which cannot tell the booster's categories "
            f"{', '.join(alike)} apart. Save the table as Parquet, with that column as a category."
        )


def _renumber(
    splits: list[Split], names: list[str], values: CategoryValues
) -> tuple[CategoryInput, ...]:
    """Point the splits at the model's inputs, and return those that test a set of values."""
    used = sorted({split["split_feature"] for split in splits} - values.keys())
    numeric = {column: at for at, column in enumerate(used)}
    inputs: dict[CategoryInput, int] = {}
    for split in splits:
        column = split["split_feature"]
        if column in numeric:
            split["split_feature"] = numeric[column]
            continue
        one = CategoryInput(names[column], tuple(_values_going_right(split, values[column])))
        split["split_feature"] = inputs.setdefault(one, len(numeric) + len(inputs))
        split["threshold"], split["missing_type"] = 0.5, "None"
    return tuple(inputs)


def _values_going_right(split: Split, values: list[str | None] | None) -> Iterator[str]:
    """Turn a split so that missing and unseen values go left, and give the values that do not."""
    if split["decision_type"] == "==":
        codes, turn = [int(code) for code in str(split["threshold"]).split("||")], True
    else:  # LightGBM splits an ordered category by its codes
        turn = not missing_goes_left(split)
        below = [code for code in range(len(values or ())) if code <= split["threshold"]]
        codes = below if turn else list(range(len(below), len(values or ())))
    if turn:
        split["left_child"], split["right_child"] = split["right_child"], split["left_child"]
    return filter(None, (values[code] if values else str(code) for code in codes))


def _load(path: Path) -> lightgbm.Booster:
    content = read_model_file(path)
    kind = kind_of_model(content)
    if kind != LIGHTGBM:
        found = f"it is {kind}" if kind else "it does not begin with the line `tree`"
        raise EvenrankError(
            f"{path} is not a booster that LightGBM saved: {found}. {USE_ITS_SCORES}"
        )
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
        if "\nend of trees" not in text:
            raise ValueError("it is cut short")
        # With the trees' sizes, LightGBM parses them in threads, and a fault there ends Python.
        return lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1))
    except (LightGBMError, ValueError) as error:
        raise EvenrankError(f"{path} is damaged ({error}). Save the booster again.") from error


def _refusal(problem: str) -> EvenrankError:
    return EvenrankError(
        f"The booster {problem}. To use its scores as they are, put them in a table's `score` "
        "column, or send them to the proxy's rerank endpoint."
    )
