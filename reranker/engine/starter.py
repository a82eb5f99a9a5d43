"""Propose a commented settings file from an index's mapping."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from opensearchpy import OpenSearch

from indexer.connection import explained
from reranker.config import COLUMNS, DEFAULT_FILE, ClusterSettings, IndexSettings
from reranker.engine.counts import count_groups
from reranker.engine.groups import GroupCounts
from reranker.engine.hits import WindowReader
from reranker.engine.keys import IDENTIFIER, SAMPLE_SIZE, FoundKey, find_key
from reranker.engine.outside import load_outside_groups
from reranker.engine.schema import NUMBER_TYPES, Schema, read_schema
from reranker.features import PLACEHOLDER

log = logging.getLogger(__name__)

MAX_GROUPS_ON_A_PAGE = 10  # with more, a page of ten cannot even hold one of each
MAX_FEATURES = 12  # of each kind; every one adds to a search's time
SKEWED = 5  # the largest value, as a multiple of the mean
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
{group}
{key}window = 100  # hits considered
depth = 10  # ranks that count as seen
{scope}
# shadow = true  # compute and log the fair order, but return the engine's
# model = "model.json"  # from `evenrank train`

# The search that `evenrank features` runs. Make it the one that your application sends.
query = {{ multi_match = {{ {query} }} }}

# What a model may learn from, beside the engine's own score. Remove any field that stands
# in for the group.
[indices.{index}.features]
{features}
"""

EACH_SEARCH = """\
# Every group gets its share of every rank. Groups too small for one search get it over traffic.
# Also: demographic_parity, disparate_treatment, disparate_impact, individual, fa_ir, none.
constraint = "proportional"
# tolerance = 0.2  # allow the four-fifths rule's gap"""
ALL_TRAFFIC = """\
# {why}
# Where each search has to be fair by itself, as in hiring, use fewer groups and scope = "query".
scope = "traffic"  # each group gets its share of exposure over all searches
due = "best_hit"  # only a group's best hit earns it a share, so copies gain nothing
max_cost = 0.02  # no search gives up more than 2% of its relevance
tolerance = 0.5  # a group is lifted only while it has under half of its share
# With a model, prefer constraint = "disparate_treatment", max_cost = 0.05 and tolerance = 0.2.
# max_per_page = 3  # no group fills a page
# newcomers = {{ field = "listed_at", within = "30d", impressions = 100 }}  # a start for each"""


def starter_settings(
    cluster: ClusterSettings,
    index: str,
    groups: Sequence[str],
    groups_from: Path | None = None,
    destination: Path = DEFAULT_FILE,
) -> str:
    """The text of a settings file. What it chooses for the user's sake, it logs with the reason.

    Args:
        cluster: where the index is.
        index: the index or alias that is searched.
        groups: the attributes that hold the groups.
        groups_from: a table that holds those attributes, if the index does not.
        destination: where the file will be, since its paths are relative to that.
    """
    client = cluster.connect()
    schema = read_schema(client, index)
    group_lines = f"group = {_quoted(groups[0] if len(groups) == 1 else list(groups))}"
    outside = None
    if groups_from:
        settings = IndexSettings(group=list(groups), groups_from=str(groups_from))
        outside = load_outside_groups(settings, cluster)
        relative = os.path.relpath(groups_from.resolve(), destination.resolve().parent)
        group_lines += f"\ngroups_from = {_quoted(relative)}"
    reader = WindowReader(schema, groups, {}, outside=outside)
    counts = count_groups(client, reader)
    with explained(client, f"summarise the fields of {index!r}"):
        key = None if schema.id_field else find_key(client, reader)
        identifiers = [schema.id_field, key and key.field]
        usable = [name for name in _usable_fields(schema, groups) if name not in identifiers]
        texts = [name for name in usable if schema.types(name) <= {"text", "match_only_text"}]
        kinds = [*_text_features(texts, usable), _number_features(client, schema, usable)]
    lines = [
        f"{'# ' if position >= MAX_FEATURES else ''}{_feature_line(name, definition)}"
        for kind in kinds
        for position, (name, definition) in enumerate(kind.items())
    ]
    # A keyword, such as a postcode, is the likeliest stand-in for the group: the user decides.
    keywords = [name for name in usable if schema.types(name) == {"keyword"}][:MAX_FEATURES]
    lines += [f"# {_feature_line(name, f'{{ field = {_quoted(name)} }}')}" for name in keywords]
    fields = f"fields = {_quoted(texts)}" if texts else "lenient = true"
    return TEMPLATE.format(
        url=_quoted(cluster.urls[0]),
        index=_toml_key(index),
        group=group_lines,
        key=_key_line(key),
        scope=_scope_lines(counts),
        query=f'query = "{PLACEHOLDER}", type = "most_fields", {fields}',
        features="\n".join(lines),
    )


