"""The index's schema: what the survey found, under whatever the user has laid down."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from indexer.errors import EvenrankError
from indexer.loading.survey import MAX_FIELDS, Field

log = logging.getLogger(__name__)

Json = dict[str, Any]

DEFAULT_ANALYZER = "english"
WHOLE_TYPES = ("long", "integer", "short", "byte", "unsigned_long")
TYPED = (*WHOLE_TYPES, "double", "float", "half_float", "scaled_float", "boolean", "date")

_KEYWORD = {"type": "keyword", "ignore_above": 256}
_DATE_FORMAT = (
    "strict_date_optional_time||uuuu-MM-dd HH:mm[:ss][.SSSSSSSSS][.SSSSSS][.SSS][XXX][XX]"
)
# An index reports these, but a new one cannot be given them.
_REPORTED_SETTINGS = ("uuid", "creation_date", "provided_name", "version.")
_MAPPING_KEYS = {"properties", "dynamic", "dynamic_templates", "_source", "_meta"}


def split_definition(definition: Mapping[str, Any] | None) -> tuple[Json, Json]:
    """(settings, mappings) from a create-index body, its mappings alone, or `GET /index`."""
    body = deepcopy(dict(definition or {}))
    if len(body) == 1:  # `GET /index` puts the body under the index's name
        [inner] = body.values()
        if isinstance(inner, dict) and "mappings" in inner:
            body = inner
    if body.keys() & _MAPPING_KEYS:
        body = {"mappings": body}
    settings, mappings = body.get("settings", {}), body.get("mappings", {})
    known = body.keys() <= {"settings", "mappings", "aliases"}
    if not (known and isinstance(settings, dict) and isinstance(mappings, dict)):
        raise EvenrankError(
            'A mapping looks like {"mappings": {"properties": {...}}, "settings": {...}}, '
            f"but this one has the keys {', '.join(body)}."
        )
    flat = {name.removeprefix("index."): value for name, value in _flat(settings)}
    return {k: v for k, v in flat.items() if not k.startswith(_REPORTED_SETTINGS)}, mappings


def settings_to_try(given: Json) -> list[Json]:
    """The index's settings, then the same less those of ours that managed services refuse."""
    # One replica where there is a second node for it, so that a single node stays green.
    replicas = {} if "number_of_replicas" in given else {"auto_expand_replicas": "0-1"}
    width = {"mapping.total_fields.limit": 4 * MAX_FIELDS}  # subfields count too
    return [optional | given for optional in (replicas | width, width, {})]


def mapped_fields(mappings: Json, prefix: str = "") -> dict[str, Json]:
    """Every field of a mapping, by dotted path."""
    properties = mappings.get("properties", {})
    if not isinstance(properties, dict) or not all(type(p) is dict for p in properties.values()):
        raise EvenrankError('In a mapping, each of the "properties" looks like {"type": "text"}.')
    fields = {}
    for name, definition in properties.items():
        fields[prefix + name] = definition
        fields |= mapped_fields(definition, f"{prefix}{name}.")
    return fields


def closed_paths(mappings: Json) -> set[str]:
    """The fields whose insides the mapping has settled, such as a geo_point or a stored object."""
    return {
        path
        for path, definition in mapped_fields(mappings).items()
        if definition.get("type", "object") not in ("object", "nested")
        or definition.get("enabled") in (False, "false")
        or not _is_open(definition)
    }


def complete(
    given: Json,
    fields: Mapping[str, Field],
    *,
    groups: Sequence[str],
    id_field: str | None,
    analyzer: str | None,
) -> Json:
    """`given`, with a definition for each field that it leaves open."""
    mappings = deepcopy(given)
    known = mapped_fields(given)
    wanted: dict[str, Json] = {path: {"type": "keyword"} for path in (id_field, *groups) if path}
    for path, field in fields.items():
        if path in known:
            _check_fit(path, known[path], field, is_group=path in groups)
        elif path not in wanted and field.kind and _is_open(given):
            wanted[path] = _definition(path, field, analyzer)
    # A field goes in before those inside it, so that a clash is seen in any order of columns.
    for path, definition in sorted(wanted.items(), key=lambda item: item[0].rstrip(".").count(".")):
        if path not in known:
            _insert(mappings, path, definition, fields)
    return mappings


def for_later_fields(analyzer: str | None) -> Json:
    """The same types for fields that other programs add to the index."""
    types = {"string": _text(analyzer), "long": {"type": "double"}, "double": {"type": "double"}}
    return {
        "dynamic_templates": [
            {f"evenrank_{found}": {"match_mapping_type": found, "mapping": mapping}}
            for found, mapping in types.items()
        ]
    }


def _is_open(mappings: Json) -> bool:
    """Whether the user has left the handling of unlisted fields to us."""
    templates = [name for template in mappings.get("dynamic_templates", []) for name in template]
    ours = all(name.startswith("evenrank_") for name in templates)
    return ours and mappings.get("dynamic", True) in (True, "true")


def _text(analyzer: str | None) -> Json:
    analysis = {"analyzer": analyzer} if analyzer else {}
    return {"type": "text", **analysis, "fields": {"keyword": _KEYWORD}}


def _definition(path: str, field: Field, analyzer: str | None) -> Json:
    if field.kind == "code":
        return dict(_KEYWORD)
    if field.kind != "text":
        definition: Json = {"type": field.kind}
        if field.kind == "date":
            definition |= {"format": _DATE_FORMAT, "ignore_malformed": True}
        elif field.quoted and field.kind != "object":  # "N/A" among numbers
            definition["ignore_malformed"] = True
        return definition
    definition = _text(analyzer)
    if field.has_numbers:
        definition["fields"]["number"] = {"type": "double", "ignore_malformed": True}
    if field.doubt:
        numbers = f" Its numbers are in '{path}.number'." if field.has_numbers else ""
        log.warning("%r is indexed as text: %s.%s", path, field.doubt, numbers)
    return definition


def _check_fit(path: str, definition: Json, field: Field, *, is_group: bool) -> None:
    kind = definition.get("type")
    if is_group and kind == "text" and "fields" not in definition:
        raise EvenrankError(
            f"The mapping makes the group {path!r} text, which cannot be counted. "
            'Make it {"type": "keyword"}.'
        )
    if kind in WHOLE_TYPES and field.decimals:
        log.warning("%r is mapped as %s, so searches will not see its decimals.", path, kind)


def _insert(mappings: Json, path: str, definition: Json, fields: Mapping[str, Field]) -> None:
    *parents, name = path.rstrip(".").split(".")
    if not all(map(str.strip, [*parents, name])):
        return  # the engine rejects the documents that have such a name, and takes the rest
    for parent in parents:
        mappings = mappings.setdefault("properties", {}).setdefault(parent, {})
        if mappings.get("type", "object") not in ("object", "nested"):
            if path.rpartition(".")[0] in fields and dict in fields[path.rpartition(".")[0]].types:
                return  # most documents have a plain value there; the engine rejects the others
            raise EvenrankError(
                f"The field {path!r} would lie inside {parent!r}, which holds plain values: "
                "engines read a dot in a name as a path. Rename one of the two."
            )
    mappings.setdefault("properties", {}).setdefault(name, {}).update(definition)


def _flat(settings: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
