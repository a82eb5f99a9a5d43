"""Options that several commands share."""

import argparse
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from indexer.basics.fields import name_key
from indexer.errors import EvenrankError

if TYPE_CHECKING:
    import pandas as pd

    from reranker.config import Settings
    from reranker.core.policy import PolicyDescription
    from reranker.core.ranges import Derived

# What each of a command's files is read for.
_JUDGED = ("qid", "query", "docno", "label")
_GROUPED = ("docno", "group")
_RANKED = ("qid", "query", "docno", "score", "rank")


def add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="settings (default: ./evenrank.toml)"
    )


def settings(arguments: argparse.Namespace, *, required: bool = True) -> "Settings":
    """The settings file, with the command's --url, if it has one, in place of the file's."""
    from msgspec.structs import asdict

    from reranker.config import DEFAULT_FILE, ClusterSettings, Settings, load_settings

    has_file = required or arguments.config or DEFAULT_FILE.exists()
    loaded = load_settings(arguments.config) if has_file else Settings()
    if url := getattr(arguments, "url", None):
        loaded.cluster = ClusterSettings(**asdict(loaded.cluster) | {"url": url})
    return loaded


def check_apart(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse to write over an input or another output, or into a folder that is being read."""
    taken = list(filter(None, inputs))
    for output in filter(None, outputs):
        for other in taken:
            if output.resolve().is_relative_to(other.resolve()):
                raise EvenrankError(
                    f"Writing {output} would overwrite or change {other}. Choose another place."
                )
        taken.append(output)


def add_column_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        type=pair,
        metavar="OURS=THEIRS",
        help="name a column, as in --column docno=sku; repeatable",
    )


def add_table_options(parser: argparse.ArgumentParser) -> None:
    add_column_option(parser)
    parser.add_argument(
        "--group",
        action="append",
        default=[],
        metavar="COLUMN",
        help="the group column, if it is not `group`; repeat for several attributes",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--groups-from", type=Path, metavar="FILE", help="join groups from a file, by document id"
    )
    source.add_argument(
        "--groups-from-index", metavar="NAME", help="join the groups of a configured index"
    )
    add_config_option(parser)


def read_input(
    path: str | Path,
    arguments: argparse.Namespace,
    require: Sequence[str] = ("qid", "docno"),
    features: Sequence[str] = (),
    may_round: bool = False,
) -> "pd.DataFrame":
    """Read a table as the options of `add_table_options` describe it.

    Naming a model's `features` keeps one called `rating` from being taken for the label.
    """
    from reranker.tables import join_groups, read_table

    columns = columns_for_table(path, arguments)
    columns |= _copy_of_the_labels(path, arguments, [*require, *features, *columns.values()])
    read = partial(read_table, path, columns=columns, features=features, may_round=may_round)
    if not (arguments.groups_from or arguments.groups_from_index):
        return read(require=require, groups=arguments.group, derived=_derived(arguments))
    table = read(require=[name for name in require if name != "group"])
    if arguments.groups_from:
        return join_groups(table, read_groups(arguments), name=str(arguments.groups_from))
    from reranker.engine.retrieval import Retriever

    retriever = Retriever.from_settings(settings(arguments), arguments.groups_from_index)
    retriever.groups = arguments.group or retriever.groups
    return join_groups(table, retriever.groups_of(table["docno"]))


def read_groups(arguments: argparse.Namespace) -> "pd.DataFrame":
    """The file that --groups-from names, as `docno` and the group columns."""
    from reranker.tables import joins

    columns = _columns_for(arguments.groups_from, arguments, _GROUPED)
    return joins.read_groups(arguments.groups_from, arguments.group, columns, _derived(arguments))


def read_qrels(arguments: argparse.Namespace) -> "pd.DataFrame | None":
    """The judgments that --qrels names, if it names any."""
    from reranker.tables import read_table

    if not arguments.qrels:
        return None
    columns = _columns_for(arguments.qrels, arguments, _JUDGED)
    return read_table(arguments.qrels, columns=columns, require=("qid", "docno", "label"))


def _copy_of_the_labels(
    path: str | Path, arguments: argparse.Namespace, in_use: Sequence[str]
) -> dict[str, str]:
    """Set aside a column named like the labels of --qrels, since a model must not learn from it."""
    from reranker.tables.names import DISPLACED

    if not getattr(arguments, "qrels", None):
        return {}
    name = _columns_for(path, arguments, [*_RANKED, "label"]).get("label")
    taken = map(name_key, [*in_use, *arguments.group])
    return {} if name is None or name_key(name) in taken else {DISPLACED + name: name}


def _derived(arguments: argparse.Namespace) -> dict[str, "Derived"]:
    """The attributes that --group names and the settings define as ranges."""
    if not arguments.group:
        return {}
    return {
        name: attribute
        for index in settings(arguments, required=False).indices.values()
        for name, attribute in index.derived.items()
        if name in arguments.group
    }


def _columns_for(
    path: str | Path, arguments: argparse.Namespace, parts: Sequence[str]
) -> dict[str, str]:
    """The --column options that can be meant for this file."""
    from reranker.tables.names import columns_that_fit
    from reranker.tables.reading import column_names

    columns = dict(arguments.column)
    return columns and columns_that_fit(columns, column_names(path, columns.values()), parts)


def columns_for_table(path: str | Path, arguments: argparse.Namespace) -> dict[str, str]:
    """The --column options for a command's main table: all but those meant for its other files."""
    from reranker.tables.reading import column_names

    columns = dict(arguments.column)
    others = [(arguments.groups_from, _GROUPED), (getattr(arguments, "qrels", None), _JUDGED)]
    for other, parts in others:
        if other is None:
            continue
        for ours, theirs in _columns_for(other, arguments, parts).items():
            if ours not in _columns_for(path, arguments, _RANKED):
                columns.pop(ours, None)
                continue
            with_both = [file for file in (path, other) if ours in column_names(file, [theirs])]
            if len(with_both) == 1 and theirs != ours:
                raise EvenrankError(
                    f"{with_both[0]} has the columns {ours!r} and {theirs!r}, so --column "
                    f"{ours}={theirs} may or may not be meant for it too. Rename the one of the "
                    "two that the other file does not match."
                )
    return columns


def add_policy_options(parser: argparse.ArgumentParser) -> None:
    """The defaults are those of `PolicyDescription`."""
    add = parser.add_argument_group("fairness").add_argument
    add(
        "--constraint",
        metavar="NAME",
        help="proportional, demographic_parity, disparate_treatment, disparate_impact, "
        "individual, fa_ir or none (default: proportional; over traffic, "
        "demographic_parity; in an audit, none)",
    )
    add(
        "--scope",
        choices=("query", "traffic"),
        default="query",
        help="be fair within each search (default), or over all searches in the table's order",
    )
    add(
        "--max-cost",
        type=float,
        metavar="X",
        help="no search gives up more than this share of its best utility, as in 0.05",
    )
    add("--max-per-page", type=int, metavar="N", help="the most results of one group on a page")
    add(
        "--due",
        choices=("best_hit", "all_hits"),
        help="which of a group's results earn it exposure (default: best_hit over 50 groups; "
        "an audit judges by its log's, or else all_hits)",
    )
    add("--depth", type=depth, metavar="N|all", help="ranks that count as seen (default: 10)")
    add("--tolerance", type=float, metavar="T", help="0.2 is the four-fifths rule")
    add(
        "--protected",
        action="append",
        metavar="GROUP",
        help="give only this group a floor; repeatable",
    )
    add(
        "--attention",
        type=attention,
        metavar="CURVE",
        help="log (default), geometric, weights like 1,0.6,0.3, or a file from `clicks`",
    )
    add(
        "--share",
        action="append",
        default=[],
        type=partial(named_number, like="female=0.5"),
        metavar="GROUP=SHARE",
        help="a target share of exposure (default: its share of the list); repeatable",
    )
    add("--intersect", action="store_true", help="constrain the attributes' intersections")
    add("--alpha", type=float, help="the significance level of fa_ir (default: 0.1)")


def policy(arguments: argparse.Namespace) -> "PolicyDescription":
    """The policy that the options of `add_policy_options` describe."""
    from reranker.core.policy import PolicyDescription, read_attention

    given = {key: getattr(arguments, key, None) for key in PolicyDescription.__struct_fields__}
    given["attention"] = read_attention(arguments.attention)
    given["shares"] = dict(arguments.share) or None
    return PolicyDescription(**{key: value for key, value in given.items() if value is not None})


def pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"write {text!r} as NAME=VALUE")
    return name, value


def named_number(text: str, like: str, default: str = "") -> tuple[str, float]:
    """Parse NAME=NUMBER. With a `default`, the name alone will do."""
    name, has_number, number = text.partition("=")
    with suppress(ValueError):
        if name.strip():
            return name.strip(), float(number if has_number else default)
    raise argparse.ArgumentTypeError(f"write {text!r} like {like}")


def depth(text: str) -> int | str:
    """Parse --depth."""
    if text != "all" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a positive whole number nor `all`")
    return text if text == "all" else int(text)


def attention(text: str) -> str | list[float]:
    """Parse --attention: a list of weights, else the name of a curve or of a file."""
    try:
        return [float(weight) for weight in text.split(",")]
    except ValueError:
        return text
