"""The description of a policy, and the attention that it gives each rank.

Settings, commands, the log, training and audits all take depth and attention from here.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import ArrayLike

from indexer.errors import EvenrankError, did_you_mean
from reranker.core.dues import Due
from reranker.core.measures import Floats

Attention = str | ArrayLike | Mapping[str, Sequence[float]] | None
Depth = int | Literal["auto"] | None  # None counts every rank

DEFAULT_CONSTRAINT = "proportional"
DEFAULT_DEPTH = 10
CURVES = {
    "log": lambda ranks: 1 / np.log2(2 + ranks),
    "geometric": lambda ranks: 0.5**ranks,
}


class NewListings(Struct, forbid_unknown_fields=True):
    """Which documents are new, and how many first pages each is lifted to."""

    field: str
    within: str = "30d"
    impressions: Annotated[int, Meta(ge=1, le=10_000)] = 100

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[1-9]\d{0,5}[hdw]", self.within):
            raise EvenrankError(f'`within` must be like "12h", "30d" or "2w"; got {self.within!r}.')

    @property
    def seconds(self) -> int:
        return int(self.within[:-1]) * {"h": 1, "d": 24, "w": 168}[self.within[-1]] * 3600


class PolicyDescription(Struct, kw_only=True):
    """What is to be fair, as settings, commands and the log state it.

    `FairExposure` and `ExposureLedger` explain each key.
    """

    constraint: str = DEFAULT_CONSTRAINT
    scope: Literal["query", "traffic"] = "query"
    depth: Annotated[int, Meta(ge=1)] | Literal["all"] | None = None
    attention: str | list[float] | None = None
    tolerance: float = 0.0
    protected: list[str | int | bool] | None = None
    shares: Literal["window", "matches"] | dict[str, Any] = "window"
    intersect: bool = False
    alpha: float = 0.1
    max_cost: float | None = None
    max_per_page: Annotated[int, Meta(ge=1)] | None = None
    due: Due | None = None  # None leaves it to the number of groups
    newcomers: NewListings | None = None

    def __post_init__(self) -> None:
        if self.scope == "traffic" and self.constraint == DEFAULT_CONSTRAINT:
            self.constraint = "demographic_parity"  # in proportion too, over all searches

    @staticmethod
    def from_log(logged: Mapping[str, Any]) -> "PolicyDescription":
        """The description whose `options` a record holds."""
        unset = {"depth": "all", "shares": "window"}
        stated = {key: unset.get(key) if value is None else value for key, value in logged.items()}
        if isinstance(stated.get("due"), Mapping):  # as the number of groups settled it
            del stated["due"]
        return msgspec.convert(stated, PolicyDescription)

    @property
    def seen_ranks(self) -> int | None:
        """How many ranks count as seen, or None for all of them."""
        if self.depth == "all":
            return None
        return self.depth or default_depth(self.attention)

    def weights(self, n: int) -> Floats:
        """The attention of ranks 1 to n."""
        return position_weights(self.attention, n, self.seen_ranks)

    @property
    def options(self) -> dict[str, Any]:
        """Every key, as the impression log holds it and `make_policy` takes it."""
        options = {key: getattr(self, key) for key in PolicyDescription.__struct_fields__}
        options["depth"] = self.seen_ranks
        options["shares"] = self.shares if isinstance(self.shares, dict) else None
        options["newcomers"] = msgspec.to_builtins(self.newcomers)
        return options | {"shares_are_counts": self.shares == "matches"}


def default_depth(attention: Attention) -> int:
    """Unless a depth is given, a list of attention counts whole and a curve to rank 10."""
    if attention is None or isinstance(attention, str):
        return DEFAULT_DEPTH
    return len(_listed_attention(attention))


def position_weights(attention: Attention, n: int, depth: Depth = "auto") -> Floats:
    """The attention of ranks 1 to n (the paper's v). Ranks past `depth` or a list's end get 0.

    A depth of "auto" is 10 for a named curve, and the whole of a list.
    """
    whole = isinstance(depth, int | np.integer) and not isinstance(depth, bool)
    if not (depth is None or depth == "auto" or (whole and int(depth) >= 1)):
        raise EvenrankError(f"depth must be a whole number of ranks, at least 1; got {depth!r}.")
    name = "log" if attention is None else attention
    if not isinstance(name, str):
        curve = _listed_attention(name)
    elif name in CURVES:
        curve = CURVES[name](np.arange(n, dtype=np.float64))
    else:
        raise EvenrankError(
            f"Unknown attention {name!r}.{did_you_mean(name, CURVES)} "
            f"Give {', '.join(CURVES)}, or a list with one weight per rank."
        )
    seen = curve[:n][: default_depth(attention) if depth == "auto" else depth]
    weights = np.zeros(n)
    weights[: len(seen)] = seen
    return weights


def _listed_attention(attention: ArrayLike | Mapping[str, Sequence[float]]) -> Floats:
    listed = attention.get("attention", ()) if isinstance(attention, Mapping) else attention
    try:
        curve = np.array(listed, dtype=np.float64)
    except (TypeError, ValueError):
        curve = np.empty(0)
    if curve.ndim != 1 or not curve.any() or not np.isfinite(curve).all() or curve.min() < 0:
        raise EvenrankError(
            "attention must be a list of finite numbers, one per rank, none negative and the "
            "first above 0, such as [1.0, 0.6, 0.4]."
        )
    rises = np.flatnonzero(np.diff(curve) > 0)
    if len(rises):
        rank = rises[0] + 1
        raise EvenrankError(
            f"attention rises from {curve[rank - 1]:g} at rank {rank} to {curve[rank]:g} at rank "
            f"{rank + 1}. Give weights that never rise with rank."
        )
    return curve


def read_attention(
    attention: str | list[float] | None, folder: Path = Path()
) -> str | list[float] | None:
    """Replace the name of a file from `evenrank clicks --propensities` by its weights."""
    if not (isinstance(attention, str) and attention.lower().endswith(".json")):
        return attention
    path = folder / attention
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=_Propensities).attention
    except (OSError, ValueError) as error:
        raise EvenrankError(
            f"Cannot read attention from {path} ({error}). "
            'It should hold {"attention": [1.0, ...]}.'
        ) from error


class _Propensities(Struct):
    attention: list[float]
