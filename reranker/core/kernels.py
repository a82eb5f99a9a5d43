"""The decorator that compiles a hot loop."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(**options: Any) -> Callable[[Function], Function]:
    """`numba.njit`, cached on disk, without the GIL, and keeping the function's types."""

    def compiled(function: Function) -> Function:
        try:
            return cast(Function, numba.njit(cache=True, nogil=True, **options)(function))
        except RuntimeError:  # a read-only install and home leave numba nowhere to cache
            return cast(Function, numba.njit(nogil=True, **options)(function))

    return compiled
