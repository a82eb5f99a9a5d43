"""Write a linear model as a weighted sum of queries, which the cluster scores by itself."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from indexer.basics.groups import group_key
from indexer.errors import EvenrankError
from reranker.features import ENGINE_SCORE, PLACEHOLDER, Definition, FieldFeature, parse_feature
from reranker.models.inputs import GroupInputs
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
for (def g : params.groups) {
  Set names = new HashSet();
  for (def value : doc[doc.containsKey(g.field + '.keyword') ? g.field + '.keyword' : g.field]) {
    for (String part : value.toString().splitOnToken('|')) {
      String name = part.trim().toLowerCase(Locale.ROOT);
      while (name.contains('  ')) { name = name.replace('  ', ' '); }
      if (name != '') { names.add(g.spellings.getOrDefault(name, name)); }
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
    """The `rescore` part of a search body. `{{query}}` stands for the query's text."""
    engine_weight, (first, *rest) = _engine_terms(model, group_fields or {})
    clauses = [_rescore(first.query, window, engine_weight, first.weight)]
    return {"rescore": clauses + [_rescore(term.query, window, 1, term.weight) for term in rest]}


def to_ltr_plugin(
    model: Model, group_fields: Mapping[str, str] | None = None, window: int = 100
) -> dict[str, Any]:
    """Three parts for the Learning to Rank plugin, each under the key that its request expects.

    The plugin cannot read the engine's own score, so that enters as the rescore's query weight.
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
    for at, name in enumerate(model.feature_names):
        slope, mean = float(linear.slopes[at]), linear.means[at]
        if name == ENGINE_SCORE:
            engine_weight = slope
        elif slope == 0:
            continue
        elif isinstance(feature := parse_feature(name, _definition(model, name)), FieldFeature):
            where = {"field": feature.field, "transform": feature.transform}
            fields.append(where | {"slope": slope, "mean": mean})
            constant += DEVIATIONS * abs(linear.weights[at])
            continue
        else:
            terms.append(Term(name, slope, feature.clause))
        constant += max(-slope, 0) * (mean + DEVIATIONS * linear.scales[at])
    groups, at = [], len(model.feature_names)
    for inputs in model.group_inputs:
        groups.append(_group_parameters(inputs, linear, at, group_fields))
        constant += float(abs(linear.slopes[at : at + len(inputs.groups)]).sum())
        at += len(inputs.groups)
    if fields or groups:
        # A query's score cannot be negative, so one term adds the sum and another subtracts it.
        terms += [
            Term(name, sign, _script({"fields": fields, "groups": groups, "sign": sign}))
            for name, sign in (("evenrank_raise", 1.0), ("evenrank_lower", -1.0))
        ]
    return engine_weight, [Term("evenrank_constant", constant, {"match_all": {}}), *terms]


def _definition(model: Model, name: str) -> Definition:
    if name not in model.provenance.definitions:
        raise EvenrankError(
            f"The model does not say how the engine computes the feature {name!r}. Define it in "
            "the settings under [indices.NAME.features], or train on a table from "
            "`evenrank features`."
        )
    return model.provenance.definitions[name]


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
        for spelling in (group.lower(), f"{key}.0")  # a numeric field gives the code 1 as 1.0
        if spelling != key and group_key(spelling) == key
    }
    return {
        "field": group_fields[inputs.attribute],
        "complete": inputs.complete,
        "slopes": dict(zip(keys, linear.slopes[span].tolist(), strict=True)),
        "spellings": spellings,
        "base": -float(linear.slopes[span] @ linear.means[span]),
    }


def _script(parameters: dict[str, Any]) -> Definition:
    script = {"source": SCRIPT, "params": parameters}
    return {"script_score": {"query": {"match_all": {}}, "script": script}}
