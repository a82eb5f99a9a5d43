"""Hot loops, which run as plain Python until they have enough work to be worth compiling.

Compiling takes up to half a minute, and even loading the result from numba's cache takes half a
second. A small job is over sooner than that, so it never imports numba.

Both ways must give the same bits. So in a kernel, add floats with Python's `sum` (NumPy's adds in
pairs), take `log` and `exp` from `math`, and never add two comparisons (NumPy takes `+` for `or`).
"""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property, update_wrapper
from operator import attrgetter
from pathlib import Path
from time import perf_counter, thread_time
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class PlainWork:
    """How much a process does in plain Python. From then on, each kernel that it calls compiles."""

    seconds: float = 0.0  # so far
    seconds_if_cached: float = 0.5  # what loading takes, so that no job takes over twice its least
    seconds_if_not_cached: float = 4.0
    elements: int = 200_000  # in the arrays of one call


plain_work = PlainWork()
_step_options: dict[Callable[..., Any], dict[str, Any]] = {}
_deadline: ContextVar[tuple[float, float]] = ContextVar("deadline")  # by the clock, and in work


def kernel(**options: Any) -> Callable[[Function], Function]:
    """A function for `numba.njit`: cached on disk, without the GIL, dividing as NumPy does.

    Give its arguments by position. One with `fastmath` is always compiled, since plain Python
    would round differently.
    """

    def wrapped(function: Function) -> Function:
        return cast(Function, Kernel(function, options))

    return wrapped


def step(allocates: bool = True, **options: Any) -> Callable[[Function], Function]:
    """A function that kernels call. It is compiled and cached as part of each of them.

    One that makes no arrays, itself or through a callee, is spared from counting references.
    Give `forceinline=True` to a short one in a hot loop: passing tuples of arrays is slow.
    """

    def noted(function: Function) -> Function:
        _step_options[function] = {"error_model": "numpy", "_nrt": allocates, **options}
        return function

    return noted


def always_compile() -> None:
    """Compile each kernel at its first call, for a server that must not pause for it later.

    Call this, and then rank a few windows, before you take requests.
    """
    plain_work.seconds = np.inf


def load_cached() -> None:
    """Load each kernel that is in the cache at its first call, for a job that will be long."""
    plain_work.seconds = max(plain_work.seconds, plain_work.seconds_if_cached)


class Kernel:
    # Calling a kernel calls `run`, with no Python frame in between.
    __call__ = property(attrgetter("run"))

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        update_wrapper(self, function)
        self.function, self.options = function, {"error_model": "numpy", "nogil": True, **options}
        # numba watches only the kernel's own file, but it names its cache after the function.
        self._name_in_cache = f"{function.__name__}_{_source_hash(function.__module__)[:12]}"
        self.run: Callable[..., Any] = self._plain_or_compiled

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        import numba

        load_cached()  # the first one pays for all
        function = _with_callees(self.function, _compiled)
        function.__qualname__ = self._name_in_cache
        try:
            return cast(Callable[..., Any], numba.njit(cache=True, **self.options)(function))
        except RuntimeError:  # a read-only install and home leave numba nowhere to cache
            return cast(Callable[..., Any], numba.njit(**self.options)(function))

    def plain(self, *arguments: Any, seconds: float = np.inf) -> Any:
        """The result in plain Python. After `seconds`, its next loop or step raises."""
        start = thread_time()
        _deadline.set((perf_counter() + seconds, start + seconds))
        # Unlike Python's floats, NumPy's divide by zero, and are not narrowed to float32.
        given = [np.float64(one) if isinstance(one, float) else one for one in arguments]
        try:
            with np.errstate(all="ignore"):
                return _python_numbers(_plain(self)(*given))
        finally:
            plain_work.seconds += thread_time() - start

    def _plain_or_compiled(self, *arguments: Any) -> Any:
        arrays = list(_arrays_in(arguments))
        is_small = sum(array.size for array in arrays) <= plain_work.elements
        if is_small and "fastmath" not in self.options and (seconds := self._seconds_left()) > 0:
            before = [array.copy() for array in arrays]
            try:
                return self.plain(*arguments, seconds=seconds)
            except Exception:  # out of time, or an error such as 1 / 0, which compiled code passes
                for array, old in zip(arrays, before, strict=True):
                    if array.tobytes() != old.tobytes():
                        array[...] = old
        self.run = self.compiled
        return self.run(*arguments)

    def _seconds_left(self) -> float:
        limit = plain_work.seconds_if_not_cached
        if plain_work.seconds < limit and self._is_cached:
            limit = plain_work.seconds_if_cached
        return limit - plain_work.seconds

    @cached_property
    def _is_cached(self) -> bool:
        """As far as numba's usual places tell, without importing it."""
        beside = Path(self.function.__code__.co_filename).with_name("__pycache__")
        folder = Path(os.environ.get("NUMBA_CACHE_DIR") or beside)
        return any(folder.rglob(f"*.{self._name_in_cache}-*.nbi"))


def _with_callees(function: Callable[..., Any], version: Callable[[Any], Any]) -> FunctionType:
    """A copy of `function` that calls that version of each kernel and step."""
    names, code = dict(function.__globals__), function.__code__
    inner = [one for one in code.co_consts if isinstance(one, CodeType)]  # such as comprehensions
    for name in {name for one in (code, *inner) for name in one.co_names}:
        callee = names.get(name)
        if isinstance(callee, Kernel) or (callable(callee) and callee in _step_options):
            names[name] = version(callee)
    return FunctionType(code, names, function.__name__, function.__defaults__)


@cache
def _compiled(callee: Any) -> Any:
    from numba.extending import register_jitable

    if isinstance(callee, Kernel):
        return callee.compiled
    return register_jitable(**_step_options[callee])(_with_callees(callee, _compiled))


@cache
def _plain(callee: Any) -> Callable[..., Any]:
    function = _with_callees(callee.function if isinstance(callee, Kernel) else callee, _plain)
    function.__globals__["range"] = _in_time(range)  # nested loops can run long on small arrays
    return _in_time(function)


def _in_time(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*arguments: Any, **named: Any) -> Any:
        by_the_clock, in_work = _deadline.get()
        if perf_counter() > by_the_clock and thread_time() > in_work:  # the first is cheaper
            raise TimeoutError
        return function(*arguments, **named)

    return checked


def _arrays_in(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _arrays_in(item)


def _python_numbers(result: Any) -> Any:
    """Compiled code returns Python's numbers, and never NumPy's."""
    if type(result) is tuple:
        return tuple(map(_python_numbers, result))
    return result.item() if isinstance(result, np.generic) else result


@cache
def _source_hash(module_name: str) -> str:
    """A hash of a module's source, and of the code and numbers that it imports from its package."""
    module = sys.modules[module_name]
    package = module_name.partition(".")[0] + "."
    digest = hashlib.sha256(Path(str(module.__file__)).read_bytes())
    for value in list(vars(module).values()):
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        items = value if type(value) is tuple else [value]
        if all(isinstance(one, int | float) for one in items):
            digest.update(repr(value).encode())
        elif home != module_name and str(home).startswith(package):
            digest.update(_source_hash(home).encode())
    return digest.hexdigest()
