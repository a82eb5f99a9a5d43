import os
import subprocess
import sys

CALLER = """
from reranker.core.kernels import kernel
from sample.callee import base
from sample.numbers import EXTRA

@kernel()
def total():
    return base() + EXTRA
"""
CALLEE = "from reranker.core.kernels import kernel\n@kernel()\ndef base():\n    return {}\n"
RUN = "from sample.caller import total; print(total(), len(total.stats.cache_hits))"


def test_a_kernel_is_cached_until_its_callee_or_its_constant_changes(tmp_path):
    package = tmp_path / "sample"
    package.mkdir()
    (package / "caller.py").write_text(CALLER)

    def result_and_cache_hits(base, extra):
        (package / "callee.py").write_text(CALLEE.format(base))
        (package / "numbers.py").write_text(f"EXTRA = {extra}")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
        output = subprocess.check_output([sys.executable, "-B", "-c", RUN], env=environment)
        return tuple(map(int, output.split()))

    assert result_and_cache_hits(1, 10) == (11, 0)
    assert result_and_cache_hits(1, 10) == (11, 1)
    assert result_and_cache_hits(2, 10) == (12, 0)
    assert result_and_cache_hits(2, 20) == (22, 0)
