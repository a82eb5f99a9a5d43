"""Watch every call of a kernel, to compare plain Python with compiled code or to note its types."""

import copy
import importlib
from collections import Counter
from pathlib import Path

import numba
import numpy as np

import reranker
from reranker.core.kernels import Kernel


def all_kernels():
    root = Path(reranker.__file__).parents[1]
    files = [path for path in root.glob("reranker/**/*.py") if "@kernel(" in path.read_text()]
    names = [".".join(path.relative_to(root).with_suffix("").parts) for path in files]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {one for one in values if isinstance(one, Kernel) and "fastmath" not in one.options}


def bits(value):
    if isinstance(value, tuple):
        return [bits(item) for item in value]
    array = np.asarray(value)
    if array.dtype.kind == "f":  # there are many ways to write NaN
        array = np.where(np.isnan(array), np.nan, array)
    return type(value), array.dtype, array.shape, array.tobytes()


def compare_calls(monkeypatch):
    """Returns a count of the calls compared, by kernel, which grows as they are made."""
    calls = Counter()

    def both_ways(kernel):
        def run(*arguments):
            twins = copy.deepcopy(arguments)
            plain, compiled = kernel.plain(*twins), kernel.compiled(*arguments)
            assert bits((plain, twins)) == bits((compiled, arguments)), kernel.__name__
            calls[kernel.__name__] += 1
            return compiled

        return run

    for kernel in all_kernels():
        monkeypatch.setattr(kernel, "run", both_ways(kernel))
    return calls


def note_signatures(monkeypatch):
    """Returns the kernels that are called, each with its types. Every new pair would compile."""
    calls = set()

    def noting(kernel):
        def run(*arguments):
            calls.add((kernel.__name__, *map(numba.typeof, arguments)))
            return kernel.compiled(*arguments)

        return run

    for kernel in all_kernels():
        monkeypatch.setattr(kernel, "run", noting(kernel))
    return calls
