"""What a feature is: a query clause whose score counts, or a document's own value."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from indexer.basics.atomic import write_text
from indexer.errors import EvenrankError, did_you_mean

if TYPE_CHECKING:
    import pandas as pd

# The engine's own score is a feature that needs no definition.
ENGINE_SCORE = "engine_score"
PLACEHOLDER = "{{query}}"

TRANSFORMS = ("none", "log1p", "sqrt")  # the last two are numpy's functions of those names

Definition = dict[str, Any]

MATCH_CLAUSES = ("match", "match_phrase", "match_phrase_prefix", "match_bool_prefix")
_CLAUSES_BY_FIELD = (*MATCH_CLAUSES, "term", "terms", "range", "prefix", "fuzzy")
CLAUSES_WITH_FIELD_LIST = ("multi_match", "combined_fields", "query_string", "simple_query_string")
_CLAUSES_WITH_SYNTAX = ("query_string", "simple_query_string", "wildcard", "regexp")


@dataclass(frozen=True, slots=True)
class FieldFeature:
    field: str
    transform: str = "none"


@dataclass(frozen=True, slots=True)
class QueryFeature:
    clause: Definition


def parse_feature(name: str, definition: Mapping[str, Any]) -> FieldFeature | QueryFeature:
    """Read a definition as settings and model files hold it."""
    transform = definition.get("transform", "none")
    if isinstance(definition.get("field"), str) and set(definition) <= {"field", "transform"}:
        if not isinstance(transform, str) or transform not in TRANSFORMS:
            raise EvenrankError(
                f"Feature {name!r} has the unknown transform {transform!r}."
                f"{did_you_mean(str(transform), TRANSFORMS)} Transforms: {', '.join(TRANSFORMS)}."
            )
        return FieldFeature(definition["field"], transform)
    if len(definition) == 1 and isinstance(next(iter(definition.values())), dict):
        for key, value in _entries(dict(definition)):
            if key not in _CLAUSES_BY_FIELD and PLACEHOLDER in _script_in(value):
                raise EvenrankError(
                    f"Feature {name!r} puts {PLACEHOLDER} into a script, where a visitor's text "
                    "would run as code. Pass it in the script's `params`."
                )
        return QueryFeature(dict(definition))
    raise EvenrankError(
        f'Feature {name!r} must be one query clause, like {{ match = {{ title = "{PLACEHOLDER}" }} '
        '}, or a field, like { field = "votes", transform = "log1p" }. '
        f"It has the keys {', '.join(definition) or '(none)'}."
    )


def fill(template: Any, text: str) -> Any:
    """Put the query's text into a clause as a JSON value, so that it cannot change its shape."""
    if isinstance(template, str):
        return template.replace(PLACEHOLDER, text)
    if isinstance(template, dict):
        return {
            key: fill(value, _escaped(text) if key in _CLAUSES_WITH_SYNTAX else text)
            for key, value in template.items()
        }
    if isinstance(template, list):
        return [fill(value, text) for value in template]
    return template


def searched_fields(clause: Any) -> Iterator[str]:
    """The fields that the common query clauses name, less patterns and boosts."""
    for kind, body in _entries(clause):
        if not isinstance(body, dict):
            continue
        if kind in _CLAUSES_BY_FIELD:
            names = [name for name in body if name not in ("boost", "_name")]
        elif kind in CLAUSES_WITH_FIELD_LIST:
            fields = body.get("fields", [])
            names = [fields] if isinstance(fields, str) else fields
        else:
            names = [body["field"]] if kind == "field_value_factor" and "field" in body else []
        yield from (name.partition("^")[0] for name in names if "*" not in name)


def _entries(node: Any) -> Iterator[tuple[str, Any]]:
    """Every key and value, at any depth."""
    if isinstance(node, dict):
        yield from node.items()
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _entries(child)


def _script_in(clause: Any) -> str:
    """The code of the script directly inside `clause`, if it has one."""
    if not isinstance(clause, dict):
        return ""
    script = clause.get("script") or clause.get("minimum_should_match_script") or ""
    if isinstance(script, dict):
        script = script.get("source") or script.get("inline")
    return str(script)


def _escaped(text: str) -> str:
    return re.sub(r"[^\w\s]|\b(?:AND|OR|NOT)\b", r"\\\g<0>", text)


class LoggedAttention(msgspec.Struct, frozen=True):
    """How the ranks of a click table's log were seen. Each list starts at rank 1."""

    looks: list[float]  # for each search: the rank's attention, times how often it was shown
    error: list[float]  # the standard error of the logarithm of its attention


class Provenance(msgspec.Struct, frozen=True):
    """How a table's features were computed. It lies beside the table and enters the model."""

    definitions: dict[str, Definition] = {}
    engine: str | None = None  # such as "opensearch 3.5.0"; BM25's scale depends on it
    shown_only: bool = False  # the rows are what an old ranking showed, not whole windows
    # Features whose values are names, even if they look like numbers. Unset if there are none,
    # since a model's version is a hash of all that is set.
    categories: list[str] | msgspec.UnsetType = msgspec.UNSET
    attention: LoggedAttention | msgspec.UnsetType = msgspec.UNSET  # of a click table; not a model

    def attach(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        """Let it travel with a table in memory, as its side file does on disk."""
        frame.attrs["provenance"] = msgspec.to_builtins(self)
        return frame

    @classmethod
    def of(cls, frame: "pd.DataFrame") -> "Provenance":
        return msgspec.convert(getattr(frame, "attrs", {}).get("provenance", {}), cls)

    def save_beside(self, table: str | Path) -> None:
        write_text(
            f"{table}.features.json", msgspec.json.format(msgspec.json.encode(self).decode())
        )

    @classmethod
    def beside(cls, table: str | Path) -> "Provenance":
        path = Path(f"{table}.features.json")
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else cls()
        except msgspec.DecodeError as error:
            raise EvenrankError(
                f"{path} is damaged ({error}). Delete it, or build {table} again."
            ) from error
