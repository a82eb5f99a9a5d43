"""The decorators that compile hot loops."""

import hashlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(**options: Any) -> Callable[[Function], Function]:
    """`numba.njit`, cached on disk, without the GIL, and keeping the function's types."""

    def compiled(function: Function) -> Function:
        try:
            dispatcher = numba.njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # a read-only install and home leave numba nowhere to cache
            return cast(Function, numba.njit(nogil=True, **options)(function))
        if dispatcher is not function:  # NUMBA_DISABLE_JIT returns the function itself
            # A kernel's callees are compiled into it, but numba watches only the kernel's file.
            dispatcher._cache._cache_file._source_stamp = _stamp(function.__module__)
        return cast(Function, dispatcher)

    return compiled


def step(allocates: bool = True, **options: Any) -> Callable[[Function], Function]:
    """A function that kernels call. It is compiled and cached as part of each of them.

    One that makes no arrays, itself or through a callee, is spared from counting references.
    Give `forceinline=True` to a short one in a hot loop: passing tuples of arrays is slow.
    """
    decorator = register_jitable(error_model="numpy", _nrt=allocates, **options)
    return cast(Callable[[Function], Function], decorator)


@cache
def _stamp(module_name: str) -> bytes:
    """A hash of a module's source, and of the code and numbers that it imports from its package."""
    module = sys.modules[module_name]
    package = module_name.partition(".")[0] + "."
    digest = hashlib.sha256(Path(str(module.__file__)).read_bytes())
    for value in list(vars(module).values()):
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        if isinstance(value, int | float):
            digest.update(repr(value).encode())
        elif home != module_name and str(home).startswith(package):
            digest.update(_stamp(home))
    return digest.digest()
