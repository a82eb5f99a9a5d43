"""`evenrank export`: write a linear model in a form that runs inside the cluster."""

import argparse
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from indexer.errors import EvenrankError
from reranker.cli import options

if TYPE_CHECKING:
    from reranker.config import Settings
    from reranker.models import Model

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a linear model from `evenrank train`")
    add(
        "--to",
        required=True,
        choices=["rescore", "ltr-plugin"],
        help="native rescore clauses, or a feature set and model for the Learning to Rank plugin",
    )
    add("--query", metavar="TEXT", help="fill {{query}} in the rescore with this text")
    add("--window", type=int, metavar="N", help="hits per shard (default: the settings', or 100)")
    add("--group", metavar="FIELD", help="the group's field (default: the settings')")
    add("--index", metavar="NAME", help="which index of the settings, if they have several")
    options.add_config_option(parser)


def run(arguments: argparse.Namespace) -> None:
    import msgspec

    from reranker.config import MAX_WINDOW, IndexSettings
    from reranker.features import fill
    from reranker.models import load_model
    from reranker.models.export import to_ltr_plugin, to_rescore

    model = load_model(arguments.model)
    settings = options.settings(arguments, required=bool(arguments.index))
    index = settings.index(arguments.index) if settings.indices else IndexSettings(group=[])
    window = index.window if arguments.window is None else arguments.window
    if not 1 <= window <= MAX_WINDOW:
        raise EvenrankError(f"--window must be from 1 to {MAX_WINDOW:,}, not {window}.")
    undefined = set(model.feature_names) - set(model.provenance.definitions)
    missing = undefined & set(index.features)
    if missing:
        definitions = model.provenance.definitions | {n: index.features[n] for n in sorted(missing)}
        provenance = msgspec.structs.replace(model.provenance, definitions=definitions)
        model = msgspec.structs.replace(model, provenance=provenance)
    fields = _group_fields(model, [arguments.group] if arguments.group else index.groups)
    export = to_rescore if arguments.to == "rescore" else to_ltr_plugin
    exported = export(model, fields, window)
    if settings.indices:
        _check_fields(model, list(fields.values()), settings, settings.index_name(arguments.index))
    if arguments.query is not None:
        exported["rescore"] = fill(exported["rescore"], arguments.query)
    print(json.dumps(exported, indent=2))


def _group_fields(model: "Model", fields: list[str]) -> dict[str, str]:
    attributes = [inputs.attribute for inputs in model.group_inputs]
    if len(attributes) == len(fields) == 1:
        return {attributes[0]: fields[0]}
    # With several attributes, each is named after its field.
    return {name: name for name in attributes if name != "group" or name in fields}


def _check_fields(model: "Model", groups: list[str], settings: "Settings", index: str) -> None:
    """Refuse fields that a script cannot read. One inside `nested` would look empty to it."""
    from reranker.engine.schema import read_schema
    from reranker.features import FieldFeature, parse_feature

    features = [parse_feature(*item) for item in model.provenance.definitions.items()]
    fields = [feature.field for feature in features if isinstance(feature, FieldFeature)] + groups
    try:
        schema = read_schema(settings.cluster.connect(), index) if fields else None
    except EvenrankError as error:
        log.warning("The model's fields were not checked against the index. %s", error)
        return
    for field in fields:
        if schema and schema.locate(field, "read by the model").in_source:
            raise EvenrankError(
                f"In index {index!r}, the field {field!r} is nested or has no doc values, so a "
                "rescore cannot read it. Map it with doc values, or use `evenrank serve`."
            )
