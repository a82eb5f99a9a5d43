"""The one pipeline: every source's batches go through here."""

from collections import defaultdict
from dataclasses import replace

from indexer.errors import EvenrankError, did_you_mean
from reranker.audit.inputs.batch import Arm, Source
from reranker.audit.measures.clicks import ClickLog
from reranker.audit.measures.kept import KeptSearches
from reranker.audit.measures.rates import GroupRates
from reranker.audit.measures.tally import BatchTally, Tally


class Measured:
    """Reads a source, and keeps all that is left of its searches."""

    def __init__(self, source: Source) -> None:
        self.source, self.kept, self.whole = source, KeptSearches(source), Tally()
        self.arms: dict[Arm, Tally] = defaultdict(Tally)
        self.segments: dict[str, Tally] = defaultdict(Tally)
        clicks, clicks_are_merit = ClickLog(source), False
        for batch in source.batches():
            if batch.clicks is not None and batch.labels is None:
                batch, clicks_are_merit = replace(batch, merit=None), True
            if len(source.members) == 1:  # a group with a share is due it even with no result
                for name in source.rules.shares:
                    next(iter(source.members.values())).number(name)
            tally, (arm, segment, is_earlier) = BatchTally(batch, source), batch.tag
            if is_earlier:
                self.whole.merge(tally, "hours")
                continue
            self.whole.merge(tally)
            if arm is not None:
                self.arms[arm].merge(tally)
            if segment is not None:
                self.segments[segment].merge(tally)
            self.kept.add(batch)
            clicks.add(batch)
        _check_groups(source)
        self.clicks = clicks.finish(self.whole, clicks_are_merit)  # their change, by stage

    def rates(self, stage: str, tally: Tally) -> list[GroupRates]:
        """Those of each attribute."""
        return [GroupRates(tally, stage, name, self.source) for name in self.source.members]


def _check_groups(source: Source) -> None:
    rules, rosters = source.rules, list(source.members.values())
    if not any(members.kinds.any() for members in rosters):
        raise EvenrankError(
            f"No result in {source.name} has a group. Check the group column or setting or, if "
            "groups come from elsewhere (--groups-from), that both use the same document ids."
        )
    names = [name for members in rosters for name in members.names]

    def is_known(name: object) -> bool:
        return any(members.find(name) is not None for members in rosters)

    for option, name in (("--reference", rules.reference), ("--about", rules.about)):
        if name is not None and not is_known(name):
            raise EvenrankError(f"{option}: no result is in {name!r}.{did_you_mean(name, names)}")
    for name in (*rules.expected_groups, *rules.protected, *rules.shares, *rules.catalogue):
        if not is_known(name):
            rosters[-1].number(name)
