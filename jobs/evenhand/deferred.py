"""Stand-ins for heavy libraries, which import them on first use.

A model, a re-ranker or a delivery target has its settings and its code in one file. That file is
imported whenever a pipeline file is checked, as Airflow does every half minute, so it takes these
libraries from here and starts with `from __future__ import annotations`.
"""

import hashlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial, update_wrapper
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

__all__ = [
    "F",
    "linalg",
    "njit",
    "np",
    "optimize",
    "pa",
    "pd",
    "psycopg",
    "pyspark",
    "sparse",
    "spatial",
    "special",
    "threadpoolctl",
    "vq",
]


class _Library:
    """Stands for a module, and imports it when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _load(self) -> ModuleType:
        return import_module(self._name)

    def __getattr__(self, attribute: str) -> Any:
        # Tools that look for special names on every object are not using the library.
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        found = getattr(self._load(), attribute)
        setattr(self, attribute, found)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (self._name,)


class _Kernel:
    """A function that Numba compiles when it is first called, from Python or from another."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        update_wrapper(self, function)
        self._function, self._name, self._options = function, function.__qualname__, options

    @cached_property
    def _compiled(self) -> Any:
        # Numba must find NumPy itself among the function's global names.
        names = self._function.__globals__
        if isinstance(names.get("np"), _Library):
            names["np"] = names["np"]._load()
        # Numba's cache notices changes to the kernel's own file only, but its files are named after
        # the function. With this in the name, no change to what is compiled in goes unnoticed.
        digest = hashlib.sha256(repr([*_compiled_into(self, set())]).encode()).hexdigest()[:12]
        self._function.__qualname__ = f"{self._name}_{digest}"
        compiled = import_module("numba").njit
        try:
            return compiled(**self._options)(self._function)
        except RuntimeError:
            # Numba has found no folder that it may write its cache to.
            return compiled(**self._options | {"cache": False})(self._function)

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return getattr(self._compiled, attribute)

    def __reduce__(self) -> str:
        """Pickles the kernel by name, as a plain function is, for the executors."""
        return self._name


def _compiled_into(kernel: Any, seen: set[object]) -> Iterator[object]:
    """Yields a kernel's code and the global values that it reads, and so for all that it calls.

    These are taken from memory, so they are what gets compiled also if an upgrade is under way.
    """
    function = kernel.__wrapped__
    seen.add(function)
    codes = [*_with_nested(function.__code__)]
    yield getattr(kernel, "_options", None), function.__defaults__
    for code in codes:
        yield code.co_code, code.co_names, code.co_varnames
        yield [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
    names = sorted({name for code in codes for name in code.co_names})
    values: list[Any] = [function.__globals__.get(name) for name in names]
    # What is read as `tables.NO_REASON` has both of its parts among the names.
    package = function.__module__.partition(".")[0]
    modules = [x for x in values if isinstance(x, ModuleType) and x.__name__.startswith(package)]
    values += [vars(module).get(name) for module in modules for name in names]
    for value in values:
        # Another kernel, or one of Numba's intrinsics.
        if isinstance(called := getattr(value, "__wrapped__", None), FunctionType):
            yield from () if called in seen else _compiled_into(value, seen)
        elif isinstance(value, int | float | str | bytes | tuple):
            yield value
        elif type(value).__module__ == "numpy" and not callable(value):
            yield value.dtype, value.shape, value.tobytes()


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    import psycopg
    import pyarrow as pa
    import pyspark
    import threadpoolctl
    from numba import njit
    from pyspark.sql import functions as F
    from scipy import linalg, optimize, sparse, spatial, special
    from scipy.cluster import vq
else:
    np, pd, pa = _Library("numpy"), _Library("pandas"), _Library("pyarrow")
    optimize, psycopg = _Library("scipy.optimize"), _Library("psycopg")
    pyspark, F = _Library("pyspark"), _Library("pyspark.sql.functions")
    sparse, spatial = _Library("scipy.sparse"), _Library("scipy.spatial")
    special, vq = _Library("scipy.special"), _Library("scipy.cluster.vq")
    linalg, threadpoolctl = _Library("scipy.linalg"), _Library("threadpoolctl")

    def njit(**options: Any) -> Callable[..., Any]:
        return partial(_Kernel, **options)
