"""Which of a table's columns plays which part."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from indexer.basics.fields import find_name, id_column, is_row_number, name_key
from indexer.errors import EvenrankError, did_you_mean
from reranker.core.ranges import Derived
from reranker.features import ENGINE_SCORE

# Letter case, spaces, "_" and "-" do not matter. An earlier spelling wins over a later one.
SPELLINGS = {
    "qid": ("qid", "query_id", "topic_id"),
    "docno": ("docno", "doc_id", "document_id", "corpus_id", "id"),
    "query": ("query", "query_text", "keywords", "user_query", "search_term"),
    "label": ("label", "grade", "relevance", "judgment", "judgement", "rel", "rating"),
    "group": ("group",),
    "score": ("score",),
    "rank": ("rank",),
    "search_id": ("search_id",),
    ENGINE_SCORE: (ENGINE_SCORE,),
}
NUMBER_COLUMNS = ("label", "score", "rank", "logged_rank", "logged_clicks", "logged_looks")
ATTRIBUTE = "group."
# Put before the name of a column that is kept, but must play no part and be no feature.
DISPLACED = "original."

_ID_KEYS = {name_key(name) for ours in ("qid", "docno", "search_id") for name in SPELLINGS[ours]}


def is_id_or_query(name: str) -> bool:
    """Whether a column holds ids or words, even where they look like numbers."""
    return name == "query" or name_key(name) in _ID_KEYS


def is_group(name: str) -> bool:
    return name == "group" or name.startswith(ATTRIBUTE)


def may_be_feature(name: str) -> bool:
    return not (
        name in NUMBER_COLUMNS
        or is_id_or_query(name)
        or is_group(name)
        or name.startswith(DISPLACED)
    )


@dataclass(frozen=True)
class Naming:
    """What a caller asks of a table's columns; `read_table` describes the fields."""

    columns: Mapping[str, str] = field(default_factory=dict)
    require: Sequence[str] = ()
    groups: Sequence[str] = ()
    features: Sequence[str] = ()
    derived: Mapping[str, Derived] = field(default_factory=dict)
    of_documents: bool = False  # a row is a document, and only the required columns are read

    def expected(self) -> list[str]:
        """Names by which to recognise the header."""
        usual = [name for names in SPELLINGS.values() for name in names]
        asked = [*self.columns.values(), *self.require, *self.groups, *self.features]
        return [*usual, *asked, *self.range_fields]

    @property
    def rank(self) -> str:
        """The column that holds ranks. Unless it is required, a `position` may be a job's."""
        return "position" if "position" in self.require else "rank"

    @property
    def range_fields(self) -> list[str]:
        return [attribute.field for attribute in self.derived.values()]

    def range_columns(self, names: Sequence[str], source: str) -> dict[str, str]:
        """For each derived attribute that the table lacks, the column to divide into its ranges."""
        found = {}
        for name, attribute in self.derived.items():
            theirs = self.columns.get(attribute.field, attribute.field)
            column = find_name([theirs, DISPLACED + theirs], names)
            if ATTRIBUTE + name in names or (column is None and name in names):
                continue  # the table holds the ranges' names already
            if column is None:
                raise EvenrankError(
                    f"{source} has no column {attribute.field!r}, from which the settings derive "
                    f"{name!r}. Add it, or take the groups from --groups-from-index."
                )
            found[name] = column
        return found

    def resolve(
        self, names: Sequence[str], source: str, holds_words: Callable[[str], bool]
    ) -> dict[str, str]:
        """Map standard name -> the table's name, for every column to keep, in the table's order."""
        chosen = self._named(names, source)
        regrouped = any(map(is_group, chosen))
        chosen |= self._set_aside(names, chosen, source)
        chosen |= self._recognised(names, chosen, holds_words)

        kept: dict[str, str] = {}
        for name in names:
            parts = [ours for ours, theirs in chosen.items() if theirs == name]
            if not parts and not is_row_number(name):
                displaced = name in chosen or (regrouped and is_group(name))
                parts = [DISPLACED + name if displaced else name]
            kept |= dict.fromkeys(parts, name)
        if len(self.groups) > 1:  # the order asked for is the order in an intersection
            for ours in filter(is_group, chosen):
                kept[ours] = kept.pop(ours)
        if "qid" not in kept and "query" in kept:
            kept = {"qid": kept["query"], **kept}
        # BEIR's judgments call their grade `score`. With other columns beside it, it is a ranking.
        only_scores = kept.keys() - {"qid", "query", "docno"} == {"score"}
        if only_scores and "label" in self.require and "score" not in self.require:
            kept["label"] = kept.pop("score")
        self._check_required(kept, names, source)
        if self.of_documents:
            return {ours: kept[ours] for ours in kept if ours in self.require or is_group(ours)}
        return kept

    def _named(self, names: Sequence[str], source: str) -> dict[str, str]:
        """The parts that the caller gave to columns."""
        chosen = {ours: _asked_for(theirs, names, source) for ours, theirs in self.columns.items()}
        for attribute in self.groups:
            ours = ATTRIBUTE + attribute.removeprefix(ATTRIBUTE)
            theirs = ours if ours in names else _asked_for(attribute, names, source)
            chosen[ours if len(self.groups) > 1 else "group"] = theirs
            if attribute in self.features and attribute in names:  # a model reads it by that name
                chosen.setdefault(attribute, attribute)
        return chosen

    def _set_aside(
        self, names: Sequence[str], named: Mapping[str, str], source: str
    ) -> dict[str, str]:
        """A model that read the number behind a range could mark its group down through it."""
        in_use = set(map(name_key, [*self.features, *self.require, *named.values()]))
        return {
            DISPLACED + column: column
            for column in self.range_columns(names, source).values()
            if may_be_feature(column) and name_key(column) not in in_use
        }

    def _recognised(
        self, names: Sequence[str], named: Mapping[str, str], holds_words: Callable[[str], bool]
    ) -> dict[str, str]:
        """The parts that the other columns have by their spelling."""
        wanted: dict[str, Sequence[str]] = {name: (name,) for name in self.features}
        wanted |= SPELLINGS | {name: (name,) for name in self.require if name not in SPELLINGS}
        if ENGINE_SCORE in names:  # retrieval wrote this table, so its `rating` is a feature
            wanted["label"] = ("label",)
        if self.of_documents and (ids := id_column(names)):  # as the indexer and the proxy read it
            wanted["docno"] = (ids,)
        if any(map(is_group, named)):
            del wanted["group"]
        free = [name for name in names if name not in named.values()]
        recognised = {}
        for ours, spellings in wanted.items():
            found = None if ours in named else find_name(spellings, free)
            if found is None:
                continue
            # A film's `rating` of PG-13 is no label, unless a label must be found.
            is_guess = ours == "label" and name_key(found) != ours and ours not in self.require
            if not (is_guess and holds_words(found)):
                recognised[ours] = found
                free.remove(found)
        return recognised

    def _check_required(self, kept: Mapping[str, str], names: Sequence[str], source: str) -> None:
        present = {"group" if is_group(ours) else ours for ours in kept} | kept.keys()
        missing = [ours for ours in self.require if ours not in present]
        if missing:
            # The query's words can stand in for its id, but not the other way round.
            wanted = dict.fromkeys("query" if ours == "qid" else ours for ours in missing)
            options = " ".join(
                "--group COLUMN" if ours == "group" else f"--column {ours}=COLUMN"
                for ours in wanted
            )
            ids = " (qid=COLUMN for the queries' ids)" if "qid" in missing else ""
            raise EvenrankError(
                f"{_missing(missing[0], names, source)} Say which to use with {options}{ids}."
            )


