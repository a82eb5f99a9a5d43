import pytest

from indexer.errors import EvenrankError
from reranker.config import load_settings
from reranker.features import fill, searched_fields

INDEX = '[indices.jobs]\ngroup = "gender"\n'


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "settings.toml").write_text(text, encoding)
    return load_settings(tmp_path / "settings.toml")


def test_the_group_is_the_only_required_key(tmp_path):
    settings = load(tmp_path, INDEX, "utf-8-sig")
    options = settings.index(None).options
    assert (settings.server.host, settings.server.port) == ("127.0.0.1", 9280)
    assert (settings.index("jobs").window, options["depth"]) == (100, 10)
    assert options["constraint"] == "proportional"


def test_files_are_found_beside_the_settings(tmp_path):
    (tmp_path / "seen.json").write_text(f'{{"attention": {[1.0] * 12}}}')
    index = load(tmp_path, INDEX + 'model = "m.json"\nattention = "seen.json"').index(None)
    assert index.model == tmp_path / "m.json"
    assert (index.options["attention"], index.options["depth"]) == ([1.0] * 12, 12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            INDEX + "windw = 5",
            r"\[indices.jobs\] has the unknown key 'windw'. Did you mean 'window'",
        ),
        ("[clustr]", "Did you mean 'cluster'"),
        ("server = 1", r"\[server\] must be a table"),
        ("[indices.jobs]", r"\[indices.jobs\].*`group`"),
        (INDEX + 'window = "many"', "Expected `int`.*`window`"),
        (INDEX + "window = 10001", "<= 10000"),
        (INDEX + "model = 3", "`model`"),
        (INDEX + "group = \n", "line 3"),
        (INDEX + 'attention = "absent.json"', "absent.json"),
        (INDEX + 'features.n = { field = "n", transform = "log" }', "Did you mean 'log1p'"),
        (INDEX + 'features.n = { fild = "n" }', "must be one query clause"),
        (INDEX + 'features.score = { field = "n" }', "rename the feature 'score'"),
        (INDEX + 'features.n.script_score.script = "{{query}}"', "would run as code"),
        (INDEX + 'features.n.script.script.source = "{{query}}"', "would run as code"),
        ('[cluster]\nurl = "localhost:9200"', "must look like"),
        ('[cluster]\nurl = "http://me:hunter2@127.0.0.1"', "EVENRANK_PASSWORD"),
        ('[log]\npath = "a"\nindex = "b"', "not both"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(EvenrankError, match=message) as raised:
        load(tmp_path, text)
    assert "settings.toml" in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_the_query_stays_text():
    text = 'a"}, "x": {{query}} gender:f OR \\'
    assert fill({"match": {"title": "{{query}}"}}, text) == {"match": {"title": text}}
    escaped = fill({"query_string": {"query": "title:({{query}})"}}, "x) OR gender:(f")
    assert escaped["query_string"]["query"] == r"title:(x\) \OR gender\:\(f)"


@pytest.mark.parametrize("field", ["source", "script"])
def test_a_field_may_be_named_like_a_script(tmp_path, field):
    settings = load(tmp_path, INDEX + f'features.n.match.{field} = "{{{{query}}}}"')
    assert list(searched_fields(settings.index(None).features["n"])) == [field]


def test_a_lone_field_needs_no_list():
    assert list(searched_fields({"multi_match": {"fields": "title^2"}})) == ["title"]
