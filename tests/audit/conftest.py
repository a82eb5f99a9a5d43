import json

import pytest


@pytest.fixture
def audit(evenrank, tmp_path):
    """Run `evenrank audit`, and read its JSON and its page."""

    def run(*arguments):
        done = evenrank("audit", *arguments, "--out", "report.html", "--json", "figures.json")
        if done.code != 1:
            done.figures = json.loads((tmp_path / "figures.json").read_text())
            done.page = (tmp_path / "report.html").read_text()
            assert "</html>" in done.page
        return done

    return run
