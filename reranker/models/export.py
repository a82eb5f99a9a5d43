"""Write a linear model as a weighted sum of queries, which the cluster scores by itself."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from indexer.basics.groups import group_key
from indexer.errors import EvenrankError
from reranker.features import (
    ENGINE_SCORE,
    PLACEHOLDER,
    Definition,
    FieldFeature,
    QueryFeature,
    fill,
    parse_feature,
)
from reranker.models.inputs import GroupInputs, category_name
from reranker.models.linear import Linear
from reranker.models.model import Model

# The constant term keeps scores positive for inputs this many deviations from their mean.
DEVIATIONS = 10

# The rules of `Model.predict`, in Painless. Field and group names arrive as parameters, so they
# never become code, and the engine compiles the script once.
_SOURCE = """
double sum = 0;
for (def f : params.fields) {
  def values = doc[f.field];
  if (values.size() == 0) { continue; }
  def v = values[0];
  double x = v instanceof Number ? v.doubleValue()
    : v instanceof Boolean ? (v ? 1.0 : 0.0) : (double) v.toInstant().toEpochMilli();
  if (f.transform == 'log1p') { x = Math.log1p(Math.max(x, 0.0)); }
  if (f.transform == 'sqrt') { x = Math.sqrt(Math.max(x, 0.0)); }
  sum += f.slope * (x - f.mean);
}
for (def c : params.categories) {
  def values = doc[doc.containsKey(c.field + '.keyword') ? c.field + '.keyword' : c.field];
  sum += c.base;
  if (values.size() > 0) { sum += c.slopes.getOrDefault(values[0].toString().trim(), 0.0); }
}
for (def g : params.groups) {
  Set names = new HashSet();
  for (def value : doc[doc.containsKey(g.field + '.keyword') ? g.field + '.keyword' : g.field]) {
    for (String part : value.toString().splitOnToken('|')) {
      String name = part.trim();
      while (name.contains('  ')) { name = name.replace('  ', ' '); }
      def key = g.caseless.getOrDefault(name.toLowerCase(Locale.ROOT), name);
      if (name != '') { names.add(g.exact.getOrDefault(name, key)); }
    }
  }
  boolean known = !g.complete && !names.isEmpty();
  for (def name : names) {
    if (g.slopes.containsKey(name)) { known = true; sum += g.slopes[name]; }
  }
  if (known) { sum += g.base; }
}
return Math.max(params.sign * sum, 0.0);
"""
SCRIPT = " ".join(map(str.strip, _SOURCE.strip().splitlines()))


@dataclass(frozen=True)
class Term:
    name: str
    weight: float
    query: Definition


def to_rescore(
    model: Model, group_fields: Mapping[str, str] | None = None, window: int = 100
) -> dict[str, Any]:
    """A linear model as native rescore clauses, whose sum is its score plus a constant.

    Args:
        model: a linear model whose features have definitions.
        group_fields: the index's field for each group attribute that the model reads.
        window: how many hits each shard rescores.

    Returns:
        The `rescore` part of a search body. Put the query's text in it with `features.fill`.
    """
    engine_weight, (first, *rest) = _engine_terms(model, group_fields or {})
    clauses = [_rescore(first.query, window, engine_weight, first.weight)]
    return {"rescore": clauses + [_rescore(term.query, window, 1, term.weight) for term in rest]}


def to_ltr_plugin(
    model: Model, group_fields: Mapping[str, str] | None = None, window: int = 100
) -> dict[str, Any]:
    """A linear model for the Learning to Rank plugin. The arguments are those of `to_rescore`.

    Returns:
        The `featureset`, the `model` and the `rescore`, each under the key that its request
        expects. The plugin cannot read the engine's score, so that is the rescore's query weight.
    """
    engine_weight, terms = _engine_terms(model, group_fields or {})
    name = f"evenrank-{model.version}"
    weights = json.dumps({term.name: term.weight for term in terms})
    search = {"sltr": {"model": name, "params": {"query": PLACEHOLDER}}}
    return {
        "featureset": {"name": name, "features": list(map(_plugin_feature, terms))},
        "model": {"name": name, "model": {"type": "model/linear", "definition": weights}},
        "rescore": _rescore(search, window, engine_weight, 1),
    }


def _rescore(query: Definition, window: int, so_far: float, weight: float) -> dict[str, Any]:
    weights = {"query_weight": so_far, "rescore_query_weight": weight, "score_mode": "total"}
    return {"window_size": window, "query": {"rescore_query": query, **weights}}


def _plugin_feature(term: Term) -> dict[str, Any]:
    text = json.dumps(term.query)
    if "{{" in text.replace(PLACEHOLDER, ""):
        raise EvenrankError(
            f"The feature {term.name!r} holds '{{{{' outside {PLACEHOLDER}, which the plugin would "
            "read as a template. Use --to rescore."
        )
    # The plugin pastes the text in as it is, where `fill` escapes it for a clause with a syntax.
    if fill(term.query, "(") != json.loads(text.replace(PLACEHOLDER, "(")):
        raise EvenrankError(
            f"The feature {term.name!r} puts {PLACEHOLDER} into a clause with its own syntax, such "
            "as query_string. The plugin would not escape the text, so scores would differ and "
            "some searches would fail. Use --to rescore, or define it with match or multi_match."
        )
    return {
        "name": term.name,
        "params": ["query"] if PLACEHOLDER in text else [],
        "template_language": "mustache",
        "template": term.query,
    }


def _engine_terms(model: Model, group_fields: Mapping[str, str]) -> tuple[float, list[Term]]:
    """The weight of the engine's own score, and the other terms.

    Their sum is the model's score plus a constant. `group_fields` maps attributes to fields.
    """
    linear = model.linear
    if linear is None or model.trees:
        raise EvenrankError(
            f"The model holds {len(model.trees)} trees, and only a linear model can be exported. "
            "Serve it with `evenrank serve`, or train with --method deltr and no --feature-model."
        )
    engine_weight, constant = 0.0, 0.0
    terms, fields = [], []
    for at, name in enumerate(model.numeric_features):
        slope, mean = float(linear.slopes[at]), linear.means[at]
        if name == ENGINE_SCORE:
            engine_weight = slope
        elif slope == 0:
            continue
        else:
            feature = _feature(model, name)
            if isinstance(feature, FieldFeature):
                where = {"field": feature.field, "transform": feature.transform}
                fields.append(where | {"slope": slope, "mean": mean})
                constant += DEVIATIONS * abs(linear.weights[at])
                continue
            terms.append(Term(name, slope, feature.clause))
        constant += max(-slope, 0) * (mean + DEVIATIONS * linear.scales[at])
    first = len(model.numeric_features)
    categories = [
        _category_parameters(model, name, linear, first)
        for name in sorted(model.categorical_features)
    ]
    groups, at = [], first + len(model.category_inputs)
    for inputs in model.group_inputs:
        groups.append(_group_parameters(inputs, linear, at, group_fields))
        at += len(inputs.groups)
    constant += float(abs(linear.slopes[first:]).sum())
    if fields or categories or groups:
        parameters = {"fields": fields, "categories": categories, "groups": groups}
        # A query's score cannot be negative, so one term adds the sum and another subtracts it.
        terms += [
            Term(name, sign, _script(parameters | {"sign": sign}))
            for name, sign in (("evenrank_raise", 1.0), ("evenrank_lower", -1.0))
        ]
    return engine_weight, [Term("evenrank_constant", constant, {"match_all": {}}), *terms]


def _feature(model: Model, name: str) -> FieldFeature | QueryFeature:
    if name not in model.provenance.definitions:
        raise EvenrankError(
            f"The model does not say how the engine computes the feature {name!r}. Define it in "
            "the settings under [indices.NAME.features], or train on a table from "
            "`evenrank features`."
        )
    return parse_feature(name, model.provenance.definitions[name])


def _category_parameters(model: Model, name: str, linear: Linear, first: int) -> dict[str, Any]:
    feature = _feature(model, name)
    if not isinstance(feature, FieldFeature):
        raise EvenrankError(f"The feature {name!r} is categorical, so define it by a `field`.")
    slopes: dict[str, float] = defaultdict(float)
    base = 0.0
    for at, one in enumerate(model.category_inputs, first):
        if one.feature == name:
            base -= float(linear.slopes[at] * linear.means[at])
            for value in one.values:
                slopes[value] += float(linear.slopes[at])
    # The engine prints a boolean as a word, and a numeric field's code 3 as 3.0.
    spellings = {f"{value}.0": value for value in slopes if value.lstrip("-").isdecimal()}
    spellings |= {word: str(category_name(word)) for word in ("true", "false", "True", "False")}
    others = {spelling: slopes[value] for spelling, value in spellings.items() if value in slopes}
    return {"field": feature.field, "slopes": others | slopes, "base": base}


def _group_parameters(
    inputs: GroupInputs, linear: Linear, first: int, group_fields: Mapping[str, str]
) -> dict[str, Any]:
    if inputs.attribute not in group_fields:
        raise EvenrankError(
            f"The model reads the group attribute {inputs.attribute!r}, and its field in the index "
            "is not known. Name it with --group FIELD, or train with --colorblind."
        )
    span = slice(first, first + len(inputs.groups))
    keys = [str(group_key(group)) for group in inputs.groups]
    spellings = {
        spelling: key
        for group, key in zip(inputs.groups, keys, strict=True)
        # A numeric field gives the code 1 as 1.0.
        for spelling in (group, key, group.upper(), group.title(), group.capitalize(), f"{key}.0")
        if group_key(spelling) == key
    }
    # Where digits touch letters, another case may be another id: aB3 is not ab3.
    exact = {one: key for one, key in spellings.items() if re.search(r"(?i)\d[a-z]|[a-z]\d", key)}
    return {
        "field": group_fields[inputs.attribute],
        "complete": inputs.complete,
        "slopes": dict(zip(keys, linear.slopes[span].tolist(), strict=True)),
        "exact": exact,
        "caseless": {one.lower(): key for one, key in spellings.items() if one not in exact},
        "base": -float(linear.slopes[span] @ linear.means[span]),
    }


def _script(parameters: dict[str, Any]) -> Definition:
    script = {"source": SCRIPT, "params": parameters}
    return {"script_score": {"query": {"match_all": {}}, "script": script}}
