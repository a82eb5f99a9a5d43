"""The manual's examples run, and its links and reference tables are whole."""

import json
import os
import re
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pytest

from benchmarks.load import free_port
from reranker import config
from reranker.audit import audit_log
from reranker.cli import COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HIRING = ROOT / "docs" / "hiring.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def is_shown(printed, shown):
    """Spacing does not matter, and `...` stands for any text."""
    pieces = (re.escape(" ".join(piece.split())) for piece in shown.split("..."))
    return bool(re.fullmatch(".*".join(pieces), " ".join(printed.split())))


def test_a_wrong_figure_in_the_manual_would_be_noticed():
    assert is_shown("ratio   0.98\n\nfair\n", "ratio 0.98\n...")
    assert not is_shown("ratio 0.98\n", "ratio 0.9\n")
    assert not is_shown("ratio 0.98\nfair\n", "ratio 0.98\n")


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    """What a ```python block prints must stand in a ```text block, the next one on the page."""
    monkeypatch.chdir(tmp_path)
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    names = {}
    for (language, code), (next_language, shown) in pairwise([*fenced, ("", "")]):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
            if printed := capsys.readouterr().out:
                assert next_language == "text", f"No ```text block shows:\n{printed}"
                assert is_shown(printed, shown), f"Shown:\n{shown}\nPrinted:\n{printed}"
    assert names.keys() > {"__builtins__"}


def test_the_hiring_guide_works_as_written(tmp_path, monkeypatch, engine_url, new_index_name):
    monkeypatch.chdir(tmp_path)
    exec(blocks(HIRING, "python")[0], {})
    index, port, admin = new_index_name(), free_port(), free_port()
    script = "".join(b for b in blocks(HIRING, "sh") if "evenrank cluster" not in b)
    own_ports = f"sed -i.bak 's/9280/{port}\\\nadmin_port = {admin}/'"
    for written, ours in {
        "http://127.0.0.1:9200": engine_url,
        ":9280/candidates": f":{port}/{index}",
        ":9281": f":{admin}",
        "--index candidates": f"--index {index}",
        "--out before.html": "--json before.json",
        "--out week.html": "--json week.json",
        "evenrank serve": f"{own_ports} evenrank.toml; evenrank serve",
    }.items():
        assert written in script
        script = script.replace(written, ours)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with (
        Path("output").open("w") as output,
        subprocess.Popen(["bash", "-ec", script], stdout=output, start_new_session=True) as shell,
    ):
        try:
            assert shell.wait(300) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
    # One draw may miss a share of one of three attributes. The week's verdict judges them all.
    assert re.search(r"X-Evenrank-Status: (fair|closest)$", Path("output").read_text(), re.M)
    before, week = (json.loads(Path(f"{n}.json").read_text()) for n in ("before", "week"))
    assert [one["finding"]["verdict"] for one in (before, week)] == ["gap", "no_gap"]
    assert (week["policy"]["shares"], len(week["selection"])) == ("matches", 4)
    assert "--ignore-unknown" in audit_log("impressions").failures()[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_every_setting_and_command_is_documented():
    page = ROOT / "docs" / "settings.md"
    assert config.parse_settings(tomllib.loads(blocks(page, "toml")[0])).index(None).features
    for section in ("Cluster", "Server", "Log", "Index"):
        for key in set(getattr(config, f"{section}Settings").__struct_fields__) - {"features"}:
            assert f"`{key}`" in page.read_text()
    manual = "".join(page.read_text() for page in PAGES)
    assert all(f"evenrank {command}" in manual for command in COMMANDS)


def test_help_and_the_proxy_load_no_heavy_library():
    def loaded(code):
        probe = f"import sys\ntry: {code}\nfinally: print(*sys.modules, file=sys.stderr)"
        return set(
            subprocess.run(
                [sys.executable, "-c", probe], capture_output=True, text=True
            ).stderr.split()
        )

    helped = loaded("from reranker.cli import main; main(['--help'])")
    assert "argparse" in helped and not helped & {"numpy", "opensearchpy"}
    serving = loaded("import reranker.proxy.process.workers")
    assert "aiohttp" in serving and not serving & {
        "pandas",
        "lightgbm",
        "pyarrow",
        "scipy.optimize",
    }
