"""Which groups training protects."""

from collections import Counter
from collections.abc import Mapping, Sequence

from indexer.basics.groups import group_key
from indexer.errors import EvenrankError, did_you_mean
from reranker.core.candidates import GroupValue
from reranker.models import GroupInputs

MAX_GROUPS = 100


def protected_groups(
    rows: Mapping[str, Counter[GroupValue]], protected: Sequence[object] | None
) -> tuple[GroupInputs, ...]:
    """The named groups, or with none named, every group of an attribute that has several."""
    spellings = {attribute: _spellings(values) for attribute, values in rows.items()}
    if not protected:
        return tuple(
            GroupInputs(attribute, tuple(names.values()), complete=True)
            for attribute, names in spellings.items()
            if len(names) > 1
        )
    wanted = {group_key(value) for value in protected}
    known = [name for names in spellings.values() for name in names.values()]
    for value in protected:
        if not any(group_key(value) in names for names in spellings.values()):
            listed = ", ".join(known[:20]) + (", ..." if len(known) > 20 else "")
            raise EvenrankError(
                f"No judged row is in the protected group {str(value)!r}."
                f"{did_you_mean(str(value), known)} "
                + (f"Groups: {listed}." if known else "The table has no groups; see --group.")
            )
    return tuple(
        GroupInputs(attribute, tuple(name for key, name in names.items() if key in wanted))
        for attribute, names in spellings.items()
        if not wanted.isdisjoint(names)
    )


def _spellings(values: Counter[GroupValue]) -> dict[str, str]:
    """One spelling for each group, by key, in an order that does not depend on the rows'."""
    names = {name for value in values for name in (value if isinstance(value, tuple) else [value])}
    by_key = {key: name for name in sorted(filter(None, names)) if (key := group_key(name))}
    return dict(sorted(by_key.items()))
