"""Propose a commented settings file from an index's mapping."""

import json
import re
from collections.abc import Sequence

from opensearchpy import OpenSearch

from indexer.connection import explained
from reranker.config import COLUMNS, ClusterSettings
from reranker.engine.schema import NUMBER_TYPES, Schema, read_schema
from reranker.features import PLACEHOLDER

MOST_FEATURES = 12  # of each kind; every one adds to a search's time
SKEWED = 5  # the largest value, as a multiple of the mean
IDENTIFIER = re.compile(r"(^|[._])(id|uuid|key|url|docno)$|[a-z]Id$")
# A sum over fields cannot tell a whole match from scattered words; these can.
ACROSS_FIELDS = {
    "best_field": 'type = "best_fields"',
    "any_words": 'type = "cross_fields"',
    "all_words": 'type = "cross_fields", operator = "and"',
    "phrase": 'type = "phrase", lenient = true',  # some fields store no positions
}

TEMPLATE = """\
[cluster]
url = {url}
# Credentials come from EVENRANK_USER and EVENRANK_PASSWORD, or EVENRANK_API_KEY.

[server]
port = 9280  # point your application here

# [log]
# path = "impressions"  # record what is served, for `evenrank clicks` and `evenrank audit`

[indices.{index}]
group = {group}
window = 100  # hits considered
# Also: disparate_treatment, disparate_impact, individual, fa_ir, none.
constraint = "demographic_parity"
depth = 10  # ranks that count as seen
# tolerance = 0.2  # allow the four-fifths rule's gap
# shadow = true  # compute and log the fair order, but return the engine's
# model = "model.json"  # from `evenrank train`

# The search that `evenrank features` runs. Make it the one that your application sends.
query = {{ multi_match = {{ {query} }} }}

# What a model may learn from, beside the engine's own score. Remove any field that stands
# in for the group.
[indices.{index}.features]
{features}
"""


def starter_settings(cluster: ClusterSettings, index: str, groups: Sequence[str]) -> str:
    client = cluster.connect()
    schema = read_schema(client, index)
    for group in groups:
        schema.locate(group, "the group")
    usable = [
        name
        for name in sorted(schema.fields)
        if not name.startswith("_")
        and not (schema.is_subfield(name) or schema.is_nested(name) or IDENTIFIER.search(name))
        and not any(f"{group}.".startswith(f"{name}.") for group in groups)
        and name != schema.id_field
    ]
    texts = [name for name in usable if schema.types(name) <= {"text", "match_only_text"}]
    numbers = [n for n in usable if schema.types(n) <= NUMBER_TYPES and schema.has_doc_values(n)]
    skewed = _skewed(client, schema, numbers)
    searched = f"fields = {_quoted(texts[:MOST_FEATURES])}"
    matches = {name: f'{{ match = {{ {_key(name)} = "{PLACEHOLDER}" }} }}' for name in texts}
    across = {
        name: f'{{ multi_match = {{ query = "{PLACEHOLDER}", {options}, {searched} }} }}'
        for name, options in ACROSS_FIELDS.items()
        if texts and name not in usable
    }
    values = {name: f"{{ field = {_quoted(name)} }}" for name in numbers}
    values |= {name: f'{{ field = {_quoted(name)}, transform = "log1p" }}' for name in skewed}
    fields = f"fields = {_quoted(texts)}" if texts else "lenient = true"
    return TEMPLATE.format(
        url=_quoted(cluster.urls[0]),
        index=_key(index),
        group=_quoted(groups[0] if len(groups) == 1 else list(groups)),
        query=f'query = "{PLACEHOLDER}", type = "most_fields", {fields}',
        features="\n".join(
            f"{'# ' if position >= MOST_FEATURES else ''}{_key(_feature_name(name))} = {definition}"
            for kind in (matches, across, values)
            for position, (name, definition) in enumerate(kind.items())
        ),
    )


def _skewed(client: OpenSearch, schema: Schema, numbers: list[str]) -> list[str]:
    """Counts such as votes, where a few large values would swamp a linear model."""
    aggregations = {str(at): {"stats": {"field": name}} for at, name in enumerate(numbers)}
    with explained(client, f"summarise the numbers in {schema.index!r}"):
        response = client.search(index=schema.index, body={"size": 0, "aggs": aggregations})
    return [
        numbers[int(at)]
        for at, stats in response.get("aggregations", {}).items()
        if stats["count"] and stats["min"] >= 0 and stats["max"] > SKEWED * stats["avg"]
    ]


def _feature_name(field: str) -> str:
    return f"{field}_field" if field.lower().partition(".")[0] in COLUMNS else field


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _quoted(name)


def _quoted(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)  # JSON strings and arrays are valid TOML
