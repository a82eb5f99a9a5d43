"""The settings of LightGBM that a user may change, and our defaults for them."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from indexer.errors import EvenrankError, did_you_mean

MAX_TREES = 1000

# By the names of LightGBM's scikit-learn interface: its own name, the type, and the range.
_ALLOWED: dict[str, tuple[str, type, float, float]] = {
    "n_estimators": ("num_iterations", int, 1, 100_000),
    "learning_rate": ("learning_rate", float, 1e-6, 10),
    "num_leaves": ("num_leaves", int, 2, 4096),
    "max_depth": ("max_depth", int, -1, 4096),
    "min_child_samples": ("min_data_in_leaf", int, 1, 2**30),
    "min_split_gain": ("min_gain_to_split", float, 0, math.inf),
    "subsample": ("bagging_fraction", float, 0.01, 1),
    "colsample_bytree": ("feature_fraction", float, 0.01, 1),
    "reg_alpha": ("lambda_l1", float, 0, math.inf),
    "reg_lambda": ("lambda_l2", float, 0, math.inf),
    "max_bin": ("max_bin", int, 2, 65_535),
}


def checked_settings(given: Mapping[str, Any] | None) -> dict[str, float]:
    """A user's settings, each under one name and within its range."""
    names = {own: name for name, (own, *_) in _ALLOWED.items()}
    checked = {}
    for spelling, value in (given or {}).items():
        name = names.get(spelling, spelling)
        if name not in _ALLOWED:
            raise EvenrankError(
                f"There is no tree setting {name!r}.{did_you_mean(name, [*_ALLOWED, *names])} "
                f"Settings: {', '.join(_ALLOWED)}. For others, train with LightGBM itself and "
                "use --from-lightgbm."
            )
        _, kind, low, high = _ALLOWED[name]
        if not (isinstance(value, Real) and low <= float(value) <= high and kind(value) == value):
            number = "a whole number" if kind is int else "a number"
            raise EvenrankError(
                f"The tree setting {spelling} must be {number} from {low:g} to {high:g}, "
                f"not {value!r}."
            )
        checked[name] = kind(value)
    return checked


def default_settings(rows: int, features: int, seed: int) -> dict[str, Any]:
    return {
        "n_estimators": MAX_TREES,
        "num_leaves": 63,
        "min_child_samples": min(max(20, rows // 3000), 100),
        "subsample": 0.7,
        "subsample_freq": 1,
        # With few features, a tree that lacks the one that matters can only fit noise.
        "colsample_bytree": 0.6 if features >= 10 else 1.0,
        "reg_lambda": 1.0,
        "seed": seed % 2**30,
        "deterministic": True,
        "force_col_wise": True,
        "metric": "None",
        "verbosity": -1,
    }
