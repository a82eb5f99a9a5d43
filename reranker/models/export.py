"""Write a linear model in a form that runs inside the cluster."""

import json
from collections.abc import Mapping
from typing import Any

from indexer.errors import EvenrankError
from reranker.features import PLACEHOLDER, Definition
from reranker.models.engine_terms import Term, engine_terms
from reranker.models.model import Model


def to_rescore(
    model: Model, group_fields: Mapping[str, str] | None = None, window: int = 100
) -> dict[str, Any]:
    """The `rescore` part of a search body. `{{query}}` stands for the query's text."""
    engine_weight, (first, *rest) = engine_terms(model, group_fields or {})
    clauses = [_rescore(first.query, window, engine_weight, first.weight)]
    return {"rescore": clauses + [_rescore(term.query, window, 1, term.weight) for term in rest]}


def to_ltr_plugin(
    model: Model, group_fields: Mapping[str, str] | None = None, window: int = 100
) -> dict[str, Any]:
    """Three parts for the Learning to Rank plugin, each under the key that its request expects.

    The plugin cannot read the engine's own score, so that enters as the rescore's query weight.
    """
    engine_weight, terms = engine_terms(model, group_fields or {})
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
