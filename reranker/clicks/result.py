"""What `click_table` returns."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from reranker.clicks.position_bias import PositionBias
from reranker.features import Provenance
from reranker.tables import feature_names

DEFAULT_CURVE = "1/log2(1+rank)"


@dataclass(frozen=True)
class ClickTable:
    table: pd.DataFrame  # one row per query and document that was shown
    bias: PositionBias
    provenance: Provenance
    searches: int
    shown: int  # results
    clicks: int  # results that drew a counted action
    skipped: dict[str, int]  # by what was skipped and why

    @property
    def attention(self) -> list[float]:
        """How often each rank is seen, relative to the first; the fair stage accepts it."""
        return [float(weight) for weight in self.bias.attention]

    def summary(self) -> str:
        """What was used, what was skipped and why, and where the attention comes from."""
        features = ", ".join(feature_names(self.table)) or "none"
        return "\n".join(
            [
                f"Used {self.searches:,} searches: {self.shown:,} results shown, "
                f"{self.clicks:,} clicked.",
                *(f"Skipped {count:,} {what}." for what, count in self.skipped.items()),
                *_describe_bias(self.bias),
                f"Table: {len(self.table):,} rows, {self.table['qid'].nunique():,} queries. "
                f"Features: {features}.",
            ]
        )


def _describe_bias(bias: PositionBias) -> list[str]:
    top = " ".join(f"{weight:.3g}" for weight in bias.attention[:10])
    curve = f"Attention by rank: {top}{' ...' if len(bias.attention) > 10 else ''}"
    if bias.reason:
        return [
            f"The log cannot identify position bias: {bias.reason}. "
            f"Assuming {DEFAULT_CURVE}; state another curve with --attention.",
            curve,
        ]
    if not bias.estimated.any():
        return ["Position bias is as stated.", curve]
    margin = np.expm1(1.96 * bias.error[:10].max())
    lines = [
        f"Position bias is estimated from the log, within about {margin:.0%} on the top ranks."
    ]
    if len(assumed := np.flatnonzero(~bias.estimated[1:]) + 2):
        lines.append(
            f"The log cannot identify the fall to {len(assumed):,} of {len(bias.attention):,} "
            f"ranks, the first being rank {assumed[0]}; there it follows {DEFAULT_CURVE}."
        )
    return [*lines, curve]
