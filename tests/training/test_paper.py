import pytest
from numpy.testing import assert_allclose

from benchmarks.paper import PUBLISHED_METHODS, SETTINGS, compare


@pytest.mark.parametrize("name", SETTINGS)
def test_the_published_figures_are_reproduced(public_data, name):
    setting = SETTINGS[name]
    ours = compare(public_data / "deltr", setting, baselines=False)
    for method, exposures, tau in zip(
        PUBLISHED_METHODS, setting.exposures, setting.taus, strict=True
    ):
        assert_allclose(ours[method][:2], exposures, atol=0.012 if "W3C" in name else 0.002, rtol=0)
        assert tau is None or ours[method][2] == pytest.approx(tau, abs=0.005)
    protected, others, _ = ours["DELTR, γ auto"]
    if "W3C" not in name:
        assert 0.95 <= protected / others <= 1.05