def _key_line(key: FoundKey | None) -> str:
    if key is None:
        return ""
    checked = "" if key.is_proven else f" of a sample of {SAMPLE_SIZE}"
    return (
        f"key = {_quoted(key.field)}  # unique to each document{checked}; makes searches faster\n"
    )


def _scope_lines(counts: Mapping[str, GroupCounts]) -> str:
    attribute = max(counts, key=lambda name: len(counts[name].documents))
    groups = len(counts[attribute].documents)
    if groups <= MAX_GROUPS_ON_A_PAGE:
        return EACH_SEARCH
    how_many = f"{groups:,}" if counts[attribute].is_complete else f"at least {groups:,}"
    why = (
        f"{_quoted(attribute)} has {how_many} groups. A share of every search for each would "
        "bury the best matches."
    )
    log.info('%s So the settings share out all traffic instead: scope = "traffic".', why)
    return ALL_TRAFFIC.format(why=why)


def _usable_fields(schema: Schema, groups: Sequence[str]) -> list[str]:
    return [
        name
        for name in schema.names
        if not (schema.is_subfield(name) or schema.is_nested(name) or IDENTIFIER.search(name))
        and not any(f"{group}.".startswith(f"{name}.") for group in groups)
    ]


def _text_features(texts: list[str], taken: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """A match on each field, and matches across them under names that are not `taken`."""
    searched = f"fields = {_quoted(texts[:MAX_FEATURES])}"
    each = {name: f'{{ match = {{ {_toml_key(name)} = "{PLACEHOLDER}" }} }}' for name in texts}
    across = {
        name: f'{{ multi_match = {{ query = "{PLACEHOLDER}", {options}, {searched} }} }}'
        for name, options in ACROSS_FIELDS.items()
        if texts and name not in taken
    }
    return each, across


def _number_features(client: OpenSearch, schema: Schema, usable: list[str]) -> dict[str, str]:
    numbers = [n for n in usable if schema.types(n) <= NUMBER_TYPES and schema.has_doc_values(n)]
    features = {name: f"{{ field = {_quoted(name)} }}" for name in numbers}
    for name in _skewed(client, schema, numbers):
        features[name] = f'{{ field = {_quoted(name)}, transform = "log1p" }}'
    return features


def _skewed(client: OpenSearch, schema: Schema, numbers: list[str]) -> list[str]:
    """Counts such as votes, where a few large values would swamp a linear model."""
    aggregations = {str(at): {"stats": {"field": name}} for at, name in enumerate(numbers)}
    response = schema.search(client, {"size": 0, "aggs": aggregations})
    return [
        numbers[int(at)]
        for at, stats in response.get("aggregations", {}).items()
        if stats["count"] and stats["min"] >= 0 and stats["max"] > SKEWED * stats["avg"]
    ]


def _feature_line(field: str, definition: str) -> str:
    name = f"{field}_field" if field.lower().partition(".")[0] in COLUMNS else field
    return f"{_toml_key(name)} = {definition}"


def _toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _quoted(name)


def _quoted(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)  # JSON strings and arrays are valid TOML
