"""Lazy imports of heavy libraries, and a lazy `numba.njit`.

A model, a re-ranker, a rule or a delivery target has its settings and its code in one file. That
file is imported whenever a pipeline file is checked, which Airflow does every half minute. So it
starts with `from __future__ import annotations`, takes `np`, `sparse`, `F` and the like from here,
and uses them only inside functions. Each library is then imported when it is first used.
"""

import hashlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial, update_wrapper
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

__all__ = [
    "F",
    "deltalake",
    "fs",
    "linalg",
    "mlflow",
    "njit",
    "np",
    "optimize",
    "pa",
    "pc",
    "pd",
    "pq",
    "psycopg",
    "pyspark",
    "redis",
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
        value = getattr(self._load(), attribute)
        setattr(self, attribute, value)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (self._name,)


class _Kernel:
    """A function that Numba compiles on its first call, from Python or from another kernel."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        update_wrapper(self, function)
        self._function, self._name, self._options = function, function.__qualname__, options

    @cached_property
    def _compiled(self) -> Any:
        # Numba must find NumPy itself among the function's global names.
        names = self._function.__globals__
        if isinstance(names.get("np"), _Library):
            names["np"] = names["np"]._load()
        # Numba's cache misses changes to kernels and constants that come from other files. It names
        # its files after the function, so a digest of those in the name makes it compile again.
        digest = hashlib.sha256(repr([*_compiled_into(self, set())]).encode()).hexdigest()[:12]
        self._function.__qualname__ = f"{self._name}_{digest}"
        numba_njit = import_module("numba").njit
        try:
            return numba_njit(**self._options)(self._function)
        except RuntimeError:
            # Numba has found no folder that it may write its cache to.
            return numba_njit(**self._options | {"cache": False})(self._function)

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
    """Yields a kernel's code and the global values that it reads, and those of its callees.

    They are read from memory, so they match what gets compiled even during an upgrade.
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
    modules = [
        value
        for value in values
        if isinstance(value, ModuleType) and value.__name__.startswith(package)
    ]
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
    """Yields a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


if TYPE_CHECKING:
    import deltalake
    import mlflow
    import numpy as np
    import pandas as pd
    import psycopg
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
    import pyspark
    import redis
    import threadpoolctl
    from numba import njit
    from pyarrow import fs
    from pyspark.sql import functions as F
    from scipy import linalg, optimize, sparse, spatial, special
    from scipy.cluster import vq
else:
    deltalake = _Library("deltalake")
    F = _Library("pyspark.sql.functions")
    fs = _Library("pyarrow.fs")
    linalg = _Library("scipy.linalg")
    mlflow = _Library("mlflow")
    np = _Library("numpy")
    optimize = _Library("scipy.optimize")
    pa = _Library("pyarrow")
    pc = _Library("pyarrow.compute")
    pd = _Library("pandas")
    pq = _Library("pyarrow.parquet")
    psycopg = _Library("psycopg")
    pyspark = _Library("pyspark")
    redis = _Library("redis")
    sparse = _Library("scipy.sparse")
    spatial = _Library("scipy.spatial")
    special = _Library("scipy.special")
    threadpoolctl = _Library("threadpoolctl")
    vq = _Library("scipy.cluster.vq")

    def njit(**options: Any) -> Callable[..., Any]:
        return partial(_Kernel, **options)
