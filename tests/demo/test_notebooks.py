"""Each notebook runs from top to bottom, and its figures bear out its text."""

from pathlib import Path

import matplotlib
import nbformat
import pytest

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"

pytestmark = pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")


def run(name):
    """In this process, which spares each a kernel's start and its imports."""
    matplotlib.use("agg")
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    names = {}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            assert not cell.outputs, "clear the outputs before committing"
            exec(compile(cell.source, f"{name} {cell.id}", "exec"), names)
    return names


def test_the_job_seekers_give_the_papers_figures():
    table = run("1-fair-exposure")["table"]
    assert table.loc[["sorted", "demographic_parity"], "utility"].tolist() == [3.8193, 3.8031]
    assert table.loc["disparate_treatment", "treatment ratio"] == 1


def test_gamma_closes_the_gap_and_then_overshoots(monkeypatch):
    monkeypatch.delenv("EVENRANK_DATA", raising=False)
    generated = run("2-deltr-gamma")["generated"]
    assert generated["ratio"].iloc[:-1].is_monotonic_increasing
    assert generated.loc["0", "ratio"] < 0.5 and generated.loc["100000", "ratio"] > 1.5
    assert generated.loc["auto", "ratio"] == pytest.approx(1, abs=0.15)
    assert generated.loc["auto", "nDCG"] > generated.loc["0", "nDCG"]


def test_the_papers_large_gamma_reaches_parity_for_law_students(public_data, monkeypatch):
    monkeypatch.setenv("EVENRANK_DATA", str(public_data))
    ratios = run("2-deltr-gamma")["law"]["ratio"]
    assert ratios[["0", "1000000"]].tolist() == pytest.approx([0.131 / 0.146, 0.139 / 0.140], 0.01)


def test_clicks_lead_to_a_fairer_and_better_search(engine_url, client, monkeypatch):
    monkeypatch.setenv("EVENRANK_URL", engine_url)
    names = run("3-clicks-to-fair-search")
    before, after = names["outcome"].itertuples()
    assert after.ndcg > before.ndcg + 0.1
    assert before.exposure_ratio < 0.8 < after.exposure_ratio
    assert not client.indices.get(index=f"{names['index']}*")


def test_the_ledger_is_fairer_to_sellers_and_cheaper_than_fairness_in_each_search():
    names = run("4-marketplace-ledger")
    plain, each, ledger = names["table"].itertuples()
    assert each.ndcg < ledger.ndcg < plain.ndcg and ledger.short < each.short < plain.short
    assert names["by_cost"]["ndcg"].is_monotonic_decreasing
    assert names["by_cost"]["short"].iloc[-1] < names["by_cost"]["short"].iloc[0]
