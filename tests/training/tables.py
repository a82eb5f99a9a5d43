"""Generated tables for the training tests."""

import numpy as np
import pandas as pd


def biased_table(queries=60, size=30, seed=0, groups=("f", "m"), gap=0.0):
    """Labels follow `skill` and `noise` is noise; the first group is marked down.

    With a `gap`, that group also has less `skill`, so that it trails under a model that is blind.
    """
    rng = np.random.default_rng(seed)
    rows = queries * size
    group = rng.choice(groups, rows)
    skill = rng.normal(size=rows) - gap * (group == groups[0])
    merit = skill - 0.8 * (group == groups[0]) + rng.normal(0, 0.5, rows)
    return pd.DataFrame(
        {
            "qid": np.repeat(np.arange(queries), size).astype(str),
            "docno": np.arange(rows).astype(str),
            "group": group,
            "skill": skill,
            "noise": rng.normal(size=rows),
            "label": np.clip(np.round(merit + 2), 0, 4),
        }
    )


def scores_of(model, table):
    features = {name: table[name].to_numpy(float) for name in model.feature_names}
    return model.predict(features, {"group": table["group"].tolist()} if "group" in table else {})


def exposure_ratio(model, table, group="f"):
    """Mean exposure of `group` over that of the rest, worked out with pandas alone."""
    scores = pd.Series(scores_of(model, table), index=table.index)
    exposure = 1 / np.log2(1 + scores.groupby(table["qid"]).rank(ascending=False))
    by_query = exposure.groupby([table["qid"], table["group"] == group]).mean().unstack().dropna()
    return by_query[True].mean() / by_query[False].mean()


def first_page(table, scores):
    """Each row's attention, in a top ten by `scores`."""
    ranks = pd.Series(np.asarray(scores), table.index).groupby(table["qid"]).rank(ascending=False)
    return (ranks <= 10) / np.log2(1 + ranks)