def columns_that_fit(
    columns: Mapping[str, str], names: Sequence[str], parts: Collection[str]
) -> dict[str, str]:
    """Of `columns`, which were given for several tables, those that can be meant for this one.

    The table has the columns `names`, and is read for `parts`. It must have the column, and not
    need it for another part: `qid=id` is not meant for a table whose `id` is the document's.
    """
    present = {
        ours: find_name([theirs], names) for ours, theirs in columns.items() if ours in parts
    }
    usual = {part: find_name(SPELLINGS[part], names) for part in parts if not present.get(part)}
    needed = {name for part, name in usual.items() if part != "query"}  # it may serve as qid too
    return {ours: name for ours, name in present.items() if name and name not in needed}


def _asked_for(theirs: str, names: Sequence[str], source: str) -> str:
    found = find_name([theirs], names)
    if found is None:
        raise EvenrankError(_missing(theirs, names, source))
    return found


def _missing(name: str, names: Sequence[str], source: str) -> str:
    shown = ", ".join(name[:40] for name in names[:30]) + (", ..." if len(names) > 30 else "")
    message = f"{source} has no column {name!r}.{did_you_mean(name, names)} Columns: {shown}."
    if any(re.fullmatch(r"-?[\d.]+", name) for name in names):
        message += " These look like values: is the header line missing?"
    return message
