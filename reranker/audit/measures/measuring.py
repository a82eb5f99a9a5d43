"""The one pipeline: every source's batches go through here."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from indexer.errors import EvenrankError, did_you_mean
from reranker.audit.inputs.batch import Arm, Source
from reranker.audit.measures.clicks import ClickLog
from reranker.audit.measures.kept import KeptSearches
from reranker.audit.measures.rates import GroupRates
from reranker.audit.measures.tally import BatchTally, Tally


@dataclass
class Measured:
    """All that is left of a source's searches."""

    source: Source
    kept: KeptSearches
    whole: Tally = field(default_factory=Tally)
    arms: dict[Arm, Tally] = field(default_factory=lambda: defaultdict(Tally))
    segments: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    clicks: dict[str, dict[str, float]] = field(default_factory=dict)  # their change, by stage
    period: tuple[float, float] | None = None  # the first and last second

    def rates(self, stage: str, tally: Tally | None = None) -> list[GroupRates]:
        """Those of each attribute."""
        return [
            GroupRates(tally or self.whole, stage, name, self.source)
            for name in self.source.members
        ]


def measure(source: Source) -> Measured:
    measured, clicks, clicks_are_merit = Measured(source, KeptSearches(source)), None, False
    for batch in source.batches():
        if batch.clicks is not None and batch.labels is None:
            batch, clicks_are_merit = replace(batch, merit=None), True
        _add_stated_groups(source)
        tally, (arm, segment, is_earlier) = BatchTally(batch, source), batch.tag
        if is_earlier:
            measured.whole.merge(tally, "hours")
            continue
        measured.whole.merge(tally)
        if arm is not None:
            measured.arms[arm].merge(tally)
        if segment is not None:
            measured.segments[segment].merge(tally)
        measured.kept.add(batch)
        if batch.clicks is not None:
            clicks = clicks or ClickLog(source)
            clicks.add(batch)
        if batch.seconds is not None:
            ends = [*(measured.period or ()), batch.seconds.min(), batch.seconds.max()]
            measured.period = min(ends), max(ends)
    _check(measured)
    if clicks:
        measured.clicks = clicks.finish(measured.whole, clicks_are_merit)
    return measured


def _add_stated_groups(source: Source) -> None:
    """A group with a share is due it even if it has no result."""
    if len(source.members) == 1:
        for name in source.rules.shares:
            next(iter(source.members.values())).number(name)


def _check(measured: Measured) -> None:
    source, rules = measured.source, measured.source.rules
    if not len(measured.whole.get("lists", source.audited).keys):
        raise EvenrankError(
            f"{source.name} has no search in that period. Check --since and --until."
        )
    if not any(members.kinds.any() for members in source.members.values()):
        raise EvenrankError(
            f"No result in {source.name} has a group. Check the group column or setting or, if "
            "groups come from elsewhere (--groups-from), that both use the same document ids."
        )
    *_, last = source.members.values()
    names = [name for members in source.members.values() for name in members.names]

    def is_known(name: object) -> bool:
        return any(members.find(name) is not None for members in source.members.values())

    for option, name in (("--reference", rules.reference), ("--about", rules.about)):
        if name is not None and not is_known(name):
            raise EvenrankError(f"{option}: no result is in {name!r}.{did_you_mean(name, names)}")
    for name in (*rules.expected_groups, *rules.protected, *rules.shares, *rules.catalogue):
        if not is_known(name):
            last.number(name)
