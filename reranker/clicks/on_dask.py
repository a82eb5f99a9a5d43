"""Run the two passes on Dask: a task for each part, a shuffle by bucket, and the join."""

from collections.abc import Sequence
from functools import partial, reduce
from pathlib import Path

import pandas as pd

from reranker.clicks.intake import Intake
from reranker.clicks.join import join
from reranker.clicks.sources import Part, read_part
from reranker.clicks.spill import BUCKETS, temporary_spill
from reranker.clicks.tally import ClickTally, ReadOptions
from reranker.core.scheduler import connected

_MERGED_AT_ONCE = 8


def tally_on_dask(parts: Sequence[Part], options: ReadOptions, scheduler: str) -> ClickTally:
    with connected(scheduler) as client:
        import dask
        import dask.dataframe

        parts = [part.absolute() if isinstance(part, Path) else part for part in parts]
        first = [
            dask.delayed(partial(_read, part, options), nout=2)(number)
            for number, part in enumerate(parts)
        ]
        with dask.config.set({"dataframe.convert-string": False}):
            filed = dask.dataframe.from_delayed(
                [f for _, f in first], meta=_frame(0, []), verify_meta=False
            )
            shuffled = filed.shuffle("bucket", npartitions=min(len(parts), BUCKETS))
            pieces = shuffled.to_delayed(optimize_graph=False)
            tallies = [tally for tally, _ in first]
            tallies += [dask.delayed(partial(_join, options))(piece) for piece in pieces]
            while len(tallies) > 1:
                starts = range(0, len(tallies), _MERGED_AT_ONCE)
                tallies = [
                    dask.delayed(_merge)(tallies[at : at + _MERGED_AT_ONCE]) for at in starts
                ]
            tally: ClickTally = client.compute(tallies[0]).result()
    return tally


def _read(part: Part, options: ReadOptions, number: int) -> tuple[ClickTally, pd.DataFrame]:
    tally = ClickTally()
    with temporary_spill() as spill:
        read_part(part, tally, Intake(tally, spill, options), options)
        return tally, _frame(number, list(spill.buckets()))


def _frame(number: int, buckets: list[tuple[int, bytes]]) -> pd.DataFrame:
    frame = pd.DataFrame(buckets, columns=["bucket", "data"]).assign(part=number)
    return frame.astype({"bucket": "int64", "data": object, "part": "int64"})


def _join(options: ReadOptions, filed: pd.DataFrame) -> ClickTally:
    tally = ClickTally()
    filed = filed.sort_values("part")  # the order that one machine reads them in
    with temporary_spill() as spill:
        for bucket, data in zip(filed["bucket"], filed["data"], strict=True):
            spill.add(bucket, data)
        join(spill, tally, options)
    return tally


def _merge(tallies: list[ClickTally]) -> ClickTally:
    # Into a new one, since Dask may hand the same inputs to a retry.
    return reduce(ClickTally.merge, tallies, ClickTally())
