"""docs/api.md names what exists, with the parameters that it has."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import indexer
import reranker

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text()


def listed_calls():
    """(name, parameters or None) for each call in a first column. `.method` is the last class's."""
    owner = None
    for cell in re.findall(r"^\| (`.*?`) \|", PAGE, re.MULTILINE):
        for name, brackets in re.findall(r"`([\w.]+)(\(.*?\))?`", cell):
            if not name.startswith("."):
                owner, name = name, ""
            yield owner + name, re.findall(r"[\w.]+", brackets) if brackets else None


@pytest.mark.parametrize(("name", "listed"), list(listed_calls()), ids=lambda value: str(value))
def test_a_listed_call_exists_with_those_parameters(name, listed):
    found = pkgutil.resolve_name(name)
    if listed is None:
        return
    assert inspect.getdoc(found), "help() has nothing to say"
    real = dict(inspect.signature(found).parameters)
    real.pop("self", None)
    named = [parameter for parameter in listed if parameter != "..."]
    assert named == [parameter for parameter in real if parameter in named]
    for left_out in (real[parameter] for parameter in real if parameter not in named):
        assert "..." in listed, f"{left_out.name} is not listed"
        assert left_out.default is not left_out.empty or left_out.kind is left_out.VAR_KEYWORD


def test_every_name_at_the_top_of_a_package_is_listed():
    for package in (reranker, indexer):
        for name in package.__all__:
            assert f"`{package.__name__}.{name}" in PAGE
