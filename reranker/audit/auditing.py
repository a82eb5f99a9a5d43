"""Audit a table of results, or the proxy's log."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from indexer.errors import EvenrankError
from reranker.audit.inputs.table import Table
from reranker.audit.inputs.what_ifs import reorders
from reranker.audit.report.audit import Audit
from reranker.audit.rules import Rules
from reranker.tables import AnyFrame, standardize

if TYPE_CHECKING:
    from reranker.audit.inputs.log_documents import GroupSource
    from reranker.pipeline import Reranker

Paths = str | Path | Iterable[str | Path]


def compare(
    run: AnyFrame,
    qrels: AnyFrame | None = None,
    rerankers: "Mapping[str, Reranker] | None" = None,
    *,
    source: str = "the run",
    outcome: str | None = None,
    probabilities: Mapping[str, str] | None = None,
    **options: Any,
) -> Audit:
    """Measure a table of results in its own order, and under each reranker's whole distribution.

    Args:
        run: a row for each result, with `qid`, `docno`, `group`, and `rank` or `score`. With a
            `click` column it is a click log.
        qrels: judgments, with `qid`, `docno` and `label`. Without them, the run's `label` is used.
        rerankers: what-ifs, by name; the last is the audited stage. One with no model and no
            policy gives its name to the run's own order.
        source: what to call the run in messages and in the report.
        outcome: a column of yes and no that holds a real decision, such as `hired`.
        probabilities: in place of `group`: for each group, the column that holds its probability.
        options: `k`, `attention`, `shares`, `by`, `since` and the others that `Rules` describes.

    Returns:
        The audit: print it, or see its `finding`, `overall`, `by_group` and `to_html`.
    """
    rules = Rules(**options)
    stages = {name: one if reorders(one) else None for name, one in (rerankers or {}).items()}
    what_ifs = list(filter(None, stages.values()))
    if probabilities and any(one.policy is not None for one in what_ifs):
        raise EvenrankError(
            "Probabilities are for measuring only: ranking by guessed groups leaves a gap that "
            "no longer shows. Leave out the constraint."
        )
    features = [name for one in what_ifs if one.model for name in one.model.feature_names]
    require = needed_columns(outcome, rules.by, probabilities)
    frame = standardize(run, require=require, features=features, source=source)
    table = Table(frame, qrels, stages, source, rules, outcome, probabilities)
    return Audit(table, [], {"outcome": outcome, "probabilities": probabilities})


def audit_log(
    paths: Paths,
    rerankers: "Mapping[str, Reranker] | None" = None,
    *,
    events: Paths = (),
    index: str | None = None,
    actions: Sequence[str] = (),
    groups: Sequence[str] = (),
    groups_of: "GroupSource | None" = None,
    groups_key: str | None = None,
    **options: Any,
) -> Audit:
    """Measure the pages that visitors got, beside the engine's, the model's and the fair order.

    Args:
        paths: the proxy's log files, or their folders.
        rerankers: what-ifs, by name. Each reorders the logged windows.
        events: files of UBI events. Their clicks are used to compare stages and arms.
        index: keeps one index's searches.
        actions: other events to compare an experiment's arms on, such as "purchase".
        groups: the attributes to audit, if not all that are logged. Others come from `groups_of`.
        groups_of: maps an index's name and ids to a table of `docno` and the group columns. It is
            also asked about hits that no window holds.
        groups_key: a logged attribute, such as the seller, whose values that `docno` holds.
        options: those of `Rules`.

    Returns:
        The audit. Its memory grows with the distinct documents and queries, not with traffic.
    """
    from reranker.audit.inputs.log import Log
    from reranker.audit.inputs.log_documents import Regrouping
    from reranker.audit.inputs.log_events import LogEvents

    files, event_files = _listed(paths), _listed(events)
    if actions and not event_files:
        raise EvenrankError("--action needs events. Give their file after the log.")
    what_ifs = {name: one for name, one in (rerankers or {}).items() if reorders(one)}
    joined = LogEvents(files, event_files, actions) if event_files else None
    regrouping = Regrouping(groups, groups_of, groups_key)
    log = Log(files, what_ifs, Rules(**options), joined, index, regrouping)
    audit = Audit(log, [*files, *event_files], {"index": index, "actions": actions})
    if actions and audit.arms is None:
        raise EvenrankError("--action compares the arms of a split, and this log has no two arms.")
    return audit


def needed_columns(
    outcome: str | None, by: str | None, probabilities: Mapping[str, str] | None
) -> list[str]:
    groups = probabilities.values() if probabilities else ["group"]
    return list(dict.fromkeys(["qid", "docno", *groups, *filter(None, [outcome, by])]))


def _listed(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else list(map(Path, paths))
